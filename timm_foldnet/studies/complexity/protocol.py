"""The paper's way to choose a run's learning rate: a draw from a range test."""

from dataclasses import replace
from pathlib import Path

from filelock import FileLock

from timm_foldnet.data.dataset import Dataset
from timm_foldnet.files import read_json, write_json
from timm_foldnet.studies import folder as store
from timm_foldnet.studies.complexity.design import Point
from timm_foldnet.training.options import TrainOptions
from timm_foldnet.training.range_test import Sweep
from timm_foldnet.training.recipes import RECIPES
from timm_foldnet.training.run import range_test

RATES = "rates"


def with_drawn_rate(point: Point, options: TrainOptions, dataset: Dataset, folder: Path) -> TrainOptions:
    """The repeats of a setting share one range test, and each draws its own rate from it."""
    path = folder / RATES / f"{point.setting}.json"
    path.parent.mkdir(exist_ok=True)
    with FileLock(path.with_name(f".{point.setting}.lock")):
        if not path.exists():
            sweep = range_test(replace(options, seed=0), dataset)
            write_json(path, {"format_version": store.FORMAT_VERSION, "rates": sweep.rates, "losses": sweep.losses})
    saved = read_json(path, store.FORMAT_VERSION)
    rate = Sweep(saved["rates"], saved["losses"], point.classes).draw(point.repeat)
    recipe = RECIPES[str(options.recipe)]
    return replace(options, lr=rate, muon_lr=(options.muon_lr or recipe.muon_lr) * rate / recipe.lr)
