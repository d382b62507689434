"""From the text given to `--data` to a Dataset."""

import re
from pathlib import Path

import numpy as np

from timm_foldnet.data import cifar, prepared
from timm_foldnet.data.dataset import Dataset, array_split, hold_out
from timm_foldnet.data.folders import is_clutter, open_folder
from timm_foldnet.data.known import with_known_facts
from timm_foldnet.data.label_files import find_label_file, open_label_file
from timm_foldnet.data.unreadable import without_unreadable
from timm_foldnet.errors import FoldNetError

HUB_NAMES = {"cifar10": "uoft-cs/cifar10", "cifar100": "uoft-cs/cifar100", "tiny-imagenet": "zh-plus/tiny-imagenet"}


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
    dataset = with_known_facts(_open(source, image_key, label_key, config))
    return without_unreadable(dataset) if skip_unreadable else dataset


def _open(source: str, image_key: str | None, label_key: str | None, config: str | None) -> Dataset:
    path = Path(locate(source))
    if not (source and path.exists()):
        if source == "digits":
            return _digits()
        if source not in HUB_NAMES and (not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source) or path.parent.is_dir()):
            names = ", ".join(["digits", *HUB_NAMES])
            raise FoldNetError(f"no dataset at {source!r}. Give a folder, a Hub id (owner/name) or one of: {names}")
        from timm_foldnet.data.tables import open_hub

        return open_hub(HUB_NAMES.get(source, source), image_key, label_key, config)
    if (path / prepared.INDEX).is_file():
        return prepared.open_prepared(path)
    if labels := find_label_file(path):
        return open_label_file(labels, image_key, label_key)
    if parquet := _parquet_files(path):
        from timm_foldnet.data.tables import open_parquet

        return open_parquet(path, parquet, image_key, label_key)
    if archive := (path if path.is_file() else cifar.find_unpacked(path)):
        return cifar.open_cifar(archive)
    return open_folder(path)


def _parquet_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if path.suffix.lower() == ".parquet" else []
    found = (file for levels in range(3) for file in path.glob("*/" * levels + "*.parquet"))
    return sorted(file for file in found if not any(map(is_clutter, file.relative_to(path).parts)))


def _digits() -> Dataset:
    """The UCI handwritten digits that scikit-learn ships: 1,797 images of 8x8 pixels, a fifth of them for testing."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = np.rint(digits.images * (255 / 16)).astype(np.uint8)[..., None]
    parts = zip(("train", "test"), hold_out(digits.target, 0.2), strict=True)
    splits = {name: array_split(pixels[part], digits.target[part]) for name, part in parts}
    return Dataset("digits", [str(digit) for digit in range(10)], splits, mirror=False)
