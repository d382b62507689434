"""BatchNorm's arithmetic on one number a channel, kept in a table of shape (TABLE_ROWS, C).

Activations are centred on a pivot, their value at one pixel, so that a channel whose mean is far above its spread
keeps its precision.
"""

import triton
import triton.language as tl

from timm_foldnet.fast.gpu.tiles import columns, totals

# The table's rows. With a = gelu(z) - PIVOT, MEAN and INVERSE_STD are a's, and the output is a * SCALE + SHIFT.
# a's gradient is g * SCALE + a * GRAD_SCALE + GRAD_SHIFT, where g is the output's.
PIVOT, MEAN, INVERSE_STD, SCALE, SHIFT, GRAD_SCALE, GRAD_SHIFT = map(tl.constexpr, range(7))
TABLE_ROWS = 7


@triton.jit(do_not_specialize=["count", "rows"])
def forward(
    table: tl.tensor, parts: tl.tensor, count: tl.tensor, rows: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    running_mean: tl.tensor, running_var: tl.tensor, batches: tl.tensor, eps: tl.tensor, momentum: tl.tensor,
    FROM_BATCH: tl.constexpr, C: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Fill the table from `count` partial sums and move the running statistics, or fill it from those."""
    c, real = columns(C, COLUMNS)
    pivot = tl.load(table + PIVOT * C + c, real, 0.0)
    mean, var = tl.load(running_mean + c, real, 0.0) - pivot, tl.load(running_var + c, real, 1.0)
    if FROM_BATCH:
        total, squares = totals(parts, count, c, C)
        old_mean, old_var = mean, var
        mean = total / rows
        var = squares / rows - mean * mean
        var = tl.where(var < 0, 0.0, var)
        tl.debug_barrier()  # several warps read each statistic, and one writes it
        tl.store(running_mean + c, pivot + old_mean + momentum * (mean - old_mean), real)
        tl.store(running_var + c, old_var + momentum * (var * rows / (rows - 1) - old_var), real)
        if tl.program_id(0) == 0:
            tl.atomic_add(batches, 1)
    inverse_std = tl.rsqrt(var + eps)
    scale = tl.load(weight + c, real, 0.0) * inverse_std
    tl.store(table + MEAN * C + c, mean, real)
    tl.store(table + INVERSE_STD * C + c, inverse_std, real)
    tl.store(table + SCALE * C + c, scale, real)
    tl.store(table + SHIFT * C + c, tl.load(bias + c, real, 0.0) - mean * scale, real)


@triton.jit(do_not_specialize=["count", "rows"])
def backward(
    table: tl.tensor, parts: tl.tensor, count: tl.tensor, rows: tl.tensor, grad_weight: tl.tensor, grad_bias: tl.tensor,
    FROM_BATCH: tl.constexpr, C: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The BatchNorm's own gradients, and the last two rows of its table."""
    c, real = columns(C, COLUMNS)
    total, products = totals(parts, count, c, C)
    mean, inverse_std = tl.load(table + MEAN * C + c, real, 0.0), tl.load(table + INVERSE_STD * C + c, real, 0.0)
    along = (products - mean * total) * inverse_std
    tl.store(grad_weight + c, along, real)
    tl.store(grad_bias + c, total, real)
    share = tl.load(table + SCALE * C + c, real, 0.0) / rows * (-1.0 if FROM_BATCH else 0.0)
    grad_scale = share * along * inverse_std
    tl.store(table + GRAD_SCALE * C + c, grad_scale, real)
    tl.store(table + GRAD_SHIFT * C + c, share * total - grad_scale * mean, real)
