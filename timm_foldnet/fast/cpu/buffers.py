"""The memory of a pass, kept for the next one.

The system allocator returns large blocks as soon as they are freed, and faulting them in again would take about as
long as the kernels do. So each model keeps the memory of its latest kind of pass, until a pass of another kind.
"""

import math
import mmap
from collections.abc import Callable, Hashable
from contextlib import suppress

import numpy as np

from timm_foldnet.fast.cpu.plan import Shapes

CACHE_LINE = 64
OWN_MAPPING = 2**25  # bytes


class Pool[T]:
    """Things that are not in use, all for one key. Threads may share it: a list pops and appends atomically."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._current: tuple[Hashable, list[T]] = None, []

    def take(self, key: Hashable, make: Callable[[], T]) -> tuple[T, Callable[[T], None]]:
        """A thing for this key, and the function that gives it back."""
        known, free = self._current
        if known != key:
            self._current = known, free = key, []
        try:
            return free.pop(), free.append
        except IndexError:
            return make(), free.append


class Pools:
    def __init__(self) -> None:
        self.saved: Pool[np.ndarray] = Pool()  # the bytes that a backward pass needs from its forward pass
        self.scratch: Pool[dict[str, np.ndarray]] = Pool()  # the arrays that are in use only during a call

    def clear(self) -> None:
        self.saved.clear()
        self.scratch.clear()


def _padded_bytes(shape: tuple[int, ...]) -> int:
    return -(-4 * math.prod(shape) // CACHE_LINE) * CACHE_LINE


def allocate(shapes: Shapes) -> np.ndarray:
    """Zeroed bytes for all these arrays, from the start of a cache line."""
    size = sum(_padded_bytes(shape) for shape, _ in shapes.values())
    if size >= OWN_MAPPING:
        return _mapped(size)
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size]


def _mapped(size: int) -> np.ndarray:
    """Pages that go back to the system with the array.

    Under `keep_freed_memory`, a freed block would stay in the heap. Once an evaluation had taken a little of it, the
    next training step would need a second block beside it.
    """
    try:
        pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # private, also after a fork
    except OSError as error:
        raise MemoryError(f"cannot allocate {size / 2**30:,.1f} GiB for a pass of the kernels") from error
    with suppress(AttributeError, OSError):  # only Linux has huge pages, and not every kernel
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def carve(memory: np.ndarray, shapes: Shapes) -> dict[str, np.ndarray]:
    arrays, start = {}, 0
    for name, (shape, dtype) in shapes.items():
        arrays[name] = np.ndarray(shape, dtype, memory, start)
        start += _padded_bytes(shape)
    return arrays
