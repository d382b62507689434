"""BatchNorm's arithmetic on one number a channel. Each step's item is a block of channels.

Activations are stored minus a pivot near their mean. That keeps the variance, and bfloat16, accurate in a channel
whose mean is far above its spread.
"""

from timm_foldnet.fast.cpu.gelu import gelu
from timm_foldnet.fast.cpu.memory import first_lanes, load, store
from timm_foldnet.fast.cpu.simd import LANES, Vector, inline, maximum, root_of_sum, zeros
from timm_foldnet.fast.cpu.tasks import Job, step
from timm_foldnet.fast.cpu.work import (
    BIAS,
    EXPECTED,
    GRAD_SCALE,
    GRAD_SHIFT,
    INVERSE_STD,
    MEAN,
    OUTPUT_MEAN,
    PIVOT,
    SCALE,
    SHIFT,
    SUM_A,
    SUM_AA,
    SUM_G,
    SUM_GA,
    Work,
    load_block,
    store_block,
    take_total,
)


@step
def choose_pivot(work: Work, job: Job) -> None:
    """PIVOT = gelu(EXPECTED), or the running mean where that is the mean in use."""
    table, norm = work.tables[job.stage, job.item], work.norms[job.stage]
    if norm.training:
        store(table, PIVOT, gelu(load(table, EXPECTED), work.outputs)[0])
    else:
        store(table, PIVOT, load_block(work, norm.running_mean, job.item))
    if job.stage % 2 == 0:  # the mean of a BatchNorm's output is its bias
        mean = load_block(work, work.parameters[job.stage].norm_bias, job.item)
        if job.layer > 0:
            mean += load(work.tables[2 * work.layers[job.layer].skip, job.item], OUTPUT_MEAN)
        store(table, OUTPUT_MEAN, mean)


@inline
def _fill_table(work: Work, stage: int, block: int, mean: Vector, variance: Vector) -> None:
    """SCALE = weight / sqrt(variance + eps), and SHIFT = bias - mean * SCALE."""
    table, parameters = work.tables[stage, block], work.parameters[stage]
    inverse_std = first_lanes(1.0 / root_of_sum(variance, work.norms[stage].eps), work.channels - block * LANES)
    scale = load_block(work, parameters.norm_weight, block) * inverse_std
    store(table, MEAN, mean)
    store(table, INVERSE_STD, inverse_std)
    store(table, SCALE, scale)
    store(table, SHIFT, load_block(work, parameters.norm_bias, block) - mean * scale)


@step
def forward(work: Work, job: Job) -> None:
    """Fill the table from the sums of a and a * a, and move the running statistics. In eval mode, use those."""
    block, norm, count = job.item, work.norms[job.stage], work.batch * work.height * work.width
    mean = take_total(work.sums, block, SUM_A) / count
    variance = maximum(0.0, take_total(work.sums, block, SUM_AA) / count - mean * mean)
    running_mean, running_var = load_block(work, norm.running_mean, block), load_block(work, norm.running_var, block)
    if norm.training:
        batch_mean, unbiased = mean + load(work.tables[job.stage, block], PIVOT), variance * (count / (count - 1))
        store_block(work, norm.running_mean, block, running_mean + (batch_mean - running_mean) * norm.momentum)
        store_block(work, norm.running_var, block, running_var + (unbiased - running_var) * norm.momentum)
    else:
        mean, variance = zeros(1), running_var  # the pivot is the running mean
    _fill_table(work, job.stage, block, mean, variance)


@step
def infer(work: Work, job: Job) -> None:
    """Fill the table from the convolution's bias and the running statistics, for activations with no pivot."""
    block, norm = job.item, work.norms[job.stage]
    store(work.tables[job.stage, block], BIAS, load_block(work, work.parameters[job.stage].conv_bias, block))
    mean, variance = load_block(work, norm.running_mean, block), load_block(work, norm.running_var, block)
    _fill_table(work, job.stage, block, mean, variance)


@step
def backward(work: Work, job: Job) -> None:
    """From the sums of g and g * a: the parameters' gradients, and the terms through which the statistics act.

    grad_bias = sum(g), and grad_weight = sum(g * (a - MEAN)) * INVERSE_STD.
    """
    block, table, gradients = job.item, work.tables[job.stage, job.item], work.gradients[job.stage]
    mean, inverse_std = load(table, MEAN), load(table, INVERSE_STD)
    grad_bias = take_total(work.sums, block, SUM_G)
    grad_weight = (take_total(work.sums, block, SUM_GA) - mean * grad_bias) * inverse_std
    store_block(work, gradients.norm_bias, block, grad_bias)
    store_block(work, gradients.norm_weight, block, grad_weight)

    share = zeros(1)
    if work.norms[job.stage].training:
        share = load(table, SCALE) / -(work.batch * work.height * work.width)
    grad_scale = share * inverse_std * grad_weight
    store(table, GRAD_SCALE, grad_scale)
    store(table, GRAD_SHIFT, share * grad_bias - grad_scale * mean)
