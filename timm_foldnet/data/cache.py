"""Pixels at a model's input size: decoded once into a cache if the split is small, and on demand if it is not."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import torch

from timm_foldnet.data.cache_store import cache_folder, entry_key, make_room, mark_used, writing
from timm_foldnet.data.dataset import Split, fingerprint_parts, naming_all_unreadable
from timm_foldnet.data.preprocessing import Preprocessing
from timm_foldnet.data.workers import in_workers
from timm_foldnet.errors import brief
from timm_foldnet.files import replacing
from timm_foldnet.progress import say, tracked

VERSION = 2  # part of every key: raise it when decoding changes
DECODE_BATCH = 128
MAX_WORKERS = 16


@dataclass(frozen=True)
class Streamed:
    """Indexes like the array of all pixels, and decodes what it is asked for."""

    split: Split
    preprocessing: Preprocessing

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        images = (self.split.image(int(row), self.preprocessing.decode_size) for row in rows)
        return np.stack([self.preprocessing.pixels(image) for image in images])


Pixels = np.ndarray | Streamed


def load_pixels(split: Split, preprocessing: Preprocessing, stream: bool | None = None) -> Pixels:
    """A split's images at the input size, as uint8 (image, height, width, channel).

    `stream=None` streams a split that would fill more than a quarter of the memory, or that the cache cannot take.
    """
    shape = _shape(split, preprocessing)
    if split.pixels is not None and split.pixels.shape == shape and preprocessing.crop_pct == 1:
        return split.pixels
    if stream or (stream is None and math.prod(shape) > psutil.virtual_memory().total / 4):
        return Streamed(split, preprocessing)
    images, state = fingerprint_parts(split.fingerprint)
    key = entry_key((images, preprocessing), (VERSION, state))
    if (pixels := _load(key)) is not None:
        return pixels
    try:
        with writing(key):
            if (pixels := _load(key)) is not None:  # another process wrote it while this one waited
                return pixels
            make_room(key, math.prod(shape))
            write_pixels(split, preprocessing, _path(key))
            mark_used(_path(key))
            return np.load(_path(key), mmap_mode="c")
    except OSError as error:
        instead = "streamed" if stream is None else "kept in memory"
        say(f"The cache {cache_folder()} cannot take the images ({error.strerror or brief(error)}). They are {instead}")
    if stream is None:
        return Streamed(split, preprocessing)
    pixels = np.empty(shape, np.uint8)
    with naming_all_unreadable(split):
        for index, batch in enumerate(_decoded_batches(split, preprocessing)):
            pixels[index * DECODE_BATCH : (index + 1) * DECODE_BATCH] = batch
    return pixels


def cached_array(key: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """`compute()`, kept in the cache under any text as `key`. If the cache cannot be written, it is just computed."""
    key = entry_key(key, VERSION)
    if (stored := _load(key)) is not None:
        return np.array(stored)
    array = compute()
    with suppress(OSError), writing(key):
        make_room(key, array.nbytes)
        with replacing(_path(key)) as partial, partial.open("wb") as file:
            np.save(file, array, allow_pickle=False)
    return array


def write_pixels(split: Split, preprocessing: Preprocessing, path: Path) -> None:
    """Decode a split into a .npy file, a batch at a time."""
    header = {"descr": "|u1", "fortran_order": False, "shape": _shape(split, preprocessing)}
    with naming_all_unreadable(split), replacing(path) as partial, partial.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for pixels in _decoded_batches(split, preprocessing):
            file.write(pixels.tobytes())


def over_rows(work: Callable[[np.ndarray], np.ndarray], count: int, description: str) -> Iterator[np.ndarray]:
    """`work` on each batch of the rows from 0 to `count`, in order, on every core."""
    batches = np.split(np.arange(count), range(DECODE_BATCH, count, DECODE_BATCH))
    workers = min(MAX_WORKERS, torch.get_num_threads(), len(batches))
    yield from tracked(in_workers(work, batches, workers if workers > 1 else 0), description, len(batches))


def _decoded_batches(split: Split, preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    return over_rows(Streamed(split, preprocessing).__getitem__, len(split.labels), "decoding")


def _shape(split: Split, preprocessing: Preprocessing) -> tuple[int, ...]:
    channels, height, width = preprocessing.input_size
    return len(split.labels), height, width, channels


def _path(key: str) -> Path:
    return cache_folder() / f"{key}.npy"


def _load(key: str) -> np.ndarray | None:
    try:
        array = np.load(_path(key), mmap_mode="c")
    except (OSError, ValueError, EOFError):  # missing or cut short
        return None
    mark_used(_path(key))
    return array
