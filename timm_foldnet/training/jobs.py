"""Working through a queue of runs: in several processes, over several machines, and with stops in between.

The zoo and the studies both use this.
"""

import multiprocessing
import os
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import psutil
import torch
from filelock import FileLock, Timeout

from timm_foldnet.data.dataset import Dataset
from timm_foldnet.data.in_memory import as_dataset
from timm_foldnet.errors import FoldNetError, Interrupted
from timm_foldnet.models import user_code
from timm_foldnet.options import DataOptions
from timm_foldnet.processes import follow_parent
from timm_foldnet.progress import say
from timm_foldnet.run_folder.folder import RunFolder
from timm_foldnet.runtime import launcher, machine
from timm_foldnet.runtime.allocator import keep_freed_memory
from timm_foldnet.runtime.stopping import catching_signals
from timm_foldnet.training.options import TrainOptions

BYTES_PER_PROCESS = 4 * 2**30


@dataclass(frozen=True)
class SharedData:
    """Data that many jobs share. A process opens it once: listing its files could take longer than a run."""

    source: str | Dataset
    options: DataOptions = DataOptions()

    @cached_property
    def dataset(self) -> Dataset:
        return as_dataset(self.source, self.options)

    def __getstate__(self) -> dict[str, Any]:
        return {"source": self.source, "options": self.options}  # the dataset would take its pixels along


@dataclass(frozen=True)
class QueueOptions:
    """How to work through a queue. All of this may change when it resumes."""

    processes: int | None = None  # runs at a time
    threads: int | None = None  # for each
    shard: tuple[int, int] = (0, 1)  # this machine's index, and the number of machines
    deadline: float | None = None  # by time.time()
    amp_dtype: str | None = None

    def own_share[T](self, jobs: Sequence[T]) -> Sequence[T]:
        return jobs[self.shard[0] :: self.shard[1]]

    def fitted(self, jobs: int) -> "QueueOptions":
        """With its processes and threads set. Runs side by side use a CPU better than the threads of one run."""
        room = min(machine.cores(), psutil.virtual_memory().total // BYTES_PER_PROCESS)
        processes = max(1, min(self.processes or (1 if torch.cuda.is_available() else room), jobs))
        threads = self.threads or (
            None if processes == 1 else min(machine.cores() // processes, torch.get_num_threads()) or 1
        )
        return replace(self, processes=processes, threads=threads)

    def for_run(self, options: TrainOptions, folder: Path) -> TrainOptions:
        """A run that has begun keeps its own settings, whatever the queue's have become."""
        if RunFolder(folder).has_work:
            options = TrainOptions(data=options.data, resume=folder)
        time_limit = self.deadline and max(0.0, self.deadline - time.time())
        return replace(options, output=folder, time_limit=time_limit, threads=self.threads, amp_dtype=self.amp_dtype)


class Job(Protocol):
    @property
    def name(self) -> str: ...

    def run(self, queue: QueueOptions) -> None:
        """Do what is left of the job, which may be nothing. No other process has it meanwhile."""


def work_through(jobs: Sequence[Job], folder: Path, queue: QueueOptions) -> None:
    """Run the jobs until the deadline. `folder` is for their locks. A signal raises Interrupted after they save."""
    queue = queue.fitted(len(jobs))
    folder.mkdir(parents=True, exist_ok=True)
    if queue.processes == 1:
        return _take_jobs(jobs, folder, queue)
    spawn = multiprocessing.get_context("spawn")
    arguments = jobs, folder, queue, user_code.imported
    workers = [spawn.Process(target=_worker, args=arguments) for _ in range(queue.processes or 1)]
    received: list[int] = []

    def pass_on(number: int) -> None:
        received.append(number)
        for worker in workers:
            if worker.is_alive():
                worker.terminate()

    with catching_signals(pass_on):
        for worker in workers:
            if not received:
                worker.start()
        for worker in workers:
            if worker.pid:
                worker.join()
    if received:
        raise Interrupted(received[0], "The runs are saved. Run the same command to continue.")
    if code := next((worker.exitcode for worker in workers if worker.exitcode), 0):
        raise FoldNetError(
            f"a job ended with code {code}. Run the same command to resume, with fewer --jobs if need be"
        )


def _worker(jobs: Sequence[Job], folder: Path, queue: QueueOptions, imports: list[Path]) -> None:
    follow_parent(partial(os.kill, os.getpid(), signal.SIGTERM))  # on which a run saves
    keep_freed_memory()
    for path in imports:
        user_code.import_file(path)
    try:
        with suppress(Interrupted):
            _take_jobs(jobs, folder, queue)
    except FoldNetError as error:
        say(f"error: {error}")
        raise SystemExit(1) from None


def _take_jobs(jobs: Sequence[Job], folder: Path, queue: QueueOptions) -> None:
    """Every process goes down the same list, and takes what no other holds. A launcher's processes go together."""
    for job in jobs:
        with ExitStack() as stack:
            try:
                if launcher.is_first_process():
                    stack.enter_context(FileLock(folder / f".{job.name}.lock", blocking=False))
            except Timeout:
                continue
            job.run(queue)
        if queue.deadline and time.time() >= queue.deadline:
            return
