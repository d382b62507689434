"""Whether a module is exactly what the kernels compute. They read raw memory and call none of its parts."""

from collections.abc import Callable, Sequence
from itertools import chain, starmap
from operator import call, is_, itemgetter
from typing import NamedTuple

import torch
from timm.layers import DropPath
from torch import Tensor, nn

from timm_foldnet.models.layers import Layer, Stem
from timm_foldnet.models.torch_state import HOOKS, dict_version, is_intercepted

_STAGE = (nn.Conv2d, nn.GELU, nn.BatchNorm2d)
_STEM = dict(zip(("conv", "act", "norm"), _STAGE, strict=True))
_LAYER = dict(zip(("depthwise", "act1", "norm1", "pointwise", "act2", "norm2"), 2 * _STAGE, strict=True))
# The methods that the kernels stand in for.
_METHODS = [(kind, "forward") for kind in (*_STAGE, DropPath, Stem, Layer)] + [(Layer, "transform"), (Layer, "mix")]


def _methods() -> list[Callable[..., Tensor]]:
    return list(starmap(getattr, _METHODS))


# The attributes that decide what a module computes. The first class that fits counts.
_SETTINGS: dict[type, tuple[str, ...]] = {
    nn.Conv2d: ("_parameters", "stride", "padding", "dilation", "groups", "padding_mode"),
    nn.BatchNorm2d: ("_parameters", "_buffers", "training", "eps", "momentum", "track_running_stats"),
    nn.GELU: ("approximate",),
    DropPath: ("training", "drop_prob"),
    Layer: ("_modules", "source", "stream"),
    nn.Module: ("_modules",),
}
_HOLDERS = ("_parameters", "_buffers", "_modules")
_EMPTY: dict[str, object] = {}


def _getter(kind: type) -> Callable[[dict[str, object]], tuple[object, ...]]:
    return itemgetter(*HOOKS, *next(names for base, names in _SETTINGS.items() if issubclass(kind, base)))


def _frozen(value: object) -> object:
    """A copy of a dictionary of hooks or parts. One of tensors stays itself: those are compared by identity."""
    if not isinstance(value, dict) or any(isinstance(item, Tensor) for item in value.values()):
        return value
    return dict(value) or _EMPTY


class Stage(NamedTuple):
    """A convolution, and the BatchNorm after its GELU."""

    conv: nn.Conv2d
    norm: nn.BatchNorm2d


