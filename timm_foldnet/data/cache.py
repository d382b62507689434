"""Pixels at a model's input size: decoded once into a cache if the split is small, and on demand if it is not."""

import hashlib
import math
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from filelock import FileLock

from timm_foldnet.data.dataset import Split, naming_all_unreadable
from timm_foldnet.data.images import Preprocessing
from timm_foldnet.data.loading import Pixels, Streamed, in_workers
from timm_foldnet.files import replacing
from timm_foldnet.progress import tracked

VERSION = 1  # part of every key: raise it when decoding changes
DECODE_BATCH = 128


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "timm-foldnet"
    return Path(os.environ.get("FOLDNET_CACHE") or default)


def _shape(split: Split, preprocessing: Preprocessing) -> tuple[int, ...]:
    channels, height, width = preprocessing.input_size
    return len(split.labels), height, width, channels


def load_pixels(split: Split, preprocessing: Preprocessing, stream: bool | None = None) -> Pixels:
    """`stream=None` streams a split that would fill more than a quarter of the machine's memory."""
    shape = _shape(split, preprocessing)
    if split.pixels is not None and split.pixels.shape == shape and preprocessing.crop_pct == 1:
        return split.pixels
    if stream or (stream is None and math.prod(shape) > psutil.virtual_memory().total / 4):
        return Streamed(split, preprocessing)
    key = hashlib.sha256(repr((VERSION, split.fingerprint, preprocessing)).encode()).hexdigest()[:32]
    path = cache_folder() / f"{key}.npy"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        with suppress(OSError, ValueError, EOFError):  # missing or cut short
            return np.load(path, mmap_mode="c")
        write_pixels(split, preprocessing, path)
        return np.load(path, mmap_mode="c")


def write_pixels(split: Split, preprocessing: Preprocessing, path: Path) -> None:
    header = {"descr": "|u1", "fortran_order": False, "shape": _shape(split, preprocessing)}
    with naming_all_unreadable(split), replacing(path) as partial, partial.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        parts = np.array_split(np.arange(len(split.labels)), -(-len(split.labels) // DECODE_BATCH))
        workers = min(16, torch.get_num_threads(), len(parts))
        batches = in_workers(Streamed(split, preprocessing).__getitem__, parts, workers if workers > 1 else 0)
        for pixels in tracked(batches, "decoding", len(parts)):
            file.write(pixels.tobytes())
