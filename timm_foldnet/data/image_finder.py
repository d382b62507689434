"""The image that a label file's cell means, though the path was written on another machine."""

import os
import re
from array import array
from bisect import bisect_left
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from timm_foldnet.data.formats import IMAGE_SUFFIXES
from timm_foldnet.data.label_columns import BadCell
from timm_foldnet.data.label_tables import clean
from timm_foldnet.data.listing import PathList, image_files
from timm_foldnet.data.split_names import split_of_folders

_UPLOAD_PREFIX = re.compile(r"(?<=/)[0-9a-f]{8}-(?=[^/]+$)")  # Label Studio puts one before each uploaded name


def _parse(path: str) -> tuple[list[str], str]:
    """A path's folders and stem as they are compared, and its suffix."""
    path = clean(path).casefold().replace("\\", "/").replace(" ", "_")
    dot = path.rfind(".")
    suffix = path[dot:] if path[dot:] in IMAGE_SUFFIXES else ""
    parts = path.removesuffix(suffix).split("/")
    if parts[-1].isdigit():  # a spreadsheet drops the leading zeros of an id
        parts[-1] = parts[-1].lstrip("0") or "0"
    return parts, suffix


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113, since Path.is_file raises for a name that is too long


class ImageFinder:
    """Finds the file below `root` whose path has the longest ending in common with a cell.

    Each ending of each path (`a/b/1`, `b/1`, `1`) is indexed by its hash, in 12 bytes where a dict would take 100.
    """

    def __init__(self, root: Path) -> None:
        self.root, self.paths = root, PathList(root, image_files(root))
        self._outside: dict[str, int] = {}
        self._folder_names: set[str] = set()
        hashes, owners = array("q"), array("i")
        for index in range(len(self.paths)):
            parts, _ = _parse(self.paths.relative(index))
            self._folder_names.update(parts[:-1])
            for start in range(len(parts)):
                hashes.append(hash("/".join(parts[start:])))
                owners.append(index)
        self._owners = np.asarray(owners)[np.argsort(hashes)].data
        np.asarray(hashes).sort()
        self._hashes = hashes

    def find(self, cell: str, base: str = "", split: str | None = None) -> int:
        """The index in `paths` of the image that `cell` names.

        Args:
            cell: A path, a URL, a name, or a name without its suffix.
            base: The label file's folder below the root, with a slash at its end. Paths start there if they can.
            split: The row's split, which chooses between `train/1.jpg` and `test/1.jpg`.
        """
        cell = cell.strip()
        path = cell.replace("\\", "/").removeprefix(self.paths.prefix.replace("\\", "/")).removeprefix("./")
        is_elsewhere = path.startswith(("/", "../")) or path[1:3] == ":/"
        if is_elsewhere and _is_file(file := self.root / base / path):
            path = os.path.normpath(file)
            if not path.startswith(self.paths.prefix):
                return self._add_outside(file)
            path, base = path.removeprefix(self.paths.prefix), ""
        found = (base and self._matches(base + path, whole=True)) or self._matches(path)
        if not found:
            address = unquote(path.partition("?d=")[2] or path.partition("?")[0])
            found = self._matches(address) or self._matches(_UPLOAD_PREFIX.sub("", address))
        if len(found) > 1:
            found = self._likeliest(found, base, path, split)
        if len(found) > 1:
            first, second = sorted(self.paths[index] for index in found)[:2]
            raise BadCell(f"{cell} could be {first} or {second}. Write its whole path")
        if found:
            return found[0]
        if path and _is_file(file := self.root / base / path):  # hidden, or reached through a link
            return self._add_outside(file)
        raise BadCell(f"there is no image {cell!r} in {self.root}. Correct or remove the row")

    def _matches(self, path: str, whole: bool = False) -> list[int]:
        parts, suffix = _parse(path)
        for start in range(1 if whole else len(parts)):
            key = hash("/".join(parts[start:]))
            position, found = bisect_left(self._hashes, key), []
            while position < len(self._hashes) and self._hashes[position] == key:
                index = self._owners[position]
                file = self.paths.relative(index)
                if file == path or self._may_be(file, parts, suffix, start):
                    found.append(index)
                position += 1
            if found:
                return found
        return []

    def _may_be(self, file: str, parts: list[str], suffix: str, start: int) -> bool:
        """Whether a file that ends in `parts[start:]` is the one meant. A missing `dog/1.jpg` is not `cat/1.jpg`."""
        if suffix and not file.lower().endswith(suffix):
            return False
        if start == 0:
            return True
        file_parts, _ = _parse(file)
        if len(file_parts) == len(parts) - start:
            return True
        splits = {split_of_folders(parts[:start][::-1]), split_of_folders(file_parts[:-1])}
        return parts[start - 1] not in self._folder_names and len(splits - {None}) < 2

    def _likeliest(self, found: list[int], base: str, path: str, split: str | None) -> list[int]:
        files = {index: "/" + clean(self.paths.relative(index)).replace("\\", "/") for index in found}
        stems = {index: file.rpartition(".")[0] for index, file in files.items()}
        path = clean(path)
        for preferred in (
            [i for i in found if f"/{base}{path}" in (files[i], stems[i])],
            [i for i in found if files[i].startswith(f"/{base}")],
            [i for i in found if split and split_of_folders(files[i].split("/")[:-1]) == split],
            [i for i in found if files[i].endswith(f"/{path}") or stems[i].endswith(f"/{path}")],
            [i for i in found if path.endswith(files[i])],
        ):
            found = sorted(set(found) & set(preferred)) or found
        return found

    def _add_outside(self, file: Path) -> int:
        path = str(file.resolve())
        if path not in self._outside:
            relative = path.removeprefix(self.paths.prefix)
            listed = [index for index in self._matches(relative, whole=True) if self.paths[index] == path]
            self._outside[path] = listed[0] if listed else len(self.paths)
            if not listed:
                self.paths.append(path)
        return self._outside[path]
