"""Classify image files, and the images below folders.

examples:
  foldnet predict --model my_model photo.jpg
  foldnet predict --model my_model new_photos/ --threshold 0.8 --output answers.csv
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from timm_foldnet.cli import arguments
from timm_foldnet.errors import FoldNetError
from timm_foldnet.inference import formats
from timm_foldnet.inference.prediction import Prediction, PredictOptions
from timm_foldnet.progress import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="+", metavar="FILE|FOLDER")
    arguments.add_options(parser, PredictOptions, leave_out=["inputs"])
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> None:
    options, failures = arguments.options_from(args, PredictOptions), 0
    if args.json and args.output:
        raise FoldNetError("--json prints, and --output writes a file. Give one of them")

    def counted() -> Iterator[Prediction]:
        nonlocal failures
        for prediction in predictions:
            failures += prediction.error is not None
            yield prediction

    with formats.streamed_predictions(options) as predictions:
        if options.output:
            formats.write_file(counted(), Path(options.output))
            say(f"Wrote {options.output}")
        else:
            (formats.write_json if args.json else formats.write_text)(counted(), sys.stdout)
    if options.embeddings:
        say(f"Wrote {options.embeddings}")
    if failures:
        raise FoldNetError(
            f"{failures} of the files could not be read; they are named above. The others are classified"
        )
