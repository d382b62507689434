"""One training run from start to end: set it up, resume it if its folder holds a checkpoint, and train."""

import re
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from timm_foldnet.data.cache import load_pixels
from timm_foldnet.data.loading import Loader
from timm_foldnet.errors import FoldNetError, brief
from timm_foldnet.progress import say
from timm_foldnet.runtime import machine
from timm_foldnet.training import hardware, memory, run_folder
from timm_foldnet.training.batches import Batches
from timm_foldnet.training.learner import Learner
from timm_foldnet.training.loop import Loop
from timm_foldnet.training.options import Options
from timm_foldnet.training.plan import Plan, make_plan
from timm_foldnet.training.run_folder import State
from timm_foldnet.training.stopping import Stop


@dataclass(frozen=True)
class Outcome:
    folder: Path
    step: int
    steps: int
    history: list[dict[str, Any]]
    kept: dict[str, Any]  # the row of the epoch whose weights were saved
    split: str  # what the history's eval_ metrics were measured on
    signal: int | None  # the signal that stopped the run
    is_main_process: bool

    @property
    def finished(self) -> bool:
        return self.step == self.steps


def train(options: Options) -> Outcome:
    try:
        return _train(options)
    except FoldNetError:
        raise
    except RuntimeError as error:  # PyTorch gives these failures no type of their own on a CPU
        if isinstance(error, torch.distributed.DistError) or re.search("gloo|DataLoader worker", str(error)):
            raise FoldNetError("lost contact with another process. Run the same command to resume") from error
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise FoldNetError("out of memory. Lower --batch-size and raise --grad-accum-steps") from error
        raise


def _train(options: Options) -> Outcome:
    stop = Stop(options.time_limit)
    precision = hardware.choose_precision(options.amp_dtype)
    accelerator = hardware.start(precision, options.threads, options.log_with)
    main, device = accelerator.is_main_process, accelerator.device
    plan = make_plan(options, accelerator.num_processes)
    batches = open_batches(plan, options, accelerator)
    monitor = batches.loader
    if plan.monitor.split is not plan.train.split:
        monitor = Loader(load_pixels(plan.monitor.split, plan.preprocessing, options.stream), device, monitor.workers)
    plan.config["hardware"] = f"{hardware.describe(accelerator)}, {precision}"

    with ExitStack() as stack:
        if main:
            stack.enter_context(run_folder.claimed(plan.folder, plan.config))
        accelerator.wait_for_everyone()
        tensors, state = _shared_checkpoint(plan.folder, accelerator)
        notes = prepare_model(plan, options, batches.steps * batches.images_per_step, state, accelerator)
        learner = Learner(plan.model, plan.recipe, accelerator, options.seed, state.grad_checkpointing)
        if plan.recipe.balance:
            learner.balance(batches.labels[batches.rows])
        if tensors:
            learner.restore(tensors, state)
        del tensors
        loop = Loop(plan, learner, batches, monitor, state, accelerator)
        if main:
            _announce(plan, batches, state, [plan.config["hardware"], *notes])
        if options.log_with:
            accelerator.project_configuration.logging_dir = str(plan.folder)
            accelerator.init_trackers("logs", plan.config["training"])
        if loop.finished and main:  # it may have been killed between its last two writes
            loop.publish(last=True)
        with stop:
            loop.run(stop, options.checkpoint_interval)
    for tracker in accelerator.trackers:
        tracker.finish()
    accelerator.wait_for_everyone()
    steps = state.step if loop.finished else batches.steps
    kept = run_folder.kept_row(state.history, plan.recipe.patience) if state.history else {}
    return Outcome(plan.folder, state.step, steps, state.history, kept, plan.monitor.name, stop.signal, main)


def open_batches(plan: Plan, options: Options, accelerator: Accelerator) -> Batches:
    pixels = load_pixels(plan.train.split, plan.preprocessing, options.stream)
    workers = machine.default_workers() if options.workers is None else options.workers
    return Batches(
        Loader(pixels, accelerator.device, workers),
        plan.train.split.labels,
        plan.train.rows,
        len(plan.dataset.classes),
        plan.preprocessing,
        plan.recipe,
        options.seed,
        accelerator.process_index,
        accelerator.num_processes,
    )


def _shared_checkpoint(folder: Path, accelerator: Accelerator) -> tuple[dict[str, torch.Tensor], State]:
    found = (folder / run_folder.CHECKPOINT).exists()
    tensors, state = run_folder.read_checkpoint(folder) if found else ({}, State())
    if len(accelerator.gather(torch.tensor([state.step], device=accelerator.device)).unique()) > 1:
        raise FoldNetError(f"the machines see different checkpoints in {folder}. Share that folder, or copy it to each")
    return tensors, state


def prepare_model(plan: Plan, options: Options, images: int, state: State, accelerator: Accelerator) -> list[str]:
    """Move the model to the device and choose how it runs. Returns the choices in words."""
    model, size = plan.model.to(accelerator.device), plan.preprocessing.input_size
    notes = []
    # This comes before the estimate of memory, since the fast path needs less.
    if hardware.speed_up(model, options.optimize, size, images, accelerator.device, training=True):
        notes.append("fast path (its first use compiles for up to half a minute)")
    try:
        fits = memory.batch_fits(model, size, plan.recipe.batch_size // accelerator.num_processes, accelerator)
    except (RuntimeError, ValueError, AssertionError) as error:
        raise FoldNetError(
            f"{plan.model_name} cannot take {size[1]}x{size[2]} images ({brief(error)}). Set --img-size"
        ) from error
    tight = bool(accelerator.reduce(torch.tensor(float(not fits), device=accelerator.device), "sum"))
    asked = options.grad_checkpointing
    state.grad_checkpointing = (state.grad_checkpointing or tight) if asked is None else asked
    if state.grad_checkpointing:
        try:
            model.set_grad_checkpointing()
        except (AssertionError, AttributeError) as error:
            raise FoldNetError(
                f"{plan.model_name} has no gradient checkpointing. Lower --batch-size and raise --grad-accum-steps"
            ) from error
        notes.append("gradient checkpointing" + ("" if asked else " (the batch would not fit without it)"))
    return notes


def _announce(plan: Plan, batches: Batches, state: State, notes: list[str]) -> None:
    parameters = sum(p.numel() for p in plan.model.parameters())
    incoherence = plan.model.pretrained_cfg.get("incoherence")
    shape = f", incoherence {incoherence:.4f}" if incoherence else ""
    images = f"{len(plan.train.rows):,} training and {len(plan.monitor.rows):,} {plan.monitor.name} images"
    size = "x".join(map(str, plan.preprocessing.input_size))
    say(f"model   {plan.model_name}, {parameters:,} parameters{shape}")
    say(f"data    {plan.dataset.name}: {images}, {len(plan.dataset.classes)} classes, {size}")
    say(f"plan    {plan.recipe.epochs}-epoch schedule, {batches.steps:,} steps of {batches.images_per_step} images")
    say(f"device  {', '.join(notes)}")
    say(f"output  {plan.folder}" + (f", resuming at step {state.step} of {batches.steps}" if state.step else ""))
