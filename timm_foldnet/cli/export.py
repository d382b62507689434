"""Write a model as ONNX or torch.export files, and check them against the model."""

import argparse
from pathlib import Path

from timm_foldnet.cli import arguments
from timm_foldnet.files import check_target


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help=arguments.TRAINED_HELP)
    parser.add_argument("--output", required=True, nargs="+", type=Path, metavar="FILE", help=".onnx or .pt2 files")


def run(args: argparse.Namespace) -> None:
    from timm_foldnet.deploy.export import WRITERS, export
    from timm_foldnet.models import storage

    for path in args.output:
        check_target(path, WRITERS)
    model = storage.create(args.model, pretrained=True)
    for path in args.output:
        print(f"Wrote {path}. Its logits are within {export(model, path):.1e} of the model's.")
