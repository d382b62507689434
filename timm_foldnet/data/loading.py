"""Fetching batches of a subset's pixels: straight from memory, or through workers where each image takes work."""

from collections.abc import Iterable, Iterator
from copy import copy
from functools import partial

import numpy as np
import torch
from torch import Tensor

from timm_foldnet.data.cache import Pixels, Streamed, load_pixels
from timm_foldnet.data.preprocessing import Preprocessing
from timm_foldnet.data.splits import Subset
from timm_foldnet.data.workers import in_workers

Request = tuple[np.ndarray, np.ndarray | None]  # rows of the split, and their seeds if RandAugment is wanted


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy without waiting for the device."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class Loader:
    """Decodes the subset's whole split into the cache, unless it streams. Workers are sent `pixels` and no tensor."""

    def __init__(
        self,
        subset: Subset,
        preprocessing: Preprocessing,
        device: torch.device,
        workers: int,
        stream: bool | None = None,
    ) -> None:
        self.subset, self.preprocessing, self.device, self.workers = subset, preprocessing, device, workers
        self.pixels = load_pixels(subset.split, preprocessing, stream)
        self.on_device: Tensor | None = None
        if isinstance(self.pixels, np.ndarray) and device.type == "cuda":
            fits = self.pixels.nbytes < torch.cuda.mem_get_info(device)[0] / 4
            self.on_device = torch.from_numpy(self.pixels).to(device) if fits else None

    def over(self, subset: Subset) -> "Loader":
        """A loader for other rows of the same split, which shares the pixels."""
        assert subset.split is self.subset.split
        other = copy(self)
        other.subset = subset
        return other

    def fetch(self, requests: Iterable[Request], rand_augment: bool = False) -> Iterator[Tensor]:
        """One uint8 batch (image, height, width, channel) on the device for each request."""
        if self.on_device is not None and not rand_augment:
            return (self.on_device[to_device(rows, self.device)] for rows, _ in requests)
        # On a CPU, workers that only augment would take more from the model's threads than they save.
        busy = isinstance(self.pixels, Streamed) or (rand_augment and self.device.type == "cuda")
        batches = in_workers(partial(_read, self.pixels), requests, self.workers if busy else 0)
        return (to_device(batch, self.device) for batch in batches)


def _read(pixels: Pixels, request: Request) -> np.ndarray:
    rows, seeds = request
    if seeds is None:
        return pixels[rows]
    from timm_foldnet.data.rand_augment import rand_augment  # loads Numba

    return rand_augment(pixels[rows], seeds)
