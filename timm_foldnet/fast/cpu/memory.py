"""Moving vectors to and from memory, and between float32 and pairs of bfloat16.

Arrays are contiguous, and end in an axis of LANES words. A float32 array holds one number a word, and an int32
array holds a pair. `load` and `store` move words as they are, and count in registers. `read` and `write` convert to
and from float32, and count in pixels, of which a paired register holds two.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import Context
from numba.extending import intrinsic

from timm_foldnet.fast.cpu.simd import (
    FLOATS,
    HALVES,
    HAS_BFLOAT16,
    I32,
    LANES,
    WORDS,
    Registers,
    Typed,
    Vector,
    call,
    constant,
    emitting,
    multiply_add,
    on_bits,
    repeat,
    shuffle,
)

INDEX = types.intp
LOW, HIGH = 0, 1  # the halves of a word: the first and the second of its pair


def is_paired(array: types.Array) -> bool:
    return array.dtype == types.int32


def _at(builder: ir.IRBuilder, base: ir.Value, index: ir.Value, offset: int) -> ir.Value:
    return builder.gep(builder.bitcast(base, FLOATS.as_pointer()), [builder.add(index, index.type(offset))])


def emit_load(builder: ir.IRBuilder, base: ir.Value, index: ir.Value, count: int) -> Registers:
    return [builder.load(_at(builder, base, index, i), align=4) for i in range(count)]


def emit_store(builder: ir.IRBuilder, base: ir.Value, index: ir.Value, registers: Registers) -> None:
    for i, register in enumerate(registers):
        builder.store(register, _at(builder, base, index, i), align=4)


def halved(builder: ir.IRBuilder, pixel: ir.Value) -> ir.Value:
    return builder.lshr(pixel, pixel.type(1))


def widen(builder: ir.IRBuilder, pairs: ir.Value, half: int) -> ir.Value:
    """One half of each word, as float32. A bfloat16 is the upper half of a float32."""
    return on_bits(builder, "and_", pairs, -(2**16)) if half == HIGH else on_bits(builder, "shl", pairs, 16)


def _round_up_by_half(builder: ir.IRBuilder, register: ir.Value) -> ir.Value:
    """Add half a unit of bfloat16's last place, so that cutting rounds. An integer sum could turn NaN into zero."""
    power_of_two = on_bits(builder, "and_", register, -(2**23))
    return multiply_add(builder, power_of_two, FLOATS([2**-8] * LANES), register)


