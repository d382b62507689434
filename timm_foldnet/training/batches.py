"""Training batches as a pure function of the seed and the step.

Nothing here has state to save, so a resumed run sees the batches of an unbroken one. Every choice is made
for the whole batch before it is divided, so several processes together see the batches of one.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import tee

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from timm_foldnet.data import augment
from timm_foldnet.data.images import Preprocessing
from timm_foldnet.data.loading import Loader, to_device
from timm_foldnet.training.recipes import Recipe

_ORDER, _FLIP, _AUGMENT = range(3)  # independent random streams


@dataclass(frozen=True)
class _Draw:
    rows: np.ndarray
    seeds: np.ndarray
    flips: np.ndarray
    uniform: np.ndarray  # for each image: two numbers for the shift and two for the cutout
    signed: np.ndarray  # for each image, from -1 to 1: three numbers for the colours and one for the rotation
    mix: float
    done: float


@dataclass
class Batches:
    loader: Loader
    labels: np.ndarray
    rows: np.ndarray  # the rows of the split to train on
    classes: int
    preprocessing: Preprocessing
    recipe: Recipe
    seed: int
    rank: int = 0
    ranks: int = 1

    @property
    def images_per_step(self) -> int:
        return self.recipe.batch_size * self.recipe.grad_accum_steps

    @property
    def steps_per_epoch(self) -> int:
        """The images that do not fill a last step wait for another epoch's shuffle."""
        return self.recipe.epoch_repeats * len(self.rows) // self.images_per_step

    @property
    def steps(self) -> int:
        return self.steps_per_epoch * self.recipe.epochs

    def starting_at(self, step: int) -> Generator[tuple[Tensor, Tensor]]:
        """This process's images and class probabilities for each forward pass from `step` to the end."""
        recipe, device = self.recipe, self.loader.device
        size = self.preprocessing.input_size[1:]
        reach = np.rint(np.array(size) * recipe.shift)
        draws, ahead = tee(self._draws(step))
        requests = ((draw.rows, draw.seeds if recipe.rand_augment else None) for draw in ahead)
        for draw, pixels in zip(draws, self.loader.fetch(requests, recipe.rand_augment), strict=True):
            offsets = (np.floor(draw.uniform[:, :2] * (2 * reach + 1)) - reach).astype(np.int64)
            pixels = augment.shift_and_flip(pixels, to_device(offsets, device), to_device(draw.flips, device))
            if recipe.color_jitter:
                pixels = augment.jitter(pixels, to_device(1 + recipe.color_jitter * draw.signed[:, :3], device))
            images = augment.resize(self.preprocessing.normalise(pixels), recipe.image_size(size, draw.done))
            if recipe.rotate:
                images = augment.rotate(images, to_device(recipe.rotate * draw.signed[:, 3], device))
            if recipe.noise:
                noise = [
                    np.random.default_rng(seed).standard_normal(images.shape[1:], np.float32) for seed in draw.seeds
                ]
                images = images + recipe.noise * to_device(np.stack(noise), device)
            if recipe.cutout:
                images = augment.cut_out(images, to_device(draw.uniform[:, 2:], device), recipe.cutout)
            targets = F.one_hot(to_device(self.labels[draw.rows], device), self.classes).float()
            if recipe.mixup:
                images, targets = (value.lerp(value.roll(1, 0), draw.mix) for value in (images, targets))
            yield images, targets

    def _draws(self, first_step: int) -> Iterator[_Draw]:
        recipe, size = self.recipe, self.recipe.batch_size
        passes = self.steps_per_epoch * recipe.grad_accum_steps
        first_epoch, first_pass = divmod(first_step * recipe.grad_accum_steps, passes)
        mine = slice(self.rank * size // self.ranks, (self.rank + 1) * size // self.ranks)
        parity = np.random.default_rng([self.seed, _FLIP]).integers(2, size=len(self.labels), dtype=np.int8)
        for epoch in range(first_epoch, recipe.epochs):
            shuffler = np.random.default_rng([self.seed, _ORDER, epoch])
            order = np.concatenate([shuffler.permutation(self.rows) for _ in range(recipe.epoch_repeats)])
            for index in range(first_pass if epoch == first_epoch else 0, passes):
                random = np.random.default_rng([self.seed, _AUGMENT, epoch, index])
                rows = order[index * size : (index + 1) * size]
                flips = {
                    "alternate": parity[rows] == epoch % 2,  # any two epochs in a row show both sides of every image
                    "random": random.random(size) < 0.5,
                    "none": np.zeros(size, bool),
                }[recipe.flip]
                seeds, uniform = random.integers(2**32, size=size), random.random((size, 4), np.float32)
                mix = random.beta(recipe.mixup, recipe.mixup) if recipe.mixup else 0.0
                signed = 2 * random.random((size, 4), np.float32) - 1
                done = (epoch + index / passes) / recipe.epochs
                yield _Draw(rows[mine], seeds[mine], flips[mine], uniform[mine], signed[mine], mix, done)
