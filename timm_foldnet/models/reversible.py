"""Gradient checkpointing: reversible for fold >= 2, ordinary otherwise.

A layer adds F(x) to a stream that it does not read, so the backward pass can subtract F(x) again and
needs no stored activations. Floating-point sums do not undo exactly, and under autocast the error
compounds from layer to layer. So the streams are float32 and every term is a multiple of GRID: sums
below LIMIT are then exact, and the rebuilt streams are bit-identical to the ones in the forward pass.
"""

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from timm_foldnet.errors import FoldNetError
from timm_foldnet.graph.wiring import is_reversible
from timm_foldnet.models.layers import ResidualBlock
from timm_foldnet.models.recompute import ModuleState, Rerun, aliases, checkpointed, differentiate
from timm_foldnet.models.torch_state import has_global_hooks, holds_stray_tensor, is_intercepted

GRID = 2.0**-12
LIMIT = 2**24 * GRID
RELEASE_EVERY, RELEASE_BYTES = 2, 2**20  # freed pages go back every so many layers, if activations are this large
INEXACT = (
    f"reversible checkpointing could not rebuild the activations exactly: a stream passed {LIMIT:.0f}, or a layer "
    "changed between the forward and backward pass. Lower the learning rate, or call set_grad_checkpointing(False)"
)
ESCAPED = (
    "the loss uses a tensor from inside a layer, which reversible checkpointing does not keep. "
    "Take it with a forward hook, or call set_grad_checkpointing(False)"
)


def can_reverse(skips: Sequence[int], training: bool) -> bool:
    """In eval mode the outputs must equal the plain ones, and rounding to GRID would move them slightly."""
    return training and is_reversible(skips)


def checkpointing_step(
    layers: Sequence[ResidualBlock], skips: Sequence[int], training: bool, x: Tensor
) -> Callable[[ResidualBlock, Tensor, Tensor], Tensor]:
    """A stand-in for `layer(x, skip)`, for each layer in turn from x_0, that keeps as little as the model allows."""
    if torch.compiler.is_compiling() or not can_reverse(skips, training):
        return checkpointed
    # The tape connects a layer to the graph by its input, parameters and output alone. A hook may add other ways.
    parts = [part for layer in layers for part in layer.modules()]
    if has_global_hooks() or any(is_intercepted(part) or holds_stray_tensor(part) for part in parts):
        return checkpointed
    return Tape(layers, x).step


def _steps(x: Tensor) -> Tensor:
    """`x` as a whole number of GRID steps, in at least float32."""
    return x.detach().to(torch.promote_types(x.dtype, torch.float32), copy=True).mul_(1 / GRID).round_()


def add_rounded(stream: Tensor, term: Tensor, step: float) -> tuple[Tensor, Tensor]:
    """Add the rounded `term` if `step` is GRID, or take it away if -GRID. Also a checksum of the stream without it.

    The checksum is the wrapping sum of the bits, doubled to drop the signs, since a rebuilt -0.0 is 0.0.
    """
    steps = _steps(term)
    result = torch.add(stream, steps, alpha=step, out=steps)
    whole = torch.int32 if stream.dtype == torch.float32 else torch.int64
    return result, (stream if step > 0 else result).view(whole).sum(dtype=whole) * 2


