"""Argument types and flags that several commands share."""

import argparse
import re

DATA_HELP = (
    "an image folder, a label file, a Parquet folder, a CIFAR archive, a prepared folder, a Hub id, "
    "or digits, cifar10, cifar100 or tiny-imagenet"
)
TRAINED_HELP = "a name with pretrained weights, a run folder or hf-hub:OWNER/REPO"
PRECISIONS = ("float32", "bfloat16", "float16")


def seconds(text: str) -> float:
    """A duration such as 90, 90s, 9m, 1.5h or 1h30m."""
    number = r"(\d+(?:\.\d+)?)"
    match = re.fullmatch(rf"(?:{number}h)?(?:{number}m(?:in)?)?(?:{number}s?)?", text.replace(" ", "").lower())
    if not match or not any(match.groups()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration such as 90s, 9m or 1h30m")
    return sum(float(value or 0) * unit for value, unit in zip(match.groups(), (3600, 60, 1), strict=True))


def whole(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to {2**32 - 1}")
    return int(text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def share(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not between 0 and 1")
    return float(text)


def add_columns(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--input-key", metavar="COLUMN", help="the column of images, where a table has several")
    parser.add_argument("--target-key", metavar="COLUMN", help="the column of labels, where a table has several")
    parser.add_argument("--data-config", metavar="NAME", help="the config of a Hub dataset that has several")
    parser.add_argument("--skip-unreadable", action="store_true", help="list damaged images, and leave them out")


def add_speed(parser: argparse._ActionsContainer) -> None:
    switch = argparse.BooleanOptionalAction
    parser.add_argument("--optimize", action=switch, help="the fast path (default: where it pays for its warm-up)")
    parser.add_argument("--threads", type=positive, metavar="N", help="CPU threads a process (default: its cores)")
