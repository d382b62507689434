"""Decode a dataset into a folder that trains anywhere, with no network and no `datasets` library."""

import argparse
from pathlib import Path

from timm_foldnet.cli import arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", required=True, metavar="SOURCE", help=arguments.DATA_HELP)
    parser.add_argument("--img-size", required=True, type=arguments.positive, metavar="N", help="side of the images")
    parser.add_argument("--output", required=True, type=Path, metavar="DIR")
    arguments.add_columns(parser)


def run(args: argparse.Namespace) -> None:
    from timm_foldnet.data.images import Preprocessing
    from timm_foldnet.data.prepared import prepare
    from timm_foldnet.data.sources import open_dataset

    size = (3, args.img_size, args.img_size)
    resizing = Preprocessing(size, "bicubic", 1.0, "center", mean=(0.0,) * 3, std=(1.0,) * 3)
    dataset = open_dataset(args.data, args.input_key, args.target_key, args.data_config, args.skip_unreadable)
    prepare(dataset, resizing, args.output)
    print(f"Prepared {args.output}. Pass it to --data.")
