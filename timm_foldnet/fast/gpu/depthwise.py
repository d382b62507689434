"""The depthwise convolution of channels-last images, in both directions.

x, z, a and their gradients are (images, height, width, C), and the filters are (C, K, K).
A program is one warp. It takes LANES channels of a strip of STRIP columns from the top of an image to the bottom.
The filter and the sums of the K rows under way stay in registers, as tuples, so each row is read once.
Few such warps fit a multiprocessor, so each asks for its next row before it works on this one.
"""

# ruff: noqa: UP037
import triton
import triton.language as tl

from timm_foldnet.fast.gpu.batchnorm import PIVOT
from timm_foldnet.fast.gpu.gelu import gelu

Vectors = tuple[tl.tensor, ...]  # quoted where it is used, or Triton would try to compile it


@triton.jit
def _repeat(value: tl.tensor, COUNT: tl.constexpr) -> "Vectors":
    values: "Vectors" = ()
    for _ in tl.static_range(COUNT):
        values += (value,)
    return values


@triton.jit
def _taps(filters: tl.tensor, c: tl.tensor, C: tl.constexpr, K: tl.constexpr, FLIP: tl.constexpr) -> "Vectors":
    taps: "Vectors" = ()
    for i in tl.static_range(K * K):
        taps += (tl.load(filters + c * K * K + (K * K - 1 - i if FLIP else i), c < C, 0.0),)
    return taps


@triton.jit
def _read(
    image: tl.tensor, real: tl.tensor, row: tl.tensor, left: tl.tensor, height: tl.tensor, width: tl.tensor,
    C: tl.constexpr, COUNT: tl.constexpr,
) -> "Vectors":  # fmt: skip
    """COUNT pixels of a row. Those outside the image are zero."""
    pixels: "Vectors" = ()
    start, real = image + (row * width + left) * C, real & (row >= 0) & (row < height)
    for i in tl.static_range(COUNT):
        pixels += (tl.load(start + i * C, real & (left + i >= 0) & (left + i < width), 0.0),)
    return pixels


@triton.jit
def _widen(pixels: "Vectors") -> "Vectors":
    wide: "Vectors" = ()
    for i in tl.static_range(len(pixels)):
        wide += (pixels[i].to(tl.float32),)
    return wide


@triton.jit
def _descend(
    sums: "Vectors", start: tl.tensor, taps: "Vectors", pixels: "Vectors", K: tl.constexpr, STRIP: tl.constexpr
) -> "tuple[Vectors, Vectors]":
    """Add a row of pixels to the K rows of output that see it. Returns those still open, and the finished one."""
    still_open: "Vectors" = ()
    finished: "Vectors" = ()
    for i in tl.static_range(K):
        for column in tl.static_range(STRIP):
            if i == 0:  # noqa: SIM108 (Triton would index the tuple in either case)
                total = start
            else:
                total = sums[(i - 1) * STRIP + column]
            for j in tl.static_range(K):
                total += taps[i * K + j] * pixels[column + j]
            if i < K - 1:
                still_open += (total,)
            else:
                finished += (total,)
    return still_open, finished


