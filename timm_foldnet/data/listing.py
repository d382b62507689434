"""Finding the image files below a folder, and holding millions of their paths."""

import os
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from timm_foldnet.data.dataset import Split, encoded_split, file_fingerprint
from timm_foldnet.data.formats import UNSUPPORTED_SUFFIXES, is_image_file, suffix_of
from timm_foldnet.data.images import UnreadableImage, read_image
from timm_foldnet.errors import FoldNetError, brief
from timm_foldnet.progress import say

_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "#recycle", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
_OUTPUT_MARKERS = ("run.json", "config.json"), ("study.json", "results")
Visited = dict[tuple[int, int], str]  # the path by which each folder was reached, by its device and inode


def is_clutter(name: str) -> bool:
    """Hidden files, and what operating systems and office programs leave behind."""
    return name.startswith((".", "~$")) or name in _CLUTTER


def is_our_output(folder: Path) -> bool:
    """Whether a folder is that of a run or a study. Its plots are no training images, also where it lies among them."""
    return any(all((folder / name).exists() for name in names) for names in _OUTPUT_MARKERS)


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        found = [Path(entry) for entry in entries if entry.is_dir() and not is_clutter(entry.name)]
    return sorted(child for child in found if not is_our_output(child))


def files_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """The files directly in `folder` whose names end so, in any letter case."""
    with os.scandir(folder) as entries:
        found = (entry for entry in entries if entry.name.lower().endswith(suffixes) and not is_clutter(entry.name))
        return sorted(Path(entry) for entry in found if entry.is_file())


def loose_image(folder: Path) -> str | None:
    """Any image directly in `folder`."""
    with os.scandir(folder) as entries:
        files = (entry.path for entry in entries if not (entry.is_dir() or is_clutter(entry.name)))
        return next(filter(is_image_file, files), None)


def image_folders(folder: Path) -> list[Path]:
    """The subfolders with an image somewhere below them."""
    return [child for child in subfolders(folder) if loose_image(child) or any(image_files(child))]


def wrapped_folder(folder: Path) -> Path | None:
    """The one subfolder that holds everything, as after unpacking an archive."""
    children = image_folders(folder) or subfolders(folder)
    if len(children) != 1 or folder.resolve().is_relative_to(children[0].resolve()):
        return None
    return children[0]


def image_files(folder: Path, visited: Visited | None = None, unsupported: list[str] | None = None) -> Iterator[str]:
    """Every image below `folder`, in a fixed order, holding one folder's names at a time.

    Args:
        folder: Links below it are followed. A folder that is reached twice is listed once.
        visited: Folders that earlier calls listed. With it, reaching a folder twice is an error.
        unsupported: Gains the pictures that were passed over for their format, for `report_unsupported`.
    """

    def refuse(error: OSError) -> None:
        raise error  # a folder that cannot be listed must not pass for an empty one

    seen = {} if visited is None else visited
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        status = Path(parent).stat()
        first = seen.get((status.st_dev, status.st_ino)) if status.st_ino else None  # some drives have no inodes
        if first is not None:
            if visited is not None:
                raise FoldNetError(f"{first} and {parent} are the same folder, through a link. Remove the link")
            folders.clear()
            continue
        seen[status.st_dev, status.st_ino] = parent
        folders[:] = sorted(name for name in folders if not (is_clutter(name) or is_our_output(Path(parent, name))))
        for name in folders:
            link = Path(parent, name)
            if link.is_symlink() and Path(parent).resolve().is_relative_to(link.resolve()):
                raise FoldNetError(f"{link} links to a folder above itself. Remove the link")
        names.sort()
        for name in names:
            if is_clutter(name):
                continue
            if is_image_file(path := f"{parent}{os.sep}{name}"):
                yield path
            elif unsupported is not None and suffix_of(name) in UNSUPPORTED_SUFFIXES:
                unsupported.append(path)


def report_unsupported(files: list[str]) -> None:
    if files:
        suffixes = ", ".join(sorted({suffix_of(file) for file in files}))
        say(
            f"{len(files):,} files such as {Path(files[0]).name} are not used, because {suffixes} cannot be read. "
            "Convert them to JPEG or PNG"
        )


class PathList:
    """Paths in one buffer, without the folder that they share: a third of the memory of a list of strings."""

    def __init__(self, root: Path, paths: Iterable[str] = ()) -> None:
        self.prefix = str(root).rstrip(os.sep) + os.sep
        self._bytes, self._offsets = bytearray(), array("q", [0])
        for path in paths:
            self.append(path)

    def append(self, path: str) -> None:
        self._bytes += os.fsencode(path.removeprefix(self.prefix))
        self._offsets.append(len(self._bytes))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def relative(self, index: int) -> str:
        """A path outside the root stays absolute."""
        return os.fsdecode(bytes(self._bytes[self._offsets[index] : self._offsets[index + 1]]))

    def __getitem__(self, index: int) -> str:
        path = self.relative(index)
        return path if os.path.isabs(path) else self.prefix + path  # noqa: PTH117, since a Path is slow to make

    def sorted_indices(self) -> np.ndarray:
        import pyarrow as pa
        import pyarrow.compute as pc

        buffers = [None, pa.py_buffer(self._offsets), pa.py_buffer(self._bytes)]
        return pc.sort_indices(pa.Array.from_buffers(pa.large_binary(), len(self), buffers)).to_numpy()


@dataclass(frozen=True)
class _FileImages:
    paths: PathList
    indices: np.ndarray  # of each row's path

    def __call__(self, row: int, at_least: tuple[int, int] | None = None) -> Image.Image:
        path = self.name(row)
        return read_image(path, path, at_least)

    def encoded(self, row: int) -> bytes:
        try:
            return Path(self.name(row)).read_bytes()
        except OSError as error:
            raise UnreadableImage(self.name(row), error.strerror or brief(error)) from error

    def name(self, row: int) -> str:
        return self.paths[int(self.indices[row])]


def file_split(paths: PathList, labels: np.ndarray, indices: np.ndarray | None = None) -> Split:
    """A split of all of `paths`, or of those at `indices`."""
    images = _FileImages(paths, np.arange(len(paths)) if indices is None else indices)
    return encoded_split(images, labels, file_fingerprint(map(images.name, range(len(labels)))))
