"""Train a grid of wirings, depths and seeds, and measure the effect of folding.

examples:
  foldnet study folding --data my_photos/ --plan
  foldnet study folding --data my_photos/ --folds 1 3 --depths 12 --seeds 5
"""

import argparse
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial

from timm_foldnet.cli import arguments
from timm_foldnet.cli.study import common
from timm_foldnet.errors import FoldNetError
from timm_foldnet.progress import say
from timm_foldnet.studies import folder as store
from timm_foldnet.studies.folding.design import FIXED, PRESETS, crossed, estimate, trials
from timm_foldnet.studies.statistics import FEWEST_SAMPLES


def _skips(text: str) -> tuple[str, tuple[int, ...]]:
    """A custom wiring's name, which may be empty, and its skips."""
    name, _, numbers = text.rpartition("=")
    if "=" in text and not re.fullmatch(r"[^\W_][\w.+-]{0,29}", name):
        raise argparse.ArgumentTypeError(f"{name!r} is no name. Use one word of up to 30 letters, digits and _ . + -")
    return name, tuple(map(arguments.whole, re.split(r"[\s,]+", numbers.strip("[]() ,"))))


def _names(wirings: list[tuple[str, tuple[int, ...]]]) -> dict[str, Sequence[int]]:
    names: dict[str, Sequence[int]] = {}
    for name, skips in dict.fromkeys(wiring for wiring in wirings if wiring[0]):
        if name in names or skips in names.values():
            raise FoldNetError(
                f"--skips repeats the name or the wiring of {name}. Give each wiring one name of its own"
            )
        names[name] = skips
    return names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_arguments(parser, list(PRESETS))
    add = parser.add_argument
    add("--folds", **common.NUMBERS, metavar="D", help="folding lengths; gains are measured over 1")
    add("--depths", **common.NUMBERS, metavar="N")
    add("--widths", **common.NUMBERS, metavar="H")
    add(
        "--skips",
        nargs="+",
        type=_skips,
        default=[],
        metavar="[NAME=]0,0,1",
        help="custom wirings to add, each with d = 1",
    )
    add("--block", metavar="NAME", help="conv (the default), attention, mlp, or one that --import registers")
    add("--seeds", type=arguments.positive, metavar="N", help="runs of each model")


def run(args: argparse.Namespace) -> None:
    queue, (source, design) = common.queue_options(args), PRESETS[args.preset]
    shapes = list(design.shapes)
    if args.depths:
        shapes = [*crossed(args.folds or list(dict.fromkeys(fold for fold, _ in shapes)), args.depths)]
    elif args.folds:  # a folding length that the preset lacks takes the depths of d = 1
        own = {fold: [n for d, n in shapes if d == fold] or [n for d, n in shapes if d == 1] for fold in args.folds}
        shapes = [(fold, depth) for fold, depths in own.items() for depth in depths]
    shapes += [(wiring, len(skips)) for _, skips in args.skips for wiring in (1, skips)]
    mixups = design.mixups if args.mixup is None else (None,)
    design = common.changed(design, args, "block", "widths", "seeds")
    design = replace(design, shapes=shapes, mixups=mixups, names=_names(args.skips))

    data = common.shared_data(args, args.data or source)
    planned = trials(design, data)
    say(f"study   {data.dataset.name}, recipe {design.recipe}, {design.block} layers, seeds 0 to {design.seeds - 1}")
    if all(cell.wiring != 1 for cell in design.cells()):
        say("note    there is no d = 1 to measure gains over; add 1 to --folds for those")
    if design.seeds < FEWEST_SAMPLES:
        say(f"note    an interval and a verdict take at least {FEWEST_SAMPLES} --seeds")
    say(f"models  {', '.join(cell.run_name(0).removesuffix('-seed0') for cell in design.cells())}")
    grid = asdict(design)
    fixed = {key: grid.pop(key) for key in FIXED}
    claim = partial(store.claim, kind="folding", dataset=data.dataset, fixed=fixed, grid=grid)
    common.run_study(args, queue, planned, claim, partial(estimate, design, data))
