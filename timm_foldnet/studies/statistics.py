"""Estimates with 95% intervals, from Student's t."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

POWER = 0.8
# Two values often lie close together by luck, and then give an interval that looks far more exact than the runs are.
FEWEST_SAMPLES = 3


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float  # the standard error; NaN if there are too few runs to tell
    freedom: int

    @property
    def margin(self) -> float:
        return float(stats.t.ppf(0.975, self.freedom)) * self.error if self.freedom > 0 else math.nan

    @property
    def p(self) -> float:
        """The chance of a value this far from zero, either way, if the true one is zero."""
        if self.freedom < 1 or not self.error:
            return math.nan
        return float(2 * stats.t.sf(abs(self.value) / self.error, self.freedom))

    @property
    def sign(self) -> int | None:
        """1 or -1 if the interval lies on that side of zero, 0 if it holds zero, and None if there is no interval."""
        if math.isnan(self.margin):
            return None
        return (self.value > self.margin) - (self.value < -self.margin)

    @property
    def p_text(self) -> str:
        return "under 0.001" if self.p < 0.001 else shown(self.p, ".3f")

    @property
    def detectable(self) -> float:
        """About the smallest true value whose interval would leave out zero in POWER of all repetitions."""
        return self.margin + float(stats.t.ppf(POWER, self.freedom)) * self.error if self.freedom > 0 else math.nan

    def text(self, form: str = ".2f") -> str:
        if math.isnan(self.value):
            return "-"
        return f"{self.value:{form}}" + ("" if math.isnan(self.margin) else f" ± {self.margin:{form.lstrip('+')}}")


UNKNOWN = Estimate(math.nan, math.nan, 0)


def shown(value: float | None, form: str = ".2f") -> str:
    return "-" if value is None or math.isnan(value) else f"{value:{form}}"


def mean(values: Sequence[float]) -> Estimate:
    """The mean of independent values. Too few of them give no interval."""
    if not len(values):
        return UNKNOWN
    error = float(np.std(values, ddof=1)) / math.sqrt(len(values)) if len(values) >= FEWEST_SAMPLES else math.nan
    # Scores are whole numbers of images, so a few can tie by chance. That says nothing of their spread.
    return Estimate(float(np.mean(values)), error if error > 1e-9 else math.nan, len(values) - 1)


def slope(x: Sequence[float], y: Sequence[float], groups: Sequence[Hashable] | None = None) -> tuple[float, float]:
    """The least-squares slope of y on x, and their correlation. With `groups`, only differences within one count.

    There is no interval here, because runs that share a seed are not independent. Take the `mean` of each seed's slope.
    """
    members: dict[Hashable, list[int]] = {}
    for index in range(len(x)):
        members.setdefault(groups[index] if groups else None, []).append(index)
    both = np.array([x, y], float)
    for indices in members.values():
        both[:, indices] -= both[:, indices].mean(1, keepdims=True)
    dx, dy = both
    if dx @ dx < 1e-18:
        return math.nan, math.nan
    correlation = float(dx @ dy / math.sqrt((dx @ dx) * (dy @ dy))) if dy @ dy > 1e-18 else math.nan
    return float(dx @ dy / (dx @ dx)), correlation
