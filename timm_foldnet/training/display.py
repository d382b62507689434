"""Training progress: a live line on a terminal, and a plain line now and then in a log."""

import math
import statistics
import sys
import time
from collections import deque
from itertools import pairwise
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress

from timm_foldnet.inference.calibration import FEWEST_IMAGES
from timm_foldnet.models.interface import TimmModel
from timm_foldnet.progress import duration, is_silenced, say
from timm_foldnet.run_folder.folder import RunFolder
from timm_foldnet.training.batches import Batches
from timm_foldnet.training.data import TrainingData
from timm_foldnet.training.settings import Settings

LOG_SECONDS = 30
MOST_CLASS_NAMES = 20


def announce(
    settings: Settings, model: TimmModel, data: TrainingData, device: list[str], folder: RunFolder, step: int
) -> None:
    """Say what is about to happen."""
    recipe, subsets, classes = settings.recipe, data.subsets, model.pretrained_cfg["label_names"]
    parameters, incoherence = sum(p.numel() for p in model.parameters()), model.pretrained_cfg.get("incoherence")
    say(
        f"model   {settings.model}, {parameters:,} parameters"
        + (f", incoherence {incoherence:.4f}" if incoherence else "")
    )
    images = f"{len(subsets.train):,} training and {len(subsets.validation):,} {subsets.validation.name} images"
    size = "x".join(map(str, settings.preprocessing.input_size))
    say(f"data    {settings.dataset}: {images}, {len(classes)} classes, {size}")
    more = f" and {len(classes) - MOST_CLASS_NAMES:,} more" if len(classes) > MOST_CLASS_NAMES else ""
    say(f"classes {', '.join(map(repr, classes[:MOST_CLASS_NAMES]))}{more}")
    if subsets.tuning and subsets.tuning is not subsets.validation:
        say(f"note    training images that are held out to check the model on: {len(subsets.tuning):,} more")
    if recipe.calibrate and len(subsets.tuning or ()) < FEWEST_IMAGES:
        say(f"note    probabilities are not calibrated, which takes {FEWEST_IMAGES} held-out or val images")
    if repeated := int(data.repeats(subsets.scored).sum()):
        say(f"note    {repeated:,} of the {subsets.scored.name} images are copies of training images")
    if settings.steps:
        batch = recipe.batch_size * recipe.grad_accum_steps
        steps = f"{settings.steps:,} step{'s' * (settings.steps > 1)}"
        say(f"plan    {recipe.epochs}-epoch schedule, {steps} of {batch} images")
    else:
        say("plan    a linear probe, on features that are computed once")
    say(f"device  {', '.join(device)}")
    say(f"output  {folder.path}" + (f", resuming at step {step} of {settings.steps}" if step else ""))


class Display:
    def __init__(self, batches: Batches, steps: int) -> None:
        self.batches, self.steps = batches, steps
        self.areas = [math.prod(batches.size_at(i / 100)) for i in range(100)]
        self.marks: deque[tuple[float, int]] = deque(maxlen=30)  # the time at each of the latest steps
        self.live = sys.stderr.isatty() and not is_silenced()
        self.bar = Progress(
            BarColumn(10),
            "{task.description}",
            console=Console(stderr=True),
            auto_refresh=False,  # its thread would be copied into forked workers
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self.live,
        )
        self.line = self.bar.add_task("", total=steps)
        self.shown = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def clear(self) -> None:
        """Take the live line away, until the next update."""
        if self.live:
            self.bar.stop()

    def update(self, step: int, sums: list[float]) -> None:
        self.marks.append((time.monotonic(), step))
        if time.monotonic() - self.shown < (0.2 if self.live else LOG_SECONDS):
            return
        self.shown = time.monotonic()
        loss, hits, images = sums
        text = self._summary((step - 1) // self.batches.steps_per_epoch + 1, loss / images, 100 * hits / images)
        if self.live:
            self.bar.start()
            self.bar.update(self.line, completed=step, description=f"{text}  {self._pace()}", refresh=True)
        else:
            say(f"{text}  {self._pace()}  (step {step}/{self.steps})")

    def epoch(self, row: dict[str, Any], split: str) -> None:
        smaller = f" at {row['img_size']} pixels" if row["img_size"] < max(self.batches.size) else ""
        text = self._summary(row["epoch"], row["train_loss"], row["train_top1"])
        say(f"{text}  {split} {row['eval_top1']:.2f}%{smaller}  {self._pace()}".rstrip())
        self.shown = time.monotonic()

    def _summary(self, epoch: int, loss: float, top1: float) -> str:
        return f"epoch {epoch}/{self.batches.recipe.epochs}  loss {loss:.3f}  train {top1:.1f}%"

    def _pace(self) -> str:
        """Speed and time left. A step's cost is taken to follow the area of its images."""
        if len(self.marks) < 2:
            return ""
        step = self.marks[-1][1]
        # The median leaves out the pauses to compile, evaluate and save.
        per_step = statistics.median([(b[0] - a[0]) / (b[1] - a[1]) for a, b in pairwise(self.marks)])
        ahead = self.areas[min(99, 100 * step // self.steps) :]
        left = per_step * (self.steps - step) * statistics.mean(ahead) / ahead[0]
        return f"{self.batches.images_per_step / per_step if per_step else 0:,.0f} img/s  {duration(left)} left"
