"""A label file as a table of text, whatever it was saved as. Rows are read as they are needed."""

import csv
import json
import re
import unicodedata
import zipfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from xml.etree.ElementTree import ParseError

from timm_foldnet.data import label_exports
from timm_foldnet.data.dataset import LABEL_COLUMNS
from timm_foldnet.data.formats import IMAGE_SUFFIXES, is_image_name
from timm_foldnet.data.text import MAX_LINES, open_text
from timm_foldnet.errors import FoldNetError, brief

LIST_SUFFIXES = (".txt", ".lst", ".list")
SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".xml", ".xlsx", ".parquet", *LIST_SUFFIXES)
FILE_COLUMNS = ("filename", "file", "filepath", "path", "imagepath", "imagename", "image", "img")
ID_COLUMNS = ("imageid", "id", "imgid", "imgname", "fname", "name", "idcode")
SAMPLE_ROWS = 1000
_LIST_LINE = re.compile(rf"""["']?(.*?(?:{"|".join(map(re.escape, IMAGE_SUFFIXES))}))["']?(?:\s+(.*))?""", re.I)
Row = tuple[int, list[str]]  # its number in the file, and its cells


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[str]
    sample: list[list[str]]  # the first rows
    rows: Iterator[Row]  # all of them, each as long as `columns`
    has_header: bool = True

    def where(self, number: int) -> str:
        unit = {".json": "entry", ".xml": "image", ".xlsx": "row", ".parquet": "row"}.get(self.path.suffix.lower())
        return f"{self.path}, {unit or 'line'} {number}"


