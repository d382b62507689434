"""Some classes of a dataset, and some images of each. Only labels change, so no image is copied."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from timm_foldnet.data.dataset import HELD_OUT, Dataset, hold_out

LEFT_OUT = -1


@dataclass(frozen=True)
class ClassSubset:
    classes: tuple[int, ...]  # indices into the dataset's classes
    quotas: tuple[int, ...]  # training images of each
    seed: int = 0  # with one seed, a smaller quota takes some of the images of a larger one
    set_aside: tuple[float, ...] = ()  # for `without`, before any image is chosen

    def of(self, dataset: Dataset) -> Dataset:
        """The dataset with these classes alone. Other images keep their rows, and have the label LEFT_OUT."""
        dataset = without(dataset, self.set_aside)
        renumbered = np.full(len(dataset.classes) + 1, LEFT_OUT)  # LEFT_OUT indexes the last, and stays
        renumbered[list(self.classes)] = range(len(self.classes))
        splits = {name: replace(split, labels=renumbered[split.labels]) for name, split in dataset.splits.items()}
        labels = replace(dataset, splits=splits).split("train").labels
        rows = np.random.default_rng(self.seed).permutation(len(labels))
        rows = rows[labels[rows] != LEFT_OUT]
        rows = rows[np.argsort(labels[rows], kind="stable")]
        counts = np.bincount(labels[rows], minlength=len(self.classes))
        rank = np.arange(len(rows)) - np.repeat(counts.cumsum() - counts, counts)
        labels[rows[rank >= np.repeat(self.quotas, counts)]] = LEFT_OUT
        return replace(dataset, classes=[dataset.classes[i] for i in self.classes], splits=splits)


def without(dataset: Dataset, shares: Sequence[float]) -> Dataset:
    """Take each share in turn out of every class's training images. The last one becomes the split to score on."""
    for share in shares:
        train = dataset.split("train")
        rows = kept_rows(train.labels)
        held = np.zeros(len(train.labels), bool)
        held[rows[hold_out(train.labels[rows], share)[1]]] = True
        parts = {"train": np.where(held, LEFT_OUT, train.labels), HELD_OUT: np.where(held, train.labels, LEFT_OUT)}
        dataset = replace(dataset, splits={name: replace(train, labels=labels) for name, labels in parts.items()})
    return dataset


def class_counts(dataset: Dataset, split: str) -> np.ndarray:
    return np.bincount(dataset.split(split).labels - LEFT_OUT, minlength=len(dataset.classes) + 1)[1:]


def kept_rows(labels: np.ndarray) -> np.ndarray:
    return np.flatnonzero(labels != LEFT_OUT)
