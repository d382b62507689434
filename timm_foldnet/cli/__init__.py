"""The commands. Each is a module with `add_arguments` and `run`, which only parse and print."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from timm_foldnet.errors import FoldNetError
from timm_foldnet.runtime.allocator import keep_freed_memory


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See {self.prog} --help\n")


def main(argv: Sequence[str]) -> int:
    """Run the command that `argv` starts with, and return its exit code."""
    command = import_module(f"{__name__}.{argv[0]}")
    parser = _Parser(prog=f"foldnet {argv[0]}", description=command.__doc__, allow_abbrev=False)
    command.add_arguments(parser)
    args = parser.parse_args(argv[1:], argparse.Namespace(argv=argv))
    keep_freed_memory()
    try:
        return command.run(args) or 0
    except BrokenPipeError:  # a reader such as `head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (FoldNetError, OSError) as error:
        if os.environ.get("FOLDNET_TRACEBACK"):
            raise
        print("error:", *str(error).splitlines(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
