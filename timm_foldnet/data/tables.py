"""Tables of the `datasets` library, which keeps them as memory-mapped Arrow files, so any size can be read."""

import hashlib
import os
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from timm_foldnet.data.dataset import (
    LABEL_COLUMNS,
    Dataset,
    ReadOptions,
    encoded_split,
    file_fingerprint,
    indices,
    ordered,
)
from timm_foldnet.data.images import UnreadableImage, read_image
from timm_foldnet.data.known import with_known_facts
from timm_foldnet.data.labels import ONE_LABEL_ONLY, combined_label, some
from timm_foldnet.data.split_names import mentioned_split, plainness
from timm_foldnet.errors import FoldNetError, brief
from timm_foldnet.progress import say

Label = int | str | None


@dataclass(frozen=True)
class _TableImages:
    table: datasets.Dataset  # of the images' column alone, in Arrow's format
    title: str

    def __call__(self, row: int, at_least: tuple[int, int] | None = None) -> Image.Image:
        return read_image(self.encoded(row), self.name(row), at_least)

    def encoded(self, row: int) -> bytes:
        cell = self.table[int(row)].column(0)[0].as_py()
        source = cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
        if not isinstance(source, str):
            return source or b""
        try:
            if source.startswith("zip://"):  # zip://MEMBER::ARCHIVE
                member, _, archive = source.removeprefix("zip://").partition("::")
                return _open_zip(archive, os.getpid(), Path(archive).stat().st_mtime_ns).read(member)
            return Path(source).read_bytes()
        except (OSError, KeyError, zipfile.BadZipFile) as error:
            raise UnreadableImage(self.name(row), brief(error)) from error

    def name(self, row: int) -> str:
        return f"row {row} of {self.title}"


@lru_cache(maxsize=64)
def _open_zip(path: str, process: int, modified: int) -> zipfile.ZipFile:
    """Kept open, since opening reads the whole list of members. Forked workers must not share its position."""
    return zipfile.ZipFile(path)


@contextmanager
def without_progress_bars() -> Iterator[None]:
    were_on = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        if were_on:
            datasets.enable_progress_bars()


def from_datasets(
    source: datasets.Dataset | datasets.DatasetDict, image_key: str | None = None, label_key: str | None = None
) -> Dataset:
    """A `datasets.Dataset`, which becomes the training split, or a `DatasetDict` of splits."""
    tables = source if isinstance(source, Mapping) else {"train": source}
    if not all(isinstance(table, datasets.Dataset) for table in tables.values()):
        raise FoldNetError("the data is not a datasets.Dataset or DatasetDict. Load it without streaming=True")
    name = next((table.info.dataset_name for table in tables.values()), None) or "the dataset"
    return with_known_facts(from_tables(name, tables, ReadOptions(image_key, label_key)))


def from_tables(
    name: str, tables: Mapping[str, datasets.Dataset], options: ReadOptions, versions: Mapping[str, str] | None = None
) -> Dataset:
    """`versions` has, by the same keys as `tables`, a text that changes when a table's source does."""
    declared: list[str] = []
    found = {}
    minus_one_is_class = None
    for split, key in _splits(name, [str(key) for key in tables]).items():
        table, title = tables[key], f"{name} ({split})"
        with_images = [field.name for field in table.data.schema if _holds_images(field.type)]
        image_column = _column(name, table, options.image_key, "--input-key", with_images)
        others = [column for column in table.column_names if column != image_column]
        named = [column for column in others if column.lower() in LABEL_COLUMNS]
        typed = [column for column in others if isinstance(table.features[column], datasets.ClassLabel)]
        if not others and split != "train":
            continue
        column = _column(name, table, options.label_key, "--target-key", named, typed, others)
        values, names = _label_values(table, column, title), _declared_names(table.features[column])
        if minus_one_is_class is None:  # the first split is the training split, if there is one
            minus_one_is_class = not names and -1 in values and len(set(values)) > 1
        unlabelled = [row for row, v in enumerate(values) if v is None or (v == -1 and not minus_one_is_class)]
        if len(unlabelled) == len(values):
            continue
        if unlabelled:
            raise FoldNetError(f"row {unlabelled[0]} of {title} has no label. Label or remove it")
        if names and not set(values) <= set(range(len(names))):
            raise FoldNetError(f"{title} has labels outside its {len(names)} classes. Correct column {column}")
        labels = [names[value] if names and isinstance(value, int) else str(value) for value in values]
        if not names and (label := combined_label(dict.fromkeys(labels))):
            raise FoldNetError(f"{label!r} in {title} seems to list several classes. {ONE_LABEL_ONLY}")
        declared += names
        images = _TableImages(table.select_columns([image_column]).with_format("arrow"), title)
        found[split] = images, labels, _fingerprint(table, image_column, versions[key] if versions else None)
    if not found:
        raise FoldNetError(f"{name} has no labelled images in a train, val or test split. Check --data")
    classes = list(dict.fromkeys([*declared, *ordered(label for _, labels, _ in found.values() for label in labels)]))
    splits = {
        split: encoded_split(images, indices(labels, classes), fingerprint)
        for split, (images, labels, fingerprint) in found.items()
    }
    return Dataset(name, classes, splits)


