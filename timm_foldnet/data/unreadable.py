"""Leaving out the images that cannot be decoded."""

import hashlib
from dataclasses import replace
from functools import partial

import numpy as np

from timm_foldnet.data.cache import cached_array, over_rows
from timm_foldnet.data.dataset import SMALLEST, Dataset, SelectedImages, Split, encoded_split
from timm_foldnet.data.images import UnreadableImage
from timm_foldnet.errors import FoldNetError
from timm_foldnet.progress import escaped, say


def without_unreadable(dataset: Dataset) -> Dataset:
    """List the unreadable images and leave them out. Which they are is cached, until a file changes."""
    splits = {}
    for name, split in dataset.splits.items():
        if split.encoded is None:  # decoded already
            splits[name] = split
            continue
        unreadable = cached_array(f"unreadable rows of {split.fingerprint}", partial(_find_unreadable, split))
        if len(unreadable) == len(split.labels):
            raise FoldNetError(
                f"no {name} image of {dataset.name} can be read, such as {split.name(0)}: {_cause(split, 0)}. "
                "Check --data"
            )
        if len(unreadable):
            say(f"Skipping {len(unreadable):,} of {len(split.labels):,} {name} images, which cannot be read:")
            for row in unreadable.tolist():
                say(escaped(f"  {split.name(row)}: {_cause(split, row)}"))
            rows = np.delete(np.arange(len(split.labels)), unreadable)
            fingerprint = hashlib.sha256(split.fingerprint.encode() + unreadable.tobytes()).hexdigest()
            split = encoded_split(SelectedImages(split, rows), split.labels[rows], fingerprint)
        splits[name] = split
    return replace(dataset, splits=splits)


def _find_unreadable(split: Split) -> np.ndarray:
    return np.concatenate(list(over_rows(partial(_unreadable_among, split), len(split.labels), "checking")))


def _unreadable_among(split: Split, rows: np.ndarray) -> np.ndarray:
    return np.array([row for row in rows.tolist() if _cause(split, row) is not None], np.int64)


def _cause(split: Split, row: int) -> str | None:
    try:
        split.image(row, SMALLEST)
    except UnreadableImage as error:
        return error.args[1]
    return None
