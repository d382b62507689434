"""A folding study's answer and tables."""

from collections.abc import Sequence
from pathlib import Path

from timm_foldnet import paper
from timm_foldnet.progress import escaped
from timm_foldnet.studies import folder as store
from timm_foldnet.studies.folding import plots
from timm_foldnet.studies.folding.analysis import Run, against_incoherence, effect, finished_runs
from timm_foldnet.studies.folding.design import Cell, Design, read_design
from timm_foldnet.studies.reporting import no_verdict, write_report
from timm_foldnet.studies.statistics import FEWEST_SAMPLES, mean, shown
from timm_foldnet.tables import as_text, table

METHOD = (
    "Top-1 is that of the model that each run kept, in percent, and ± gives the 95% interval over seeds, "
    f"from {FEWEST_SAMPLES} seeds on. "
    "The best epoch is the paper's statistic; it is chosen on the images that score it, so it runs high. "
    "A gain is over d = 1 at the same depth and seed. "
    "A true gain as large as the detectable one would show in four of five studies of this size."
)


def report(folder: Path) -> str:
    """Write report.md, the table of runs and the plots from the results there are. Returns the report."""
    study, design = store.read_study(folder), read_design(folder)
    runs, parts = finished_runs(design, folder), [f"The layers are of the kind {as_text(design.block)}. {METHOD}"]
    custom = {cell.label: cell.wiring for cell in design.cells() if not isinstance(cell.wiring, int)}
    if custom:
        parts += [table(["wiring", "skips"], ((label, ",".join(map(str, s))) for label, s in custom.items()))]
    for width, mixup in dict.fromkeys((run.cell.width, run.cell.mixup) for run in runs):
        cells = [cell for cell in design.cells() if (cell.width, cell.mixup) == (width, mixup)]
        own = [run for run in runs if run.cell in cells]
        stem = f"h{width}" + ("" if mixup is None else f"-mixup{mixup:g}")
        heading = f"Width {width}" + ("" if mixup is None else f", Mixup {mixup:g}")
        title = f"Folding study on {escaped(study['data']['name'])}, {heading.lower()}"
        plots.accuracy(cells, own, title, folder / f"accuracy-{stem}.png")
        plots.curves(cells, own, title, folder / f"curves-{stem}.png")
        parts += [f"## {heading}"]
        parts += tables(cells, own, _paper_figures(study["data"]["name"], design)).values()
        parts += [f"![Accuracy by depth and by incoherence](accuracy-{stem}.png)"]
        parts += [f"![Accuracy by epoch](curves-{stem}.png)"]
    rows = {
        cell.run_name(seed): {"wiring": cell.label, "depth": cell.depth, "width": cell.width, "seed": seed}
        | {"incoherence": cell.incoherence}
        for cell, seed in design.runs()
    }
    return write_report(folder, "Folding study", answer(runs), rows, parts)


def answer(runs: Sequence[Run]) -> str:
    """Whether the wirings differ from d = 1, and whether accuracy follows incoherence. Each is one test."""
    gain, pairs = effect(runs, lambda cell: True)
    if not pairs:
        first = "**No verdict on folding:** no finished run has one with d = 1 to be compared with."
    else:
        others = {run.cell.label: run.cell.wiring for run in runs if run.cell.wiring != 1}
        which = as_text(min(others)) if len(others) == 1 else f"the {len(others)} other wirings, on average,"
        change = f"against d = 1, {which} changed top-1 by {gain.text('+.2f')} points"
        if gain.sign is None:
            return no_verdict(change, gain, "seed")
        subject = "Folding" if all(isinstance(wiring, int) for wiring in others.values()) else "Rewiring"
        verdict = {1: "helped", 0: "made no clear difference", -1: "hurt"}[gain.sign]
        first = f"**{subject} {verdict}:** {change} (95% interval over {gain.freedom + 1} seeds)."
    trend = against_incoherence(runs, controlled=True)[0]
    if trend.sign is None or len({run.cell.wiring for run in runs}) < 3:  # with two, it would repeat the gain
        return first
    verdict = {1: "rose", 0: "showed no clear trend", -1: "fell"}[trend.sign]
    return f"{first} At equal depth, accuracy {verdict} with incoherence: {trend.text('+.2f')} points for 0.1 of it."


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
        row.append(effect(runs, cell.__eq__)[0].text("+.2f"))
        return [*row, shown(theirs)] if beside else row

    def of_wiring(label: str | None) -> list[object]:
        gain, pairs = effect(runs, lambda cell: label in (None, cell.label))
        return [label or "all of these", pairs, gain.text("+.2f"), gain.p_text, shown(gain.detectable)]

    def of_fit(controlled: bool) -> list[object]:
        found, correlation = against_incoherence(runs, controlled)
        held = "depth and seed" if controlled else "nothing"
        return [held, shown(correlation, "+.2f"), found.text("+.2f"), found.p_text]

    beside = any((cell.architecture, bool(cell.mixup)) in known for cell in cells)
    header = ["depth", "wiring", "incoherence", "runs", "top-1", "best epoch", "gain", *(["paper"] if beside else [])]
    folded: list[str | None] = list(dict.fromkeys(cell.label for cell in cells if cell.wiring != 1))
    if len(folded) > 1:
        folded.append(None)  # a row for all of them together
    return {
        "cells": table(header, map(of_cell, sorted(cells, key=lambda cell: cell.depth))),
        "effects": table(["over all depths", "pairs", "gain", "p", "detectable"], map(of_wiring, folded)),
        "fits": table(
            ["held fixed", "correlation with incoherence", "points for 0.1 of it", "p"], map(of_fit, (False, True))
        ),
    }
