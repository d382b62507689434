"""Tables, and users' text inside Markdown and spreadsheets."""

import re
from collections.abc import Iterable, Sequence

from timm_foldnet.progress import escaped


def as_text(value: object) -> str:
    """One line that Markdown shows as it is. An underscore inside a word is safe already."""
    line = escaped(" ".join(str(value).split()))
    return re.sub(r"[\\`*\[\]<>|#!&~$@:]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)


def as_cell(value: object) -> object:
    """A cell for a CSV file. A spreadsheet would run text that starts like a formula; an apostrophe keeps it text."""
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{escaped(value)}" if is_formula else escaped(value)


def padded(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    """Each cell as wide as its column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [list(map(str.ljust, row, widths)) for row in rows]


def markdown_table(rows: Sequence[Sequence[str]], aligned: bool = False) -> str:
    """The first row is the header, and the cells are Markdown. `aligned` pads the columns, for a terminal."""
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in (padded(lines) if aligned else lines))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A table whose cells are plain text."""
    return markdown_table([header, *([as_text(cell) for cell in row] for row in rows)])
