"""Command-line flags from Options classes, and argument types for the commands that have none."""

import argparse
from collections.abc import Callable, Collection
from dataclasses import fields
from typing import Any

from timm.utils import ParseKwargs

from timm_foldnet import options
from timm_foldnet.options import KEYWORDS, SWITCH, Kind, Options, flag

_GROUPS = {
    "model": None,
    "data": None,
    "execution": None,
    "other jobs": None,
    "recipe": "Each overrides the chosen recipe; docs/training.md has their values.",
}


class Keywords(ParseKwargs):
    """KEY=VALUE words as timm reads them, except that a repeated flag adds to the earlier ones."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        if bare := [word for word in values if word and "=" not in word]:
            raise argparse.ArgumentError(self, f"write KEY=VALUE with no spaces around the =, got {bare[0]!r}")
        earlier = getattr(namespace, self.dest) or {}
        super().__call__(parser, namespace, values, option_string)
        setattr(namespace, self.dest, earlier | getattr(namespace, self.dest))


def add_options(parser: argparse.ArgumentParser, kind: type[Options], leave_out: Collection[str] = ()) -> None:
    """A flag for each field. Those in no group come first."""
    wanted = [field for field in fields(kind) if field.name not in leave_out]
    for title in (None, *_GROUPS):
        members = [field for field in wanted if field.metadata["group"] == title]
        group = parser.add_argument_group(title, _GROUPS[title]) if title and members else parser
        for field in members:
            about = field.metadata
            group.add_argument(flag(field.name), *about["aliases"], help=about["help"], **_parsing(about["kind"]))


def _parsing(kind: Kind) -> dict[str, Any]:
    """Values stay text: the Options class converts and checks them."""
    if kind is SWITCH:
        return {"action": argparse.BooleanOptionalAction}
    special = {"action": Keywords} if kind is KEYWORDS else {"const": True} if kind.nargs == "?" else {}
    return {"metavar": kind.metavar, "nargs": kind.nargs, **special}


def options_from[T: Options](args: argparse.Namespace, kind: type[T]) -> T:
    return kind(**{field.name: getattr(args, field.name, None) for field in fields(kind)})


def argument_type(kind: Kind) -> Callable[[str], Any]:
    def convert(given: str) -> Any:
        try:
            return kind.convert(given)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"it must be {error}, got {given!r}") from None

    return convert


seconds, share = argument_type(options.DURATION), argument_type(options.SHARE)
whole, positive = argument_type(options.whole(0, 2**32 - 1)), argument_type(options.whole(1))
