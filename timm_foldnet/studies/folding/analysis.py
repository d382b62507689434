"""What a folding study's results say. Only finished runs enter a figure."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from timm_foldnet.studies import folder as store
from timm_foldnet.studies.folding.design import Cell, Design
from timm_foldnet.studies.statistics import Estimate, mean, slope


@dataclass(frozen=True)
class Run:
    cell: Cell
    seed: int
    top1: float  # of the saved model
    curve: list[float]  # top-1 after each epoch


def finished_runs(design: Design, folder: Path) -> list[Run]:
    results = ((cell, seed, store.read_result(folder, cell.run_name(seed))) for cell, seed in design.runs())
    return [
        Run(cell, seed, store.top1(result), store.curve(result))
        for cell, seed, result in results
        if result["status"] == store.FINISHED
    ]


def effect(runs: Sequence[Run], chosen: Callable[[Cell], bool]) -> tuple[Estimate, int]:
    """The gain of the chosen cells over d = 1 at the same depth and seed, and the number of pairs.

    Pairs with one seed share a baseline or its batches, so each seed counts once, with the mean of its pairs.
    """
    baseline = {(run.cell.depth, run.seed): run.top1 for run in runs if run.cell.wiring == 1}
    gains = defaultdict(list)
    for run in runs:
        if run.cell.wiring != 1 and chosen(run.cell) and (run.cell.depth, run.seed) in baseline:
            gains[run.seed].append(run.top1 - baseline[run.cell.depth, run.seed])
    return mean([sum(pairs) / len(pairs) for pairs in gains.values()]), sum(map(len, gains.values()))


def against_incoherence(runs: Sequence[Run], controlled: bool) -> tuple[Estimate, float]:
    """Points of top-1 for 0.1 of incoherence, and the correlation; if `controlled`, at equal depth and seed."""
    controls = [[(run.cell.depth, run.seed) for run in runs]] if controlled else []
    return slope([10 * run.cell.incoherence for run in runs], [run.top1 for run in runs], *controls)
