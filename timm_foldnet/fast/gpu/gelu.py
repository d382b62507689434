"""GELU and its derivative: gelu(z) = z P(z) and gelu'(z) = P(z) + z p(z), for the normal distribution P."""

import triton
import triton.language as tl


@triton.jit
def gelu(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The normal tail is formula 7.1.26 of Abramowitz and Stegun, good to 1e-7."""
    bell = tl.exp2(z * z * -0.72134752)
    t = 1 / (1 + 0.2316419 * tl.abs(z))
    tail = bell * t * (0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))))
    below = tl.where(z > 0, 1 - tail, tail)
    return z * below, below + z * bell * 0.39894228
