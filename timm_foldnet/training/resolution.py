"""Settling what the user left open, against the data and the machine. This happens once, for a new run."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from timm_foldnet.data import symmetry
from timm_foldnet.data.dataset import Dataset, naming_all_unreadable
from timm_foldnet.data.loading import Loader
from timm_foldnet.data.splits import NO_IMAGES, Subset, held_out_by_class, held_out_by_content
from timm_foldnet.errors import FoldNetError
from timm_foldnet.inference.calibration import FEWEST_IMAGES
from timm_foldnet.progress import say
from timm_foldnet.run_folder.folder import ImageRecord
from timm_foldnet.training.data import CROP_MARGIN
from timm_foldnet.training.options import TrainOptions
from timm_foldnet.training.recipes import PAPER_ABOVE_32_PIXELS, RECIPES, Recipe
from timm_foldnet.training.schedule import steps_per_epoch
from timm_foldnet.training.starting_point import StartingPoint

HOLDOUT = 0.1
MOST_TUNING_IMAGES = 1000  # held out for calibration alone, where the data has only a test split
# A FoldNet keeps half the image's resolution through every layer, so large inputs are very slow.
LARGEST_DEFAULT_SIDE = 64
# For weights from smaller images, on photos of new classes. More detail helps until objects outgrow what was learnt.
PHOTO_SIDE = 48
FEWEST_DEFAULT_STEPS, MOST_DEFAULT_EPOCHS = 300, 100  # few images need more epochs to reach a useful number of steps


def recipe_name(options: TrainOptions, start: StartingPoint) -> str:
    name = options.recipe or ("finetune" if start.pretrained else "fast")
    if name == "finetune" and not start.pretrained:
        raise FoldNetError("--recipe finetune starts from trained weights. Add --pretrained")
    if options.head_only and not start.pretrained:
        raise FoldNetError("--head-only needs trained weights to build on. Add --pretrained")
    if options.budget is not None and options.epochs is not None:
        raise FoldNetError("--budget chooses the epochs. Leave out one of --budget and --epochs")
    return name


def choose_held_out(options: TrainOptions, recipe: Recipe, dataset: Dataset, start: StartingPoint) -> ImageRecord:
    images = Subset.whole(dataset, "train")
    if len(np.unique(images.labels)) < 2:
        raise FoldNetError(f"{dataset.name} has training images of one class only. Give one folder for each class")
    earlier = start.run.read_images(dataset) if start.run else None
    learnt, held_before = (earlier.learnt, earlier.held_out_ids) if earlier else (NO_IMAGES, NO_IMAGES)
    needed = options.holdout or (HOLDOUT if recipe.patience or not dataset.scored_on else 0)
    tunes = (recipe.calibrate or recipe.fit_head) and dataset.scored_on == "test" and not start.was_trained_on(dataset)
    share = needed or (min(HOLDOUT, MOST_TUNING_IMAGES / len(images)) if tunes else 0)
    if not share or (not needed and np.isin(images.ids, learnt).all()):
        held_out = np.zeros(len(images), bool)
    elif options.stratified_holdout and not len(learnt):
        held_out = held_out_by_class(images.labels, share)
    else:
        held_out = held_out_by_content(images.ids, images.labels, share, learnt, held_before)
    if not (needed or recipe.fit_head) and held_out.sum() < FEWEST_IMAGES:  # too few to calibrate on
        held_out[:] = False
    if needed and not held_out.any():
        raise FoldNetError(
            f"{dataset.name} has one distinct image a class, and none to hold out. Add images or a val split"
        )
    if start.run and not earlier and held_out.any() and start.knows(dataset.classes):
        say(f"note    {start.run.path} does not tell which images it learnt, so the held-out score may be too high")
    return ImageRecord(held_out, np.union1d(learnt, images.ids[~held_out]), images.ids[held_out])


@dataclass(frozen=True)
class ImageSizes:
    """The (height, width) of a sample of the images. A large JPEG is read reduced, but not below `enough`."""

    sizes: list[tuple[int, int]]

    @classmethod
    def of(cls, images: Subset, enough: int) -> "ImageSizes":
        with naming_all_unreadable(images.split):
            sample = [images.split.image(int(row), (enough, enough)) for row in images.sample(16).rows]
        return cls([(image.height, image.width) for image in sample])

    @property
    def short_side(self) -> int:
        return int(np.median([min(size) for size in self.sizes]))

    def have_shape(self, size: tuple[int, int]) -> bool:
        return all(abs(height * size[1] / (width * size[0]) - 1) < 0.02 for height, width in self.sizes)


def choose_size(options: TrainOptions, start: StartingPoint, found: ImageSizes, classes: list[str]) -> tuple[int, int]:
    """A new model takes the images' own size, up to a limit. Trained weights keep theirs, with one exception."""
    if options.img_size:
        return options.img_size, options.img_size
    own = start.own_size
    limit = LARGEST_DEFAULT_SIDE if start.is_foldnet else max(own)
    is_small = start.pretrained and start.takes_any_size and max(own) < PHOTO_SIDE
    if is_small and found.short_side >= CROP_MARGIN * PHOTO_SIDE and not start.knows(classes):
        return PHOTO_SIDE, PHOTO_SIDE
    is_settled = (start.pretrained and start.cfg.get("input_size", (0, 0))[1]) or "img_size" in start.kwargs
    if is_settled or (start.module and start.has_fixed_size):
        return own
    if len(set(found.sizes)) == 1 and max(found.sizes[0]) <= limit:
        return found.sizes[0]
    return min(limit, found.short_side), min(limit, found.short_side)


