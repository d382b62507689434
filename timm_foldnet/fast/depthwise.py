"""CPU kernels for the depthwise convolution with its GELU and BatchNorm. `channels` has the conventions.

One item of work is one block of channels of one image. It is copied into a zero-padded float32 plane
that fits the cache, where neighbouring pixels are neighbours in memory and TILE of them are one vector.
`taps` is a tuple as long as the kernel is wide, which makes that width a compile-time constant.
"""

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
from timm_foldnet.fast.simd import LANES, add_pixels, load, load_run, pointer, prefetch, store, store_run, zeros

Shape = tuple[int, int, int, int]  # batch, channels, height, width
Taps = tuple[int, ...]
TILE = (0,) * 8


@inline
def _pitch(shape: Shape, taps: Taps) -> int:
    """Pixels in a row of the padded plane."""
    return (shape[3] + len(TILE) - 1) // len(TILE) * len(TILE) + len(taps) - 1


@serial
def _plane(shape: Shape, taps: Taps) -> np.ndarray:
    size = (shape[2] + len(taps) - 1) * _pitch(shape, taps) * LANES
    memory = np.zeros(size + 16, np.float32)
    return memory[-np.intp(memory.ctypes.data) % 64 // 4 :]  # starts on a cache line


@inline
def _items(task: int, tasks: int, shape: Shape) -> range:
    count = shape[0] * block_count(shape[1])
    return range(count * task // tasks, count * (task + 1) // tasks)


@inline
def _locate(item: int, shape: Shape) -> tuple[int, int, int]:
    """An item's block, its first channel, and the index of its first number."""
    image, block = divmod(item, block_count(shape[1]))
    c = block_start(block, shape[1])
    return block, c, image * shape[1] * shape[2] * shape[3] + c


@serial
def _filters(weight: int, width: int, taps: Taps, flip: bool) -> np.ndarray:
    """The weights as (block, tap, lane)."""
    count = len(taps) ** 2
    result = np.empty((block_count(width), count, LANES), np.float32)
    for block in range(len(result)):
        for lane in range(LANES):
            for tap in range(count):
                source = (block_start(block, width) + lane) * count + (count - 1 - tap if flip else tap)
                result[block, tap, lane] = floats(weight)[source]
    return result


@inline
def _gather(source: Any, start: int, shape: Shape, taps: Taps, plane: np.ndarray) -> None:
    pad, pitch = len(taps) // 2, _pitch(shape, taps)
    for y in range(shape[2]):
        for x in range(shape[3]):
            store(plane, ((y + pad) * pitch + pad + x) * LANES, load(source, start + (y * shape[3] + x) * shape[1]))


@inline
def _convolve(plane: Any, y: int, shape: Shape, taps: Taps, filters: Any, block: int, bias: Any, row: Any) -> None:
    """Row `y` of the convolution."""
    k, pitch = len(taps), _pitch(shape, taps)
    for x in range(0, shape[3], len(TILE)):
        result = zeros(TILE) + bias
        for dy in range(k):
            for dx in range(k):
                weight = load(filters, ((block * k + dy) * k + dx) * LANES)
                result += load_run(plane, ((y + dy) * pitch + x + dx) * LANES, TILE, LANES) * weight
        store_run(row, x * LANES, result, LANES)


@inline
def _emit(like: Any, z: Any, affine: Any, out: int, slopes: int | None, at: int, width: int, sums: Any) -> Any:
    value, slope = gelu(z, like)
    value = value * affine[0] + affine[1]
    store_run(pointer(out, like), at, value, width)
    if slopes is not None:  # decided when compiling
        store_run(pointer(slopes, like), at, slope, width)
        sums = sums[0] + add_pixels(value), sums[1] + add_pixels(value * value)
    return sums


@serial
def _activate(
    like: Any,
    task: int,
    tasks: int,
    shape: Shape,
    taps: Taps,
    source: int,
    filters: np.ndarray,
    bias: int,
    table: np.ndarray,
    out: int,
    slopes: int | None,
    partial: np.ndarray,
) -> None:
    """out = gelu(convolution) * SCALE + SHIFT. In training, also the slopes and the sums for the statistics."""
    _, width, height, columns = shape
    rest = columns - columns % len(GROUP)
    plane, row = _plane(shape, taps), _plane((1, 1, 2 - len(taps), columns), taps)
    for item in _items(task, tasks, shape):
        block, c, start = _locate(item, shape)
        ahead = _locate(item + 2, shape)[2] - start
        _gather(pointer(source, like), start, shape, taps, plane)
        affine = load(table, SCALE * width + c), load(table, SHIFT * width + c)
        sums = zeros(ONE), zeros(ONE)
        for y in range(height):
            first = start + y * columns * width
            _convolve(plane, y, shape, taps, filters, block, load(floats(bias), c), row)
            for x in range(0, rest, len(GROUP)):
                for at in range(len(GROUP)):
                    upcoming = first + ahead + (x + at) * width
                    prefetch(pointer(source, like), upcoming)
                    prefetch(pointer(out, like), upcoming)
                    if slopes is not None:
                        prefetch(pointer(slopes, like), upcoming)
                z = load_run(row, x * LANES, GROUP, LANES)
                sums = _emit(like, z, affine, out, slopes, first + x * width, width, sums)
            for x in range(rest, columns):
                sums = _emit(like, load(row, x * LANES), affine, out, slopes, first + x * width, width, sums)
        if slopes is not None:
            store(partial, item * 2 * LANES, sums[0])
            store(partial, (item * 2 + 1) * LANES, sums[1])


@parallel
def infer(
    like: Any, tasks: int, shape: Shape, taps: Taps, x: int, weight: int, bias: int, norm: Norm, out: int
) -> None:
    """out = norm(gelu(depthwise(x))), with running statistics."""
    filters, table = _filters(weight, shape[1], taps, False), frozen(norm, shape[1])
    for task in prange(tasks):
        _activate(like, np.intp(task), tasks, shape, taps, x, filters, bias, table, out, None, table)


@serial
def _pivot(like: Any, shape: Shape, taps: Taps, source: int, filters: np.ndarray, bias: int) -> np.ndarray:
    """The activation at the centre of the first image."""
    _, width, height, columns = shape
    k = len(taps)
    pivot = np.empty(width, np.float32)
    for block in range(block_count(width)):
        c = block_start(block, width)
        result = load(floats(bias), c)
        for tap in range(k * k):
            y, x = height // 2 + tap // k - k // 2, columns // 2 + tap % k - k // 2
            if 0 <= y < height and 0 <= x < columns:
                value = load(pointer(source, like), (y * columns + x) * width + c)
                result += value * load(filters, (block * k * k + tap) * LANES)
        store(pivot, c, gelu(result, like)[0])
    return pivot


@parallel
def forward(
    like: Any,
    tasks: int,
    shape: Shape,
    taps: Taps,
    x: int,
    weight: int,
    bias: int,
    norm: Norm,
    stored: int,
    slopes: int,
) -> np.ndarray:
    """Keep gelu(depthwise(x)) and its slopes, and return the BatchNorm's table without applying it."""
    batch, width, height, columns = shape
    filters = _filters(weight, width, taps, False)
    pivot = _pivot(like, shape, taps, x, filters, bias)
    centre = np.ones((2, width), np.float32)
    for c in range(width):
        if not norm[6]:
            pivot[c] = floats(norm[2])[c]
        centre[SHIFT, c] = -pivot[c]
    partial = np.empty((batch, block_count(width), 2, LANES), np.float32)
    for task in prange(tasks):
        _activate(like, np.intp(task), tasks, shape, taps, x, filters, bias, centre, stored, slopes, partial)
    return normalise(norm, pivot, total(partial, width), batch * height * columns)


@serial
def _differentiate(
    like: Any,
    task: int,
    tasks: int,
    shape: Shape,
    taps: Taps,
    tensors: tuple[int, int, int, int, int],
    flipped: np.ndarray,
    terms: np.ndarray,
    partial: np.ndarray,
) -> None:
    _, width, height, columns = shape
    source, stored, slopes = pointer(tensors[0], like), pointer(tensors[1], like), pointer(tensors[2], like)
    grad, grad_source = pointer(tensors[3], like), pointer(tensors[4], like)
    k, pad, pitch = len(taps), len(taps) // 2, _pitch(shape, taps)
    grads, inputs, row = _plane(shape, taps), _plane(shape, taps), _plane((1, 1, 2 - k, columns), taps)
    for item in _items(task, tasks, shape):
        block, c, start = _locate(item, shape)
        ahead = _locate(item + 2, shape)[2] - start
        sums = (task * block_count(width) + block) * (k * k + 1) * LANES
        u, v, bias = load(terms, c), load(terms, width + c), zeros(ONE)
        for y in range(height):
            for x in range(columns):
                at = start + (y * columns + x) * width
                g = (load(stored, at) * u + v + load(grad, at)) * load(slopes, at)
                store(grads, ((y + pad) * pitch + pad + x) * LANES, g)
                bias += g
        store(partial, sums + k * k * LANES, load(partial, sums + k * k * LANES) + bias)

        # The input's gradient is a convolution with the flipped filter.
        for y in range(height):
            _convolve(grads, y, shape, taps, flipped, block, zeros(ONE), row)
            for x in range(columns):
                at = start + (y * columns + x) * width
                prefetch(source, at + ahead)
                prefetch(grad_source, at + ahead)
                store(grad_source, at, load(row, x * LANES))

        # The flipped filter's gradient, a row of taps at a time. Two sums keep the multipliers busy.
        _gather(source, start, shape, taps, inputs)
        for dy in range(k):
            even = odd = zeros(taps)
            upcoming = stored if dy == 0 else slopes if dy == 1 else grad
            for y in range(height):
                for x in range(0, columns, 2):
                    here, there = ((y + pad) * pitch + pad + x) * LANES, ((y + dy) * pitch + x) * LANES
                    even += load_run(grads, there, taps, LANES) * load(inputs, here)
                    odd += load_run(grads, there + LANES, taps, LANES) * load(inputs, here + LANES)
                    if dy < 3:
                        prefetch(upcoming, start + ahead + (y * columns + x) * width)
                        prefetch(upcoming, start + ahead + (y * columns + x + 1) * width)
            at = sums + dy * k * LANES
            store_run(partial, at, load_run(partial, at, taps, LANES) + (even + odd), LANES)


@serial  # a parallel function would drop these writes as dead code
def _write_gradients(found: np.ndarray, weight: int, bias: int) -> None:
    count = len(found) - 1
    for c in range(found.shape[1]):
        floats(bias)[c] = found[count, c]
        for tap in range(count):
            floats(weight)[c * count + tap] = found[count - 1 - tap, c]


@parallel
def backward(
    like: Any,
    tasks: int,
    shape: Shape,
    taps: Taps,
    tensors: tuple[int, int, int, int, int],
    weight: int,
    table: np.ndarray,
    sums: np.ndarray,
    from_batch: bool,
    grads: tuple[int, int, int, int],
) -> None:
    """`tensors` are x, stored, slopes, the gradient times SCALE, and x's gradient, which is written.

    `grads` receives the gradients of the convolution's weight and bias and the BatchNorm's weight and bias.
    """
    batch, width, height, columns = shape
    count = len(taps) ** 2
    terms = normalise_backward(table, sums, batch * height * columns, from_batch, grads[2], grads[3])
    flipped = _filters(weight, width, taps, True)
    partial = np.zeros((tasks, block_count(width), count + 1, LANES), np.float32)
    for task in prange(tasks):
        _differentiate(like, np.intp(task), tasks, shape, taps, tensors, flipped, terms, partial)
    _write_gradients(total(partial, width), grads[0], grads[1])
