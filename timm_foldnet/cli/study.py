"""Run a study of wiring or of capacity, and report on it."""

import argparse
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from timm_foldnet.cli import arguments, train
from timm_foldnet.data.sources import locate, open_dataset
from timm_foldnet.errors import FoldNetError
from timm_foldnet.models.config import BLOCKS
from timm_foldnet.progress import duration, say
from timm_foldnet.studies import folder as store
from timm_foldnet.studies.folding import design as folding_design
from timm_foldnet.studies.runner import Sitting, Trial, carry_out
from timm_foldnet.training import hardware
from timm_foldnet.training.recipes import RECIPES


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 0 to N - 1")
    return int(match[1]), int(match[2])


def _skips(text: str) -> tuple[int, ...]:
    return tuple(map(arguments.whole, re.split(r"[\s,]+", text.strip("[]() ,"))))


def _add_common(parser: argparse.ArgumentParser, presets: Sequence[str]) -> None:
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    commands = {}
    for action in (folding, report):
        summary = action.__doc__
        commands[action] = actions.add_parser(action.__name__, help=summary, description=summary, allow_abbrev=False)
        commands[action].set_defaults(action=action)

    _add_common(commands[folding], list(folding_design.PRESETS))
    add, numbers = commands[folding].add_argument, dict[str, Any](nargs="+", type=arguments.positive)
    add("--folds", **numbers, metavar="D", help="folding lengths; gains are measured over 1")
    add("--depths", **numbers, metavar="N")
    add("--widths", **numbers, metavar="H")
    add(
        "--skips",
        nargs="+",
        type=_skips,
        default=[],
        metavar="0,0,1",
        help="custom wirings to add, each with its d = 1",
    )
    add("--block", choices=BLOCKS, help="the kind of layer (default: conv)")
    add("--seeds", type=arguments.positive, metavar="N", help="runs of each model")
    add("--holdout", type=arguments.share, metavar="0.1", help="score on this share of the training images")
    train.add_recipe(commands[folding])

    commands[report].add_argument("folder", type=Path, metavar="DIR", help="a study's folder")
    commands[report].add_argument("others", nargs="*", type=Path, metavar="SHARD", help="folders to collect into it")


def run(args: argparse.Namespace) -> int | None:
    return args.action(args)


def _given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name)) is not None}


def folding(args: argparse.Namespace) -> int:
    """Train a grid of wirings, depths and seeds, and measure the effect of folding."""
    source, design = folding_design.PRESETS[args.preset]
    source, shapes = locate(args.data or source), list(design.shapes)
    if args.depths:
        shapes = folding_design.crossed(args.folds or list(dict.fromkeys(fold for fold, _ in shapes)), args.depths)
    elif args.folds:  # a folding length that the preset lacks takes the depths of d = 1
        own = {fold: [n for d, n in shapes if d == fold] or [n for d, n in shapes if d == 1] for fold in args.folds}
        shapes = [(fold, depth) for fold, depths in own.items() for depth in depths]
    shapes += [(wiring, len(skips)) for skips in args.skips for wiring in (1, skips)]
    overrides = design.overrides if args.recipe in (None, design.recipe) else {}
    changes = _given(args, "recipe", "block", "img_size", "holdout", "widths", "seeds")
    changes |= {"mixups": (None,)} if args.mixup is not None else {}
    design = replace(design, **changes, shapes=shapes, overrides=overrides | train.overrides_from(args))

    trials, data = folding_design.trials(design, source), store.identity(open_dataset(source))
    say(f"study   {len(design.cells())} models x {design.seeds} seeds on {data['name']}, recipe {design.recipe}")
    say(f"models  {', '.join(cell.run_name(0).removesuffix('-seed0') for cell in design.cells())}")
    settings = asdict(design)
    fixed = {key: settings.pop(key) for key in folding_design.FIXED}

    def claim(folder: Path) -> None:
        store.claim(folder, "folding", data, fixed, settings)

    return _carry_out(args, trials, claim, lambda accelerator: folding_design.estimate(design, source, accelerator))


def _carry_out(
    args: argparse.Namespace,
    trials: list[Trial],
    claim: Callable[[Path], None],
    estimate: Callable[[Any], dict[str, float]],
) -> int:
    folder = args.output or Path("runs", f"{args.action.__name__}-{args.preset}")
    sitting = Sitting(args.jobs, args.shard, args.time_limit, args.amp_dtype)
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
    print(_report(folder))
    left = [store.read_result(folder, trial.name)["status"] for trial in sitting.pending(trials, folder)]
    if store.FAILED in left and not signal:
        raise FoldNetError(f"{left.count(store.FAILED)} runs failed; the report has the causes. Run it again to retry")
    say(f"{len(left):,} runs are left. Run the same command to continue." if left else f"The report is in {folder}")
    return 128 + signal if signal else 0


def report(args: argparse.Namespace) -> None:
    """Write a study's tables and plots from its results, after collecting any shards."""
    store.collect(args.folder, args.others)
    print(_report(args.folder))


def _report(folder: Path) -> str:
    from timm_foldnet.studies.folding.report import report

    return report(folder)