def choose_resizing(
    options: TrainOptions, start: StartingPoint, found: ImageSizes, size: tuple[int, int], squashed: bool
) -> dict[str, Any]:
    """What replaces the model's own data config. By default no part of a picture is cut off.

    If the data was `squashed` when it was prepared, new pictures must be too.
    """
    if options.crop_mode == "squash" or (options.crop_mode is None and (squashed or not found.have_shape(size))):
        return {"crop_mode": "squash", "crop_pct": 1.0}
    resizing: dict[str, Any] = {} if start.pretrained else {"crop_pct": 1.0}
    return resizing | ({"crop_mode": options.crop_mode} if options.crop_mode else {})


def base_recipe(name: str, options: TrainOptions) -> Recipe:
    """The named recipe with the user's own settings on top."""
    probe: dict[str, Any] = {"fit_head": True} if options.head_only else {}
    return replace(RECIPES[name], **probe | options.given(Recipe))


def fit_recipe(
    name: str,
    options: TrainOptions,
    start: StartingPoint,
    found: ImageSizes,
    size: tuple[int, int],
    images: int,
    processes: int,
) -> Recipe:
    """`base_recipe`, with what the user did not set fitted to these images and this model."""
    given, fitted = options.given(Recipe), dict[str, Any]()
    if name == "paper" and max(size) > 32:
        fitted |= PAPER_ABOVE_32_PIXELS
    if not start.takes_any_size:  # others may need one size, or pool to nothing
        fitted["start_scale"] = 1.0
    recipe = base_recipe(name, options)
    if found.short_side < CROP_MARGIN * max(size) or (recipe.head_only and recipe.fit_head):
        fitted["crop_scale"] = 1.0
    if (fitted | given).get("crop_scale", recipe.crop_scale) < 1:  # crops move the picture already
        fitted["shift"] = 0.0
    recipe = replace(recipe, **fitted | given)
    recipe = replace(recipe, batch_size=_batch_size(recipe, images, processes))
    epochs = recipe.epochs
    if "epochs" not in given and name in ("fast", "finetune"):
        epochs = max(epochs, min(MOST_DEFAULT_EPOCHS, -(-FEWEST_DEFAULT_STEPS // steps_per_epoch(recipe, images))))
    return with_epochs(recipe, epochs, given)


def with_epochs(recipe: Recipe, epochs: int, given: dict[str, Any]) -> Recipe:
    """A warm-up that would fill the run becomes a tenth of it, unless the user set it."""
    too_long = recipe.warmup_epochs >= epochs and "warmup_epochs" not in given
    return replace(recipe, epochs=epochs, warmup_epochs=epochs / 10 if too_long else recipe.warmup_epochs)


def _batch_size(recipe: Recipe, images: int, processes: int) -> int:
    if recipe.batch_size % processes:
        raise FoldNetError(f"--batch-size {recipe.batch_size} does not divide among {processes} processes. Change it")
    batch = min(recipe.batch_size, images // recipe.grad_accum_steps // processes * processes)
    if batch < 2 * processes:
        raise FoldNetError("each process needs two images in a batch. Use more images, or fewer processes or passes")
    return batch


def choose_flip(name: str, options: TrainOptions, recipe: Recipe, dataset: Dataset, loader: Loader) -> str:
    """A user's own images are mirrored only if they show that this is harmless. The paper's recipe always mirrors."""
    if options.flip or (recipe.head_only and recipe.fit_head):
        return recipe.flip
    if dataset.mirror is not None or name == "paper":
        return "none" if dataset.mirror is False else recipe.flip
    return recipe.flip if symmetry.can_mirror(loader, dataset.classes) else "none"
