"""What the paper's protocols add before and after a run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from timm_foldnet.files import read_json, write_json
from timm_foldnet.models import storage
from timm_foldnet.studies import folder as store
from timm_foldnet.studies.complexity.design import Point
from timm_foldnet.training import hardware, range_test, run_folder
from timm_foldnet.training.evaluation import score_part
from timm_foldnet.training.options import Options
from timm_foldnet.training.plan import make_plan
from timm_foldnet.training.recipes import RECIPES

RATES = "rates"


def with_drawn_rate(point: Point, options: Options, folder: Path) -> Options:
    """The repeats of a setting share one range test, and each draws its own rate from it."""
    run = folder / store.RUNS / point.run_name
    if (run / run_folder.CHECKPOINT).exists():  # a run that has begun keeps its rate
        begun = read_json(run / run_folder.RUN, run_folder.FORMAT_VERSION)["training"]
        return replace(options, overrides=options.overrides | {key: begun[key] for key in ("lr", "muon_lr")})
    path = folder / RATES / f"{point.setting}.json"
    path.parent.mkdir(exist_ok=True)
    with FileLock(path.with_name(f".{point.setting}.lock")):
        if not path.exists():
            sweep = range_test.range_test(replace(options, seed=0))
            sweep.check()  # a sweep that is of no use is not kept
            write_json(path, {"format_version": store.FORMAT_VERSION, "rates": sweep.rates, "losses": sweep.losses})
    saved = read_json(path, store.FORMAT_VERSION)
    rate = range_test.Sweep(saved["rates"], saved["losses"], point.classes).draw(options.seed)
    recipe = RECIPES[str(options.recipe)]
    muon_rate = options.overrides.get("muon_lr", recipe.muon_lr) * rate / recipe.lr
    return replace(options, overrides=options.overrides | {"lr": rate, "muon_lr": muon_rate})


def scored_apart(options: Options, run: Path) -> dict[str, Any]:
    """Early stopping chose its epoch on held-out images, so the score must come from others."""
    plan = make_plan(replace(options, overrides=options.overrides | {"patience": 0}), 1)
    accelerator, part = hardware.start("float32", options.threads), plan.monitor
    scores = score_part(storage.create(str(run), True), part.split, part.rows, plan.preprocessing, accelerator)
    return {"top1": scores.summary()["top1"], "split": part.name}
