"""Explicit float32 vectors for Numba.

Numba's automatic vectoriser does not keep a convolution's accumulators in registers. These few
primitives expose LLVM's vector type instead, which LLVM lowers to whatever the processor has.
Memory is float32, or bfloat16 addressed as int16; arithmetic is always float32.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, config
from numba.extending import intrinsic, models, overload, register_model


def _has(feature: str) -> bool:
    if config.CPU_NAME is not None:  # Numba was told to compile for another processor
        return f"+{feature}" in (config.CPU_FEATURES or "").split(",")
    return bool(binding.get_host_cpu_features().get(feature))


LANES = 16 if _has("avx512f") else 8
_NATIVE_BFLOAT = _has("avx512bf16")
I32 = ir.IntType(32)
FLOATS, WORDS, HALVES = (ir.VectorType(element, LANES) for element in (ir.FloatType(), I32, ir.IntType(16)))


class Vector(types.Type):
    """LANES channels of each of `pixels` pixels, one register a pixel."""

    def __init__(self, pixels: int) -> None:
        self.pixels = pixels
        self.llvm = ir.ArrayType(FLOATS, pixels)
        super().__init__(f"Vector({pixels})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


def _words(value: int) -> Any:
    return ir.Constant(WORDS, [value] * LANES)


def _elementwise(emit: Callable[..., Any]) -> Any:
    """An intrinsic of two operands. A number, or a vector of one pixel, is repeated to fit the other."""

    def typed(typing: Any, left: Any, right: Any) -> Any:
        result = Vector(max(getattr(kind, "pixels", 1) for kind in (left, right)))

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            def register(kind: Any, value: Any, pixel: int) -> Any:
                if isinstance(kind, Vector):
                    return builder.extract_value(value, pixel % kind.pixels)
                first = builder.insert_element(FLOATS(None), context.cast(builder, value, kind, types.float32), I32(0))
                return builder.shuffle_vector(first, first, WORDS(None))

            pairs = [(register(left, values[0], i), register(right, values[1], i)) for i in range(result.pixels)]
            return cgutils.pack_array(builder, [emit(builder, *pair) for pair in pairs])

        return result(left, right), generate

    return intrinsic(typed)


def _define(symbol: Any, instruction: str) -> None:
    # "contract" lets LLVM fuse a multiply and an add; nothing is reordered, and NaN keeps its meaning.
    implementation = _elementwise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",)))

    @overload(symbol)
    def _(a, b):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202 (Numba compares this with the lambda)
        return (lambda a, b: implementation(a, b)) if isinstance(a, Vector) or isinstance(b, Vector) else None


for _symbol, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(getattr(operator, _symbol), _instruction)
_define(operator.iadd, "fadd")


def _ldexp(builder: Any, value: Any, power: Any) -> Any:
    exponent = builder.shl(builder.bitcast(power, WORDS), _words(23))
    return builder.bitcast(builder.add(builder.bitcast(value, WORDS), exponent), FLOATS)


def _call(builder: Any, name: str, *values: Any) -> Any:
    kind = ir.FunctionType(FLOATS, [FLOATS] * len(values))
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f32"), values)


rounded_product = _elementwise(lambda builder, a, b: _call(builder, "rint", builder.fmul(a, b)))
add_bits = _elementwise(
    lambda builder, a, b: builder.bitcast(builder.add(*(builder.bitcast(v, WORDS) for v in (a, b))), FLOATS)
)
# Both give `b` if it is NaN.
maximum = _elementwise(lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))
minimum = _elementwise(lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b))
copysign = _elementwise(lambda builder, a, b: _call(builder, "copysign", a, b))
# Adding ROUNDER to a small number rounds it, and leaves the whole number in the lowest bits.
ROUNDER = 1.5 * 2**23
# ldexp(value, n + ROUNDER) is value * 2**n.
ldexp = _elementwise(_ldexp)


@intrinsic
def pointer(typing: Any, address: Any, like: Any) -> Any:
    """`Tensor.data_ptr()` as a pointer to numbers of the same type as `like`."""
    result = types.CPointer(like)
    return result(address, like), lambda context, builder, _, values: builder.inttoptr(
        values[0], context.get_value_type(result)
    )


def _addresses(context: Any, builder: Any, memory: Any, values: Any, vector: Vector) -> list[Any]:
    """Where each pixel of `vector` lies. `values` are the memory and an index, and end with the stride."""
    base = (
        context.make_array(memory)(context, builder, values[0]).data if isinstance(memory, types.Array) else values[0]
    )
    kind = (FLOATS if memory.dtype == types.float32 else HALVES).as_pointer()
    addresses = [builder.gep(base, [values[1]])]
    while len(addresses) < vector.pixels:
        addresses.append(builder.gep(addresses[-1], [values[-1]]))
    return [builder.bitcast(address, kind) for address in addresses]


def _load(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    memory = signature.args[0]
    loaded = [builder.load(at, align=2) for at in _addresses(context, builder, memory, values, signature.return_type)]
    if memory.dtype != types.float32:
        loaded = [builder.bitcast(builder.shl(builder.zext(half, WORDS), _words(16)), FLOATS) for half in loaded]
    return cgutils.pack_array(builder, loaded)


def _to_bfloat(builder: Any, value: Any) -> Any:
    if _NATIVE_BFLOAT:
        return builder.bitcast(builder.fptrunc(value, ir.VectorType(_BFloat(), LANES)), HALVES)
    bits = builder.bitcast(value, WORDS)
    odd = builder.and_(builder.lshr(bits, _words(16)), _words(1))  # ties go to even
    return builder.trunc(builder.lshr(builder.add(bits, builder.add(odd, _words(0x7FFF))), _words(16)), HALVES)


@intrinsic
def load(typing: Any, memory: Any, index: Any) -> Any:
    """LANES numbers from `index` on."""
    return Vector(1)(memory, types.intp), _load


@intrinsic
def load_run(typing: Any, memory: Any, index: Any, run: Any, stride: Any) -> Any:
    """One pixel for each item of the tuple `run`, whose length is known when compiling, `stride` numbers apart."""
    return Vector(len(run))(memory, types.intp, run, types.intp), _load


def _store(context: Any, builder: Any, signature: Any, values: Any) -> None:
    memory, _, vector = signature.args[:3]
    for pixel, at in enumerate(_addresses(context, builder, memory, values, vector)):
        value = builder.extract_value(values[2], pixel)
        builder.store(value if memory.dtype == types.float32 else _to_bfloat(builder, value), at, align=2)


@intrinsic
def store(typing: Any, memory: Any, index: Any, vector: Any) -> Any:
    return (types.none(memory, types.intp, vector), _store) if vector.pixels == 1 else None


@intrinsic
def store_run(typing: Any, memory: Any, index: Any, vector: Any, stride: Any) -> Any:
    return types.none(memory, types.intp, vector, types.intp), _store


@intrinsic
def zeros(typing: Any, run: Any) -> Any:
    result = Vector(len(run))
    return result(run), lambda *_: ir.Constant(result.llvm, None)


@intrinsic
def add_pixels(typing: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pixels = cgutils.unpack_tuple(builder, values[0], vector.pixels)
        return cgutils.pack_array(builder, [functools.reduce(builder.fadd, pixels)])

    return Vector(1)(vector), generate


@intrinsic
def prefetch(typing: Any, memory: Any, index: Any) -> Any:
    """Start fetching a cache line. An address past the end of the memory is harmless."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(builder.gep(values[0], [values[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, I32(0), I32(2), I32(1)])

    return types.none(memory, types.intp), generate
