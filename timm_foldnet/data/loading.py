"""Fetching batches of pixels: straight from memory, or through worker processes where each image takes work."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from timm_foldnet.data.augment import rand_augment
from timm_foldnet.data.cache import Pixels
from timm_foldnet.errors import FoldNetError

Request = tuple[np.ndarray, np.ndarray | None]  # rows, and their seeds if RandAugment is wanted


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy without waiting for the device."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@dataclass(frozen=True)
class _Reader(Dataset[np.ndarray | FoldNetError]):
    pixels: Pixels

    def __getitem__(self, request: Request) -> np.ndarray | FoldNetError:
        rows, seeds = request
        try:
            return self.pixels[rows] if seeds is None else rand_augment(self.pixels[rows], seeds)
        except FoldNetError as error:
            return error  # raised in a worker, its message would be replaced by a traceback


class Loader:
    def __init__(self, pixels: Pixels, device: torch.device, workers: int) -> None:
        self.pixels, self.device, self.workers = pixels, device, workers
        self.resident: Tensor | None = None
        if isinstance(pixels, np.ndarray) and device.type == "cuda":
            fits = pixels.nbytes < torch.cuda.mem_get_info(device)[0] / 4
            self.resident = torch.from_numpy(pixels).to(device) if fits else None

    def fetch(self, requests: Iterable[Request], rand_augmented: bool = False) -> Iterator[Tensor]:
        """One uint8 batch (image, height, width, channel) on the device for each request."""
        if self.resident is not None and not rand_augmented:
            yield from (self.resident[to_device(rows, self.device)] for rows, _ in requests)
            return
        workers = self.workers if rand_augmented or not isinstance(self.pixels, np.ndarray) else 0
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            # With its own generator, the loader leaves the global random state alone.
            loader = DataLoader(
                _Reader(self.pixels), None, sampler=requests, num_workers=workers, generator=torch.Generator()
            )
            batches = iter(loader)
        for batch in batches:
            if isinstance(batch, FoldNetError):
                raise batch
            yield to_device(batch, self.device)
