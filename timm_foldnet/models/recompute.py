"""Gradient checkpointing: reversible for fold >= 2, ordinary otherwise.

A layer adds F(x) to a stream that it does not read, so the backward pass can subtract F(x) again and
needs no stored activations. Floating-point sums do not undo exactly, and under autocast the error
compounds from layer to layer. So the streams are float32 and every term is a multiple of GRID: sums
below LIMIT are then exact, and the rebuilt streams are bit-identical to the ones in the forward pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint, get_device_states, set_device_states

from timm_foldnet.errors import FoldNetError
from timm_foldnet.graph.wiring import is_reversible

GRID = 2.0**-12
LIMIT = 2**24 * GRID
INEXACT = (
    f"reversible checkpointing could not rebuild the activations exactly: a stream passed {LIMIT:.0f}, or a layer "
    "changed between the forward and backward pass. Lower the learning rate, or call set_grad_checkpointing(False)"
)


class PreservedBuffers:
    """While entered, `module` can run a second time without moving its BatchNorm statistics a second time."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __enter__(self) -> None:
        self.originals = [(part, dict(part._buffers)) for part in self.module.modules() if part._buffers]
        for part, buffers in self.originals:
            part._buffers.update({name: value.clone() for name, value in buffers.items() if value is not None})

    def __exit__(self, *_: object) -> None:
        for part, buffers in self.originals:
            part._buffers.update(buffers)


def checkpointed(module: nn.Module, *inputs: Tensor) -> Tensor:
    """Ordinary checkpointing of one module."""
    if torch.compiler.is_compiling():  # a compiled graph recomputes values, not side effects
        return checkpoint(module, *inputs, use_reentrant=False)
    return checkpoint(
        module, *inputs, use_reentrant=False, context_fn=lambda: (nullcontext(), PreservedBuffers(module))
    )


def checkpointed_layers(model: Any, x: Tensor) -> Tensor:
    """x_n from x_0, keeping as little as the model's wiring allows."""
    # In eval mode the outputs must equal the plain ones, and rounding to GRID would move them slightly.
    reversible = model.training and not torch.compiler.is_compiling() and is_reversible(model.skips)
    tape = Tape(model, x) if reversible else None
    streams = [x] * model.stream_count
    for index, layer in enumerate(model.blocks):
        skip = streams[layer.source]
        x = _Step.apply(tape, index, x, skip, *layer.parameters()) if tape else checkpointed(layer, x, skip)
        streams[layer.stream] = x
    return tape.finish(x) if tape else x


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

    def __init__(self, model: Any, x: Tensor) -> None:
        self.layers = list(model.blocks)
        self.dtype = x.dtype
        self.device = x.device.type
        self.autocast = torch.get_autocast_dtype(self.device), torch.is_autocast_enabled(self.device)
        # On the way back, the first layer reads x_0 from a stream other than its own.
        self.streams = [_steps(x).mul_(GRID)] * max(2, model.stream_count)
        self.random_states: list[Any] = []
        self.checksums: list[Tensor] = []  # of each layer's stream, before the layer adds to it
        self.position = 0
        self.latest = -1, x
        self.finite: Tensor | None = None

    def finish(self, x: Tensor) -> Tensor:
        self.finite = self.streams[self.layers[-1].stream].sum().isfinite()
        return x

    def advance(self) -> Tensor:
        """Run the next layer, and return its sum in the model's own precision."""
        index = self.position
        if first_time := index == len(self.random_states):
            self.random_states.append((torch.get_rng_state(), *get_device_states(self.streams[0])))
        checksum = self._add(index, self._transform(index)[1].detach(), GRID)
        if first_time:
            self.checksums.append(checksum)
        self.position += 1
        return self._input(index + 1).detach()

    def rewind(self, index: int, grad: Tensor, wanted: tuple[bool, ...]) -> list[Tensor | None]:
        """Undo layer `index`, and return the wanted gradients of its input and parameters."""
        while self.position <= index:  # a second backward pass through a retained graph
            with self._replaying(self.position):
                self.advance()
        while self.position > index + 1:  # layers whose gradients nobody asked for
            self.rewind(self.position - 1, grad, ())
        with self._replaying(index):
            x, out = self._transform(index)
            self._verify(index, self._add(index, out.detach(), -GRID))
            self.position = index
            inputs = [
                tensor for tensor, want in zip((x, *self.layers[index].parameters()), wanted, strict=False) if want
            ]
            edge, dtype = torch.autograd.graph.get_gradient_edge(out), out.dtype
            del out  # the gradient needs only its graph
            found = iter(torch.autograd.grad([edge], inputs, [grad.to(dtype)]) if inputs else ())
        return [next(found) if want else None for want in wanted]

    def _input(self, index: int) -> Tensor:
        """What layer `index` reads. The last one is remembered, which saves converting it twice."""
        if self.latest[0] != index:
            self.latest = index, self.streams[self.layers[index - 1].stream if index else -1].to(self.dtype)
        return self.latest[1]

    def _transform(self, index: int) -> tuple[Tensor, Tensor]:
        # Gradients are on in both directions, so that both take the same kernels and get the same bits.
        x = self._input(index).detach().requires_grad_()
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            return x, self.layers[index].transform(x)

    def _add(self, index: int, out: Tensor, step: float) -> Tensor:
        layer = self.layers[index]
        self.streams[layer.stream], checksum = layer.add_rounded(self.streams[layer.stream], out, step)
        return checksum

    @contextmanager
    def _replaying(self, index: int) -> Iterator[None]:
        cpu_state, devices, device_states = self.random_states[index]
        with (
            torch.random.fork_rng(devices, device_type=self.device if devices else "cpu"),
            torch.autocast(self.device, *self.autocast),
            PreservedBuffers(self.layers[index]),
        ):
            torch.set_rng_state(cpu_state)
            if devices:
                set_device_states(devices, device_states, device_type=self.device)
            yield

    def _verify(self, index: int, checksum: Tensor) -> None:
        assert self.finite is not None
        exact = (checksum == self.checksums[index]) | ~self.finite  # an overflow already shows in the loss
        if self.device == "cuda":
            torch._assert_async(exact, INEXACT)  # no host synchronisation
        elif not exact:
            raise FoldNetError(INEXACT)


class _Step(torch.autograd.Function):
    """One layer as a node of the graph that stores nothing. The values come from the tape."""

    @staticmethod
    def forward(ctx: Any, tape: Tape, index: int, x: Tensor, skip: Tensor, *parameters: Tensor) -> Tensor:
        ctx.tape, ctx.index = tape, index
        return tape.advance()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, _, want_x, _, *want_parameters = ctx.needs_input_grad
        grad_x, *grad_parameters = ctx.tape.rewind(ctx.index, grad, (want_x, *want_parameters))
        return None, None, grad_x, grad, *grad_parameters
