"""Datasets that are Python objects: those of the `datasets` library and of PyTorch."""

import hashlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from PIL import Image
from torchvision.transforms.functional import to_pil_image

from timm_foldnet.data.dataset import Dataset, Split, indices, ordered, split_name
from timm_foldnet.data.images import to_rgb
from timm_foldnet.data.sources import open_dataset
from timm_foldnet.errors import FoldNetError
from timm_foldnet.options import DataOptions

if TYPE_CHECKING:
    import datasets

Data: TypeAlias = "str | Path | datasets.Dataset | torch.utils.data.Dataset[Any] | Mapping[str, Any] | Dataset"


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


def as_picture(image: object) -> Image.Image:
    """An upright RGB image from a PIL image, a (channel, height, width) tensor or a (height, width, channel) array."""
    if isinstance(image, Image.Image):
        return to_rgb(image)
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
    items: Any  # has __len__ and __getitem__

    def image(self, index: int, at_least: tuple[int, int] | None = None) -> Image.Image:
        return as_picture(self.items[index][0])


def _from_torch(parts: Mapping[str, Any], default_classes: Sequence[str]) -> Dataset:
    listed = {}
    for name, items in parts.items():
        if not split_name(name):
            raise FoldNetError(f"{name!r} is no split. Name the datasets train, val and test")
        listed[str(split_name(name))] = (items, *_list(items, default_classes))
    declared = [name for items in parts.values() for name in _class_names(items)]
    found = ordered(name for _, names, _ in listed.values() for name in names)
    classes = list(dict.fromkeys([*declared, *found]))
    splits = {
        split: Split(indices(names, classes), _Items(items).image, fingerprint)
        for split, (items, names, fingerprint) in listed.items()
    }
    return Dataset(type(next(iter(parts.values()))).__name__, classes, splits)


def _class_names(items: Any) -> list[str]:
    while isinstance(items, torch.utils.data.Subset):
        items = items.dataset
    return [str(name) for name in getattr(items, "classes", ())]


def _list(items: Any, default_classes: Sequence[str]) -> tuple[list[str], str]:
    """Each item's class, and a digest of all the pictures. Only their content can tell whether they have changed."""
    is_stream = isinstance(items, torch.utils.data.IterableDataset)
    if is_stream or not (hasattr(items, "__getitem__") and hasattr(items, "__len__") and len(items)):
        raise FoldNetError(
            f"cannot use this {type(items).__name__} as data. Give a path, a Hub id, a datasets.Dataset, "
            "or a torch dataset of (image, label) pairs that has a length"
        )
    classes, names, digest = _class_names(items) or default_classes, [], hashlib.sha256()
    for index in range(len(items)):
        item = items[index]
        if not (isinstance(item, tuple | list) and len(item) >= 2):
            raise FoldNetError(f"item {index} of the dataset is no (image, label) pair")
        picture, label = as_picture(item[0]), np.asarray(item[1])
        if label.size != 1 or label.dtype.kind not in "iuUb":
            raise FoldNetError(f"item {index} has the label {item[1]!r}. Give one class number or name for each image")
        value = label.item()
        names.append(classes[value] if isinstance(value, int) and 0 <= value < len(classes) else str(value))
        digest.update(repr(picture.size).encode() + picture.tobytes())
        if index < 8 and as_picture(items[index][0]) != picture:
            raise FoldNetError("the dataset's transform is random. Leave it out: the recipe has its own augmentation")
    return names, digest.hexdigest()
