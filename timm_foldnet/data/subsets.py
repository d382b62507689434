"""Some classes of a dataset, and some images of each. Only labels change, so no image is copied."""

from dataclasses import dataclass, replace

import numpy as np

from timm_foldnet.data.dataset import Dataset

LEFT_OUT = -1


@dataclass(frozen=True)
class Subset:
    classes: tuple[int, ...]  # indices into the dataset's classes
    quotas: tuple[int, ...]  # training images of each
    seed: int = 0  # with one seed, a smaller quota takes some of the images of a larger one

    def of(self, dataset: Dataset) -> Dataset:
        """The dataset with these classes alone. Other images keep their rows, and have the label LEFT_OUT."""
        renumbered = np.full(len(dataset.classes), LEFT_OUT)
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


def kept_rows(labels: np.ndarray) -> np.ndarray:
    return np.flatnonzero(labels != LEFT_OUT)
