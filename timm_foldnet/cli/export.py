"""Write a model as ONNX or torch.export files, and check them against the model.

examples:
  foldnet export --model my_model --output my_model.onnx
  foldnet export --model foldnet2_h64_n16 --output model.onnx model.pt2
"""

import argparse

from timm_foldnet.cli import arguments
from timm_foldnet.inference.export import ExportOptions, export
from timm_foldnet.progress import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_options(parser, ExportOptions)


def run(args: argparse.Namespace) -> None:
    for path, difference in export(arguments.options_from(args, ExportOptions)).items():
        print(printable(f"Wrote {path}. Its logits are within {difference:.1e} of the model's."))