class Watch:
    """Tells whether these modules are still as they were: their parts, hooks, settings, modes, and tensors' memory.

    Recognising a model takes longer than a small one takes to run, so it is done once and then watched. Every loop
    here runs in C. The tensors' *values* are free to change, since the kernels read them in every pass.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        """The first of the modules is not kept alive, and its class is not watched."""
        self._parts = modules[1:]
        self._known_classes = list(map(type, self._parts)), _methods()
        self._attributes = [vars(module) for module in modules]
        self._known_counts = list(map(len, self._attributes))  # a patched method is one attribute more
        self._getters = [_getter(kind) for kind in map(type, modules)]
        self._known_settings = [tuple(map(_frozen, found)) for found in map(call, self._getters, self._attributes)]
        # Views of the modules' dictionaries, which follow any change to them.
        self._tensors = [held.values() for module in modules for held in (module._parameters, module._buffers) if held]
        self._known_tensors = list(chain.from_iterable(self._tensors))
        self._read = [tensor for tensor in self._known_tensors if tensor is not None and tensor.is_floating_point()]
        self._weights = [tensor for tensor in self._read if tensor.dim() > 1]
        self._known_memory = self._memory()
        # Assigning to `.data` would free a tensor's memory, and another tensor could then get the same address.
        self._storages = [tensor.untyped_storage() for tensor in self._read]
        self._note_versions()

    def _note_versions(self) -> None:
        """While no dictionary of the modules has been written to, their contents need no comparing."""
        hooks = [attributes[name] for attributes in self._attributes for name in HOOKS]
        held = [attributes[name] for attributes in self._attributes for name in _HOLDERS]
        # That the empty ones still are is quicker to tell than their versions.
        empty, filled = [d for d in hooks + held if not d], self._attributes + [d for d in hooks + held if d]
        self._untouched = empty, filled, list(map(dict_version, filled))  # one assignment, for other threads

    def _memory(self) -> tuple[list[int], list[bool], list[int]]:
        """Besides the addresses, what shows that `.data` is now a transposed or shorter view of the same memory."""
        contiguous, sizes = map(Tensor.is_contiguous, self._read), map(Tensor.numel, self._weights)
        return list(map(Tensor.data_ptr, self._read)), list(contiguous), list(sizes)

    def same_memory(self) -> bool:
        return self._memory() == self._known_memory

    def _same_contents(self) -> bool:
        empty, filled, versions = self._untouched
        if not any(empty) and list(map(dict_version, filled)) == versions:
            return True
        same = (
            list(map(call, self._getters, self._attributes)) == self._known_settings
            and list(map(len, self._attributes)) == self._known_counts
            and all(map(is_, chain.from_iterable(self._tensors), self._known_tensors))
        )
        if same:  # something was put back as it was
            self._note_versions()
        return same

    def unchanged(self) -> bool:
        try:
            same_classes = (list(map(type, self._parts)), _methods()) == self._known_classes
            return same_classes and self._same_contents() and self.same_memory()
        except (KeyError, RuntimeError):  # a setting is gone, or tensors cannot be compared or have no memory
            return False


def stem_stage(stem: nn.Module) -> Stage | None:
    """The stem, if it is a convolution over square patches that do not overlap."""
    if not _has_parts(stem, _STEM):
        return None
    conv, _, norm = (stem._modules[name] for name in _STEM)
    stage = Stage(conv, norm)  # type: ignore[arg-type]
    if not _is_readable(stage, torch.device("cpu")):
        return None
    size = stage.conv.weight.size(3)
    return stage if _is_square(stage.conv, stage.conv.weight.size(1), 1, size, 0) else None


def layer_stages(layer: nn.Module, channels: int, device: torch.device) -> tuple[Stage, Stage] | None:
    """The depthwise and the pointwise stage, if the layer is the paper's F for this many channels."""
    if not _has_parts(layer, _LAYER | {"drop_path": DropPath}):
        return None
    parts = [layer._modules[name] for name in _LAYER]
    depthwise, pointwise = Stage(parts[0], parts[2]), Stage(parts[3], parts[5])  # type: ignore[arg-type]
    for stage in (depthwise, pointwise):
        if not (
            _is_readable(stage, device) and stage.conv.weight.is_contiguous() and len(stage.conv.weight) == channels
        ):
            return None
    size = depthwise.conv.weight.size(3)
    same_size = size % 2 == 1 and _is_square(depthwise.conv, 1, channels, 1, size // 2)
    mixes = pointwise.conv.weight.size(3) == 1 and _is_square(pointwise.conv, channels, 1, 1, 0)
    return (depthwise, pointwise) if same_size and mixes else None


def working_dtype(x: Tensor) -> torch.dtype:
    """The type of a convolution's result."""
    device = "cpu" if x.is_cpu else x.device.type
    autocasts = torch.is_autocast_enabled(device) and x.is_floating_point() and x.dtype != torch.float64
    return torch.get_autocast_dtype(device) if autocasts else x.dtype


def _has_parts(module: nn.Module, kinds: dict[str, type[nn.Module]]) -> bool:
    """False once a part is replaced, hooked or patched."""
    for (owner, _), method in zip(_METHODS, _methods(), strict=True):
        if getattr(method, "__globals__", {}).get("__name__") != owner.__module__:  # patched on the class
            return False
    for name, kind in kinds.items():
        part = module._modules.get(name)
        if part is None or type(part) is not kind or is_intercepted(part):
            return False
        if isinstance(part, nn.GELU) and part.approximate != "none":
            return False
    return True


def _is_readable(stage: Stage, device: torch.device) -> bool:
    """Whether all of the stage's tensors exist, as dense float32 on this device, in matching sizes."""
    conv, norm = stage
    if any(list(part._parameters) != ["weight", "bias"] for part in stage):
        return False
    weight, vectors = conv.weight, (conv.bias, norm.weight, norm.bias, norm.running_mean, norm.running_var)
    for tensor in (weight, *vectors):
        if type(tensor) not in (nn.Parameter, Tensor) or tensor is None:
            return False
        if (tensor.dtype, tensor.device, tensor.layout) != (torch.float32, device, torch.strided):
            return False
    if weight.dim() != 4 or not (weight.is_contiguous() or weight.is_contiguous(memory_format=torch.channels_last)):
        return False
    tracks = norm.track_running_stats and norm.num_batches_tracked is not None and norm.eps > 0
    return tracks and all(v is not None and v.shape == weight.shape[:1] and v.is_contiguous() for v in vectors)


def _is_square(conv: nn.Conv2d, inputs: int, groups: int, stride: int, padding: int) -> bool:
    found = conv.weight.shape[1:3], conv.groups, conv.stride, conv.padding, conv.dilation, conv.padding_mode
    return found == ((inputs, conv.weight.size(3)), groups, (stride, stride), (padding, padding), (1, 1), "zeros")
