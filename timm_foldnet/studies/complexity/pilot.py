"""The pilot search: a few single runs that pick the class steps and how far each series scales.

They are scored on held-out training images, so the study's own images choose nothing.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from timm_foldnet.errors import FoldNetError
from timm_foldnet.studies import folder as store
from timm_foldnet.studies.complexity.design import Design
from timm_foldnet.studies.complexity.networks import Network
from timm_foldnet.studies.complexity.orders import Regime, exponential_steps
from timm_foldnet.studies.complexity.report import report
from timm_foldnet.studies.complexity.trials import HOLDOUT, Study
from timm_foldnet.studies.runner import run_trials
from timm_foldnet.studies.statistics import slope
from timm_foldnet.training.jobs import QueueOptions

STEP_POINTS = 10.0  # the fall in top-1 from one class step to the next
WORTHWHILE_POINTS = 1.0  # a series ends with the first size that gains less than this
# Trains a design, and gives each run's top-1 in the order of its points, or None for a run with no score.
Scorer = Callable[[Design], list[float | None]]


class Paused(Exception):
    """The pilot reached the time limit."""


def trained(study: Study, folder: Path, queue: QueueOptions, design: Design) -> list[float | None]:
    """With its first three arguments, the Scorer that really trains. Every shard runs the whole pilot."""
    study = replace(study, design=design, set_aside=(*study.set_aside, HOLDOUT))
    study.claim(folder)
    run_trials(trials := study.trials(), folder, replace(queue, shard=(0, 1)))
    with store.locked(folder):
        report(folder)
    results = [store.read_result(folder, trial.name) for trial in trials]
    if any(result["status"] == store.NOT_RUN for result in results):
        raise Paused
    return [store.top1(result) if result["status"] == store.FINISHED else None for result in results]


def search(design: Design, top1: Scorer) -> Design:
    if not design.series:
        raise FoldNetError("the pilot needs a series of sizes to choose from. Give --scale")
    most = design.steps[-1]
    single = replace(design, compared=(), regimes=(Regime(),), orders=1, repeats=1)

    def scores(network: Network, steps: Sequence[int]) -> list[float | None]:
        return top1(replace(single, series=[[network]], steps=steps))

    doublings, base = exponential_steps(most, math.ceil(math.log2(most))), design.series[0][len(design.series[0]) // 2]
    curve = {k: score for k, score in zip(doublings, scores(base, doublings), strict=True) if score is not None}
    if len(curve) < 2:
        raise FoldNetError(f"the pilot needs scores at two class counts, and has {len(curve)}. See its report")
    fall = -slope([math.log2(k) for k in curve], list(curve.values()))[0] * math.log2(most / 2)
    steps = exponential_steps(most, min(len(doublings), max(3, 1 + round(fall / STEP_POINTS))))
    # Capacity matters most where the base model is neither near perfect nor near chance.
    telling = min(curve, key=lambda k: abs(curve[k] - (100 + 100 / k) / 2))

    def schedule(series: Sequence[Network]) -> Sequence[Network]:
        best = -math.inf
        for index, network in enumerate(series):
            if (score := scores(network, [telling])[0]) is not None:
                if score < best + WORTHWHILE_POINTS:
                    return series[: index + 1]
                best = score
        return series

    return replace(design, steps=steps, series=[schedule(series) for series in design.series])
