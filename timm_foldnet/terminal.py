"""Fitting tables and reports to the terminal, which would otherwise break their lines anywhere."""

import re
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from timm_foldnet.tables import padded

GAP = "  "
NARROWEST_TEXT = 22  # a column of words is wrapped to this, before the table is split
Rows = Sequence[Sequence[str]]  # the first is the header


def width() -> int | None:
    """The terminal's columns, or None if the output goes to a file or a pipe."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def _wrapped(text: str, columns: int) -> list[str]:
    """Lines that end between words. A number stays whole, and with its ±."""
    joined = text.replace(" ± ", "\0±\0")
    lines = textwrap.wrap(joined, columns, break_long_words=False, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines] or [""]


def _column_widths(rows: Rows, widest_text: int) -> list[int]:
    """Each column's width with its cells wrapped to `widest_text`, and its header wrapped to the cells."""
    widths = []
    for header, *cells in zip(*rows, strict=True):
        body = max((len(line) for cell in cells for line in _wrapped(cell, widest_text)), default=1)
        widths.append(max(body, *map(len, _wrapped(header, max(body, 11)))))
    return widths


def _lines(rows: Rows, widths: Sequence[int]) -> Iterator[str]:
    for number, row in enumerate(rows):
        for line in zip_longest(*map(_wrapped, row, widths), fillvalue=""):
            yield GAP.join(map(str.ljust, line, widths)).rstrip()
        if number == 0:
            yield GAP.join("-" * size for size in widths)


def fitted_table(rows: Rows, columns: int) -> str:
    """A table of at most `columns`. One that is too wide comes in parts, and each repeats the rows' names."""

    def fits(widths: Sequence[int]) -> bool:
        return sum(widths) + len(GAP) * (len(widths) - 1) <= columns

    widths = [len(cell) for cell in padded(rows)[0]]
    for widest_text in (columns, columns // 2, NARROWEST_TEXT):
        if not fits(widths):
            widths = _column_widths(rows, widest_text)
    names = [0] if len({row[0] for row in rows[1:]}) == len(rows) - 1 else [0, 1]
    names = names[: len(widths)]
    if not all(fits([widths[i] for i in (*names, other)]) for other in range(len(names), len(widths))):
        # Too narrow for any table: a line for each cell.
        records = ([f"{header}: {cell}" for header, cell in zip(rows[0], row, strict=True)] for row in rows[1:])
        return "\n\n".join("\n".join(line for cell in record for line in _wrapped(cell, columns)) for record in records)
    parts = [list(names)]
    for column in range(len(names), len(widths)):
        if not fits([widths[i] for i in (*parts[-1], column)]):
            parts.append(list(names))
        parts[-1].append(column)
    tables = (_lines([[row[i] for i in part] for row in rows], [widths[i] for i in part]) for part in parts)
    return "\n\n".join("\n".join(lines) for lines in tables)


def _plain(markdown: str) -> str:
    """Without the marks for bold text and code, and without the backslashes of `tables.as_text`."""
    return re.sub(r"\\(.)|\*\*|`", lambda found: found[1] or "", markdown)


def fitted_markdown(markdown: str, columns: int) -> str:
    """Our own Markdown, of paragraphs, tables and pictures, as plain text of at most `columns`."""
    blocks = []
    for block in markdown.strip().split("\n\n"):
        if block.startswith("| "):
            header, _, *body = (
                [_plain(cell).strip() for cell in line[2:-2].split(" | ")] for line in block.split("\n")
            )
            blocks.append(fitted_table([header, *body], columns))
        else:
            text = re.sub(r"^!\[(.*)\]\((.*)\)$", r"\1: see \2", block)
            blocks.append("\n".join(_wrapped(_plain(text), columns)))
    return "\n\n".join(blocks)


def show(markdown: str) -> None:
    """Print it to fit the terminal. A file or a pipe gets the Markdown itself."""
    columns = width()
    print(markdown if columns is None else fitted_markdown(markdown, columns))
