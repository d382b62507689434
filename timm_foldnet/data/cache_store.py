"""The cache folder: its entries, their locks, and a size limit that drops those unused for longest.

An entry is every file and folder whose name starts with one key. Files with other names are never touched.
"""

import atexit
import hashlib
import math
import os
import re
import shutil
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock

from timm_foldnet.errors import FoldNetError

DEFAULT_LIMIT_GB = 20
SIZE_FILE = ".size"  # in an entry that is a folder, so that its files need not be counted again
_ENTRY_NAME = re.compile(r"\.?([0-9a-f]{32})\.(npy|npy\.partial|unpacked|lock|\d+\.lock)")
_held: dict[Path, FileLock] = {}


class CacheFull(OSError):
    """There is no room for an entry, within the limit or on the disk."""


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "timm-foldnet"
    return Path(os.environ.get("FOLDNET_CACHE") or default).expanduser()


def size_limit() -> float:
    """In bytes."""
    text = os.environ.get("FOLDNET_CACHE_GB") or str(DEFAULT_LIMIT_GB)
    try:
        gigabytes = float(text)
    except ValueError:
        gigabytes = math.nan
    if not gigabytes >= 0:
        raise FoldNetError(f"FOLDNET_CACHE_GB is {text!r}. Set it to a number of gigabytes, such as 50")
    return gigabytes * 1e9


def entry_key(subject: object, state: object = "") -> str:
    """A new entry replaces those of the same `subject` in another `state`, such as files that have since changed."""
    return "".join(hashlib.sha256(ascii(part).encode()).hexdigest()[:16] for part in (subject, state))


def writing(key: str) -> FileLock:
    """The lock to hold while making an entry. Raises OSError if the cache is read-only."""
    cache_folder().mkdir(parents=True, exist_ok=True)
    return FileLock(cache_folder() / f"{key}.lock")


def mark_used(path: Path) -> None:
    with suppress(OSError):  # a read-only cache can still be read
        os.utime(path)


def keep_while_running(key: str) -> None:
    """No process drops this entry until the present one ends."""
    path = cache_folder() / f"{key}.{os.getpid()}.lock"
    if path not in _held:
        with suppress(OSError), writing(key):  # waits for a process that is dropping it
            lock = FileLock(path, thread_local=False)
            lock.acquire()
            _held[path] = lock
            atexit.register(_release, path, os.getpid())


def _release(path: Path, owner: int) -> None:
    if os.getpid() == owner and path in _held:  # not in a forked child
        _held.pop(path).release()
        with suppress(OSError):
            path.unlink()


def make_room(key: str, size: int) -> None:
    """Drop other entries until one of `size` bytes fits. Raises CacheFull if it cannot."""
    limit = size_limit()
    if size > limit:
        raise CacheFull(f"{size / 1e9:.3g} GB is past FOLDNET_CACHE_GB, which is {limit / 1e9:g}")
    entries: dict[str, list[Path]] = defaultdict(list)
    for path in cache_folder().iterdir():
        if (match := _ENTRY_NAME.fullmatch(path.name)) and match[1] != key:
            entries[match[1]].append(path)
    usage = {other: _usage(paths) for other, paths in entries.items()}
    used = sum(taken for _, taken in usage.values())
    capacity = min(limit, used + shutil.disk_usage(cache_folder()).free)
    if size > capacity:
        raise CacheFull(f"its disk has no room for {size / 1e9:.3g} GB")
    outdated = {other for other in entries if other[:16] == key[:16]}
    for other in sorted(entries, key=lambda other: (other not in outdated, usage[other])):
        if (other in outdated or used + size > capacity) and _drop(other, entries[other]):
            used -= usage[other][1]
    if used + size > capacity:
        raise CacheFull("it is full of entries that are in use")


def _usage(paths: list[Path]) -> tuple[int, int]:
    """When an entry was last used, and its bytes."""
    last_used, size = 0, 0
    for path in paths:
        if path.suffix != ".lock":
            with suppress(OSError, ValueError):  # another process is writing or dropping it
                status = path.stat()
                last_used = max(last_used, status.st_mtime_ns)
                size += int((path / SIZE_FILE).read_text()) if path.is_dir() else status.st_size
    return last_used, size


def _drop(key: str, paths: list[Path]) -> bool:
    """Remove an entry unless it is locked. A process that has mapped one of its files keeps its pixels."""
    try:
        with ExitStack() as locks:
            locks.enter_context(writing(key).acquire(blocking=False))
            lock_files = list(cache_folder().glob(f"{key}.*.lock"))
            if any(path in _held for path in lock_files):
                return False
            for path in lock_files:
                locks.enter_context(FileLock(path).acquire(blocking=False))
            for path in paths:
                if path.is_dir():
                    (path / SIZE_FILE).unlink(missing_ok=True)  # first, so that a half-removed folder is not used
                    shutil.rmtree(path)
                elif path.suffix != ".lock":
                    path.unlink(missing_ok=True)
        for path in (*lock_files, cache_folder() / f"{key}.lock"):
            path.unlink(missing_ok=True)
    except OSError:  # which includes a lock's Timeout
        return False
    return True
