"""The zoo's checkpoints as jobs for the queue: train each, in as many slices as it takes, and add it to the zoo."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from timm_foldnet.data.dataset import Dataset
from timm_foldnet.errors import FoldNetError
from timm_foldnet.files import read_json, write_json
from timm_foldnet.models import storage, weights
from timm_foldnet.models.registry import grow
from timm_foldnet.models.weights import RECORD, WEIGHTS, read_records
from timm_foldnet.options import RuntimeOptions
from timm_foldnet.runtime.context import open_runtime
from timm_foldnet.runtime.launcher import is_first_process
from timm_foldnet.training.jobs import QueueOptions, SharedData
from timm_foldnet.training.options import TrainOptions
from timm_foldnet.training.run import train
from timm_foldnet.zoo import catalogue
from timm_foldnet.zoo.catalogue import Entry
from timm_foldnet.zoo.checkpoints import add_checkpoint


@dataclass(frozen=True)
class ZooOptions:
    hub: Path
    work: Path
    data: dict[str, SharedData]  # by the catalogue's names
    length: dict[str, Any] = field(default_factory=dict)  # budget or epochs, in place of each entry's own
    improve: bool = False  # continue from the checkpoints that exist already
    again: bool = False  # train those from the start

    def find(self, name: str) -> Path | None:
        """A checkpoint's folder in this zoo, or else in the package."""
        return next((hub / name for hub in (self.hub, weights.HUB) if name in read_records(hub)), None)


@dataclass(frozen=True)
class CheckpointJob:
    entry: Entry
    zoo: ZooOptions

    @property
    def name(self) -> str:
        return self.entry.name

    def run(self, queue: QueueOptions) -> None:
        line = self._run(queue)
        if is_first_process():
            print(f"{self.name}: {line}", flush=True)

    def _run(self, queue: QueueOptions) -> str:
        entry, zoo, folder = self.entry, self.zoo, self.zoo.work / self.name
        held = self.name in read_records(zoo.hub)
        existing = zoo.find(self.name) if held or zoo.improve else None
        if existing and not (zoo.improve or zoo.again):
            return "in the zoo already; --improve continues from it, and --again starts afresh"
        if zoo.improve and not existing:
            return "skipped, there is no such checkpoint to improve. Leave --improve out to train it"
        if existing:  # each challenge to a checkpoint has its own folder
            digest = read_json(existing / RECORD)["sha256"][WEIGHTS][:8]
            folder = zoo.work / f"{self.name}-{'from' if zoo.improve else 'against'}-{digest}"
        start = existing if zoo.improve else zoo.find(entry.start) if entry.start else None
        if entry.data not in zoo.data:
            return f"skipped, it needs --data {entry.data}=SOURCE"
        if entry.needs_gpu and not torch.cuda.is_available():
            return "skipped, it needs a GPU"
        if entry.start and not start:
            return f"skipped, it starts from {entry.start}, which is not in the zoo"

        data = zoo.data[entry.data]
        options = queue.for_run(self._options(folder, start, data.dataset), folder / "run")
        if options.resume:  # the run checks that a length which was given is its own
            options = replace(options, **zoo.length)
        elif start:
            _write_start(start, entry.architecture, folder / "start")
        result = train(replace(options, data=data.source), data.dataset)
        if not result.finished:
            return f"saved at step {result.step} of {result.steps}. Run the same command to go on."
        # Its starting point may have been replaced since the run began, so its record was kept with the run.
        origin = next((place for place in (folder / "start", start) if place and (place / RECORD).exists()), None)
        with open_runtime(RuntimeOptions(threads=queue.threads)) as runtime:
            return add_checkpoint(zoo.hub, entry, result, origin, start, data.dataset, runtime)

    def _options(self, folder: Path, start: Path | None, dataset: Dataset) -> TrainOptions:
        options = {"recipe": "fast", **self.entry.options}
        if self.zoo.length:
            options |= {"budget": None, "epochs": None} | self.zoo.length
        if start and start.name.partition(".")[0] == self.entry.architecture:
            options |= catalogue.CONTINUING | self.entry.continuing
        # Trained weights have seen every training image, and a val split is what the zoo is scored on.
        if options["recipe"] != "paper" and (start or dataset.scored_on != "test"):
            options["calibrate"] = False
        return TrainOptions(str(folder / "start") if start else self.entry.architecture, **options)


def _write_start(checkpoint: Path, architecture: str, folder: Path) -> None:
    with open_runtime() as runtime:
        if runtime.is_main:
            storage.save_model(grow(storage.create(str(checkpoint), True), architecture), folder)
            write_json(folder / RECORD, read_json(checkpoint / RECORD))
        runtime.accelerator.wait_for_everyone()


def jobs_for(names: list[str], zoo: ZooOptions) -> list[CheckpointJob]:
    """`names` are of checkpoints or of whole queues."""
    known = {name: (entry,) for name, entry in catalogue.entries().items()} | catalogue.QUEUES
    if unknown := [name for name in names if name not in known]:
        choices = ", ".join([*catalogue.QUEUES, *(entry.name for entry in catalogue.QUEUES["zoo"])])
        raise FoldNetError(f"no queue or checkpoint is called {unknown[0]!r}. Choose from: {choices}")
    return [CheckpointJob(entry, zoo) for name in names for entry in known[name]]
