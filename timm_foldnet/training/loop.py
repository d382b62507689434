"""The training loop: steps, the score after each epoch, and saving."""

import math
import time
from contextlib import closing
from typing import Any

import torch

from timm_foldnet.data.loading import Loader
from timm_foldnet.errors import Diverged
from timm_foldnet.inference.scoring import Scores, classify
from timm_foldnet.models.interface import TimmModel
from timm_foldnet.models.storage import save_model
from timm_foldnet.run_folder.checkpoint import State, epochs_since_best, stopped_early, write_checkpoint
from timm_foldnet.run_folder.folder import CURVES, RunFolder
from timm_foldnet.runtime.stopping import Stop
from timm_foldnet.training import schedule
from timm_foldnet.training.batches import Batches
from timm_foldnet.training.display import Display
from timm_foldnet.training.learner import Learner

# Reading the loss makes a GPU, or the other processes, wait. There it is read once in this many steps.
SYNC_STEPS = 16
PLOT_SECONDS = 60


class Loop:
    def __init__(self, learner: Learner, batches: Batches, validation: Loader, state: State, folder: RunFolder) -> None:
        self.learner, self.batches, self.validation, self.state = learner, batches, validation, state
        self.folder, self.recipe, self.runtime = folder, learner.recipe, learner.runtime
        self.steps = schedule.total_steps(self.recipe, len(batches.loader.subset))
        self.saved_step = state.step
        self.plotted = -math.inf

    @property
    def finished(self) -> bool:
        state, side = self.state, max(self.batches.size)
        between_epochs = state.step % self.batches.steps_per_epoch == 0
        return state.step == self.steps or (between_epochs and stopped_early(state.history, side, self.recipe.patience))

    @property
    def kept(self) -> TimmModel:
        """The model to save: with early stopping the best so far, once an epoch has ended at the full image size."""
        has_best = epochs_since_best(self.state.history, max(self.batches.size)) is not None
        return self.learner.best if self.learner.best is not None and has_best else self.learner.latest

    def run(self, stop: Stop, checkpoint_interval: float) -> None:
        """Train until the schedule ends or `stop` asks, and save."""
        state, runtime, epoch_steps = self.state, self.runtime, self.batches.steps_per_epoch
        on_cpu = runtime.device.type == "cpu"
        pending = torch.zeros(5, device=runtime.device)  # loss, hits, images, wish to stop, wish to save
        last_saved = last_read = time.monotonic()
        with closing(self.batches.starting_at(state.step)) as batches, Display(self.batches, self.steps) as display:
            while not self.finished:
                lr_factor = schedule.lr_factor(self.recipe, state.step, epoch_steps)
                pending[:3] += self.learner.step(state.step, lr_factor, batches)
                state.step += 1
                epoch_over = state.step % epoch_steps == 0
                if not ((on_cpu and runtime.processes == 1) or epoch_over or state.step % SYNC_STEPS == 0):
                    continue

                pending[3] += stop.wanted()
                pending[4] += time.monotonic() - last_saved > checkpoint_interval
                *sums, stopping, saving = runtime.sum(pending).tolist()
                pending.zero_()
                self._require_finite(math.isfinite(sums[0]), "loss")
                state.sums = [total + part for total, part in zip(state.sums, sums, strict=True)]
                display.update(state.step, state.sums)
                if epoch_over:
                    display.clear()
                    scores, size = self._validate()
                state.seconds += time.monotonic() - last_read
                last_read = time.monotonic()
                if epoch_over:
                    display.epoch(self.record_epoch(scores, size, lr_factor), self.validation.subset.name)
                if stopping or saving or self.finished or (epoch_over and on_cpu):  # a GPU's epoch may take a second
                    self.save(last=bool(stopping) or self.finished)
                    last_saved = time.monotonic()
                if stopping:
                    break

    def _validate(self) -> tuple[Scores, tuple[int, int]]:
        """While images are still small, the model is scored at the size that it has been learning."""
        self.learner.share_statistics()
        done = 1 if self.state.step == self.steps else (self.state.step - 1) / self.steps
        size = self.batches.size_at(done)
        outcomes = classify(self.learner.latest, self.validation, self.runtime, size=size)
        self._require_finite(math.isfinite(outcomes.losses.sum()), f"{self.validation.subset.name} loss")
        return Scores.of(
            outcomes, self.validation.subset.name, [str(i) for i in range(self.learner.task.classes)]
        ), size

    def record_epoch(self, scores: Scores, size: tuple[int, int], lr_factor: float) -> dict[str, Any]:
        state = self.state
        loss, hits, images = state.sums
        row: dict[str, Any] = {
            "epoch": len(state.history) + 1,
            "step": state.step,
            "lr": self.recipe.lr * lr_factor,
            "img_size": max(size),
            "train_loss": loss / images,
            "train_top1": 100 * hits / images,
            "train_samples": round(images),
            **{f"eval_{key}": getattr(scores, key) for key in ("loss", "top1", "top5", "samples")},
            "processes": self.runtime.processes,
            "seconds": state.seconds,
        }
        state.history.append(row)
        state.sums = [0.0, 0.0, 0.0]
        if self.learner.best is not None and epochs_since_best(state.history, max(self.batches.size)) == 0:
            self.learner.best.load_state_dict(self.learner.latest.state_dict())
        self.runtime.accelerator.log(row, step=state.step)
        return row

    def save(self, last: bool) -> None:
        """Write the checkpoint, and then the files that follow from it."""
        self.learner.share_statistics()
        tensors = self.learner.snapshot(self.state)
        weights = (value.flatten() for key, value in tensors.items() if key.startswith("model/"))
        self._require_finite(bool(torch.cat([value.float() for value in weights]).isfinite().all()), "model")
        if self.runtime.is_main:
            write_checkpoint(self.folder.checkpoint, tensors, self.state)
            save_model(self.kept, self.folder.path)
            self.write_history(last)
        self.saved_step = self.state.step

    def write_history(self, plot: bool) -> None:
        from timm_foldnet.training.plots import plot_curves

        self.folder.write_history(self.state.history)
        if self.state.history and (plot or time.monotonic() - self.plotted > PLOT_SECONDS):
            plot_curves(self.state.history, self.validation.subset.name, self.folder.path / CURVES)
            self.plotted = time.monotonic()

    def _require_finite(self, finite: bool, what: str) -> None:
        if not finite:
            kept = f"{self.folder.path} keeps the state of step {self.saved_step}"
            raise Diverged(
                f"the {what} was not finite by step {self.state.step}; {kept}. Try a lower --lr with another --output"
            )
