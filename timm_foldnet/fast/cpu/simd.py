"""Explicit vectors for Numba, and arithmetic on them. `memory` loads and stores them.

Numba's automatic vectoriser does not keep a convolution's accumulators in registers. These few primitives expose
LLVM's vector type instead, which LLVM lowers to whatever the processor has. A `Vector` is a few registers of LANES
32-bit words each. A word is one float32 or, in a *paired* vector, two bfloat16.

Each `@intrinsic` is called from kernels without its first argument. It sees the types of the others while
compiling, and returns its signature and a function that emits the instructions.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import binding, ir
from numba import njit, types
from numba.core import cgutils, config
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, overload, register_model

Typed = tuple[Signature, Callable[..., ir.Value | None]]  # what an intrinsic returns
Registers = list[ir.Value]


def _has(feature: str) -> bool:
    if config.CPU_NAME is not None or config.CPU_FEATURES is not None:  # Numba compiles for another processor
        return f"+{feature}" in (config.CPU_FEATURES or "").split(",")
    return bool(config.ENABLE_AVX and binding.get_host_cpu_features().get(feature))


LANES = 16 if _has("avx512f") else 8
# A processor may multiply pairs of bfloat16, or else of 16-bit integers. Paired factors are of that kind.
HAS_BFLOAT16, HAS_INT16 = _has("avx512bf16"), _has("avx512vnni")
ROUNDER = 1.5 * 2**23  # adding this to a small number rounds it, and leaves the whole number in the lowest bits
TILE = LANES // 2  # pixels in a product's or a convolution's tile. Two tiles of sums fill half of the registers
GROUP = 4  # pixels in a step of the other loops, which is enough to hide the latency of GELU's chain

I32 = ir.IntType(32)
FLOATS, WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)
HALVES = ir.VectorType(ir.IntType(16), 2 * LANES)

# For the kernels' helpers. Nothing in them allocates, so reference counting is off.
inline = njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)
view = njit(inline="always", _nrt=False)  # for those that return part of an array, which a call then cannot


class Vector(types.Type):
    """`count` registers. Kernels use +, -, * and / on those that are not paired."""

    def __init__(self, count: int, paired: bool = False) -> None:
        self.count, self.paired = count, paired
        super().__init__(f"Vector({count}, {paired})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.ArrayType(FLOATS, vector.count))


def emitting(result: types.Type, arguments: tuple[types.Type, ...], emit: Callable[..., Any]) -> Typed:
    """An intrinsic's signature and code. `emit(builder, *values)` takes and returns vectors as lists of registers.

    Arrays arrive as pointers to their first word.
    """

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]) -> Any:
        def unwrap(kind: types.Type, value: ir.Value) -> Any:
            if isinstance(kind, types.Array):
                return builder.bitcast(context.make_array(kind)(context, builder, value).data, I32.as_pointer())
            return cgutils.unpack_tuple(builder, value, kind.count) if isinstance(kind, Vector) else value

        emitted = emit(builder, *map(unwrap, signature.args, values))
        return cgutils.pack_array(builder, emitted) if isinstance(result, Vector) else emitted

    return result(*arguments), generate


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def repeat(builder: ir.IRBuilder, number: ir.Value) -> ir.Value:
    """A register with `number` in every lane."""
    first = builder.insert_element(ir.VectorType(number.type, LANES)(None), number, I32(0))
    return builder.shuffle_vector(first, first, WORDS(None))


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, indices: list[int]) -> ir.Value:
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(indices))(indices))


def on_bits(builder: ir.IRBuilder, instruction: str, register: ir.Value, other: ir.Value | int) -> ir.Value:
    """An integer instruction on the words of registers."""
    other = WORDS([other] * LANES) if isinstance(other, int) else builder.bitcast(other, WORDS)
    return builder.bitcast(getattr(builder, instruction)(builder.bitcast(register, WORDS), other), FLOATS)


def _elementwise(emit: Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]) -> Any:
    """An intrinsic of two operands. A number, or a vector of one register, is repeated to fit the other."""

    def typed(typing: Context, left: types.Type, right: types.Type) -> Typed:
        kinds = tuple(kind if isinstance(kind, Vector) else types.float32 for kind in (left, right))
        vectors = [kind for kind in kinds if isinstance(kind, Vector)]
        assert not any(vector.paired for vector in vectors)
        count = max(vector.count for vector in vectors)

        def emit_all(builder: ir.IRBuilder, *operands: Registers | ir.Value) -> Registers:
            a, b = (operand if isinstance(operand, list) else [repeat(builder, operand)] for operand in operands)
            return [emit(builder, a[i % len(a)], b[i % len(b)]) for i in range(count)]

        return emitting(Vector(count), kinds, emit_all)

    return intrinsic(typed)


def _define(symbol: Callable[..., Any], instruction: str) -> None:
    # "contract" lets LLVM fuse a multiply and an add; nothing is reordered, and NaN keeps its meaning.
    implementation = _elementwise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",)))

    @overload(symbol, jit_options={"forceinline": True})
    def _(a, b):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202 (Numba compares this with the lambda)
        return (lambda a, b: implementation(a, b)) if isinstance(a, Vector) or isinstance(b, Vector) else None


for _symbol, _instruction in {"add": "fadd", "iadd": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(getattr(operator, _symbol), _instruction)


def _math(builder: ir.IRBuilder, name: str, *registers: ir.Value) -> ir.Value:
    return call(builder, f"llvm.{name}.v{LANES}f32", FLOATS, *registers)


def multiply_add(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return _math(builder, "fmuladd", a, b, c)


def look_up(builder: ir.IRBuilder, table: Sequence[float], index: ir.Value) -> ir.Value:
    """table[i] in each lane, where i is the lowest bits of `index`. With AVX-512 the table fills two registers."""
    values, index = [float(value) for value in table], builder.bitcast(index, WORDS)
    if LANES == 16:
        halves = FLOATS(values[:LANES]), index, FLOATS(values[LANES:])
        return call(builder, "llvm.x86.avx512.vpermi2var.ps.512", FLOATS, *halves)
    # LLVM turns this into a shuffle where the processor has one.
    entries, result = ir.VectorType(ir.FloatType(), len(values))(values), FLOATS(None)
    index = builder.and_(index, WORDS([len(values) - 1] * LANES))
    for lane in map(I32, range(LANES)):
        entry = builder.extract_element(entries, builder.extract_element(index, lane))
        result = builder.insert_element(result, entry, lane)
    return result


# Both give `b` if it is NaN.
maximum = _elementwise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
minimum = _elementwise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
copysign = _elementwise(lambda builder, a, b: _math(builder, "copysign", a, b))
rounded_product = _elementwise(lambda builder, a, b: _math(builder, "rint", builder.fmul(a, b)))
root_of_sum = _elementwise(lambda builder, a, b: _math(builder, "sqrt", builder.fadd(a, b)))
add_bits = _elementwise(lambda builder, a, b: on_bits(builder, "add", a, b))
and_bits = _elementwise(lambda builder, a, b: on_bits(builder, "and_", a, b))


def constant(count: types.Type) -> int:
    """A count that is known when compiling: a literal, a global, or a variable of an enclosing function."""
    return count.literal_value


@intrinsic(prefer_literal=True)
def zeros(typing: Context, count: types.Type) -> Typed:
    return emitting(Vector(constant(count)), (count,), lambda builder, _: [FLOATS(None)] * constant(count))


@intrinsic
def add_up(typing: Context, vector: Vector) -> Typed:
    """The sum of a vector's registers."""

    def emit(builder: ir.IRBuilder, registers: Registers) -> Registers:
        return [functools.reduce(lambda a, b: builder.fadd(a, b, flags=("contract",)), registers)]

    return emitting(Vector(1), (vector,), emit)


