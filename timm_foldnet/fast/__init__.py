"""The fast path: fused kernels, in Numba on a CPU and in Triton on a GPU."""

from torch import nn

from timm_foldnet.fast.modules import switch_classes
from timm_foldnet.models.foldnet import FoldNet


def optimize[M: nn.Module](model: M) -> M:
    """Switch every FoldNet in `model` to the fast path, in place, and return `model`.

    Parameters, buffers and `state_dict` keys stay as they are. Other modules are left alone, and whatever the kernels
    do not recognise runs the plain code.
    """
    for module in model.modules():
        if isinstance(module, FoldNet):
            import numba  # slow to load

            switch_classes(module)
            if not numba.config.DISABLE_JIT:
                from timm_foldnet.fast.cpu.function import Kernels

                module.fast_path = Kernels()
    return model


def uses_cpu_kernels(model: nn.Module) -> bool:
    """Whether `model` is a FoldNet on the fast path, and the CPU's kernels recognise it as it is now."""
    if not isinstance(model, FoldNet) or model.fast_path is None:
        return False
    from timm_foldnet.fast.cpu.snapshot import take_snapshot

    return take_snapshot(model) is not None
