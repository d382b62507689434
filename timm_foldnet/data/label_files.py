"""Images whose classes, and perhaps splits, are listed in label files."""

import os
import unicodedata
from dataclasses import replace
from pathlib import Path

import numpy as np

from timm_foldnet.data import folders
from timm_foldnet.data.dataset import Dataset, ReadOptions, ordered
from timm_foldnet.data.image_finder import ImageFinder
from timm_foldnet.data.label_columns import Columns, choose_columns, label_candidates
from timm_foldnet.data.label_rows import NONE, SPLITS, Assignments
from timm_foldnet.data.label_search import LABEL_FOLDERS, STANDARD_NAMES, LabelFile, find_label_files
from timm_foldnet.data.label_tables import LIST_SUFFIXES, SUFFIXES, Table, clean, column_key, open_table
from timm_foldnet.data.labels import join_splits
from timm_foldnet.data.listing import file_split, image_files, image_folders
from timm_foldnet.data.split_names import is_generic, plain_split
from timm_foldnet.data.text import open_text
from timm_foldnet.errors import FoldNetError
from timm_foldnet.progress import say

CLASS_LISTS = ("classes.txt", "class_names.txt", "labels.txt", "label_list.txt", "synsets.txt")
MINUS_ONE = ("-1", "-1.0")


def recognises(path: Path, options: ReadOptions) -> bool:
    return path.suffix.lower() in SUFFIXES if path.is_file() else bool(find_label_files(path, options))


def read(path: Path, options: ReadOptions) -> Dataset:
    files = [LabelFile(path)] if path.is_file() else find_label_files(path, options)
    root = path.parent if path.is_file() else path
    if path.is_file() and root.name.lower() in LABEL_FOLDERS and not any(image_files(root)):
        root = root.parent
    found = _read_rows(root, files, options)
    names = _class_names(found, files, path.is_dir())
    labels, splits = np.array(found.labels), _splits(found, names, path.is_dir())
    _drop_hidden_labels(labels, splits, names)
    paths = found.finder.paths
    del found  # the finder's index is no longer needed

    used = ordered(names[label] for label in np.unique(labels) if label != NONE)
    if not used:
        raise FoldNetError(f"{files[0].path} gives no image a class. Add or fill in a column named label")
    position = {name: index for index, name in enumerate(used)}
    renumbered = np.array([position.get(name, NONE) for name in names])
    order = paths.sorted_indices()
    dataset = Dataset(root.name, used, {})
    for number, split in enumerate(SPLITS):
        rows = order[((splits == number) & (labels != NONE))[order]]
        if len(rows):
            dataset.splits[split] = file_split(paths, renumbered[labels[rows]], rows)
    unused = int((labels == NONE).sum())
    if path.is_dir() and unused:
        dataset = _with_split_folders(dataset, root)
        unused = len(paths) - sum(len(split.labels) for split in dataset.splits.values())
    if unused > 0:
        say(f"{unused:,} images beside {files[0].path.name} have no class in it, and are not used")
    return dataset


def _read_rows(root: Path, files: list[LabelFile], options: ReadOptions) -> Assignments:
    found, first = None, None
    for file in files:
        with open_table(file.path, options.image_key) as table:
            columns = _columns_like(first, table, options) if first else None
            if first and columns is None:
                say(f"{file.path.name} has no column of classes, and is not used")
                continue
            columns = columns or choose_columns(table, options.image_key, options.label_key)
            first = first or (columns if columns.labels else None)
            found = found or Assignments(ImageFinder(root))  # only now, so that a bad file is refused at once
            found.add_table(table, columns, file.split)
    assert found is not None
    return found


def _columns_like(first: Columns, table: Table, options: ReadOptions) -> Columns | None:
    """A later file's columns. A competition's test.csv has the training file's, without the class."""
    label = first.names[first.labels[0]]
    if len(first.labels) == 1 and column_key(label) in map(column_key, table.columns):
        return choose_columns(table, options.image_key, label)
    columns, is_certain = label_candidates(table, options.image_key, None)
    if columns and not options.label_key and is_certain:
        return columns
    return columns if columns and not columns.labels and not table.has_header else None


