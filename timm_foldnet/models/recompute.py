"""Running a module a second time, in the backward pass, as it ran the first time and without side effects."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, get_device_states, set_device_states

from timm_foldnet.models.torch_state import Slot, buffer_slots, is_batched, is_eager, parameter_slots


@contextmanager
def _holding(slots: Sequence[Slot], values: Iterable[object]) -> Iterator[None]:
    originals = [holder[name] for holder, name in slots]
    try:
        for (holder, name), value in zip(slots, values, strict=True):
            holder[name] = value
        yield
    finally:
        for (holder, name), original in zip(slots, originals, strict=True):
            holder[name] = original


class PreservedBuffers:
    """While entered, `module` can run a second time without moving its BatchNorm statistics a second time."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.stack = module, ExitStack()

    def __enter__(self) -> None:
        slots = [slot for part in self.module.modules() for slot in buffer_slots(part)]
        self.stack.enter_context(_holding(slots, [holder[name].clone() for holder, name in slots]))

    def __exit__(self, *_: object) -> None:
        self.stack.close()


def checkpointed(module: nn.Module, *inputs: Tensor) -> Tensor:
    """Ordinary checkpointing of one module."""
    if torch.compiler.is_compiling():  # a compiled graph recomputes values, not side effects
        return checkpoint(module, *inputs, use_reentrant=False)
    state = ModuleState(list(module.modules()))
    return checkpoint(module, *inputs, use_reentrant=False, context_fn=lambda: (nullcontext(), _Reusable(state)))


class ModuleState:
    """The modes, parameters and buffers that these modules have now.

    By the backward pass they may have others: after `eval()`, or once `torch.func.functional_call` has returned.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.parameter_slots = [slot for module in modules for slot in parameter_slots(module)]
        self.buffer_slots = [slot for module in modules for slot in buffer_slots(module)]
        self.mode_slots = [(vars(module), "training") for module in modules]
        self.parameters: list[Tensor] = [holder[name] for holder, name in self.parameter_slots]
        # A forward pass may change a buffer and then read it, as spectral norm does. BatchNorm never does both.
        self.buffers: list[Tensor] = [
            holder[name] if isinstance(module, nn.BatchNorm2d) else holder[name].clone()
            for module in modules
            for holder, name in buffer_slots(module)
        ]
        self.modes = [module.training for module in modules]

    @contextmanager
    def restored(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        """Give the modules this state again, with stand-ins for the parameters and copies of the buffers."""
        values = [*parameters, *(buffer.clone() for buffer in self.buffers), *self.modes]
        with _holding([*self.parameter_slots, *self.buffer_slots, *self.mode_slots], values):
            yield


class _Reusable:
    """`ModuleState.restored` as a context that can be entered once for each backward pass."""

    def __init__(self, state: ModuleState) -> None:
        self.state, self.stack = state, ExitStack()

    def __enter__(self) -> None:
        self.stack.enter_context(self.state.restored(self.state.parameters))

    def __exit__(self, *_: object) -> None:
        self.stack.close()


class Rerun:
    """All that a forward pass depends on besides its input: the modules' state, autocast and the random numbers."""

    def __init__(self, state: ModuleState, like: Tensor, random: bool = True) -> None:
        self.state, self.device = state, like.device.type
        self.autocast = torch.get_autocast_dtype(self.device), torch.is_autocast_enabled(self.device)
        self.random_state = (torch.get_rng_state(), *get_device_states(like)) if random else None

    @contextmanager
    def restored(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.autocast(self.device, *self.autocast))
            stack.enter_context(self.state.restored(parameters))
            if self.random_state is not None:
                cpu_state, devices, device_states = self.random_state
                stack.enter_context(torch.random.fork_rng(devices, device_type=self.device if devices else "cpu"))
                torch.set_rng_state(cpu_state)
                if devices:
                    set_device_states(devices, device_states, device_type=self.device)
            yield

    def gradients(
        self, forward: Callable[[Tensor], Sequence[Tensor]], x: Tensor, grads: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """The gradients of `x` and the parameters, by autograd through `forward(x)`. They can be differentiated."""
        with torch.enable_grad():
            inputs = aliases([x, *self.state.parameters])
        with self.restored(inputs[1:]):
            outputs = forward(inputs[0])
        return differentiate(outputs, inputs, grads)


def aliases(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Views to differentiate by. Unlike the tensors themselves, they have no hooks and no other uses in the graph."""
    return [tensor.view_as(tensor) for tensor in tensors]


def differentiate(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """`torch.autograd.grad` from inside a backward pass. An input that needs no gradient gets None."""
    pairs = [(out, grad) for out, grad in zip(outputs, grads, strict=True) if grad is not None and out.requires_grad]
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    if not (pairs and wanted):
        return [None] * len(inputs)
    ends, end_grads = [out for out, _ in pairs], [grad for _, grad in pairs]
    found = iter(torch.autograd.grad(ends, wanted, end_grads, create_graph=torch.is_grad_enabled(), allow_unused=True))
    return [next(found) if tensor.requires_grad else None for tensor in inputs]


def needs_autograd(grads: Iterable[Tensor | None]) -> bool:
    """Inside a backward pass: whether it will itself be differentiated or transformed, which kernels cannot serve."""
    given = [grad for grad in grads if grad is not None]
    return torch.is_grad_enabled() or any(is_batched(grad) or not is_eager(grad) for grad in given)
