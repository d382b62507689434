"""Trained weights for another patch size, and the size of image that they then take."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

STEM = "stem.conv.weight"  # (dim, in_chans, patch_size, patch_size)


def patch_size_of(state: dict[str, Tensor]) -> int | None:
    return state[STEM].size(3) if STEM in state and state[STEM].dim() == 4 else None


def grid_of(size: Sequence[int], patch_size: int) -> list[int]:
    """The rows and columns of patches in an image whose `size` ends in (height, width)."""
    return [side // patch_size for side in size[-2:]]


def with_grid(cfg: dict[str, Any], grid: Sequence[int], patch_size: int) -> dict[str, Any]:
    """The entries of a timm config for images of so many patches."""
    return {"input_size": (cfg["input_size"][0], *(count * patch_size for count in grid)), "pool_size": tuple(grid)}


def with_patch_size(state: dict[str, Tensor], patch_size: int) -> dict[str, Tensor]:
    """Weights that compute nearly the same on images that are scaled as the patches are.

    The new stem is the old one after a bicubic resize of each patch to the old size. timm's `resample_patch_embed`
    inverts the opposite resize instead. That sharpens, and on photos with real detail it strays twice as far.
    """
    old_size = patch_size_of(state)
    if old_size is None or old_size == patch_size:
        return state
    weight = state[STEM].to(torch.promote_types(state[STEM].dtype, torch.float32))  # shipped weights are float16
    pixels = torch.eye(patch_size, device="cpu")[None, None]
    resize = F.interpolate(pixels, (old_size, patch_size), mode="bicubic", antialias=True)[0, 0]  # (old, new)
    resize = resize.to(weight)
    return state | {STEM: resize.T @ weight @ resize}