@triton.jit(do_not_specialize=["height", "width", "jobs"])
def forward(
    x: tl.tensor, filters: tl.tensor, bias: tl.tensor, z: tl.tensor, a: tl.tensor, table: tl.tensor, parts: tl.tensor,
    height: tl.tensor, width: tl.tensor, jobs: tl.tensor,
    C: tl.constexpr, K: tl.constexpr, STRIP: tl.constexpr, LANES: tl.constexpr, FROM_BATCH: tl.constexpr,
) -> None:  # fmt: skip
    """z = conv(x) unless that is None, a = gelu(z) - pivot, and the sums of `activation.moments`.

    With frozen statistics the table has its pivot already, so that no image depends on another.
    """
    c = tl.program_id(0) * LANES + tl.arange(0, LANES)
    real, taps, start = c < C, _taps(filters, c, C, K, False), tl.load(bias + c, c < C, 0.0)
    if FROM_BATCH:
        centre = start
        for i in tl.static_range(K):
            around = _read(x + c, real, height // 2 - K // 2 + i, width // 2 - K // 2, height, width, C, K)
            for j in tl.static_range(K):
                centre += taps[i * K + j] * around[j]
        pivot = gelu(centre.to(a.dtype.element_ty).to(tl.float32))[0]
        tl.store(table + PIVOT * C + c, pivot, real & (tl.program_id(1) == 0))
    else:
        pivot = tl.load(table + PIVOT * C + c, real, 0.0)
    total = tl.zeros((LANES,), tl.float32)
    squares, strips = total, tl.cdiv(width, STRIP)
    for job in range(tl.program_id(1), jobs, tl.num_programs(1)):
        image, left = tl.cast(job // strips, tl.int64) * height * width * C + c, job % strips * STRIP
        sums = _repeat(start, (K - 1) * STRIP)
        ahead = _read(x + image, real, 0, left - K // 2, height, width, C, STRIP + K - 1)
        for row in range(height + K // 2):
            pixels = _widen(ahead)
            ahead = _read(x + image, real, row + 1, left - K // 2, height, width, C, STRIP + K - 1)
            sums, finished = _descend(sums, start, taps, pixels, K, STRIP)
            at = image + ((row - K // 2) * width + left) * C
            for column in tl.static_range(STRIP):
                inside = real & (row >= K // 2) & (left + column < width)
                rounded = finished[column].to(a.dtype.element_ty)  # the backward pass sees no more than this
                value = tl.where(inside, gelu(rounded.to(tl.float32))[0] - pivot, 0.0)
                if z is not None:
                    tl.store(z + at + column * C, rounded, inside)
                tl.store(a + at + column * C, value, inside)
                total += value
                squares += value * value
    tl.store(parts + tl.program_id(1) * 2 * C + c, total, real)
    tl.store(parts + tl.program_id(1) * 2 * C + C + c, squares, real)


@triton.jit(do_not_specialize=["height", "width", "jobs"])
def backward(
    x: tl.tensor, filters: tl.tensor, grad_z: tl.tensor, grad_x: tl.tensor, parts: tl.tensor,
    height: tl.tensor, width: tl.tensor, jobs: tl.tensor,
    C: tl.constexpr, K: tl.constexpr, STRIP: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of x, which is a convolution with the filter flipped, and partial sums of the filter's."""
    c = tl.program_id(0) * LANES + tl.arange(0, LANES)
    real, taps, zero = c < C, _taps(filters, c, C, K, True), tl.zeros((LANES,), tl.float32)
    grads, strips = _repeat(zero, K * K), tl.cdiv(width, STRIP)
    for job in range(tl.program_id(1), jobs, tl.num_programs(1)):
        image, left = tl.cast(job // strips, tl.int64) * height * width * C + c, job % strips * STRIP
        sums = _repeat(zero, (K - 1) * STRIP)
        window: "Vectors" = ()  # x in the rows of `sums`
        for i in tl.static_range(1, K):
            window += _widen(_read(x + image, real, K // 2 - i, left, height, width, C, STRIP))
        ahead = _read(grad_z + image, real, 0, left - K // 2, height, width, C, STRIP + K - 1)
        x_ahead = _read(x + image, real, K // 2, left, height, width, C, STRIP)
        for row in range(height + K // 2):
            pixels, inputs = _widen(ahead), _widen(x_ahead) + window
            ahead = _read(grad_z + image, real, row + 1, left - K // 2, height, width, C, STRIP + K - 1)
            x_ahead = _read(x + image, real, row + 1 + K // 2, left, height, width, C, STRIP)
            sums, finished = _descend(sums, zero, taps, pixels, K, STRIP)
            updated: "Vectors" = ()
            for tap in tl.static_range(K * K):
                total = grads[tap]
                for column in tl.static_range(STRIP):
                    total += inputs[tap // K * STRIP + column] * pixels[column + tap % K]
                updated += (total,)
            grads, window = updated, inputs[: (K - 1) * STRIP]
            at = image + ((row - K // 2) * width + left) * C
            for column in tl.static_range(STRIP):
                tl.store(grad_x + at + column * C, finished[column], real & (row >= K // 2) & (left + column < width))
    for tap in tl.static_range(K * K):
        tl.store(parts + (tl.program_id(1) * C + c) * K * K + K * K - 1 - tap, grads[tap], real)
