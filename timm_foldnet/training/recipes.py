"""Recipes, and the schedules that follow from one as pure functions of the step."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any

from timm_foldnet.errors import FoldNetError

CYCLE_FLOOR = 0.05  # of the peak learning rate


def _option(default: Any, help: str, low: float = 0, high: float = math.inf, choices: tuple[str, ...] = ()) -> Any:
    return field(default=default, metadata={"help": help, "range": (low, high), "choices": choices})


@dataclass(frozen=True)
class Recipe:
    """How to train. Each field is a flag of `foldnet train`, and the defaults are the `fast` recipe."""

    epochs: int = _option(10, "passes over the training images", 1)
    epoch_repeats: int = _option(
        1, "passes that count as one epoch, for a set too small to evaluate after each", 1, 10**5
    )
    batch_size: int = _option(128, "images in one forward pass, over all processes together", 2)
    grad_accum_steps: int = _option(1, "forward passes in one optimizer step", 1)
    opt: str = _option("muon", "muon (with AdamW for all but the channel-mixing weights), or any optimizer of timm")
    lr: float = _option(0.01, "peak learning rate")
    muon_lr: float = _option(0.03, "peak learning rate of the weights that Muon updates")
    momentum: float = _option(0.95, "momentum of Muon or SGD", 0, 0.9999)
    weight_decay: float = _option(0.08, "weight decay; decoupled for Muon and AdamW")
    decay_all: bool = _option(True, "also decay biases and normalisation weights")
    layer_decay: float = _option(1.0, "factor on the learning rate for each layer nearer the input", 1e-6, 1)
    clip_grad: float = _option(0.0, "largest gradient norm, or 0 for any")
    sched: str = _option("linear", "the learning rate's course", choices=("linear", "cosine", "cyclic"))
    cycle_epochs: float = _option(8.0, "length of a cyclic schedule's triangles, each half as high as the last", 1e-3)
    patience: int = _option(
        0, "if above 0, stop after this many epochs with no better held-out loss, and keep the best"
    )
    warmup_epochs: float = _option(0.2, "epochs of linear warm-up")
    warmup_lr: float = _option(0.0, "learning rate at the first step")
    smoothing: float = _option(0.1, "label smoothing", 0, 0.99)
    flip: str = _option("alternate", "mirroring of images", choices=("alternate", "random", "none"))
    shift: float = _option(0.0625, "largest random shift, as a share of the image's side", 0, 0.5)
    cutout: float = _option(0.0, "side of a blanked rectangle, as a share of the image's side", 0, 1)
    rotate: float = _option(0.0, "largest random rotation, in degrees", 0, 180)
    color_jitter: float = _option(0.0, "largest random change of brightness, contrast and saturation", 0, 1)
    noise: float = _option(0.0, "standard deviation of noise added to normalised pixels")
    rand_augment: bool = _option(False, "RandAugment")
    mixup: float = _option(0.0, "Mixup's alpha, or 0 for none")
    start_scale: float = _option(0.5, "share of the image's side that training starts at", 0.1, 1)
    full_size_at: float = _option(0.8, "share of the steps after which images have their full size", 0, 1)
    branch_gain: float = _option(0.3, "initial gain of each layer's output in a new FoldNet")
    identity_gain: float = _option(1.0, "what is added to the centre of each depthwise filter in a new FoldNet")
    balance: bool = _option(False, "learn as if every class had equally many images")
    head_only: bool = _option(False, "train the classifier alone, and leave the rest of a trained model as it is")
    drop: float = _option(0.0, "dropout before the head", 0, 0.99)
    drop_path: float = _option(0.0, "stochastic depth of the last layer", 0, 0.99)
    model_ema: bool = _option(False, "evaluate and save a moving average of the weights")
    model_ema_decay: float = _option(0.9998, "that average's decay, reached after a warm-up", 0, 1)

    def __post_init__(self) -> None:
        for option in fields(self):
            value, (low, high) = getattr(self, option.name), option.metadata["range"]
            if not isinstance(value, str) and not (low <= value <= high and math.isfinite(value)):
                limits = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise FoldNetError(f"{flag(option.name)} must be {limits}, got {value}")

    def lr_factor(self, step: int, steps_per_epoch: int) -> float:
        """The share of the peak learning rate at `step`, counted from 0."""
        warmup = self.warmup_epochs * steps_per_epoch
        if step < warmup:
            start = self.warmup_lr / self.lr if self.lr else 0
            return start + (1 - start) * step / warmup
        if self.sched == "cyclic":  # Smith's "triangular2"
            cycle, phase = divmod((step - warmup) / steps_per_epoch / self.cycle_epochs, 1)
            return CYCLE_FLOOR + (1 - CYCLE_FLOOR) * (1 - abs(2 * phase - 1)) * 0.5**cycle
        done = (step - warmup) / (self.epochs * steps_per_epoch - warmup)
        return 1 - done if self.sched == "linear" else (1 + math.cos(math.pi * done)) / 2

    def image_size(self, full: tuple[int, int], done: float) -> tuple[int, int]:
        """The size of training images when the share `done` of the steps is over. It rises by eighths."""
        if done >= self.full_size_at or self.start_scale == 1:
            return full
        rises = math.ceil(8 * (1 - self.start_scale))
        scale = self.start_scale + int(rises * done / self.full_size_at) / 8
        height, width = (min(side, max(16, 2 * round(side * scale / 2))) for side in full)
        return height, width


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


FAST = Recipe()
# Section 4.1 of the paper, as it stands for CIFAR-10.
PAPER = Recipe(
    epochs=100,
    batch_size=256,
    opt="adamw",
    lr=1e-2,
    weight_decay=0.1,
    decay_all=True,
    sched="cosine",
    warmup_epochs=10.0,
    warmup_lr=1e-5,
    smoothing=0.0,
    flip="random",
    shift=0.0,
    rand_augment=True,
    start_scale=1.0,
    branch_gain=1.0,
    identity_gain=0.0,
)
FINETUNE = Recipe(
    epochs=20,
    batch_size=32,
    opt="adamw",
    lr=2e-3,
    weight_decay=0.05,
    decay_all=False,
    sched="cosine",
    warmup_epochs=1.0,
    smoothing=0.0,
    balance=True,
    shift=0.125,
    start_scale=1.0,
)
# The complexity paper's two protocols: the one that it ran, and the one that it had registered. It gives the
# optimizers, the augmentations, and the first one's epochs and batch. The other numbers are the usual ones.
_PLAIN = replace(PAPER, epochs=90, batch_size=128, decay_all=False, warmup_lr=0.0, rand_augment=False, shift=0.125)
SGD = replace(_PLAIN, opt="momentum", lr=0.1, momentum=0.9, weight_decay=1e-4, warmup_epochs=5.0)
ADAM = replace(_PLAIN, opt="adam", lr=3e-3, weight_decay=0.0, warmup_epochs=0.0, sched="cyclic", patience=16)
ADAM = replace(ADAM, rotate=15.0, color_jitter=0.3, noise=0.05)
RECIPES = {"fast": FAST, "paper": PAPER, "finetune": FINETUNE, "sgd": SGD, "adam": ADAM}


def resolve_recipe(name: str, side: int, mirror: bool, overrides: dict[str, Any]) -> Recipe:
    """The recipe for images of this side, with the user's own settings on top."""
    recipe = RECIPES[name]
    if name == "paper" and side > 32:  # the paper's setting for Tiny ImageNet
        recipe = replace(recipe, epochs=50, batch_size=128)
    if overrides.get("head_only"):  # a head has nothing to forget
        recipe = replace(recipe, lr=0.03)
    recipe = replace(recipe, **{"flip": recipe.flip if mirror else "none", **overrides})
    if recipe.warmup_epochs >= recipe.epochs and "warmup_epochs" not in overrides:
        recipe = replace(recipe, warmup_epochs=recipe.epochs / 10)
    return recipe
