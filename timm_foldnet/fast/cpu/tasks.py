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

# A phase starts when `after` tasks are finished. Its own tasks are numbered from `first_task`.
PHASE = np.dtype(
    [(name, np.int64) for name in ("after", "first_task", "parts", "items", "first_step", "end_step", "reverse")]
)
STEP = np.dtype([("function", np.int64), ("stage", np.int64)])
# Indices of the counters that the threads share. From TAKEN on there is one for each task.
JOINED, FAILED, FINISHED, TAKEN = 0, 1, 16, 32
# A waiting thread spins this often and then sleeps, so that the system can move the thread that it waits for to its
# core. Yielding would be worse: Linux then gives a whole time slice to any other process.
SPINS = 1500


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
    reverse: bool = False  # begin with the last items, which the phase before has left in the cache
    waits: bool = True  # False if it may run beside the phase before


class Queue(NamedTuple):
    phases: np.ndarray  # of PHASE
    steps: np.ndarray  # of STEP
    tasks: int


def make_queue(phases: Sequence[Phase], work: tuple[object, ...]) -> Queue:
    """Split the phases into tasks, and compile their steps for the types in the named tuple `work`."""
    signature = native.Reference(numba.typeof(work)), numba.typeof(Job(0, 0, 0, 0, 0))
    address = cache(lambda function: _address(function, signature))
    rows: list[tuple[int, ...]] = []
    steps: list[tuple[int, int]] = []
    after = tasks = 0
    for phase in phases:
        after, parts = tasks if phase.waits else after, min(phase.parts, phase.items)
        rows.append((after, tasks, parts, phase.items, len(steps), len(steps) + len(phase.steps), phase.reverse))
        steps += [(address(function), stage) for function, stage in phase.steps]
        tasks += parts
    return Queue(np.array(rows, PHASE), np.array(steps, STEP), tasks)


def _address(function: Dispatcher, signature: tuple[types.Type, ...]) -> int:
    function.compile(signature)
    compiled = function.overloads[signature]
    return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


@inline
def _take_tasks(work: native.Reference, queue: Queue, counters: np.ndarray, threads: int) -> None:
    thread = native.count_up(counters, JOINED)
    for index in range(len(queue.phases)):
        phase, spins = queue.phases[index], 0
        while native.read_count(counters, FINISHED) < phase.after:
            spins += 1
            if spins < SPINS:
                native.pause()
            else:
                native.sleep()
        # A thread starts with the same share of every phase, whose data is in its own cache.
        # Then it takes what the others have not reached.
        start, end = phase.parts * thread // threads, phase.parts * (thread + 1) // threads
        for turn in range(phase.parts):
            part = start + turn if not phase.reverse and turn < end - start else (end - 1 - turn) % phase.parts
            taken = TAKEN + phase.first_task + part
            if native.read_count(counters, taken) or native.count_up(counters, taken):
                continue
            for item in range(phase["items"] * part // phase.parts, phase["items"] * (part + 1) // phase.parts):
                for i in range(phase.first_step, phase.end_step):
                    function, stage = queue.steps[i].function, queue.steps[i].stage
                    if native.call_step(function, work, Job(stage, (stage + 1) // 2, item, part, thread)):
                        native.count_up(counters, FAILED)
            native.count_up(counters, FINISHED)


_take_tasks_in_team = native.in_team(_take_tasks)


@cached_jit(_nrt=False)
def _run(work: tuple[object, ...], queue: Queue, counters: np.ndarray, start_team: int, threads: int) -> None:
    _take_tasks_in_team(start_team, threads, (native.refer_to(work), queue, counters, threads))


def _find_openmp() -> int:
    """The address of the function that starts a team in PyTorch's own OpenMP library, or 0.

    Its threads spin for a while after each of PyTorch's operations, so a second pool would compete with them.
    """
    with suppress(OSError, AttributeError):
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    return 0


_START_TEAM, _PROCESS = _find_openmp(), os.getpid()


def run(queue: Queue, work: tuple[object, ...], threads: int) -> None:
    counters = np.zeros(TAKEN + queue.tasks, np.int64)
    if threads == 1:
        _run(work, queue, counters, 0, 1)
    elif _START_TEAM and os.getpid() == _PROCESS:  # OpenMP's threads do not survive a fork
        _run(work, queue, counters, _START_TEAM, threads)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda _: _run(work, queue, counters, 0, threads), range(threads)))
    if counters[FAILED]:
        raise RuntimeError("a kernel of the fast path failed. They cannot run with NUMBA_BOUNDSCHECK set")
