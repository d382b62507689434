"""The Trainer: a model, its data, a task and a runtime. It can fit, find a learning rate, and time itself."""

import math
import time
from collections import Counter
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import yaml
from safetensors.torch import load_file
from torch import Tensor

from timm_foldnet.errors import FoldNetError, Interrupted
from timm_foldnet.files import claimed, write_bytes
from timm_foldnet.inference.calibration import Calibration, has_batch_norm, recompute_batch_norm
from timm_foldnet.inference.evaluation import score_model
from timm_foldnet.inference.scoring import Scores
from timm_foldnet.models import storage
from timm_foldnet.models.foldnet import PATCH_SIZE, FoldNet
from timm_foldnet.models.interface import TimmModel
from timm_foldnet.models.weights import WEIGHTS
from timm_foldnet.progress import duration, say
from timm_foldnet.run_folder.checkpoint import State, read_checkpoint
from timm_foldnet.run_folder.folder import ARGS, CURVES, RUN, RunFolder
from timm_foldnet.runtime.context import Runtime
from timm_foldnet.runtime.stopping import Stop, catching_signals
from timm_foldnet.training import range_test
from timm_foldnet.training.batches import Batches
from timm_foldnet.training.data import TrainingData
from timm_foldnet.training.display import announce
from timm_foldnet.training.execution import choose_execution
from timm_foldnet.training.finishing import finish
from timm_foldnet.training.learner import Learner
from timm_foldnet.training.linear_probe import fit_head
from timm_foldnet.training.loop import Loop
from timm_foldnet.training.options import ExecutionOptions
from timm_foldnet.training.recipes import Recipe
from timm_foldnet.training.resolution import with_epochs
from timm_foldnet.training.result import Result
from timm_foldnet.training.settings import Settings, as_command
from timm_foldnet.training.task import Classification

CHECKPOINT_SECONDS = 120.0
FORWARD_SHARE = 1 / 3  # what scoring an image costs, as a share of training on it
MOST_PROBE_IMAGES = 20_000  # where the probe is only the start of fine-tuning
THEN = ", then "  # between the machines of a run


