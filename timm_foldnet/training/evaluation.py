"""Scoring a model on labelled images."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from timm.data import resolve_data_config

from timm_foldnet.data.augment import resize
from timm_foldnet.data.cache import load_pixels
from timm_foldnet.data.dataset import Dataset, Split
from timm_foldnet.data.images import Preprocessing
from timm_foldnet.data.labels import match, readable
from timm_foldnet.data.loading import Loader, to_device
from timm_foldnet.errors import FoldNetError
from timm_foldnet.models.storage import label_names
from timm_foldnet.progress import tracked
from timm_foldnet.runtime import machine
from timm_foldnet.training import hardware


@dataclass(frozen=True)
class Scores:
    """The outcome for each image."""

    labels: np.ndarray
    predictions: np.ndarray
    in_top5: np.ndarray
    losses: np.ndarray

    def summary(self) -> dict[str, Any]:
        hits, count = int((self.labels == self.predictions).sum()), len(self.labels)
        return {
            "top1": 100 * hits / count,
            "top5": 100 * int(self.in_top5.sum()) / count,
            "loss": float(self.losses.mean(dtype=np.float64)),
            "top1_ci95": [100 * bound for bound in wilson_interval(hits, count)],
            "balanced_top1": float(np.mean([top1 for top1, _ in self._by_class().values()])),
            "samples": count,
        }

    def per_class(self, classes: list[str]) -> dict[str, dict[str, float]]:
        return {classes[i]: {"top1": top1, "samples": count} for i, (top1, count) in self._by_class().items()}

    def _by_class(self) -> dict[int, tuple[float, int]]:
        counts, hits = np.bincount(self.labels), np.bincount(self.labels, self.labels == self.predictions)
        return {int(i): (float(100 * hits[i] / counts[i]), int(counts[i])) for i in counts.nonzero()[0]}


def wilson_interval(hits: int, count: int, z: float = 1.959963984540054) -> tuple[float, float]:
    """Wilson's score interval for a proportion, at 95% unless `z` says otherwise."""
    centre, spread = hits + z**2 / 2, z * math.sqrt(hits * (count - hits) / count + z**2 / 4)
    return max(0.0, (centre - spread) / (count + z**2)), min(1.0, (centre + spread) / (count + z**2))


def model_preprocessing(model: Any, **overrides: Any) -> Preprocessing:
    config = resolve_data_config(overrides, model=model)
    fields: Any = {key: tuple(value) if isinstance(value, list) else value for key, value in config.items()}
    for key in ("mean", "std"):  # timm keeps three values for a model adapted to one channel
        if len(fields[key]) != (channels := fields["input_size"][0]):
            fields[key] = (sum(fields[key]) / len(fields[key]),) * channels
    return Preprocessing(**fields)


def class_names(model: Any) -> list[str]:
    names = label_names(model)
    if names is None or len(names) != model.num_classes:
        raise FoldNetError("the model's config does not name its classes. Add label_names to its config.json")
    return names


def inference_batch(size: tuple[int, ...], device: torch.device) -> int:
    """On a CPU, batches that stay in the cache are faster."""
    return max(8, (2**16 if device.type == "cpu" else 2**21) // math.prod(size))


@torch.no_grad()
def score(
    model: Any,
    loader: Loader,
    labels: np.ndarray,
    rows: np.ndarray,
    preprocessing: Preprocessing,
    accelerator: Accelerator,
    batch_size: int | None = None,
    size: tuple[int, int] | None = None,
) -> Scores:
    """Score `rows` of a split. Each process takes its own share, so no image is counted twice."""
    size = size or preprocessing.input_size[1:]
    batch_size = batch_size or inference_batch(size, accelerator.device)
    mine = np.arange(len(rows))[accelerator.process_index :: accelerator.num_processes]
    parts = [mine[start : start + batch_size] for start in range(0, len(mine), batch_size)]
    batches = loader.fetch([(rows[part], None) for part in parts])
    table = torch.zeros(3, len(rows), device=accelerator.device)
    model.eval()
    for part, pixels in zip(parts, tracked(batches, "evaluating", len(parts)), strict=True):
        with accelerator.autocast():
            logits = model(resize(preprocessing.normalise(pixels), size)).float()
        truth = to_device(labels[rows[part]], accelerator.device)
        in_top5 = (logits.topk(min(5, logits.shape[1])).indices == truth[:, None]).any(1)
        losses = F.cross_entropy(logits, truth, reduction="none")
        table[:, to_device(part, accelerator.device)] = torch.stack([logits.argmax(1), in_top5, losses])
    predictions, in_top5, losses = accelerator.reduce(table, "sum").cpu().numpy()
    return Scores(labels[rows], predictions.astype(np.int64), in_top5 > 0, losses)


def score_part(
    model: Any, split: Split, rows: np.ndarray, preprocessing: Preprocessing, accelerator: Accelerator
) -> Scores:
    """Score some rows of a split whose labels are the model's own."""
    loader = Loader(load_pixels(split, preprocessing), accelerator.device, machine.default_workers())
    return score(model.to(accelerator.device), loader, split.labels, rows, preprocessing, accelerator)


def evaluate(
    model: Any,
    dataset: Dataset,
    split: str,
    accelerator: Accelerator,
    batch_size: int | None = None,
    fast: bool | None = None,
    limit: int | None = None,
) -> tuple[Scores, list[str]]:
    """Score a trained model with its own preprocessing, on at most `limit` images. Also returns its class names."""
    names = class_names(model)
    data, preprocessing = dataset.split(split), model_preprocessing(model)
    labels = match(data.labels, dataset.classes, names)
    rows = np.arange(len(labels))[:: math.ceil(len(labels) / (limit or len(labels)))]
    model.to(accelerator.device)
    hardware.speed_up(model, fast, preprocessing.input_size, len(rows), accelerator.device, training=False)
    pixels = load_pixels(data, preprocessing, stream=True if limit else None)
    loader = Loader(pixels, accelerator.device, machine.default_workers())
    scores = score(model, loader, labels, rows, preprocessing, accelerator, batch_size)
    if not np.isfinite(scores.losses).all():
        raise FoldNetError("the model's outputs are not finite. Check its weights, or use --amp-dtype float32")
    return scores, readable(names)


def default_split(dataset: Dataset) -> str:
    return next(name for name in ("test", "val", "train") if name in dataset.splits)
