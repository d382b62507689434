"""A study's runs as jobs for the queue, each of which leaves a result in the study's folder."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from timm_foldnet.data.dataset import Dataset
from timm_foldnet.data.subsets import ClassSubset
from timm_foldnet.errors import Diverged, FoldNetError, brief
from timm_foldnet.progress import say
from timm_foldnet.runtime.launcher import process_count
from timm_foldnet.studies import folder as store
from timm_foldnet.training.jobs import QueueOptions, SharedData, work_through
from timm_foldnet.training.options import TrainOptions
from timm_foldnet.training.run import open_trainer, train
from timm_foldnet.training.trainer import Trainer

MAX_RUNS = 100_000
# A study compares accuracy on data that stays fixed. So no images go to calibration, and a hold-out is stratified.
ALWAYS = {"calibrate": False, "stratified_holdout": True}


@dataclass(frozen=True)
class Trial:
    name: str
    options: TrainOptions
    data: SharedData
    subset: ClassSubset | None = None
    facts: dict[str, Any] = field(default_factory=dict)  # kept in its result
    # Settles what only the machine can find out, such as a learning rate. It is given the study's folder.
    prepare: Callable[[TrainOptions, Dataset, Path], TrainOptions] | None = None

    def dataset(self) -> Dataset:
        return self.subset.of(self.data.dataset) if self.subset else self.data.dataset

    def for_timing(self, queue: QueueOptions) -> AbstractContextManager[Trainer]:
        execution = {"threads": queue.threads, "amp_dtype": queue.amp_dtype, "quiet": True, "flip": "none"}
        return open_trainer(self.options.with_defaults(ALWAYS | execution), self.dataset(), fresh=True)


def check_count(runs: int) -> None:
    if runs > MAX_RUNS:
        raise FoldNetError(f"this grid has {runs:,} runs, and the limit is {MAX_RUNS:,}")


def pending(trials: Sequence[Trial], folder: Path, queue: QueueOptions) -> list[Trial]:
    return [trial for trial in queue.own_share(trials) if not store.is_settled(store.read_result(folder, trial.name))]


def run_trials(trials: Sequence[Trial], folder: Path, queue: QueueOptions) -> None:
    """Run the trials that have no result yet."""
    if process_count() > 1:
        raise FoldNetError("a study's runs are one process each. Start it without a launcher, with --jobs or --shard")
    defaults, began = store.read_study(folder)["defaults"] | ALWAYS, time.time()
    jobs = [_Job(trial, folder, defaults, began) for trial in pending(trials, folder, queue)]
    work_through(jobs, folder / store.RUNS, queue)


@dataclass(frozen=True)
class _Job:
    trial: Trial
    folder: Path
    defaults: dict[str, Any]
    began: float  # a run that has failed since then is not tried again

    @property
    def name(self) -> str:
        return self.trial.name

    def run(self, queue: QueueOptions) -> None:
        earlier = store.read_result(self.folder, self.name)
        if store.is_settled(earlier) or earlier.get("failed_at", 0) > self.began:
            return
        if queue.deadline and time.time() >= queue.deadline:
            return
        result = self._attempt(queue)
        if "history" in result or "error" in result:
            store.write_result(self.folder, self.name, self.trial.facts | result)
        cause = f": {result['error']}" if "error" in result else ""
        say(f"{self.name}: " + (f"top-1 {result['top1']:.2f}%" if "top1" in result else result["status"] + cause))

    def _attempt(self, queue: QueueOptions) -> store.Result:
        runs, trial = self.folder / store.RUNS, self.trial
        options = trial.options.with_defaults(self.defaults | {"data": trial.data.source} | trial.data.options.given())
        try:
            with (
                (runs / f"{self.name}.log").open("a", encoding="utf-8", buffering=1) as log,
                redirect_stdout(log),
                redirect_stderr(log),
            ):
                options, dataset = queue.for_run(options, runs / self.name), trial.dataset()
                if trial.prepare and not options.resume:
                    options = queue.for_run(trial.prepare(options, dataset, self.folder), runs / self.name)
                result = train(options, dataset)
        except FoldNetError as error:
            cause = brief(error).replace(str(self.folder), ".")
            if isinstance(error, Diverged):
                return {"status": store.DIVERGED, "error": cause.partition(";")[0]}
            return {"status": store.FAILED, "error": cause, "failed_at": time.time()}
        if not result.finished:
            return {"status": f"saved at step {result.step} of {result.steps}"}
        return {
            "status": store.FINISHED,
            "hardware": result.settings.hardware,
            "training": result.settings.to_dict()["training"],
            "split": result.scores.split,
            "top1": result.scores.top1,
            "repeated": result.scores.repeated,
            "history": result.history,
        }