@intrinsic
def add_lanes(typing: Context, vector: Vector) -> Typed:
    """The sum of one register's lanes, in each lane."""

    def emit(builder: ir.IRBuilder, registers: Registers) -> Registers:
        (total,) = registers
        for bit in range(LANES.bit_length() - 1):
            total = builder.fadd(total, shuffle(builder, total, total, [lane ^ 2**bit for lane in range(LANES)]))
        return [total]

    return emitting(vector, (vector,), emit)


@intrinsic
def from_integers(typing: Context, vector: Vector) -> Typed:
    """Words that are 32-bit integers, as float32."""
    return emitting(vector, (vector,), lambda b, words: [b.sitofp(b.bitcast(word, WORDS), FLOATS) for word in words])


@intrinsic
def dot(typing: Context, total: Vector, many: Vector, one: Vector) -> Typed:
    """total + many * one, for each register of `many`. Both products of a pair are added, in one instruction.

    With pairs of integers, the total's words are integers too; see `from_integers`.
    """
    assert (total.count, many.paired, one.count) == (many.count, one.paired, 1)

    def add_product(builder: ir.IRBuilder, to: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        if not one.paired:
            return multiply_add(builder, a, b, to)
        if HAS_BFLOAT16:
            words = (builder.bitcast(register, WORDS) for register in (a, b))
            return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, to, *words)
        words = (builder.bitcast(register, WORDS) for register in (to, a, b))
        return builder.bitcast(call(builder, "llvm.x86.avx512.vpdpwssd.512", WORDS, *words), FLOATS)

    def emit(builder: ir.IRBuilder, totals: Registers, left: Registers, right: Registers) -> Registers:
        return [add_product(builder, to, a, right[0]) for to, a in zip(totals, left, strict=True)]

    return emitting(total, (total, many, one), emit)


@intrinsic
def transpose(typing: Context, vector: Vector) -> Typed:
    """In each square of LANES registers, lane j of register i becomes lane i of register j."""

    def emit(builder: ir.IRBuilder, registers: Registers) -> Registers:
        squares = (registers[first : first + LANES] for first in range(0, len(registers), LANES))
        return [row for rows in squares for row in emit_square(builder, rows)]

    def emit_square(builder: ir.IRBuilder, rows: Registers) -> Registers:
        half = LANES // 2
        zipped = [lane // 2 + lane % 2 * LANES for lane in range(LANES)]
        orders = zipped, [index + half for index in zipped]
        for _ in range(half.bit_length()):  # each round moves one bit of the row's index into the lane's
            rows = [shuffle(builder, rows[i], rows[i + half], order) for i in range(half) for order in orders]
        return rows

    return emitting(vector, (vector,), emit)
