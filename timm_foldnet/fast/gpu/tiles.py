"""How the kernels walk over activations, which are a matrix of `rows` pixels by C channels.

A program takes COLUMNS channels, and loops over tiles of ROWS pixels. Each writes its own partial sums into `parts`,
of shape (programs, 2, C). Atomic adds would land in a varying order, and reversible training needs a layer to repeat
bit for bit.
"""

import triton
import triton.language as tl


@triton.jit
def columns(C: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    c = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return c, c < C


@triton.jit
def tile(
    first: tl.tensor, rows: tl.tensor, c: tl.tensor, C: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    row = first + tl.arange(0, ROWS)[:, None]
    return row.to(tl.int64) * C + c, (row < rows) & (c < C)


@triton.jit
def put_sums(parts: tl.tensor, first: tl.tensor, second: tl.tensor, c: tl.tensor, C: tl.constexpr) -> None:
    tl.store(parts + tl.program_id(1) * 2 * C + c, tl.sum(first, 0, keep_dims=True), c < C)
    tl.store(parts + tl.program_id(1) * 2 * C + C + c, tl.sum(second, 0, keep_dims=True), c < C)


@triton.jit
def totals(parts: tl.tensor, count: tl.tensor, c: tl.tensor, C: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    first = tl.zeros((256, c.shape[1]), tl.float32)
    second = first
    for start in range(0, count, 256):
        row = start + tl.arange(0, 256)[:, None]
        first += tl.load(parts + row * 2 * C + c, (row < count) & (c < C), 0.0)
        second += tl.load(parts + row * 2 * C + C + c, (row < count) & (c < C), 0.0)
    return tl.sum(first, 0, keep_dims=True), tl.sum(second, 0, keep_dims=True)
