"""Fetching batches of pixels: straight from memory, or through worker processes where each image takes work."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from timm_foldnet.data.augment import rand_augment
from timm_foldnet.data.dataset import Split
from timm_foldnet.data.images import Preprocessing
from timm_foldnet.errors import FoldNetError

Request = tuple[np.ndarray, np.ndarray | None]  # rows, and their seeds if RandAugment is wanted


@dataclass(frozen=True)
class Streamed:
    """Indexes like the array of all pixels, and decodes what it is asked for."""

    split: Split
    preprocessing: Preprocessing

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        return np.stack([self.preprocessing.pixels(self.split.image(int(row))) for row in rows])


Pixels = np.ndarray | Streamed


def to_device(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copy without waiting for the device."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@dataclass(frozen=True)
class _Job(Dataset[Any]):
    work: Callable[[Any], Any]

    def __getitem__(self, item: Any) -> Any:
        try:
            return self.work(item)
        except FoldNetError as error:
            return error  # raised in a worker, its message would be replaced by a traceback


def _as_is(result: Any) -> Any:
    """Arrays come back through a pipe. As tensors they would need shared memory, of which containers have little."""
    return result


def _leave_process_group(worker: int) -> None:
    """A signal to the whole group then reaches only the main process, which needs its workers to finish the step."""
    if hasattr(os, "setpgrp"):
        os.setpgrp()


def in_workers(work: Callable[[Any], Any], items: Iterable[Any], workers: int) -> Iterator[Any]:
    """`map(work, items)`, a few items ahead, in this many other processes."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        # With its own generator, the loader leaves the global random state alone.
        options: dict[str, Any] = {"num_workers": workers, "collate_fn": _as_is, "generator": torch.Generator()}
        results = iter(
            DataLoader(_Job(work), batch_size=None, sampler=items, worker_init_fn=_leave_process_group, **options)
        )
    try:
        for result in results:
            if isinstance(result, FoldNetError):
                raise result
            yield result
    finally:
        del results  # stops the workers now; left to the garbage collector, that takes 5 seconds each


def _read(pixels: Pixels, request: Request) -> np.ndarray:
    rows, seeds = request
    return pixels[rows] if seeds is None else rand_augment(pixels[rows], seeds)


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
            return (self.resident[to_device(rows, self.device)] for rows, _ in requests)
        workers = self.workers if rand_augmented or isinstance(self.pixels, Streamed) else 0
        return (to_device(batch, self.device) for batch in in_workers(partial(_read, self.pixels), requests, workers))
