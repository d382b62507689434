"""Run a study of wiring or of capacity, and report on it.

examples:
  foldnet study folding --data my_photos/
  foldnet study complexity --data my_photos/ --classes --fixed
  foldnet study report runs/folding-cpu
"""

import argparse

from timm_foldnet.cli.study import complexity, folding, report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    for action in (folding, complexity, report):
        name, summary = action.__name__.rpartition(".")[2], action.__doc__
        command = actions.add_parser(name, help=str(summary).splitlines()[0], description=summary)
        action.add_arguments(command)
        command.set_defaults(action=action.run, kind=name)


def run(args: argparse.Namespace) -> int | None:
    return args.action(args)
