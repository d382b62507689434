"""The pointwise convolution, z[pixel, o] = BIAS[o] + sum over i of input[pixel, i] * W[o, i], one strip at a time.

The stem is the same product, with an image's patches as its input. A product keeps the sums of TILE pixels by two
blocks of outputs in registers. Paired factors join an input channel with the one a block further on, so a
strip is first laid out in the thread's `operand`. `fusion` packs the weights to match.
"""

import numpy as np

from timm_foldnet.fast.cpu import activation, fixed_point, fusion
from timm_foldnet.fast.cpu.factors import load_factor, read_paired_up
from timm_foldnet.fast.cpu.memory import address_of, broadcast, load, load_run, per_word, prefetch, read, store, write
from timm_foldnet.fast.cpu.simd import LANES, TILE, Vector, and_bits, dot, from_integers, inline, view, zeros
from timm_foldnet.fast.cpu.tasks import Job, step
from timm_foldnet.fast.cpu.work import BIAS, Work, input_channels, kept, operand_index, output, strip_of

Array = np.ndarray
Upcoming = tuple[int, ...]  # addresses to prefetch from, or zeros


@inline
def _copy_operand(work: Work, job: Job, planes: Array, start: int, count: int) -> int:
    """From (blocks, words, LANES) to (tiles, groups, TILE, LANES). Returns the number of groups of LANES words."""
    operand = work.operand[job.thread]
    groups = len(planes) // per_word(operand)
    if fixed_point.in_use(work):
        fixed_point.round_tiles(work, planes, start, count, operand, work.units[job.thread])
        return groups
    for block in range(0, len(planes), 2):
        first, second, group = planes[block], planes[block + 1], block // per_word(operand)
        for pixel in range(0, count, TILE):
            words = read_paired_up(first, second, start + pixel, TILE, operand)
            store(operand, operand_index(pixel, group, groups), words)
    return groups


@inline
def _multiply_tile(
    operand: Array, pixel: int, groups: int, channels: int, weights: Array, biases: tuple[Vector, Vector], both: bool
) -> tuple[Vector, Vector]:
    """TILE pixels of the two blocks of outputs that `weights` starts with, from so many input `channels`.

    Unless `both`, the second block is padding, and is left at its bias.
    """
    first_weights, second_weights = weights[0], weights[1]
    first, second = zeros(TILE) + biases[0], zeros(TILE) + biases[1]
    for group in range(groups):
        word = (pixel * groups + group * TILE) * LANES
        for lane in range(min(LANES, channels - group * LANES * per_word(operand))):  # the others are padding
            inputs = broadcast(operand, word + lane, LANES, TILE)
            first = dot(first, inputs, load(first_weights, group * LANES + lane))
            if both:
                second = dot(second, inputs, load(second_weights, group * LANES + lane))
    return first, second


