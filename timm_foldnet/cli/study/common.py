"""Arguments and main loop shared by the study commands."""

import argparse
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from timm_foldnet.cli import arguments
from timm_foldnet.cli.study import report
from timm_foldnet.data.sources import locate
from timm_foldnet.errors import FoldNetError
from timm_foldnet.options import DATA_HELP, PRECISIONS, DataOptions
from timm_foldnet.progress import duration, say
from timm_foldnet.studies import folder as store
from timm_foldnet.studies.runner import Trial, pending, run_trials
from timm_foldnet.terminal import show
from timm_foldnet.training.jobs import QueueOptions, SharedData
from timm_foldnet.training.recipes import RECIPES, Recipe

NUMBERS: dict[str, Any] = {"nargs": "+", "type": arguments.positive}


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N - 1")
    return int(match[1]), int(match[2])


def add_arguments(parser: argparse.ArgumentParser, presets: Sequence[str]) -> None:
    add = parser.add_argument
    add("--preset", choices=presets, default="cpu", help="the design that other flags change (default: cpu)")
    add("--data", metavar="SOURCE", help=f"{DATA_HELP} (default: the preset's)")
    add("--output", type=Path, metavar="DIR", help="the study's folder; the same command resumes (default: in runs/)")
    add("--plan", action="store_true", help="print the plan and its estimated cost, and train nothing")
    add("--time-limit", type=arguments.seconds, metavar="9m", help="save and stop after this long")
    add("--jobs", type=arguments.positive, metavar="N", help="runs at a time (default: one a core, or one on a GPU)")
    add("--shard", type=_shard, default=(0, 1), metavar="I/N", help="do every Nth run, from the Ith; I counts from 0")
    add("--amp-dtype", choices=("auto", *PRECISIONS), default="auto")
    add("--img-size", type=arguments.positive, metavar="N", help="default: the preset's, else the images' own")
    add("--recipe", choices=[name for name in RECIPES if name != "finetune"], help="default: the preset's")
    add("--holdout", type=arguments.share, metavar="0.1", help="score on this share of the training images")
    arguments.add_options(parser, DataOptions)
    arguments.add_options(parser, Recipe, leave_out=["head_only", "fit_head", "calibrate"])


def changed(design: Any, args: argparse.Namespace, *names: str) -> Any:
    """The preset's design under the shared flags and the named ones. Its overrides belong to its own recipe."""
    given = {n: value for n in ("recipe", "img_size", "holdout", *names) if (value := getattr(args, n)) is not None}
    own = design.overrides if args.recipe in (None, design.recipe) else {}
    return replace(design, **given, overrides=own | arguments.options_from(args, Recipe).given())


def shared_data(args: argparse.Namespace, source: str) -> SharedData:
    return SharedData(locate(source), arguments.options_from(args, DataOptions))


def output(args: argparse.Namespace) -> Path:
    return args.output or Path("runs", f"{args.kind}-{args.preset}")


def queue_options(args: argparse.Namespace) -> QueueOptions:
    deadline = None if args.time_limit is None else time.time() + args.time_limit
    return QueueOptions(args.jobs, None, args.shard, deadline, args.amp_dtype)


def run_study(
    args: argparse.Namespace,
    queue: QueueOptions,
    trials: list[Trial],
    claim: Callable[[Path], None],
    estimate: Callable[[QueueOptions], dict[str, float]],
) -> None:
    folder = output(args)
    if not args.plan:
        claim(folder)
    to_do = pending(trials, folder, queue)
    say(
        f"output  {folder}: {len(trials):,} runs, {len(to_do):,} to do"
        + (" in this shard" if args.shard[1] > 1 else "")
    )
    if to_do:
        fitted = queue.fitted(len(to_do))
        seconds, jobs = estimate(fitted), fitted.processes or 1
        cost = duration(sum(seconds[trial.name] for trial in to_do) / jobs)
        say(f"cost    about {cost}, as {jobs} job{'s' * (jobs > 1)} on this machine, plus start-up")
    if args.plan:
        return
    try:
        run_trials(trials, folder, queue)
    finally:
        text = report.written(folder)
    show(text)
    left = [store.read_result(folder, trial.name)["status"] for trial in pending(trials, folder, queue)]
    if store.FAILED in left:
        raise FoldNetError(f"{left.count(store.FAILED)} runs failed; the report has the causes. Run it again to retry")
    say(f"{len(left):,} runs are left. Run the same command to continue." if left else f"The report is in {folder}")
