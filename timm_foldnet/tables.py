"""Markdown tables."""

import re
from collections.abc import Iterable, Sequence


def as_text(text: object) -> str:
    """One line in which nothing is read as Markdown or HTML. An underscore inside a word is safe as it is."""
    return re.sub(r"[\\`*\[\]<>|&~$!#]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(str(text).split()))


def table(header: Sequence[str], rows: Iterable[Sequence[object]], aligned: bool = False) -> str:
    """`aligned` pads the columns, for a terminal."""
    lines = [header, ["---"] * len(header), *([as_text(cell) for cell in row] for row in rows)]
    if aligned:
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines = [list(map(str.ljust, line, widths)) for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
