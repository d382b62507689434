"""Fusing a BatchNorm into the pointwise weights W after it, so that it needs no pass of its own. W is (C, C)."""

import triton
import triton.language as tl

from timm_foldnet.fast.gpu.batchnorm import SCALE, SHIFT
from timm_foldnet.fast.gpu.tiles import columns, put_sums, tile


@triton.jit
def forward(
    weight: tl.tensor, bias: tl.tensor, table: tl.tensor, new_weight: tl.tensor, new_bias: tl.tensor,
    C: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One row of W (a * SCALE + SHIFT) + b = (W * SCALE) a + (W SHIFT + b)."""
    row, c = tl.program_id(0), tl.arange(0, COLUMNS)
    w = tl.load(weight + row * C + c, c < C, 0.0)
    tl.store(new_weight + row * C + c, w * tl.load(table + SCALE * C + c, c < C, 0.0), c < C)
    tl.store(new_bias + row, tl.load(bias + row) + tl.sum(w * tl.load(table + SHIFT * C + c, c < C, 0.0)))


@triton.jit
def weight_gradient(
    weight: tl.tensor, table: tl.tensor, grad_fused: tl.tensor, grad_bias: tl.tensor, grad_weight: tl.tensor,
    parts: tl.tensor, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """From the fused weight's gradient G: W's, G * SCALE + grad_bias SHIFT, and the sums of `gradient_moments`."""
    c, real = columns(C, COLUMNS)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    at, inside = tile(tl.program_id(1) * ROWS, C, c, C, ROWS)
    w, g = tl.load(weight + at, inside, 0.0), tl.load(grad_fused + at, inside, 0.0)
    row_bias = tl.load(grad_bias + row, row < C, 0.0)
    scale, shift = tl.load(table + SCALE * C + c, real, 0.0), tl.load(table + SHIFT * C + c, real, 0.0)
    tl.store(grad_weight + at, g * scale + row_bias * shift, inside)
    put_sums(parts, w * row_bias, w * g, c, C)
