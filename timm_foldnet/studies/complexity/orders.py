"""The order in which classes join, and the nested subsets that follow from it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from timm_foldnet.data.subsets import ClassSubset
from timm_foldnet.errors import FoldNetError

FEWEST_IMAGES = 2  # of a class: one to learn from, and one for early stopping to hold out
EASE = 0.01  # a class with this ambiguity is drawn a quarter as often as one with none


@dataclass(frozen=True)
class Regime:
    """With no `total`, every class brings its images. With one, the classes share it equally, from `start` of them."""

    total: int | None = None
    start: int = 2

    @property
    def label(self) -> str:
        return "growing" if self.total is None else f"fixed{self.total}"

    @property
    def title(self) -> str:
        return "images grow with the classes" if self.total is None else f"{self.total:,} images in all"


def exponential_steps(most: int, count: int) -> list[int]:
    return sorted({round(float(step)) for step in np.geomspace(2, most, count)})


def random_order(usable: np.ndarray, seed: int) -> list[int]:
    return np.random.default_rng(seed).permutation(np.flatnonzero(usable)).tolist()


def easy_first_order(usable: np.ndarray, seed: int, confusion: sparse.csr_array, limit: float) -> list[int]:
    """Draw each class with a weight that falls with its ambiguity, until all that are left pass `limit`.

    `confusion[i, j]` is the share of class i's images that are taken for class j. A candidate's ambiguity is the
    sum of those shares between it and the classes chosen so far, in both directions.
    """
    both_ways, random = (confusion + confusion.T).tocsr(), np.random.default_rng(seed)
    ambiguity, left, order = np.zeros(len(usable)), usable.copy(), []
    while (left := left & (ambiguity <= limit)).any():
        weights = np.cumsum(left / (ambiguity + EASE) ** 2)
        order.append(chosen := int(np.searchsorted(weights, random.random() * weights[-1], side="right")))
        row = slice(*both_ways.indptr[chosen : chosen + 2])
        ambiguity[both_ways.indices[row]] += both_ways.data[row]
        left[chosen] = False
    return order


def subset(
    order: Sequence[int], classes: int, regime: Regime, counts: np.ndarray, names: Sequence[str], cap: int | None
) -> ClassSubset:
    """The first `classes` of the order. `counts` are each class's training images, and `cap` limits a growing one."""
    chosen = np.array(order[:classes])
    if regime.total is None:
        quotas = counts[chosen].clip(0, cap)
    else:
        quotas = regime.total // classes + (np.arange(classes) < regime.total % classes)
        shared = f"a fixed total of {regime.total:,} images over {classes:,} classes"
        if quotas.min() < FEWEST_IMAGES:
            raise FoldNetError(f"{shared} leaves a class fewer than {FEWEST_IMAGES}. Raise it in --fixed")
        if (short := np.flatnonzero(counts[chosen] < quotas)).size:
            index = chosen[short[0]]
            raise FoldNetError(
                f"{shared} needs {quotas[short[0]]:,} of each, and {names[index]!r} has {counts[index]:,}. "
                "Lower the total, start it later with --fixed TOTAL:CLASSES, leave it out with --fixed alone, "
                "or leave out small classes with --min-per-class"
            )
    return ClassSubset(tuple(chosen.tolist()), tuple(quotas.tolist()))
