"""Train or fine-tune a model. With no arguments, a short run on handwritten digits."""

import argparse
import shlex
from dataclasses import fields
from pathlib import Path
from typing import Any

from timm.utils import ParseKwargs

from timm_foldnet.cli import arguments
from timm_foldnet.files import check_target
from timm_foldnet.training.options import Options
from timm_foldnet.training.recipes import RECIPES, Recipe, flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    switch = argparse.BooleanOptionalAction
    add = parser.add_argument
    add("--model", help="a timm name, a folder or hf-hub:OWNER/REPO (default: foldnet2_h64_n16)")
    add("--data", "--data-dir", metavar="SOURCE", help=f"{arguments.DATA_HELP} (default: digits)")
    add("--recipe", choices=RECIPES, help="default: fast, or finetune with trained weights")
    add("--pretrained", action="store_true", help="start from the model's trained weights")
    add("--seed", type=arguments.whole, metavar="N", help="default: 42")
    add("--output", type=Path, metavar="DIR", help="the run folder; the same command resumes it (default: in runs/)")
    add("--time-limit", type=arguments.seconds, metavar="9m", help="save and stop after this long")

    add("--lr-range-test", nargs="?", const=True, metavar="PLOT", help="find a learning rate, and train nothing")
    add("--push-to-hub", metavar="OWNER/REPO", help="publish the finished model")
    add("--private", action="store_true", help="make that repo private")

    group = parser.add_argument_group("model and data")
    add = group.add_argument
    add("--model-kwargs", nargs="+", action=ParseKwargs, metavar="KEY=VALUE", help="for timm.create_model")
    add("--img-size", type=arguments.positive, metavar="N", help="default: the weights' own, else the images'")
    add("--in-chans", type=int, choices=(1, 3), help="1 for greyscale")
    add("--holdout", type=arguments.share, metavar="0.1", help="evaluate on this share of the training images")
    arguments.add_columns(group)

    add_recipe(parser)

    group = parser.add_argument_group("execution", "These may change when a run resumes.")
    add = group.add_argument
    add("--amp-dtype", choices=("auto", *arguments.PRECISIONS), help="default: bfloat16 where the hardware has it")
    add("--grad-checkpointing", action=switch, help="default: when the batch would not fit")
    add("--stream", action=switch, help="decode images as they are needed (default: for large sets)")
    add("-j", "--workers", type=arguments.whole, metavar="N", help="processes that decode or RandAugment")
    add("--checkpoint-interval", type=arguments.seconds, metavar="2m", help="time between saves within an epoch")
    add("--log-with", nargs="+", metavar="TRACKER", help="Accelerate trackers, such as tensorboard")
    arguments.add_speed(group)


def add_recipe(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("recipe", "Each overrides the chosen recipe. Defaults shown are those of fast.")
    for option in fields(Recipe):
        kind: dict[str, Any] = {"type": option.type, "metavar": "N" if option.type is int else "X"}
        if option.type is bool:
            kind = {"action": argparse.BooleanOptionalAction}
        elif option.type is str:
            kind = {"choices": option.metadata["choices"] or None}
        short = ["-b"] if option.name == "batch_size" else []
        group.add_argument(*short, flag(option.name), help=f"{option.metadata['help']} ({option.default})", **kind)


def _given(args: argparse.Namespace, kind: Any) -> dict[str, Any]:
    return {f.name: value for f in fields(kind) if (value := getattr(args, f.name, None)) is not None}


def overrides_from(args: argparse.Namespace) -> dict[str, Any]:
    return _given(args, Recipe)


def options_from(args: argparse.Namespace) -> Options:
    return Options(**_given(args, Options), overrides=overrides_from(args), command=shlex.join(["foldnet", *args.argv]))


def _range_test(options: Options, plot: Path | None) -> int:
    from timm_foldnet.figures import FORMATS
    from timm_foldnet.runtime import machine
    from timm_foldnet.training import range_test

    if plot:
        check_target(plot, FORMATS)
    sweep = range_test.range_test(options)
    if not machine.is_first_process():
        return 0
    if plot and sweep.losses:
        range_test.plot(sweep, plot)
    sweep.check()
    if sweep.still_falling:
        print(f"The loss was still falling at {sweep.rates[-1]:.3g}. Run the test again with that as --lr.")
    else:
        lowest = sweep.divergence / range_test.SPAN
        print(f"The loss levels off at {sweep.divergence:.3g}. Choose an --lr from {lowest:.3g} up to that.")
    return 0


def run(args: argparse.Namespace) -> int:
    from timm_foldnet.training.evaluation import wilson_interval
    from timm_foldnet.training.run import train

    if args.lr_range_test:
        return _range_test(options_from(args), None if args.lr_range_test is True else Path(args.lr_range_test))
    if args.push_to_hub:
        from timm_foldnet.zoo import remote

        remote.check_access(args.push_to_hub)  # before the training, not after it
    outcome = train(options_from(args))
    if outcome.is_main_process and not outcome.finished:
        print(f"Saved at step {outcome.step} of {outcome.steps}. Run the same command to continue.")
    elif outcome.is_main_process:
        last = outcome.kept
        top1, count = last["eval_top1"], last["eval_samples"]
        low, high = wilson_interval(round(top1 * count / 100), count)
        print(
            f"Finished: top-1 {top1:.2f}% on {count:,} {outcome.split} images (95% interval {low:.1%} to {high:.1%})."
        )
        print(f"The model is in {outcome.folder}")
        if args.push_to_hub:
            print(remote.push(outcome.folder, args.push_to_hub, args.private))
        if args.data is None:
            print("\nNext, a real dataset:\n  accelerate launch train.py --model foldnet2_h64_n16 --data cifar10")
            print("Outside the checkout, foldnet train takes the same arguments.")
    return 128 + outcome.signal if outcome.signal and not outcome.finished else 0
