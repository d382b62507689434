"""Keeping training clear of a fault in PyTorch."""

from functools import partial

import torch
from torch import Tensor, nn


def guard_small_convolutions(model: nn.Module) -> None:
    """Keep a convolution in float32 when its input is smaller than its kernel, as it is deep in a ResNet.

    In bfloat16 on a CPU, torch 2.14 returns uninitialised memory for that gradient, or does not return.
    Depthwise convolutions have another kernel, which is right, and without padding the input cannot be so small.
    """
    for module in model.modules():
        if not isinstance(module, nn.Conv2d) or 1 < module.groups == module.in_channels == module.out_channels:
            continue
        pads = module.padding != (0, 0) or type(module) is not nn.Conv2d  # a subclass may pad by itself
        if pads and max(module.kernel_size) > 1:
            module.forward = partial(_guarded, module)  # type: ignore[method-assign]


def _guarded(conv: nn.Conv2d, x: Tensor) -> Tensor:
    if min(x.shape[-2:]) >= max(conv.kernel_size):
        return type(conv).forward(conv, x)
    with torch.autocast("cpu", enabled=False):
        return type(conv).forward(conv, x.float())
