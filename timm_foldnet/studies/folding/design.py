"""What a folding study trains: a grid of wirings, depths, widths and seeds."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from timm_foldnet import paper
from timm_foldnet.graph.wiring import skip_sources
from timm_foldnet.models import storage
from timm_foldnet.models.config import wiring_incoherence
from timm_foldnet.studies.folder import read_study
from timm_foldnet.studies.runner import Trial, check_count
from timm_foldnet.training.jobs import QueueOptions, SharedData
from timm_foldnet.training.options import TrainOptions

PROBE_DEPTH = 6


@dataclass(frozen=True)
class Cell:
    """One model under one condition. `wiring` is a folding length, or the skip source of each layer."""

    wiring: int | tuple[int, ...]
    depth: int
    width: int
    mixup: float | None
    name: str | None = field(default=None, compare=False)  # of a custom wiring

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.wiring).encode()).hexdigest()[:6]

    @property
    def label(self) -> str:
        return f"d = {self.wiring}" if isinstance(self.wiring, int) else self.name or f"custom {self.digest}"

    @property
    def architecture(self) -> str:
        return f"foldnet{self.wiring if isinstance(self.wiring, int) else 1}_h{self.width}_n{self.depth}"

    @property
    def incoherence(self) -> float:
        skips = skip_sources(self.wiring, self.depth) if isinstance(self.wiring, int) else self.wiring
        return wiring_incoherence(tuple(skips))

    def run_name(self, seed: int) -> str:
        """It leaves out a wiring's name, so that renaming one keeps its runs."""
        custom = "" if isinstance(self.wiring, int) else f"-custom{self.digest}"
        return f"{self.architecture}{custom}{'' if self.mixup is None else f'-mixup{self.mixup:g}'}-seed{seed}"


@dataclass(frozen=True)
class Design:
    # A study's folder holds these fixed.
    recipe: str = "fast"
    overrides: dict[str, Any] = field(default_factory=dict)
    block: str = "conv"
    img_size: int | None = None
    holdout: float | None = None
    # These may change when it resumes, to add seeds or models.
    shapes: Sequence[tuple[int | Sequence[int], int]] = ()  # pairs of wiring and depth
    widths: Sequence[int] = (64,)
    mixups: Sequence[float | None] = (None,)
    seeds: int = 3
    names: dict[str, Sequence[int]] = field(default_factory=dict)  # of custom wirings

    def cells(self) -> list[Cell]:
        shapes = [(wiring if isinstance(wiring, int) else tuple(wiring), depth) for wiring, depth in self.shapes]
        names: dict[object, str] = {tuple(skips): name for name, skips in self.names.items()}
        grid = product(self.widths, self.mixups, shapes)
        found = (Cell(wiring, depth, width, mixup, names.get(wiring)) for width, mixup, (wiring, depth) in grid)
        return list(dict.fromkeys(found))

    def runs(self) -> Iterator[tuple[Cell, int]]:
        """Seed by seed, so that a study stopped early has whole pairs."""
        cells = self.cells()
        return ((cell, seed) for seed in range(self.seeds) for cell in cells)


FIXED = ("recipe", "overrides", "block", "img_size", "holdout")


def read_design(folder: Path) -> Design:
    study = read_study(folder)
    return Design(**study["fixed"], **study["grid"])


def crossed(folds: Sequence[int], depths: Sequence[int]) -> list[tuple[int, int]]:
    return [(fold, depth) for depth in depths for fold in folds]


# Each preset's dataset and design. 12 and 24 layers are whole folding blocks for every d.
PRESETS = {
    "cpu": ("cifar10", Design(overrides={"epochs": 8}, shapes=crossed(list(paper.TABLE_1_DEPTHS), (12, 24)), seeds=5)),
    **{
        name: (
            grid.data,
            Design(
                "paper", grid.overrides, shapes=grid.shapes, widths=grid.widths, mixups=grid.mixups, seeds=grid.seeds
            ),
        )
        for name, grid in paper.EXPERIMENTS.items()
    },
}


def _options(design: Design, cell: Cell) -> TrainOptions:
    kwargs: dict[str, Any] = {} if isinstance(cell.wiring, int) else {"skips": list(cell.wiring)}
    kwargs |= {} if design.block == "conv" else {"block": design.block}
    overrides: dict[str, Any] = design.overrides | ({} if cell.mixup is None else {"mixup": cell.mixup})
    return TrainOptions(
        cell.architecture,
        model_kwargs=kwargs,
        recipe=design.recipe,
        img_size=design.img_size,
        holdout=design.holdout,
        **overrides,
    )


def trials(design: Design, data: SharedData) -> list[Trial]:
    """Runs with one seed start from the same weights and see the same batches."""
    check_count(design.seeds * len(design.cells()))
    options = {cell: _options(design, cell) for cell in design.cells()}
    for cell in options:  # refuse a bad size before any training
        storage.create_on_meta(cell.architecture, **options[cell].model_kwargs or {})
    return [Trial(cell.run_name(seed), replace(options[cell], seed=seed), data) for cell, seed in design.runs()]


def estimate(design: Design, data: SharedData, queue: QueueOptions) -> dict[str, float]:
    """Seconds for each run. Time follows depth, so one shallow model of each width is timed."""

    @cache
    def layer_seconds(width: int) -> float:
        trial = Trial("", _options(design, Cell(2, PROBE_DEPTH, width, None)), data)
        with trial.for_timing(queue) as trainer:
            return trainer.settings.recipe.epochs * trainer.epoch_seconds(trainer.image_seconds()) / PROBE_DEPTH

    return {cell.run_name(seed): cell.depth * layer_seconds(cell.width) for cell, seed in design.runs()}
