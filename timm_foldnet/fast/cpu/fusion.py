"""Packing a pointwise convolution's weights, with the BatchNorm before it fused in, and their gradient.

W (a * SCALE + SHIFT) + b = (W * SCALE) a + (W SHIFT + b), so in training that BatchNorm needs no pass over the
activations. Weights are packed anew in every pass, which costs no more than checking that they have not changed.
"""

import numpy as np

from timm_foldnet.fast.cpu.factors import as_stored, pair_up
from timm_foldnet.fast.cpu.memory import (
    broadcast,
    floats_at,
    load,
    load_lanes,
    load_run,
    load_square,
    per_word,
    store,
    store_lanes,
)
from timm_foldnet.fast.cpu.simd import LANES, Vector, add_up, inline, transpose, zeros
from timm_foldnet.fast.cpu.tasks import Job, step
from timm_foldnet.fast.cpu.work import (
    BIAS,
    EXPECTED,
    MEAN,
    SCALE,
    SHIFT,
    SUM_G,
    SUM_GA,
    Work,
    input_blocks,
    input_channels,
    load_block,
    take_total,
)


@inline
def _square(work: Work, stage: int, output_block: int, input_block: int) -> Vector:
    """A square of W: one register for each output, one lane for each input."""
    inputs, o, i = input_channels(work, stage), output_block * LANES, input_block * LANES
    return load_square(work.parameters[stage].conv_weight + 4 * (o * inputs + i), inputs, work.channels - o, inputs - i)


@inline
def pack_block(work: Work, stage: int, block: int, packed: np.ndarray) -> None:
    """W as it is, for one block of outputs, as (input words, LANES)."""
    for pair in range(0, input_blocks(work, stage), 2):
        words = pair_up(_square(work, stage, block, pair), _square(work, stage, block, pair + 1), packed)
        store(packed, pair * LANES // per_word(packed), transpose(words))


@step
def pack(work: Work, job: Job) -> None:
    """For one block of outputs: W and b as they are."""
    block = job.item
    pack_block(work, job.stage, block, work.weights[job.layer % 2, block])
    bias = load_block(work, work.parameters[job.stage].conv_bias, block)
    store(work.tables[job.stage, block], BIAS, bias)
    store(work.tables[job.stage, block], EXPECTED, bias)


@step
def pack_fused(work: Work, job: Job) -> None:
    """For one block of outputs: W * SCALE and W SHIFT + b, and z's mean, which follows from a's."""
    block, packed, scaled = job.item, work.weights[job.layer % 2, job.item], work.z[job.thread, 0]
    bias, mean = load_block(work, work.parameters[job.stage].conv_bias, block), zeros(1)
    for pair in range(0, work.blocks, 2):
        for half in range(2):
            columns = transpose(_square(work, job.stage, block, pair + half))
            table = work.tables[job.stage - 1, pair + half]
            bias += add_up(columns * broadcast(table, SHIFT * LANES, 1, LANES))
            columns = columns * broadcast(table, SCALE * LANES, 1, LANES)
            mean += add_up(columns * broadcast(table, MEAN * LANES, 1, LANES))
            store(scaled, half * LANES, columns)
        words = pair_up(load_run(scaled, 0, LANES), load_run(scaled, LANES, LANES), packed)
        store(packed, pair * LANES // per_word(packed), words)
    store(work.tables[job.stage, block], BIAS, bias)
    store(work.tables[job.stage, block], EXPECTED, bias + mean)


@step
def pack_transposed(work: Work, job: Job) -> None:
    """For one block of inputs: W, for the product that gives the input's gradient."""
    packed = work.weights[job.layer % 2, job.item]
    for pair in range(0, work.blocks, 2):
        words = pair_up(_square(work, job.stage, pair, job.item), _square(work, job.stage, pair + 1, job.item), packed)
        store(packed, pair * LANES // per_word(packed), words)


@step
def weight_gradient(work: Work, job: Job) -> None:
    """For one block of inputs, from the fused weight's gradient G: W's gradient, G * SCALE + grad_b SHIFT.

    The two sums that the BatchNorm's backward pass needs follow too: sum(g) = grad_b W, and sum(g * a) = sum(G * W).
    """
    block, inputs = job.item, input_channels(work, job.stage)
    weight, gradients = work.parameters[job.stage].conv_weight, work.gradients[job.stage]
    scale, shift = zeros(1) + 1.0, zeros(1)
    if job.stage > 0:
        scale, shift = load(work.tables[job.stage - 1, block], SCALE), load(work.tables[job.stage - 1, block], SHIFT)

    total, products, lanes = zeros(1), zeros(1), inputs - block * LANES
    for o in range(work.channels):
        fused, grad_bias = take_total(work.weight_sums, block, o), floats_at(gradients.conv_bias)[o]
        offset = 4 * (o * inputs + block * LANES)
        store_lanes(gradients.conv_weight + offset, lanes, fused * scale + shift * grad_bias, None)
        row = as_stored(load_lanes(weight + offset, lanes, None), work.weights)  # as `input_gradient` used it
        total += row * grad_bias
        products += row * fused
    if job.stage > 0:
        store(work.sums[0, block], SUM_G, total)
        store(work.sums[0, block], SUM_GA, products)
