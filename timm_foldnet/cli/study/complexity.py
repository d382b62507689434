"""Measure how accuracy falls as classes are added, for models of several sizes and kinds."""

import argparse
import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from timm_foldnet.cli import arguments
from timm_foldnet.cli.study import common, report
from timm_foldnet.data.sources import locate, open_dataset
from timm_foldnet.errors import FoldNetError
from timm_foldnet.progress import say
from timm_foldnet.studies import folder as store
from timm_foldnet.studies.complexity import pilot
from timm_foldnet.studies.complexity.design import Design, presets
from timm_foldnet.studies.complexity.networks import parse_series
from timm_foldnet.studies.complexity.orders import Regime
from timm_foldnet.studies.complexity.trials import Study, class_orders, estimate, settled
from timm_foldnet.studies.runner import Sitting, carry_out

_PLAIN_FLAGS = (
    "per_class",
    "min_steps",
    "seed",
    "references",
    "reference_images",
    "max_ambiguity",
    "orders",
    "repeats",
)


class _Paused(Exception):
    """The pilot reached the time limit, or got the signal that is its argument."""


def _regime(text: str) -> Regime:
    total, _, start = re.sub(r"[,_](?=\d{3})", "", text).partition(":")
    return Regime(arguments.positive(total), arguments.positive(start or "2"))


def _count(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([km]?)", re.sub(r"[,_](?=\d{3})", "", text).lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number such as 330000, 330k or 1.5M")
    return round(float(match[1]) * {"": 1, "k": 10**3, "m": 10**6}[match[2]])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_arguments(parser, list(presets()))
    add = parser.add_argument_group("models", "Giving --scale or --compare drops the preset's models.").add_argument
    add("--scale", nargs="+", action="extend", metavar="NAME:KEY=A,B", help="series, such as base_resnet:width=8,16,32")
    add("--compare", nargs="+", action="extend", metavar="NAME", help="architectures, each with any :KEY=VALUE")
    add("--budget", type=_count, metavar="330k", help="parameters to size the compared models to; 0 leaves them")
    add("--repeats", type=arguments.positive, metavar="N", help="each has its own seed and learning rate")
    add("--min-steps", type=arguments.whole, metavar="N", help="repeat a small subset in each epoch, to reach this")
    add("--pilot", action="store_true", help="first search for the class steps, and for where each series ends")
    add = parser.add_argument_group("subsets").add_argument
    add("--classes", nargs="*", type=arguments.positive, metavar="K", help="with no numbers, six steps from 2 to all")
    add("--per-class", type=arguments.positive, metavar="N", help="most images of a class in the growing regime")
    add("--fixed", nargs="*", type=_regime, metavar="TOTAL[:K]", help="fixed totals, each from K classes on; or none")
    add("--orders", type=arguments.positive, metavar="N", help="class orders to repeat everything for (default: 1)")
    add("--seed", type=arguments.whole, metavar="N", help="of the class orders (default: 0)")
    add("--references", nargs="+", metavar="MODEL", help="trained models whose confusions put easy classes first")
    add("--reference-images", type=arguments.positive, metavar="N", help="of each class (default: 50)")
    add("--max-ambiguity", type=arguments.share, metavar="0.1", help="end the order when every class left passes this")


def _design(args: argparse.Namespace) -> tuple[str, Design]:
    source, design = presets()[args.preset]
    if not (source := args.data or source):
        raise FoldNetError("the paper's preset needs ImageNet-21k. Give its folder with --data")
    if args.max_ambiguity and not args.references:
        raise FoldNetError("--max-ambiguity needs --references to measure it")
    design = common.changed(design, args, *_PLAIN_FLAGS)
    if args.scale or args.compare:
        compared = [network for text in args.compare or () for network in parse_series(text)]
        design = replace(design, series=[parse_series(t) for t in args.scale or ()], compared=compared, budget=None)
    if args.fixed is not None:
        design = replace(design, regimes=(Regime(), *{regime.total: regime for regime in args.fixed}.values()))
    steps = (
        () if args.max_ambiguity and args.classes is None else design.steps if args.classes is None else args.classes
    )
    return locate(source), replace(design, steps=steps, budget=design.budget if args.budget is None else args.budget)


def run(args: argparse.Namespace) -> int:
    sitting, folder, (source, design) = common.sitting_from(args), common.output(args), _design(args)
    dataset = open_dataset(source)
    order = class_orders(design, dataset, folder)
    study = Study(settled(design, order), source, dataset, order)
    trials = study.trials()
    if args.pilot and not args.plan:
        study.claim(folder)
        try:
            design = pilot.search(study.design, partial(_pilot_scores, study, folder / "pilot", sitting))
        except _Paused as pause:
            say("The pilot has not finished. Run the same command to continue.")
            return 128 + pause.args[0] if pause.args[0] else 0
        study = replace(study, design=design)
        trials = study.trials()
    design = study.design
    say(f"study   {dataset.name}, recipe {design.recipe}, repeats {design.repeats}, class orders {design.orders}")
    if design.min_steps:
        say(f"steps   at least {design.min_steps} a run (--min-steps): an epoch goes over a small subset several times")
    say(f"classes {', '.join(map(str, design.steps))}; {'; '.join(regime.title for regime in design.regimes)}")
    for network, facts in zip(design.networks(), study.facts.values(), strict=True):
        say(f"model   {network.label}: {facts['parameters']:,} parameters")
    return common.conduct(args, sitting, trials, study.claim, partial(estimate, trials, dataset))


def _pilot_scores(study: Study, folder: Path, sitting: Sitting, design: Design) -> list[float | None]:
    study, sitting = replace(study, design=design), replace(sitting, shard=(0, 1))
    study.claim(folder)
    signal = carry_out(trials := study.trials(), folder, sitting)
    report.written(folder)
    results = [store.read_result(folder, trial.name) for trial in trials]
    if signal or any(result["status"] == store.NOT_RUN for result in results):
        raise _Paused(signal)
    return [store.top1(result) if result["status"] == store.FINISHED else None for result in results]
