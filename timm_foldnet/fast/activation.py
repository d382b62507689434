"""CPU kernels for GELU, BatchNorm and the sum with a stream. `channels` has the conventions; address 0 is none."""

from typing import Any

import numpy as np
from numba import prange

from timm_foldnet.fast.channels import (
    GROUP,
    ONE,
    SCALE,
    SHIFT,
    Norm,
    block_count,
    block_start,
    floats,
    frozen,
    gelu,
    inline,
    normalise,
    normalise_backward,
    parallel,
    serial,
    total,
)
from timm_foldnet.fast.simd import LANES, add_pixels, load, load_run, pointer, store, store_run

ROWS = 128  # pixels in one piece of work; each piece has its own partial sums


@inline
def _pieces(rows: int) -> int:
    return (rows + ROWS - 1) // ROWS


@inline
def _rows(piece: int, rows: int) -> tuple[int, int, int]:
    """A piece's first row, the end of its whole groups, and its end."""
    start: Any = np.intp(piece) * ROWS  # prange counts in an unsigned type
    end = min(rows, start + ROWS)
    return start, end - (end - start) % len(GROUP), end


@inline
def _accumulate(partial: np.ndarray, slot: int, first: Any, second: Any) -> None:
    at = slot * 2 * LANES
    store(partial, at, load(partial, at) + add_pixels(first))
    store(partial, at + LANES, load(partial, at + LANES) + add_pixels(second))


@inline
def _activate_rows(like: Any, run: Any, row: int, slot: int, tensors: Any, pivot: Any, partial: Any) -> None:
    z, stored, slopes = tensors
    width = len(pivot)
    for block in range(block_count(width)):
        c = block_start(block, width)
        value, slope = gelu(load_run(pointer(z, like), row * width + c, run, width), like)
        value = value - load(pivot, c)
        store_run(pointer(stored, like), row * width + c, value, width)
        store_run(pointer(slopes, like), row * width + c, slope, width)
        _accumulate(partial, slot + block, value, value * value)


@serial
def _activate(like: Any, piece: int, rows: int, tensors: Any, pivot: Any, partial: Any) -> None:
    (start, rest, end), slot = _rows(piece, rows), np.intp(piece) * block_count(len(pivot))
    for row in range(start, rest, len(GROUP)):
        _activate_rows(like, GROUP, row, slot, tensors, pivot, partial)
    for row in range(rest, end):
        _activate_rows(like, ONE, row, slot, tensors, pivot, partial)


@inline
def _finish_rows(like: Any, run: Any, row: int, tensors: Any, table: Any, with_gelu: bool | None) -> None:
    source, skip, out = tensors
    width = table.shape[1]
    for block in range(block_count(width)):
        c = block_start(block, width)
        value = load_run(pointer(source, like), row * width + c, run, width)
        if with_gelu is not None:  # decided when compiling
            value = gelu(value, like)[0]
        value = value * load(table, SCALE * width + c) + load(table, SHIFT * width + c)
        if skip:
            value += load_run(pointer(skip, like), row * width + c, run, width)
        store_run(pointer(out, like), row * width + c, value, width)


@parallel
def infer(like: Any, rows: int, width: int, z: int, skip: int, out: int, norm: Norm) -> None:
    """out = norm(gelu(z)) + skip, with running statistics, in one pass."""
    table = frozen(norm, width)
    for piece in prange(_pieces(rows)):
        start, rest, end = _rows(piece, rows)
        for row in range(start, rest, len(GROUP)):
            _finish_rows(like, GROUP, row, (z, skip, out), table, True)
        for row in range(rest, end):
            _finish_rows(like, ONE, row, (z, skip, out), table, True)


@parallel
def forward(
    like: Any, rows: int, width: int, z: int, skip: int, out: int, stored: int, slopes: int, norm: Norm
) -> np.ndarray:
    """As `infer`, in either mode, keeping the activations and their slopes. Returns the BatchNorm's table."""
    pivot = np.empty(width, np.float32)
    for block in range(block_count(width)):
        c = block_start(block, width)
        store(
            pivot,
            c,
            gelu(load(pointer(z, like), rows // 3 * width + c), like)[0] if norm[6] else load(floats(norm[2]), c),
        )
    partial = np.zeros((_pieces(rows), block_count(width), 2, LANES), np.float32)
    for piece in prange(_pieces(rows)):
        _activate(like, piece, rows, (z, stored, slopes), pivot, partial)
    table = normalise(norm, pivot, total(partial, width), rows)
    for piece in prange(_pieces(rows)):
        start, _, end = _rows(piece, rows)
        for row in range(start, end):
            _finish_rows(like, ONE, row, (stored, skip, out), table, None)
    return table


@inline
def _correlate(like: Any, piece: int, rows: int, width: int, grad: int, stored: int, partial: Any) -> None:
    blocks = block_count(width)
    start, _, end = _rows(piece, rows)
    for row in range(start, end):
        for block in range(blocks):
            at = row * width + block_start(block, width)
            g = load(pointer(grad, like), at)
            _accumulate(partial, np.intp(piece) * blocks + block, g, g * load(pointer(stored, like), at))


@inline
def _propagate_rows(
    like: Any, run: Any, row: int, slot: int, tensors: Any, table: Any, terms: Any, partial: Any
) -> None:
    grad, stored, slopes, out = tensors
    width = table.shape[1]
    for block in range(block_count(width)):
        c = block_start(block, width)
        at = row * width + c
        g = load_run(pointer(stored, like), at, run, width) * load(terms, c) + load(terms, width + c)
        g += load_run(pointer(grad, like), at, run, width) * load(table, SCALE * width + c)
        g = g * load_run(pointer(slopes, like), at, run, width)
        store_run(pointer(out, like), at, g, width)
        store(partial, (slot + block) * LANES, load(partial, (slot + block) * LANES) + add_pixels(g))


@serial
def _propagate(like: Any, piece: int, rows: int, tensors: Any, table: Any, terms: Any, partial: Any) -> None:
    (start, rest, end), slot = _rows(piece, rows), np.intp(piece) * block_count(table.shape[1])
    for row in range(start, rest, len(GROUP)):
        _propagate_rows(like, GROUP, row, slot, tensors, table, terms, partial)
    for row in range(rest, end):
        _propagate_rows(like, ONE, row, slot, tensors, table, terms, partial)


@parallel
def backward(
    like: Any, rows: int, grad: int, stored: int, slopes: int, table: Any, from_batch: bool, grad_z: int, vectors: Any
) -> None:
    """Write z's gradient, and into the rows of `vectors` its sum over pixels and the BatchNorm's two gradients."""
    width = table.shape[1]
    partial = np.zeros((_pieces(rows), block_count(width), 2, LANES), np.float32)
    for piece in prange(_pieces(rows)):
        _correlate(like, piece, rows, width, grad, stored, partial)
    results = np.intp(vectors[1].ctypes.data), np.intp(vectors[2].ctypes.data)
    terms = normalise_backward(table, total(partial, width), rows, from_batch, results[0], results[1])
    sums = np.zeros((_pieces(rows), block_count(width), 1, LANES), np.float32)
    for piece in prange(_pieces(rows)):
        _propagate(like, piece, rows, (grad, stored, slopes, grad_z), table, terms, sums)
    summed = total(sums, width)
    for c in range(width):
        vectors[0, c] = summed[0, c]
