"""The model with its optimizer and weight average: one step of learning, and the state that a checkpoint holds."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from copy import deepcopy
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from accelerate.utils import broadcast
from timm.utils import ModelEmaV3
from torch import Tensor

from timm_foldnet.errors import FoldNetError, brief
from timm_foldnet.fast.replay import Replay
from timm_foldnet.models.foldnet import FoldNet
from timm_foldnet.models.recompute import PreservedBuffers
from timm_foldnet.training.hardware import guard_small_convolutions
from timm_foldnet.training.optimizers import create_optimizer
from timm_foldnet.training.recipes import Recipe
from timm_foldnet.training.run_folder import State


class Learner:
    def __init__(self, model: Any, recipe: Recipe, accelerator: Accelerator, seed: int, recomputes: bool) -> None:
        self.model, self.recipe, self.accelerator, self.seed = model, recipe, accelerator, seed
        self.recomputes = recomputes
        self.log_prior: Tensor | float = 0.0
        if accelerator.device.type == "cpu" and accelerator.mixed_precision == "bf16":
            guard_small_convolutions(model)
        self.average = None
        if recipe.model_ema:  # without the warm-up, a short run's average would stay near its random start
            self.average = ModelEmaV3(model, recipe.model_ema_decay, use_warmup=True)
        self.best = deepcopy(model) if recipe.patience else None
        optimizer = create_optimizer(model, recipe, accelerator.mixed_precision == "bf16")
        self.wrapped, self.optimizer = accelerator.prepare(model, optimizer)
        # In the other cases the host takes part in a pass, or may.
        alone = accelerator.num_processes == recipe.grad_accum_steps == 1 and not accelerator.scaler
        recordable = isinstance(model, FoldNet) and not model.grad_checkpointing and self.wrapped is model
        self.replay = Replay(model) if accelerator.device.type == "cuda" and alone and recordable else None

    @property
    def latest(self) -> Any:
        """The model to evaluate."""
        return self.average.module if self.average else self.model

    @property
    def result(self) -> Any:
        """The model to save."""
        return self.latest if self.best is None else self.best

    def balance(self, labels: np.ndarray) -> None:
        """Add the classes' log frequencies to the logits in the loss, so that the model need not learn them."""
        counts = np.bincount(labels, minlength=self.model.num_classes).clip(min=1)
        self.log_prior = torch.tensor(np.log(counts / counts.max()), dtype=torch.float32).to(self.accelerator.device)

    def step(self, step: int, lr_factor: float, batches: Iterator[tuple[Tensor, Tensor]]) -> Tensor:
        """One optimizer step. Returns this process's summed loss, hits and images, without waiting for the device."""
        recipe, accelerator = self.recipe, self.accelerator
        # Dropout depends on the step alone, so there is no random state to save.
        seed = int(np.random.SeedSequence([self.seed, step, accelerator.process_index]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if accelerator.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * lr_factor
        if self.model.training == recipe.head_only:  # a frozen trunk keeps its BatchNorm statistics too
            self.wrapped.train(not recipe.head_only)

        sums = torch.zeros(3, device=accelerator.device)
        for remaining in reversed(range(recipe.grad_accum_steps)):
            with accelerator.no_sync(self.wrapped) if remaining else nullcontext():
                sums += self.replay(self._pass, *next(batches)) if self.replay else self._pass(*next(batches))
        if recipe.clip_grad:
            accelerator.clip_grad_norm_(self.model.parameters(), recipe.clip_grad)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.average:
            self.average.update(self.model, step + 1)
        return sums

    def _pass(self, images: Tensor, targets: Tensor) -> Tensor:
        recipe, accelerator = self.recipe, self.accelerator
        logits = self.wrapped(images)
        loss = F.cross_entropy(logits + self.log_prior, targets, label_smoothing=recipe.smoothing)
        # timm's checkpointing runs layers again in the backward pass, which would move their statistics twice.
        with PreservedBuffers(self.model) if self.recomputes else nullcontext():
            # Accelerate divides by its own count of accumulation steps, which a launcher's config may set.
            accelerator.backward(loss * (accelerator.gradient_accumulation_steps / recipe.grad_accum_steps))
        hits = targets.gather(1, logits.detach().argmax(1, keepdim=True)).sum()
        return torch.stack([loss.detach() * len(images), hits, hits.new_full((), len(images))])

    def share_statistics(self) -> None:
        """Give every process the first one's BatchNorm statistics, which are the ones that get saved."""
        broadcast([*self.model.buffers(), *(self.average.buffers() if self.average else ())])

    def _modules(self) -> dict[str, Any]:
        modules = {"model": self.model, "average": self.average and self.average.module, "best": self.best}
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
