"""The least time that a model's multiply-adds can take: the processor's rate for them, with all values in registers."""

from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch

from benchmarks.harness import Work
from timm_foldnet.fast.cpu.memory import load, load_run, store
from timm_foldnet.fast.cpu.simd import HAS_BFLOAT16, HAS_INT16, LANES, TILE, dot

ROUNDS, SUMS = 2_000_000, 2 * TILE  # as many independent sums as the kernels' products keep


@numba.njit(nogil=True)
def _spin(totals: np.ndarray, words: np.ndarray) -> None:
    first, second = load_run(totals, 0, TILE), load_run(totals, TILE, TILE)
    inputs, first_weight, second_weight = load_run(words, 0, TILE), load(words, TILE), load(words, TILE + 1)
    for _ in range(ROUNDS):
        first, second = dot(first, inputs, first_weight), dot(second, inputs, second_weight)
    store(totals, 0, first)
    store(totals, TILE, second)


def probe(precision: str) -> tuple[Work, int]:
    """Work that keeps the multipliers of PyTorch's number of threads full, and the multiply-adds that it does."""
    threads, per_word = torch.get_num_threads(), 2 if precision == "bf16" and (HAS_BFLOAT16 or HAS_INT16) else 1
    words = torch.rand(SUMS, LANES * per_word)
    words = words.bfloat16().view(torch.int32) if per_word == 2 else words
    totals = np.zeros((threads, SUMS, LANES), np.float32)

    def work() -> None:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(_spin, totals, [words.numpy()] * threads))

    return work, threads * ROUNDS * SUMS * LANES * per_word
