"""GELU with the BatchNorm after it, over `count` pixels of one block, in both directions.

Arrays are (pixels or words, LANES), and start at the first of those pixels. `table` and `sums` are the block's.
"""

import numpy as np

from timm_foldnet.fast.cpu.gelu import gelu
from timm_foldnet.fast.cpu.memory import load, per_word, prefetch, read, store, write, write_past_cache
from timm_foldnet.fast.cpu.simd import GROUP, Vector, add_up, inline, zeros
from timm_foldnet.fast.cpu.tasks import Job, step
from timm_foldnet.fast.cpu.work import (
    GRAD_SCALE,
    GRAD_SHIFT,
    PIVOT,
    SCALE,
    SHIFT,
    SUM_A,
    SUM_AA,
    SUM_GRAD_Z,
    Work,
    masked,
    store_block,
    take_total,
)

Array = np.ndarray
Upcoming = tuple[int, ...]  # addresses, at each of which a loop prefetches as many words as it computes


@inline
def _prefetch_group(upcoming: Upcoming, pixel: int, like: Array) -> None:
    for word in range(GROUP // per_word(like)):
        prefetch(upcoming, (pixel >> (per_word(like) - 1)) + word)


@inline
def infer(z: Vector, table: Array, like: Array) -> Vector:
    """gelu(z) * SCALE + SHIFT, for a few pixels in registers, as accurate as the numbers in the array `like`."""
    return gelu(z, like)[0] * load(table, SCALE) + load(table, SHIFT)


@inline
def forward(
    z: Array, count: int, table: Array, mask: Array, a: Array, derivative: Array, sums: Array, upcoming: Upcoming
) -> None:
    """a = gelu(z) - PIVOT and derivative = gelu'(z), with the sums of a and a * a."""
    pivot, total, squares = load(table, PIVOT), zeros(1), zeros(1)
    for pixel in range(0, count, GROUP):
        value, gelu_derivative = gelu(read(z, pixel, GROUP), a)
        value = masked(value - pivot, mask, pixel)
        write(a, pixel, value)
        write_past_cache(derivative, pixel, masked(gelu_derivative, mask, pixel))
        total += add_up(value)
        squares += add_up(value * value)
        _prefetch_group(upcoming, pixel, a)
    store(sums, SUM_A, load(sums, SUM_A) + total)
    store(sums, SUM_AA, load(sums, SUM_AA) + squares)


@inline
def backward(
    grad: Array,
    factor: float,
    count: int,
    table: Array,
    a: Array,
    derivative: Array,
    grad_z: Array,
    sums: Array,
    upcoming: Upcoming,
) -> None:
    """grad_z = (grad * factor * SCALE + a * GRAD_SCALE + GRAD_SHIFT) * derivative, with its sum."""
    scale, grad_scale, grad_shift = load(table, SCALE) * factor, load(table, GRAD_SCALE), load(table, GRAD_SHIFT)
    total = zeros(1)
    for pixel in range(0, count, GROUP):
        value = read(a, pixel, GROUP) * grad_scale + grad_shift + read(grad, pixel, GROUP) * scale
        value = value * read(derivative, pixel, GROUP)
        write(grad_z, pixel, value)
        _prefetch_group(upcoming, pixel, a)
        total += add_up(value)
    store(sums, SUM_GRAD_Z, load(sums, SUM_GRAD_Z) + total)


@step
def bias_gradient(work: Work, job: Job) -> None:
    """For one block: the gradient of the convolution's bias, which is the sum of z's."""
    store_block(work, work.gradients[job.stage].conv_bias, job.item, take_total(work.sums, job.item, SUM_GRAD_Z))
