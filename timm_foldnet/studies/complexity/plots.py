"""Accuracy against the number of classes, as in the paper's Figure 3, and against the parameters."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from timm_foldnet.figures import panels, save, style
from timm_foldnet.studies.complexity.analysis import Findings
from timm_foldnet.studies.complexity.networks import Network, series_title, short_name
from timm_foldnet.studies.complexity.orders import Regime


def by_classes(found: Findings, groups: Sequence[Sequence[Network]], path: Path) -> None:
    """A row for each group of models and a column for each regime."""
    regimes = found.design.regimes
    figure, grid = panels(len(groups), len(regimes), (4.4, 3.5), sharey="col")
    for index, axes in enumerate(grid):
        _panel(axes, found, groups[index // len(regimes)], regimes[index % len(regimes)])
    for axes in grid:
        axes.set_ylim(0, min(100, axes.get_ylim()[1]))
    figure.suptitle("Accuracy by number of classes")
    save(figure, path)


def _panel(axes: Axes, found: Findings, networks: Sequence[Network], regime: Regime) -> None:
    steps = found.steps(regime)
    for number, network in enumerate(networks):
        look = style(number)
        means, spreads = np.array([found.spread(network, regime, k) for k in steps]).T
        axes.plot(steps, means, lw=1.3, label=short_name(network, networks), **look)
        axes.fill_between(steps, means - spreads, means + spreads, color=look["color"], alpha=0.15, lw=0)
        if lost := [k for k in steps if found.lost(network, regime, k)]:
            height, edge = [0.02 + 0.025 * number] * len(lost), axes.get_xaxis_transform()
            axes.plot(lost, height, "x", color=look["color"], transform=edge)
    dense = np.geomspace(steps[0], steps[-1])
    chance = np.log([found.baseline(regime, k)[1] for k in steps])
    axes.plot(dense, np.exp(np.interp(np.log(dense), np.log(steps), chance)), "--", color="grey", lw=1, label="chance")
    axes.set(xscale="log", xlabel="classes", ylabel="top-1 (%)")
    axes.set_xticks(steps, [f"{k:,}" for k in steps], rotation=45 * (len(steps) > 8))
    axes.minorticks_off()
    family = f"{series_title(networks)}\n" if networks in found.design.series else ""
    _label(axes, family + regime.title)


def by_parameters(found: Findings, path: Path) -> None:
    """Every model at the most classes, with a panel for each regime."""
    design, most = found.design, found.design.steps[-1]
    scaled = {network.key for series in design.series for network in series}
    groups = [*design.series, *([network] for network in design.compared if network.key not in scaled)]
    figure, grid = panels(1, len(design.regimes), (4.4, 3.9))
    for axes, regime in zip(grid, design.regimes, strict=True):
        for number, group in enumerate(groups):
            means, spreads = np.array([found.spread(network, regime, most) for network in group]).T
            sizes = list(map(found.parameters, group))
            axes.errorbar(sizes, means, spreads, label=series_title(group), lw=1.2, capsize=2, **style(number))
        axes.set(xscale="log", xlabel="parameters", ylabel="top-1 (%)")
        _label(axes, f"{most:,} classes\n{regime.title}", legend=axes is grid[0])
    figure.suptitle("Accuracy by model size")
    save(figure, path)


def _label(axes: Axes, title: str, legend: bool = True) -> None:
    axes.set_title(title, fontsize=10, parse_math=False)
    for text in axes.legend(fontsize=8).get_texts() if legend else ():
        text.set_parse_math(False)
