"""Image folders: one folder a class, with or without split folders above or below them."""

import os
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from timm_foldnet.data.dataset import Dataset, ReadOptions, indices, ordered
from timm_foldnet.data.labels import join_splits, some, spelling
from timm_foldnet.data.listing import (
    PathList,
    Visited,
    file_split,
    image_files,
    image_folders,
    loose_image,
    report_unsupported,
    subfolders,
)
from timm_foldnet.data.split_names import is_generic, mentioned_split, plain_split, plainness
from timm_foldnet.data.text import open_text
from timm_foldnet.errors import FoldNetError
from timm_foldnet.progress import say

TINY_IMAGENET_LABELS = "val_annotations.txt"
CVAT_UNLABELLED = "no_label"
UNLABELLED = {"unknown", "unlabeled", "unlabelled", "nolabel"}  # loaders need a folder even where there is no class


@dataclass(frozen=True)
class ClassFolder:
    name: str
    path: Path


def recognises(path: Path, options: ReadOptions) -> bool:
    """Not a folder that only wraps the dataset, as an archive's does."""
    children = image_folders(path) if path.is_dir() else []
    if len(children) != 1:
        return bool(children)
    (child,) = children
    if plain_split(child.name):
        return bool(class_folders(child))
    return not (is_generic(child.name) or image_folders(child))


def read(path: Path, options: ReadOptions) -> Dataset:
    children = image_folders(path)
    if splits := split_folders(children):
        layout = _splits_above_classes(path, children, splits)
    elif all(_holds_only_splits(child) for child in children):
        layout = _splits_below_classes(children)
    else:
        _check_are_classes(path, children)
        layout = {"train": _classes_in(path, children)}
    parts = read_class_folders(path, layout)
    for split, folder in splits.items():
        if (annotations := _unwrapped(folder) / TINY_IMAGENET_LABELS).is_file() and split not in parts:
            parts[split] = _tiny_imagenet_split(path, annotations)
    if not parts:
        raise FoldNetError(
            f"{path} has images in {some([child.name for child in children])}, with no class folders and no label "
            f"file. Lay them out as {children[0] / 'CLASS' / 'IMAGE.jpg'}, or give a label file to --data"
        )
    for split, folder in splits.items():
        if split not in parts:
            say(f"{folder.name}/ has no class folders, and is not used")
    return replace(join_splits(parts), name=path.name)


def split_folders(children: list[Path]) -> dict[str, Path]:
    """Which of a folder's subfolders is each split. `seg_train` is one only if it is laid out as one."""
    mentions = [child for child in children if mentioned_split(child.name)]
    if not any(plain_split(child.name) for child in mentions):
        others = [child for child in children if child not in mentions]
        if not any(len(class_folders(child)) > 1 for child in mentions):
            return {}
        if len(mentions) == 1 and any(class_folders(child) for child in others):
            return {}
    rivals: dict[str, list[tuple[tuple[bool, int], Path]]] = defaultdict(list)
    for child in mentions:
        rivals[str(mentioned_split(child.name))].append(((bool(class_folders(child)), plainness(child.name)), child))
    chosen = {}
    for split, ranked in rivals.items():
        best = max(rank for rank, _ in ranked)
        first, *tied = [child for rank, child in ranked if rank == best]
        if tied and best[0]:
            raise FoldNetError(f"{first} and {tied[0]} are both the {split} split. Rename or merge one")
        chosen[split] = first
    return chosen


def class_folders(split: Path) -> list[Path]:
    """The folders of a split's classes. There are none in `test/images` or `test/unknown`."""
    children = image_folders(_unwrapped(split))
    if len(children) == 1 and spelling(children[0].name) in UNLABELLED:
        return []
    return children


def _unwrapped(split: Path) -> Path:
    """`training_set/training_set` or `train/images`, where that is all that a split holds."""
    children = image_folders(split)
    if len(children) != 1 or (split / TINY_IMAGENET_LABELS).is_file():
        return split
    (child,) = children
    is_doubled = mentioned_split(split.name) and mentioned_split(child.name) == mentioned_split(split.name)
    holds_classes = not loose_image(child) and len(image_folders(child)) > 1
    return _unwrapped(child) if is_doubled or is_generic(child.name) or holds_classes else split


def labelled_folders(split: Path) -> list[ClassFolder]:
    folder = _unwrapped(split)
    if (folder / TINY_IMAGENET_LABELS).is_file() and [child.name for child in subfolders(folder)] == ["images"]:
        return []
    return _classes_in(folder, class_folders(split))


def _classes_in(folder: Path, children: list[Path]) -> list[ClassFolder]:
    if children and (loose := loose_image(folder)):
        raise FoldNetError(f"{loose} is in no class folder. Move it into one, or out of the dataset")
    names = {child.name for child in children}
    for child in children:
        if len(repeated := sorted(names & {inner.name for inner in subfolders(child)})) > 1:
            if any((child / name).is_symlink() for name in repeated):
                continue  # the listing names the link
            raise FoldNetError(
                f"{child} holds the classes {some(repeated)} again. Move it out, or give that folder to --data"
            )
    if CVAT_UNLABELLED in names:
        say(f"{CVAT_UNLABELLED}/ holds the images that CVAT has no class for, and is not used")
    return [ClassFolder(child.name, child) for child in children if child.name != CVAT_UNLABELLED]


