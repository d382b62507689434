"""Classify image files, and the images below folders."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from timm_foldnet.cli import arguments
from timm_foldnet.errors import FoldNetError
from timm_foldnet.files import check_target, replacing
from timm_foldnet.progress import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", type=Path, metavar="FILE|FOLDER")
    add("--model", required=True, help=arguments.TRAINED_HELP)
    add("--topk", type=arguments.positive, default=3, metavar="N", help="classes to give for each image (default: 3)")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--json", action="store_true", help="print JSON")
    where.add_argument("--output", type=Path, metavar="FILE", help="write a .csv, .json or .jsonl file")
    add("-b", "--batch-size", type=arguments.positive, metavar="N")
    arguments.add_speed(parser)


def run(args: argparse.Namespace) -> None:
    from timm_foldnet.deploy import formats
    from timm_foldnet.deploy.prediction import Prediction, predict
    from timm_foldnet.models import storage
    from timm_foldnet.training import hardware

    if args.output:
        check_target(args.output, formats.WRITERS)
    device = hardware.start("float32", args.threads).device
    model, failures = storage.create(args.model, pretrained=True), 0

    def predictions() -> Iterator[Prediction]:
        nonlocal failures
        for prediction in predict(model, args.inputs, device, args.topk, args.batch_size, args.optimize):
            if prediction.error:
                failures += 1
                say(prediction.error)
            yield prediction

    if args.output:
        # The byte-order mark makes Excel read a CSV file as UTF-8.
        encoding = "utf-8-sig" if args.output.suffix.lower() == ".csv" else "utf-8"
        with (
            replacing(args.output) as path,
            path.open("w", encoding=encoding, errors="backslashreplace", newline="") as out,
        ):
            formats.WRITERS[args.output.suffix.lower()](predictions(), out)
        say(f"Wrote {args.output}")
    else:
        (formats.write_json if args.json else formats.write_text)(predictions(), sys.stdout)
    if failures:
        raise FoldNetError(
            f"{failures} of the files could not be read; they are named above. The others are classified"
        )
