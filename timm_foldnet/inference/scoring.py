"""Running a model over labelled images, and the scores that follow."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from timm_foldnet.data.augment import resize
from timm_foldnet.data.loading import Loader, to_device
from timm_foldnet.progress import tracked
from timm_foldnet.runtime.context import Runtime

CALIBRATION_BINS = 15


@dataclass(frozen=True)
class Outcomes:
    """What happened to each image. All are arrays of one length."""

    labels: np.ndarray
    predictions: np.ndarray
    confidences: np.ndarray  # the probability of the prediction
    in_top5: np.ndarray
    losses: np.ndarray

    @property
    def hits(self) -> np.ndarray:
        return self.labels == self.predictions


@dataclass(frozen=True)
class Scores:
    """A model's scores on some images. Accuracies and the calibration error are in percent."""

    split: str  # which images
    samples: int  # how many
    top1: float
    top5: float
    loss: float  # the mean cross-entropy
    top1_ci95: tuple[float, float]  # Wilson's interval
    balanced_top1: float  # with every class counted equally
    ece: float  # expected calibration error: the mean gap between confidence and accuracy, over 15 bins
    repeated: int = 0  # how many of the images are copies of ones that the model was trained on
    unseen_top1: float | None = None  # on the others, if some are such copies and some are not
    per_class: dict[str, dict[str, float]] = field(default_factory=dict, repr=False)  # top1 and samples, by name
    outcomes: Outcomes | None = field(default=None, repr=False, compare=False)

    @classmethod
    def of(cls, outcomes: Outcomes, split: str, classes: Sequence[str], learnt: np.ndarray | None = None) -> "Scores":
        """`learnt` marks the images that the model was trained on."""
        hits, count = outcomes.hits, len(outcomes.labels)
        repeated = 0 if learnt is None else int(learnt.sum())
        sizes, class_hits = np.bincount(outcomes.labels), np.bincount(outcomes.labels, hits)
        per_class = {
            classes[index]: {"top1": float(100 * class_hits[index] / sizes[index]), "samples": int(sizes[index])}
            for index in sizes.nonzero()[0].tolist()
        }
        low, high = wilson_interval(int(hits.sum()), count)
        return cls(
            split=split,
            samples=count,
            top1=100 * int(hits.sum()) / count,
            top5=100 * int(outcomes.in_top5.sum()) / count,
            loss=float(outcomes.losses.mean(dtype=np.float64)),
            top1_ci95=(100 * low, 100 * high),
            balanced_top1=float(np.mean([row["top1"] for row in per_class.values()])),
            ece=calibration_error(outcomes.confidences, hits),
            repeated=repeated,
            unseen_top1=float(100 * hits[~learnt].mean()) if learnt is not None and 0 < repeated < count else None,
            per_class=per_class,
            outcomes=outcomes,
        )

    def to_dict(self, per_class: bool = False) -> dict[str, Any]:
        left_out = ("outcomes",) if per_class else ("outcomes", "per_class")
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name not in left_out}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Scores":
        return replace(cls(**stored), top1_ci95=tuple(stored["top1_ci95"]))

    def top5_can_miss(self) -> bool:
        """Among five classes or fewer, five guesses are always right. A model may have more than its images show."""
        return len(self.per_class) > 5 or self.top5 < 100

    def about_repeats(self) -> str | None:
        if not self.repeated:
            return None
        start = f"{self.repeated:,} of the {self.samples:,} {self.split} images are copies of training images"
        if self.unseen_top1 is None:
            return f"{start}, so this score says nothing about new ones."
        return f"{start}. On the other {self.samples - self.repeated:,}, top-1 is {self.unseen_top1:.2f}%."


def wilson_interval(hits: int, count: int, z: float = 1.959963984540054) -> tuple[float, float]:
    """Wilson's score interval for a proportion, at 95% unless `z` says otherwise.

    It equals that of `scipy.stats.binomtest`, whose import would add a tenth to the time of a short evaluation.
    """
    centre, spread = hits + z**2 / 2, z * math.sqrt(hits * (count - hits) / count + z**2 / 4)
    return max(0.0, (centre - spread) / (count + z**2)), min(1.0, (centre + spread) / (count + z**2))


def calibration_error(confidences: np.ndarray, hits: np.ndarray) -> float:
    bins = (np.nan_to_num(confidences) * CALIBRATION_BINS).astype(int).clip(max=CALIBRATION_BINS - 1)
    return float(100 * np.abs(np.bincount(bins, confidences - hits)).sum() / len(hits))


def inference_batch(size: Sequence[int], device: torch.device) -> int:
    """On a CPU, batches that stay in the cache are faster."""
    return max(8, (2**16 if device.type == "cpu" else 2**21) // math.prod(size))


@torch.no_grad()
def measure(
    model: nn.Module,
    loader: Loader,
    runtime: Runtime,
    columns: Callable[[Tensor, np.ndarray], Tensor],
    batch_size: int | None = None,
    size: tuple[int, int] | None = None,
    resampling: str = "bilinear",
) -> Tensor:
    """A float32 table with a row for each image, from `columns(logits, positions in the subset)` of each batch.

    Each process takes its own share of the images, so none is counted twice, and each gets the whole table. With a
    `size`, the loader's images are first brought to it by the filter that `resampling` names.
    """
    subset, preprocessing = loader.subset, loader.preprocessing
    size = size or preprocessing.input_size[1:]
    batch_size = batch_size or inference_batch(size, runtime.device)
    mine = np.arange(len(subset))[runtime.accelerator.process_index :: runtime.processes]
    # A process with no share still runs one image, to learn the table's width.
    parts = [mine[start : start + batch_size] for start in range(0, len(mine), batch_size)] or [np.zeros(1, int)]
    batches = tracked(loader.fetch([(subset.rows[part], None) for part in parts]), "evaluating", len(parts))
    model.eval()
    table = None
    for part, pixels in zip(parts, batches, strict=True):
        with runtime.autocast():
            logits = model(resize(preprocessing.normalise(pixels), size, resampling))  # (image, class)
        rows = columns(logits.float(), part)
        if table is None:
            table = rows.new_zeros(len(subset), rows.shape[1])
        table[to_device(part, runtime.device)] = rows
    assert table is not None
    return runtime.sum(table if len(mine) else torch.zeros_like(table)).cpu()


def classify(
    model: nn.Module,
    loader: Loader,
    runtime: Runtime,
    labels: np.ndarray | None = None,
    batch_size: int | None = None,
    size: tuple[int, int] | None = None,
) -> Outcomes:
    """`labels` are the model's indices for the subset's images, where those differ from the dataset's."""
    truths = loader.subset.labels if labels is None else labels

    def columns(logits: Tensor, positions: np.ndarray) -> Tensor:
        truth = to_device(truths[positions], runtime.device)
        in_top5 = (logits.topk(min(5, logits.shape[1])).indices == truth[:, None]).any(1)
        losses = F.cross_entropy(logits, truth, reduction="none")
        return torch.stack([logits.argmax(1), logits.softmax(1).amax(1), in_top5, losses], 1)

    predictions, confidences, in_top5, losses = measure(model, loader, runtime, columns, batch_size, size).numpy().T
    return Outcomes(truths, predictions.astype(np.int64), confidences, in_top5 > 0, losses)
