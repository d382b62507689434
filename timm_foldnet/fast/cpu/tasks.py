"""Running a pass as a queue of tasks that threads take as they come free, in one call from Python.

A pass is a list of phases. A phase applies its steps to each of its items, and starts when the phase before is done.
The steps of one item run back to back on one thread, so what one writes is still in the cache for the next.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numba
import numpy as np
import torch
from numba import types
from numba.core.dispatcher import Dispatcher

from timm_foldnet.fast.cpu import native
from timm_foldnet.fast.cpu.simd import inline
from timm_foldnet.fast.jit import cached_jit

# A step is a function of (work, job). Each is compiled and cached alone, and only if a pass uses it.
step: Callable[[Callable[..., None]], Dispatcher] = cached_jit(
    no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False
)

TASK = np.dtype([(name, np.int64) for name in ("after", "first_step", "end_step", "part", "first_item", "end_item")])
STEP = np.dtype([("function", np.int64), ("stage", np.int64)])
# Indices of the counters that the threads share, a cache line apart.
JOINED, FAILED, TAKEN, FINISHED = 0, 8, 16, 24
SPINS = 4000  # before a waiting thread sleeps, which frees its core for the thread that it waits for


class Job(NamedTuple):
    """What a step is to do."""

    stage: int  # which convolution, with its GELU and BatchNorm; see `work.Work`
    layer: int  # the layer of that stage
    item: int
    part: int  # the task's index in its phase. Each part has its own partial sums, so results repeat bit for bit
    thread: int  # each thread has its own scratch memory


class Phase(NamedTuple):
    items: int
    parts: int  # the items are split into at most this many tasks
    steps: Sequence[tuple[Dispatcher, int]]  # each with its stage
    reverse: bool = False  # start with the last part, which the phase before has left in the cache
    waits: bool = True  # False if it may run beside the phase before


class Queue(NamedTuple):
    tasks: np.ndarray  # of TASK
    steps: np.ndarray  # of STEP


def make_queue(phases: Sequence[Phase], work: tuple[object, ...]) -> Queue:
    """Split the phases into tasks, and compile their steps for the types in the named tuple `work`."""
    signature = native.Reference(numba.typeof(work)), numba.typeof(Job(0, 0, 0, 0, 0))
    address = cache(lambda function: _address(function, signature))
    tasks: list[tuple[int, ...]] = []
    steps: list[tuple[int, int]] = []
    after = 0
    for phase in phases:
        after = len(tasks) if phase.waits else after
        first_step = len(steps)
        steps += [(address(function), stage) for function, stage in phase.steps]
        parts = min(phase.parts, phase.items)
        bounds = pairwise(phase.items * part // parts for part in range(parts + 1))
        found = [(after, first_step, len(steps), part, *items) for part, items in enumerate(bounds)]
        tasks += reversed(found) if phase.reverse else found
    return Queue(np.array(tasks, TASK), np.array(steps, STEP))


def _address(function: Dispatcher, signature: tuple[types.Type, ...]) -> int:
    function.compile(signature)
    compiled = function.overloads[signature]
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


@inline
def _take_tasks(work: native.Reference, tasks: np.ndarray, steps: np.ndarray, counters: np.ndarray) -> None:
    thread = native.count_up(counters, JOINED)
    while True:
        index = native.count_up(counters, TAKEN)
        if index >= len(tasks):
            return
        task = tasks[index]
        spins = 0
        while native.read_count(counters, FINISHED) < task.after:
            spins += 1
            native.pause() if spins < SPINS else native.sleep()
        for item in range(task.first_item, task.end_item):
            for i in range(task.first_step, task.end_step):
                stage = steps[i].stage
                if native.call_step(steps[i].function, work, Job(stage, (stage + 1) // 2, item, task.part, thread)):
                    native.count_up(counters, FAILED)
        native.count_up(counters, FINISHED)


_take_tasks_in_team = native.in_team(_take_tasks)


@cached_jit(_nrt=False)
def _run(work: tuple[object, ...], queue: Queue, counters: np.ndarray, start_team: int, threads: int) -> None:
    _take_tasks_in_team(start_team, threads, (native.refer_to(work), queue.tasks, queue.steps, counters))


def _find_openmp() -> int:
    """The address of the function that starts a team in PyTorch's own OpenMP library, or 0.

    Its threads spin for a while after each of PyTorch's operations, so a second pool would compete with them.
    """
    with suppress(OSError, AttributeError):
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    return 0


_START_TEAM, _PROCESS = _find_openmp(), os.getpid()


def run(queue: Queue, work: tuple[object, ...], threads: int) -> None:
    counters = np.zeros(FINISHED + 1, np.int64)
    if threads == 1:
        _run(work, queue, counters, 0, 1)
    elif _START_TEAM and os.getpid() == _PROCESS:  # OpenMP's threads do not survive a fork
        _run(work, queue, counters, _START_TEAM, threads)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda _: _run(work, queue, counters, 0, 1), range(threads)))
    if counters[FAILED]:
        raise RuntimeError("a kernel of the fast path failed. They cannot run with NUMBA_BOUNDSCHECK set")
