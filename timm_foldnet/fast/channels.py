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

from timm_foldnet.fast.simd import LANES, ROUNDER, copysign, ldexp, maximum, minimum, pointer

Norm = tuple[int, int, int, int, float, float, bool]
inline = njit(cache=True, forceinline=True, error_model="numpy", _nrt=False)
serial = njit(cache=True, error_model="numpy")
parallel = njit(cache=True, error_model="numpy", parallel={"prange": True}, nogil=True)

# GELU is a long chain of dependent steps. Taking pixels by the GROUP, and then the rest by ONE, hides the waiting.
GROUP, ONE = (0,) * 4, (0,)
# Minimax polynomials, highest power first, for: log2 of the normal distribution's tail on [0, 6]; 2**x on
# [-0.5, 0.5]; and the density divided by the tail. GELU is then within 3e-7, or 1e-4 for bfloat16.
_FINE = (
    (6.1199736e-06, -3.2486423e-05, -0.00049467598, 0.0075082121, -0.052784615, -0.45912033, -1.151115, -0.99999982),
    (0.0013276501, 0.0096755518, 0.055507133, 0.2402212, 0.69314697, 1.0000001),
    (-0.0001205186, 0.002542257, -0.022082483, 0.11069716, 0.63617407, 0.79792274),
)
_COARSE = (
    (-0.029185684, -0.48381212, -1.143399, -1.0003341),
    (0.055171859, 0.24261203, 0.69326103, 0.99992802),
    (0.056153479, 0.68105745, 0.7879202),
)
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
def _polynomial(x: Any, coefficients: tuple[float, ...]) -> Any:
    result = x * coefficients[0] + coefficients[1]
    for i in range(2, len(coefficients)):
        result = result * x + coefficients[i]
    return result


@inline
def _gelu(x: Any, log_tail: Any, power_of_two: Any, density_ratio: Any) -> tuple[Any, Any]:
    size = minimum(6.0, copysign(x, 1.0))
    power = _polynomial(size, log_tail)
    rounded = power + ROUNDER
    tail = ldexp(_polynomial(power - (rounded - ROUNDER), power_of_two), rounded)
    slope = copysign(0.5 - tail * (1.0 - size * _polynomial(size, density_ratio)), x) + 0.5
    return maximum(0.0, x) - size * tail, slope


@inline
def gelu(x: Any, like: Any) -> tuple[Any, Any]:
    """GELU and its slope, as accurate as the type that they are stored in."""
    return _gelu(x, *_FINE) if isinstance(like, np.float32) else _gelu(x, *_COARSE)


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
