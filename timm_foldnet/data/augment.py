"""Augmentation of whole batches, on the device that holds them. Random choices are made by the caller."""

import torch
import torch.nn.functional as F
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


def resize(images: Tensor, size: tuple[int, int], mode: str = "bilinear") -> Tensor:
    return images if images.shape[2:] == size else F.interpolate(images, size, mode=mode, antialias=True)


def resized_crop(images: Tensor, uniform: Tensor, smallest: float, size: tuple[int, int]) -> Tensor:
    """Cut a rectangle out of each image, and scale it to `size`.

    `uniform` is (image, 4), from 0 to 1: the area from `smallest` to all, the aspect from 3:4 to 4:3, and the place.
    """
    area = smallest + (1 - smallest) * uniform[:, 0]
    aspect = (4 / 3) ** (2 * uniform[:, 1] - 1)
    extent = torch.stack([area * aspect, area / aspect], 1).sqrt().clamp(max=1)  # (image, 2): shares of width, height
    centre = (1 - extent) * (2 * uniform[:, 2:] - 1)
    affine = torch.cat([torch.diag_embed(extent), centre[:, :, None]], 2)  # (image, 2, 3)
    grid = F.affine_grid(affine, [*images.shape[:2], *size], align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def mixup(images: Tensor, share: float) -> Tensor:
    """Blend each image with this share of the one before it."""
    return images.lerp(images.roll(1, 0), share)


def cutmix(images: Tensor, share: float, place: tuple[float, float]) -> tuple[Tensor, float]:
    """Paste into each image a rectangle of the one before it. Also returns its area, which is close to `share`."""
    height, width = images.shape[2:]
    rows, columns = round(height * share**0.5), round(width * share**0.5)
    top, left = int(place[0] * (height - rows + 1)), int(place[1] * (width - columns + 1))
    patch = images[:, :, top : top + rows, left : left + columns]
    patch.copy_(patch.roll(1, 0))
    return images, rows * columns / (height * width)
