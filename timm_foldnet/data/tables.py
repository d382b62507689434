"""Parquet files and Hub datasets. `datasets` keeps both as memory-mapped Arrow files, so any size can be read."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from PIL import Image

from timm_foldnet.data.dataset import LABEL_COLUMNS, Dataset, Split, file_fingerprint, indices, ordered, split_name
from timm_foldnet.data.images import read_image
from timm_foldnet.errors import FoldNetError, brief


@dataclass(frozen=True)
class _TableImages:
    table: Any
    column: str
    name: str

    def __call__(self, index: int, at_least: tuple[int, int] | None = None) -> Image.Image:
        return read_image(self.encoded(index), f"in row {index} of {self.name}", at_least)

    def encoded(self, index: int) -> bytes:
        cell = self.table.fast_slice(index, 1)[self.column][0].as_py()
        source = cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
        if isinstance(source, str):
            return Path(source).read_bytes() if Path(source).is_file() else b""
        return source or b""


def open_parquet(root: Path, files: list[Path], image_key: str | None, label_key: str | None) -> Dataset:
    groups: dict[str | None, list[Path]] = {}
    for file in files:
        words = re.split(r"[^a-z]+", str(file.relative_to(root) if root.is_dir() else file.name).lower())
        groups.setdefault(next(filter(None, map(split_name, reversed(words))), None), []).append(file)
    if None in groups and len(groups) > 1:
        raise FoldNetError(f"cannot tell the split of {groups[None][0]}. Put train, val or test in its name")
    tables, fingerprints = {}, {}
    datasets.disable_progress_bars()
    for split, group in groups.items():
        name = split or "train"
        fingerprints[name] = file_fingerprint(group)
        try:
            tables[name] = datasets.Dataset.from_parquet([str(file) for file in group])
        except (datasets.exceptions.DatasetsError, ValueError) as error:
            cause = brief(error.__cause__ or error)
            raise FoldNetError(f"cannot read the {name} Parquet files of {root}: {cause}. Write them again") from error
    return _from_tables(root.stem, tables, fingerprints, image_key, label_key)


def open_hub(repo: str, image_key: str | None, label_key: str | None, config: str | None) -> Dataset:
    try:
        loaded = datasets.load_dataset(repo, config)
    except Exception as error:  # the clients below `datasets` raise many unrelated types
        raise FoldNetError(
            f"{repo} is not a folder here, and the Hub did not give it ({brief(error)}). "
            "Check the name and the network, or pass a local copy to --data"
        ) from error
    tables = {name: table for split, table in loaded.items() if (name := split_name(split))}
    fingerprints = {name: f"{repo}/{table._fingerprint}" for name, table in tables.items()}
    return _from_tables(repo, tables, fingerprints, image_key, label_key)


def from_datasets(
    source: datasets.Dataset | datasets.DatasetDict, image_key: str | None = None, label_key: str | None = None
) -> Dataset:
    parts = source if isinstance(source, dict) else {"train": source}
    tables = {
        name: datasets.Dataset(table.with_format("arrow")[:], table.info)
        for split, table in parts.items()
        if (name := split_name(split))
    }
    fingerprints = {name: table._fingerprint for name, table in tables.items()}
    return _from_tables("dataset", tables, fingerprints, image_key, label_key)


def _column(name: str, table: Any, given: str | None, flag: str, *candidates: list[str]) -> str:
    found = [given] if given else next((columns for columns in candidates if columns), [])
    if len(found) != 1 or found[0] not in table.column_names:
        raise FoldNetError(f"{name} has the columns {', '.join(table.column_names)}. Choose one with {flag}")
    return found[0]


def _holds_images(kind: pa.DataType) -> bool:
    encoded = pa.types.is_binary(kind) or pa.types.is_large_binary(kind)
    return encoded or (pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0)


def _from_tables(
    name: str, tables: dict[str, Any], fingerprints: dict[str, str], image_key: str | None, label_key: str | None
) -> Dataset:
    declared: list[str] = []
    found = {}
    for split, table in sorted(tables.items(), key=lambda item: item[0] != "train"):
        images = _column(
            name, table, image_key, "--input-key", [f.name for f in table.data.schema if _holds_images(f.type)]
        )
        others = [column for column in table.column_names if column != images]
        named = [column for column in others if column.lower() in LABEL_COLUMNS]
        typed = [column for column in others if isinstance(table.features[column], datasets.ClassLabel)]
        if not others and split != "train":
            continue
        column = _column(name, table, label_key, "--target-key", named, typed, others)
        values = table.data.column(column).to_pylist()
        unlabelled = [row for row, value in enumerate(values) if value is None or value == -1]
        if len(unlabelled) == len(values):
            continue
        if unlabelled:
            raise FoldNetError(f"row {unlabelled[0]} of {name} ({split}) has no label. Label or remove it")
        if not isinstance(values[0], int | str):
            raise FoldNetError(
                f"column {column} of {name} holds no class numbers or names. Choose one with --target-key"
            )
        names = getattr(table.features[column], "names", [])
        if names and not 0 <= min(values) <= max(values) < len(names):
            raise FoldNetError(f"{name} ({split}) has labels outside its {len(names)} classes. Correct column {column}")
        declared += names
        labels = [names[value] if names else str(value) for value in values]
        found[split] = labels, _TableImages(table.data, images, f"{name} ({split})")
    if not found:
        raise FoldNetError(f"{name} has no labelled images in a train, val or test split. Check --data")
    classes = list(dict.fromkeys([*declared, *ordered(label for labels, _ in found.values() for label in labels)]))
    splits = {
        split: Split(indices(labels, classes), images, f"{fingerprints[split]}/{images.column}", encoded=images.encoded)
        for split, (labels, images) in found.items()
    }
    return Dataset(name, classes, splits)
