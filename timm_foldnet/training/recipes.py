"""Recipes: how to train. Each is written out whole, so that a change to one cannot move another."""

from dataclasses import dataclass
from functools import partial

from timm_foldnet.options import SWITCH, Options, number, one_of, option, text, whole

_setting = partial(option, group="recipe")


@dataclass(frozen=True, kw_only=True)
class Recipe(Options):
    """Each field is a flag of `foldnet train` and a keyword of `timm_foldnet.train`."""

    epochs: int = option(whole(1), "passes over the training images (default: the recipe's)")
    epoch_repeats: int = _setting(whole(1, 10**5), "passes that count as one epoch, for a very small set")
    batch_size: int = _setting(whole(2), "images in one forward pass, over all processes together", "-b")
    grad_accum_steps: int = _setting(whole(1), "forward passes in one optimizer step")

    opt: str = _setting(text(), "muon (with AdamW for all but the channel-mixing weights), or any optimizer of timm")
    lr: float = _setting(number(), "peak learning rate")
    muon_lr: float = _setting(number(), "peak learning rate of the weights that Muon updates")
    momentum: float = _setting(number(0, 0.9999), "momentum of Muon or SGD")
    weight_decay: float = _setting(number(), "weight decay; decoupled for Muon and AdamW")
    decay_all: bool = _setting(SWITCH, "also decay biases and normalisation weights")
    layer_decay: float = _setting(number(1e-6, 1), "factor on the learning rate for each layer nearer the input")
    clip_grad: float = _setting(number(), "largest gradient norm, or 0 for any")

    sched: str = _setting(one_of(("linear", "cosine", "cyclic")), "the learning rate's course")
    cycle_epochs: float = _setting(number(1e-3), "length of a cyclic schedule's triangles")
    patience: int = _setting(whole(), "stop after this many epochs with no better held-out loss, and keep the best")
    warmup_epochs: float = _setting(number(), "epochs of linear warm-up")
    warmup_lr: float = _setting(number(), "learning rate at the first step")

    flip: str = _setting(one_of(("alternate", "random", "none")), "mirroring (default: only where that is harmless)")
    crop_scale: float = _setting(number(0.01, 1), "smallest area of a random crop of a large image, or 1 for no crops")
    shift: float = _setting(number(0, 0.5), "largest random shift, as a share of the image's side")
    cutout: float = _setting(number(0, 1), "side of a blanked rectangle, as a share of the image's side")
    rotate: float = _setting(number(0, 180), "largest random rotation, in degrees")
    color_jitter: float = _setting(number(0, 1), "largest random change of brightness, contrast and saturation")
    noise: float = _setting(number(), "standard deviation of noise added to normalised pixels")
    rand_augment: bool = _setting(SWITCH, "RandAugment")
    mixup: float = _setting(number(), "Mixup's alpha, or 0 for none")
    cutmix: float = _setting(number(), "CutMix's alpha, or 0 for none; with Mixup too, each gets half the batches")
    start_scale: float = _setting(number(0.1, 1), "share of the image's side that training starts at")
    full_size_at: float = _setting(number(0, 1), "share of the steps after which images have their full size")

    smoothing: float = _setting(number(0, 0.99), "label smoothing")
    balance: bool = _setting(SWITCH, "learn as if every class had equally many images")
    drop: float = _setting(number(0, 0.99), "dropout before the head")
    drop_path: float = _setting(number(0, 0.99), "stochastic depth of the last layer")
    branch_gain: float = _setting(number(), "initial gain of each layer's output in a new FoldNet")
    identity_gain: float = _setting(number(), "what is added to the centre of each depthwise filter in a new FoldNet")
    fit_head: bool = _setting(SWITCH, "begin with a linear probe, and keep it if training ends below it")
    head_only: bool = option(SWITCH, "fit the classifier alone, and leave the rest of a trained model as it is")
    model_ema: bool = _setting(SWITCH, "evaluate and save a moving average of the weights")
    model_ema_decay: float = _setting(number(0, 1), "that average's decay, reached after a warm-up")
    precise_bn: bool = _setting(SWITCH, "recompute BatchNorm statistics after mixing, crops or very few steps")
    calibrate: bool = _setting(SWITCH, "fit a temperature on held-out images, and fold it into the head")


