"""From the text given to `--data` to a Dataset. To add a layout, write a reader and put it in READERS."""

import os
import re
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Protocol

import numpy as np

from timm_foldnet.data import archives, cifar, folders, hub, label_files, parquet, prepared
from timm_foldnet.data.dataset import Dataset, ReadOptions, array_split, hold_out
from timm_foldnet.data.known import with_known_facts
from timm_foldnet.data.label_search import mention_unused_table
from timm_foldnet.data.labels import some
from timm_foldnet.data.listing import files_in, image_folders, is_clutter, loose_image, wrapped_folder
from timm_foldnet.data.split_names import mentioned_split
from timm_foldnet.data.unreadable import without_unreadable
from timm_foldnet.errors import FoldNetError
from timm_foldnet.progress import escaped

HUB_NAMES = {"cifar10": "uoft-cs/cifar10", "cifar100": "uoft-cs/cifar100", "tiny-imagenet": "zh-plus/tiny-imagenet"}


class Reader(Protocol):
    """A module that reads one layout."""

    def recognises(self, path: Path, options: ReadOptions, /) -> bool: ...

    def read(self, path: Path, options: ReadOptions, /) -> Dataset: ...


READERS: tuple[Reader, ...] = (prepared, cifar, hub, parquet, label_files, folders)  # the first that recognises a path
_WITH_CONFIGS = (hub, parquet)


def locate(source: str) -> str:
    """An absolute path for a source on disk; any other source as it is."""
    path = Path(source).expanduser()
    return str(path.resolve()) if source and path.exists() else source


def open_dataset(
    source: str,
    image_key: str | None = None,
    label_key: str | None = None,
    config: str | None = None,
    skip_unreadable: bool = False,
) -> Dataset:
    """Open any source that docs/data.md lists. Images are decoded later, when they are asked for.

    Args:
        source: A path, a Hub id, `digits`, or a name in HUB_NAMES.
        image_key: The column of images, where a table has several.
        label_key: The column of classes, likewise.
        config: Which of a Hub dataset's configs to read.
        skip_unreadable: Check every image now, and list and leave out those that cannot be decoded.
    """
    dataset = with_known_facts(_open(source, ReadOptions(image_key, label_key, config)))
    # These names go into JSON files, pages and terminals.
    dataset = replace(dataset, name=escaped(dataset.name), classes=[escaped(name) for name in dataset.classes])
    return without_unreadable(dataset) if skip_unreadable else dataset


def _open(source: str, options: ReadOptions) -> Dataset:
    path = Path(locate(source))
    if source and path.exists():
        return _open_path(path, options)
    if source == "digits":
        return _digits()
    if source not in HUB_NAMES and (not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) or path.parent.is_dir()):
        names = ", ".join(["digits", *HUB_NAMES])
        raise FoldNetError(f"no dataset at {source!r}. Give a folder, a Hub id (owner/name) or one of: {names}")
    return hub.read_repo(HUB_NAMES.get(source, source), options)


def _open_path(path: Path, options: ReadOptions, may_unpack: bool = True) -> Dataset:
    """Archives inside an archive stay packed, so that the limit on unpacking holds."""
    inner = wrapped_folder(path) if path.is_dir() else None
    for reader in READERS:
        # A lone folder of images is a class, unless it has a label file of its own.
        if reader is folders and inner and label_files.recognises(inner, options):
            break
        if reader.recognises(path, options):
            if options.config and reader not in _WITH_CONFIGS:
                raise FoldNetError(f"{path} has no configs. Leave out --data-config")
            if reader is folders:
                mention_unused_table(path)
            return reader.read(path, options)
    if may_unpack and (packed := _archives_at(path)):
        return archives.read(packed, partial(_open_path, options=options, may_unpack=False))
    if inner:
        return _open_path(inner, options, may_unpack)
    raise FoldNetError(_unrecognised(path))


def _archives_at(path: Path) -> list[Path]:
    """An archive, the only one in a folder, or a folder's one for each split."""
    if path.is_file():
        return [path] if archives.is_archive(path) else []
    found = files_in(path, archives.SUFFIXES)
    if image_folders(path) or (len(found) > 1 and not all(mentioned_split(file.name) for file in found)):
        return []
    return found


def _unrecognised(path: Path) -> str:
    if not path.is_dir():
        return f"{path} is not a zip, tar, Parquet or label file. Give one of those, or a folder of class folders"
    if packed := files_in(path, archives.SUFFIXES):
        return f"{path} holds the archives {some([file.name for file in packed])}. Unpack them, or give one to --data"
    layout = f"Lay the images out as {path / 'CLASS' / 'IMAGE.jpg'}, or give a label file to --data"
    if image := loose_image(path):
        return f"{path} has images such as {Path(image).name}, with no class folders and no label file. {layout}"
    names = (name for _, _, names in islice(os.walk(path), 1000) for name in names if not is_clutter(name))
    kinds = Counter(Path(name).suffix.lower() or "without a suffix" for name in names)
    found = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common(3))
    return f"{path} has no images that can be read ({f'its files: {found}' if found else 'it has no files'}). {layout}"


def _digits() -> Dataset:
    """The UCI handwritten digits that scikit-learn ships: 1,797 images of 8x8 pixels, a fifth of them for testing."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.rint(digits.images * (255 / 16)).astype(np.uint8)[..., None]
    parts = zip(("train", "test"), hold_out(digits.target, 0.2), strict=True)
    splits = {name: array_split(pixels[part], digits.target[part]) for name, part in parts}
    return Dataset("digits", [str(digit) for digit in range(10)], splits, mirror=False)
