"""GELU and its derivative, from the normal distribution's tail Q(s) = P(X > s) and its density p(s), at s = |x|.

gelu(x) = max(x, 0) - s Q(s)
gelu'(x) = 1/2 + sign(x) R(s), where R(s) = 1/2 - Q(s) + s p(s)

Q and R are polynomials on short pieces of s. Each power's coefficients fit a register or two, so one shuffle looks
them up for all lanes.
"""

import math
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba.core.typing import Context
from numba.extending import intrinsic
from numpy.polynomial import Chebyshev, Polynomial

from timm_foldnet.fast.cpu.memory import per_word
from timm_foldnet.fast.cpu.simd import (
    LANES,
    ROUNDER,
    Registers,
    Typed,
    Vector,
    copysign,
    emitting,
    inline,
    look_up,
    maximum,
    minimum,
    multiply_add,
)


def _tail(s: float) -> float:
    return math.erfc(s / math.sqrt(2)) / 2


def _rise(s: float) -> float:
    return 0.5 - _tail(s) + s * math.exp(-s * s / 2) / math.sqrt(2 * math.pi)


def _piecewise(
    function: Callable[[float], float], step: float, degree: int, centred: bool
) -> Callable[[Vector, Vector], Vector]:
    """An intrinsic of (s, ROUNDER + i) for piece i, which lies around i * step. The last is the limit at infinity.

    If `centred`, it takes s - i * step in place of s, which keeps a high degree from losing digits.
    """
    table = np.zeros((degree + 1, PIECES))
    table[0, -1] = function(100)
    for i in range(PIECES - 1):
        fit = Chebyshev.interpolate(np.vectorize(function), degree, [max(0, i - 0.5) * step, (i + 0.5) * step])
        table[:, i] = fit(Polynomial([i * step * centred, 1])).coef

    def emit(builder: ir.IRBuilder, values: Registers, indices: Registers) -> Registers:
        results = [look_up(builder, table[degree], index) for index in indices]
        for coefficients in table[degree - 1 :: -1]:
            terms = zip(results, values, indices, strict=True)
            results = [multiply_add(builder, r, s, look_up(builder, coefficients, index)) for r, s, index in terms]
        return results

    def typed(typing: Context, s: Vector, index: Vector) -> Typed:
        return emitting(s, (s, index), emit)

    return intrinsic(typed)


# For float32, GELU and its derivative are within 6e-7. For bfloat16, GELU is within 3e-4 and its derivative 1.1e-3.
# Only AVX-512 looks up in two registers at once. Others have too few pieces for straight lines.
PIECES, FINE_STEP, DEGREE = (32, 0.185, 3) if LANES == 16 else (8, 0.9, 7)
_fine_tail, _fine_rise = _piecewise(_tail, FINE_STEP, DEGREE, True), _piecewise(_rise, FINE_STEP, DEGREE + 1, True)
COARSE_STEP = 0.135
_coarse_tail, _coarse_rise = _piecewise(_tail, COARSE_STEP, 1, False), _piecewise(_rise, COARSE_STEP, 1, False)


@inline
def gelu(x: Vector, like: np.ndarray) -> tuple[Vector, Vector]:
    """GELU and its derivative, as accurate as the numbers in the array `like`."""
    if per_word(like) == 1 or LANES < 16:
        s = minimum(FINE_STEP * (PIECES - 1), copysign(x, 1.0))
        index = s * (1 / FINE_STEP) + ROUNDER
        offset = s - (index - ROUNDER) * FINE_STEP
        tail, rise = _fine_tail(offset, index), _fine_rise(offset, index)
    else:
        s = minimum(COARSE_STEP * (PIECES - 1), copysign(x, 1.0))
        index = s * (1 / COARSE_STEP) + ROUNDER
        tail, rise = _coarse_tail(s, index), _coarse_rise(s, index)
    return maximum(0.0, x) - s * tail, copysign(rise, x) + 0.5
