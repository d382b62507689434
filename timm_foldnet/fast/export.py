"""A FoldNet without BatchNorms, for runtimes that do not fuse one that comes after an activation."""

import copy

import torch
from torch import Tensor, nn

from timm_foldnet.fast.modules import FastLayer, FastStem
from timm_foldnet.fast.recognition import layer_stages, stem_stage
from timm_foldnet.models.layers import Layer, Stem
from timm_foldnet.models.provenance import foldnets_in


@torch.no_grad()
def fuse_batchnorms[M: nn.Module](model: M) -> M:
    """An eval-mode copy of `model` on the CPU that computes the same, for export. What is not recognised stays.

    A layer's first BatchNorm goes into the pointwise weights. Its second, and the stem's, scale one term of a sum
    and have no weights to go into. They become 1x1 depthwise convolutions, which runtimes fuse with that sum.
    """
    model = copy.deepcopy(model).cpu().eval()
    for net in foldnets_in(model):
        if type(net.stem) in (Stem, FastStem) and (stem := stem_stage(net.stem)):
            net.stem.add_module("norm", _as_convolution(stem.norm))
        for layer in net.blocks:
            if type(layer) in (Layer, FastLayer) and (
                stages := layer_stages(layer, net.num_features, torch.device("cpu"))
            ):
                (_, norm1), (pointwise, norm2) = stages
                assert pointwise.bias is not None
                scale, shift = _scale_and_shift(norm1)
                weight = pointwise.weight.flatten(1)  # W (x * scale + shift) + b = (W * scale) x + (W shift + b)
                pointwise.bias = nn.Parameter(weight @ shift + pointwise.bias)
                pointwise.weight = nn.Parameter((weight * scale)[:, :, None, None])
                layer.norm1, layer.norm2 = nn.Identity().eval(), _as_convolution(norm2)
    return model


def _scale_and_shift(norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    assert norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    return scale, norm.bias - norm.running_mean * scale


def _as_convolution(norm: nn.BatchNorm2d) -> nn.Conv2d:
    scale, shift = _scale_and_shift(norm)
    conv = nn.Conv2d(len(scale), len(scale), 1, groups=len(scale), device="meta")
    conv.weight, conv.bias = nn.Parameter(scale[:, None, None, None]), nn.Parameter(shift)
    return conv.eval()
