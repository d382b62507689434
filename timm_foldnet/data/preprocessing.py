"""The resizing and normalisation that a model's config asks for."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from timm.data import create_transform
from torch import Tensor

from timm_foldnet.data.images import read_image
from timm_foldnet.errors import FoldNetError


@dataclass(frozen=True)
class Preprocessing:
    """The fields of timm's data config."""

    input_size: tuple[int, int, int]
    interpolation: str
    crop_pct: float
    crop_mode: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        channels, height, width = self.input_size
        if channels not in (1, 3):
            raise FoldNetError(f"images are read with 1 or 3 channels, and the model takes {channels}")
        if not (0 < min(height, width) <= max(height, width) <= 4096 and 0.1 <= self.crop_pct <= 10):
            raise FoldNetError(
                f"input size {height}x{width} at crop {self.crop_pct} is outside 1 to 4096 pixels a side"
            )

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Preprocessing":
        values = (config[field.name] for field in fields(cls))
        return cls(*(tuple(value) if isinstance(value, list) else value for value in values))  # type: ignore[arg-type]

    @cached_property
    def _transform(self) -> Callable[[Image.Image], Tensor]:
        return create_transform(
            self.input_size,
            interpolation=self.interpolation,
            mean=self.mean,
            std=self.std,
            crop_pct=self.crop_pct,
            crop_mode=self.crop_mode,
            use_prefetcher=True,
        )

    @property
    def decode_size(self) -> tuple[int, int]:
        """The width and height that an image is resized to before the crop: `at_least` for `read_image`."""
        _, height, width = self.input_size
        return math.ceil(width / self.crop_pct), math.ceil(height / self.crop_pct)

    def read(self, source: str | Path | bytes, name: str) -> np.ndarray:
        """An image file at the input size, as uint8 (height, width, channel)."""
        return self.pixels(read_image(source, name, self.decode_size))

    def pixels(self, image: Image.Image) -> np.ndarray:
        """The image at the input size, as uint8 (height, width, channel)."""
        if self.input_size[0] == 1:
            image = image.convert("L")
        if image.size == (self.input_size[2], self.input_size[1]) and self.crop_pct == 1:
            return np.atleast_3d(np.asarray(image))
        return np.asarray(self._transform(image)).transpose(1, 2, 0)

    def normalise(self, pixels: Tensor) -> Tensor:
        """A uint8 batch (image, height, width, channel) as the model's input, channels-last."""
        mean, std = _row_constants(self.mean, self.std, pixels.shape[2], pixels.device)
        return pixels.flatten(2).float().sub_(mean).div_(std).view(pixels.shape).permute(0, 3, 1, 2)


@lru_cache(maxsize=16)
def _row_constants(mean: tuple[float, ...], std: tuple[float, ...], width: int, device: torch.device) -> Tensor:
    """Both for a whole row of pixels, which vectorises where 3 channels do not.

    Copying them to a GPU in every step would wait for it. They are kept here, and not in a Preprocessing, because that
    is sent to workers.
    """
    with torch.inference_mode(False):
        return (torch.tensor([mean, std], device=device) * 255).repeat(1, width)
