"""The fast path: fused kernels, in Numba on a CPU and in Triton on a GPU."""

from typing import TypeVar

from torch import nn

from timm_foldnet.models.foldnet import FoldNet

M = TypeVar("M", bound=nn.Module)


def optimize(model: M) -> M:
    """Switch every FoldNet layer in `model` to the fast path, in place, and return `model`.

    Parameters, buffers and `state_dict` keys stay as they are. Other modules are left alone.
    """
    for module in model.modules():
        if isinstance(module, FoldNet):
            from timm_foldnet.fast.modules import switch  # loads Numba

            switch(module)
    return model
