"""What every source of data becomes: named classes, and splits of labelled images that are read on demand."""

import hashlib
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from timm_foldnet.data.images import UnreadableImage
from timm_foldnet.errors import FoldNetError

SEARCH_SECONDS = 20
SMALLEST = (1, 1)  # the size to ask for when it only matters whether an image can be read
HELD_OUT = "held-out"  # training images that are scored instead of learnt
LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "class_name", "target", "category")
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True)
class ReadOptions:
    """What the user may have to say about a source."""

    image_key: str | None = None
    label_key: str | None = None
    config: str | None = None


@dataclass(frozen=True)
class Split:
    labels: np.ndarray  # indices into the dataset's classes
    image: Callable[..., Image.Image]  # image(row, at_least=None), with `at_least` as for `read_image`
    fingerprint: str  # changes when the images may have changed
    pixels: np.ndarray | None = None  # every image as uint8 (image, height, width, channel), if decoded already
    encoded: Callable[[int], bytes] | None = None  # an image's bytes as they are stored, if it is stored encoded
    names: Callable[[int], str] | None = None  # see `name`

    def name(self, row: int) -> str:
        """What to call an image in a report: its file's path, or its row."""
        return self.names(row) if self.names else f"row {row}"


class EncodedImages(Protocol):
    """Images that are decoded when they are asked for."""

    def __call__(self, row: int, at_least: tuple[int, int] | None = None) -> Image.Image: ...

    def encoded(self, row: int) -> bytes: ...

    def name(self, row: int) -> str: ...


@dataclass(frozen=True)
class SelectedImages:
    """Some rows of a split, numbered again from 0."""

    split: Split
    rows: np.ndarray

    def __call__(self, row: int, at_least: tuple[int, int] | None = None) -> Image.Image:
        return self.split.image(int(self.rows[row]), at_least)

    def encoded(self, row: int) -> bytes:
        assert self.split.encoded is not None
        return self.split.encoded(int(self.rows[row]))

    def name(self, row: int) -> str:
        return self.split.name(int(self.rows[row]))


@dataclass(frozen=True)
class Dataset:
    name: str
    classes: list[str]
    splits: dict[str, Split]  # by "train", "val" and "test"; a study may add HELD_OUT
    mirror: bool | None = None  # whether a mirrored image is still of its class, where that is known
    squashed: bool = False  # whether its pictures had other shapes, and were squashed to the present one

    @property
    def scored_on(self) -> str | None:
        """The split that training runs are scored on, if there is one."""
        return next((name for name in (HELD_OUT, "val", "test") if name in self.splits), None)

    def split(self, name: str) -> Split:
        found = self.splits.get(split_name(name) or name)
        if found is None:
            raise FoldNetError(f"{self.name} has no labelled {name} split. It has: {', '.join(self.splits)}")
        return found


@dataclass(frozen=True)
class _ArrayImages:
    pixels: np.ndarray

    def __call__(self, row: int, at_least: tuple[int, int] | None = None) -> Image.Image:
        pixels = self.pixels[row]
        return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels).convert("RGB")


@contextmanager
def naming_all_unreadable(split: Split) -> Iterator[None]:
    """After one unreadable image, spend a little time looking for others, so that one round of repairs will do."""
    try:
        yield
    except UnreadableImage as first:
        others, deadline = [], time.monotonic() + SEARCH_SECONDS
        for row in range(len(split.labels)):
            if time.monotonic() > deadline:
                break
            try:
                split.image(row, SMALLEST)
            except UnreadableImage as error:
                if error.args[0] != first.args[0]:
                    others.append(error.args[0])
        message = f"{first}, or pass --skip-unreadable"
        if others:
            message += f". Other unreadable images ({len(others):,}): {', '.join(others[:20])}"
        raise FoldNetError(message) from first


def array_split(pixels: np.ndarray, labels: np.ndarray, fingerprint: str | None = None) -> Split:
    fingerprint = fingerprint or hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()
    return Split(labels.astype(np.int64), _ArrayImages(pixels), fingerprint, pixels)


def encoded_split(images: EncodedImages, labels: np.ndarray, fingerprint: str) -> Split:
    return Split(labels.astype(np.int64), images, fingerprint, encoded=images.encoded, names=images.name)


def split_name(name: str) -> str | None:
    """Our name for the usual spellings of a split: train, val or test."""
    return _SPLIT_NAMES.get(name.lower())


def ordered(names: Iterable[str]) -> list[str]:
    """Distinct names in natural order: 1, 2, 10. timm's `natural_key` fails on names such as ②."""

    def key(name: str) -> tuple[list[str | int], str]:
        return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name.lower()))], name

    return sorted(set(names), key=key)


def indices(names: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    position = {name: i for i, name in enumerate(classes)}
    return np.fromiter((position[name] for name in names), np.int64, len(names))


def file_fingerprint(paths: Iterable[str | Path]) -> str:
    """A digest of which files these are, and one of their sizes and times."""
    names, states = hashlib.sha256(), hashlib.sha256()
    for path in paths:
        names.update(os.fsencode(path) + b"\0")
        try:
            status = os.stat(path)  # noqa: PTH116, since making a Path takes longer than the call
            states.update(b"%d %d %d," % (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        except OSError:  # a broken link, which is reported when it is read
            states.update(b",")
    return f"{names.hexdigest()[:32]}@{states.hexdigest()[:32]}"


def fingerprint_parts(fingerprint: str) -> tuple[str, str]:
    """Which images a fingerprint is of, and their state. Only one from `file_fingerprint` tells the two apart."""
    match = re.fullmatch(r"([0-9a-f]{32})@([0-9a-f]{32})", fingerprint)
    return (match[1], match[2]) if match else (fingerprint, "")


def hold_out(labels: np.ndarray, share: float) -> tuple[np.ndarray, np.ndarray]:
    """Indices to train on and to hold out: the same share of each class, and the same images for every seed."""
    order = np.random.default_rng(0).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    held = np.zeros(len(labels), bool)
    for members in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        held[members[: min(len(members) - 1, max(1, round(share * len(members))))]] = True
    return np.flatnonzero(~held), np.flatnonzero(held)