def clean(cell: str) -> str:
    """Without the spaces and invisible characters that typing and pasting bring in."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", re.sub("[\u200b\u2060\ufeff]", "", cell))
    return " ".join(cell.split())


def column_key(column: str) -> str:
    return re.sub(r"[\W_]", "", clean(column).lower())


@contextmanager
def open_table(path: Path, image_key: str | None = None) -> Iterator[Table]:
    suffix = path.suffix.lower()
    header_words = {*FILE_COLUMNS, *ID_COLUMNS, *map(column_key, (*LABEL_COLUMNS, image_key or "file"))}
    try:
        if suffix in (".json", ".xml"):
            records = label_exports.read_json(path) if suffix == ".json" else label_exports.read_cvat(path)
            yield _from_records(path, enumerate(records, 1))
        elif suffix == ".parquet":
            yield _from_records(path, enumerate(_parquet_records(path), 1))
        elif suffix == ".xlsx":
            with closing(_sheet_rows(path)) as rows:
                yield _from_cells(path, enumerate(rows, 1), header_words)
        else:
            with open_text(path) as file:
                if suffix in (".jsonl", ".ndjson"):
                    yield _from_records(path, _json_lines(file))
                else:
                    yield _from_lines(path, file, header_words)
    except UnicodeDecodeError as error:
        raise FoldNetError(f"cannot tell the encoding of {path}. In a spreadsheet, save it as CSV UTF-8") from error
    except (csv.Error, ValueError, ParseError, zipfile.BadZipFile, RecursionError) as error:
        raise FoldNetError(f"cannot read {path}: {brief(error)}. Correct it, or export it again") from error


def as_text(value: object) -> str:
    """A cell of a spreadsheet or a JSON object, as a CSV file would have it."""
    if value is None:
        return ""
    return json.dumps(value, default=str) if isinstance(value, list | dict) else str(value)


def _json_lines(lines: Iterable[str]) -> Iterator[tuple[int, dict[str, object]]]:
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line) if line.strip() else {}
        except ValueError:
            record = None
        if not isinstance(record, dict):
            raise ValueError(f"line {number} is not one JSON object")
        if record:
            yield number, record


def _sheet_rows(path: Path) -> Generator[list[str], None, None]:
    """The first sheet's values, with each formula's last result."""
    import openpyxl

    try:
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            sheet = book.worksheets[0]
            sheet.reset_dimensions()  # some programs state them wrongly
            for row in sheet.iter_rows(values_only=True):
                yield [as_text(value) for value in row]
    except LookupError as error:
        raise ValueError("it is not a whole workbook") from error


def _parquet_records(path: Path) -> Iterator[dict[str, object]]:
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        if file.metadata.num_rows > MAX_LINES:
            raise FoldNetError(f"{path} is past the limit of {MAX_LINES:,} rows. Use a part of it")
        for batch in file.iter_batches(SAMPLE_ROWS):
            yield from batch.to_pylist()


def _from_records(path: Path, records: Iterator[tuple[int, dict[str, object]]]) -> Table:
    first = list(islice(records, SAMPLE_ROWS))
    columns = list(dict.fromkeys(name for _, record in first for name in record))

    def rows() -> Iterator[Row]:
        for number, record in chain(first, records):
            if "split" in record and "split" not in columns:  # its rows would be trained on
                raise ValueError(f"only rows from {number} on have a split")
            yield number, [as_text(record.get(name)) for name in columns]

    return _table(path, columns, rows())


def _table(path: Path, columns: list[str], rows: Iterator[Row], has_header: bool = True) -> Table:
    first = list(islice(rows, SAMPLE_ROWS))
    sample = [[clean(cell) for cell in cells] for _, cells in first]
    return Table(path, [clean(column) for column in columns], sample, chain(first, rows), has_header)


def _starts_table(cells: list[str], header_words: set[str]) -> bool:
    """Whether a row is a header that we know, or names an image. What comes before is a title."""
    cells = [clean(cell) for cell in cells]
    return sum(map(bool, cells)) > 1 and any(is_image_name(c) or column_key(c) in header_words for c in cells)


def _from_lines(path: Path, lines: Iterator[str], header_words: set[str]) -> Table:
    """The separator is the first under which a line starts a table. With none, the lines are `path label`."""
    first = list(islice(lines, SAMPLE_ROWS))
    if first and "\0" in first[0]:
        raise ValueError("it is not text, or is UTF-16 with no byte order mark")
    for line in first:
        for separator in ",;\t|":
            if _starts_table(next(csv.reader([line], delimiter=separator, skipinitialspace=True), []), header_words):
                reader = csv.reader(chain(first, lines), delimiter=separator, skipinitialspace=True)
                return _from_cells(path, ((reader.line_num, cells) for cells in reader), header_words)
        if _LIST_LINE.fullmatch(line.strip()):
            break
    rows = _list_rows(chain(first, lines), header_words)
    start = list(islice(rows, SAMPLE_ROWS))
    columns = ["column1", "column2"] if any(label for _, (_, label) in start) else ["column1"]
    return _table(path, columns, chain(start, rows), has_header=False)


def _list_rows(lines: Iterable[str], header_words: set[str]) -> Iterator[Row]:
    """The path and the label may both hold spaces, so the image's suffix parts them. An id has no suffix."""
    is_first = True
    for number, line in enumerate(map(str.strip, lines), 1):
        match = _LIST_LINE.fullmatch(line)
        if not line or (line.startswith("#") and not match):
            continue
        file, label = match.groups("") if match else [*line.split(None, 1), ""][:2]
        if not (is_first and column_key(file) in header_words):
            yield number, [file, label]
        is_first = False


def _from_cells(path: Path, rows: Iterator[Row], header_words: set[str]) -> Table:
    above: list[str] = []
    for start in islice(rows, SAMPLE_ROWS):
        if _starts_table(start[1], header_words):
            break
        above = start[1] if any(start[1]) else above
    else:
        return _table(path, [], iter(()))
    first = start[1]
    if not any(is_image_name(clean(cell)) for cell in first):
        return _table(path, first, _body(rows, first))
    rows = chain([start], rows)
    if len(above) >= len(first) and sum(map(bool, above)) > 1:  # a header in words that we do not know
        return _table(path, above, _body(rows, above))
    columns = [f"column{number}" for number in range(1, len(first) + 1)]
    return _table(path, columns, _body(rows, columns), has_header=False)


def _body(rows: Iterator[Row], header: list[str]) -> Iterator[Row]:
    """Without empty rows, and without the header where files were joined."""
    width = len(header)
    for number, cells in rows:
        if len(cells) != width:
            if any(map(clean, cells[width:])):
                raise ValueError(f"line {number} has more cells than the first; a separator in a name needs quotes")
            cells = (cells + [""] * width)[:width]
        if cells != header and clean("".join(cells)):
            yield number, cells
