"""The official CIFAR-10 and CIFAR-100 archives, Python or binary version, packed or unpacked."""

import io
import pickle
import tarfile
from pathlib import Path
from typing import Any

import numpy as np

from timm_foldnet.data.dataset import Dataset, array_split
from timm_foldnet.errors import FoldNetError, brief

_NAMES = ("batches.meta", "meta", "batches.meta.txt", "fine_label_names.txt")
_PIXELS = 3 * 32 * 32


class _Inert:
    """Stands in for the NumPy objects in a batch, and only keeps their bytes."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.content = state[-1]


class _Unpickler(pickle.Unpickler):
    """Builds plain containers, numbers and `_Inert`s. Nothing that the file names is imported or called."""

    def find_class(self, module: str, name: str) -> type:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Inert
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which no CIFAR batch does")


def find_unpacked(root: Path) -> Path | None:
    folders = (root, *sorted(root.glob("cifar-10*")))
    return next((folder for folder in folders if any((folder / name).is_file() for name in _NAMES)), None)


def open_cifar(path: Path) -> Dataset:
    try:
        if path.is_dir():
            files = {file.name: file.read_bytes() for file in path.iterdir() if file.is_file()}
        else:
            with tarfile.open(path) as archive:
                members = ((member, archive.extractfile(member)) for member in archive if member.isfile())
                files = {Path(m.name).name: file.read() for m, file in members if file and m.size < 2**28}
        return _parse(files)
    except (tarfile.TarError, pickle.UnpicklingError, EOFError, LookupError, ValueError, TypeError) as error:
        raise FoldNetError(
            f"{path} is not a whole CIFAR archive ({brief(error)}). Download it again; unpack other archives first"
        ) from error


def _unpickle(content: bytes) -> dict[bytes, Any]:
    return _Unpickler(io.BytesIO(content), encoding="bytes").load()


def _parse(files: dict[str, bytes]) -> Dataset:
    meta = next((name for name in _NAMES if name in files), None)
    if meta is None:
        raise ValueError("it has no list of class names")
    binary, ten = meta.endswith(".txt"), meta.startswith("batches")
    names = files[meta].split() if binary else _unpickle(files[meta])[b"label_names" if ten else b"fine_label_names"]
    parts = {"train": [f"data_batch_{i}" for i in range(1, 6)], "test": ["test_batch"]}
    splits = {}
    for split in parts:
        pixels, labels = [], []
        for part in parts[split] if ten else [split]:
            if binary:
                rows = np.frombuffer(files[f"{part}.bin"], np.uint8).reshape(-1, _PIXELS + (1 if ten else 2))
                pixels.append(rows[:, -_PIXELS:])
                labels.append(rows[:, -_PIXELS - 1])
            else:
                batch = _unpickle(files[part])
                labels.append(np.array(batch[b"labels" if ten else b"fine_labels"]))
                pixels.append(np.frombuffer(batch[b"data"].content, np.uint8).reshape(len(labels[-1]), _PIXELS))
        images = np.concatenate(pixels).reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        splits[split] = array_split(np.ascontiguousarray(images), np.concatenate(labels))
    return Dataset("cifar10" if ten else "cifar100", [name.decode() for name in names], splits)
