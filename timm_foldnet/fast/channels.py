"""What the CPU kernels share: channel blocks, GELU, and BatchNorm's arithmetic on per-channel numbers.

Tensors are channels-last and arrive as addresses; `like` is a number of their element type. Kernels
work on blocks of LANES channels. Where the width is no multiple of LANES, the last block overlaps the
one before it and writes the same values again, so no kernel may write over its own input.

A BatchNorm arrives as (weight, bias, running mean, running variance, eps, momentum, batch statistics?).
Activations are stored minus a pivot near their mean, which keeps the variance accurate when a
channel's mean is far above its spread.
"""

import math
from typing import Any

import numpy as np
from numba import njit

from timm_foldnet.fast.simd import LANES, ROUNDER, copysign, ldexp, maximum, pointer

Norm = tuple[int, int, int, int, float, float, bool]
inline = njit(cache=True, forceinline=True, error_model="numpy", _nrt=False)
serial = njit(cache=True, error_model="numpy")
parallel = njit(cache=True, error_model="numpy", parallel={"prange": True}, nogil=True)

# GELU is a long chain of dependent steps. Taking pixels by the GROUP, and then the rest by ONE, hides the waiting.
GROUP, ONE = (0,) * 4, (0,)
# Rows of the table that `normalise` fills. The normalised value is stored * SCALE + SHIFT.
SCALE, SHIFT, MEAN, INVERSE_STD = range(4)


@inline
def floats(address: int) -> Any:
    return pointer(address, np.float32(0))


@inline
def block_count(width: int) -> int:
    return (width + LANES - 1) // LANES


@inline
def block_start(block: int, width: int) -> int:
    return min(block * LANES, width - LANES)


@inline
def gelu(x: Any) -> tuple[Any, Any]:
    """GELU and its slope, to float32 accuracy. The normal tail is formula 7.1.26 of Abramowitz and Stegun."""
    power = maximum(x * x * (-0.5 / math.log(2)), -40.0)  # lower values would turn subnormal, which is slow
    rounded = power + ROUNDER
    f = power - (rounded - ROUNDER)
    series = ((((1.327647e-3 * f + 9.675541e-3) * f + 5.550713e-2) * f + 0.2402212) * f + 0.6931470) * f + 1.0
    bell = ldexp(series, rounded)
    t = 1.0 / (copysign(x, 1.0) * (0.3275911 / math.sqrt(2)) + 1.0)
    tail = ((((0.5307027145 * t - 0.7265760135) * t + 0.7107068705) * t - 0.142248368) * t + 0.127414796) * t * bell
    below = copysign(0.5 - tail, x) + 0.5
    return x * below, x * (1 / math.sqrt(2 * math.pi)) * bell + below


@serial
def total(partial: np.ndarray, width: int) -> np.ndarray:
    """Add up sums laid out as (part, block, sum, lane) into (sum, channel), in a fixed order and in float64."""
    parts, blocks, sums, _ = partial.shape
    flat = partial.reshape(parts, -1)
    added = np.zeros(flat.shape[1])
    for part in range(parts):
        for i in range(flat.shape[1]):
            added[i] += flat[part, i]
    result = np.empty((sums, width))
    for block in range(blocks):
        for row in range(sums):
            for lane in range(LANES):
                result[row, block_start(block, width) + lane] = added[(block * sums + row) * LANES + lane]
    return result


@serial
def normalise(norm: Norm, pivot: np.ndarray, sums: np.ndarray, count: int) -> np.ndarray:
    """BatchNorm as a scale and a shift, from the sums of stored values and their squares. Moves its statistics."""
    weight, bias, running_mean, running_var = floats(norm[0]), floats(norm[1]), floats(norm[2]), floats(norm[3])
    eps, momentum, from_batch = norm[4:]
    table = np.empty((4, len(pivot)), np.float32)
    for c in range(len(pivot)):
        if from_batch:
            mean = sums[0, c] / count
            variance = abs(sums[1, c] / count - mean * mean)
            running_mean[c] += momentum * (pivot[c] + mean - running_mean[c])
            running_var[c] += momentum * (variance * count / (count - 1) - running_var[c])
        else:
            mean, variance = running_mean[c] - pivot[c], running_var[c]
        inverse_std = 1 / math.sqrt(variance + eps)
        table[SCALE, c] = weight[c] * inverse_std
        table[SHIFT, c] = bias[c] - mean * weight[c] * inverse_std
        table[MEAN, c] = mean
        table[INVERSE_STD, c] = inverse_std
    return table


@serial
def frozen(norm: Norm, width: int) -> np.ndarray:
    """The table of a BatchNorm in eval mode, for values stored with no pivot."""
    return normalise(norm, np.zeros(width, np.float32), np.empty((0, 0)), 0)


@serial
def normalise_backward(
    table: np.ndarray, sums: np.ndarray, count: int, from_batch: bool, grad_weight: int, grad_bias: int
) -> np.ndarray:
    """From the sums of g and g * stored: the parameters' gradients, and (u, v) in g * SCALE + stored * u + v."""
    terms = np.zeros((2, table.shape[1]), np.float32)
    for c in range(table.shape[1]):
        along = (sums[1, c] - table[MEAN, c] * sums[0, c]) * table[INVERSE_STD, c]
        floats(grad_weight)[c] = along
        floats(grad_bias)[c] = sums[0, c]
        if from_batch:
            terms[0, c] = -table[SCALE, c] * table[INVERSE_STD, c] * along / count
            terms[1, c] = -table[SCALE, c] * sums[0, c] / count - terms[0, c] * table[MEAN, c]
    return terms
