"""The commands. Each is a module with `add_arguments` and `run`, which only parse and print."""

import argparse
import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from timm_foldnet.errors import FoldNetError, Interrupted
from timm_foldnet.models import user_code
from timm_foldnet.progress import printable
from timm_foldnet.runtime.allocator import keep_freed_memory
from timm_foldnet.runtime.launcher import is_first_process


class _Formatter(argparse.RawDescriptionHelpFormatter):
    def add_usage(
        self, usage: str | None, actions: Iterable[argparse.Action], groups: Any, prefix: str | None = None
    ) -> None:
        super().add_usage(usage, [action for action in actions if not action.option_strings], (), prefix)


class _Parser(argparse.ArgumentParser):
    """Its help opens with the description as it is written, examples and all, and not with a list of every flag."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.update(formatter_class=_Formatter, allow_abbrev=False)
        super().__init__(*args, **kwargs)
        own_code = "first run this file, which defines a block of your own"
        self.add_argument(
            "--import",
            dest="imports",
            type=Path,
            action="append",
            default=argparse.SUPPRESS,
            metavar="FILE.py",
            help=own_code,
        )

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See {self.prog} --help\n")


def main(argv: Sequence[str]) -> int:
    """Run the command that `argv` starts with, and return its exit code."""
    command = import_module(f"{__name__}.{argv[0]}")
    parser = _Parser(prog=f"foldnet {argv[0]}", description=command.__doc__)
    command.add_arguments(parser)
    args = parser.parse_args(argv[1:])
    keep_freed_memory()
    try:
        for path in getattr(args, "imports", ()):
            user_code.import_file(path)
        return command.run(args) or 0
    except BrokenPipeError:  # a reader such as `head` has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (FoldNetError, OSError) as error:
        if os.environ.get("FOLDNET_TRACEBACK"):
            raise
        print(printable(" ".join(["error:", *str(error).splitlines()]), sys.stderr), file=sys.stderr)
        return 1
    except Interrupted as stop:
        with suppress(OSError):  # after SIGHUP there may be no terminal
            if is_first_process():
                print(stop, flush=True)
        return 128 + stop.signal
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