@inline
def _prefetch_tile(upcoming: Upcoming, pixel: int, like: Array) -> None:
    for word in range(TILE // per_word(like)):
        prefetch(upcoming, pixel // per_word(like) + word)


@inline
def _multiply(
    work: Work,
    job: Job,
    pair: int,
    groups: int,
    channels: int,
    count: int,
    biases: tuple[Vector, Vector],
    both: bool,
    out: Array,
    upcoming: Upcoming,
) -> None:
    """`count` pixels of a pair of blocks, into out[0] and out[1]. It prefetches as many at each `upcoming` address."""
    operand, weights = work.operand[job.thread], work.product_weights[job.layer % 2, pair:]
    first_out, second_out, start = out[0], out[1], (zeros(1), zeros(1)) if fixed_point.in_use(work) else biases
    for pixel in range(0, count, TILE):
        first, second = _multiply_tile(operand, pixel, groups, channels, weights, start, both)
        if fixed_point.in_use(work):
            unit = load(work.units[job.thread], pixel // TILE)
            first = from_integers(first) * (unit * load(work.weight_units, pair)) + biases[0]
            second = from_integers(second) * (unit * load(work.weight_units, pair + 1)) + biases[1]
        write(first_out, pixel, first)
        write(second_out, pixel, second)
        _prefetch_tile(upcoming, pixel, work.outputs)


@inline
def _has_second(pair: int, channels: int) -> bool:
    """Whether the second block of a pair holds any of so many channels."""
    return (pair + 1) * LANES < channels


@inline
def _addresses(planes: Array, block: int, word: int) -> tuple[int, int]:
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
    inputs, z = _inputs(work, job.stage, image), work.z[job.thread]
    a, derivative = kept(work.activations, work, job.stage, image), kept(work.derivatives, work, job.stage, image)
    word, (ahead, next_word) = start // per_word(a), _next_strip(work, job.item)

    groups, channels = _copy_operand(work, job, inputs, start, count), input_channels(work, job.stage)
    for pair in range(0, work.blocks, 2):
        upcoming = _addresses(a, pair, word) + _addresses(inputs, pair + ahead, next_word)
        biases, both = _biases(work, job.stage, pair), _has_second(pair, work.channels)
        _multiply(work, job, pair, groups, channels, count, biases, both, z, upcoming)
        for block in range(pair, pair + 2):
            table, sums, mask = work.tables[job.stage, block], work.sums[job.part, block], work.mask[start:]
            activation.forward(z[block - pair], count, table, mask, a[block, word:], derivative[block, word:], sums, ())


@step
def infer(work: Work, job: Job) -> None:
    """x_l = norm(gelu(product)) + skip, of the thread's `operand` or, in the stem, of the patches.

    The weights of each two blocks are packed just before their use, so that their only copy is in the L1 cache.
    """
    image, _, start, count = strip_of(work, job.item)
    out, skip = output(work, job.layer, image), output(work, work.layers[job.layer].skip, image)
    operand, panel, mask = work.operand[job.thread], work.panel[job.thread], work.mask[start:]
    channels, groups, word = input_channels(work, job.stage), work.blocks // per_word(out), start // per_word(out)
    if job.layer == 0:
        groups = _copy_operand(work, job, work.patches[image], start, count)
    share = (
        2 * work.channels * TILE + count - 1
    ) // count  # of the next two blocks' weights, for each tile to prefetch

    for pair in range(0, work.blocks, 2):
        both = _has_second(pair, work.channels)
        for half in range(1 + both):
            fusion.pack_block(work, job.stage, pair + half, panel[half])
        biases, next_weights = _biases(work, job.stage, pair), _next_weights(work, job.stage, pair)
        first_table, second_table = work.tables[job.stage, pair], work.tables[job.stage, pair + 1]
        first_skip, second_skip = skip[pair, word:], skip[pair + 1, word:]
        first_out, second_out = out[pair, word:], out[pair + 1, word:]
        for pixel in range(0, count, TILE):
            if not work.fits_cache:
                _prefetch_tile((address_of(first_skip), address_of(second_skip)), pixel, out)
            for line in range(share):
                prefetch((next_weights,), pixel // TILE * share + line)
            first, second = _multiply_tile(operand, pixel, groups, channels, panel, biases, both)
            _finish_tile(first, first_table, first_skip, job.layer > 0, mask, pixel, first_out)
            if both:
                _finish_tile(second, second_table, second_skip, job.layer > 0, mask, pixel, second_out)


@inline
def _next_weights(work: Work, stage: int, pair: int) -> int:
    """The address of the weights that are packed after those of this pair of blocks."""
    if pair + 2 < work.blocks:
        return work.parameters[stage].conv_weight + 4 * (pair + 2) * LANES * input_channels(work, stage)
    return work.parameters[min(stage + 2, len(work.parameters) - 1)].conv_weight


@inline
def _finish_tile(z: Vector, table: Array, skip: Array, has_skip: bool, mask: Array, pixel: int, out: Array) -> None:
    value = activation.infer(z, table, out)
    if has_skip:
        value += read(skip, pixel, TILE)
    write(out, pixel, and_bits(value, broadcast(mask, pixel, 1, TILE)))


@step
def backward(work: Work, job: Job) -> None:
    """The thread's `strip` = z's gradient, and its share of the weights' gradient."""
    image, _, start, count = strip_of(work, job.item)
    grad, grad_z = work.grad_streams[work.layers[job.layer].stream, image], work.strip[job.thread]
    a, derivative = kept(work.activations, work, job.stage, image), kept(work.derivatives, work, job.stage, image)
    factor, factors, word = work.drop_path[job.layer, image], work.product_strip[job.thread], start // per_word(a)
    for block in range(work.blocks):
        table, sums = work.tables[job.stage, block], work.sums[job.part, block]
        activation.backward(
            grad[block, word:], factor, count, table, a[block, word:], derivative[block, word:], grad_z[block], sums, ()
        )
        if fixed_point.in_use(work):
            store(work.units[job.thread], block, fixed_point.round_channels(grad_z[block], count, factors[block]))
    _add_weight_gradient(work, job)


@inline
def _add_weight_gradient(work: Work, job: Job) -> None:
    """weight_sums[i, o] += the sum of strip[pixel, o] * input[pixel, i].

    That sum runs over pixels, which is how a plane's words are paired already.
    """
    image, _, start, count = strip_of(work, job.item)
    inputs, factors = _inputs(work, job.stage, image), work.product_strip[job.thread]
    a, derivative = kept(work.activations, work, job.stage, image), kept(work.derivatives, work, job.stage, image)
    word, words = start // per_word(a), count // per_word(a)
    ahead, next_word = _next_strip(work, job.item)

    tiles, halves = work.blocks * LANES // TILE, per_word(inputs) // per_word(factors)
    share = (words + tiles - 1) // tiles  # of the next strip, for each tile to prefetch
    for pair in range(0, len(inputs), 2):
        first_inputs, second_inputs = inputs[pair, word:], inputs[pair + 1, word:]
        first_unit = second_unit = zeros(1)
        if fixed_point.in_use(work):
            first_unit = fixed_point.round_channels(first_inputs, count, work.product_inputs[job.thread, 0])
            second_unit = fixed_point.round_channels(second_inputs, count, work.product_inputs[job.thread, 1])
            first_inputs, second_inputs = work.product_inputs[job.thread, 0], work.product_inputs[job.thread, 1]
        first_sums, second_sums = work.weight_sums[job.part, pair], work.weight_sums[job.part, pair + 1]
        upcoming = _addresses(a, pair + ahead, next_word) + _addresses(derivative, pair + ahead, next_word)
        upcoming_inputs = _addresses(inputs, pair + ahead, next_word)
        for tile in range(tiles):
            o = tile * TILE
            grads, first, second = factors[o // LANES], zeros(TILE), zeros(TILE)
            for i in range(words):
                for half in range(halves):
                    outputs = broadcast(grads, (i * halves + half) * LANES + o % LANES, 1, TILE)
                    first = dot(first, outputs, load_factor(first_inputs, i, half, grads))
                    second = dot(second, outputs, load_factor(second_inputs, i, half, grads))
                if i < share:
                    prefetch(upcoming + upcoming_inputs, tile * share + i)
            if fixed_point.in_use(work):
                units = broadcast(work.units[job.thread], o, 1, TILE)
                first, second = from_integers(first) * units * first_unit, from_integers(second) * units * second_unit
            store(first_sums, o, load_run(first_sums, o, TILE) + first)
            store(second_sums, o, load_run(second_sums, o, TILE) + second)


@step
def input_gradient(work: Work, job: Job) -> None:
    """After `backward`: grad_inputs[pixel, i] = sum over o of strip[pixel, o] * W[o, i]."""
    image, _, start, count = strip_of(work, job.item)
    out = work.grad_inputs[image] if job.layer > 0 else work.grad_patches[image]
    grad = work.grad_streams[work.layers[job.layer].stream, image]
    word, (ahead, next_word) = start // per_word(out), _next_strip(work, job.item)

    groups = _copy_operand(work, job, work.strip[job.thread], 0, count)
    for pair in range(0, len(out), 2):
        upcoming = _addresses(grad, pair + ahead, next_word) + _addresses(out, pair + ahead, next_word)
        targets, both = (out[pair, word:], out[pair + 1, word:]), _has_second(pair, input_channels(work, job.stage))
        _multiply(work, job, pair, groups, work.channels, count, (zeros(1), zeros(1)), both, targets, upcoming)
