"""What the task queue needs and Numba lacks: references, atomic counters, calls by address, and OpenMP's threads."""

import os
import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.dispatcher import Dispatcher
from numba.core.typing import Context, Signature
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model

from timm_foldnet.fast.cpu.simd import I32, Typed, call, emitting

I64, VOID, POINTER = ir.IntType(64), ir.VoidType(), cgutils.voidptr_t
SLEEP_MICROSECONDS = 20


class Reference(types.Type):
    """A pointer to a named tuple, with the same attributes. Numba would pass each of its fields in every call."""

    def __init__(self, target: types.BaseNamedTuple) -> None:
        self.target = target
        super().__init__(f"Reference({target})")


@register_model(Reference)
class _ReferenceModel(models.PrimitiveModel):
    def __init__(self, manager: Any, reference: Reference) -> None:
        super().__init__(manager, reference, manager.lookup(reference.target).get_value_type().as_pointer())


@infer_getattr
class _ReferenceAttributes(AttributeTemplate):
    key = Reference

    def generic_resolve(self, reference: Reference, name: str) -> types.Type:
        return reference.target[reference.target.fields.index(name)]


@lower_getattr_generic(Reference)
def _load_field(context: BaseContext, builder: ir.IRBuilder, kind: Reference, pointer: ir.Value, name: str) -> ir.Value:
    return builder.load(cgutils.gep_inbounds(builder, pointer, 0, kind.target.fields.index(name)))


@intrinsic
def refer_to(typing: Context, target: types.BaseNamedTuple) -> Typed:
    """A reference that is good until the calling function returns."""
    return emitting(Reference(target), (target,), cgutils.alloca_once_value)


def _counter(builder: ir.IRBuilder, base: ir.Value, index: ir.Value) -> ir.Value:
    return builder.gep(builder.bitcast(base, I64.as_pointer()), [index])


@intrinsic
def count_up(typing: Context, counters: types.Array, index: types.Integer) -> Typed:
    """Add 1 atomically, and return the count before. Whoever sees the new count sees this thread's earlier writes."""
    arguments = counters, types.intp
    return emitting(types.int64, arguments, lambda b, *at: b.atomic_rmw("add", _counter(b, *at), I64(1), "seq_cst"))


@intrinsic
def read_count(typing: Context, counters: types.Array, index: types.Integer) -> Typed:
    return emitting(types.int64, (counters, types.intp), lambda b, *at: b.load_atomic(_counter(b, *at), "acquire", 8))


@intrinsic
def pause(typing: Context) -> Typed:
    """Tell the processor that this is a waiting loop."""

    def emit(builder: ir.IRBuilder) -> None:
        if platform.machine().lower() in ("x86_64", "amd64"):
            call(builder, "llvm.x86.sse2.pause", VOID)

    return emitting(types.none, (), emit)


@intrinsic
def sleep(typing: Context) -> Typed:
    def emit(builder: ir.IRBuilder) -> None:
        if os.name == "nt":
            call(builder, "SwitchToThread", I32)
        else:
            call(builder, "usleep", I32, I32(SLEEP_MICROSECONDS))

    return emitting(types.none, (), emit)


@intrinsic
def call_step(typing: Context, address: types.Integer, work: Reference, job: types.BaseNamedTuple) -> Typed:
    """Call the compiled function at `address`. It must take exactly these types. Returns whether it raised."""

    def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]) -> Any:
        kind = context.call_conv.get_function_type(types.none, (work, job))
        function = builder.inttoptr(values[0], kind.as_pointer())
        status, _ = context.call_conv.call_function(builder, function, types.none, (work, job), values[1:])
        return status.is_error

    return types.boolean(types.intp, work, job), generate


def in_team(function: Dispatcher) -> Any:
    """An intrinsic of (start_team, threads, arguments) that runs `function(*arguments)` on each of the threads.

    `start_team` is the address of OpenMP's `GOMP_parallel`, or 0 for the calling thread alone.
    """

    def typed(typing: Context, start_team: types.Integer, threads: types.Integer, arguments: types.BaseTuple) -> Typed:
        compiled = function.get_compile_result(types.none(*arguments))

        def generate(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: list[ir.Value]) -> None:
            address, count, shared = values[0], values[1], cgutils.alloca_once_value(builder, values[2])
            context.add_linking_libs([compiled.library])

            # OpenMP calls a C function of one pointer, which here unpacks the arguments.
            member = ir.Function(builder.module, ir.FunctionType(VOID, [POINTER]), "team_member")
            member.linkage = "internal"
            inner = ir.IRBuilder(member.append_basic_block())
            unpacked = cgutils.unpack_tuple(inner, inner.load(inner.bitcast(member.args[0], shared.type)))
            context.call_internal_no_propagate(inner, compiled.fndesc, compiled.signature, unpacked)
            inner.ret_void()

            with builder.if_else(cgutils.is_null(builder, address)) as (alone, together):
                with alone:
                    builder.call(member, [builder.bitcast(shared, POINTER)])
                with together:
                    kind = ir.FunctionType(VOID, [member.type, POINTER, I32, I32])
                    start = builder.inttoptr(address, kind.as_pointer())
                    builder.call(start, [member, builder.bitcast(shared, POINTER), count, I32(0)])

        return types.none(types.intp, types.int32, arguments), generate

    return intrinsic(typed)
