"""Augmentation of whole batches, on the device that holds them. Random choices are made by the caller."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor


def shift_and_flip(pixels: Tensor, offsets: Tensor, flips: Tensor) -> Tensor:
    """Mirror each (height, width, channel) image where `flips`, and move it by `offsets`, reflecting at the edges."""
    count, height, width, channels = pixels.shape

    def source(size: int, offset: Tensor) -> Tensor:
        moved = torch.arange(size, device=pixels.device) + offset[:, None]
        return (size - 1 - (size - 1 - moved.abs()).abs()).clamp_(0, size - 1)

    rows, columns = source(height, offsets[:, 0]), source(width, offsets[:, 1])
    columns = torch.where(flips[:, None], width - 1 - columns, columns)
    rows = rows + height * torch.arange(count, device=pixels.device)[:, None]
    columns = (columns[:, :, None] * channels + torch.arange(channels, device=pixels.device)).view(count, 1, -1)
    moved = pixels.reshape(count * height, -1).index_select(0, rows.flatten()).view(count, height, -1)
    return moved.gather(2, columns.expand(-1, height, -1)).view(pixels.shape)


def cut_out(images: Tensor, centres: Tensor, side: float) -> Tensor:
    """Blank one rectangle of each normalised image. `centres` and `side` are shares of the image's size."""

    def inside(axis: int) -> Tensor:
        size = images.shape[2 + axis]
        return ((torch.arange(size, device=images.device) + 0.5) / size - centres[:, axis, None]).abs() < side / 2

    return images.masked_fill_(inside(0)[:, None, :, None] & inside(1)[:, None, None, :], 0)


def rotate(images: Tensor, degrees: Tensor) -> Tensor:
    """Turn each image about its centre, reflecting at the edges."""
    cos, sin, aspect = degrees.deg2rad().cos(), degrees.deg2rad().sin(), images.shape[2] / images.shape[3]
    turns = torch.stack([cos, -sin * aspect, 0 * cos, sin / aspect, cos, 0 * cos], 1).view(-1, 2, 3)
    grid = F.affine_grid(turns, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def jitter(pixels: Tensor, factors: Tensor) -> Tensor:
    """Scale the brightness, contrast and saturation of each (height, width, channel) image by its three `factors`."""
    brightness, contrast, saturation = factors.T[:, :, None, None, None]
    values = pixels * brightness
    values = values.mean((1, 2, 3), keepdim=True).lerp(values, contrast)
    return values.mean(3, keepdim=True).lerp(values, saturation).round_().clamp_(0, 255).to(pixels.dtype)


def resize(images: Tensor, size: tuple[int, int]) -> Tensor:
    return images if images.shape[2:] == size else F.interpolate(images, size, mode="bilinear", antialias=True)


def rand_augment(pixels: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """torchvision's RandAugment with its defaults: two operations at magnitude 9 of 30."""
    from torchvision.transforms import RandAugment

    transform = RandAugment()
    result = np.empty_like(pixels)
    with torch.random.fork_rng(devices=[]):
        for i, (image, seed) in enumerate(zip(pixels, seeds, strict=True)):
            torch.default_generator.manual_seed(int(seed))
            result[i] = np.atleast_3d(transform(Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)))
    return result
