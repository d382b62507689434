"""A prepared dataset: decoded pixels and labels as .npy files, which need nothing but NumPy to read."""

from pathlib import Path

import numpy as np

from timm_foldnet.data.cache import write_pixels
from timm_foldnet.data.dataset import HELD_OUT, SMALLEST, Dataset, ReadOptions, array_split, file_fingerprint
from timm_foldnet.data.preprocessing import Preprocessing
from timm_foldnet.errors import FoldNetError, brief
from timm_foldnet.files import check_free, read_json, write_json

INDEX = "prepared.json"
UNFINISHED = ".preparing"  # marks the files beside it as ours to replace
FORMAT_VERSION = 1
_SPLITS = ("train", "val", "test", HELD_OUT)


def prepare(dataset: Dataset, preprocessing: Preprocessing, folder: Path) -> None:
    """Decode `dataset` into `folder`, which must be free or hold an attempt that did not finish."""
    check_free(folder, UNFINISHED)
    index = {"name": dataset.name, "classes": dataset.classes, "splits": list(dataset.splits), "mirror": dataset.mirror}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / UNFINISHED).touch()
        for name in (INDEX, *(f"{split}.{part}.npy" for split in _SPLITS for part in ("pixels", "labels"))):
            (folder / name).unlink(missing_ok=True)
        for name, split in dataset.splits.items():
            write_pixels(split, preprocessing, folder / f"{name}.pixels.npy")
            np.save(folder / f"{name}.labels.npy", split.labels)
    except OSError as error:
        cause = error.strerror or brief(error)
        raise FoldNetError(f"cannot write in {folder}: {cause}. Check its space and permissions") from error
    squashed = preprocessing.crop_mode == "squash" and (dataset.squashed or not _is_square(dataset))
    write_json(folder / INDEX, {"format_version": FORMAT_VERSION, **index, "squashed": squashed})
    (folder / UNFINISHED).unlink()


def _is_square(dataset: Dataset) -> bool:
    """By a sample of each split."""
    for split in dataset.splits.values():
        for row in range(0, len(split.labels), len(split.labels) // 16 + 1):
            if (image := split.image(row, SMALLEST)).width != image.height:
                return False
    return True


def recognises(path: Path, options: ReadOptions) -> bool:
    return (path / INDEX).is_file() or (path / UNFINISHED).is_file()


def read(folder: Path, options: ReadOptions) -> Dataset:
    if not (folder / INDEX).is_file():
        raise FoldNetError(f"{folder} was not prepared to the end. Run foldnet prepare again")
    index = read_json(folder / INDEX, FORMAT_VERSION)
    try:
        splits = {}
        for name in index["splits"]:
            path, labels = folder / f"{name}.pixels.npy", np.load(folder / f"{name}.labels.npy")
            pixels = np.load(path, mmap_mode="c")
            if pixels.dtype != np.uint8 or pixels.ndim != 4 or labels.shape != pixels.shape[:1]:
                raise ValueError(f"the pixels and labels of {name} do not agree")
            splits[name] = array_split(pixels, labels, file_fingerprint([path]))
        # Some folders say true for any data. The datasets for which it is true are known by their classes.
        mirror = False if index["mirror"] is False else None
        return Dataset(index["name"], index["classes"], splits, mirror, index.get("squashed", False))
    except (OSError, ValueError, EOFError, KeyError) as error:
        raise FoldNetError(f"{folder} is damaged ({brief(error)}). Run foldnet prepare again") from error
