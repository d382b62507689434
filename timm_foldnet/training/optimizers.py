"""Building the optimizer. Each parameter group keeps its `peak_lr`, which the schedule scales."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from timm.optim import create_optimizer_v2, list_optimizers, param_groups_layer_decay, param_groups_weight_decay
from timm.optim.muon import zeropower_via_newtonschulz
from torch import Tensor, nn
from torch.optim.adamw import adamw

from timm_foldnet.errors import FoldNetError
from timm_foldnet.models.interface import head_modules
from timm_foldnet.training.recipes import Recipe

_QUINTIC = [(3.4445, -4.7750, 2.0315)]  # the coefficients of Muon's authors
SMALL_PARAMETER = 2**17  # numbers


@contextmanager
def one_thread_if_small(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Fused AdamW makes the threads meet for each parameter. Beside a busy process, that outlasts the work."""
    threads = torch.get_num_threads()
    small = threads > 1 and all(p.is_cpu and p.numel() < SMALL_PARAMETER for p in parameters)
    if small:
        torch.set_num_threads(1)
    try:
        yield
    finally:
        if small:
            torch.set_num_threads(threads)


class StackedMuon(torch.optim.Optimizer):
    """Muon for groups marked `muon`, and fused AdamW for the others.

    timm's Muon orthogonalises one matrix at a time. A FoldNet has many small ones of one shape, which
    take a fraction of that time as one stack.
    """

    def __init__(self, groups: list[dict[str, Any]], momentum: float, dtype: torch.dtype) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0, "momentum": momentum, "muon": False})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if parameters := [p for p in group["params"] if p.grad is not None]:
                (self._muon if group["muon"] else self._adamw)(group, parameters, [p.grad for p in parameters])

    def _buffers(self, name: str, parameters: list[Tensor]) -> list[Tensor]:
        for p in parameters:
            if name not in self.state[p]:
                self.state[p][name] = p.new_zeros(()) if name == "step" else torch.zeros_like(p)
        return [self.state[p][name] for p in parameters]

    def _muon(self, group: dict[str, Any], parameters: list[Tensor], grads: list[Tensor]) -> None:
        averages = self._buffers("average", parameters)
        torch._foreach_lerp_(averages, grads, 1 - group["momentum"])
        ahead = torch.stack(torch._foreach_lerp(grads, averages, group["momentum"]))  # Nesterov
        updates = zeropower_via_newtonschulz(ahead.flatten(2), 5, _QUINTIC, dtype=self.dtype)
        scale = max(1, updates.shape[1] / updates.shape[2]) ** 0.5
        torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(parameters, updates.float().reshape(ahead.shape).unbind(), alpha=-group["lr"] * scale)

    def _adamw(self, group: dict[str, Any], parameters: list[Tensor], grads: list[Tensor]) -> None:
        means, squares, steps = (self._buffers(name, parameters) for name in ("mean", "square", "step"))
        settings = {"lr": group["lr"], "weight_decay": group["weight_decay"], "beta1": 0.9, "beta2": 0.99, "eps": 1e-8}
        with one_thread_if_small(parameters):
            adamw(parameters, grads, means, squares, [], steps, fused=True, amsgrad=False, maximize=False, **settings)


def _channel_mixers(model: nn.Module) -> set[Tensor]:
    """The weights of hidden linear layers and dense convolutions."""
    layers = (m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d) and getattr(m, "groups", 1) == 1)
    head = {parameter for module in head_modules(model) for parameter in module.parameters()}
    return {layer.weight for layer in layers if layer.weight.shape[1] > 4} - head


def create_optimizer(model: nn.Module, recipe: Recipe, bf16: bool) -> torch.optim.Optimizer:
    exempt: Collection[str] = getattr(model, "no_weight_decay", tuple)()
    if recipe.layer_decay < 1:
        groups = param_groups_layer_decay(
            model, recipe.weight_decay, no_weight_decay_list=exempt, layer_decay=recipe.layer_decay
        )
    else:
        groups = param_groups_weight_decay(model, recipe.weight_decay, no_weight_decay_list=exempt)
    mixers = _channel_mixers(model) if recipe.opt == "muon" else set()
    result = []
    for group in groups:
        stacks = defaultdict(list)
        for p in group["params"]:
            stacks[p.shape if p in mixers else None].append(p)
        decay = recipe.weight_decay if recipe.decay_all else group["weight_decay"]
        for shape, parameters in stacks.items():
            peak = (recipe.muon_lr if shape else recipe.lr) * group.get("lr_scale", 1)
            result.append({"params": parameters, "weight_decay": decay, "peak_lr": peak, "muon": bool(shape)})
    if recipe.opt == "muon":
        return StackedMuon(result, recipe.momentum, torch.bfloat16 if bf16 else torch.float32)
    if recipe.opt not in list_optimizers():
        raise FoldNetError(f"unknown optimizer {recipe.opt!r}. timm.optim.list_optimizers() lists the names")
    fused: dict[str, Any] = {"fused": True} if recipe.opt == "adamw" else {}
    return create_optimizer_v2(result, recipe.opt, lr=recipe.lr, momentum=recipe.momentum, **fused)
