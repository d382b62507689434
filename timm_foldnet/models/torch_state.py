"""Questions about PyTorch's state that only its private names answer, gathered in one place."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as modules
from torch.utils._device import DeviceContext

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = tuple(f"_global{name}" for name in HOOKS)
Slot = tuple[dict[str, Any], str]  # the dictionary that holds a module's tensor, and its key
# A number that changes with every write to a dictionary. torch.compile guards its modules with it.
dict_version = torch._C._dynamo.guards.dict_version


def is_intercepted(module: nn.Module) -> bool:
    """Whether this module has a hook, or a method such as `forward` that was replaced on the instance."""
    state = vars(module)
    replaced = (callable(value) and name != "_compiled_call_impl" for name, value in state.items())
    return any(state[name] for name in HOOKS) or any(replaced)


def holds_stray_tensor(module: nn.Module) -> bool:
    """Whether an attribute or buffer that is no parameter needs a gradient, as a generated weight does."""
    replicated = getattr(module, "_former_parameters", ())
    held = (value for name, value in (vars(module) | module._buffers).items() if name not in replicated)
    return any(isinstance(value, Tensor) and value.requires_grad for value in held)


def has_global_hooks() -> bool:
    return any(map(vars(modules).__getitem__, _GLOBAL_HOOKS))


def is_transforming() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is under way."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_eager(x: object) -> bool:
    """Whether `x` is an ordinary tensor, and no tool records, transforms or watches the operations on it."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or is_transforming():
        return False
    if torch._C._len_torch_function_stack():
        modes = torch.overrides._get_current_function_mode_stack()
        if not all(isinstance(mode, DeviceContext) for mode in modes):  # that one only sets the default device
            return False
    return not (torch._C._len_torch_dispatch_stack() or has_global_hooks())


def is_batched(gradient: Tensor) -> bool:
    """Whether this is several gradients at once, as `is_grads_batched` and vectorized Jacobians make them."""
    return torch._C._functorch.is_legacy_batchedtensor(gradient) or torch._C._functorch.is_batchedtensor(gradient)


def parameter_slots(module: nn.Module) -> list[Slot]:
    """Where the module itself keeps its parameters. `nn.DataParallel`'s replicas keep theirs as plain attributes."""
    slots = [(module._parameters, name) for name, value in module._parameters.items() if value is not None]
    return slots + [(vars(module), name) for name in getattr(module, "_former_parameters", ())]


def buffer_slots(module: nn.Module) -> list[Slot]:
    return [(module._buffers, name) for name, value in module._buffers.items() if value is not None]
