"""Measure how accuracy falls as classes are added, for models of several sizes and kinds.

examples:
  foldnet study complexity --data my_photos/ --classes --fixed --plan
  foldnet study complexity --data my_photos/ --scale base_resnet:width=8,16,32 --classes 2 5 10 --fixed
"""

import argparse
import re
from dataclasses import replace
from functools import partial

from timm_foldnet.cli import arguments
from timm_foldnet.cli.study import common
from timm_foldnet.data.subsets import without
from timm_foldnet.errors import FoldNetError
from timm_foldnet.progress import say
from timm_foldnet.studies.complexity import pilot
from timm_foldnet.studies.complexity.design import Design, presets
from timm_foldnet.studies.complexity.networks import parse_series
from timm_foldnet.studies.complexity.orders import Regime
from timm_foldnet.studies.complexity.trials import Study, class_orders, estimate, set_aside, settled
from timm_foldnet.studies.statistics import FEWEST_SAMPLES

_PLAIN_FLAGS = (
    "per_class",
    "min_per_class",
    "min_steps",
    "seed",
    "references",
    "reference_images",
    "max_ambiguity",
    "orders",
    "repeats",
)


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
    add("--budget", type=_count, metavar="N", help="parameters to size the compared models to, such as 330k")
    add("--repeats", type=arguments.positive, metavar="N", help="each has its own seed and learning rate")
    add("--min-steps", type=arguments.whole, metavar="N", help="repeat a small subset in each epoch, to reach this")
    add("--pilot", action="store_true", help="first search for the class steps, and for where each series ends")
    add = parser.add_argument_group("subsets").add_argument
    add("--classes", nargs="*", type=arguments.positive, metavar="K", help="with no numbers, six steps from 2 to all")
    add("--per-class", type=arguments.positive, metavar="N", help="most images of a class in the growing regime")
    add("--min-per-class", type=arguments.positive, metavar="N", help="leave out classes with fewer training images")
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
    if args.classes is not None or args.max_ambiguity:  # a limit ends the order at an unknown class
        design = replace(design, steps=args.classes or ())
    return source, design if args.budget is None else replace(design, budget=args.budget)


def run(args: argparse.Namespace) -> None:
    queue, folder, (source, design) = common.queue_options(args), common.output(args), _design(args)
    data = common.shared_data(args, source)
    aside = set_aside(design, data.dataset)
    order = class_orders(design, dataset := without(data.dataset, aside), folder)
    if args.fixed is None:  # a preset's total that starts past the user's classes is no error of theirs
        most = max(design.steps, default=len(order[0]))
        design = replace(design, regimes=[regime for regime in design.regimes if regime.start <= most])
    study = Study(settled(design, order), data, order, aside)
    trials = study.trials()
    if args.pilot and not args.plan:
        study.claim(folder)
        say("pilot   these runs, scored on other held-out images, replace the class steps and may shorten each series")
        try:
            design = pilot.search(study.design, partial(pilot.trained, study, folder / "pilot", queue))
        except pilot.Paused:
            say("The pilot has not finished. Run the same command to continue.")
            return
        study = replace(study, design=design)
        trials = study.trials()
    design = study.design
    say(f"study   {dataset.name}, recipe {design.recipe}, repeats {design.repeats}, class orders {design.orders}")
    if design.min_steps:
        say(f"steps   an epoch goes over a small subset several times, for about {design.min_steps} (--min-steps)")
    say(f"classes {', '.join(map(str, design.steps))}; {'; '.join(regime.title for regime in design.regimes)}")
    scored = [trial.facts["scored"] for trial in trials]
    say(f"scores  on {min(scored):,} to {max(scored):,} {dataset.scored_on} images")
    for network, facts in zip(design.networks(), study.facts.values(), strict=True):
        say(f"model   {network.label}: {facts['parameters']:,} parameters")
    if max(design.repeats, design.orders) < FEWEST_SAMPLES:
        say(f"note    an interval and a verdict take at least {FEWEST_SAMPLES} --repeats")
    if len(design.compared) > 1 and not design.budget:
        say("note    the compared models keep their own sizes; --budget makes them equal")
    if args.pilot and args.plan:
        say("note    this leaves out the pilot, which would choose other class steps and may shorten each series")
    common.run_study(args, queue, trials, study.claim, partial(estimate, trials))
