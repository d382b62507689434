"""Training batches as a pure function of the seed and the step.

Nothing here has state to save, so a resumed run sees the batches of an unbroken one. Every choice is made
for the whole batch before it is divided, so several processes together see the batches of one.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import tee
from typing import NamedTuple

import numpy as np
from torch import Tensor

from timm_foldnet.data import augment
from timm_foldnet.data.loading import Loader, to_device
from timm_foldnet.models.foldnet import PATCH_SIZE
from timm_foldnet.training import schedule
from timm_foldnet.training.recipes import Recipe

_ORDER, _FLIP, _AUGMENT = range(3)  # independent random streams


class Batch(NamedTuple):
    images: Tensor  # normalised float32 (image, channel, height, width)
    labels: Tensor  # int64 (image,)
    mixed: float = 0.0  # the share of each image that Mixup or CutMix took from the one before it


@dataclass(frozen=True)
class _Draw:
    """The random choices for one batch. Each array has a row for each image."""

    rows: np.ndarray
    seeds: np.ndarray
    flips: np.ndarray
    shifts: np.ndarray  # two numbers from 0 to 1
    cutouts: np.ndarray  # two from 0 to 1
    colours: np.ndarray  # three from -1 to 1
    turns: np.ndarray  # one from -1 to 1
    crops: np.ndarray  # four from 0 to 1
    mixed: float
    cut_at: tuple[float, float] | None  # the place of CutMix's rectangle, or None for Mixup
    done: float  # the share of the run that is over


@dataclass(frozen=True)
class Batches:
    loader: Loader
    size: tuple[int, int]  # of the model's input
    recipe: Recipe
    seed: int
    rank: int = 0
    ranks: int = 1
    patch_size: int = PATCH_SIZE

    @property
    def images_per_step(self) -> int:
        return self.recipe.batch_size * self.recipe.grad_accum_steps

    @property
    def steps_per_epoch(self) -> int:
        return schedule.steps_per_epoch(self.recipe, len(self.loader.subset))

    def size_at(self, done: float) -> tuple[int, int]:
        """The size of the images when this share of the steps is over."""
        return schedule.image_size(self.recipe, self.size, done, self.patch_size)

    def starting_at(self, step: int) -> Generator[Batch]:
        """This process's batch for each forward pass from `step` to the end."""
        draws, ahead = tee(self._draws(step))
        requests = ((draw.rows, draw.seeds if self.recipe.rand_augment else None) for draw in ahead)
        for draw, pixels in zip(draws, self.loader.fetch(requests, self.recipe.rand_augment), strict=True):
            images, mixed = self._augment(pixels, draw), draw.mixed
            if draw.cut_at:
                images, mixed = augment.cutmix(images, mixed, draw.cut_at)
            elif mixed:
                images = augment.mixup(images, mixed)
            yield Batch(images, to_device(self.loader.subset.split.labels[draw.rows], images.device), mixed)

    def _augment(self, pixels: Tensor, draw: _Draw) -> Tensor:
        """From uint8 (image, height, width, channel) to the model's input, at the schedule's present size."""
        recipe, device = self.recipe, pixels.device
        reach = np.rint(np.array(pixels.shape[1:3]) * recipe.shift)
        offsets = (np.floor(draw.shifts * (2 * reach + 1)) - reach).astype(np.int64)
        pixels = augment.shift_and_flip(pixels, to_device(offsets, device), to_device(draw.flips, device))
        if recipe.color_jitter:
            pixels = augment.jitter(pixels, to_device(1 + recipe.color_jitter * draw.colours, device))
        images = self.loader.preprocessing.normalise(pixels)
        if recipe.crop_scale < 1:
            images = augment.resized_crop(images, to_device(draw.crops, device), recipe.crop_scale, self.size)
        images = augment.resize(images, self.size_at(draw.done))
        if recipe.rotate:
            images = augment.rotate(images, to_device(recipe.rotate * draw.turns, device))
        if recipe.noise:
            noise = [np.random.default_rng(seed).standard_normal(images.shape[1:], np.float32) for seed in draw.seeds]
            images = images + recipe.noise * to_device(np.stack(noise), device)
        if recipe.cutout:
            images = augment.cut_out(images, to_device(draw.cutouts, device), recipe.cutout)
        return images

    def _draws(self, first_step: int) -> Iterator[_Draw]:
        """A stored run depends on the order of these draws, so a new one goes last."""
        recipe, size, subset = self.recipe, self.recipe.batch_size, self.loader.subset
        passes = self.steps_per_epoch * recipe.grad_accum_steps
        first_epoch, first_pass = divmod(first_step * recipe.grad_accum_steps, passes)
        mine = slice(self.rank * size // self.ranks, (self.rank + 1) * size // self.ranks)
        parity = np.random.default_rng([self.seed, _FLIP]).integers(2, size=len(subset.split.labels), dtype=np.int8)
        for epoch in range(first_epoch, recipe.epochs):
            shuffler = np.random.default_rng([self.seed, _ORDER, epoch])
            order = np.concatenate([shuffler.permutation(subset.rows) for _ in range(recipe.epoch_repeats)])
            for index in range(first_pass if epoch == first_epoch else 0, passes):
                random = np.random.default_rng([self.seed, _AUGMENT, epoch, index])
                rows = order[index * size : (index + 1) * size]
                flips = {
                    "alternate": parity[rows] == epoch % 2,  # any two epochs in a row show both sides of every image
                    "random": random.random(size) < 0.5,
                    "none": np.zeros(size, bool),
                }[recipe.flip]
                seeds, uniform = random.integers(2**32, size=size), random.random((size, 4), np.float32)
                mixed = random.beta(recipe.mixup, recipe.mixup) if recipe.mixup else 0.0
                signed = 2 * random.random((size, 4), np.float32) - 1
                crops, cut_at = random.random((size, 4), np.float32), None
                if recipe.cutmix and (not recipe.mixup or random.random() < 0.5):
                    mixed, cut_at = random.beta(recipe.cutmix, recipe.cutmix), (random.random(), random.random())
                yield _Draw(
                    rows=rows[mine],
                    seeds=seeds[mine],
                    flips=flips[mine],
                    shifts=uniform[mine, :2],
                    cutouts=uniform[mine, 2:],
                    colours=signed[mine, :3],
                    turns=signed[mine, 3],
                    crops=crops[mine],
                    mixed=mixed,
                    cut_at=cut_at,
                    done=(epoch + index / passes) / recipe.epochs,
                )
