"""A complexity study's tables and plots. Only finished runs enter a figure, and the others are marked."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from timm_foldnet.figures import panels, save, style
from timm_foldnet.studies import folder as store
from timm_foldnet.studies.complexity.design import Point, restored
from timm_foldnet.studies.complexity.networks import Network
from timm_foldnet.studies.complexity.orders import Regime
from timm_foldnet.studies.reporting import write_report
from timm_foldnet.studies.statistics import mean, shown, slope
from timm_foldnet.tables import as_text, table

METHOD = (
    "Top-1 is in percent. Beside a score, ± is one standard deviation over repeats and class orders, as is a plot's "
    "band. Beside a slope or a gain, it is the 95% interval. Parameters include the head for the most classes. "
    "A cross on a plot's lower edge marks a run that failed or diverged."
)


class Findings:
    def __init__(self, folder: Path) -> None:
        study = store.read_study(folder)
        self.design, self.facts = restored(study["fixed"], study["grid"]), study["grid"]["facts"]
        self.runs: dict[tuple[str, Regime, int], list[tuple[Point, store.Result]]] = defaultdict(list)
        for point in self.design.points():
            self.runs[point.network.key, point.regime, point.classes].append(
                (point, store.read_result(folder, point.run_name))
            )

    def steps(self, regime: Regime) -> list[int]:
        return [k for k in self.design.steps if k >= regime.start]

    def scores(self, network: Network, regime: Regime, classes: int) -> dict[tuple[int, int], float]:
        """By class order and repeat."""
        runs = self.runs[network.key, regime, classes]
        return {(p.order, p.repeat): store.top1(result) for p, result in runs if result["status"] == store.FINISHED}

    def lost(self, network: Network, regime: Regime, classes: int) -> list[str]:
        return [result["status"] for _, result in self.runs[network.key, regime, classes] if "error" in result]

    def accuracy(self, networks: Sequence[Network], regime: Regime) -> str:
        """Each model's scores, and its log-linear fit."""

        def cell(network: Network, classes: int) -> str:
            scores, lost = list(self.scores(network, regime, classes).values()), self.lost(network, regime, classes)
            spread = f" ± {np.std(scores, ddof=1):.1f}" if len(scores) > 1 else ""
            marks = "".join(f" ({lost.count(status)} {status})" for status in sorted(set(lost)))
            return shown(mean(scores).value, ".1f") + spread + marks

        def row(network: Network) -> list[object]:
            facts, steps = self.facts[network.key], self.steps(regime)
            pairs = [(math.log2(k), score) for k in steps for score in self.scores(network, regime, k).values()]
            fall, correlation = slope([x for x, _ in pairs], [y for _, y in pairs])
            about = network.label, f"{facts['parameters']:,}", shown(facts["incoherence"], ".3f")
            return [*about, *(cell(network, k) for k in steps), fall.text("+.1f"), shown(correlation**2)]

        counts = [f"{k:,} classes" for k in self.steps(regime)]
        return table(
            ["model", "parameters", "incoherence", *counts, "slope for twice the classes", "R²"], map(row, networks)
        )

    def gains(self, series: Sequence[Network], regime: Regime) -> str:
        """Points for each doubling of parameters between neighbours in a series, paired by order and repeat."""

        def row(smaller: Network, larger: Network) -> list[object]:
            doublings = math.log2(self.facts[larger.key]["parameters"] / self.facts[smaller.key]["parameters"])
            cells = []
            for classes in self.steps(regime):
                before, after = self.scores(smaller, regime, classes), self.scores(larger, regime, classes)
                pairs = [(after[run] - before[run]) / doublings for run in after if run in before and doublings]
                cells.append(mean(pairs).text("+.1f"))
            return [f"{_short(smaller, series)} to {_short(larger, series)}", f"{doublings:.1f}", *cells]

        header = ["gain for twice the parameters", "doublings", *(f"{k:,} classes" for k in self.steps(regime))]
        return table(header, (row(*pair) for pair in pairwise(series)))

    def plot(self, groups: Sequence[Sequence[Network]], path: Path) -> None:
        """A row for each group of models and a column for each regime, as in the paper's Figure 3."""
        regimes = self.design.regimes
        figure, grid = panels(len(groups), len(regimes), sharey=True)
        for index, axes in enumerate(grid):
            networks, regime = groups[index // len(regimes)], regimes[index % len(regimes)]
            for number, network in enumerate(networks):
                self._curve(axes, network, regime, style(number) | {"label": _short(network, networks)}, number)
            steps = self.steps(regime)
            dense = np.geomspace(steps[0], steps[-1])
            axes.plot(dense, 100 / dense, "--", color="grey", lw=1, label="chance")
            axes.set(xscale="log", xlabel="classes", ylabel="top-1 (%)", ylim=(0, 100))
            axes.set_xticks(steps, [f"{k:,}" for k in steps], rotation=45 * (len(steps) > 8))
            axes.minorticks_off()
            family = f"{networks[0].name}: " if len({network.name for network in networks}) == 1 else ""
            axes.set_title(family + regime.title, fontsize=10, parse_math=False)
            for text in axes.legend(fontsize=8).get_texts():
                text.set_parse_math(False)
        save(figure, path)

    def _curve(self, axes: Any, network: Network, regime: Regime, look: dict[str, Any], number: int) -> None:
        steps = self.steps(regime)
        scores = [list(self.scores(network, regime, k).values()) for k in steps]
        means = np.array([mean(values).value for values in scores])
        spread = np.array([np.std(values, ddof=1) if len(values) > 1 else 0 for values in scores])
        axes.plot(steps, means, lw=1.3, **look)
        axes.fill_between(steps, means - spread, means + spread, color=look["color"], alpha=0.15, lw=0)
        lost = [k for k in steps if self.lost(network, regime, k)]
        axes.scatter(lost, [1.5 + 2.5 * number] * len(lost), marker="x", color=look["color"], s=25)


def _short(network: Network, among: Sequence[Network]) -> str:
    """What tells it from the others."""
    if len({other.name for other in among}) == len(among):
        return network.name
    own = [f"{key}={value}" for key, value in network.kwargs.items() if any(o.kwargs.get(key) != value for o in among)]
    return " ".join([network.name] * any(other.name != network.name for other in among) + own)


def report(folder: Path) -> str:
    """Write report.md, the table of runs and the plots from the results there are. Returns the report."""
    found, parts = Findings(folder), [METHOD]
    design = found.design
    if design.series:
        found.plot(design.series, folder / "scaling.png")
        parts += ["![Accuracy by classes as models scale](scaling.png)"]
    for series in design.series:
        parts += [f"## {as_text(series[0].name)}: {as_text(', '.join(_short(n, series) for n in series))}"]
        for regime in design.regimes:
            parts += [f"### {regime.title.capitalize()}", found.accuracy(series, regime)]
            parts += [found.gains(series, regime)] * (len(series) > 1)
    if design.compared:
        found.plot([design.compared], folder / "architectures.png")
        parts += ["## Architectures" + (f" at {design.budget:,} parameters" if design.budget else "")]
        parts += ["![Accuracy by classes for each architecture](architectures.png)"]
        for regime in design.regimes:
            parts += [f"### {regime.title.capitalize()}", found.accuracy(design.compared, regime)]
    rows = {
        point.run_name: {"model": point.network.label, **found.facts[point.network.key], "regime": point.regime.label}
        | {"classes": point.classes, "order": point.order, "repeat": point.repeat}
        for point in design.points()
    }
    return write_report(folder, "Complexity study", rows, parts)