# fmt: off
FAST = Recipe(
    epochs=10, epoch_repeats=1, batch_size=128, grad_accum_steps=1,
    opt="muon", lr=0.01, muon_lr=0.03, momentum=0.95, weight_decay=0.08, decay_all=True, layer_decay=1, clip_grad=0,
    sched="linear", cycle_epochs=8, patience=0, warmup_epochs=0.2, warmup_lr=0,
    flip="alternate", crop_scale=0.5, shift=0.0625, cutout=0, rotate=0, color_jitter=0, noise=0,
    rand_augment=False, mixup=0, cutmix=0, start_scale=0.5, full_size_at=0.8,
    smoothing=0.1, balance=False, drop=0, drop_path=0, branch_gain=0.3, identity_gain=1,
    fit_head=False, head_only=False, model_ema=False, model_ema_decay=0.9998, precise_bn=True, calibrate=True,
)
# Section 4.1 of the paper, as it stands for CIFAR-10.
PAPER = Recipe(
    epochs=100, epoch_repeats=1, batch_size=256, grad_accum_steps=1,
    opt="adamw", lr=0.01, muon_lr=0.03, momentum=0.95, weight_decay=0.1, decay_all=True, layer_decay=1, clip_grad=0,
    sched="cosine", cycle_epochs=8, patience=0, warmup_epochs=10, warmup_lr=1e-5,
    flip="random", crop_scale=1, shift=0, cutout=0, rotate=0, color_jitter=0, noise=0,
    rand_augment=True, mixup=0, cutmix=0, start_scale=1, full_size_at=0.8,
    smoothing=0, balance=False, drop=0, drop_path=0, branch_gain=1, identity_gain=0,
    fit_head=False, head_only=False, model_ema=False, model_ema_decay=0.9998, precise_bn=False, calibrate=False,
)
PAPER_ABOVE_32_PIXELS = {"epochs": 50, "batch_size": 128}  # its setting for Tiny ImageNet
FINETUNE = Recipe(
    epochs=7, epoch_repeats=1, batch_size=32, grad_accum_steps=1,
    opt="adamw", lr=3e-3, muon_lr=0.03, momentum=0.95, weight_decay=0.05, decay_all=False, layer_decay=0.85,
    clip_grad=0,
    sched="cosine", cycle_epochs=8, patience=0, warmup_epochs=1, warmup_lr=0,
    flip="alternate", crop_scale=0.6, shift=0.125, cutout=0, rotate=0, color_jitter=0, noise=0,
    rand_augment=False, mixup=0, cutmix=0, start_scale=1, full_size_at=0.8,
    smoothing=0, balance=True, drop=0, drop_path=0, branch_gain=0.3, identity_gain=1,
    fit_head=True, head_only=False, model_ema=False, model_ema_decay=0.9998, precise_bn=True, calibrate=True,
)
# The complexity paper's two protocols: the one that it ran, and the one that it had registered. It gives the
# optimizers, the augmentations, and the first one's epochs and batch. The other numbers are the usual ones.
SGD = Recipe(
    epochs=90, epoch_repeats=1, batch_size=128, grad_accum_steps=1,
    opt="momentum", lr=0.1, muon_lr=0.03, momentum=0.9, weight_decay=1e-4, decay_all=False, layer_decay=1, clip_grad=0,
    sched="cosine", cycle_epochs=8, patience=0, warmup_epochs=5, warmup_lr=0,
    flip="random", crop_scale=1, shift=0.125, cutout=0, rotate=0, color_jitter=0, noise=0,
    rand_augment=False, mixup=0, cutmix=0, start_scale=1, full_size_at=0.8,
    smoothing=0, balance=False, drop=0, drop_path=0, branch_gain=1, identity_gain=0,
    fit_head=False, head_only=False, model_ema=False, model_ema_decay=0.9998, precise_bn=True, calibrate=False,
)
ADAM = Recipe(
    epochs=90, epoch_repeats=1, batch_size=128, grad_accum_steps=1,
    opt="adam", lr=0.003, muon_lr=0.03, momentum=0.95, weight_decay=0, decay_all=False, layer_decay=1, clip_grad=0,
    sched="cyclic", cycle_epochs=8, patience=16, warmup_epochs=0, warmup_lr=0,
    flip="random", crop_scale=1, shift=0.125, cutout=0, rotate=15, color_jitter=0.3, noise=0.05,
    rand_augment=False, mixup=0, cutmix=0, start_scale=1, full_size_at=0.8,
    smoothing=0, balance=False, drop=0, drop_path=0, branch_gain=1, identity_gain=0,
    fit_head=False, head_only=False, model_ema=False, model_ema_decay=0.9998, precise_bn=True, calibrate=False,
)
# fmt: on
RECIPES = {"fast": FAST, "paper": PAPER, "finetune": FINETUNE, "sgd": SGD, "adam": ADAM}
