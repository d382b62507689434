"""Options that are defined once, as dataclass fields, and serve as keywords, command-line flags and YAML keys."""

import inspect
import math
import operator
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from timm_foldnet.errors import FoldNetError

DATA_HELP = (
    "a folder or archive of images, a label file, Parquet files, a Hub id, "
    "or digits, cifar10, cifar100 or tiny-imagenet"
)
TRAINED_HELP = "a name with pretrained weights, a run folder or hf-hub:OWNER/REPO"
PRECISIONS = ("float32", "bfloat16", "float16")


@dataclass(frozen=True)
class Kind:
    """A type of value. `convert` takes it as text or as a Python object, and raises ValueError with what it must be."""

    convert: Callable[[Any], Any]
    metavar: str | None = None
    nargs: str | None = None


def _in_range(value: float, low: float, high: float) -> None:
    if not (low <= value <= high and math.isfinite(value)):
        raise ValueError(f"at least {low}" if high == math.inf else f"from {low} to {high}")


def whole(low: int = 0, high: float = math.inf) -> Kind:
    def convert(given: Any) -> int:
        try:
            value = int(given) if isinstance(given, str) else operator.index(given)
        except (ValueError, TypeError):
            raise ValueError("a whole number") from None
        _in_range(value, low, high)
        return value

    return Kind(convert, "N")


def number(low: float = 0, high: float = math.inf) -> Kind:
    def convert(given: Any) -> float:
        try:
            value = float(given)
        except (ValueError, TypeError):
            raise ValueError("a number") from None
        _in_range(value, low, high)
        return value

    return Kind(convert, "X")


def one_of(choices: Collection[Any]) -> Kind:
    by_text = {str(choice): choice for choice in choices}

    def convert(given: Any) -> Any:
        if str(given) not in by_text:
            raise ValueError(f"one of {', '.join(by_text)}")
        return by_text[str(given)]

    return Kind(convert, "{" + ",".join(by_text) + "}")


def instance(expected: type, words: str, metavar: str | None = None, nargs: str | None = None) -> Kind:
    def convert(given: Any) -> Any:
        if not isinstance(given, expected):
            raise ValueError(words)
        return given

    return Kind(convert, metavar, nargs)


def text(metavar: str = "NAME") -> Kind:
    return instance(str, "text", metavar)


def path(metavar: str = "FILE") -> Kind:
    def convert(given: Any) -> Path:
        if not isinstance(given, str | Path):
            raise ValueError("a path")
        return Path(given).expanduser()

    return Kind(convert, metavar)


def several(kind: Kind) -> Kind:
    """A list, or a single value that stands for a list of one."""

    def convert(given: Any) -> list[Any]:
        return [kind.convert(item) for item in (given if isinstance(given, list | tuple) else [given])]

    return Kind(convert, kind.metavar, "+")


def source(metavar: str) -> Kind:
    """A name or a path, or from Python an object, which is checked where it is opened."""
    return Kind(lambda given: str(given) if isinstance(given, Path) else given, metavar)


def _seconds(given: Any) -> float:
    if isinstance(given, int | float):
        return number().convert(given)
    amount = r"(\d+(?:\.\d+)?)"
    match = re.fullmatch(rf"(?:{amount}h)?(?:{amount}m(?:in)?)?(?:{amount}s?)?", str(given).replace(" ", "").lower())
    if not match or not any(match.groups()):
        raise ValueError("a duration such as 90s, 9m or 1h30m")
    return sum(float(value or 0) * unit for value, unit in zip(match.groups(), (3600, 60, 1), strict=True))


def _share(given: Any) -> float:
    if (value := number(0, 1).convert(given)) in (0, 1):
        raise ValueError("between 0 and 1")
    return value


SWITCH = instance(bool, "true or false")
DURATION = Kind(_seconds, "9m")
SHARE = Kind(_share, "0.1")
KEYWORDS = instance(dict, "a mapping of keywords to values", "KEY=VALUE", "+")


def option(kind: Kind, help: str, *aliases: str, group: str | None = None) -> Any:
    """A field that is None until it is given. `group` is its heading in --help; those without one come first."""
    return field(default=None, metadata={"kind": kind, "help": help, "aliases": aliases, "group": group})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Options:
    """Checks and converts the fields of its subclasses."""

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            try:
                object.__setattr__(self, name, self.__dataclass_fields__[name].metadata["kind"].convert(value))
            except ValueError as error:
                raise FoldNetError(f"{flag(name)} must be {error}, got {value!r}") from None

    def given(self, part: "type[Options] | None" = None) -> dict[str, Any]:
        """The options that were given, or those among them that the base class `part` defines."""
        return {f.name: value for f in fields(part or self) if (value := getattr(self, f.name)) is not None}

    @classmethod
    def check_names(cls, names: Collection[str]) -> None:
        from difflib import get_close_matches

        known = [f.name for f in fields(cls)]
        for name in names:
            if name not in known:
                close = get_close_matches(name, known, 1)
                raise FoldNetError(f"there is no option {name!r}" + (f". Did you mean {close[0]}?" if close else ""))

    @classmethod
    def documentation(cls) -> str:
        """The Args section of a docstring."""
        helps = {f.name: f.metadata["help"] for f in fields(cls)}
        return "Args:\n" + "\n".join(f"    {name}: {helps[name]}" for name in inspect.signature(cls).parameters)


@dataclass(frozen=True, kw_only=True)
class DataOptions(Options):
    input_key: str | None = option(text("COLUMN"), "the column of images, where a table has several", group="data")
    target_key: str | None = option(text("COLUMN"), "the column of labels, where a table has several", group="data")
    data_config: str | None = option(text(), "the config of a Hub dataset that has several", group="data")
    skip_unreadable: bool | None = option(SWITCH, "list damaged images, and leave them out", group="data")


@dataclass(frozen=True, kw_only=True)
class RuntimeOptions(Options):
    optimize: bool | None = option(SWITCH, "the fast path (default: where it pays for its warm-up)", group="execution")
    threads: int | None = option(whole(1, 4096), "CPU threads a process (default: its cores)", group="execution")
    quiet: bool | None = option(SWITCH, "print no progress and no notes", group="execution")
