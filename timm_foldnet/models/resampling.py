"""Trained weights for another patch size."""

from collections.abc import Sequence
from typing import Any

import torch
from timm.layers import resample_patch_embed
from torch import Tensor

STEM = "stem.conv.weight"  # (dim, in_chans, patch_size, patch_size)


def scaled_size(size: Sequence[int], old_patch: int, new_patch: int) -> tuple[int, int]:
    """The (height, width) that has as many of the new patches as `size` has of the old."""
    height, width = (side // old_patch * new_patch for side in size)
    return height, width


def with_patch_size(state: dict[str, Tensor], cfg: dict[str, Any], patch_size: int) -> dict[str, Tensor]:
    """Weights that compute nearly the same on images that are scaled as the patches are. `cfg` gets that input size."""
    weight = state.get(STEM)
    if weight is None or weight.dim() != 4 or weight.size(3) == patch_size:
        return state
    if "input_size" in cfg:
        cfg["input_size"] = (cfg["input_size"][0], *scaled_size(cfg["input_size"][1:], weight.size(3), patch_size))
    precise = weight.to(torch.promote_types(weight.dtype, torch.float32))  # shipped weights are float16
    return state | {STEM: resample_patch_embed(precise, [patch_size, patch_size])}
