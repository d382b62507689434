"""The stem, layer and pool with faster forward passes. Each falls back on the plain one that it inherits."""

import torch
from torch import Tensor, nn

from timm_foldnet.fast import gpu
from timm_foldnet.models.foldnet import FoldNet
from timm_foldnet.models.layers import Layer, Stem
from timm_foldnet.models.parts import BUILT_IN_BLOCKS
from timm_foldnet.models.torch_state import is_eager


class FastStem(Stem):
    """Makes the maps channels-last, as the GPU kernels want them. PyTorch's own are faster that way too."""

    def forward(self, x: Tensor) -> Tensor:
        if is_eager(x) and x.dim() == 4:
            x = x.contiguous(memory_format=torch.channels_last)
        return super().forward(x)

    def __prepare_scriptable__(self) -> nn.Module:
        return _plain(self, Stem)


class FastLayer(Layer):
    """One layer on a GPU. The CPU kernels take all layers at once, as `FoldNet.fast_path`."""

    def mix(self, x: Tensor) -> Tensor:
        fused = gpu.run_layer(self, x, None)
        return super().mix(x) if fused is None else fused

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        drops = self.drop_path.training and getattr(self.drop_path, "drop_prob", None) != 0
        replaced = "mix" in vars(self) or "transform" in vars(self)
        fused = None if drops or replaced else gpu.run_layer(self, x, skip)
        return super().forward(x, skip) if fused is None else fused

    def __prepare_scriptable__(self) -> nn.Module:
        return _plain(self, Layer)


class FastPool(nn.AdaptiveAvgPool2d):
    """The global average, without the full-size copies that `mean` makes in both directions. float16 would overflow."""

    def forward(self, input: Tensor) -> Tensor:
        if not (is_eager(input) and input.is_cpu and input.dim() == 4) or input.dtype == torch.float16:
            return super().forward(input)
        if not input.requires_grad and input.numel():
            return nn.functional.avg_pool2d(input, input.shape[2:])  # one operation, which counts at a small batch
        return input.sum((2, 3), keepdim=True) / (input.shape[2] * input.shape[3])

    def __prepare_scriptable__(self) -> nn.Module:
        return _plain(self, nn.AdaptiveAvgPool2d)


def switch_classes(model: FoldNet) -> None:
    """Give the model's parts their fast classes."""
    fast: dict[type, type] = {Layer: FastLayer}
    if model.block in BUILT_IN_BLOCKS:  # a user's block may depend on the layout, as `view` and dropout's masks do
        fast[Stem] = FastStem
    for part in (model.stem, *model.blocks):
        part.__class__ = fast.get(type(part), type(part))
    for part in model.global_pool.modules():
        if type(part) is nn.AdaptiveAvgPool2d and part.output_size in (1, (1, 1)):
            part.__class__ = FastPool


def _plain(module: nn.Module, kind: type[nn.Module]) -> nn.Module:
    plain = kind.__new__(kind)
    plain.__dict__.update(module.__dict__)
    return plain