def pack(builder: ir.IRBuilder, low: ir.Value, high: ir.Value) -> ir.Value:
    if not HAS_BFLOAT16:
        low, high = _round_up_by_half(builder, low), _round_up_by_half(builder, high)
        return on_bits(builder, "or_", on_bits(builder, "lshr", low, 16), widen(builder, high, HIGH))
    both = call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", HALVES, high, low)
    return builder.bitcast(shuffle(builder, both, both, [i // 2 + i % 2 * LANES for i in range(2 * LANES)]), FLOATS)


@intrinsic
def per_word(typing: Context, array: types.Array) -> Typed:
    """How many numbers a word of `array` holds: 1 or 2."""
    return emitting(types.int64, (array,), lambda builder, _: ir.IntType(64)(1 + is_paired(array)))


@intrinsic
def load(typing: Context, array: types.Array, index: types.Integer) -> Typed:
    return emitting(
        Vector(1, is_paired(array)), (array, INDEX), lambda builder, base, i: emit_load(builder, base, i, 1)
    )


@intrinsic(prefer_literal=True)
def load_run(typing: Context, array: types.Array, index: types.Integer, count: types.Type) -> Typed:
    result = Vector(constant(count), is_paired(array))
    return emitting(
        result, (array, INDEX, count), lambda builder, base, i, _: emit_load(builder, base, i, result.count)
    )


@intrinsic
def store(typing: Context, array: types.Array, index: types.Integer, vector: Vector) -> Typed:
    assert vector.paired == is_paired(array)
    return emitting(types.none, (array, INDEX, vector), emit_store)


@intrinsic
def store_apart(
    typing: Context, array: types.Array, index: types.Integer, vector: Vector, step: types.Integer
) -> Typed:
    """`store`, with `step` registers from each to the next."""

    def emit(builder: ir.IRBuilder, base: ir.Value, index: ir.Value, registers: Registers, step: ir.Value) -> None:
        for register in registers:
            emit_store(builder, base, index, [register])
            index = builder.add(index, step)

    return emitting(types.none, (array, INDEX, vector, INDEX), emit)


@intrinsic(prefer_literal=True)
def broadcast(typing: Context, array: types.Array, word: types.Integer, step: types.Type, count: types.Type) -> Typed:
    """`count` single words, `step` words apart, each repeated across a register."""

    def emit(builder: ir.IRBuilder, base: ir.Value, word: ir.Value, *_: ir.Value) -> Registers:
        first = builder.gep(base, [word])
        words = [builder.load(builder.gep(first, [I32(i * constant(step))])) for i in range(constant(count))]
        return [builder.bitcast(repeat(builder, word), FLOATS) for word in words]

    return emitting(Vector(constant(count), is_paired(array)), (array, INDEX, step, count), emit)


def emit_read(builder: ir.IRBuilder, array: types.Array, base: ir.Value, pixel: ir.Value, count: int) -> Registers:
    if not is_paired(array):
        return emit_load(builder, base, pixel, count)
    pairs = emit_load(builder, base, halved(builder, pixel), count // 2)
    return [widen(builder, pair, half) for pair in pairs for half in (LOW, HIGH)]


@intrinsic(prefer_literal=True)
def read(typing: Context, array: types.Array, pixel: types.Integer, count: types.Type) -> Typed:
    result = Vector(constant(count))
    return emitting(result, (array, INDEX, count), lambda b, base, at, _: emit_read(b, array, base, at, result.count))


def _writing(array: types.Array, vector: Vector, past_cache: bool) -> Typed:
    def emit(builder: ir.IRBuilder, base: ir.Value, pixel: ir.Value, registers: Registers) -> None:
        if is_paired(array):
            pairs = [pack(builder, *registers[i : i + 2]) for i in range(0, len(registers), 2)]
            pixel, registers = halved(builder, pixel), pairs
        for i, register in enumerate(registers):
            stored = builder.store(register, _at(builder, base, pixel, i), align=4 * LANES if past_cache else 4)
            if past_cache:
                stored.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    return emitting(types.none, (array, INDEX, vector), emit)


@intrinsic
def write(typing: Context, array: types.Array, pixel: types.Integer, vector: Vector) -> Typed:
    return _writing(array, vector, past_cache=False)


@intrinsic
def write_past_cache(typing: Context, array: types.Array, pixel: types.Integer, vector: Vector) -> Typed:
    """For what is not read again soon. It saves fetching the old contents. The array must be aligned to a register."""
    return _writing(array, vector, past_cache=True)


def _first_lanes(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    return builder.icmp_signed("<", WORDS(list(range(LANES))), repeat(builder, builder.trunc(count, I32)))


def _load_lanes(builder: ir.IRBuilder, address: ir.Value, count: ir.Value, kind: ir.VectorType) -> ir.Value:
    name, pointer = f"llvm.masked.load.v{LANES}{kind.element}.p0", builder.inttoptr(address, kind.as_pointer())
    return call(builder, name, kind, pointer, I32(1), _first_lanes(builder, count), kind(None))


_BFLOATS = ir.VectorType(ir.IntType(16), LANES)


@intrinsic
def load_lanes(typing: Context, address: types.Integer, count: types.Integer, like: types.Type) -> Typed:
    """The first `count` numbers at an address in a PyTorch tensor, and zeros in the other lanes.

    They are bfloat16 if `like` is a paired array, and otherwise float32.
    """

    def emit(builder: ir.IRBuilder, address: ir.Value, count: ir.Value, _: ir.Value) -> Registers:
        if isinstance(like, types.Array) and is_paired(like):
            return [on_bits(builder, "shl", builder.zext(_load_lanes(builder, address, count, _BFLOATS), WORDS), 16)]
        return [builder.bitcast(_load_lanes(builder, address, count, WORDS), FLOATS)]

    return emitting(Vector(1), (INDEX, INDEX, like), emit)


@intrinsic
def store_lanes(
    typing: Context, address: types.Integer, count: types.Integer, vector: Vector, like: types.Type
) -> Typed:
    """The reverse of `load_lanes`. It does not round: numbers for a bfloat16 tensor must fit it already."""

    def emit(builder: ir.IRBuilder, address: ir.Value, count: ir.Value, registers: Registers, _: ir.Value) -> None:
        value = builder.bitcast(registers[0], WORDS)
        if isinstance(like, types.Array) and is_paired(like):
            value = builder.trunc(builder.lshr(value, WORDS([16] * LANES)), _BFLOATS)
        name, pointer = f"llvm.masked.store.v{LANES}{value.type.element}.p0", value.type.as_pointer()
        call(
            builder,
            name,
            ir.VoidType(),
            value,
            builder.inttoptr(address, pointer),
            I32(1),
            _first_lanes(builder, count),
        )

    return emitting(types.none, (INDEX, INDEX, vector, like), emit)


@intrinsic
def load_square(
    typing: Context, address: types.Integer, pitch: types.Integer, rows: types.Integer, columns: types.Integer
) -> Typed:
    """LANES by LANES numbers of a float32 matrix with `pitch` numbers a row. Zero beyond `rows` and `columns`."""

    def emit(builder: ir.IRBuilder, address: ir.Value, pitch: ir.Value, rows: ir.Value, columns: ir.Value) -> Registers:
        whole = builder.and_(*(builder.icmp_signed(">=", count, count.type(LANES)) for count in (rows, columns)))
        starts = [builder.add(address, builder.mul(pitch, pitch.type(4 * row))) for row in range(LANES)]
        slots = [cgutils.alloca_once(builder, WORDS) for _ in starts]
        with builder.if_else(whole, likely=True) as (inside, at_the_edge):
            with inside:
                for start, slot in zip(starts, slots, strict=True):
                    builder.store(builder.load(builder.inttoptr(start, WORDS.as_pointer()), align=4), slot)
            with at_the_edge:
                for row, (start, slot) in enumerate(zip(starts, slots, strict=True)):
                    count = builder.select(builder.icmp_signed(">", rows, rows.type(row)), columns, columns.type(0))
                    builder.store(_load_lanes(builder, start, count, WORDS), slot)
        return [builder.bitcast(builder.load(slot), FLOATS) for slot in slots]

    return emitting(Vector(LANES), (INDEX,) * 4, emit)


@intrinsic
def first_lanes(typing: Context, vector: Vector, count: types.Integer) -> Typed:
    """One register, with zeros beyond its first `count` lanes."""
    return emitting(vector, (vector, INDEX), lambda b, x, n: [b.select(_first_lanes(b, n), x[0], FLOATS(None))])


@intrinsic
def floats_at(typing: Context, address: types.Integer) -> Typed:
    """`Tensor.data_ptr()` as float32 numbers that can be indexed."""
    return emitting(types.CPointer(types.float32), (INDEX,), lambda b, at: b.inttoptr(at, ir.FloatType().as_pointer()))


@intrinsic
def address_of(typing: Context, array: types.Array) -> Typed:
    return emitting(types.int64, (array,), lambda builder, base: builder.ptrtoint(base, ir.IntType(64)))


@intrinsic
def prefetch(typing: Context, addresses: types.BaseTuple, index: types.Integer) -> Typed:
    """Start fetching register `index` after each of the addresses into the L2 cache. A bad address is harmless.

    The processor drops what its queue cannot hold, so callers spread these over their arithmetic.
    """

    def emit(builder: ir.IRBuilder, starts: ir.Value, index: ir.Value) -> None:
        for start in cgutils.unpack_tuple(builder, starts, len(addresses)):
            at = _at(builder, builder.inttoptr(start, cgutils.voidptr_t), index, 0)
            call(
                builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(at, cgutils.voidptr_t), *map(I32, (0, 2, 1))
            )

    return emitting(types.none, (addresses, INDEX), emit)
