"""What the kernels of both devices assume of a tensor. They read raw memory, so it is checked beforehand."""

from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn

_NHWC, _FLOAT, _PLAIN = torch.channels_last, torch.float32, (nn.Parameter, Tensor)


def working_dtype(x: Tensor) -> torch.dtype:
    device = "cpu" if x.is_cpu else x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def readable(x: Tensor, dtypes: Container[torch.dtype], vectors: tuple[Any, ...]) -> bool:
    """Whether `x` is a batch of images in one of these types, with dense float32 parameters for its channels."""
    if type(x) is not Tensor or x.dim() != 4 or x.dtype not in dtypes or working_dtype(x) not in dtypes:
        return False
    width, device = x.size(1), None if x.is_cpu else x.device  # is_cpu costs less, which shows at batch 1
    if x.numel() <= width:  # BatchNorm refuses a single pixel in training
        return False
    for v in vectors:
        if type(v) not in _PLAIN or not (v.dtype is _FLOAT and v.is_contiguous() and v.size(0) == width):
            return False
        if not (v.is_cpu if device is None else v.device == device):
            return False
    return x.dtype is _FLOAT or torch.is_autocast_enabled("cpu" if device is None else device.type)


def dense(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x if x.dtype == dtype else x.to(dtype, memory_format=_NHWC)).contiguous(memory_format=_NHWC)
