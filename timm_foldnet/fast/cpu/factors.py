"""Making the factors of `simd.dot`: float32 numbers, or pairs of the kind that the processor multiplies.

An argument `like` is an array of such factors, and only its type counts. Pairs are int32, as in `memory`.
"""

from llvmlite import ir
from numba import types
from numba.core.typing import Context
from numba.extending import intrinsic

from timm_foldnet.fast.cpu.memory import (
    HIGH,
    INDEX,
    LOW,
    emit_load,
    emit_read,
    emit_store,
    halved,
    is_paired,
    pack,
    widen,
)
from timm_foldnet.fast.cpu.simd import (
    FLOATS,
    HALVES,
    HAS_BFLOAT16,
    LANES,
    ROUNDER,
    Registers,
    Typed,
    Vector,
    constant,
    emitting,
    on_bits,
    shuffle,
)


def _pack_factors(builder: ir.IRBuilder, low: ir.Value, high: ir.Value) -> ir.Value:
    """Pairs of the kind that the processor multiplies."""
    if HAS_BFLOAT16:
        return pack(builder, low, high)
    low, high = (builder.fadd(half, FLOATS([ROUNDER] * LANES), flags=("contract",)) for half in (low, high))
    return on_bits(builder, "or_", on_bits(builder, "and_", low, 2**16 - 1), on_bits(builder, "shl", high, 16))


def _repair(builder: ir.IRBuilder, first: ir.Value, first_half: int, second: ir.Value, second_half: int) -> ir.Value:
    """New pairs, from one half of each word of two paired registers."""
    order = [i for word in range(0, 2 * LANES, 2) for i in (word + first_half, 2 * LANES + word + second_half)]
    halves = shuffle(builder, builder.bitcast(first, HALVES), builder.bitcast(second, HALVES), order)
    return builder.bitcast(halves, FLOATS)


@intrinsic
def load_factor(
    typing: Context, array: types.Array, index: types.Integer, half: types.Integer, like: types.Array
) -> Typed:
    """`load`, for a `dot` with the array `like`. Pairs stay whole if it has pairs, and otherwise give one half."""
    splits = is_paired(array) and not is_paired(like)

    def emit(builder: ir.IRBuilder, base: ir.Value, index: ir.Value, half: ir.Value, _: ir.Value) -> Registers:
        (words,) = emit_load(builder, base, index, 1)
        if splits:
            is_low = builder.icmp_signed("==", half, half.type(LOW))
            words = builder.select(is_low, widen(builder, words, LOW), widen(builder, words, HIGH))
        return [words]

    return emitting(Vector(1, is_paired(like)), (array, INDEX, INDEX, like), emit)


@intrinsic
def as_stored(typing: Context, vector: Vector, like: types.Array) -> Typed:
    """One register, rounded as the array `like` would hold it."""

    def emit(builder: ir.IRBuilder, registers: Registers, _: ir.Value) -> Registers:
        return [pack(builder, FLOATS(None), registers[0])] if is_paired(like) else registers

    return emitting(vector, (vector, like), emit)


@intrinsic
def pair_up(typing: Context, first: Vector, second: Vector, like: types.Array) -> Typed:
    """Factors for the array `like`: each number of `first` paired with that of `second`, or one after the other."""

    def emit(builder: ir.IRBuilder, lows: Registers, highs: Registers, _: ir.Value) -> Registers:
        pairs = zip(lows, highs, strict=True)
        return [_pack_factors(builder, *pair) for pair in pairs] if is_paired(like) else lows + highs

    return emitting(Vector(first.count * (2 - is_paired(like)), is_paired(like)), (first, second, like), emit)


@intrinsic
def pair_neighbours(typing: Context, vector: Vector, like: types.Array) -> Typed:
    """Factors for the array `like`: each register paired with the next, or as they are."""

    def emit(builder: ir.IRBuilder, registers: Registers, _: ir.Value) -> Registers:
        pairs = zip(registers[::2], registers[1::2], strict=True)
        return [_pack_factors(builder, *pair) for pair in pairs] if is_paired(like) else registers

    return emitting(Vector(vector.count // (1 + is_paired(like)), is_paired(like)), (vector, like), emit)


@intrinsic
def write_paired_up(
    typing: Context, array: types.Array, index: types.Integer, first: Vector, second: Vector, gap: types.Integer
) -> Typed:
    """Store `pair_up(first, second, array)` at a register's index. In float32, `second` starts `gap` registers on."""

    def emit(
        builder: ir.IRBuilder, base: ir.Value, index: ir.Value, lows: Registers, highs: Registers, gap: ir.Value
    ) -> None:
        if is_paired(array):
            emit_store(builder, base, index, [_pack_factors(builder, *pair) for pair in zip(lows, highs, strict=True)])
        else:
            emit_store(builder, base, index, lows)
            emit_store(builder, base, builder.add(index, gap), highs)

    return emitting(types.none, (array, INDEX, first, second, INDEX), emit)


@intrinsic(prefer_literal=True)
def read_paired_up(
    typing: Context, first: types.Array, second: types.Array, pixel: types.Integer, count: types.Type, like: types.Array
) -> Typed:
    """`pair_up(read(first, pixel, count), read(second, pixel, count), like)` without needless conversions."""

    def emit(builder: ir.IRBuilder, base: ir.Value, other: ir.Value, pixel: ir.Value, *_: ir.Value) -> Registers:
        if not (is_paired(first) and is_paired(like)):
            return [
                register for at in (base, other) for register in emit_read(builder, first, at, pixel, constant(count))
            ]
        lows, highs = (emit_load(builder, at, halved(builder, pixel), constant(count) // 2) for at in (base, other))
        return [_repair(builder, a, half, b, half) for a, b in zip(lows, highs, strict=True) for half in (LOW, HIGH)]

    result = Vector(constant(count) * (2 - is_paired(like)), is_paired(like))
    return emitting(result, (first, second, INDEX, count, like), emit)


@intrinsic
def straddle(typing: Context, first: Vector, second: Vector) -> Typed:
    """From the pairs (a, b) and (c, d), the pair (b, c). Numbers that are not paired give the first."""
    return emitting(first, (first, second), lambda b, x, y: [_repair(b, x[0], HIGH, y[0], LOW)] if first.paired else x)
