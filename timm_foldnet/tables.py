"""Markdown tables, and users' text inside Markdown."""

import re
from collections.abc import Iterable, Sequence


def as_text(value: object) -> str:
    """One line that Markdown shows as it is. An underscore inside a word is safe already."""
    return re.sub(r"[\\`*\[\]<>|#!&~$@:]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(value).split()))


def markdown_table(rows: Sequence[Sequence[str]], aligned: bool = False) -> str:
    """The first row is the header, and the cells are Markdown. `aligned` pads the columns, for a terminal."""
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    if aligned:
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines = [list(map(str.ljust, line, widths)) for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A table whose cells are plain text."""
    return markdown_table([header, *([as_text(cell) for cell in row] for row in rows)])
