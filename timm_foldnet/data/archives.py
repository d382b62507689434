"""Zip and tar files, which are unpacked once into the cache and then read as folders."""

import atexit
import lzma
import os
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO

from PIL import Image

from timm_foldnet.data import cache_store
from timm_foldnet.data.dataset import Dataset, Split, encoded_split, file_fingerprint, fingerprint_parts
from timm_foldnet.data.images import UnreadableImage
from timm_foldnet.data.listing import is_clutter
from timm_foldnet.data.text import EAST_ASIAN, detect_encoding
from timm_foldnet.errors import FoldNetError, brief
from timm_foldnet.progress import say, tracked

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst", ".tzst")
# An archive may unpack to this many times its size, or to this many bytes if that is more.
MAX_RATIO, ALWAYS_ALLOWED_BYTES = 100, 10**9
BLOCK_BYTES = 4096  # what even the smallest file takes on a disk
_UTF8_FLAG = 0x800


@dataclass(frozen=True)
class _Member:
    name: str
    size: int
    open: Callable[[], IO[bytes] | None]


def _damage_errors() -> tuple[type[Exception], ...]:
    from compression.zstd import ZstdError  # not at the top: see "Python and libraries" in docs/code.md

    decompressing = zlib.error, lzma.LZMAError, ZstdError, OSError  # gzip and bzip2 raise OSError, with no errno
    return zipfile.BadZipFile, tarfile.TarError, *decompressing, EOFError, UnicodeError


def is_archive(path: Path) -> bool:
    """By its name or, as a download may have none that tells, by its content."""
    if path.name.lower().endswith(SUFFIXES):
        return True
    try:
        return zipfile.is_zipfile(path) or tarfile.is_tarfile(path)
    except _damage_errors():
        return True


def _stem(archive: Path) -> str:
    suffix = next((suffix for suffix in SUFFIXES if archive.name.lower().endswith(suffix)), "")
    return archive.name[: len(archive.name) - len(suffix)].lstrip(".") or "archive"


def read(archives: list[Path], read_folder: Callable[[Path], Dataset]) -> Dataset:
    """One archive, or several such as train.zip and test.zip, each as a folder of its name."""
    if len(archives) == 1:
        name = _stem(archives[0])
        return read_together({archives[0]: name}, archives[0].parent, lambda folder: read_folder(folder / name))
    return read_together({archive: _stem(archive) for archive in archives}, archives[0].parent, read_folder)


def read_together(places: dict[Path, str], origin: Path, read_folder: Callable[[Path], Dataset]) -> Dataset:
    """Unpack files into one folder, and read that. A file that is no archive is copied.

    Args:
        places: The subfolder for each file. Several may share one.
        origin: What messages and the images' names call the folder. They speak of `photos.zip/cat/1.jpg`, and not of
            the unpacked copy.
        read_folder: The reader of the unpacked folder.
    """
    unpacked = _unpacked(places)
    shown = {str(unpacked): str(origin)}
    shown |= {str(unpacked / place): str(file) for file, place in places.items() if place == _stem(file)}
    try:
        dataset = read_folder(unpacked)
    except FoldNetError as error:
        raise FoldNetError(f"{_shown(str(error), shown)} (after unpacking the archive)") from error
    splits = {
        name: encoded_split(_Renamed(split, shown), split.labels, split.fingerprint) if split.encoded else split
        for name, split in dataset.splits.items()
    }
    return replace(dataset, name=origin.name if dataset.name == unpacked.name else dataset.name, splits=splits)


def _shown(text: str, shown: dict[str, str]) -> str:
    for copy in sorted(shown, key=len, reverse=True):
        text = text.replace(copy, shown[copy])
    return text


@dataclass(frozen=True)
class _Renamed:
    split: Split
    shown: dict[str, str]

    def __call__(self, row: int, at_least: tuple[int, int] | None = None) -> Image.Image:
        try:
            return self.split.image(row, at_least)
        except UnreadableImage as error:
            raise UnreadableImage(self.name(row), error.args[1]) from error

    def encoded(self, row: int) -> bytes:
        assert self.split.encoded is not None
        return self.split.encoded(row)

    def name(self, row: int) -> str:
        return _shown(self.split.name(row), self.shown)


def _unpacked(places: dict[Path, str]) -> Path:
    """A folder in the cache or, if the cache cannot take it, one that lasts as long as this process."""
    archives = list(places)
    files, state = fingerprint_parts(file_fingerprint(archives))
    key = cache_store.entry_key((files, *places.values()), state)
    folder = cache_store.cache_folder().absolute() / f"{key}.unpacked"
    size_file = folder / cache_store.SIZE_FILE  # written last, so it shows that the folder is whole
    cache_store.keep_while_running(key)
    if size_file.is_file():
        cache_store.mark_used(folder)
        return folder
    size = sum(map(_unpacked_size, archives))
    try:
        with cache_store.writing(key):
            if not size_file.is_file():
                shutil.rmtree(folder, ignore_errors=True)
                cache_store.make_room(key, size)
                _unpack(places, folder)
                size_file.write_text(str(size))
        return folder
    except OSError as error:
        cause = error.strerror or brief(error)
        say(f"The cache cannot take {archives[0].name} ({cause}). It is unpacked for this run only")
    folder = Path(tempfile.mkdtemp(prefix="foldnet-"))
    atexit.register(_remove, folder, os.getpid())
    try:
        if size > shutil.disk_usage(folder).free:
            raise OSError(f"there is no room for {size / 1e9:.3g} GB in {folder.parent}")
        _unpack(places, folder)
    except OSError as error:
        raise FoldNetError(
            f"cannot unpack {archives[0]}: {error.strerror or brief(error)}. Unpack it yourself, and give the folder"
        ) from error
    return folder


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked child
        shutil.rmtree(folder, ignore_errors=True)


