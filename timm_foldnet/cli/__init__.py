"""The `foldnet` command. Each subcommand is a module with `add_arguments` and `run`, which only parse and print."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from typing import NoReturn

from timm_foldnet.errors import FoldNetError

COMMANDS = ("train", "eval", "prepare", "list", "zoo")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See {self.prog} --help\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="foldnet", description="Train, evaluate and share FoldNet models.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"timm-foldnet {version('timm-foldnet')}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    argv = sys.argv[1:] if argv is None else list(argv)
    args = parser.parse_args(argv or ["--help"])
    args.argv = argv
    try:
        return args.run(args) or 0
    except (FoldNetError, OSError) as error:
        if os.environ.get("FOLDNET_TRACEBACK"):
            raise
        print("error:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
