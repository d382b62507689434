"""Intervals hold the true value as often as they claim, in simulated studies. With `-s`, pytest prints the shares."""

import numpy as np
import pytest

from timm_foldnet.studies.complexity.analysis import pooled
from timm_foldnet.studies.folding.analysis import Run, against_incoherence, effect
from timm_foldnet.studies.folding.design import Cell

STUDIES = 1000  # a share of 95% then has a standard error of 0.7 points
CELLS = [Cell(fold, depth, 64, None) for depth in (12, 24) for fold in (1, 2, 3, 4)]
INCOHERENCE = np.array([cell.incoherence for cell in CELLS])
TRUE_SLOPE = 0.5  # points for 0.1 of incoherence
TRUE_TOP1 = 70 + np.array([cell.depth / 6 for cell in CELLS]) + 10 * TRUE_SLOPE * INCOHERENCE


def normal(random, seeds):
    return random.normal(0, 0.3, (seeds, len(CELLS)))


def shared(random, seeds):
    """A seed suits some wirings better than others, at every depth."""
    return np.tile(random.normal(0, 0.5, (seeds, 4)), 2) + normal(random, seeds)


def bad_runs(random, seeds):
    """One run in twenty ends 3 points low."""
    return normal(random, seeds) - 3 * (random.random((seeds, len(CELLS))) < 0.05)


def few_images(random, seeds):
    """Scores on 50 images, which move in steps of 2 points."""
    return 2 * random.binomial(50, TRUE_TOP1 / 100, (seeds, len(CELLS))) - TRUE_TOP1


def runs_of(top1):
    return [Run(cell, seed, score, []) for seed, row in enumerate(top1) for cell, score in zip(CELLS, row, strict=True)]


def coverage(estimates, truth):
    return np.mean([abs(found.value - truth) <= found.margin for found in estimates if found.sign is not None])


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize("noise", [normal, shared, bad_runs, few_images])
def test_a_folding_studys_intervals_cover(noise, seeds):
    random, gains, slopes = np.random.default_rng(seeds), [], []
    for _ in range(STUDIES):
        runs = runs_of((TRUE_TOP1 + random.normal(0, 1, (seeds, 1)) + noise(random, seeds)).tolist())
        gains.append(effect(runs, lambda cell: True)[0])
        slopes.append(against_incoherence(runs, controlled=True)[0])
    by_depth = TRUE_TOP1.reshape(2, 4)
    shares = coverage(gains, (by_depth[:, 1:] - by_depth[:, :1]).mean()), coverage(slopes, TRUE_SLOPE)
    print(f"{noise.__name__}, {seeds} seeds: gain {shares[0]:.1%}, slope {shares[1]:.1%}")
    assert shares == pytest.approx((0.95, 0.95), abs=0.03)


@pytest.mark.parametrize(("orders", "repeats"), [(1, 3), (2, 3), (3, 1), (3, 5)])
def test_a_complexity_studys_intervals_cover(orders, repeats):
    """A class order moves all its repeats together. With few orders, the truth is that of those orders."""
    random, estimates = np.random.default_rng(orders), []
    for _ in range(STUDIES):
        offsets = random.normal(0, 2, (orders, 1))
        values = offsets - (offsets.mean() if orders < 3 else 0) + random.normal(0, 1, (orders, repeats))
        estimates.append(pooled(dict(np.ndenumerate(values))))
    share = coverage(estimates, 0)
    print(f"{orders} class orders, {repeats} repeats: {share:.1%}")
    assert share == pytest.approx(0.95, abs=0.025)
