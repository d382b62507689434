"""The official CIFAR-10 and CIFAR-100 files, in the Python or the binary version."""

import io
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from timm_foldnet.data.dataset import Dataset, ReadOptions, array_split
from timm_foldnet.errors import FoldNetError, brief

_NAMES = ("batches.meta", "meta", "batches.meta.txt", "fine_label_names.txt")
_PIXELS = 3 * 32 * 32


class _Inert:
    """Stands in for the NumPy objects in a batch, and only keeps their bytes."""

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, state: tuple[object, ...]) -> None:
        self.content = state[-1]


class _Unpickler(pickle.Unpickler):
    """Builds plain containers, numbers and `_Inert`s. Nothing that the file names is imported or called."""

    def find_class(self, module: str, name: str) -> type:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Inert
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which no CIFAR batch does")


def _find(root: Path) -> Path | None:
    for folder in (root, *sorted(root.glob("cifar-10*"))):
        names = [name for name in _NAMES if (folder / name).is_file()]
        if names and (names != ["meta"] or (folder / "train").is_file()):
            return folder
    return None


def recognises(path: Path, options: ReadOptions) -> bool:
    return path.is_dir() and _find(path) is not None


def read(path: Path, options: ReadOptions) -> Dataset:
    try:
        return _parse(_find(path) or path)
    except (FileNotFoundError, pickle.UnpicklingError, EOFError, LookupError, ValueError, TypeError) as error:
        raise FoldNetError(f"{path} is not a whole copy of CIFAR ({brief(error)}). Download it again") from error


def _unpickle(path: Path) -> dict[bytes, Any]:
    return _Unpickler(io.BytesIO(path.read_bytes()), encoding="bytes").load()


def _parse(folder: Path) -> Dataset:
    meta = next(name for name in _NAMES if (folder / name).is_file())
    binary, ten = meta.endswith(".txt"), meta.startswith("batches")
    if binary:
        names = (folder / meta).read_bytes().split()
    else:
        names = _unpickle(folder / meta)[b"label_names" if ten else b"fine_label_names"]
    parts = {"train": [f"data_batch_{i}" for i in range(1, 6)], "test": ["test_batch"]}
    splits = {}
    for split in parts:
        pixels, labels = [], []
        for part in parts[split] if ten else [split]:
            if binary:
                rows = np.fromfile(folder / f"{part}.bin", np.uint8).reshape(-1, _PIXELS + (1 if ten else 2))
                pixels.append(rows[:, -_PIXELS:])
                labels.append(rows[:, -_PIXELS - 1])
            else:
                batch = _unpickle(folder / part)
                labels.append(np.array(batch[b"labels" if ten else b"fine_labels"]))
                pixels.append(np.frombuffer(batch[b"data"].content, np.uint8).reshape(len(labels[-1]), _PIXELS))
        images = np.concatenate(pixels).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        splits[split] = array_split(np.ascontiguousarray(images), np.concatenate(labels))
    return Dataset("cifar10" if ten else "cifar100", [name.decode() for name in names], splits, mirror=True)
