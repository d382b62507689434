"""What a complexity study's results say. Only finished runs enter a figure."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from timm_foldnet.inference.scoring import wilson_interval
from timm_foldnet.studies import folder as store
from timm_foldnet.studies.complexity.design import Point, restored
from timm_foldnet.studies.complexity.networks import TOLERANCE, Network
from timm_foldnet.studies.complexity.orders import Regime
from timm_foldnet.studies.statistics import FEWEST_SAMPLES, UNKNOWN, Estimate, mean, slope

NEAR = 1.0  # points of top-1 that a smaller model may give up, unless the scored images are too few to show that
Repeat = tuple[int, int]  # a class order, and a repeat of it


def pooled(values: Mapping[Repeat, float]) -> Estimate:
    """The mean over class orders and repeats. Repeats of one order share its classes, and so are not independent.

    With enough orders, each counts once. With fewer, each repeat counts once, and the interval is for those orders.
    """
    orders = {order for order, _ in values}
    by_order, groups = len(orders) >= FEWEST_SAMPLES, defaultdict(list)
    for (order, repeat), value in values.items():
        groups[order if by_order else repeat].append(value)
    return mean([sum(own) / len(own) for own in groups.values() if by_order or len(own) == len(orders)])


@dataclass(frozen=True)
class Curves:
    """One repeat of a series, from its smallest model to its largest."""

    top1: np.ndarray  # by model and class step
    log_parameters: np.ndarray  # to base 2, as are the classes
    log_classes: np.ndarray

    @property
    def lead(self) -> np.ndarray:
        """Of the largest model over the smallest, at each class step."""
        return self.top1[-1] - self.top1[0]

    def leading_term(self, values: np.ndarray, degree: int) -> float:
        return float(np.polyfit(self.log_classes, values, degree)[0])

    def lost_returns(self) -> float:
        gains = np.diff(self.top1.mean(1)) / np.diff(self.log_parameters)
        return float(gains[0] - gains[-1])


@dataclass(frozen=True)
class Claim:
    """A finding of the paper, as a number that is above zero where the finding holds."""

    title: str
    measured_as: str
    measure: Callable[[Curves], float]
    models: int = 2  # the fewest that it can be measured on
    steps: int = 2
    fixed_only: bool = False
    verdicts: tuple[str, str, str] = ("reversed", "undecided", "held")

    def verdict(self, found: Estimate) -> str:
        return "" if found.sign is None else self.verdicts[1 + found.sign]


CLAIMS = (
    Claim("Accuracy falls", "points lost for twice the classes", lambda c: -c.leading_term(c.top1.mean(0), 1)),
    Claim(
        "The fall is log-linear",
        "change in the slope for twice the classes",
        lambda c: 2 * c.leading_term(c.top1.mean(0), 2),
        steps=3,
        verdicts=("steepens", "undecided", "flattens"),
    ),
    Claim("A larger model is better", "mean lead of the largest over the smallest", lambda c: c.lead.mean(), steps=1),
    Claim(
        "Smaller models fall faster, so more classes gain more",
        "change in that lead for twice the classes",
        lambda c: c.leading_term(c.lead, 1),
    ),
    Claim("Returns diminish", "first gain for twice the parameters, less the last", Curves.lost_returns, 3, 1),
    Claim(
        "On a fixed total, models converge",
        "mean lead before the last step, less the lead at it",
        lambda c: c.lead[:-1].mean() - c.lead[-1],
        fixed_only=True,
    ),
)


class Findings:
    def __init__(self, folder: Path) -> None:
        study = store.read_study(folder)
        self.design, self.facts = restored(study["fixed"], study["grid"]), study["grid"]["facts"]
        self.runs: dict[tuple[str, Regime, int], list[tuple[Point, store.Result]]] = defaultdict(list)
        for point in self.design.points():
            result = store.read_result(folder, point.run_name)
            self.runs[point.network.key, point.regime, point.classes].append((point, result))

    def steps(self, regime: Regime) -> list[int]:
        return [k for k in self.design.steps if k >= regime.start]

    def parameters(self, network: Network) -> int:
        return self.facts[network.key]["parameters"]

    def scores(self, network: Network, regime: Regime, classes: int) -> dict[Repeat, float]:
        """By class order and repeat."""
        runs = self.runs[network.key, regime, classes]
        return {(p.order, p.repeat): store.top1(result) for p, result in runs if result["status"] == store.FINISHED}

    def spread(self, network: Network, regime: Regime, classes: int) -> tuple[float, float]:
        """The mean score and the standard deviation, or NaN where there are too few runs."""
        scores = list(self.scores(network, regime, classes).values())
        return mean(scores).value, float(np.std(scores, ddof=1)) if len(scores) > 1 else math.nan

    def lost(self, network: Network, regime: Regime, classes: int) -> list[str]:
        """The status of each run that failed or diverged."""
        return [result["status"] for _, result in self.runs[network.key, regime, classes] if "error" in result]

    def baseline(self, regime: Regime, classes: int) -> tuple[float, float]:
        """The number of scored images, and the top-1 of always answering with their largest class."""
        runs = (result for n in self.design.networks() for _, result in self.runs[n.key, regime, classes])
        finished = [result for result in runs if result["status"] == store.FINISHED]
        # Format 1 does not require these two in a result.
        scored = [result.get("scored") or result["history"][-1]["eval_samples"] for result in finished]
        return mean(scored).value, mean([r.get("chance", 100 / classes) for r in finished] or [100 / classes]).value

    def whole_repeats(
        self, networks: Sequence[Network], regime: Regime, steps: Sequence[int]
    ) -> dict[Repeat, np.ndarray]:
        """Top-1 by model and step, for each repeat in which all those runs finished."""
        grid = [[self.scores(network, regime, k) for k in steps] for network in networks]
        whole = sorted(set.intersection(*(set(scores) for row in grid for scores in row)))
        return {run: np.array([[scores[run] for scores in row] for row in grid]) for run in whole}

    def fit(self, network: Network, regime: Regime) -> tuple[Estimate, float]:
        """The least-squares slope for twice the classes, as the mean over repeats, and the line's R²."""
        steps = [k for k in self.steps(regime) if self.scores(network, regime, k)]
        if len(steps) < 2:
            return UNKNOWN, math.nan
        x = np.log2(steps).tolist()
        curves = {run: top1[0].tolist() for run, top1 in self.whole_repeats([network], regime, steps).items()}
        correlation = slope(x * len(curves), [score for curve in curves.values() for score in curve])[1]
        fall = pooled({run: slope(x, curve)[0] for run, curve in curves.items()})
        return fall, correlation**2 if len(steps) > 2 else math.nan

    def doublings(self, first: Network, second: Network) -> float:
        return math.log2(self.parameters(second) / self.parameters(first))

    def gain(self, first: Network, second: Network, regime: Regime, classes: int) -> Estimate:
        """Points for each doubling of the parameters, paired by order and repeat. At equal size, the whole gain."""
        return self.lead(second, first, regime, classes, self.doublings(first, second) or 1)

    def lead(self, network: Network, other: Network, regime: Regime, classes: int, unit: float = 1) -> Estimate:
        """The points of top-1 by which `network` is ahead, paired by order and repeat, and divided by `unit`."""
        ours, theirs = self.scores(network, regime, classes), self.scores(other, regime, classes)
        return pooled({run: (ours[run] - theirs[run]) / unit for run in ours if run in theirs})

    def closest_rival(self, best: Network, regime: Regime, classes: int) -> tuple[Network, Estimate] | None:
        """The nearest model that `best` does not clearly beat, or else the runner-up, and the lead over it."""
        leads = [(n, self.lead(best, n, regime, classes)) for n in self.design.networks() if n.key != best.key]
        leads = [(network, lead) for network, lead in leads if not math.isnan(lead.value)]
        return min(leads, key=lambda pair: (pair[1].sign == 1, pair[1].value), default=None)

    def tested(self, claim: Claim, series: Sequence[Network], regime: Regime) -> Estimate | None:
        """None if the claim does not apply to this series and regime."""
        sized, steps = sorted({self.parameters(n): n for n in series}.items()), self.steps(regime)
        if len(sized) < claim.models or len(steps) < claim.steps or (claim.fixed_only and regime.total is None):
            return None
        axes = np.log2([parameters for parameters, _ in sized]), np.log2(steps)
        repeats = self.whole_repeats([network for _, network in sized], regime, steps)
        return pooled({run: claim.measure(Curves(top1, *axes)) for run, top1 in repeats.items()})

    def choices(self, regime: Regime, classes: int) -> tuple[Network, Network] | None:
        """The most accurate model, and the smallest that comes NEAR it. None unless it clearly beats chance."""
        means = [(n, self.spread(n, regime, classes)[0]) for n in self.design.networks()]
        if not (ranked := sorted((pair for pair in means if not math.isnan(pair[1])), key=lambda pair: -pair[1])):
            return None
        best, highest = ranked[0]
        scored, chance = self.baseline(regime, classes)
        hits = round(highest * scored / 100)
        if 100 * wilson_interval(hits, round(scored))[0] <= chance:
            return None
        enough = min(highest - NEAR, 100 * wilson_interval(hits, round(scored), z=1)[0])
        good = [network for network, top1 in ranked if top1 >= enough]
        small = min(map(self.parameters, good)) * (1 + TOLERANCE) / (1 - TOLERANCE)  # one budget is one size
        return best, next(network for network in good if self.parameters(network) <= small)
