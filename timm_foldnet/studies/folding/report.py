"""A folding study's tables and plots."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from timm_foldnet import paper
from timm_foldnet.figures import panels, save, style
from timm_foldnet.studies import folder as store
from timm_foldnet.studies.folding.analysis import Run, against_incoherence, effect, finished_runs
from timm_foldnet.studies.folding.design import Cell, Design, read_design
from timm_foldnet.studies.reporting import write_report
from timm_foldnet.studies.statistics import mean, shown
from timm_foldnet.tables import table

METHOD = (
    "Top-1 is that of the model that each run kept, in percent, and ± gives the 95% interval over seeds. "
    "The best epoch is the paper's statistic; it is chosen on the images that score it, so it runs high. "
    "A gain is over d = 1 at the same depth and seed. "
    "A true gain as large as the detectable one would show in four of five studies of this size."
)


def report(folder: Path) -> str:
    """Write report.md, the table of runs and the plots from the results there are. Returns the report."""
    study, design = store.read_study(folder), read_design(folder)
    runs, parts = finished_runs(design, folder), [f"The layers are of the kind {design.block}. {METHOD}"]
    custom = {cell.label: cell.wiring for cell in design.cells() if not isinstance(cell.wiring, int)}
    if custom:
        parts += [table(["wiring", "skips"], ((label, ",".join(map(str, s))) for label, s in custom.items()))]
    for width, mixup in dict.fromkeys((run.cell.width, run.cell.mixup) for run in runs):
        cells = [cell for cell in design.cells() if (cell.width, cell.mixup) == (width, mixup)]
        own = [run for run in runs if run.cell in cells]
        stem = f"h{width}" + ("" if mixup is None else f"-mixup{mixup:g}")
        parts += [f"## Width {width}" + ("" if mixup is None else f", Mixup {mixup:g}")]
        parts += tables(cells, own, _paper_figures(study["data"]["name"], design)).values()
        parts += [f"![{title}]({name})" for title, name in _plots(cells, own, folder, stem)]
    rows = {
        cell.run_name(seed): {"wiring": cell.label, "depth": cell.depth, "width": cell.width, "seed": seed}
        | {"incoherence": cell.incoherence}
        for cell, seed in design.runs()
    }
    return write_report(folder, "Folding study", rows, parts)


def _paper_figures(data: str, design: Design) -> dict[tuple[str, bool], float]:
    name = data.lower().replace("-", "").replace("_", "")
    if design.block != "conv" or "cifar100" in name:
        return {}
    return paper.CIFAR10_TOP1 if "cifar10" in name else paper.TINY_IMAGENET_TOP1 if "tinyimagenet" in name else {}


def tables(cells: Sequence[Cell], runs: Sequence[Run], known: dict[tuple[str, bool], float]) -> dict[str, str]:
    def of_cell(cell: Cell) -> list[object]:
        own = [run for run in runs if run.cell == cell]
        scores = mean([run.top1 for run in own]).text(), mean([max(run.curve) for run in own]).text()
        row = [cell.depth, cell.label, f"{cell.incoherence:.4f}", len(own), *scores]
        theirs = known.get((cell.architecture, bool(cell.mixup))) if isinstance(cell.wiring, int) else None
        return [*row, effect(runs, cell.__eq__)[0].text("+.2f"), *([f"{theirs:.2f}" if theirs else "-"] * beside)]

    def of_wiring(label: str | None) -> list[object]:
        gain, pairs = effect(runs, lambda cell: label in (None, cell.label))
        return [label or "all of these", pairs, gain.text("+.2f"), gain.p_text, shown(gain.detectable)]

    def of_fit(controlled: bool) -> list[object]:
        found, correlation = against_incoherence(runs, controlled)
        held = "depth and seed" if controlled else "nothing"
        return [held, shown(correlation, "+.2f"), found.text("+.2f"), found.p_text]

    beside = any((cell.architecture, bool(cell.mixup)) in known for cell in cells)
    header = ["depth", "wiring", "incoherence", "runs", "top-1", "best epoch", "gain", *["paper"] * beside]
    folded: list[str | None] = list(dict.fromkeys(cell.label for cell in cells if cell.wiring != 1))
    return {
        "cells": table(header, map(of_cell, sorted(cells, key=lambda cell: cell.depth))),
        "effects": table(
            ["over all depths", "pairs", "gain", "p", "detectable"], map(of_wiring, folded + [None] * (len(folded) > 1))
        ),
        "fits": table(
            ["held fixed", "correlation with incoherence", "points for 0.1 of it", "p"], map(of_fit, (False, True))
        ),
    }


def _plots(cells: Sequence[Cell], runs: Sequence[Run], folder: Path, stem: str) -> Iterator[tuple[str, str]]:
    """Accuracy by depth is the paper's Figures 5 and 7, and the curves are its Figures 6 and 8 to 10."""
    labels = list(dict.fromkeys(cell.label for cell in cells))
    figure, (by_depth, by_gain, by_q) = panels(1, 3, (4, 3.5))
    depths = sorted({cell.depth for cell in cells})
    for index, label in enumerate(labels):
        own = sorted((cell for cell in cells if cell.label == label), key=lambda cell: cell.depth)
        nudge = 0.02 * max(1, depths[-1] - depths[0]) * (index - (len(labels) - 1) / 2)  # so that bars do not overlap
        x, look = [cell.depth + nudge for cell in own], style(index) | {"capsize": 2, "lw": 1.2}
        scores = [mean([run.top1 for run in runs if run.cell == cell]) for cell in own]
        by_depth.errorbar(x, *_with_margins(scores), label=label, **look)
        by_gain.errorbar(x, *_with_margins([effect(runs, cell.__eq__)[0] for cell in own]), **look)
        by_q.errorbar([cell.incoherence for cell in own], *_with_margins(scores), **look | {"ls": "none"})
    for depth in depths:
        level = sorted((cell for cell in cells if cell.depth == depth), key=lambda cell: cell.incoherence)
        scores = [mean([run.top1 for run in runs if run.cell == cell]) for cell in level]
        by_q.plot([cell.incoherence for cell in level], [score.value for score in scores], c="grey", lw=0.7, zorder=0)
    by_gain.axhline(0, **style(0) | {"marker": "", "lw": 1})
    ticks = depths if len(depths) <= 8 else None
    for axes, title in ((by_depth, "top-1 (%)"), (by_gain, "gain over d = 1, paired by seed")):
        axes.set(xlabel="depth n", ylabel=title, **({"xticks": ticks} if ticks else {}))
    by_q.set(xlabel="incoherence q (grey joins equal depths)", ylabel="top-1 (%)")
    _finish(figure, (by_depth, by_q), folder / f"accuracy-{stem}.png")
    yield "Accuracy by depth and by incoherence", f"accuracy-{stem}.png"

    deepest = max(run.cell.depth for run in runs)
    figure, (whole, end) = panels(1, 2, (5, 3.5))
    for index, label in enumerate(labels):
        if curves := [run.curve for run in runs if (run.cell.label, run.cell.depth) == (label, deepest)]:
            # With early stopping, a curve ends where the first of its runs did.
            values, margins = map(np.array, _with_margins([mean(epoch) for epoch in zip(*curves, strict=False)]))
            epochs, look = np.arange(1, len(values) + 1), style(index) | {"markersize": 3 * (len(values) <= 20)}
            for axes, part in ((whole, slice(None)), (end, slice(-max(2, len(values) // 4), None))):
                axes.plot(epochs[part], values[part], label=label, lw=1.2, **look)
                band = (values - margins)[part], (values + margins)[part]
                axes.fill_between(epochs[part], *band, color=look["color"], alpha=0.12, lw=0)
                axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    whole.set(xlabel="epoch", ylabel="top-1 (%)", title=f"depth {deepest}")
    end.set(xlabel="epoch", title="the last epochs")
    _finish(figure, (whole, end), folder / f"curves-{stem}.png")
    yield "Accuracy by epoch", f"curves-{stem}.png"


def _finish(figure: Any, in_percent: Sequence[Any], path: Path) -> None:
    in_percent[0].legend()
    for axes in in_percent:  # an interval from few seeds may reach past 0 or 100
        axes.set_ylim(np.clip(axes.get_ylim(), 0, 100))
    save(figure, path)


def _with_margins(estimates: Sequence[Any]) -> tuple[list[float], list[float]]:
    return [estimate.value for estimate in estimates], [estimate.margin for estimate in estimates]