def _splits_above_classes(root: Path, children: list[Path], splits: dict[str, Path]) -> dict[str, list[ClassFolder]]:
    layout = {split: labelled_folders(folder) for split, folder in splits.items()}
    others = [child for child in children if child not in splits.values()]
    if not layout.get("train") and any(not mentioned_split(child.name) for child in others):
        name = next(iter(splits.values())).name
        raise FoldNetError(
            f"{root} has {some([child.name for child in others])} beside {name}/, which names a split. "
            "Move the classes into a new train/, or rename the training folder to train"
        )
    for other in others:
        say(f"{other.name}/ is not the train, val or test folder, and is not used")
    return layout


def _holds_only_splits(folder: Path) -> bool:
    """As `cats` does in `cats/train/1.jpg`."""
    children = [] if loose_image(folder) else image_folders(folder)
    return bool(children) and all(plain_split(child.name) for child in children)


def _splits_below_classes(children: list[Path]) -> dict[str, list[ClassFolder]]:
    layout = defaultdict(list)
    for child in children:
        for inner in image_folders(child):
            if len(class_folders(inner)) > 1:
                raise FoldNetError(
                    f"{child.parent} holds several datasets: {some([c.name for c in children])}. Give one to --data"
                )
            layout[str(plain_split(inner.name))].append(ClassFolder(child.name, inner))
    return layout


def _check_are_classes(root: Path, children: list[Path]) -> None:
    """Refuse folders that may as well be splits in another language, versions of a dataset, or whole datasets."""
    owners: dict[str, tuple[Path, int]] = {}  # by a subfolder's name: a folder that has it, and how many that has
    for child in children:
        inner = [] if loose_image(child) else class_folders(child)
        training = [folder for folder in inner if plain_split(folder.name) == "train"]
        if training and (_holds_only_splits(child) or len(class_folders(training[0])) > 1):
            raise FoldNetError(f"{child} has split folders, and others beside it have none. Give it to --data")
        if shared := [folder.name for folder in inner if spelling(folder.name) in owners]:
            other, count = owners[spelling(shared[0])]
            if len(shared) > 1 or min(count, len(inner)) == 1 < max(count, len(inner)):
                raise FoldNetError(
                    f"{other.name}/ and {child.name}/ in {root} both hold {some(shared)}. If they are splits, rename "
                    "them to train, val or test; if they are classes, move them into a new train/"
                )
        if is_generic(child.name) and len(inner) > 1:
            raise FoldNetError(
                f"{root} has {some([c.name for c in children])}, and the classes seem to be in {child}. "
                "Give that folder to --data"
            )
        owners.update({spelling(folder.name): (child, len(inner)) for folder in inner})


def read_class_folders(root: Path, layout: dict[str, list[ClassFolder]]) -> dict[str, Dataset]:
    """Each split that has classes, as a dataset of its own."""
    parts, unsupported = {}, list[str]()
    in_training: Visited = {}
    for split in sorted(layout, key=lambda split: split != "train"):
        visited = in_training if split == "train" else dict(in_training)  # val may be a link to test
        paths, names, counts = PathList(root), [], []
        for folder in layout[split]:
            before = len(paths)
            for path in image_files(folder.path, visited, unsupported):
                paths.append(path)
            names.append(unicodedata.normalize("NFC", folder.name))  # macOS stores accents decomposed
            counts.append(len(paths) - before)
        for parent in {folder.path.parent for folder in layout[split]}:
            for empty in sorted(set(subfolders(parent)) - set(image_folders(parent))):
                list(image_files(empty, None, unsupported))  # a class may be all raw files
        if names:
            classes = ordered(names)
            labels = np.repeat(indices(names, classes), counts)
            parts[split] = Dataset(str(root), classes, {split: file_split(paths, labels)})
    report_unsupported(unsupported)
    return {split: parts[split] for split in layout if split in parts}


def _tiny_imagenet_split(root: Path, annotations: Path) -> Dataset:
    with open_text(annotations) as lines:
        class_of = {row[0]: row[1] for row in map(str.split, lines) if len(row) > 1}
    images = annotations.with_name("images")
    files = list(image_files(images))
    names = [file.rpartition(os.sep)[2] for file in files]
    if unmatched := class_of.keys() ^ set(names):
        raise FoldNetError(f"{min(unmatched)} is in only one of {annotations} and {images}. Unpack the dataset again")
    classes = ordered(class_of.values())
    labels = indices([class_of[name] for name in names], classes)
    return Dataset(str(root), classes, {"val": file_split(PathList(root, files), labels)})
