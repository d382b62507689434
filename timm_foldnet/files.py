"""Writing files so that a reader, or a crash, sees the old content or the new and never a part."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from timm_foldnet.errors import FoldNetError, brief

PARTIAL = ".partial"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` if the block succeeds."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_target(path: Path, suffixes: Collection[str]) -> None:
    """Refuse, before the work, a path that its result could not be written to."""
    if path.suffix.lower() not in suffixes:
        raise FoldNetError(f"cannot tell the format of {path}. End its name in {' or '.join(suffixes)}")
    if not path.parent.is_dir():
        raise FoldNetError(f"there is no folder {path.parent} to write {path.name} in. Create it first")


def check_free(folder: Path, marker: str | None = None) -> None:
    """Refuse an output folder that holds other work. The file `marker` shows that what it holds is of this kind."""
    if folder.is_file():
        raise FoldNetError(f"{folder} is a file. Give the path of a folder")
    if marker and (folder / marker).exists():
        return
    if folder.exists() and (found := [path.name for path in folder.iterdir() if not path.name.startswith(".")]):
        raise FoldNetError(f"{folder} holds other files, such as {min(found)}. Choose another folder")


@contextmanager
def claimed(folder: Path, marker: str, wait: bool = False) -> Iterator[None]:
    """Hold an output folder, so that no other process writes to it. It must be new, empty, or have the `marker`."""
    from filelock import FileLock, Timeout

    check_free(folder, marker)
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", blocking=wait)
    try:
        lock.acquire()
    except Timeout:
        raise FoldNetError(f"another run is using {folder}. Wait for it, or choose another --output") from None
    try:
        yield
    finally:
        lock.release()


def write_bytes(path: Path, content: bytes) -> None:
    try:
        with replacing(path) as partial:
            partial.write_bytes(content)
    except OSError as error:
        raise FoldNetError(f"cannot write {path}: {error.strerror}. Check its space and permissions") from error


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace"))


def read_json(path: Path, version: int | None = None) -> dict[str, Any]:
    """A JSON object. With `version`, it must be one of our files in that format version."""
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise FoldNetError(f"{path} is damaged ({brief(error)}). Restore it from a copy") from error
    if not isinstance(value, dict):
        raise FoldNetError(f"{path} is damaged (it holds no JSON object). Restore it from a copy")
    if version is not None:
        check_version(path, value.get("format_version"), version)
    return value


def check_version(path: Path, found: object, known: int) -> None:
    if found != known:
        raise FoldNetError(f"{path} has format version {found}, and this release reads {known}. Upgrade timm-foldnet")
