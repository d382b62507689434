"""Train or fine-tune a model. With no arguments, a short run on handwritten digits.

examples:
  foldnet train --model foldnet3_h128_n16 --pretrained --data my_photos/ --output my_model
  foldnet train --model foldnet2_h64_n16 --data cifar10 --budget 5m
  foldnet train --resume my_model
  foldnet train --config my_model/args.yaml --output another_model
"""

import argparse
import time

from timm_foldnet.api import run_training
from timm_foldnet.cli import arguments
from timm_foldnet.progress import printable
from timm_foldnet.runtime.launcher import is_first_process
from timm_foldnet.training.options import TrainOptions
from timm_foldnet.training.range_test import Sweep

MOST_LOADING_SECONDS = 10.0  # for the imports. A process that is older has done other work


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_options(parser, TrainOptions)


def run(args: argparse.Namespace) -> None:
    loading = min(time.process_time(), MOST_LOADING_SECONDS)
    result = run_training(arguments.options_from(args, TrainOptions), elapsed=loading)
    if not is_first_process():
        return
    if isinstance(result, Sweep):
        print(result.advice)
        return
    scores = result.scores
    low, high = scores.top1_ci95
    score = (
        f"top-1 {scores.top1:.2f}% on {scores.samples:,} {scores.split} images (95% interval {low:.1f}% to {high:.1f}%)"
    )
    if result.finished:
        print(f"Finished: {score}.")
    else:
        print(f"Saved at step {result.step} of {result.steps}, with {score}. Run the same command to continue.")
    if repeats := scores.about_repeats():
        print(repeats)
    print(printable(f"The model is in {result.folder}"))
    if not (args.data or args.resume or args.config):
        print("\nNext, a real dataset:\n  accelerate launch train.py --model foldnet2_h64_n16 --data cifar10")
        print("Outside the checkout, foldnet train takes the same arguments.")
