"""Measure a trained model's accuracy on a dataset."""

import argparse
import json
from pathlib import Path

from timm_foldnet.cli import arguments
from timm_foldnet.files import check_target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help=arguments.TRAINED_HELP)
    add("--data", "--data-dir", required=True, metavar="SOURCE", help=arguments.DATA_HELP)
    add("--split", help="default: test, else val, else all images")
    add("--json", action="store_true", help="print one JSON object")
    add("--per-class", action="store_true", help="also give the accuracy of each class")
    add("--confusion", type=Path, metavar="FILE.png", help="plot the confusion matrix")
    add("-b", "--batch-size", type=arguments.positive, metavar="N")
    add("--amp-dtype", choices=arguments.PRECISIONS, default="float32", help="default: float32")
    arguments.add_columns(parser)
    arguments.add_speed(parser)


def run(args: argparse.Namespace) -> None:
    from timm_foldnet.data.sources import open_dataset
    from timm_foldnet.models import storage
    from timm_foldnet.training import hardware
    from timm_foldnet.training.evaluation import default_split, evaluate

    if args.confusion:
        from timm_foldnet.figures import FORMATS

        check_target(args.confusion, FORMATS)
    accelerator = hardware.start(args.amp_dtype, args.threads)
    model = storage.create(args.model, pretrained=True)
    dataset = open_dataset(args.data, args.input_key, args.target_key)
    split = args.split or default_split(dataset)
    scores, classes = evaluate(model, dataset, split, accelerator, args.batch_size, args.optimize)
    if not accelerator.is_main_process:
        return

    result = {"model": args.model, "data": dataset.name, "split": split, **scores.summary()}
    if args.per_class:
        result["per_class"] = scores.per_class(classes)
    if args.json:
        print(json.dumps(result))
    else:
        low, high = result["top1_ci95"]
        print(f"{args.model} on {dataset.name} ({split}, {result['samples']:,} images)")
        print(f"top-1  {result['top1']:.2f}%  (95% interval {low:.2f} to {high:.2f})")
        if abs(result["balanced_top1"] - result["top1"]) > 0.005:
            print(f"       {result['balanced_top1']:.2f}%  with every class counted equally")
        print(f"top-5  {result['top5']:.2f}%\nloss   {result['loss']:.4f}")
        for name, row in result.get("per_class", {}).items():
            print(f"{row['top1']:6.2f}% of {row['samples']:<6} {name}")
    if args.confusion:
        from timm_foldnet.training.plots import plot_confusion

        plot_confusion(scores.labels, scores.predictions, classes, args.confusion)
