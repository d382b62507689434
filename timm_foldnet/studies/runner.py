"""Working through a study's runs: in several processes, over several machines, and in as many sittings as needed."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil
import torch
from filelock import FileLock, Timeout

from timm_foldnet.data.dataset import Dataset
from timm_foldnet.errors import Diverged, FoldNetError, brief
from timm_foldnet.files import read_json
from timm_foldnet.progress import say
from timm_foldnet.runtime import machine
from timm_foldnet.studies import folder as store
from timm_foldnet.training import run_folder
from timm_foldnet.training.options import Options
from timm_foldnet.training.run import train

BYTES_PER_JOB = 4 * 2**30
MAX_RUNS = 100_000


@dataclass(frozen=True)
class Trial:
    name: str
    options: Options
    facts: dict[str, Any] = field(default_factory=dict)  # kept in its result
    # Settles what only the machine can find out, such as a learning rate. It is given the study's folder.
    prepare: Callable[[Options, Path], Options] | None = None
    # Measures more of the finished run, given its folder.
    finish: Callable[[Options, Path], dict[str, Any]] | None = None


@dataclass(frozen=True)
class Sitting:
    """How to carry a study out. All of this may change when it resumes."""

    jobs: int | None = None
    shard: tuple[int, int] = (0, 1)  # this machine's index, and the number of machines
    deadline: float | None = None  # by time.time()
    amp_dtype: str = "auto"

    def pending(self, trials: Sequence[Trial], folder: Path) -> list[Trial]:
        mine = trials[self.shard[0] :: self.shard[1]]
        return [trial for trial in mine if not store.is_settled(store.read_result(folder, trial.name))]

    def processes(self, runs: int) -> tuple[int, int]:
        """Jobs, and threads for each. Runs side by side use a CPU better than the threads of one run."""
        room = 1 if torch.cuda.is_available() else min(machine.cores(), psutil.virtual_memory().total // BYTES_PER_JOB)
        jobs = max(1, min(self.jobs or room, runs))
        most = os.environ.get("OMP_NUM_THREADS", "")
        return jobs, max(1, min(machine.cores() // jobs, int(most) if most.isdecimal() else machine.cores()))


def check_count(runs: int) -> None:
    if runs > MAX_RUNS:
        raise FoldNetError(f"this grid has {runs:,} runs, and the limit is {MAX_RUNS:,}")


def carry_out(trials: Sequence[Trial], folder: Path, sitting: Sitting) -> int | None:
    """Run the trials that have no result yet. Returns the signal that stopped them, if one did."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise FoldNetError("a study's runs are one process each. Start it without a launcher, with --jobs or --shard")
    pending = sitting.pending(trials, folder)
    jobs, threads = sitting.processes(len(pending))
    pending = [replace(t, options=replace(t.options, threads=threads, amp_dtype=sitting.amp_dtype)) for t in pending]
    if jobs == 1:
        return _work(pending, folder, sitting.deadline, time.time())
    task = _with_dataset(pending, None), folder, sitting.deadline, time.time()  # pickling it would copy its pixels
    workers = [multiprocessing.get_context("spawn").Process(target=_worker, args=task) for _ in range(jobs)]
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        for worker in workers:
            if worker.is_alive():
                worker.terminate()

    before = {number: signal.signal(number, pass_on) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if not received and (code := next((worker.exitcode for worker in workers if worker.exitcode), 0)):
        raise FoldNetError(
            f"a job ended with code {code}. Run the same command to resume, with fewer --jobs if need be"
        )
    return received[0] if received else None


def _worker(trials: Sequence[Trial], folder: Path, deadline: float | None, began: float) -> None:
    if hasattr(os, "setpgrp"):  # Ctrl-C then arrives once, from the parent
        os.setpgrp()
    _work(_with_dataset(trials, trials[0].options.opened()), folder, deadline, began)


def _with_dataset(trials: Sequence[Trial], dataset: Dataset | None) -> list[Trial]:
    """A study's runs share their data. Listing its files for each of them could take longer than the run."""
    return [replace(trial, options=replace(trial.options, dataset=dataset)) for trial in trials]


def _work(trials: Sequence[Trial], folder: Path, deadline: float | None, began: float) -> int | None:
    """Every process goes down the same list, and takes what no other holds."""
    parent = multiprocessing.parent_process()
    (folder / store.RUNS).mkdir(exist_ok=True)
    for trial in trials:
        if (deadline and time.time() >= deadline) or (parent and not parent.is_alive()):
            break
        try:
            with FileLock(folder / store.RUNS / f".{trial.name}.lock", blocking=False):
                earlier = store.read_result(folder, trial.name)
                if store.is_settled(earlier) or earlier.get("failed_at", 0) > began:
                    continue
                result = _attempt(trial, folder, deadline)
                if "history" in result or "error" in result:
                    store.write_result(
                        folder, trial.name, trial.facts | {k: v for k, v in result.items() if k != "signal"}
                    )
        except Timeout:
            continue
        top1 = f"top-1 {store.top1(result):.2f}%" if "history" in result else None
        say(f"{trial.name}: {top1 or ': '.join(filter(None, (result['status'], result.get('error'))))}")
        if result.get("signal"):
            return int(result["signal"])
    return None


def _attempt(trial: Trial, folder: Path, deadline: float | None) -> store.Result:
    output, log = folder / store.RUNS / trial.name, folder / store.RUNS / f"{trial.name}.log"
    try:
        with log.open("a", encoding="utf-8", buffering=1) as file, redirect_stdout(file), redirect_stderr(file):
            options = trial.prepare(trial.options, folder) if trial.prepare else trial.options
            outcome = train(replace(options, output=output, time_limit=deadline and deadline - time.time()))
            more = trial.finish(options, output) if trial.finish and outcome.finished else {}
    except FoldNetError as error:
        cause = brief(error).replace(str(folder), ".")
        if isinstance(error, Diverged):
            return {"status": store.DIVERGED, "error": cause.partition(";")[0]}
        return {"status": store.FAILED, "error": cause, "failed_at": time.time()}
    if not outcome.finished:
        return {"status": f"saved at step {outcome.step} of {outcome.steps}", "signal": outcome.signal}
    run = read_json(output / run_folder.RUN, run_folder.FORMAT_VERSION)
    facts = {key: run[key] for key in ("hardware", "split", "training")}
    return {"status": store.FINISHED, **facts, **more, "history": outcome.history, "signal": outcome.signal}
