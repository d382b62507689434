"""The depthwise convolution: z[y, x] = BIAS + sum over (i, j) of filter[i, j] * x[y + i - pad, x + j - pad].

A plane is first copied into the thread's `padded`, which has a border of zeros and a row of words for *each* row of
the image. Where factors are pairs, it joins each pixel with the one below, so one `dot` applies two rows of the filter.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from numba.core.dispatcher import Dispatcher

from timm_foldnet.fast.cpu import activation
from timm_foldnet.fast.cpu.factors import load_factor, pair_up, straddle, write_paired_up
from timm_foldnet.fast.cpu.memory import (
    address_of,
    floats_at,
    load,
    load_run,
    load_square,
    per_word,
    prefetch,
    read,
    store,
    store_apart,
)
from timm_foldnet.fast.cpu.simd import GROUP, LANES, TILE, Vector, dot, inline, transpose, zeros
from timm_foldnet.fast.cpu.tasks import Job, step
from timm_foldnet.fast.cpu.work import (
    BIAS,
    EXPECTED,
    OUTPUT_MEAN,
    SUM_TAPS,
    Work,
    kept,
    load_block,
    operand_index,
    output,
    pixel_index,
    plane_of,
    strip_of,
    take_total,
)

Array = np.ndarray


@inline
def _pack_filter(work: Work, job: Job, k: int, flip: bool) -> None:
    """Lay one block's filter out as (row of words, column, LANES). The thread's `z` is left with its float32 taps."""
    block, taps, packed = job.item, work.z[job.thread, 0], work.filters[job.layer % 2, job.item]
    first = work.parameters[job.stage].conv_weight + 4 * block * LANES * k * k
    for tap in range(0, k * k, LANES):
        store(taps, tap, transpose(load_square(first + 4 * tap, k * k, work.channels - block * LANES, k * k - tap)))
    origin, direction = (k * k - 1, -1) if flip else (0, 1)
    for i in range(0, k, per_word(packed)):
        for j in range(k):
            below = load(taps, origin + direction * (i * k + k + j)) if i + 1 < k else zeros(1)
            # In float32 this stores `below` as well, where the next tap overwrites it.
            words = pair_up(load(taps, origin + direction * (i * k + j)), below, packed)
            store(packed, i // per_word(packed) * k + j, words)


@inline
def _pad(plane: Array, height: int, width: int, first_row: int, rows: int, k: int, padded: Array) -> None:
    """Copy what the given rows of the convolution read. Row 0 of `padded` is row `first_row - k // 2`."""
    pad, step = k // 2, per_word(plane)
    zero = load(padded[len(padded) - 1], 0)  # nothing is written to the last row
    for row in range(rows + k - 1):
        y, target = first_row - pad + row, padded[row]
        here, below = y // step * width, (y + 1) // step * width
        has_here, has_below = 0 <= y < height, 0 <= y + 1 < height
        for x in range(width):
            words = load_factor(plane, here + x, y % step, padded) if has_here else zero
            if y % per_word(padded):
                words = straddle(words, load_factor(plane, below + x, 0, padded) if has_below else zero)
            store(target, pad + x, words)


@inline
def _convolve(
    work: Work, padded: Array, packed: Array, bias: Vector, rows: int, k: int, z: Array, upcoming: tuple[int, ...]
) -> None:
    """Two rows of TILE pixels at a time. Meanwhile it prefetches as much at each `upcoming` address, unless 0."""
    step, width, pitch, fetched = per_word(work.outputs), work.width, padded.shape[1], 0
    for y in range(0, rows, 2):
        # Right to left: a tile that passes the end of its row spills into the next, which is written after it.
        for x in range((width - 1) // TILE * TILE, -1, -TILE):
            upper = lower = zeros(TILE) + bias
            for i in range(0, k, per_word(packed)):
                for j in range(k):
                    tap, at = load(packed, i // per_word(packed) * k + j), (y + i) * pitch + x + j
                    upper = dot(upper, load_run(padded, at, TILE), tap)
                    lower = dot(lower, load_run(padded, at + pitch, TILE), tap)
            store_apart(z, pixel_index(y, x, width, step), upper, step)
            store_apart(z, pixel_index(y + 1, x, width, step), lower, step)
            if upcoming[0]:
                for word in range(2 * TILE // step):
                    prefetch(upcoming, fetched + word)
                fetched += 2 * TILE // step


@inline
def _following(planes: Array, block: int) -> int:
    """The address of the plane after this one, which is the next item's."""
    return address_of(planes[block + 1])