def _splits(name: str, keys: list[str]) -> dict[str, str]:
    """The key of each of our splits, with the training split first."""
    if len(keys) == 1:
        return {mentioned_split(keys[0]) or "train": keys[0]}
    chosen = {}
    for split in ("train", "val", "test"):
        rivals = sorted((key for key in keys if mentioned_split(key) == split), key=plainness, reverse=True)
        if len(rivals) > 1 and plainness(rivals[0]) == plainness(rivals[1]) and split == "train":
            raise FoldNetError(f"{name} has several training splits: {some(rivals)}. Save one, and give it to --data")
        if rivals:
            chosen[split] = rivals[0]
    if unused := [key for key in keys if key not in chosen.values()]:
        say(f"{name} also has the splits {some(unused)}, which are not used")
    return chosen


def _column(name: str, table: datasets.Dataset, given: str | None, flag: str, *candidates: list[str]) -> str:
    found = [given] if given else next((columns for columns in candidates if columns), [])
    if len(found) != 1 or found[0] not in table.column_names:
        raise FoldNetError(f"{name} has the columns {', '.join(table.column_names)}. Choose one with {flag}")
    return found[0]


def _label_values(table: datasets.Dataset, column: str, title: str) -> list[Label]:
    values = table.select_columns([column]).with_format("arrow")[:].column(0).to_pylist()
    for row, value in enumerate(values):
        if isinstance(value, list):
            if len(value) > 1:
                raise FoldNetError(f"row {row} of {title} has {len(value)} values in {column}. {ONE_LABEL_ONLY}")
            value = value[0] if value else None
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if not isinstance(value, Label):
            raise FoldNetError(
                f"column {column} of {title} holds no class numbers or names. Choose one with --target-key"
            )
        values[row] = value
    return values


def _declared_names(feature: object) -> list[str]:
    """The names of a ClassLabel, or of a list of them."""
    return getattr(getattr(feature, "feature", feature), "names", [])


def _stored_paths(cells: pa.ChunkedArray) -> list[str]:
    """The paths in a column of images, for the rows that hold no bytes."""
    if pa.types.is_struct(cells.type) and cells.type.get_field_index("path") >= 0:
        cells = pc.struct_field(cells, "path").filter(pc.is_null(pc.struct_field(cells, "bytes")))
    is_text = pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type)
    return cells.drop_null().to_pylist() if is_text else []


def _fingerprint(table: datasets.Dataset, column: str, version: str | None) -> str:
    """A table that only points at files does not change when they do."""
    files = dict.fromkeys(path.rpartition("::")[2] for path in _stored_paths(table.data.column(column)))
    parts = version or table._fingerprint, column, file_fingerprint(files)  # the library has no public name for it
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def _holds_images(kind: pa.DataType) -> bool:
    encoded = pa.types.is_binary(kind) or pa.types.is_large_binary(kind)
    return encoded or (pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0)
