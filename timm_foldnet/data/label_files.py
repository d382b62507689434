"""A CSV or JSON Lines file that lists image files with their classes, and optionally their splits."""

import csv
import io
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from timm_foldnet.data.dataset import LABEL_COLUMNS, Dataset, split_name
from timm_foldnet.data.folders import from_listing, image_files, is_clutter
from timm_foldnet.data.formats import is_image_name
from timm_foldnet.errors import FoldNetError, brief
from timm_foldnet.progress import say

SUFFIXES = (".csv", ".tsv", ".jsonl")
_FILE_COLUMNS = ("filename", "file", "filepath", "path", "imagepath", "imagename", "image", "img", "imageid", "id")
Row = tuple[int, dict[str, str]]  # a line number, and the cells by column


def find_label_file(root: Path) -> Path | None:
    """`root` itself if it is a label file, or the one that a folder holds under a usual name."""
    if root.is_file():
        return root if root.suffix.lower() in SUFFIXES else None
    names = {stem + suffix for stem in ("labels", "metadata") for suffix in SUFFIXES}
    found = sorted(path for path in root.iterdir() if path.name.lower() in names and not is_clutter(path.name))
    if len(found) > 1:
        raise FoldNetError(f"{root} has both {found[0].name} and {found[1].name}. Give one of them to --data")
    return found[0] if found else None


def open_label_file(path: Path, image_key: str | None, label_key: str | None) -> Dataset:
    file_columns = (_key(image_key),) if image_key else _FILE_COLUMNS
    label_columns = (_key(label_key),) if label_key else tuple(map(_key, LABEL_COLUMNS))
    try:
        text = path.read_text(encoding="utf-8-sig")
        rows = list(_json_rows(text) if path.suffix.lower() == ".jsonl" else _csv_rows(text, file_columns))
    except UnicodeDecodeError as error:
        raise FoldNetError(f"{path} is not UTF-8 text. In a spreadsheet, save it as CSV UTF-8") from error
    except (csv.Error, ValueError) as error:
        raise FoldNetError(f"cannot read {path}: {brief(error)}. Correct that line") from error
    columns = list(dict.fromkeys(column for _, cells in rows for column in cells))
    file_column = next((name for name in file_columns if name in columns), None)
    if file_column is None:
        raise FoldNetError(f"{path} has no rows under a column such as filename. Add a header, or use --input-key")
    others = [name for name in columns if name not in (file_column, "split")]
    labels = [name for name in label_columns if name in others] or ([] if label_key else others)
    if len(labels) != 1:
        raise FoldNetError(f"{path} has the columns {', '.join(columns)}. Choose the class's with --target-key")

    finder, spellings = _Finder(path.parent), dict[str, str]()
    seen: dict[str, tuple[str, str]] = {}
    for line, cells in rows:
        where, label = f"{path}, line {line}", cells.get(labels[0], "")
        file = finder.find(cells.get(file_column, ""), where)
        split = split_name(cells.get("split", "")) if "split" in columns else "train"
        if split is None:
            raise FoldNetError(f"{where}: the split is {cells.get('split', '')!r}. Write train, val or test")
        if split == "test" and label in ("", "-1"):
            continue
        if not label:
            raise FoldNetError(f"{where}: there is no class. Fill it in, or remove the row")
        if (first := spellings.setdefault(_meaning(label), label)) != label:
            raise FoldNetError(f"{where}: {label!r} may be the class {first!r}. Spell them alike, or apart")
        if seen.setdefault(file, (split, label)) != (split, label):
            raise FoldNetError(f"{where}: {Path(file).name} is listed before with another class or split. Keep one")
    if unlisted := len(finder.files) - len(seen):
        say(f"{unlisted:,} images beside {path.name} have no class in it, and are not used")
    if not seen:
        raise FoldNetError(f"{path} gives no image a class. Fill in its {labels[0]} column")
    listed: dict[str, dict[str, str]] = defaultdict(dict)
    for file, (split, label) in sorted(seen.items()):
        listed[split][file] = label
    return from_listing(path.parent.name, listed)


def _clean(cell: str) -> str:
    return unicodedata.normalize("NFC", " ".join(cell.split()))


def _key(column: str) -> str:
    return re.sub(r"[\W_]", "", _clean(column).lower())


def _meaning(label: str) -> str:
    """What is left of a class name without the differences that typing and spreadsheets bring in."""
    return re.sub(r"^0*(\d+)(?:[.,]0+)?$", r"\1", unicodedata.normalize("NFKC", label).casefold().rstrip("."))


def _json_rows(text: str) -> Iterator[Row]:
    for line, content in enumerate(text.split("\n"), 1):
        try:
            row: Any = json.loads(content) if content.strip() else {}
            cells = {
                _key(key): _clean(str(value)) for key, value in row.items() if isinstance(value, str | int | float)
            }
        except (ValueError, AttributeError):
            raise ValueError(f"line {line} is not one JSON object") from None
        if row:
            yield line, cells


def _csv_rows(text: str, file_columns: tuple[str, ...]) -> Iterator[Row]:
    """The table starts at the first line that, under some separator, names the file column or an image."""
    lines = io.StringIO(text).readlines()
    for start, content in enumerate(lines):
        for separator in ",;\t|":
            first = [
                _clean(cell) for cell in next(csv.reader([content], delimiter=separator, skipinitialspace=True), [])
            ]
            named = any(_key(cell) in file_columns for cell in first)
            if sum(map(bool, first)) < 2 or not (named or any(map(is_image_name, first))):
                continue
            header = [_key(cell) for cell in first]
            if not named:
                header = [file_columns[0] if is_image_name(cell) else f"column{i}" for i, cell in enumerate(first, 1)]
            reader = csv.reader(lines[start + named :], delimiter=separator, skipinitialspace=True)
            for row in reader:
                line, cells = start + named + reader.line_num, [_clean(cell) for cell in row]
                if any(cells[len(header) :]):
                    raise ValueError(
                        f"line {line} has more cells than the first; a {separator!r} in a name needs quotes"
                    )
                if any(cells) and not (named and cells == first):
                    yield line, {key: cell for key, cell in zip(header, cells, strict=False) if key and cell}
            return


class _Finder:
    """The image below `root` that a cell names: by its path, else by its name, else by its name without a suffix."""

    def __init__(self, root: Path) -> None:
        self.root, self.files = root, list(image_files(root))
        self.index: dict[tuple[int, str], list[str]] = defaultdict(list)
        for file in self.files:
            relative = _clean(file[len(str(root)) + 1 :]).replace("\\", "/")
            name = relative.rpartition("/")[2].casefold()
            for key in enumerate((relative, relative.casefold(), name, name.rpartition(".")[0])):
                self.index[key].append(file)

    def find(self, cell: str, where: str) -> str:
        relative = cell.replace("\\", "/").removeprefix(f"{self.root}/").removeprefix("./")
        keys = enumerate((relative, *[relative.casefold()] * 3))
        found = next((self.index[key] for key in keys if key in self.index), [])
        if len(found) > 1:
            raise FoldNetError(f"{where}: {cell} could be {found[0]} or {found[1]}. Write its whole path")
        if not (found or (cell and (self.root / cell).is_file())):
            raise FoldNetError(f"{where}: there is no image {cell!r} in {self.root}. Correct or remove the row")
        return found[0] if found else str((self.root / cell).resolve())
