"""A prepared dataset: decoded pixels and labels as .npy files, which need nothing but NumPy to read."""

from pathlib import Path

import numpy as np

from timm_foldnet.data.cache import write_pixels
from timm_foldnet.data.dataset import Dataset, array_split, file_fingerprint
from timm_foldnet.data.images import Preprocessing
from timm_foldnet.errors import FoldNetError, brief
from timm_foldnet.files import check_free, read_json, write_json

INDEX = "prepared.json"
FORMAT_VERSION = 1


def prepare(dataset: Dataset, preprocessing: Preprocessing, folder: Path) -> None:
    check_free(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, split in dataset.splits.items():
        write_pixels(split, preprocessing, folder / f"{name}.pixels.npy")
        np.save(folder / f"{name}.labels.npy", split.labels)
    index = {"name": dataset.name, "classes": dataset.classes, "splits": list(dataset.splits), "mirror": dataset.mirror}
    write_json(folder / INDEX, {"format_version": FORMAT_VERSION, **index})


def open_prepared(folder: Path) -> Dataset:
    index = read_json(folder / INDEX, FORMAT_VERSION)
    try:
        splits = {}
        for name in index["splits"]:
            path, labels = folder / f"{name}.pixels.npy", np.load(folder / f"{name}.labels.npy")
            pixels = np.load(path, mmap_mode="c")
            if pixels.dtype != np.uint8 or pixels.ndim != 4 or labels.shape != pixels.shape[:1]:
                raise ValueError(f"the pixels and labels of {name} do not agree")
            splits[name] = array_split(pixels, labels, file_fingerprint([path]))
        return Dataset(index["name"], index["classes"], splits, index["mirror"])
    except (OSError, ValueError, EOFError, KeyError) as error:
        raise FoldNetError(f"{folder} is damaged ({brief(error)}). Run foldnet prepare again") from error
