"""The one reader of image files, and the resizing that a model's config asks for."""

import io
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from timm.data import create_transform
from torch import Tensor

from timm_foldnet.errors import FoldNetError, brief

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"}
SUFFIXES |= {".heic", ".heif"}  # so that a phone's photos are refused by name, and not passed over
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "GIF", "PPM")
MAX_PIXELS = 120_000_000


class UnreadableImage(FoldNetError):
    """Its arguments are the image's name and the cause."""

    def __str__(self) -> str:
        return "cannot read the image {}: {}. Repair, convert or remove it".format(*self.args)


def is_image_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in SUFFIXES


def read_image(source: str | Path | bytes, name: str) -> Image.Image:
    """An upright 8-bit RGB image. Transparent parts are white."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            opened = Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=FORMATS)
        with opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise ValueError(f"{opened.width}x{opened.height} is past the limit of {MAX_PIXELS:,} pixels")
            image = ImageOps.exif_transpose(opened)
    except UnidentifiedImageError as error:
        raise UnreadableImage(name, "its format is unknown") from error
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnreadableImage(name, brief(error)) from error
    if white := {"I": 65535, "F": 1}.get(image.mode[0]):  # Pillow would clip these values instead of scaling them
        image = Image.fromarray(np.rint(np.asarray(image, float).clip(0, white) * 255 / white).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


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

    @cached_property
    def _transform(self) -> Any:
        options: dict[str, Any] = {
            "interpolation": self.interpolation,
            "crop_pct": self.crop_pct,
            "crop_mode": self.crop_mode,
        }
        return create_transform(self.input_size, mean=self.mean, std=self.std, use_prefetcher=True, **options)

    def pixels(self, image: Image.Image) -> np.ndarray:
        """The image at the input size, as uint8 (height, width, channel)."""
        if self.input_size[0] == 1:
            image = image.convert("L")
        if image.size == (self.input_size[2], self.input_size[1]) and self.crop_pct == 1:
            return np.atleast_3d(np.asarray(image))
        return np.asarray(self._transform(image)).transpose(1, 2, 0)

    @cached_property
    def _constants(self) -> dict[torch.device, Tensor]:
        return {}

    def normalise(self, pixels: Tensor) -> Tensor:
        """A uint8 batch (image, height, width, channel) as the model's input, channels-last."""
        if pixels.device not in self._constants:  # copying to a GPU in every step would wait for it
            self._constants[pixels.device] = torch.tensor([self.mean, self.std], device=pixels.device) * 255
        mean, std = self._constants[pixels.device].repeat(1, pixels.shape[2])  # whole rows vectorise; 3 channels do not
        return pixels.flatten(2).float().sub_(mean).div_(std).view(pixels.shape).permute(0, 3, 1, 2)
