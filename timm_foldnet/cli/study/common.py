"""The flags and the course of events that the studies share."""

import argparse
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from timm_foldnet.cli import arguments, train
from timm_foldnet.cli.study import report
from timm_foldnet.data.sources import locate
from timm_foldnet.errors import FoldNetError
from timm_foldnet.progress import duration, say
from timm_foldnet.studies import folder as store
from timm_foldnet.studies.runner import Sitting, Trial, carry_out
from timm_foldnet.training import hardware
from timm_foldnet.training.options import Options
from timm_foldnet.training.recipes import RECIPES

NUMBERS: dict[str, Any] = {"nargs": "+", "type": arguments.positive}


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N - 1")
    return int(match[1]), int(match[2])


def add_arguments(parser: argparse.ArgumentParser, presets: Sequence[str]) -> None:
    add = parser.add_argument
    add("--preset", choices=presets, default="cpu", help="the design that other flags change (default: cpu)")
    add("--data", metavar="SOURCE", help=f"{arguments.DATA_HELP} (default: the preset's)")
    add("--output", type=Path, metavar="DIR", help="the study's folder; the same command resumes (default: in runs/)")
    add("--plan", action="store_true", help="print the plan and its estimated cost, and train nothing")
    add("--time-limit", type=arguments.seconds, metavar="9m", help="save and stop after this long")
    add("--jobs", type=arguments.positive, metavar="N", help="runs at a time (default: one a core, or one on a GPU)")
    add("--shard", type=_shard, default=(0, 1), metavar="I/N", help="do every Nth run, from the Ith; I counts from 0")
    add("--amp-dtype", choices=("auto", *arguments.PRECISIONS), default="auto")
    add("--img-size", type=arguments.positive, metavar="N", help="default: the preset's, else the images' own")
    add("--recipe", choices=[name for name in RECIPES if name != "finetune"], help="default: the preset's")
    add("--holdout", type=arguments.share, metavar="0.1", help="score on this share of the training images")
    arguments.add_columns(parser)
    train.add_recipe(parser)


def changed(design: Any, args: argparse.Namespace, *names: str) -> Any:
    """The preset's design under the shared flags and the named ones. Its overrides belong to its own recipe."""
    given = {n: value for n in ("recipe", "img_size", "holdout", *names) if (value := getattr(args, n)) is not None}
    own = design.overrides if args.recipe in (None, design.recipe) else {}
    return replace(design, **given, overrides=own | train.overrides_from(args))


def data_options(args: argparse.Namespace, source: str) -> Options:
    """What all runs share: the data, opened."""
    options = Options(data=locate(source), input_key=args.input_key, target_key=args.target_key)
    return replace(options, dataset=options.opened())


def output(args: argparse.Namespace) -> Path:
    return args.output or Path("runs", f"{args.kind}-{args.preset}")


def sitting_from(args: argparse.Namespace) -> Sitting:
    deadline = None if args.time_limit is None else time.time() + args.time_limit
    return Sitting(args.jobs, args.shard, deadline, args.amp_dtype)


def conduct(
    args: argparse.Namespace,
    sitting: Sitting,
    trials: list[Trial],
    claim: Callable[[Path], None],
    estimate: Callable[[Any], dict[str, float]],
) -> int:
    folder = output(args)
    if not args.plan:
        claim(folder)
    pending = sitting.pending(trials, folder)
    say(f"output  {folder}: {len(trials):,} runs, {len(pending):,} to do" + " in this shard" * (args.shard[1] > 1))
    if pending:
        jobs, threads = sitting.processes(len(pending))
        accelerator = hardware.start(hardware.choose_precision(args.amp_dtype), threads)
        seconds = estimate(accelerator)
        cost = duration(sum(seconds[trial.name] for trial in pending) / jobs)
        say(f"cost    about {cost}, as {jobs} job{'s' * (jobs > 1)} on {hardware.describe(accelerator)}")
    if args.plan:
        return 0
    signal = carry_out(trials, folder, sitting)
    text = report.written(folder)
    if not signal:
        print(text)
    left = [store.read_result(folder, trial.name)["status"] for trial in sitting.pending(trials, folder)]
    if store.FAILED in left and not signal:
        raise FoldNetError(f"{left.count(store.FAILED)} runs failed; the report has the causes. Run it again to retry")
    say(f"{len(left):,} runs are left. Run the same command to continue." if left else f"The report is in {folder}")
    return 128 + signal if signal else 0
