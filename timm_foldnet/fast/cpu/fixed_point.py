"""The factors of the pointwise products as 16-bit integers, for processors that multiply pairs of those, not bfloat16.

A group of numbers is stored as whole multiples of its *unit*, which is its Euclidean norm over NORM. Each then fits
16 bits and, by the Cauchy-Schwarz inequality, the dot product of two groups fits 32. NaN lives on in the unit.

| product         | a group of the first factor        | of the second                          |
| --------------- | ---------------------------------- | -------------------------------------- |
| with weights    | a tile of pixels, in all channels  | the weights of one output              |
| their gradient  | one channel of a strip of inputs   | one channel of a strip of z's gradient |

Channels can differ in size by orders of magnitude, which their weights make up for. A shared unit would lose the small
ones. So each input is first multiplied by its *balance*, the norm of its weights, and those are divided by it.
"""

from functools import cache

import numpy as np
from numba.core.dispatcher import Dispatcher

from timm_foldnet.fast.cpu.factors import pair_neighbours, pair_up
from timm_foldnet.fast.cpu.memory import broadcast, load, load_run, per_word, read, store
from timm_foldnet.fast.cpu.simd import (
    HAS_BFLOAT16,
    LANES,
    TILE,
    Vector,
    add_lanes,
    add_up,
    inline,
    root_of_sum,
    transpose,
    zeros,
)
from timm_foldnet.fast.cpu.tasks import Job, step
from timm_foldnet.fast.cpu.work import Work, input_blocks, operand_index

Array = np.ndarray
NORM = 32_000
TINY = 1e-30  # is added to each sum of squares, which may be zero or have underflowed


@inline
def in_use(work: Work) -> bool:
    """`Plan.fixed_point`, read from the type that the plan gave the operand. So it is a constant, once compiled."""
    return per_word(work.operand) == 2 and not HAS_BFLOAT16


@inline
def _unit(squares: Vector) -> Vector:
    return root_of_sum(squares, TINY) * (1 / NORM)


@cache
def weight_steps(transposed: bool) -> tuple[Dispatcher, Dispatcher]:
    """From `weights` to `product_weights`: a step for each block of inputs, and then one for each of outputs."""

    @step
    def find_balance(work: Work, job: Job) -> None:
        weights, squares = work.weights[job.layer % 2], zeros(LANES)
        for block in range(input_blocks(work, job.stage) if transposed else work.blocks):
            rows = load_run(weights[block], job.item * LANES, LANES)  # a register for each input
            squares += rows * rows
        balance = root_of_sum(add_up(transpose(squares)), TINY)
        store(work.balances[0], job.item, balance)
        store(work.balances[1], job.item, 1.0 / balance)

    @step
    def round_weights(work: Work, job: Job) -> None:
        weights, words = work.weights[job.layer % 2, job.item], work.product_weights[job.layer % 2, job.item]
        blocks, squares = work.blocks if transposed else input_blocks(work, job.stage), zeros(1)
        for block in range(blocks):
            rows = _balanced(work, weights, block)
            squares += add_up(rows * rows)
        unit = _unit(squares)
        store(work.weight_units, job.item, unit)
        for pair in range(0, blocks, 2):
            first, second = _balanced(work, weights, pair), _balanced(work, weights, pair + 1)
            store(words, pair // 2 * LANES, pair_up(first * (1.0 / unit), second * (1.0 / unit), words))

    return find_balance, round_weights


@inline
def _balanced(work: Work, weights: Array, block: int) -> Vector:
    return load_run(weights, block * LANES, LANES) * broadcast(work.balances[1], block * LANES, 1, LANES)


@inline
def round_tiles(work: Work, planes: Array, start: int, count: int, operand: Array, units: Array) -> None:
    """Lay `count` pixels out in `operand`, with a register of `units` for each tile."""
    balances, groups = work.balances[0], len(planes) // 2
    for pixel in range(0, count, TILE):
        total = zeros(1)
        for block in range(len(planes)):
            values, balance = read(planes[block], start + pixel, TILE), load(balances, block)
            total += add_up(values * values) * balance * balance
        store(units, pixel // TILE, _unit(add_lanes(total)))
    for pixel in range(0, count, TILE):
        per_unit = 1.0 / load(units, pixel // TILE)
        for pair in range(0, len(planes), 2):
            first = read(planes[pair], start + pixel, TILE) * (load(balances, pair) * per_unit)
            second = read(planes[pair + 1], start + pixel, TILE) * (load(balances, pair + 1) * per_unit)
            store(operand, operand_index(pixel, pair // 2, groups), pair_up(first, second, operand))


@inline
def round_channels(plane: Array, count: int, words: Array) -> Vector:
    """Write `count` pixels of one block to `words`, in pairs of neighbours. Returns each channel's unit."""
    squares = zeros(TILE)
    for pixel in range(0, count, TILE):
        values = read(plane, pixel, TILE)
        squares += values * values
    unit = _unit(add_up(squares))
    per_unit = 1.0 / unit
    for pixel in range(0, count, TILE):
        store(words, pixel // 2, pair_neighbours(read(plane, pixel, TILE) * per_unit, words))
    return unit
