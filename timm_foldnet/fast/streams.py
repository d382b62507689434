"""The CPU kernel for reversible training's exact sums. `models.recompute.add_rounded` is its reference."""

from typing import Any

import numpy as np
from numba import prange

from timm_foldnet.fast.channels import ONE, floats, parallel, serial
from timm_foldnet.fast.simd import LANES, add_bits, load, pointer, rounded_product, store, zeros

PIECE = 1024 * LANES


@serial
def _add(like: Any, piece: int, count: int, stream: int, term: int, out: int, step: float, bits: np.ndarray) -> None:
    total, scale = zeros(ONE), 1 / abs(step)
    for at in range(piece * PIECE, min(count, (piece + 1) * PIECE), LANES):
        before = load(floats(stream), at)
        after = before + rounded_product(load(pointer(term, like), at), scale) * step
        store(floats(out), at, after)
        total = add_bits(total, before if step > 0 else after)
    store(bits, piece * LANES, total)


@serial
def _checksum(bits: np.ndarray) -> np.ndarray:
    return np.full((), bits.view(np.int32).sum() * 2, np.int32)


@parallel
def add_rounded(like: Any, count: int, stream: int, term: int, out: int, step: float) -> np.ndarray:
    """`count` is a multiple of LANES."""
    bits = np.empty((count + PIECE - 1) // PIECE * LANES, np.float32)
    for piece in prange(len(bits) // LANES):
        _add(like, np.intp(piece), count, stream, term, out, step, bits)
    return _checksum(bits)
