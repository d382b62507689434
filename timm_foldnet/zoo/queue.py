"""Training the zoo's queue: fit each schedule to its budget, train in slices, and shelve the result."""

import shlex
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from timm_foldnet.data.sources import open_dataset
from timm_foldnet.errors import FoldNetError
from timm_foldnet.files import read_json, write_json
from timm_foldnet.models.registry import grow
from timm_foldnet.models.weights import FORMAT_VERSION, WEIGHTS, read_records
from timm_foldnet.training import hardware
from timm_foldnet.training.options import Options
from timm_foldnet.training.pacing import epoch_seconds
from timm_foldnet.training.recipes import flag
from timm_foldnet.training.run import train
from timm_foldnet.zoo import shelf
from timm_foldnet.zoo.catalogue import DATA, IMPROVING, Entry

SCHEDULE = "schedule.json"


@dataclass(frozen=True)
class Job:
    hub: Path
    work: Path
    sources: dict[str, str]  # where to find each of the catalogue's datasets
    budget: float | None = None  # seconds for each checkpoint, in place of its own
    epochs: int | None = None  # in place of fitting to a budget
    time_limit: float | None = None
    improve: bool = False  # continue from the checkpoints that the zoo already has
    again: bool = False  # train those from the start


def work_through(entries: Sequence[Entry], job: Job) -> Iterator[str]:
    """Yields a line about each entry. Ends early at the time limit or on a signal."""
    deadline = None if job.time_limit is None else time.monotonic() + job.time_limit
    shelf.recover(job.hub)
    begun = False  # even the shortest slice takes a step
    for entry in entries:
        held, folder = read_records(job.hub), job.work / entry.name
        source = job.sources.get(entry.data) or DATA[entry.data].source
        if entry.name in held and (job.improve or job.again):  # each challenge to a checkpoint has its own folder
            digest = held[entry.name]["sha256"][WEIGHTS][:8]
            folder = job.work / f"{entry.name}-{'from' if job.improve else 'against'}-{digest}"
        elif entry.name in held:
            yield f"{entry.name}: in the zoo already; --improve continues from it, and --again starts afresh"
            continue
        start = entry.name if entry.name in held and job.improve else entry.start
        if source is None:
            yield f"{entry.name}: skipped, it needs --data {entry.data}=SOURCE"
        elif entry.needs_gpu and not torch.cuda.is_available():
            yield f"{entry.name}: skipped, it needs a GPU"
        elif start and start not in held:
            yield f"{entry.name}: skipped, it grows from {start}, which is not in the zoo"
        elif begun and deadline is not None and time.monotonic() >= deadline:
            yield "Reached the time limit. Run the same command to continue."
            return
        else:
            options, begun = _options(entry, job, folder, source, start), True
            outcome = train(replace(options, time_limit=None if deadline is None else deadline - time.monotonic()))
            if not outcome.finished:
                yield f"{entry.name}: saved at step {outcome.step} of {outcome.steps}. Run the same command to go on."
                return
            earlier = held[start]["training"] if start else []
            yield shelf.admit(job.hub, entry, outcome.folder, earlier, open_dataset(source), hardware.start("float32"))
            if outcome.signal:
                return


def _options(entry: Entry, job: Job, folder: Path, source: str, start: str | None) -> Options:
    """The entry's options. Its schedule is fitted once and stored, so that every slice follows the same one."""
    accelerator = hardware.start(hardware.choose_precision("auto"))
    overrides = entry.overrides | (IMPROVING if start == entry.name else {})
    model = str(folder / "start") if start else entry.architecture
    options = Options(model, source, entry.recipe, overrides, img_size=entry.img_size, output=folder / "run")
    planned = (folder / SCHEDULE).exists()
    accelerator.wait_for_everyone()
    if not planned:
        if start and accelerator.is_main_process:
            shelf.save(grow(shelf.load(job.hub, start), entry.architecture), Path(model), half=False)
        accelerator.wait_for_everyone()
        budget = job.budget or (entry.minutes and 60 * entry.minutes)
        epochs = job.epochs or (budget and max(1, int(budget / epoch_seconds(options, accelerator))))
        if accelerator.is_main_process:
            folder.mkdir(parents=True, exist_ok=True)
            settings = overrides | ({"epochs": epochs} if epochs else {})
            asked = {"budget": job.budget, "epochs": job.epochs}
            write_json(folder / SCHEDULE, {"format_version": FORMAT_VERSION, "asked": asked, "settings": settings})
        accelerator.wait_for_everyone()
    schedule = read_json(folder / SCHEDULE, FORMAT_VERSION)
    if (job.budget or job.epochs) and schedule["asked"] != {"budget": job.budget, "epochs": job.epochs}:
        raise FoldNetError(
            f"{folder} was begun with another --budget or --epochs. Leave both out, or choose a new --work"
        )
    return replace(options, overrides=schedule["settings"], command=_command(entry, start, schedule["settings"]))


def _command(entry: Entry, start: str | None, settings: dict[str, Any]) -> str:
    """The same run as a line for train.py."""
    words = ["accelerate", "launch", "train.py", "--model", "start" if start else entry.architecture]
    words += ["--data", entry.data, "--recipe", entry.recipe]
    settings = settings | ({"img_size": entry.img_size} if entry.img_size else {})
    words += [word for name, value in settings.items() for word in (flag(name), str(value))]
    return shlex.join(words)
