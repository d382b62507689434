"""The class and the split of each image, gathered row by row from label files."""

import re
import unicodedata
from array import array
from dataclasses import dataclass, field
from functools import lru_cache

from timm_foldnet.data.image_finder import ImageFinder
from timm_foldnet.data.label_columns import BadCell, Columns
from timm_foldnet.data.label_tables import Table
from timm_foldnet.data.labels import ONE_LABEL_ONLY, combined_label, some
from timm_foldnet.data.split_names import split_of_folders
from timm_foldnet.errors import FoldNetError

SPLITS = ("train", "val", "test")
NONE = -1
MAX_CLASSES = 1_000_000


@dataclass
class Assignments:
    """A few bytes an image, however many rows there are."""

    finder: ImageFinder
    classes: dict[str, int] = field(default_factory=dict)  # numbered as they first come
    first_rows: dict[str, str] = field(default_factory=dict)  # where each class first comes, for a message
    labels: array = field(default_factory=lambda: array("i"))  # by image: a class's number, or NONE
    splits: array = field(default_factory=lambda: array("b"))  # by image: an index into SPLITS, or NONE
    _spellings: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._grow()

    def add_table(self, table: Table, columns: Columns, file_split: str | None) -> None:
        folder = table.path.parent
        is_below = folder != self.finder.root and folder.is_relative_to(self.finder.root)
        base = f"{folder.relative_to(self.finder.root).as_posix()}/" if is_below else ""
        labels_of = lru_cache(2**16)(columns.labels_of)
        for number, cells in table.rows:
            try:
                split = file_split
                if columns.split is not None:
                    split = columns.split_of(cells[columns.split]) or file_split or "train"
                labels = labels_of(tuple(cells[column] for column in columns.labels)) if columns.labels else []
                if len(labels) > 1:
                    raise BadCell(f"{cells[columns.file]} has the labels {some(labels)}. {ONE_LABEL_ONLY}")
                is_blank = bool(columns.labels) and not labels
                if is_blank and (split == "test" or columns.is_export):
                    continue
                image = self.finder.find(cells[columns.file], base, split)
                if is_blank and (split or self.split_by_path(image)) != "test":
                    raise BadCell("there is no class. Fill it in, or remove the row")
                if not columns.labels:  # a list of files, whose classes are elsewhere
                    split = split or self.split_by_path(image) or "train"
                if labels and labels[0] not in self.classes:
                    self.add_class(labels[0], table.where(number))
                self._assign(image, self.classes[labels[0]] if labels else NONE, split)
            except BadCell as error:
                raise FoldNetError(f"{table.where(number)}: {error}") from None
        if label := combined_label(self.classes):
            raise FoldNetError(
                f"{self.first_rows[label]}: {label!r} seems to list several classes. {ONE_LABEL_ONLY}. "
                "If it is one class, join its words with _"
            )

    def folders_of(self, image: int) -> list[str]:
        return self.finder.paths.relative(image).replace("\\", "/").split("/")[:-1]

    def split_by_path(self, image: int, label: str | None = None) -> str | None:
        """`val/1.jpg` is in val, unless val is its class. The folders above the dataset say nothing."""
        folders = self.folders_of(image)
        if folders and (not folders[0] or folders[0].endswith(":")):
            return None
        return split_of_folders(folders[:-1] if folders and folders[-1] == label else folders)

    def add_class(self, label: str, where: str) -> None:
        if (first := self._spellings.setdefault(_meaning(label), label)) != label:
            raise BadCell(f"{label!r} may be the class {first!r}. Spell them alike, or apart")
        if len(self.classes) == MAX_CLASSES:
            raise BadCell(f"this is past the limit of {MAX_CLASSES:,} classes. Choose the column with --target-key")
        self.classes[label] = len(self.classes)
        self.first_rows[label] = where

    def _assign(self, image: int, label: int, split: str | None) -> None:
        if image >= len(self.labels):
            self._grow()
        if label != NONE:
            if self.labels[image] not in (NONE, label):
                before = list(self.classes)[self.labels[image]]
                name = self.finder.paths.relative(image)
                raise BadCell(f"{name} is listed before with the class {before!r}. {ONE_LABEL_ONLY}")
            self.labels[image] = label
        if split is not None:
            if self.splits[image] not in (NONE, SPLITS.index(split)):
                name = self.finder.paths.relative(image)
                raise BadCell(f"{name} is listed before in {SPLITS[self.splits[image]]}. Keep it in one split")
            self.splits[image] = SPLITS.index(split)

    def _grow(self) -> None:
        for values in (self.labels, self.splits):
            values.extend(array(values.typecode, [NONE]) * (len(self.finder.paths) - len(values)))


def _meaning(label: str) -> str:
    """What is left of a class name without the differences that typing and spreadsheets bring in."""
    return re.sub(r"^(-?)0*(\d+)(?:[.,]0+)?$", r"\1\2", unicodedata.normalize("NFKC", label).casefold().rstrip("."))
