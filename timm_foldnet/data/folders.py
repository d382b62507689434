"""Image folders: one folder a class, with or without split folders above them, and Tiny ImageNet's layout."""

import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from timm_foldnet.data.dataset import Dataset, Split, file_fingerprint, indices, ordered, split_name
from timm_foldnet.data.formats import is_image_name
from timm_foldnet.data.images import read_image
from timm_foldnet.errors import FoldNetError
from timm_foldnet.progress import say


@dataclass(frozen=True)
class _FileImages:
    paths: list[str]

    def __call__(self, index: int, at_least: tuple[int, int] | None = None) -> Image.Image:
        return read_image(self.paths[index], self.paths[index], at_least)

    def encoded(self, index: int) -> bytes:
        return Path(self.paths[index]).read_bytes()


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def subfolders(folder: Path) -> list[Path]:
    return sorted(Path(entry) for entry in os.scandir(folder) if entry.is_dir() and not is_clutter(entry.name))


def image_files(folder: Path) -> Iterator[str]:
    """Every image below `folder`, in a fixed order, holding one folder's names at a time."""

    def refuse(error: OSError) -> None:
        raise error  # a folder that cannot be listed must not pass for an empty one

    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = sorted(name for name in folders if not is_clutter(name))
        for name in folders:
            link = Path(parent, name)
            if link.is_symlink() and Path(parent).resolve().is_relative_to(link.resolve()):
                raise FoldNetError(f"{link} links to a folder above itself. Remove the link")
        yield from (f"{parent}{os.sep}{name}" for name in sorted(names) if is_image_name(name) and not is_clutter(name))


def open_folder(root: Path) -> Dataset:
    folders = subfolders(root)
    roots: dict[str, Path] = {}
    for folder in folders:
        if (name := split_name(folder.name)) and roots.setdefault(name, folder) != folder:
            raise FoldNetError(f"{roots[name]} and {folder} are both the {name} split. Rename or merge one")
    if not roots and len(folders) == 1 and any(split_name(f.name) for f in subfolders(folders[0])):
        return open_folder(folders[0])  # the folder that an archive unpacks to
    if roots and (others := [folder for folder in folders if not split_name(folder.name) and any(image_files(folder))]):
        if "train" not in roots or not subfolders(roots["train"]):
            name = next(iter(roots.values())).name
            raise FoldNetError(f"{root} has classes beside {name}/, which names a split. Move them into a new train/")
        say(f"{others[0]} is not a train, val or test folder, and is not used")
    listed = {name: _labelled(folder, name) for name, folder in (roots or {"train": root}).items()}
    listed = {name: files for name, files in listed.items() if files}
    if not listed:
        raise FoldNetError(f"{root} has no images in class folders. Lay them out as {root / 'CLASS' / 'IMAGE.jpg'}")
    return from_listing(root.name, listed)


def from_listing(title: str, listed: dict[str, dict[str, str]]) -> Dataset:
    """From the class of each file of each split."""
    classes = ordered(label for files in listed.values() for label in files.values())
    splits = {}
    for name, files in listed.items():
        images, labels = _FileImages(list(files)), indices(list(files.values()), classes)
        splits[name] = Split(
            labels, images, file_fingerprint(files), encoded=images.encoded, names=images.paths.__getitem__
        )
    return Dataset(title, classes, splits)


def _labelled(folder: Path, split: str) -> dict[str, str]:
    """The class of each image file. Empty for a split with no labels."""
    annotations = folder / "val_annotations.txt"
    classes = subfolders(folder)
    if split != "train" and [child.name for child in classes] == ["images"]:
        return _annotated(annotations, folder / "images") if annotations.is_file() else {}
    # macOS stores accents decomposed, so the same class can be spelled two ways.
    files = {path: unicodedata.normalize("NFC", child.name) for child in classes for path in image_files(child)}
    loose = [path for path in folder.iterdir() if is_image_name(path.name) and not is_clutter(path.name)]
    if files and (loose := [path for path in loose if path.is_file()]):
        raise FoldNetError(f"{min(loose)} is in no class folder. Move it into one, or out of the dataset")
    return files


def _annotated(annotations: Path, images: Path) -> dict[str, str]:
    rows = (line.split() for line in annotations.read_text(encoding="utf-8-sig").splitlines())
    labels = {row[0]: row[1] for row in rows if len(row) > 1}
    files = list(image_files(images))
    if unmatched := labels.keys() ^ {Path(path).name for path in files}:
        raise FoldNetError(f"{min(unmatched)} is in only one of {annotations} and {images}. Unpack the dataset again")
    return {path: labels[Path(path).name] for path in files}
