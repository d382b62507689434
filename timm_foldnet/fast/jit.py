"""Numba's `njit` with a disk cache that is never stale, and whose failure costs only the time to compile.

Numba's own cache watches a function's file but not those of the functions that it calls, fails on a read-only
install, and trusts damaged files. This is the one module that uses the private parts of that cache.
"""

import hashlib
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

from timm_foldnet.files import replacing

DIGEST_BYTES = hashlib.sha256().digest_size


def cached_jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A decorator like `numba.njit(cache=True, nogil=True, error_model="numpy", **options)`.

    A change to any Python file in the function's folder compiles it again. So keep what it calls, and the constants
    that it reads, in that folder.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(**{"nogil": True, "error_model": "numpy", **options})(function)
        with suppress(RuntimeError, OSError):  # no folder is writable, or the source is not in files
            dispatcher._cache = _Cache(function, options)
        return dispatcher

    return decorate


@cache
def _source_digest(folder: Path) -> bytes:
    digest = hashlib.sha256(f"{numba.__version__} {llvmlite.__version__}".encode())
    for path in (Path(__file__), *sorted(folder.glob("*.py"))):
        digest.update(path.read_bytes())
    return digest.digest()


class _Cache(FunctionCache):
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        super().__init__(function)
        source = Path(function.__code__.co_filename)
        stamp = _source_digest(source.parent) + repr(options).encode()
        self._cache_file = _Files(Path(self.cache_path), f"{source.stem}.{function.__name__}", stamp)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # a full disk, or a folder that is no longer writable
            super().save_overload(signature, compiled)


class _Files:
    """One file for each compiled signature. It starts with a digest of the sources and of its own contents."""

    def __init__(self, folder: Path, name: str, stamp: bytes) -> None:
        self.folder, self.name, self.stamp = folder, name, stamp

    def load(self, key: tuple[Any, ...]) -> Any:
        try:
            contents = self._path(key).read_bytes()
        except OSError:
            return None
        digest, code = contents[:DIGEST_BYTES], contents[DIGEST_BYTES:]
        return pickle.loads(code) if digest == self._digest(key, code) else None  # Numba's format for compiled code

    def save(self, key: tuple[Any, ...], compiled: Any) -> None:
        code = dumps(compiled)
        with replacing(self._path(key)) as partial:
            partial.write_bytes(self._digest(key, code) + code)

    def _digest(self, key: tuple[Any, ...], code: bytes) -> bytes:
        return hashlib.sha256(self.stamp + repr(key).encode() + code).digest()

    def _path(self, key: tuple[Any, ...]) -> Path:
        signature, processor, (_, closure) = key
        variant = repr((signature, processor, closure, sys.implementation.cache_tag))
        return self.folder / f"{self.name}.{hashlib.sha256(variant.encode()).hexdigest()[:16]}.nbc"
