"""The pointwise convolution, z[pixel, o] = BIAS[o] + sum over i of input[pixel, i] * W[o, i], one strip at a time.

The stem is the same product, with an image's patches as its input. A product keeps the sums of TILE pixels by two
blocks of outputs in registers. In bfloat16 its words pair an input channel with the one a block further on, so a
strip is first copied into the thread's `operand`. `fusion` packs the weights to match.
"""

import numpy as np

from timm_foldnet.fast.cpu import activation
from timm_foldnet.fast.cpu.memory import (
    address_of,
    broadcast,
    load,
    load_run,
    per_word,
    prefetch,
    read_paired_up,
    store,
    write,
)
from timm_foldnet.fast.cpu.simd import LANES, TILE, Vector, dot, inline, view, zeros
from timm_foldnet.fast.cpu.tasks import Job, step
from timm_foldnet.fast.cpu.work import BIAS, Work, input_channels, kept, output, strip_of

Array = np.ndarray
Upcoming = tuple[int, ...]  # addresses to prefetch from, or zeros


@inline
def _copy_operand(planes: Array, start: int, count: int, operand: Array) -> int:
    """From (blocks, words, LANES) to (tiles, groups, TILE, LANES). Returns the number of groups of LANES words."""
    groups = len(planes) // per_word(planes)
    for block in range(0, len(planes), 2):
        first, second, group = planes[block], planes[block + 1], block // per_word(planes)
        for pixel in range(0, count, TILE):
            store(operand, pixel * groups + group * TILE, read_paired_up(first, second, start + pixel, TILE))
    return groups


