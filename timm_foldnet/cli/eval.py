"""Measure a trained model's accuracy on a dataset.

examples:
  foldnet eval --model foldnet2_h64_n16 --data cifar10
  foldnet eval --model my_model --data my_photos/ --report my_report
"""

import argparse
import json
from pathlib import Path

from timm_foldnet.cli import arguments
from timm_foldnet.inference.evaluation import REPORT, EvalOptions, evaluate
from timm_foldnet.progress import printable
from timm_foldnet.runtime.launcher import is_first_process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_options(parser, EvalOptions)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    scores, dataset = evaluate(arguments.options_from(args, EvalOptions))
    if not is_first_process():
        return
    if args.json:
        print(json.dumps({"model": args.model, "data": dataset, **scores.to_dict(bool(args.per_class))}))
        return
    low, high = scores.top1_ci95
    print(printable(f"{args.model} on {dataset} ({scores.split}, {scores.samples:,} images)"))
    print(f"top-1  {scores.top1:.2f}%  (95% interval {low:.2f} to {high:.2f})")
    if abs(scores.balanced_top1 - scores.top1) > 0.005:
        print(f"       {scores.balanced_top1:.2f}%  with every class counted equally")
    if scores.top5_can_miss():
        print(f"top-5  {scores.top5:.2f}%")
    print(f"loss   {scores.loss:.4f}")
    print(f"ECE    {scores.ece:.2f}%  (the mean gap between confidence and accuracy)")
    for name, row in scores.per_class.items() if args.per_class else ():
        print(printable(f"{row['top1']:6.2f}% of {row['samples']:<6} {name}"))
    if repeats := scores.about_repeats():
        print(repeats)
    if args.report:
        print(printable(f"The report is {Path(args.report, REPORT)}"))
