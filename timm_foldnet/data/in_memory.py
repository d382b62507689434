"""Datasets that are Python objects: those of the `datasets` library and of PyTorch."""

import hashlib
import sys
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast, runtime_checkable

import numpy as np
import torch
from PIL import Image
from torchvision.datasets import DatasetFolder
from torchvision.transforms.functional import to_pil_image

from timm_foldnet.data.dataset import Dataset, Split, indices, ordered, split_name
from timm_foldnet.data.images import UnreadableImage, to_rgb
from timm_foldnet.data.known import with_known_facts
from timm_foldnet.data.sources import open_dataset
from timm_foldnet.errors import FoldNetError, brief
from timm_foldnet.options import DataOptions

if TYPE_CHECKING:
    import datasets

type Data = str | Path | datasets.Dataset | torch.utils.data.Dataset[Any] | Sequence[Any] | Mapping[str, Any] | Dataset


@runtime_checkable
class Pairs(Protocol):
    """A torch dataset, or a list, of (image, label)."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


def as_dataset(data: object, options: DataOptions, default_classes: Sequence[str] = ()) -> Dataset:
    """Anything that `data=` takes. `default_classes` name the numbers of a torch dataset that has no `classes`."""
    if isinstance(data, Dataset):
        return data
    if isinstance(data, str):
        keys = options.input_key, options.target_key
        return open_dataset(data, *keys, options.data_config, bool(options.skip_unreadable))
    parts = data if isinstance(data, Mapping) else {"train": data}
    if "datasets" in sys.modules and all(isinstance(part, sys.modules["datasets"].Dataset) for part in parts.values()):
        from timm_foldnet.data.tables import from_datasets

        tables = sys.modules["datasets"].DatasetDict(data) if isinstance(data, Mapping) else data
        return from_datasets(tables, options.input_key, options.target_key)
    return _from_torch(parts, default_classes)


def as_picture(image: object, name: str) -> Image.Image:
    """An upright RGB image from a PIL image, a (channel, height, width) tensor or a (height, width, channel) array."""
    if isinstance(image, Image.Image):
        try:
            return to_rgb(image)
        except (OSError, ValueError, AssertionError, AttributeError) as error:  # it is loaded only now
            cause = brief(error) if isinstance(error, OSError) else "its file was closed before it was loaded"
            raise UnreadableImage(name, cause) from error
    if not isinstance(image, torch.Tensor | np.ndarray):
        raise FoldNetError(f"expected a PIL image, a tensor or an array, got {type(image).__name__}")
    if not str(image.dtype).endswith("uint8"):
        if not ("float" in str(image.dtype) and image.min() >= 0 and image.max() <= 1):
            raise FoldNetError(
                "images must be uint8, or floats from 0 to 1. Leave Normalize out: the model's own is applied"
            )
        scaled = (image * 255).round()
        image = scaled.to(torch.uint8) if isinstance(scaled, torch.Tensor) else scaled.astype(np.uint8)
    try:
        return to_rgb(to_pil_image(image))
    except ValueError as error:
        raise FoldNetError(
            f"cannot take the shape {tuple(image.shape)} for an image. "
            "A tensor is (channel, height, width), and an array (height, width, channel)"
        ) from error


@dataclass(frozen=True)
class _Items:
    items: Pairs

    def image(self, index: int, at_least: tuple[int, int] | None = None) -> Image.Image:
        return as_picture(self.items[index][0], f"in item {index}")

    def file(self, index: int) -> str | None:
        """The item's path, if it comes from a dataset of files such as torchvision's ImageFolder."""
        source, index = _origin(self.items, index)
        return str(source.samples[index][0]) if isinstance(source, DatasetFolder) else None

    def encoded(self, index: int) -> bytes:
        """With its file's bytes, an image is the same one that the folder's path would give."""
        file = self.file(index)
        return Path(file).read_bytes() if file else self.image(index).tobytes()

    def name(self, index: int) -> str:
        return self.file(index) or f"item {index}"


def _origin(items: Pairs, index: int) -> tuple[Pairs, int]:
    """The dataset and the index that an item comes from, through any subsets and concatenations."""
    if isinstance(items, torch.utils.data.Subset):
        return _origin(cast(Pairs, items.dataset), int(items.indices[index]))
    if isinstance(items, torch.utils.data.ConcatDataset):
        part = bisect_right(items.cumulative_sizes, index)
        return _origin(cast(Pairs, items.datasets[part]), index - (items.cumulative_sizes[part - 1] if part else 0))
    return items, index


def _from_torch(parts: Mapping[str, Any], default_classes: Sequence[str]) -> Dataset:
    listed, declared = {}, list[str]()
    for name, items in parts.items():
        if not split_name(name):
            raise FoldNetError(f"{name!r} is no split. Name the datasets train, val and test")
        listed[str(split_name(name))] = (_Items(items), *_list(items, default_classes))
        declared += map(str, getattr(_origin(items, 0)[0], "classes", ()))
    found = ordered(name for _, names, _ in listed.values() for name in names)
    classes = list(dict.fromkeys([*declared, *found]))
    splits = {
        split: Split(indices(names, classes), images.image, fingerprint, encoded=images.encoded, names=images.name)
        for split, (images, names, fingerprint) in listed.items()
    }
    return with_known_facts(Dataset(type(next(iter(parts.values()))).__name__, classes, splits))


def _list(items: Pairs, default_classes: Sequence[str]) -> tuple[list[str], str]:
    """Each item's class, and a digest of all the pictures. Only their content can tell whether they have changed."""
    if isinstance(items, torch.utils.data.IterableDataset) or not (isinstance(items, Pairs) and len(items)):
        raise FoldNetError(
            f"cannot use this {type(items).__name__} as data. Give a path, a Hub id, a datasets.Dataset, "
            "or a torch dataset of (image, label) pairs that has a length"
        )
    names, digest = [], hashlib.sha256()
    for index in range(len(items)):
        item = items[index]
        if not (isinstance(item, tuple | list) and len(item) >= 2):
            raise FoldNetError(f"item {index} of the dataset is no (image, label) pair")
        picture, label = as_picture(item[0], f"in item {index}"), np.asarray(item[1])
        if label.size != 1 or label.dtype.kind not in "iuUb":
            raise FoldNetError(f"item {index} has the label {item[1]!r}. Give one class number or name for each image")
        value, classes = label.item(), getattr(_origin(items, index)[0], "classes", default_classes)
        names.append(str(classes[value] if isinstance(value, int) and 0 <= value < len(classes) else value))
        digest.update(repr((picture.size, _Items(items).file(index))).encode() + picture.tobytes())
        if index < 8 and _Items(items).image(index) != picture:
            raise FoldNetError("the dataset's transform is random. Leave it out: the recipe has its own augmentation")
    return names, digest.hexdigest()
