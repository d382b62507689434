"""Subsets of a split's rows, and the choice of which training images to hold out."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from timm_foldnet.data.dataset import HELD_OUT, Dataset, SelectedImages, Split, hold_out
from timm_foldnet.data.identity import image_ids
from timm_foldnet.data.subsets import kept_rows

NO_IMAGES = np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class Subset:
    """Some rows of a split, under the name that scores on them are reported with."""

    name: str
    split: Split
    rows: np.ndarray

    @classmethod
    def whole(cls, dataset: Dataset, name: str) -> "Subset":
        split = dataset.split(name)
        return cls(name, split, kept_rows(split.labels))

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def labels(self) -> np.ndarray:
        return self.split.labels[self.rows]

    @cached_property
    def ids(self) -> np.ndarray:
        return image_ids(self.split)[self.rows]

    def where(self, chosen: np.ndarray, name: str | None = None) -> "Subset":
        """`chosen` is a mask over the rows, or positions among them."""
        return Subset(name or self.name, self.split, self.rows[chosen])

    def sample(self, count: int) -> "Subset":
        """At most `count` rows, the same ones on every call."""
        return self.where(np.sort(np.random.default_rng(0).permutation(len(self))[:count]))

    def detached(self) -> "Subset":
        """The same images as a split of their own, so that decoding it does not decode the others."""
        if len(self) == len(self.split.labels) or self.split.pixels is not None:
            return self
        view = SelectedImages(self.split, self.rows)
        fingerprint = f"{self.split.fingerprint} {hashlib.sha256(self.rows.tobytes()).hexdigest()}"
        return Subset(self.name, Split(self.labels, view, fingerprint), np.arange(len(self)))


def held_out_by_content(
    ids: np.ndarray,
    labels: np.ndarray,
    share: float,
    learnt: np.ndarray = NO_IMAGES,
    held_before: np.ndarray = NO_IMAGES,
) -> np.ndarray:
    """A mask of the images to hold out. Each image's own hash decides, so no other file that comes or goes matters.

    Images keep the side that they had for the starting model: it `learnt` some, and others were `held_before`. A class
    keeps at least one training image. And if no hash is low enough, the lowest is held out.
    """
    position = ids.astype(np.uint64) / 2.0**64  # uniform from 0 to 1
    position[np.isin(ids, held_before)] *= share
    if not (seen := np.isin(ids, learnt)).all():
        position[seen] = np.inf
    highest = np.zeros(labels.max() + 1)
    np.maximum.at(highest, labels, position)
    last_of_class = position == highest[labels]
    position[np.isin(ids, ids[last_of_class])] = np.inf
    return (position < share) | ((position == position.min()) & np.isfinite(position))


def held_out_by_class(labels: np.ndarray, share: float) -> np.ndarray:
    """A mask with the same share of each class. It depends on the images' order, so it suits data that is fixed."""
    mask = np.zeros(len(labels), bool)
    mask[hold_out(labels, share)[1]] = True
    return mask


def divide(images: Subset, held: np.ndarray) -> tuple[Subset, Subset]:
    """The images to train on, and the held-out ones."""
    return images.where(~held), images.where(held, HELD_OUT)
