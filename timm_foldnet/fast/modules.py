"""The stem and the layer with fast forward passes. Each falls back on the plain one that it inherits."""

import os
import shutil
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from timm.layers import DropPath
from torch import Tensor, nn

from timm_foldnet.fast import cpu
from timm_foldnet.fast.tensors import working_dtype
from timm_foldnet.models.foldnet import FoldNet
from timm_foldnet.models.layers import Layer, Stem

_STEM = (nn.Conv2d, nn.GELU, nn.BatchNorm2d)
_LAYER = (*_STEM, *_STEM, DropPath)


def _eager(x: Any) -> bool:
    """False while a tool records or transforms the computation, which it can do only for the plain operations."""
    return isinstance(x, Tensor) and not (
        torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
    )


def _untouched(module: nn.Module, kinds: tuple[type, ...]) -> bool:
    """False once a part is replaced or hooked: the kernels would pass it by."""
    parts: Any = module._modules.values()
    if tuple(map(type, parts)) != kinds or torch._C._len_torch_dispatch_stack():
        return False
    for part in parts:
        if part._forward_hooks or part._forward_pre_hooks or part._backward_hooks or part._backward_pre_hooks:
            return False
        if type(part) is nn.GELU and part.approximate != "none":
            return False
    return True


def _affine(module: Any) -> tuple[Tensor, Tensor]:
    return module._parameters.get("weight"), module._parameters.get("bias")


def _statistics(norm: Any) -> tuple[Tensor | None, Tensor | None]:
    if not norm.track_running_stats:
        return None, None
    return norm._buffers["running_mean"], norm._buffers["running_var"]


@cache
def _gpu_kernels(device: torch.device) -> Any:
    """None without Triton, or on a card that is older than it supports."""
    if torch.version.hip or not find_spec("triton") or torch.cuda.get_device_capability(device) < (8, 0):
        return None
    # Triton builds its launchers with a C compiler.
    if not (shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang")):
        return None
    from timm_foldnet.fast.gpu import layer

    return layer


def kernels_for(x: Tensor) -> Any:
    """The module whose `supports` and `layer` serve this tensor's device, or None."""
    return cpu if x.is_cpu else _gpu_kernels(x.device) if x.is_cuda else None


class FastStem(Stem):
    def forward(self, x: Tensor) -> Tensor:
        if _eager(x) and x.dim() == 4:
            x = x.contiguous(memory_format=torch.channels_last)
            if x.is_cpu and _untouched(self, _STEM):
                norm, z = self.norm, self.conv(x)
                if cpu.supports(z, (norm,), *_affine(norm), *_statistics(norm)):
                    return cpu.activate(z, norm, *_affine(norm))
                return norm(self.act(z))
        return super().forward(x)

    def __prepare_scriptable__(self) -> nn.Module:
        return _plain(self, Stem)


class FastLayer(Layer):
    def mix(self, x: Tensor) -> Tensor:
        fused = self._fused(x, None)
        return super().mix(x) if fused is None else fused

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        drop_path: Any = self._modules["drop_path"]
        fused = None if drop_path.training and getattr(drop_path, "drop_prob", 1) else self._fused(x, skip)
        return super().forward(x, skip) if fused is None else fused

    def add_rounded(self, stream: Tensor, term: Tensor, step: float) -> tuple[Tensor, Tensor]:
        plain = not (term.is_cpu and stream.dtype == torch.float32 and stream.shape == term.shape)
        if plain or term.dtype not in (torch.float32, torch.bfloat16) or term.numel() % cpu.LANES:
            return super().add_rounded(stream, term, step)
        return cpu.add_rounded(stream, term, step)

    def _fused(self, x: Tensor, skip: Tensor | None) -> Tensor | None:
        if not (_eager(x) and _untouched(self, _LAYER) and (kernels := kernels_for(x))):
            return None
        parts: Any = self._modules.values()
        depthwise, _, norm1, pointwise, _, norm2, _ = parts
        first, second = (*_affine(depthwise), *_affine(norm1), *_affine(pointwise)), _affine(norm2)
        if not (
            x.dim() == 4
            and kernels.supports(x, (norm1, norm2), *first, *second, *_statistics(norm1), *_statistics(norm2))
            and _is_same_size(depthwise, first[0], 1, x.shape[1])
            and _is_same_size(pointwise, first[4], x.shape[1], 1)
            and first[4].shape[-1] == 1
            and (skip is None or (skip.device, skip.shape, skip.dtype) == (x.device, x.shape, working_dtype(x)))
        ):
            return None
        return kernels.layer(x, skip, (norm1, norm2), *first, *second)

    def __prepare_scriptable__(self) -> nn.Module:
        return _plain(self, Layer)


class FastPool(nn.AdaptiveAvgPool2d):
    """The global average, without the full-size copies that `mean` makes in both directions. float16 would overflow."""

    def forward(self, input: Tensor) -> Tensor:
        if not (_eager(input) and input.is_cpu and input.dim() == 4) or input.dtype == torch.float16:
            return super().forward(input)
        return input.sum((2, 3), keepdim=True) / (input.shape[2] * input.shape[3])

    def __prepare_scriptable__(self) -> nn.Module:
        return _plain(self, nn.AdaptiveAvgPool2d)


def switch(model: FoldNet) -> None:
    """Give the model's parts their fast classes."""
    fast: dict[type, type] = {Stem: FastStem, Layer: FastLayer, nn.AdaptiveAvgPool2d: FastPool}
    for part in (model.stem, *model.blocks, *model.global_pool.modules()):
        part.__class__ = fast.get(type(part), type(part))


def _is_same_size(conv: nn.Conv2d, weight: Tensor, inputs: int, groups: int) -> bool:
    """Whether this is the square, zero-padded convolution that the model was built with."""
    k = weight.shape[-1]
    found = weight.shape[1:3], conv.groups, conv.padding, conv.stride, conv.dilation, conv.padding_mode, k % 2
    return found == ((inputs, k), groups, (k // 2, k // 2), (1, 1), (1, 1), "zeros", 1)


def _plain(module: nn.Module, kind: type[nn.Module]) -> nn.Module:
    plain = kind.__new__(kind)
    plain.__dict__.update(module.__dict__)
    return plain
