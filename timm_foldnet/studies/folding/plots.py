"""Accuracy by depth, as in the paper's Figures 5 and 7, and by epoch, as in its Figures 6 and 8 to 10."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from timm_foldnet.figures import panels, save, style
from timm_foldnet.studies.folding.analysis import Run, seed_gains
from timm_foldnet.studies.folding.design import Cell
from timm_foldnet.studies.statistics import mean


def accuracy(cells: Sequence[Cell], runs: Sequence[Run], title: str, path: Path) -> None:
    figure, (by_depth, by_gain, by_incoherence) = panels(1, 3, (4, 3.8))
    labels, depths = list(dict.fromkeys(cell.label for cell in cells)), sorted({cell.depth for cell in cells})
    scores = {cell: [run.top1 for run in runs if run.cell == cell] for cell in cells}
    spacing = min(np.diff(depths), default=1)
    for index, label in enumerate(labels):
        own = sorted((cell for cell in cells if cell.label == label), key=lambda cell: cell.depth)
        nudge = 0.25 * spacing * (index - (len(labels) - 1) / 2) / len(labels)  # so that bars do not overlap
        places = [cell.depth + nudge for cell in own]
        gains = [[float(np.mean(pairs)) for pairs in seed_gains(runs, cell.__eq__).values()] for cell in own]
        _means(by_depth, places, [scores[cell] for cell in own], index, label=label)
        _means(by_gain, places, gains, index)
        _means(by_incoherence, [cell.incoherence for cell in own], [scores[cell] for cell in own], index, line="none")
    for depth in depths:
        level = sorted((cell for cell in cells if cell.depth == depth), key=lambda cell: cell.incoherence)
        means = [mean(scores[cell]).value for cell in level]
        by_incoherence.plot([cell.incoherence for cell in level], means, c="grey", lw=0.7, zorder=0)
    by_gain.axhline(0, color="grey", lw=1, zorder=0)
    by_depth.set(title="Accuracy by depth", ylabel="top-1 (%)")
    by_gain.set(title="Gain over d = 1, paired by seed", ylabel="points of top-1")
    by_incoherence.set(title="Accuracy by incoherence", xlabel="incoherence q (grey joins equal depths)")
    by_incoherence.set_ylabel("top-1 (%)")
    for axes in (by_depth, by_gain):
        axes.set(xlabel="depth n", xlim=(depths[0] - 0.3 * spacing, depths[-1] + 0.3 * spacing))
        if len(depths) <= 8:
            axes.set_xticks(depths)
    has_bars = any(mean(values).sign is not None for values in scores.values())
    key = "Small dots are single seeds" + (", and bars are 95% intervals" if has_bars else "")
    _finish(figure, f"{title}. {key}", (by_depth, by_incoherence), path)


def _means(
    axes: Axes, x: Sequence[float], values: Sequence[Sequence[float]], index: int, label: str = "", line: str = "-"
) -> None:
    """At each x, every seed's value, their mean, and its interval if there are enough of them."""
    look, estimates = style(index, 5), [mean(own) for own in values]
    means, margins = [estimate.value for estimate in estimates], [estimate.margin for estimate in estimates]
    axes.errorbar(x, means, margins, label=label, ls=line, lw=1.2, capsize=2, **look)
    for place, own in zip(x, values, strict=True):
        axes.plot([place] * len(own), own, ".", color=look["color"], alpha=0.45, markersize=5)


def curves(cells: Sequence[Cell], runs: Sequence[Run], title: str, path: Path) -> None:
    deepest = max(run.cell.depth for run in runs)
    figure, (whole, end) = panels(1, 2, (5, 3.8))
    for index, label in enumerate(dict.fromkeys(cell.label for cell in cells)):
        own = [run.curve for run in runs if (run.cell.label, run.cell.depth) == (label, deepest)]
        if not own:
            continue
        scores = np.array(list(zip(*own, strict=False)))  # with early stopping, up to where the first run ended
        epochs, look = np.arange(1, len(scores) + 1), style(index, 3 if len(scores) <= 20 else 0)
        for axes, part in ((whole, slice(None)), (end, slice(-max(2, len(scores) // 4), None))):
            axes.plot(epochs[part], scores[part].mean(1), label=label, lw=1.2, **look)
            band = scores[part].min(1), scores[part].max(1)
            axes.fill_between(epochs[part], *band, color=look["color"], alpha=0.12, lw=0)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    whole.set(xlabel="epoch", ylabel="top-1 (%)", title="Accuracy by epoch")
    end.set(xlabel="epoch", title="The last epochs")
    _finish(figure, f"{title}, depth {deepest}. A band spans the seeds", (whole, end), path)


def _finish(figure: Figure, title: str, in_percent: Sequence[Axes], path: Path) -> None:
    figure.suptitle(title, parse_math=False)
    figure.legend(*in_percent[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False)
    for axes in in_percent:  # an interval from few seeds may reach past 0 or 100
        low, high = axes.get_ylim()
        axes.set_ylim(max(0, low), min(100, high))
    save(figure, path)