def _unpacked_size(archive: Path) -> int:
    limit, size = max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * archive.stat().st_size), 0
    with _members(archive) as members:
        for member in members:
            size += max(member.size, BLOCK_BYTES)
            if size > limit:
                raise FoldNetError(
                    f"{archive} unpacks to more than {MAX_RATIO} times its size. If you trust it, unpack it yourself"
                )
    return size


def _unpack(places: dict[Path, str], folder: Path) -> None:
    """Only plain files are written, so no link can lead outside `folder`."""
    try:
        for archive, place in places.items():
            (folder / place).mkdir(parents=True, exist_ok=True)
            with _members(archive) as members:
                for member in tracked(members, "unpacking"):
                    parts = [part for part in member.name.replace("\\", "/").split("/") if part not in ("", ".")]
                    if ".." in parts or any(Path(part).drive for part in parts):
                        raise FoldNetError(f"{archive} holds {member.name}, which leads outside it. Pack it again")
                    if parts and not any(map(is_clutter, parts)) and (content := member.open()):
                        target = folder.joinpath(place, *parts)
                        target.parent.mkdir(parents=True, exist_ok=True)
                        with content, target.open("wb") as file:
                            shutil.copyfileobj(content, file)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise


@contextmanager
def _members(path: Path) -> Iterator[Iterator[_Member]]:
    try:
        if not is_archive(path):
            yield iter([_Member(path.name, path.stat().st_size, lambda: path.open("rb"))])
        elif tarfile.is_tarfile(path):  # first, since a tar file that ends in a zip would pass for one
            with tarfile.open(path) as tar:
                yield _tar_members(tar, path)
        else:
            with zipfile.ZipFile(path) as archive:
                yield _zip_members(archive, path)
    except _damage_errors() as error:
        if isinstance(error, OSError) and error.errno:  # the disk's fault, not the archive's
            raise
        raise FoldNetError(f"{path} is not a whole zip or tar file ({brief(error)}). Download it again") from error
    except NotImplementedError as error:  # such as Deflate64, which Windows uses above 2 GB
        raise FoldNetError(f"cannot unpack {path}: {brief(error)}. Unpack it yourself, and give the folder") from error


def _check_end(tar: tarfile.TarFile) -> None:
    """`tarfile` takes a damaged header for the end, and stops before the checksum. A whole file ends in zeros."""
    tar.fileobj.seek(tar.offset)
    zeros = 0
    while rest := tar.fileobj.read(2**20):
        if rest.strip(b"\0"):
            raise tarfile.ReadError("it is damaged part of the way through")
        zeros += len(rest)
    if not zeros:
        raise tarfile.ReadError("it is cut short")


def _tar_members(tar: tarfile.TarFile, path: Path) -> Iterator[_Member]:
    """A link to a file in the archive becomes a copy of it."""
    sizes: dict[str, int] = {}
    links = []
    for member in tar:
        if member.isfile():
            sizes[os.path.normpath(member.name)] = member.size
            yield _Member(member.name, member.size, partial(tar.extractfile, member))
        elif member.islnk() or member.issym():
            links.append(member)
    _check_end(tar)
    for link in links:
        target = os.path.normpath(Path(link.name).parent / link.linkname if link.issym() else link.linkname)
        if target in sizes:
            yield _Member(link.name, sizes[target], partial(tar.extractfile, link))
        elif not any(is_clutter(part) for part in Path(link.name).parts):
            raise FoldNetError(f"{link.name} in {path} links to no file in it. Pack it again with tar --dereference")


def _zip_members(archive: zipfile.ZipFile, path: Path) -> Iterator[_Member]:
    """Windows writes names in its region's code page and macOS in UTF-8, and neither says so."""
    entries = [entry for entry in archive.infolist() if not entry.filename.endswith(("/", "\\"))]
    if any(entry.flag_bits & 1 for entry in entries):
        raise FoldNetError(f"{path} needs a password. Unpack it yourself, and give the folder")
    raw = {entry: entry.orig_filename.encode("cp437") for entry in entries if not entry.flag_bits & _UTF8_FLAG}
    sample = dict.fromkeys(part for name in raw.values() for part in name.split(b"/") if not part.isascii())
    encoding = detect_encoding(b"\n".join(sample), ("utf-8", "cp850", "cp866", *EAST_ASIAN))
    for entry in entries:
        name = raw[entry].decode(encoding, "surrogateescape") if entry in raw else entry.filename
        yield _Member(name.replace("\0", ""), entry.file_size, partial(archive.open, entry))
