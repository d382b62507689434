"""Decode a dataset into a folder that trains anywhere, with no network and no `datasets` library.

example:
  foldnet prepare --data my_photos/ --img-size 64 --output prepared
"""

import argparse
from pathlib import Path

from timm_foldnet.cli import arguments
from timm_foldnet.options import DATA_HELP, DataOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", required=True, metavar="SOURCE", help=DATA_HELP)
    parser.add_argument("--img-size", required=True, type=arguments.positive, metavar="N", help="side of the images")
    parser.add_argument("--output", required=True, type=Path, metavar="DIR")
    fitting = "how an image of another shape is fitted (default: squash)"
    parser.add_argument("--crop-mode", choices=("squash", "center"), default="squash", help=fitting)
    arguments.add_options(parser, DataOptions)


def run(args: argparse.Namespace) -> None:
    from timm_foldnet.data.prepared import prepare
    from timm_foldnet.data.preprocessing import Preprocessing
    from timm_foldnet.data.sources import open_dataset

    size = (3, args.img_size, args.img_size)
    resizing = Preprocessing(size, "bicubic", 1.0, args.crop_mode, mean=(0.0,) * 3, std=(1.0,) * 3)
    dataset = open_dataset(args.data, args.input_key, args.target_key, args.data_config, bool(args.skip_unreadable))
    prepare(dataset, resizing, args.output)
    print(f"Prepared {args.output}. Pass it to --data.")
