"""The `foldnet` command. It stands outside `timm_foldnet` so that its help need not wait for PyTorch to load."""

import argparse
import atexit
import gc
import sys

COMMANDS = {
    "train": "train or fine-tune a model",
    "eval": "measure a model's accuracy",
    "predict": "classify image files",
    "export": "write ONNX and torch.export files",
    "prepare": "decode a dataset for a machine with no network",
    "list": "show the pretrained checkpoints",
    "graph": "measure and draw the graph of any model",
    "study": "run a study of wiring or of capacity",
    "zoo": "train, verify, push and pull checkpoints",
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if not argv or argv[0] not in COMMANDS:
        from importlib.metadata import version

        parser = argparse.ArgumentParser("foldnet", description="Train, use and share FoldNet models.")
        parser.add_argument("--version", action="version", version=f"timm-foldnet {version('timm-foldnet')}")
        commands = parser.add_subparsers(required=True, metavar="COMMAND")
        for name, summary in COMMANDS.items():
            commands.add_parser(name, help=summary)
        parser.parse_args(argv or ["--help"])  # prints and exits
    # PyTorch's imports make many objects and no garbage. Scanning them again and again takes about a second.
    gc.disable()
    from timm_foldnet import cli

    gc.freeze()
    gc.enable()
    atexit.register(gc.unfreeze)  # Triton prints a page about leaks if its objects are not collected at exit

    return cli.main(argv)


if __name__ == "__main__":
    sys.exit(main())