class Tape:
    """The streams of one forward pass, which can be wound to any layer."""

    def __init__(self, layers: Sequence[ResidualBlock], x: Tensor) -> None:
        self.layers, self.dtype = layers, x.dtype
        # On the way back, the first layer reads x_0 from a stream other than its own.
        self.streams = [_steps(x).mul_(GRID)] * max(2, *(1 + layer.stream for layer in layers))
        self.reruns: list[Rerun] = []
        self.checksums: list[Tensor] = []  # of each layer's stream, before the layer adds to it
        self.position = 0  # the layers before this one have added to the streams
        self.latest = -1, x
        self.finite: Tensor | None = None

    def step(self, layer: nn.Module, x: Tensor, skip: Tensor) -> Tensor:
        """The next layer's sum, as a node of the graph."""
        self.reruns.append(Rerun(ModuleState(list(layer.modules())), x))
        return _Step.apply(self, _Placeholder.apply(x), x, skip, *self.reruns[-1].state.parameters)

    def advance(self) -> Tensor:
        """Run the next layer, and return its sum in the model's own precision."""
        index = self.position
        if index == len(self.checksums):
            with torch.enable_grad():
                x = self._input(index).detach().requires_grad_()
                x.register_hook(_refuse)
                self.checksums.append(self._add(index, self._transform(index, x), GRID))
        else:  # a second backward pass through a retained graph
            with self.reruns[index].restored(self.reruns[index].state.parameters):
                self._add(index, self._transform(index, self._input(index).detach().requires_grad_()), GRID)
        self.position += 1
        if self.position == len(self.layers):
            self.finite = self.streams[self.layers[-1].stream].sum().isfinite()
        return self._input(index + 1).detach()

    def rewind(self, index: int, grad: Tensor | None, placeholder: Tensor | None = None) -> list[Tensor | None]:
        """Undo layer `index`, and return the gradients of its input and its parameters."""
        while self.position <= index:
            self.advance()
        while self.position > index + 1:  # layers whose gradients nobody asked for
            self.rewind(self.position - 1, None)
        x, rerun = self._input(index).detach(), self.reruns[index]
        if torch.is_grad_enabled() and placeholder is not None and placeholder.requires_grad:
            x = x + placeholder  # this gradient will be differentiated in turn
        else:
            x.requires_grad_()
        with torch.enable_grad():
            parameters = aliases(rerun.state.parameters)
        with rerun.restored(parameters):
            out = self._transform(index, x)
        self._verify(index, self._add(index, out, -GRID))
        self.position = index
        return differentiate([out], [x, *parameters], [grad if grad is None else grad.to(out.dtype)])

    def _input(self, index: int) -> Tensor:
        """What layer `index` reads. The last one is remembered, which saves converting it twice."""
        if self.latest[0] != index:
            self.latest = index, self.streams[self.layers[index - 1].stream if index else -1].to(self.dtype)
        return self.latest[1]

    def _transform(self, index: int, x: Tensor) -> Tensor:
        # Gradients are on in both directions, so that both take the same kernels and get the same bits.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            return self.layers[index].transform(x)

    def _add(self, index: int, out: Tensor, step: float) -> Tensor:
        stream = self.layers[index].stream
        self.streams[stream], checksum = add_rounded(self.streams[stream], out, step)
        if index % RELEASE_EVERY == 0 and out.is_cpu and out.nbytes >= RELEASE_BYTES:
            _release_freed_pages()
        return checksum

    def _verify(self, index: int, checksum: Tensor) -> None:
        assert self.finite is not None
        exact = (checksum == self.checksums[index]) | ~self.finite  # an overflow already shows in the loss
        if exact.is_cuda:
            torch._assert_async(exact, INEXACT)  # no host synchronisation
        elif not exact:
            raise FoldNetError(INEXACT)


def _release_freed_pages() -> None:
    """glibc cannot reuse a freed tensor's place while a small object lives next to it, and the graph's nodes do.

    The process would grow by about a tensor a layer. This returns those pages to the system, and changes no setting.
    """
    if (trim := _find_malloc_trim()) is not None:
        trim(0)


@cache
def _find_malloc_trim() -> Callable[[int], int] | None:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def _refuse(grad: Tensor) -> NoReturn:
    raise FoldNetError(ESCAPED)


class _Placeholder(torch.autograd.Function):
    """Zeros that take no memory, in x's place in the graph. A rebuilt x plus these has x's history too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return x.new_zeros(()).expand_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return grad


class _Step(torch.autograd.Function):
    """One layer as a node of the graph that stores no activations. The values come from the tape."""

    @staticmethod
    def forward(ctx: Any, tape: Tape, placeholder: Tensor, x: Tensor, skip: Tensor, *parameters: Tensor) -> Tensor:
        ctx.tape, ctx.index, ctx.placeholder = tape, tape.position, placeholder
        return tape.advance()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x, *grad_parameters = ctx.tape.rewind(ctx.index, grad, ctx.placeholder)
        return None, None, grad_x, grad, *grad_parameters