def _class_names(found: Assignments, files: list[LabelFile], in_folder: bool) -> list[str]:
    """The name of each class's number. An image that a list only puts in a split gets its folder's class."""
    names = list(found.classes)
    if not names:
        numbers: dict[str, int] = {}
        for image in np.flatnonzero(np.asarray(found.splits) != NONE).tolist():
            if name := _folder_class(found, image):
                found.labels[image] = numbers.setdefault(name, len(numbers))
        return list(numbers)
    first = files[0].path
    is_list = first.suffix.lower() in LIST_SUFFIXES
    if all(name.isdecimal() for name in names) and (is_list or (in_folder and first.name not in STANDARD_NAMES)):
        return _names_from_list(names, found.finder.root, first) or _names_from_folders(found) or names
    return names


def _folder_class(found: Assignments, image: int) -> str | None:
    parents = found.folders_of(image)
    if not parents or is_generic(parents[-1]) or (len(parents) == 1 and plain_split(parents[0])):
        return None
    return unicodedata.normalize("NFC", parents[-1])


def _names_from_folders(found: Assignments) -> list[str] | None:
    """For numbered classes that each have a folder to themselves."""
    names: dict[int, str] = {}
    for image, label in enumerate(found.labels):
        if label != NONE and (name := _folder_class(found, image)) and names.setdefault(label, name) != name:
            return None
    is_one_to_one = len(set(names.values())) == len(found.classes)
    return [names[label] for label in range(len(names))] if is_one_to_one else None


def _names_from_list(numbers: list[str], root: Path, label_file: Path) -> list[str] | None:
    """For numbered classes, from lines of `name` that count from 0, or of `number name`."""
    for path in (place / name for place in (label_file.parent, root) for name in CLASS_LISTS):
        if path == label_file or not path.is_file():
            continue
        with open_text(path) as file:
            lines = [line for line in map(clean, file) if line]
        pairs = [line.partition(" ") for line in lines]
        if all(number.isdecimal() and name for number, _, name in pairs):
            by_number = {int(number): name for number, _, name in pairs}
        else:
            counts_from_one = {int(number) for number in numbers} == set(range(1, len(lines) + 1))
            by_number = dict(enumerate(lines, int(counts_from_one)))
        names = [by_number.get(int(number), "") for number in numbers]
        if all(names) and len(set(names)) == len(names):
            return names
    return None


def _splits(found: Assignments, names: list[str], in_folder: bool) -> np.ndarray:
    """Where no row says, the image's folder does. Images that are all in one such folder are the training split."""
    splits = np.array(found.splits)
    unstated = np.flatnonzero((splits == NONE) & (np.asarray(found.labels) != NONE))
    for image in map(int, unstated):
        splits[image] = SPLITS.index(found.split_by_path(image, names[found.labels[image]]) or "train")
    if not in_folder and len(np.unique(splits[unstated])) == 1:
        splits[unstated] = SPLITS.index("train")
    return splits


def _drop_hidden_labels(labels: np.ndarray, splits: np.ndarray, names: list[str]) -> None:
    """-1 stands for a withheld label, unless the training images have it beside other classes."""
    is_minus_one = np.isin(labels, [number for number, name in enumerate(names) if name in MINUS_ONE])
    reference = (labels != NONE) & (splits == SPLITS.index("train"))
    if not reference.any():
        reference = labels != NONE
    if not (is_minus_one[reference].any() and not is_minus_one[reference].all()):
        labels[is_minus_one] = NONE


def _with_split_folders(dataset: Dataset, root: Path) -> Dataset:
    """Add the splits that have class folders instead of a label file."""
    layout = {
        split: folders.labelled_folders(folder)
        for split, folder in folders.split_folders(image_folders(root)).items()
        if split not in dataset.splits and not _has_image_in(dataset, folder)
    }
    parts = folders.read_class_folders(root, layout)
    if not parts:
        return dataset
    for name, split in dataset.splits.items():
        classes = [dataset.classes[label] for label in np.unique(split.labels)]
        renumbered = replace(split, labels=np.unique(split.labels, return_inverse=True)[1])
        parts[name] = Dataset(str(root), classes, {name: renumbered})
    return replace(join_splits({split: parts[split] for split in SPLITS if split in parts}), name=dataset.name)


def _has_image_in(dataset: Dataset, folder: Path) -> bool:
    prefix = f"{folder}{os.sep}"
    names = (split.name(row) for split in dataset.splits.values() for row in range(len(split.labels)))
    return any(name.startswith(prefix) for name in names)
