"""The training loop."""

import math
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from timm_foldnet.data.loading import Loader
from timm_foldnet.errors import Diverged
from timm_foldnet.models.storage import save_model
from timm_foldnet.training import run_folder
from timm_foldnet.training.batches import Batches
from timm_foldnet.training.display import Display
from timm_foldnet.training.evaluation import score
from timm_foldnet.training.learner import Learner
from timm_foldnet.training.plan import Plan
from timm_foldnet.training.run_folder import State
from timm_foldnet.training.stopping import Stop

# Reading the loss makes a GPU, or the other processes, wait. There it is read once in this many steps.
SYNC_STEPS = 16


class Loop:
    def __init__(
        self, plan: Plan, learner: Learner, batches: Batches, monitor: Loader, state: State, accelerator: Accelerator
    ) -> None:
        self.plan, self.learner, self.batches, self.monitor = plan, learner, batches, monitor
        self.state, self.accelerator = state, accelerator
        self.display = Display(batches.steps, plan.recipe.epochs, accelerator.is_main_process)
        self.saved_step = state.step
        self.plotted = -math.inf

    @property
    def finished(self) -> bool:
        early = self.state.step % self.batches.steps_per_epoch == 0
        early = early and run_folder.stopped_early(self.state.history, self.plan.recipe.patience)
        return early or self.state.step == self.batches.steps

    def run(self, stop: Stop, checkpoint_interval: float) -> None:
        """Train until the schedule ends or `stop` asks, and save."""
        with closing(self.batches.starting_at(self.state.step)) as stream:
            self._run(stream, stop, checkpoint_interval)

    def _run(self, stream: Iterator[tuple[Tensor, Tensor]], stop: Stop, checkpoint_interval: float) -> None:
        state, batches, accelerator = self.state, self.batches, self.accelerator
        alone_on_cpu = accelerator.device.type == "cpu" and accelerator.num_processes == 1
        pace = _Pace(batches)
        pending = torch.zeros(5, device=accelerator.device)  # loss, hits, images, wish to stop, wish to save
        last_saved = last_read = time.monotonic()
        while not self.finished:
            lr_factor = self.plan.recipe.lr_factor(state.step, batches.steps_per_epoch)
            pending[:3] += self.learner.step(state.step, lr_factor, stream)
            state.step += 1
            epoch_over = state.step % batches.steps_per_epoch == 0
            if not (alone_on_cpu or epoch_over or state.step % SYNC_STEPS == 0):
                continue

            pending[3] += stop.wanted()
            pending[4] += time.monotonic() - last_saved > checkpoint_interval
            *sums, stopping, saving = accelerator.reduce(pending, "sum").tolist()
            pending.zero_()
            self._require_finite(math.isfinite(sums[0]), "loss")
            state.sums = [total + part for total, part in zip(state.sums, sums, strict=True)]
            self.display.update(state.step, state.sums, *pace.update(state.step))
            if epoch_over:
                self._finish_epoch(lr_factor, time.monotonic() - last_read)
            state.seconds += time.monotonic() - last_read
            last_read = time.monotonic()
            last = bool(stopping) or self.finished
            if last or saving or (epoch_over and accelerator.device.type == "cpu"):  # a GPU's epoch may take a second
                self.save(last)
                last_saved = time.monotonic()
            if stopping:
                break

    def _finish_epoch(self, lr_factor: float, unbooked_seconds: float) -> None:
        plan, state, started = self.plan, self.state, time.monotonic()
        self.learner.share_statistics()
        labels, rows = plan.monitor.split.labels, plan.monitor.rows
        # While images are still small, the model is scored at the size that it has been learning.
        done = 1 if state.step == self.batches.steps else (state.step - 1) / self.batches.steps
        size = plan.recipe.image_size(plan.preprocessing.input_size[1:], done)
        model, accelerator = self.learner.latest, self.accelerator
        scores = score(model, self.monitor, labels, rows, plan.preprocessing, accelerator, size=size).summary()
        self._require_finite(math.isfinite(scores["loss"]), f"{plan.monitor.name} loss")
        loss, hits, images = state.sums
        row: dict[str, Any] = {
            "epoch": state.step // self.batches.steps_per_epoch,
            "step": state.step,
            "lr": plan.recipe.lr * lr_factor,
            "img_size": max(size),
            "train_loss": loss / images,
            "train_top1": 100 * hits / images,
            "train_samples": round(images),
            **{f"eval_{key}": scores[key] for key in ("loss", "top1", "top5", "samples")},
            "processes": self.accelerator.num_processes,
            "seconds": state.seconds + unbooked_seconds + time.monotonic() - started,
        }
        state.history.append(row)
        if self.learner.best is not None and not run_folder.epochs_since_best(state.history):
            self.learner.best.load_state_dict(model.state_dict())
        state.sums = [0.0, 0.0, 0.0]
        self.accelerator.log(row, step=state.step)
        self.display.epoch(row, plan.monitor.name)

    def save(self, last: bool) -> None:
        self.learner.share_statistics()
        tensors = self.learner.snapshot(self.state)
        weights = (value.flatten() for key, value in tensors.items() if key.startswith("model/"))
        self._require_finite(bool(torch.cat([value.float() for value in weights]).isfinite().all()), "model")
        if self.accelerator.is_main_process:
            run_folder.write_checkpoint(self.plan.folder, tensors, self.state)
            self.publish(last)
        self.saved_step = self.state.step

    def publish(self, last: bool) -> None:
        """Write the files that follow from the checkpoint."""
        from timm_foldnet.training.plots import plot_curves

        plan, history = self.plan, self.state.history
        save_model(self.learner.result, plan.folder, plan.labels, plan.preprocessing)
        run_folder.write_metrics(plan.folder, history)
        if history and (last or time.monotonic() - self.plotted > 60):
            plot_curves(history, plan.monitor.name, plan.folder / run_folder.CURVES)
            self.plotted = time.monotonic()

    def _require_finite(self, finite: bool, what: str) -> None:
        if not finite:
            kept = f"{self.plan.folder} keeps the state of step {self.saved_step}"
            raise Diverged(
                f"the {what} was not finite by step {self.state.step}; {kept}. Try a lower --lr with another --output"
            )


class _Pace:
    """Speed and time left, from recent steps. A step's cost is taken to follow the area of its images."""

    def __init__(self, batches: Batches) -> None:
        self.batches = batches
        full = batches.preprocessing.input_size[1:]
        self.areas = [math.prod(batches.recipe.image_size(full, i / 100)) for i in range(100)]
        self.marks: list[tuple[float, int]] = []

    def update(self, step: int) -> tuple[float, float]:
        now, steps = time.monotonic(), self.batches.steps
        self.marks = [*self.marks[-30:], (now, step)]
        # The median leaves out the pauses to compile, evaluate and save.
        per_step = statistics.median([(b[0] - a[0]) / (b[1] - a[1]) for a, b in pairwise(self.marks)] or [0.0])
        ahead = self.areas[min(99, 100 * step // steps) :]
        left = per_step * (steps - step) * sum(ahead) / len(ahead) / ahead[0]
        return self.batches.images_per_step / per_step if per_step else 0.0, left
