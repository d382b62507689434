"""GELU and its derivative, from the normal distribution's tail Q(s) = P(X > s) and its density p(s), at s = |x|.

gelu(x) = max(x, 0) - s Q(s)
gelu'(x) = 1/2 + sign(x) (1/2 - Q(s) + s p(s))
"""

from typing import Any

import numpy as np

from timm_foldnet.fast.cpu.memory import per_word
from timm_foldnet.fast.cpu.simd import ROUNDER, Vector, copysign, inline, ldexp, maximum, minimum

Polynomial = tuple[float, ...]
# Minimax polynomials, highest power first, for: log2 Q on [0, 6]; 2**x on [-0.5, 0.5]; and p / Q.
# GELU is then within 3e-7, or 1e-4 for bfloat16.
FINE = (
    (6.1199736e-06, -3.2486423e-05, -0.00049467598, 0.0075082121, -0.052784615, -0.45912033, -1.151115, -0.99999982),
    (0.0013276501, 0.0096755518, 0.055507133, 0.2402212, 0.69314697, 1.0000001),
    (-0.0001205186, 0.002542257, -0.022082483, 0.11069716, 0.63617407, 0.79792274),
)
COARSE = (
    (-0.029185684, -0.48381212, -1.143399, -1.0003341),
    (0.055171859, 0.24261203, 0.69326103, 0.99992802),
    (0.056153479, 0.68105745, 0.7879202),
)


@inline
def _polynomial(x: Any, coefficients: Polynomial) -> Vector:
    result = x * coefficients[0] + coefficients[1]
    for i in range(2, len(coefficients)):
        result = result * x + coefficients[i]
    return result


@inline
def _gelu(x: Vector, log_tail: Polynomial, power_of_two: Polynomial, ratio: Polynomial) -> tuple[Vector, Vector]:
    size = minimum(6.0, copysign(x, 1.0))
    power = _polynomial(size, log_tail)
    rounded = power + ROUNDER
    tail = ldexp(_polynomial(power - (rounded - ROUNDER), power_of_two), rounded)
    derivative = copysign(0.5 - tail * (1.0 - size * _polynomial(size, ratio)), x) + 0.5
    return maximum(0.0, x) - size * tail, derivative


@inline
def gelu(x: Vector, like: np.ndarray) -> tuple[Vector, Vector]:
    """GELU and its derivative, as accurate as the numbers in the array `like`."""
    return _gelu(x, *FINE) if per_word(like) == 1 else _gelu(x, *COARSE)
