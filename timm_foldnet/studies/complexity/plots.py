"""Accuracy against the number of classes, as in the paper's Figure 3."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from timm_foldnet.figures import panels, save, style
from timm_foldnet.studies.complexity.analysis import Findings
from timm_foldnet.studies.complexity.networks import Network, short_name
from timm_foldnet.studies.complexity.orders import Regime


def plot(found: Findings, groups: Sequence[Sequence[Network]], path: Path) -> None:
    """A row for each group of models and a column for each regime."""
    regimes = found.design.regimes
    figure, grid = panels(len(groups), len(regimes), (4.4, 3.5), sharey="col")
    for index, axes in enumerate(grid):
        _panel(axes, found, groups[index // len(regimes)], regimes[index % len(regimes)])
    for axes in grid:
        axes.set_ylim(0, min(100, axes.get_ylim()[1]))
    save(figure, path)


def _panel(axes: Any, found: Findings, networks: Sequence[Network], regime: Regime) -> None:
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
    axes.plot(dense, 100 / dense, "--", color="grey", lw=1, label="chance")
    axes.set(xscale="log", xlabel="classes", ylabel="top-1 (%)")
    axes.set_xticks(steps, [f"{k:,}" for k in steps], rotation=45 * (len(steps) > 8))
    axes.minorticks_off()
    family = f"{networks[0].name}: " if len({network.name for network in networks}) == 1 else ""
    axes.set_title(family + regime.title, fontsize=10, parse_math=False)
    for text in axes.legend(fontsize=8).get_texts():
        text.set_parse_math(False)
