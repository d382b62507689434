"""Which columns of a label file hold the image, the class and the split, and what their cells mean."""

import ast
from dataclasses import dataclass

from timm_foldnet.data.dataset import LABEL_COLUMNS
from timm_foldnet.data.formats import is_image_name
from timm_foldnet.data.label_tables import FILE_COLUMNS, ID_COLUMNS, Table, clean, column_key
from timm_foldnet.data.split_names import mentioned_split, plain_split
from timm_foldnet.errors import FoldNetError

_LABELS = tuple(map(column_key, LABEL_COLUMNS))
_RARER_LABELS = ("choice", "tag", "tags", "classes", "classid", "labelid", "labelname", "categoryid", "categoryname")
# Label Studio's records of who labelled when, and facts about the picture.
_BOOKKEEPING = ("id", "index", "annotationid", "annotator", "createdat", "updatedat", "leadtime", "width", "height")
_NOTES = ("note", "notes", "remark", "remarks", "comment", "comments", "source", "url", "date")
_FLAGS = {  # the split where a column is true, and where it is false
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("val", None)),
    "istest": ("test", None),
    **dict.fromkeys(("istrain", "istraining", "istrainingimage"), ("train", "test")),
}
_TRUTH = {  # Excel translates TRUE and FALSE
    **dict.fromkeys(("1", "true", "yes", "y", "x", "wahr", "vrai", "verdadero"), True),
    **dict.fromkeys(("0", "false", "no", "n", "falsch", "faux", "falso", ""), False),
}


class BadCell(Exception):
    """The cause and the way out. Whoever reads the row adds where it is."""


@dataclass(frozen=True)
class Columns:
    """Positions in a table's rows."""

    names: list[str]
    file: int
    labels: list[int]  # one column of classes, a one-hot column a class, or none in a list of files
    split: int | None
    flag: tuple[str, str | None] | None  # where the split's column is true or false, the split of each
    is_export: bool  # a labelling tool lists the images that nobody has labelled yet, too

    def labels_of(self, cells: tuple[str, ...]) -> list[str]:
        """Every class in a row's cells under `labels`."""
        if len(cells) > 1:
            names = [self.names[column] for column, cell in zip(self.labels, cells, strict=True) if _is_true(cell)]
            return [name for name in names if name != "Unlabeled"]  # Roboflow's column for no class
        text = clean(cells[0])
        if text.startswith(("[", "{")):
            return _listed(text)
        if column_key(self.names[self.labels[0]]) == "tags":
            return text.split()
        return [text] if text else []

    def split_of(self, cell: str) -> str | None:
        if self.flag:
            return self.flag[0] if _is_true(cell) else self.flag[1]
        if split := mentioned_split(clean(cell)):
            return split
        raise BadCell(f"the split is {cell!r}. Write train, val or test")


def _truth(cell: str) -> bool | None:
    text = clean(cell).lower()
    if text in _TRUTH:
        return _TRUTH[text]
    try:
        return {0.0: False, 1.0: True}.get(float(text.replace(",", ".")))
    except ValueError:
        return None


def _is_true(cell: str) -> bool:
    truth = _truth(cell)
    if truth is None:
        raise BadCell(f"{cell!r} is in a column of 0 and 1. Write one of those")
    return truth


def _is_binary(table: Table, column: int) -> bool:
    """One stray cell leaves it so, and is named when its row is read."""
    strays = sum(_truth(row[column]) is None for row in table.sample)
    return strays <= (1 if len(table.sample) > 2 else 0)


def _listed(text: str) -> list[str]:
    """A list as JSON or pandas writes it, or Label Studio's {"choices": [...]}."""
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return [text]
    if isinstance(value, dict):
        value = value.get("choices")
    if not isinstance(value, list):
        return [text]
    return list(dict.fromkeys(clean(str(label)) for label in value))


def file_column(table: Table, image_key: str | None) -> int | None:
    keys = [column_key(name) for name in table.columns]
    if image_key:
        return keys.index(column_key(image_key)) if column_key(image_key) in keys else None
    named = [keys.index(key) for key in FILE_COLUMNS if key in keys]
    with_images = [i for i in range(len(keys)) if any(is_image_name(row[i].partition("?")[0]) for row in table.sample)]
    ids = [keys.index(key) for key in ID_COLUMNS if key in keys]
    return next(iter(named + with_images + ids), None if table.has_header or not keys else 0)


def _split_column(table: Table, taken: set[int | None]) -> int | None:
    """By its name or, under any name, by cells that all name a split."""
    free = [i for i in range(len(table.columns)) if i not in taken]
    for column in free:
        if column_key(table.columns[column]) in ("split", *_FLAGS):
            return column
    for column in free:
        cells = {row[column] for row in table.sample}
        is_label = column_key(table.columns[column]) in _LABELS + _RARER_LABELS
        is_usual = column_key(table.columns[column]) in ("set", "subset", "usage", "partition", "dataset", "phase")
        if is_usual and any(map(mentioned_split, cells)):
            return column
        if len(free) > 1 and not is_label and cells and all(map(plain_split, cells)):
            return column
    return None


def label_candidates(table: Table, image_key: str | None, label_key: str | None) -> tuple[Columns | None, bool]:
    """The columns, with all that may hold the class in `labels`, and whether their names or cells say that they do."""
    keys = [column_key(name) for name in table.columns]
    file = file_column(table, image_key)
    if file is None or not table.sample:
        return None, False
    chosen = [i for i, key in enumerate(keys) if label_key and key == column_key(label_key)]
    split = _split_column(table, {file, *chosen})
    others = [i for i, key in enumerate(keys) if i not in (file, split) and key]
    if not table.has_header:
        others = [i for i in others if any(row[i] for row in table.sample)]
    named = [i for i in others if keys[i] in _LABELS] or [i for i in others if keys[i] in _RARER_LABELS]
    useful = [i for i in others if keys[i] not in _BOOKKEEPING + _NOTES and not keys[i].startswith("unnamed")]
    may_be_one_hot = table.has_header and len(useful) > 1 and len(named) != 1
    is_one_hot = may_be_one_hot and all(_is_binary(table, column) for column in useful)
    is_export = "annotationid" in keys or (is_one_hot and table.path.name == "_classes.csv")
    if label_key:
        labels, is_certain = chosen[:1], bool(chosen)
    elif is_one_hot:
        labels, is_certain = useful, True
    else:
        labels = named or useful or ([] if is_export else others)
        is_certain = len(labels) == 1 and (bool(named) or not table.has_header)
    flag = None if split is None else _FLAGS.get(keys[split])
    return Columns(table.columns, file, labels, split, flag, is_export), is_certain


def choose_columns(table: Table, image_key: str | None, label_key: str | None) -> Columns:
    columns, is_certain = label_candidates(table, image_key, label_key)
    if columns is None:
        raise FoldNetError(
            f"{table.path} has no rows under a column such as filename. Add a header, or use --input-key"
        )
    if not is_certain and (label_key or len(columns.labels) > 1):
        names = ", ".join(filter(None, table.columns))
        raise FoldNetError(f"{table.path} has the columns {names}. Choose the class's with --target-key")
    return columns
