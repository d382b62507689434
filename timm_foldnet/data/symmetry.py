"""Whether a mirrored image still belongs to its class, found from the images themselves.

Mirroring is taken to be harmless only on two pieces of evidence. No class leans to one side, as arrows or letters do.
And every two classes differ in something that a mirror leaves alone, so that none is another's mirror image in a way
too subtle for the first test. Both are kernel two-sample tests on colours and edge directions.
"""

import re
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from timm_foldnet.data.loading import Loader
from timm_foldnet.progress import say

SIDE = 32  # of the pictures that are compared
FEWEST, MOST = 10, 200  # images of each class
MOST_IN_ALL = 4000
DIRECTIONS = 8
SIDES = re.compile(r"(?<![a-z])(left|right|east|west)|clockwise", re.IGNORECASE)
LEANING, DISTINCT = 6.0, 4.0  # standard errors from which a class leans, and two classes differ


def can_mirror(loader: Loader, names: Sequence[str] = ()) -> bool:
    """From a sample of the loader's images. False too if the classes are too small or many, or `names` name a side."""
    labels = loader.subset.labels
    classes, counts = np.unique(labels, return_counts=True)
    each = min(MOST, MOST_IN_ALL // len(classes))
    if min(each, int(counts.min())) >= FEWEST and not any(map(SIDES.search, names)):
        order = np.random.default_rng(0).permutation(len(labels))
        chosen = np.concatenate([order[labels[order] == label][:each] for label in classes])
        parts = np.array_split(loader.subset.rows[chosen], len(chosen) // 64 + 1)
        batches = (
            pixels.cpu().permute(0, 3, 1, 2).float() for pixels in loader.fetch([(part, None) for part in parts])
        )
        images = torch.cat([F.interpolate(batch, (SIDE, SIDE), mode="bilinear", antialias=True) for batch in batches])
        if mirroring_is_harmless(images, labels[chosen]):
            return True
    say("note    images are not mirrored, since that might change their class. If it does not, add --flip alternate")
    return False


def mirroring_is_harmless(images: Tensor, labels: np.ndarray) -> bool:
    """`images` are (image, channel, SIDE, SIDE), from 0 to 255."""
    plain, mirrored = _features(images), _features(images.flip(3))
    scale = torch.cat([plain, mirrored]).std(0).clamp(min=1e-3)
    changing, lasting = (plain - mirrored) / scale, _whitened((plain + mirrored) / scale)  # (image, feature)
    members = [torch.from_numpy(labels == label) for label in np.unique(labels)]
    if any(_distance_from_zero(changing[rows]) > LEANING for rows in members):
        return False
    return bool(_class_distances([lasting[rows] for rows in members]).fill_diagonal_(torch.inf).min() > DISTINCT)


def _features(images: Tensor) -> Tensor:
    """Colour, and the strength of edges in each direction, averaged over grids of 1, 4 and 16 cells."""
    grey = images.mean(1, keepdim=True)
    down, right = torch.gradient(grey, dim=(2, 3))
    angles = (torch.arange(DIRECTIONS) * 2 * torch.pi / DIRECTIONS).view(1, -1, 1, 1)
    along = (right * angles.cos() + down * angles.sin()).relu()  # (image, direction, SIDE, SIDE)
    edges = along**4 / (torch.hypot(right, down) ** 3 + 1e-6)  # the powers narrow each direction's reach
    maps = torch.cat([images, edges], 1)
    return torch.cat([F.adaptive_avg_pool2d(maps, cells).flatten(1) for cells in (1, 2, 4)], 1)


def _whitened(vectors: Tensor) -> Tensor:
    """With the largest directions of variance damped. Brightness alone would otherwise hide most differences."""
    centred = vectors - vectors.mean(0)
    variances, directions = torch.linalg.eigh(centred.T @ centred / len(centred))
    return centred @ directions / (variances.clamp(min=0) + variances.mean() + 1e-6).sqrt()


def _products(vectors: Tensor) -> Tensor:
    """The dot product of each two different vectors."""
    return (vectors @ vectors.T).fill_diagonal_(0)


def _distance_from_zero(vectors: Tensor) -> float:
    """How far their mean lies from zero, in standard errors under random signs."""
    products = _products(vectors)
    return float(products.sum() / (2 * products.square().sum()).sqrt().clamp(min=1e-6))


def _class_distances(classes: list[Tensor]) -> Tensor:
    """Chen and Qin's statistic for the difference of two means, in standard errors, as (class, class)."""
    counts = torch.tensor([float(len(vectors)) for vectors in classes])
    means = torch.stack([vectors.mean(0) for vectors in classes])
    centred = [vectors - vectors.mean(0) for vectors in classes]
    mean_variance = torch.stack([vectors.square().sum() for vectors in centred]) / (counts * (counts - 1))
    squared_distance = torch.cdist(means, means).square() - mean_variance - mean_variance[:, None]  # unbiased
    spread = torch.stack([_products(vectors).square().sum() for vectors in centred]) / (counts * (counts - 1))
    error = (2 * spread).sqrt() / counts
    return squared_distance / (error + error[:, None]).clamp(min=1e-3)
