"""The model with its optimizer and weight average: one step of learning, and the state that a checkpoint holds."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from copy import deepcopy
from typing import Any, cast

import numpy as np
import torch
from accelerate.utils import broadcast
from timm.utils import ModelEmaV3
from torch import Tensor, nn

from timm_foldnet.errors import FoldNetError, brief
from timm_foldnet.fast.replay import Replay
from timm_foldnet.models.foldnet import FoldNet
from timm_foldnet.models.interface import TimmModel, head_modules
from timm_foldnet.models.parts import BUILT_IN_BLOCKS
from timm_foldnet.models.recompute import PreservedBuffers
from timm_foldnet.run_folder.checkpoint import State
from timm_foldnet.runtime.context import Runtime
from timm_foldnet.runtime.machine import has_fast_bf16
from timm_foldnet.training.batches import Batch
from timm_foldnet.training.optimizers import create_optimizer, one_thread_if_small
from timm_foldnet.training.recipes import Recipe
from timm_foldnet.training.task import Classification
from timm_foldnet.training.workarounds import guard_small_convolutions


class Learner:
    def __init__(
        self,
        model: TimmModel,
        task: Classification,
        recipe: Recipe,
        runtime: Runtime,
        seed: int = 0,
        recomputes: bool = False,
    ) -> None:
        """`recomputes` says that the model has gradient checkpointing on."""
        self.model, self.task, self.recipe, self.runtime, self.seed = model, task, recipe, runtime, seed
        self.accelerator, self.recomputes = runtime.accelerator, recomputes
        if runtime.device.type == "cpu" and runtime.precision == "bfloat16":
            guard_small_convolutions(model)
        if recipe.head_only:
            model.requires_grad_(False)
            for head in head_modules(model):
                head.requires_grad_()
        # Without the warm-up, a short run's average would stay near its random start.
        self.average = ModelEmaV3(model, recipe.model_ema_decay, use_warmup=True) if recipe.model_ema else None
        self.best = deepcopy(model) if recipe.patience else None  # the weights of the best epoch
        self.probe = deepcopy(model) if recipe.fit_head and not recipe.head_only else None  # those before any step
        optimizer = create_optimizer(model, recipe, runtime.precision == "bfloat16" and has_fast_bf16())
        self.accelerator.gradient_accumulation_steps = recipe.grad_accum_steps
        self.wrapped, self.optimizer = self.accelerator.prepare(model, optimizer)
        # Each process keeps its own BatchNorm statistics between evaluations, so that a step has one exchange.
        if runtime.processes > 1:  # Accelerate's option for this passes a keyword that PyTorch has deprecated
            self.wrapped.broadcast_buffers = False
        # In the other cases the host takes part in a pass, or may.
        alone = runtime.processes == recipe.grad_accum_steps == 1 and not self.accelerator.scaler
        known = isinstance(model, FoldNet) and model.block in BUILT_IN_BLOCKS
        recordable = known and not model.grad_checkpointing and self.wrapped is model
        self.replay = Replay(model) if runtime.device.type == "cuda" and alone and recordable else None

    @property
    def latest(self) -> TimmModel:
        """The model to evaluate."""
        return cast(TimmModel, self.average.module) if self.average else self.model

    def step(self, step: int, lr_factor: float, batches: Iterator[Batch]) -> Tensor:
        """One optimizer step. Returns this process's `task.sums`, without waiting for the device."""
        recipe, accelerator = self.recipe, self.accelerator
        # Dropout depends on the step alone, so there is no random state to save.
        self.runtime.seed(
            int(np.random.SeedSequence([self.seed, step, accelerator.process_index]).generate_state(1)[0])
        )
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * lr_factor
        if self.model.training == recipe.head_only:  # a frozen trunk keeps its BatchNorm statistics too
            self.wrapped.train(not recipe.head_only)

        sums = torch.zeros(3, device=accelerator.device)
        for _ in range(recipe.grad_accum_steps):
            batch = next(batches)
            inputs = batch.images, self.task.targets(batch.labels, batch.mixed)
            with accelerator.accumulate(self.wrapped):
                sums += self.replay(self._forward_backward, *inputs) if self.replay else self._forward_backward(*inputs)
        if recipe.clip_grad:
            accelerator.clip_grad_norm_(self.model.parameters(), recipe.clip_grad)
        with one_thread_if_small(self.model.parameters()) if recipe.opt == "adamw" else nullcontext():
            self.optimizer.step()
        self.optimizer.zero_grad()
        if self.average:
            self.average.update(self.model, step + 1)
        return sums

    def _forward_backward(self, images: Tensor, targets: Tensor) -> Tensor:
        # Accelerate autocasts by itself, but does not know of `Runtime.for_training`.
        with self.runtime.autocast() if images.is_cpu else nullcontext():
            logits = self.wrapped(images).float()  # (image, class)
        loss = self.task.loss(logits, targets)
        # timm's checkpointing runs layers again in the backward pass, which would move their statistics twice.
        with PreservedBuffers(self.model) if self.recomputes else nullcontext():
            self.accelerator.backward(loss)
        return self.task.sums(logits, targets, loss)

    def share_statistics(self) -> None:
        """Give every process the first one's BatchNorm statistics, which are the ones that get saved."""
        broadcast([*self.model.buffers(), *(self.average.buffers() if self.average else ())])

    def _modules(self) -> dict[str, nn.Module]:
        average = self.average.module if self.average else None
        modules = {"model": self.model, "average": average, "best": self.best, "probe": self.probe}
        return {name: module for name, module in modules.items() if module is not None}

    def snapshot(self, state: State) -> dict[str, Tensor]:
        """Every tensor by name. What is no tensor goes into `state`."""
        tensors = {f"{name}/{k}": v for name, module in self._modules().items() for k, v in module.state_dict().items()}
        saved = self.optimizer.state_dict()
        entries = {f"optimizer/{i}/{key}": v for i, values in saved["state"].items() for key, v in values.items()}
        entries |= {
            f"group/{i}/{key}": value
            for i, group in enumerate(saved["param_groups"])
            for key, value in group.items()
            if key != "params"
        }
        state.optimizer = {key: value for key, value in entries.items() if not isinstance(value, Tensor)}
        state.scaler = self.accelerator.scaler.state_dict() if self.accelerator.scaler else {}
        return tensors | {key: value for key, value in entries.items() if isinstance(value, Tensor)}

    def restore(self, tensors: dict[str, Tensor], state: State) -> None:
        parts: dict[str, dict[str, Any]] = defaultdict(dict)
        for path, value in (tensors | state.optimizer).items():
            owner, _, key = path.rpartition("/")
            parts[owner][key] = value
        try:
            for name, module in self._modules().items():
                module.load_state_dict(parts[name])
        except RuntimeError as error:
            raise FoldNetError(
                f"the checkpoint is of another model ({brief(error)}). Choose another --output"
            ) from error
        saved = self.optimizer.state_dict()
        for index, group in enumerate(saved["param_groups"]):
            group.update(parts[f"group/{index}"])
        saved["state"] = {int(k.partition("/")[2]): v for k, v in parts.items() if k.startswith("optimizer/")}
        self.optimizer.load_state_dict(saved)
        for parameter, values in self.optimizer.state.items():  # fused optimizers need the parameter's memory layout
            for key, value in values.items():
                if isinstance(value, Tensor) and value.shape == parameter.shape:
                    values[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
        if self.accelerator.scaler and state.scaler:
            self.accelerator.scaler.load_state_dict(state.scaler)
