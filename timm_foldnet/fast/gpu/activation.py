"""GELU with the BatchNorm after it, in both directions. z, skip, out and their gradients are (rows, C)."""

import triton
import triton.language as tl

from timm_foldnet.fast.gpu.batchnorm import GRAD_SCALE, GRAD_SHIFT, PIVOT, SCALE, SHIFT
from timm_foldnet.fast.gpu.gelu import gelu
from timm_foldnet.fast.gpu.tiles import columns, put_sums, tile


@triton.jit(do_not_specialize=["rows", "sample"])
def moments(
    z: tl.tensor, table: tl.tensor, parts: tl.tensor, rows: tl.tensor, sample: tl.tensor,
    C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Take the pivot from row `sample`, and sum the centred activations and their squares."""
    c, real = columns(C, COLUMNS)
    pivot = gelu(tl.load(z + sample * C + c, real, 0.0).to(tl.float32))[0]
    tl.store(table + PIVOT * C + c, pivot, real & (tl.program_id(1) == 0))
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = total
    for first in range(tl.program_id(1) * ROWS, rows, tl.num_programs(1) * ROWS):
        at, inside = tile(first, rows, c, C, ROWS)
        a = tl.where(inside, gelu(tl.load(z + at, inside).to(tl.float32))[0] - pivot, 0.0)
        total += a
        squares += a * a
    put_sums(parts, total, squares, c, C)


@triton.jit(do_not_specialize=["rows"])
def forward(
    z: tl.tensor, skip: tl.tensor, out: tl.tensor, table: tl.tensor, rows: tl.tensor,
    C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """out = (gelu(z) - PIVOT) * SCALE + SHIFT, plus `skip` unless that is None."""
    c, real = columns(C, COLUMNS)
    pivot, scale = tl.load(table + PIVOT * C + c, real), tl.load(table + SCALE * C + c, real)
    shift = tl.load(table + SHIFT * C + c, real)
    for first in range(tl.program_id(1) * ROWS, rows, tl.num_programs(1) * ROWS):
        at, inside = tile(first, rows, c, C, ROWS)
        y = (gelu(tl.load(z + at, inside).to(tl.float32))[0] - pivot) * scale + shift
        if skip is not None:
            y += tl.load(skip + at, inside).to(tl.float32)
        tl.store(out + at, y, inside)


@triton.jit(do_not_specialize=["rows"])
def gradient_moments(
    grad: tl.tensor, z: tl.tensor, table: tl.tensor, parts: tl.tensor, rows: tl.tensor,
    C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Sum the gradient of a BatchNorm's output, and its product with the centred activations."""
    c, real = columns(C, COLUMNS)
    pivot = tl.load(table + PIVOT * C + c, real, 0.0)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    products = total
    for first in range(tl.program_id(1) * ROWS, rows, tl.num_programs(1) * ROWS):
        at, inside = tile(first, rows, c, C, ROWS)
        g = tl.load(grad + at, inside, 0.0).to(tl.float32)
        total += g
        products += g * (gelu(tl.load(z + at, inside, 0.0).to(tl.float32))[0] - pivot)
    put_sums(parts, total, products, c, C)


@triton.jit(do_not_specialize=["rows"])
def backward(
    grad: tl.tensor, z: tl.tensor, grad_z: tl.tensor, table: tl.tensor, parts: tl.tensor, rows: tl.tensor,
    FUSED: tl.constexpr, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """grad_z = (grad * SCALE + a * GRAD_SCALE + GRAD_SHIFT) * gelu'(z), and its sums in `parts`: (programs, C).

    Behind a FUSED BatchNorm, `grad` has its SCALE already.
    """
    c, real = columns(C, COLUMNS)
    pivot, grad_scale = tl.load(table + PIVOT * C + c, real, 0.0), tl.load(table + GRAD_SCALE * C + c, real, 0.0)
    grad_shift = tl.load(table + GRAD_SHIFT * C + c, real, 0.0)
    scale = 1.0 if FUSED else tl.load(table + SCALE * C + c, real, 0.0)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(tl.program_id(1) * ROWS, rows, tl.num_programs(1) * ROWS):
        at, inside = tile(first, rows, c, C, ROWS)
        g = tl.load(grad + at, inside, 0.0).to(tl.float32)
        a, derivative = gelu(tl.load(z + at, inside, 0.0).to(tl.float32))
        g = tl.where(inside, (g * scale + (a - pivot) * grad_scale + grad_shift) * derivative, 0.0)
        tl.store(grad_z + at, g, inside)
        total += g
    tl.store(parts + tl.program_id(1) * C + c, tl.sum(total, 0, keep_dims=True), real)
