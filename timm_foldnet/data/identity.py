"""Telling images apart by their content, whatever their files are called and wherever they lie."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from timm_foldnet.data.cache import cached_array
from timm_foldnet.data.dataset import Dataset, Split
from timm_foldnet.progress import tracked

CHUNK = 1024  # images that a thread hashes at a time


def image_id(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def image_ids(split: Split) -> np.ndarray:
    """An int64 hash of each image, of its file's bytes if it has a file. They are read again only after a change."""

    def content(row: int) -> bytes:
        if split.encoded:
            return split.encoded(row)
        return (split.image(row) if split.pixels is None else split.pixels[row]).tobytes()

    def hash_chunk(start: int) -> np.ndarray:
        rows = range(start, min(start + CHUNK, len(split.labels)))
        return np.array([image_id(content(row)) for row in rows], np.int64)

    def hash_all() -> np.ndarray:
        starts = range(0, len(split.labels), CHUNK)
        with ThreadPoolExecutor(4) as pool:
            return np.concatenate(list(tracked(pool.map(hash_chunk, starts), "checking", len(starts))))

    return cached_array(f"image ids {split.fingerprint}", hash_all)


def content_digest(dataset: Dataset) -> str:
    """Changes with any class name, and with any image, label or order in any split."""
    digest = hashlib.sha256("\0".join(dataset.classes).encode(errors="surrogateescape"))
    for _, split in sorted(dataset.splits.items()):
        digest.update(image_ids(split).tobytes())
        digest.update(split.labels.astype(np.int64).tobytes())
    return digest.hexdigest()[:32]