class Steps(NamedTuple):
    prepare: Dispatcher
    forward: Dispatcher
    prepare_infer: Dispatcher
    infer: Dispatcher
    prepare_backward: Dispatcher
    backward: Dispatcher
    filter_gradient: Dispatcher


@cache
def steps(k: int) -> Steps:
    """The steps for a k by k filter. The size is a constant in them, so the loops over taps unroll."""

    @step
    def prepare(work: Work, job: Job) -> None:
        """For one block: pack the filter, and estimate z's mean from that of the input and the zeros around it."""
        _pack_filter(work, job, k, False)
        taps, table, gain = work.z[job.thread, 0], work.tables[job.stage, job.item], zeros(1)
        for i in range(k):
            for j in range(k):
                inside = max(0, work.height - abs(i - k // 2)) * max(0, work.width - abs(j - k // 2))
                gain += load(taps, i * k + j) * inside
        bias = load_block(work, work.parameters[job.stage].conv_bias, job.item)
        input_mean = load(work.tables[job.stage - 1, job.item], OUTPUT_MEAN)
        store(table, BIAS, bias)
        store(table, EXPECTED, bias + input_mean * gain * (1 / (work.height * work.width)))

    @step
    def forward(work: Work, job: Job) -> None:
        """For one plane: the convolution of x_{l-1}, and `activation.forward`."""
        image, block = plane_of(work, job.item)
        x, table = output(work, job.layer - 1, image), work.tables[job.stage, block]
        a, derivative = kept(work.activations, work, job.stage, image), kept(work.derivatives, work, job.stage, image)
        padded, packed, z = work.padded[job.thread], work.filters[job.layer % 2, block], work.z[job.thread, 0]
        # The next plane's `residual.add` reads a term and a skip, and writes x.
        next_term = _following(kept(work.activations, work, job.stage - 1, image), block)
        next_skip = _following(output(work, work.layers[job.layer - 1].skip, image), block)
        sums, count = work.sums[job.part, block], len(work.mask)

        _pad(x[block], work.height, work.width, 0, work.height, k, padded)
        _convolve(work, padded, packed, load(table, BIAS), work.height, k, z, (address_of(a[block]), next_term))
        activation.forward(
            z, count, table, work.mask, a[block], derivative[block], sums, (next_skip, _following(x, block))
        )

    @step
    def prepare_infer(work: Work, job: Job) -> None:
        """For one block: pack the filter."""
        _pack_filter(work, job, k, False)

    @step
    def infer(work: Work, job: Job) -> None:
        """For one strip: the thread's `operand` = norm(gelu(convolution of x_{l-1}))."""
        image, first_row, start, count = strip_of(work, job.item)
        x, rows = output(work, job.layer - 1, image), min(work.strip_rows, work.height - first_row)
        padded, z, operand = work.padded[job.thread], work.z[job.thread], work.operand[job.thread]
        tables, filters = work.tables[job.stage], work.filters[job.layer % 2]
        groups = work.blocks // per_word(x)
        for pair in range(0, work.blocks, 2):
            for half in range(2):
                block = pair + half
                upcoming = (0 if work.fits_cache else _following(x, block) + start * 4 * LANES // per_word(x),)
                _pad(x[block], work.height, work.width, first_row, rows, k, padded)
                _convolve(work, padded, filters[block], load(tables[block], BIAS), rows, k, z[half], upcoming)
            first_z, second_z, first_table, second_table = z[0], z[1], tables[pair], tables[pair + 1]
            for pixel in range(0, count, GROUP):
                first = activation.infer(read(first_z, pixel, GROUP), first_table, x)
                second = activation.infer(read(second_z, pixel, GROUP), second_table, x)
                write_paired_up(operand, operand_index(pixel, pair // per_word(x), groups), first, second, TILE)

    @step
    def prepare_backward(work: Work, job: Job) -> None:
        """For one block: pack the flipped filter."""
        _pack_filter(work, job, k, True)

    @step
    def backward(work: Work, job: Job) -> None:
        """For one plane: the thread's `z` = x_{l-1}'s gradient through this layer, and the sums for the filter's.

        The first is the convolution of z's gradient with the flipped filter. The second is, for each tap of the
        flipped filter, the sum of x_{l-1} times the shifted gradient.
        """
        image, block = plane_of(work, job.item)
        x, grad, table = output(work, job.layer - 1, image), work.grad_inputs[image], work.tables[job.stage, block]
        a, derivative = kept(work.activations, work, job.stage, image), kept(work.derivatives, work, job.stage, image)
        padded, grad_z, sums = work.padded[job.thread], work.plane[job.thread], work.sums[job.part, block]
        height, width, pitch = work.height, work.width, padded.shape[1]

        inputs, packed, z = x[block], work.filters[job.layer % 2, block], work.z[job.thread, 0]
        # What `residual`'s steps read of this plane, and this step of the next.
        for_residual = (
            address_of(work.grad_streams[work.layers[job.layer - 1].stream, image, block]),
            address_of(kept(work.activations, work, job.stage - 1, image)[block]),
        )
        following = _following(grad, block), _following(a, block), _following(derivative, block)

        activation.backward(
            grad[block], 1.0, len(work.mask), table, a[block], derivative[block], grad_z, sums, (address_of(inputs),)
        )
        _pad(grad_z, height, width, 0, height, k, padded)
        _convolve(work, padded, packed, zeros(1), height, k, z, for_residual)

        fetched, share = 0, (width + k - 1) // k
        for i in range(k):
            even = odd = zeros(k)  # two sums for each tap of the row keep the multipliers busy
            for y in range(0, height, per_word(inputs)):
                for half in range(per_word(inputs) // per_word(padded)):
                    word, at = y // per_word(inputs) * width, (y + half + i) * pitch
                    for x in range(0, width - 1, 2):
                        even = dot(even, load_run(padded, at + x, k), load_factor(inputs, word + x, half, padded))
                        odd = dot(odd, load_run(padded, at + x + 1, k), load_factor(inputs, word + x + 1, half, padded))
                    if width % 2:
                        x = width - 1
                        even = dot(even, load_run(padded, at + x, k), load_factor(inputs, word + x, half, padded))
                for _ in range(share):
                    prefetch(following, fetched)
                    fetched += 1
            store(sums, SUM_TAPS + i * k, load_run(sums, SUM_TAPS + i * k, k) + even + odd)

    @step
    def filter_gradient(work: Work, job: Job) -> None:
        """For one block: add up the sums of `backward`, and flip them back."""
        block, total = job.item, work.z[job.thread, 0]
        gradient = floats_at(work.gradients[job.stage].conv_weight)  # (channels, k * k)
        for tap in range(k * k):
            store(total, 0, take_total(work.sums, block, SUM_TAPS + k * k - 1 - tap))
            for lane in range(min(LANES, work.channels - block * LANES)):
                gradient[(block * LANES + lane) * k * k + tap] = total[0, lane]

    return Steps(prepare, forward, prepare_infer, infer, prepare_backward, backward, filter_gradient)
