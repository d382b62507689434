"""The learning rate and the image size, as pure functions of the step."""

import math

from timm_foldnet.training.recipes import Recipe

CYCLE_FLOOR = 0.05  # of the peak learning rate
SMALLEST_SIDE = 16


def steps_per_epoch(recipe: Recipe, images: int) -> int:
    """The images that do not fill a last step wait for another epoch's shuffle."""
    return recipe.epoch_repeats * images // (recipe.batch_size * recipe.grad_accum_steps)


def total_steps(recipe: Recipe, images: int) -> int:
    """A linear probe takes none."""
    return 0 if recipe.head_only and recipe.fit_head else recipe.epochs * steps_per_epoch(recipe, images)


def lr_factor(recipe: Recipe, step: int, epoch_steps: int) -> float:
    """The share of the peak learning rate at `step`, counted from 0."""
    warmup = recipe.warmup_epochs * epoch_steps
    if step < warmup:
        start = recipe.warmup_lr / recipe.lr if recipe.lr else 0
        return start + (1 - start) * step / warmup
    if recipe.sched == "cyclic":  # Smith's "triangular2"
        cycle, phase = divmod((step - warmup) / epoch_steps / recipe.cycle_epochs, 1)
        return CYCLE_FLOOR + (1 - CYCLE_FLOOR) * (1 - abs(2 * phase - 1)) * 0.5**cycle
    done = (step - warmup) / (recipe.epochs * epoch_steps - warmup)
    return 1 - done if recipe.sched == "linear" else (1 + math.cos(math.pi * done)) / 2


def image_size(recipe: Recipe, full: tuple[int, int], done: float, patch_size: int) -> tuple[int, int]:
    """The size of training images when the share `done` of the steps is over. It rises by eighths, in whole patches."""
    if done >= recipe.full_size_at or recipe.start_scale == 1:
        return full
    rises = math.ceil(8 * (1 - recipe.start_scale))
    scale = recipe.start_scale + int(rises * done / recipe.full_size_at) / 8
    unit = max(2, patch_size)
    fewest = max(2, math.ceil(SMALLEST_SIDE / unit))
    height, width = (min(side, unit * max(fewest, round(side * scale / unit))) for side in full)
    return height, width
