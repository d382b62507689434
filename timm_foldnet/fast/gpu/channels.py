"""GELU and BatchNorm over a matrix of pixels by channels, in both directions.

Activations are centred on a pivot, their value at one pixel, so that a channel whose mean is far above its spread
keeps its precision. Each program writes its own partial sums. Atomic adds would land in a varying order, and
reversible training needs a layer to repeat bit for bit.
"""

import triton
import triton.language as tl

# The rows of a BatchNorm's table. MEAN is of the centred activation a, and the output is a * SCALE + SHIFT.
# The backward pass adds a * TILT + OFFSET to the gradient, which accounts for the batch's statistics.
PIVOT, MEAN, INVERSE_STD, SCALE, SHIFT, TILT, OFFSET = map(tl.constexpr, range(7))
TABLE_ROWS = 7


@triton.jit
def gelu(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The value and the slope. The normal tail is formula 7.1.26 of Abramowitz and Stegun, good to 1e-7."""
    bell = tl.exp2(z * z * -0.72134752)
    t = 1 / (1 + 0.2316419 * tl.abs(z))
    tail = bell * t * (0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))))
    below = tl.where(z > 0, 1 - tail, tail)
    return z * below, below + z * bell * 0.39894228


@triton.jit
def _columns(C: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    c = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return c, c < C


@triton.jit
def _tile(
    first: tl.tensor, rows: tl.tensor, c: tl.tensor, C: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    row = first + tl.arange(0, ROWS)[:, None]
    return row.to(tl.int64) * C + c, (row < rows) & (c < C)


@triton.jit
def _put_sums(parts: tl.tensor, first: tl.tensor, second: tl.tensor, c: tl.tensor, C: tl.constexpr) -> None:
    tl.store(parts + tl.program_id(1) * 2 * C + c, tl.sum(first, 0, keep_dims=True), c < C)
    tl.store(parts + tl.program_id(1) * 2 * C + C + c, tl.sum(second, 0, keep_dims=True), c < C)


@triton.jit
def _totals(parts: tl.tensor, count: tl.tensor, c: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    first = tl.zeros((256, c.shape[1]), tl.float32)
    second = first
    for start in range(0, count, 256):
        row = start + tl.arange(0, 256)[:, None]
        first += tl.load(parts + row * 2 * C + c, (row < count) & (c < C), 0.0)
        second += tl.load(parts + row * 2 * C + C + c, (row < count) & (c < C), 0.0)
    return tl.sum(first, 0, keep_dims=True), tl.sum(second, 0, keep_dims=True)


@triton.jit(do_not_specialize=["rows", "sample"])
def moments(
    z: tl.tensor, table: tl.tensor, parts: tl.tensor, rows: tl.tensor, sample: tl.tensor,
    C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Take the pivot from row `sample`, and sum the centred activations and their squares."""
    c, real = _columns(C, COLUMNS)
    pivot = gelu(tl.load(z + sample * C + c, real, 0.0).to(tl.float32))[0]
    tl.store(table + PIVOT * C + c, pivot, real & (tl.program_id(1) == 0))
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    squares = total
    for first in range(tl.program_id(1) * ROWS, rows, tl.num_programs(1) * ROWS):
        at, inside = _tile(first, rows, c, C, ROWS)
        a = tl.where(inside, gelu(tl.load(z + at, inside).to(tl.float32))[0] - pivot, 0.0)
        total += a
        squares += a * a
    _put_sums(parts, total, squares, c, C)


@triton.jit(do_not_specialize=["count", "rows"])
def normalise(
    table: tl.tensor, parts: tl.tensor, count: tl.tensor, rows: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    running_mean: tl.tensor, running_var: tl.tensor, batches: tl.tensor, eps: tl.tensor, momentum: tl.tensor,
    FROM_BATCH: tl.constexpr, C: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Fill the table from `count` partial sums and move the running statistics, or fill it from those."""
    c, real = _columns(C, COLUMNS)
    pivot = tl.load(table + PIVOT * C + c, real, 0.0)
    mean, var = tl.load(running_mean + c, real, 0.0) - pivot, tl.load(running_var + c, real, 1.0)
    if FROM_BATCH:
        total, squares = _totals(parts, count, c, C)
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


@triton.jit(do_not_specialize=["rows"])
def activate(
    z: tl.tensor, skip: tl.tensor, out: tl.tensor, table: tl.tensor, rows: tl.tensor,
    C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """norm(gelu(z)), plus `skip` unless that is None."""
    c, real = _columns(C, COLUMNS)
    pivot, scale = tl.load(table + PIVOT * C + c, real), tl.load(table + SCALE * C + c, real)
    shift = tl.load(table + SHIFT * C + c, real)
    for first in range(tl.program_id(1) * ROWS, rows, tl.num_programs(1) * ROWS):
        at, inside = _tile(first, rows, c, C, ROWS)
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
    c, real = _columns(C, COLUMNS)
    pivot = tl.load(table + PIVOT * C + c, real, 0.0)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    products = total
    for first in range(tl.program_id(1) * ROWS, rows, tl.num_programs(1) * ROWS):
        at, inside = _tile(first, rows, c, C, ROWS)
        g = tl.load(grad + at, inside, 0.0).to(tl.float32)
        total += g
        products += g * (gelu(tl.load(z + at, inside, 0.0).to(tl.float32))[0] - pivot)
    _put_sums(parts, total, products, c, C)


@triton.jit(do_not_specialize=["count", "rows"])
def normalise_backward(
    table: tl.tensor, parts: tl.tensor, count: tl.tensor, rows: tl.tensor, grad_weight: tl.tensor, grad_bias: tl.tensor,
    FROM_BATCH: tl.constexpr, C: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The BatchNorm's own gradients, and the last two rows of its table."""
    c, real = _columns(C, COLUMNS)
    total, products = _totals(parts, count, c, C)
    mean, inverse_std = tl.load(table + MEAN * C + c, real, 0.0), tl.load(table + INVERSE_STD * C + c, real, 0.0)
    along = (products - mean * total) * inverse_std
    tl.store(grad_weight + c, along, real)
    tl.store(grad_bias + c, total, real)
    share = tl.load(table + SCALE * C + c, real, 0.0) / rows * (-1.0 if FROM_BATCH else 0.0)
    tilt = share * along * inverse_std
    tl.store(table + TILT * C + c, tilt, real)
    tl.store(table + OFFSET * C + c, share * total - tilt * mean, real)


@triton.jit(do_not_specialize=["rows"])
def activate_backward(
    grad: tl.tensor, z: tl.tensor, grad_z: tl.tensor, table: tl.tensor, parts: tl.tensor, rows: tl.tensor,
    FOLDED: tl.constexpr, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of z, and its partial sums. Behind a FOLDED BatchNorm, `grad` has its scale already."""
    c, real = _columns(C, COLUMNS)
    pivot, tilt = tl.load(table + PIVOT * C + c, real, 0.0), tl.load(table + TILT * C + c, real, 0.0)
    offset = tl.load(table + OFFSET * C + c, real, 0.0)
    scale = 1.0 if FOLDED else tl.load(table + SCALE * C + c, real, 0.0)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(tl.program_id(1) * ROWS, rows, tl.num_programs(1) * ROWS):
        at, inside = _tile(first, rows, c, C, ROWS)
        g = tl.load(grad + at, inside, 0.0).to(tl.float32)
        a, slope = gelu(tl.load(z + at, inside, 0.0).to(tl.float32))
        g = tl.where(inside, (g * scale + (a - pivot) * tilt + offset) * slope, 0.0)
        tl.store(grad_z + at, g, inside)
        total += g
    tl.store(parts + tl.program_id(1) * C + c, tl.sum(total, 0, keep_dims=True), real)


@triton.jit
def fold(
    weight: tl.tensor, bias: tl.tensor, table: tl.tensor, new_weight: tl.tensor, new_bias: tl.tensor,
    C: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One row of W (a * SCALE + SHIFT) + b = (W * SCALE) a + (W SHIFT + b)."""
    row, c = tl.program_id(0), tl.arange(0, COLUMNS)
    w = tl.load(weight + row * C + c, c < C, 0.0)
    tl.store(new_weight + row * C + c, w * tl.load(table + SCALE * C + c, c < C, 0.0), c < C)
    tl.store(new_bias + row, tl.load(bias + row) + tl.sum(w * tl.load(table + SHIFT * C + c, c < C, 0.0)))


@triton.jit
def fold_backward(
    weight: tl.tensor, table: tl.tensor, grad_folded: tl.tensor, grad_bias: tl.tensor, grad_weight: tl.tensor,
    parts: tl.tensor, C: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The weight's gradient from the folded weight's. The sums of `gradient_moments` follow from it too."""
    c, real = _columns(C, COLUMNS)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    at, inside = _tile(tl.program_id(1) * ROWS, C, c, C, ROWS)
    w, g = tl.load(weight + at, inside, 0.0), tl.load(grad_folded + at, inside, 0.0)
    row_bias = tl.load(grad_bias + row, row < C, 0.0)
    scale, shift = tl.load(table + SCALE * C + c, real, 0.0), tl.load(table + SHIFT * C + c, real, 0.0)
    tl.store(grad_weight + at, g * scale + row_bias * shift, inside)
    _put_sums(parts, w * row_bias, w * g, c, C)