class Trainer:
    def __init__(
        self,
        settings: Settings,
        model: TimmModel,
        data: TrainingData,
        task: Classification,
        runtime: Runtime,
        execution: ExecutionOptions,
        folder: RunFolder,
        resumes: bool,
    ) -> None:
        self.settings, self.data, self.task, self.runtime = settings, data, task, runtime
        self.execution, self.folder, self.resumes = execution, folder, resumes
        # timm cannot build a custom module from its folder, so the saved weights are loaded into this copy.
        self._blank = deepcopy(model) if model.pretrained_cfg["architecture"] == storage.CUSTOM else None
        self.model = model.to(runtime.device).train()
        self.size = settings.preprocessing.input_size[1:]

    def fit(self, deadline: float | None = None) -> Result:
        """Train to the end of the schedule or until `deadline`, by `time.monotonic`, and score the saved model."""
        with ExitStack() as stack:
            if self.runtime.is_main:
                stack.enter_context(claimed(self.folder.path, RUN))
            tensors, state = self._read_checkpoint()
            if stored := self.folder.read_result():
                say(f"output  {self.folder.path} holds this run, and it has finished already")
                calibration = stored["calibration"] and Calibration(**stored["calibration"])
                return self._result(
                    self._load(self.folder.path), Scores.from_dict(stored["scores"]), state, True, calibration
                )
            notes = self._choose_execution(self.model, self.settings.steps, state)
            self._note_hardware(state)
            self._store_settings()
            self._start_trackers(stack)
            announce(self.settings, self.model, self.data, [self.runtime.describe(), *notes], self.folder, state.step)
            if tensors:
                learner = self._learner(self.model, self.settings.recipe, state)
                learner.restore(tensors, state)
            else:
                learner = self._begin(self.settings.recipe, state)
            del tensors
            validation = self.data.loader(self.data.subsets.validation)
            loop = Loop(learner, self._batches(self.settings.recipe), validation, state, self.folder)
            stop = Stop(deadline)
            with catching_signals(stop.on_signal):
                interval = self.execution.checkpoint_interval
                loop.run(stop, CHECKPOINT_SECONDS if interval is None else float(interval))
            if signal := int(self.runtime.gather(stop.signal or 0).max()):
                raise Interrupted(
                    signal, f"Saved at step {state.step} of {loop.steps}. Run the same command to continue."
                )
            return self._conclude(loop)

    def range_test(self) -> range_test.Sweep:
        """Raise the learning rate at every step, and note the loss. Nothing is saved."""
        recipe = replace(self.settings.recipe, epochs=range_test.STEPS, start_scale=1.0)
        if not recipe.lr:
            raise FoldNetError("the range test scales --lr, which must be above 0")
        state = State()
        self._choose_execution(self.model, range_test.STEPS, state)
        learner = self._learner(self.model, recipe, state) if recipe.head_only else self._begin(recipe, state)
        losses: list[float] = []
        factors = np.geomspace(1 / range_test.REACH, range_test.REACH, range_test.STEPS).tolist()
        with closing(self._batches(recipe).starting_at(0)) as batches:
            for step, factor in enumerate(factors):
                loss, _, images = self.runtime.sum(learner.step(step, factor, batches)).tolist()
                if not math.isfinite(loss) or (losses and loss / images > range_test.HOPELESS * max(losses[0], 1)):
                    break
                losses.append(loss / images)
        return range_test.Sweep([recipe.lr * factor for factor in factors[: len(losses)]], losses, self.task.classes)

    def image_seconds(self) -> float:
        """The time to train on one image, as the mean over the schedule, from real steps of a copy of the model.

        Each image size is timed, since on a GPU small ones are not faster in proportion.
        """
        recipe, state, model = replace(self.settings.recipe, epochs=100), State(), deepcopy(self.model)
        batches = self._batches(recipe)
        self._choose_execution(model, 10 * batches.steps_per_epoch, state)
        learner, seconds, done = self._learner(model, recipe, state), 0.0, 0.0
        together = 3 if self.runtime.device.type == "cuda" else 1  # a GPU overlaps a step with the next one's launch
        for percents in Counter(batches.size_at(percent / 100) for percent in range(100)).values():
            share = percents / 100  # of the steps, at this size
            times: list[float] = []
            with closing(batches.starting_at(round(100 * done) * batches.steps_per_epoch)) as stream:
                for _ in range(3):  # the first round compiles and fills the allocator
                    started = time.perf_counter()
                    [learner.step(0, 0.0, stream) for _ in range(together)][-1].tolist()
                    times.append((time.perf_counter() - started) / together)
            seconds, done = seconds + share * float(np.mean(times[1:])), done + share
        self.runtime.accelerator.clear()
        return float(self.runtime.gather(seconds).max()) / batches.images_per_step

    def epoch_seconds(self, image_seconds: float) -> float:
        subsets = self.data.subsets
        images = self.settings.recipe.epoch_repeats * len(subsets.train) + FORWARD_SHARE * len(subsets.validation)
        return image_seconds * images

    def fit_schedule(self, deadline: float) -> None:
        """Set the epochs to as many as end by `deadline`, the final scoring included. There is at least one."""
        recipe, subsets = self.settings.recipe, self.data.subsets
        if not self.settings.steps:
            return
        self.data.loader(subsets.validation)  # its decoding counts too
        image_seconds = self.image_seconds()
        probe_passes = 2 if has_batch_norm(self.model) else 1  # see _begin
        probe_images = probe_passes * min(len(subsets.train), MOST_PROBE_IMAGES) if recipe.fit_head else 0
        fixed = 2.0 + image_seconds * (len(subsets.scored) + FORWARD_SHARE * (probe_images + len(subsets.tuning or ())))
        left = deadline - time.monotonic() - fixed
        epoch_seconds = self.epoch_seconds(image_seconds) + self._saving_seconds()
        if left < epoch_seconds:
            say(f"note    one epoch takes about {duration(epoch_seconds)}, which is more than the budget has left")
        epochs = int(self.runtime.gather(max(1, int(left / epoch_seconds))).min())
        settings = self.settings
        repeating = {name: value for name, value in settings.asked.items() if name != "budget"} | {"epochs": epochs}
        command = as_command(repeating, settings.source or settings.dataset)
        self.settings = replace(settings, recipe=with_epochs(recipe, epochs, settings.asked), command=command)

    def _saving_seconds(self) -> float:
        """On a CPU a run saves after every epoch, which is most of an epoch on a few images."""
        with TemporaryDirectory() as scratch:
            started = time.perf_counter()
            storage.save_model(self.model, Path(scratch))
        return 5 * (time.perf_counter() - started) if self.runtime.device.type == "cpu" else 0.0

    def _batches(self, recipe: Recipe) -> Batches:
        rank, ranks = self.runtime.accelerator.process_index, self.runtime.processes
        patch_size = self.model.patch_size if isinstance(self.model, FoldNet) else PATCH_SIZE
        return Batches(self.data.train, self.size, recipe, self.settings.seed, rank, ranks, patch_size)

    def _learner(self, model: TimmModel, recipe: Recipe, state: State) -> Learner:
        return Learner(model, self.task, recipe, self.runtime, self.settings.seed, state.grad_checkpointing)

    def _read_checkpoint(self) -> tuple[dict[str, Tensor], State]:
        if self.runtime.is_main and self.folder.has_work and not self.resumes:
            raise FoldNetError(f"another run has just begun in {self.folder.path}. Choose another --output")
        tensors, state = read_checkpoint(self.folder.checkpoint) if self.resumes else ({}, State())
        if len(self.runtime.gather(state.step).unique()) > 1:
            raise FoldNetError(
                f"the machines see different checkpoints in {self.folder.path}. Share that folder, or copy it to each"
            )
        return tensors, state

    def _choose_execution(self, model: TimmModel, steps: int, state: State) -> list[str]:
        asked = self.execution.grad_checkpointing
        self.runtime, notes = choose_execution(model, self.settings, steps, asked, state, self.runtime)
        return notes

    def _note_hardware(self, state: State) -> None:
        """A run may go on with other hardware or in another precision. Its record names each."""
        used = self.settings.hardware.split(THEN) if state.step else []
        if state.step < self.settings.steps or not used:
            self.settings = replace(self.settings, hardware=THEN.join(dict.fromkeys([*used, self.runtime.describe()])))

    def _store_settings(self) -> None:
        """For a new run, and for one whose data or hardware has changed or whose folder is of an older format."""
        settings = self.settings
        if self.runtime.is_main and not (self.resumes and settings.to_dict() == self.folder.read_settings()):
            self.folder.write_settings(settings.to_dict(), self.data.record)
            repeating = settings.as_options() | settings.execution
            write_bytes(self.folder.path / ARGS, yaml.safe_dump(repeating, sort_keys=False).encode())
            storage.save_config(self.model, self.folder.path)

    def _start_trackers(self, stack: ExitStack) -> None:
        accelerator = self.runtime.accelerator
        if accelerator.log_with:
            accelerator.project_configuration.logging_dir = str(self.folder.path)
            accelerator.init_trackers("logs", self.settings.to_dict()["training"])
            for tracker in accelerator.trackers:
                stack.callback(tracker.finish)

    def _begin(self, recipe: Recipe, state: State) -> Learner:
        """The learner of a new run, with the head fitted if the recipe asks for that."""
        if recipe.fit_head:
            self._fit_head(state)
        learner = self._learner(self.model, recipe, state)  # it keeps a copy of the linear probe
        # Training normalises by the new images' own statistics. That changes every feature, and would undo the fit.
        if learner.probe is not None and has_batch_norm(self.model):
            recompute_batch_norm(self.model, self.data.train, self.size, self.runtime)
            self._fit_head(state)
        return learner

    def _fit_head(self, state: State) -> None:
        started, loader = time.monotonic(), self.data.train
        if self.settings.steps:
            loader = loader.over(loader.subset.sample(MOST_PROBE_IMAGES))
        sums = fit_head(self.model, loader, self.size, self.task.log_prior, self.runtime)
        self.model.train()
        state.seconds += time.monotonic() - started
        if not self.settings.steps:
            state.sums = sums

    def _conclude(self, loop: Loop) -> Result:
        """Give a finished model its last touches, save it, and score what was saved."""
        state, model, calibration = loop.state, loop.kept, None
        if loop.finished:
            if not loop.steps:
                loop.save(last=False)
            model, calibration = finish(model, loop.learner.probe, self.settings.recipe, self.data, self.runtime)
        with TemporaryDirectory() as scratch:  # for the other processes, which may not see the folder
            place = self.folder.path if self.runtime.is_main else Path(scratch)
            storage.save_model(model, place)
            saved = self._load(place)
        scored, runtime = self.data.subsets.scored, replace(self.runtime, precision="float32")
        scores = score_model(
            deepcopy(saved), self.data.loader(scored), self.data.dataset.classes, runtime, self.data.repeats(scored)
        )
        if not loop.steps and not state.history:
            loop.record_epoch(scores, self.size, lr_factor=0.0)
        if loop.finished and self.runtime.is_main:
            loop.write_history(plot=not (self.folder.path / CURVES).exists())
            self.folder.write_result(
                {"scores": scores.to_dict(per_class=True), "calibration": calibration and asdict(calibration)}
            )
        return self._result(saved, scores, state, loop.finished, calibration)

    def _load(self, place: Path) -> TimmModel:
        if self._blank is None:
            return storage.create(str(place), pretrained=True).eval()
        model = deepcopy(self._blank)
        model.load_state_dict(load_file(place / WEIGHTS))
        return model.eval()

    def _result(
        self, model: TimmModel, scores: Scores, state: State, finished: bool, calibration: Calibration | None
    ) -> Result:
        model.run_folder = self.folder.path.resolve()  # so that `evaluate` knows which images it has learnt
        history = state.history or self.folder.read_history()
        return Result(
            model,
            self.folder.path,
            scores,
            finished,
            state.step,
            self.settings.steps,
            history,
            calibration,
            self.settings,
        )
