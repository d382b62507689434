"""Which classes trained models mistake for each other, measured on training images alone."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from timm_foldnet.data.dataset import Dataset
from timm_foldnet.data.labels import positions
from timm_foldnet.data.loading import Loader
from timm_foldnet.data.splits import Subset
from timm_foldnet.data.subsets import ClassSubset, kept_rows
from timm_foldnet.errors import FoldNetError
from timm_foldnet.files import read_json, write_json
from timm_foldnet.inference.scoring import classify
from timm_foldnet.inference.trained import class_names, model_preprocessing, numbered, open_model
from timm_foldnet.progress import say
from timm_foldnet.runtime.context import open_runtime
from timm_foldnet.studies.folder import FORMAT_VERSION


class _Choosing(nn.Module):
    """A model that may only answer with the dataset's classes."""

    def __init__(self, model: nn.Module, columns: np.ndarray) -> None:
        super().__init__()
        self.model, self.columns = model, nn.Buffer(torch.from_numpy(columns))

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)[:, self.columns]


def confusion(dataset: Dataset, references: Sequence[str], per_class: int, folder: Path) -> sparse.csr_array:
    """The references' summed confusion matrices, each row divided by its sum. `folder` keeps their answers."""
    classes, split = len(dataset.classes), dataset.split("train")
    rows = kept_rows(ClassSubset(tuple(range(classes)), (per_class,) * classes).of(dataset).splits["train"].labels)
    labels = split.labels[rows]
    shares = 1 / (np.bincount(labels)[labels] * len(references))
    total = sparse.csr_array((classes, classes))
    for name in references:
        key = hashlib.sha256(repr((name, split.fingerprint)).encode() + rows.tobytes()).hexdigest()[:16]
        if not (path := folder / f".reference-{key}.json").exists():
            predictions = _predictions(name, dataset, rows)
            folder.mkdir(parents=True, exist_ok=True)
            write_json(path, {"format_version": FORMAT_VERSION, "predictions": predictions})
        total += sparse.csr_array((shares, (labels, read_json(path, FORMAT_VERSION)["predictions"])), total.shape)
    return total


def _predictions(name: str, dataset: Dataset, rows: np.ndarray) -> list[int]:
    model, split = open_model(name), dataset.split("train")
    columns = positions(dataset.classes, class_names(model) or numbered(model))
    if (unknown := np.flatnonzero(columns < 0)).size:
        raise FoldNetError(
            f"the reference {name} lacks {len(unknown):,} of the {len(columns):,} classes, such as "
            f"{dataset.classes[unknown[0]]!r}. Give a model that was trained on them all"
        )
    say(f"order   {name} is classifying {len(rows):,} training images")
    with open_runtime() as runtime:
        loader = Loader(
            Subset("train", split, rows), model_preprocessing(model), runtime.device, runtime.workers, stream=True
        )
        return classify(_Choosing(model, columns).to(runtime.device), loader, runtime).predictions.tolist()