@inline
def _multiply(
    operand: Array,
    groups: int,
    channels: int,
    count: int,
    weights: Array,
    biases: tuple[Vector, Vector],
    out: Array,
    upcoming: Upcoming,
    next_weights: tuple[int, int],
) -> None:
    """out[0] and out[1], from so many input `channels`, for the two blocks that `weights` starts with.

    It prefetches `count` pixels at each `upcoming` address, and at `next_weights[0]` so many registers for each tile.
    """
    first_weights, second_weights, first_out, second_out = weights[0], weights[1], out[0], out[1]
    for pixel in range(0, count, TILE):
        first, second = zeros(TILE) + biases[0], zeros(TILE) + biases[1]
        for group in range(groups):
            for lane in range(min(LANES, channels - group * LANES * per_word(operand))):  # the others are padding
                inputs = broadcast(operand, (pixel * groups + group * TILE) * LANES + lane, LANES, TILE)
                first = dot(first, inputs, load(first_weights, group * LANES + lane))
                second = dot(second, inputs, load(second_weights, group * LANES + lane))
        write(first_out, pixel, first)
        write(second_out, pixel, second)
        if upcoming[0]:
            for word in range(TILE // per_word(operand)):
                prefetch(upcoming, pixel // per_word(operand) + word)
        for word in range(next_weights[1]):
            prefetch((next_weights[0],), pixel // TILE * next_weights[1] + word)


@inline
def _both(planes: Array, block: int, word: int) -> tuple[int, int]:
    """The addresses of one word in two blocks."""
    return address_of(planes[block, word]), address_of(planes[block + 1, word])


@inline
def _next_strip(work: Work, item: int) -> tuple[int, int]:
    """How many planes further on the next item lies, and its first word."""
    image, _, start, _ = strip_of(work, item + 1)
    return (image - item // work.strips) * work.blocks, start // per_word(work.outputs)


@view
def _inputs(work: Work, stage: int, image: int) -> Array:
    return kept(work.activations, work, stage - 1, image) if stage > 0 else work.patches[image]


@inline
def _biases(work: Work, stage: int, block: int) -> tuple[Vector, Vector]:
    return load(work.tables[stage, block], BIAS), load(work.tables[stage, block + 1], BIAS)


@step
def forward(work: Work, job: Job) -> None:
    """The product, and `activation.forward`. The weights include the BatchNorm before them."""
    image, _, start, count = strip_of(work, job.item)
    inputs, operand, z = _inputs(work, job.stage, image), work.operand[job.thread], work.z[job.thread]
    a, derivative = kept(work.activations, work, job.stage, image), kept(work.derivatives, work, job.stage, image)
    weights, word = work.weights[job.layer % 2], start // per_word(a)
    ahead, next_word = _next_strip(work, job.item)

    groups, channels = _copy_operand(inputs, start, count, operand), input_channels(work, job.stage)
    for pair in range(0, work.blocks, 2):
        upcoming = _both(a, pair, word) + _both(inputs, pair + ahead, next_word)
        _multiply(operand, groups, channels, count, weights[pair:], _biases(work, job.stage, pair), z, upcoming, (0, 0))
        for block in range(pair, pair + 2):
            table, sums, mask = work.tables[job.stage, block], work.sums[job.part, block], work.mask[start:]
            activation.forward(z[block - pair], count, table, mask, a[block, word:], derivative[block, word:], sums, ())


@step
def infer(work: Work, job: Job) -> None:
    """x_l = norm(gelu(product)) + skip, of the thread's `strip` or, in the stem, of the patches."""
    image, _, start, count = strip_of(work, job.item)
    out, skip = output(work, job.layer, image), output(work, work.layers[job.layer].skip, image)
    operand, z, weights = work.operand[job.thread], work.z[job.thread], work.weights[job.layer % 2]
    inputs, first = (work.strip[job.thread], 0) if job.layer > 0 else (work.patches[image], start)
    word = start // per_word(out)

    # At a small batch, packing the next layer's weights would wait for memory. Each product fetches its share of them.
    next_weight = work.parameters[min(job.stage + 2, len(work.parameters) - 1)].conv_weight
    share = work.channels**2 // (LANES * work.batch * work.strips * work.blocks // 2)  # in registers

    groups, channels = _copy_operand(inputs, first, count, operand), input_channels(work, job.stage)
    for pair in range(0, work.blocks, 2):
        fetch = next_weight + (job.item * work.blocks + pair) // 2 * share * 4 * LANES, share * TILE // count
        upcoming = (0, 0) if work.fits_cache else _both(skip, pair, word)
        _multiply(operand, groups, channels, count, weights[pair:], _biases(work, job.stage, pair), z, upcoming, fetch)
        for block in range(pair, pair + 2):
            table, mask = work.tables[job.stage, block], work.mask[start:]
            if job.layer > 0:
                activation.infer(z[block - pair], count, table, mask, skip[block, word:], out[block, word:])
            else:
                activation.infer(z[block - pair], count, table, mask, None, out[block, word:])


@step
def backward(work: Work, job: Job) -> None:
    """The thread's `strip` = z's gradient, and weight_sums[i, o] += the sum of strip[pixel, o] * input[pixel, i].

    That sum runs over pixels, which is how a plane's words are paired already.
    """
    image, _, start, count = strip_of(work, job.item)
    grad, grad_z = work.grad_streams[work.layers[job.layer].stream, image], work.strip[job.thread]
    a, derivative = kept(work.activations, work, job.stage, image), kept(work.derivatives, work, job.stage, image)
    inputs, factor = _inputs(work, job.stage, image), work.drop_path[job.layer, image]
    word, words = start // per_word(a), count // per_word(a)
    ahead, next_word = _next_strip(work, job.item)

    for block in range(work.blocks):
        table, sums = work.tables[job.stage, block], work.sums[job.part, block]
        activation.backward(
            grad[block, word:], factor, count, table, a[block, word:], derivative[block, word:], grad_z[block], sums, ()
        )

    tiles = work.blocks * LANES // TILE
    share = (words + tiles - 1) // tiles  # of the next strip, for each tile to prefetch
    for pair in range(0, len(inputs), 2):
        first_inputs, second_inputs = inputs[pair, word:], inputs[pair + 1, word:]
        first_sums, second_sums = work.weight_sums[job.part, pair], work.weight_sums[job.part, pair + 1]
        upcoming = _both(a, pair + ahead, next_word) + _both(derivative, pair + ahead, next_word)
        upcoming_inputs = _both(inputs, pair + ahead, next_word)
        for tile in range(tiles):
            o = tile * TILE
            grads, first, second = grad_z[o // LANES], zeros(TILE), zeros(TILE)
            for i in range(words):
                outputs = broadcast(grads, i * LANES + o % LANES, 1, TILE)
                first = dot(first, outputs, load(first_inputs, i))
                second = dot(second, outputs, load(second_inputs, i))
                if i < share:
                    prefetch(upcoming + upcoming_inputs, tile * share + i)
            store(first_sums, o, load_run(first_sums, o, TILE) + first)
            store(second_sums, o, load_run(second_sums, o, TILE) + second)


@step
def input_gradient(work: Work, job: Job) -> None:
    """After `backward`: grad_inputs[pixel, i] = sum over o of strip[pixel, o] * W[o, i]."""
    image, _, start, count = strip_of(work, job.item)
    out = work.grad_inputs[image] if job.layer > 0 else work.grad_patches[image]
    grad = work.grad_streams[work.layers[job.layer].stream, image]
    operand, weights, word = work.operand[job.thread], work.weights[job.layer % 2], start // per_word(out)
    ahead, next_word = _next_strip(work, job.item)

    groups = _copy_operand(work.strip[job.thread], 0, count, operand)
    for pair in range(0, len(out), 2):
        upcoming = _both(grad, pair + ahead, next_word) + _both(out, pair + ahead, next_word)
        targets = out[pair, word:], out[pair + 1, word:]
        _multiply(
            operand, groups, work.channels, count, weights[pair:], (zeros(1), zeros(1)), targets, upcoming, (0, 0)
        )
