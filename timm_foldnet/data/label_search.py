"""Which files in a folder are its label files."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from timm_foldnet.data import folders
from timm_foldnet.data.dataset import ReadOptions
from timm_foldnet.data.formats import is_image_name
from timm_foldnet.data.label_columns import label_candidates
from timm_foldnet.data.label_tables import SUFFIXES, column_key, open_table
from timm_foldnet.data.listing import files_in, image_folders, subfolders
from timm_foldnet.data.split_names import is_generic, mentioned_split, plain_split, plainness, words_of
from timm_foldnet.errors import FoldNetError
from timm_foldnet.progress import say

LABEL_FOLDERS = ("annotations", "labels", "lists", "meta", "metadata", "splits")
STANDARD_NAMES = {stem + suffix for stem in ("labels", "metadata") for suffix in (".csv", ".tsv", ".jsonl")}
MAX_FILES = 30  # more in one folder are notes on single images
_LABEL_WORDS = {"label", "labels", "metadata", "classes", "annotation", "annotations", "truth", "groundtruth", "gt"}
# Such files may name every image too.
_OTHER_WORDS = {"submission", "prediction", "predictions", "results", "license", "licence", "credits", "readme"}
_CAPTIONS = ("text", "caption", "prompt", "description")


@dataclass(frozen=True)
class LabelFile:
    path: Path
    split: str | None = None  # by its name or its folder's


def find_label_files(root: Path, options: ReadOptions) -> list[LabelFile]:
    """At most one file for each split and one for all of them, the training split's first."""
    places: list[tuple[Path, str | None]] = [(root, None)]
    for folder in subfolders(root):
        if split := mentioned_split(folder.name):
            places += [(place, split) for place in (folder, folder / folder.name, folder / "images") if place.is_dir()]
        elif folder.name.lower() in LABEL_FOLDERS:
            places.append((folder, None))
    found: dict[str | None, list[Path]] = defaultdict(list)
    for folder, folder_split in places:
        paths = files_in(folder, SUFFIXES)
        if len(paths) > MAX_FILES:
            paths = [path for path in paths if _has_usual_name(path) and not re.search(r"\d", path.stem)][:MAX_FILES]
        for path in paths:
            split = folder_split or mentioned_split(path.stem)
            if _is_label_file(path, split, root, options):
                found[split].append(path)
    if any(_has_usual_name(path) for paths in found.values() for path in paths):
        found[None] = [path for path in found[None] if _has_usual_name(path)]
    order = ("train", None, "val", "test")
    return [LabelFile(_best(found[split], root), split) for split in order if found[split]]


def mention_unused_table(root: Path) -> None:
    """For a folder that is read by its class folders, though a table in it lists images."""
    for path in files_in(root, (".csv", ".tsv"))[:MAX_FILES]:
        with suppress(FoldNetError), open_table(path) as table:
            columns, is_certain = label_candidates(table, None, None)
            if columns and (is_certain or columns.split is not None):
                say(f"The classes are the folders' names. To use {path.name} instead, give it to --data")
                return


def _has_usual_name(path: Path) -> bool:
    return bool(mentioned_split(path.stem) or _LABEL_WORDS.intersection(words_of(path.stem)))


def _best(paths: list[Path], root: Path) -> Path:
    def rank(path: Path) -> tuple[bool, bool, int]:
        return path.name.lower() in STANDARD_NAMES, _has_usual_name(path), plainness(path.stem)

    first, *others = sorted(paths, key=rank, reverse=True)
    if others and rank(others[0]) == rank(first):
        raise FoldNetError(
            f"{root} has both {first.relative_to(root)} and {others[0].relative_to(root)}. Give one of them to --data"
        )
    return first


def _is_label_file(path: Path, split: str | None, root: Path, options: ReadOptions) -> bool:
    """A file takes the place of class folders only if its name and its columns both say that it holds labels."""
    suffix, is_usual = path.suffix.lower(), _has_usual_name(path)
    if path.name == folders.TINY_IMAGENET_LABELS or _OTHER_WORDS.intersection(words_of(path.stem)):
        return False
    has_classes = _has_class_folders(root, split)
    if has_classes and not is_usual and not options.label_key:
        return False
    is_standard = path.name.lower() in STANDARD_NAMES and path.parent == root
    try:
        with open_table(path, options.image_key) as table:
            columns, is_certain = label_candidates(table, options.image_key, options.label_key)
    except FoldNetError:
        if is_standard or (is_usual and not has_classes and suffix not in (".json", ".xml")):
            raise
        return False
    if columns is None:
        return is_standard
    if is_standard:
        only_captions = all(column_key(columns.names[column]) in _CAPTIONS for column in columns.labels)
        return not (has_classes and only_captions and not options.label_key and columns.split is None)
    names_images = any(is_image_name(row[columns.file]) for row in table.sample)
    if not table.has_header and not (names_images and columns.labels) and not _is_named_as_split_list(path):
        return False  # the names of the classes, a log, or notes on one image
    gives_only_splits = not columns.labels and (columns.split is not None or _is_named_as_split_list(path))
    gives_classes = is_certain and (names_images or split is not None)
    return not has_classes or gives_classes or gives_only_splits


def _is_named_as_split_list(path: Path) -> bool:
    """As `train.txt` and `val_list.txt` are, and `train_log.txt` is not."""
    words = [word for word in words_of(path.stem) if word != "list" and word not in _LABEL_WORDS]
    return plain_split("_".join(words)) is not None


def _has_class_folders(root: Path, split: str | None) -> bool:
    children = image_folders(root)
    if splits := folders.split_folders(children):
        children = folders.class_folders(splits.get(split or "train") or splits.get("train") or root)
    elif len(children) == 1:
        children = folders.class_folders(children[0])
    # images_part_1 and images_part_2 are no classes, as cat_photos and dog_photos are.
    subjects = {tuple(w for w in words_of(child.name) if not is_generic(w)) for child in children}
    is_sharded = any(is_generic(child.name) for child in children) or (
        len(subjects) == 1 and any(map(is_generic, words_of(children[0].name)))
    )
    return len(children) > 1 and not is_sharded
