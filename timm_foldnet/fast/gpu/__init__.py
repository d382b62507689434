"""The fast path on a CUDA GPU: Triton kernels around the matrix products of cuBLAS, one layer a call."""

import os
import shutil
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from timm_foldnet.models.layers import Layer
from timm_foldnet.models.torch_state import is_eager


def run_layer(layer: Layer, x: Tensor, skip: Tensor | None) -> Tensor | None:
    """`layer.mix(x) + skip` by the kernels, or None if the plain code has to do it."""
    if not (is_eager(x) and has_kernels(x.device)):
        return None
    from timm_foldnet.fast.gpu import function  # loads Triton

    return function.run_layer(layer, x, skip)


@cache
def has_kernels(device: torch.device) -> bool:
    if device.type != "cuda" or torch.version.hip or not find_spec("triton"):
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0) and can_build_launchers()


def can_build_launchers() -> bool:
    """Triton compiles a Python extension to launch its kernels, which takes a C compiler and `Python.h`."""
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # as Triton does for Debian
    header = Path(sysconfig.get_paths(scheme)["include"], "Python.h")
    return any(map(shutil.which, compilers)) and header.exists()
