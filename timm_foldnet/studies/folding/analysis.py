"""What a folding study's results say. Only finished runs enter a figure."""

import math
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

    @property
    def peers(self) -> tuple[int, int, float | None, int]:
        """What it shares with the runs that differ from it in wiring alone."""
        return self.cell.depth, self.cell.width, self.cell.mixup, self.seed


def finished_runs(design: Design, folder: Path) -> list[Run]:
    results = ((cell, seed, store.read_result(folder, cell.run_name(seed))) for cell, seed in design.runs())
    return [
        Run(cell, seed, store.top1(result), store.curve(result))
        for cell, seed, result in results
        if result["status"] == store.FINISHED
    ]


def seed_gains(runs: Sequence[Run], chosen: Callable[[Cell], bool]) -> dict[int, list[float]]:
    """For each seed, the gain of each chosen cell over d = 1 at the same size."""
    baseline = {run.peers: run.top1 for run in runs if run.cell.wiring == 1}
    gains = defaultdict(list)
    for run in runs:
        if run.cell.wiring != 1 and chosen(run.cell) and run.peers in baseline:
            gains[run.seed].append(run.top1 - baseline[run.peers])
    return gains


def effect(runs: Sequence[Run], chosen: Callable[[Cell], bool]) -> tuple[Estimate, int]:
    """The mean gain of the chosen cells, and the number of pairs.

    Pairs with one seed share a baseline or its batches, so each seed counts once, with the mean of its pairs.
    """
    gains = seed_gains(runs, chosen).values()
    return mean([sum(pairs) / len(pairs) for pairs in gains]), sum(map(len, gains))


def against_incoherence(runs: Sequence[Run], controlled: bool) -> tuple[Estimate, float]:
    """Points of top-1 for 0.1 of incoherence, and the correlation; if `controlled`, at equal size and seed.

    The slope is the mean of each seed's own. A seed that lacks a model would measure another line, and is left out.
    """

    def line(own: Sequence[Run]) -> tuple[float, float]:
        groups = [run.peers for run in own] if controlled else None
        return slope([10 * run.cell.incoherence for run in own], [run.top1 for run in own], groups)

    by_seed = defaultdict(list)
    for run in runs:
        by_seed[run.seed].append(run)
    models = len({run.cell for run in runs})
    whole = [own for own in by_seed.values() if len(own) == models]
    slopes = [line(own)[0] for own in whole]
    return mean([value for value in slopes if not math.isnan(value)]), line([run for own in whole for run in own])[1]
