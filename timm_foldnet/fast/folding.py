"""Folding a BatchNorm into the pointwise convolution after it, so that it needs no pass over the activations."""

from typing import Any

import numpy as np
from numba import njit

from timm_foldnet.fast.channels import SCALE, SHIFT, block_count, block_start, floats
from timm_foldnet.fast.simd import load, pointer, store


@njit(cache=True, fastmath={"reassoc", "contract"})
def forward(like: Any, weight: int, bias: int, table: np.ndarray, new_weight: int, new_bias: int) -> None:
    """W (a * SCALE + SHIFT) + b = (W * SCALE) a + (W SHIFT + b)."""
    width = table.shape[1]
    shifted = np.empty(width, np.float32)
    for row in range(width):
        offset = floats(bias)[row]
        for c in range(width):
            offset += floats(weight)[row * width + c] * table[SHIFT, c]
        shifted[row] = offset
        for block in range(block_count(width)):
            c = block_start(block, width)
            scaled = load(floats(weight), row * width + c) * load(table, SCALE * width + c)
            store(pointer(new_weight, like), row * width + c, scaled)
    for block in range(block_count(width)):
        store(pointer(new_bias, like), block_start(block, width), load(shifted, block_start(block, width)))


@njit(cache=True)
def backward(weight: int, table: np.ndarray, grad_weight: int, grad_bias: int) -> np.ndarray:
    """Turn the folded weight's gradient into the weight's, in place. Returns the two sums that BatchNorm needs."""
    width = table.shape[1]
    sums = np.zeros((2, width))
    for row in range(width):
        row_bias = floats(grad_bias)[row]
        for c in range(width):
            w, g = floats(weight)[row * width + c], floats(grad_weight)[row * width + c]
            sums[0, c] += w * row_bias
            sums[1, c] += w * g
            floats(grad_weight)[row * width + c] = g * table[SCALE, c] + row_bias * table[SHIFT, c]
    return sums
