"""Mapping a function over items in worker processes, which end with their parent."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from timm_foldnet.errors import FoldNetError
from timm_foldnet.processes import follow_parent

# Under Python's own default, each worker would import PyTorch and run the user's script again, and `work` would have
# to be pickled. Other systems have no safe fork.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"


@dataclass(frozen=True)
class _Job(Dataset[Any]):
    work: Callable[[Any], Any]

    def __getitem__(self, item: Any) -> Any:
        try:
            return self.work(item)
        except FoldNetError as error:
            return error  # raised in a worker, its message would be replaced by a traceback


def _as_is(result: Any) -> Any:
    """Arrays come back through a pipe. As tensors they would need shared memory, of which containers have little."""
    return result


def _start_worker(index: int) -> None:
    follow_parent(partial(os._exit, 1))  # an orderly exit would wait for ever for the parent to read its results


def in_workers(work: Callable[[Any], Any], items: Iterable[Any], workers: int) -> Iterator[Any]:
    """`map(work, items)`, a few items ahead, in this many other processes."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # workers use none of those threads
        # With its own generator, the loader leaves the global random state alone.
        options: dict[str, Any] = {"num_workers": workers, "collate_fn": _as_is, "generator": torch.Generator()}
        options["multiprocessing_context"] = START_METHOD if workers else None
        results = iter(DataLoader(_Job(work), batch_size=None, sampler=items, worker_init_fn=_start_worker, **options))
    try:
        for result in results:
            if isinstance(result, FoldNetError):
                raise result
            yield result
    finally:
        del results  # stops the workers now; left to the garbage collector, that takes 5 seconds each
