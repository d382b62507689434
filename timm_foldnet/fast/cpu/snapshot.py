"""A FoldNet as the CPU kernels see it: its sizes, and the addresses of its tensors."""

from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from timm_foldnet.fast.cpu.work import NORM, PARAMETERS
from timm_foldnet.fast.modules import FastLayer, FastStem
from timm_foldnet.fast.recognition import Stage, Watch, layer_stages, stem_stage
from timm_foldnet.graph.wiring import stream_indices
from timm_foldnet.models.foldnet import FoldNet
from timm_foldnet.models.layers import Layer, Stem
from timm_foldnet.models.recompute import ModuleState
from timm_foldnet.models.torch_state import is_intercepted

PER_STAGE = 4  # parameters


class Architecture(NamedTuple):
    in_channels: int
    channels: int
    patch_size: int
    patch_order: int  # see `Work`
    kernel_size: int
    skips: tuple[int, ...]


class Snapshot:
    def __init__(self, model: FoldNet, stages: list[Stage], architecture: Architecture) -> None:
        self.architecture, self.stages = architecture, stages
        self.drop_paths = [layer.drop_path for layer in model.blocks]
        self.drops = any(drop.training and drop.drop_prob > 0 for drop in self.drop_paths)
        self.training = any(norm.training for _, norm in stages)

        # In the order of PARAMETERS, stage by stage.
        self.state = ModuleState([*chain.from_iterable(stages), *self.drop_paths])
        self.parameters = addresses(self.state.parameters)
        self.norms = np.array([_describe(norm) for _, norm in stages], NORM)

        self.roots = model.blocks, model.stem
        self.watch = Watch([part for root in self.roots for part in root.modules()])

    def is_current(self, model: FoldNet) -> bool:
        return (model.blocks, model.stem) == self.roots and self.watch.unchanged()

    def up_to(self, depth: int) -> list[Tensor]:
        """The parameters of the stem and the first `depth` layers."""
        return self.state.parameters[: PER_STAGE * (2 * depth + 1)]

    def count_batch(self, depth: int) -> np.ndarray:
        """Count a batch in each BatchNorm that is training, and return `norms` with the momentum for it."""
        norms = self.norms.copy()
        counted = [(index, norm) for index, (_, norm) in enumerate(self.stages[: 2 * depth + 1]) if norm.training]
        if counted:
            torch._foreach_add_([norm.num_batches_tracked for _, norm in counted], 1)  # type: ignore[misc]
        for index, norm in counted:
            if norm.momentum is None:  # a cumulative average
                norms["momentum"][index] = 1 / int(norm.num_batches_tracked)  # type: ignore[arg-type]
        return norms


def _describe(norm: nn.BatchNorm2d) -> tuple[int, int, bool, float, float]:
    """As NORM."""
    assert norm.running_mean is not None and norm.running_var is not None
    return norm.running_mean.data_ptr(), norm.running_var.data_ptr(), norm.training, norm.eps, norm.momentum or 0


def addresses(tensors: list[Tensor]) -> np.ndarray:
    """As PARAMETERS."""
    return np.array(list(map(Tensor.data_ptr, tensors)), np.int64).view(PARAMETERS)


def take_snapshot(model: FoldNet) -> Snapshot | None:
    """None unless the kernels recognise the stem and every layer."""
    layers = list(model.blocks)
    if type(model.stem) not in (Stem, FastStem) or not layers or not (stem := stem_stage(model.stem)):
        return None
    if any(type(layer) not in (Layer, FastLayer) for layer in layers) or any(
        map(is_intercepted, (model.stem, *layers))
    ):
        return None
    channels, in_channels, patch_size, _ = stem.conv.weight.shape
    stages = [stem]
    for layer in layers:
        if not (found := layer_stages(layer, channels, torch.device("cpu"))):
            return None
        stages += found

    skips = tuple(model.skips)
    kernel_sizes = {stage.conv.weight.size(3) for stage in stages[1::2]}
    if len(kernel_sizes) > 1 or stream_indices(skips) != [(layer.source, layer.stream) for layer in layers]:
        return None
    parts = list(chain.from_iterable(stages))
    if len(set(parts)) < len(parts):  # a shared BatchNorm would count its batches at the wrong time
        return None
    patch_order = int(not stem.conv.weight.is_contiguous())
    architecture = Architecture(in_channels, channels, patch_size, patch_order, kernel_sizes.pop(), skips)
    return Snapshot(model, stages, architecture)
