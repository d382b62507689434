"""From a user's options to everything that a run is made of: data, model, preprocessing and recipe."""

import hashlib
import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from timm_foldnet.data.dataset import HELD_OUT, Dataset, Split, hold_out, naming_all_unreadable
from timm_foldnet.data.images import Preprocessing
from timm_foldnet.data.labels import positions, readable
from timm_foldnet.data.loading import Streamed
from timm_foldnet.data.sources import locate
from timm_foldnet.data.subsets import kept_rows
from timm_foldnet.errors import FoldNetError
from timm_foldnet.models import storage
from timm_foldnet.models.foldnet import FoldNet
from timm_foldnet.training.evaluation import model_preprocessing
from timm_foldnet.training.optimizers import head_parameters
from timm_foldnet.training.options import Options
from timm_foldnet.training.recipes import RECIPES, Recipe, resolve_recipe

DEFAULT_MODEL = "foldnet2_h64_n16"
HOLDOUT = 0.1
# A FoldNet keeps half the image's resolution through every layer, so large inputs are very slow.
LARGEST_DEFAULT_SIDE = 64
# Few images need more epochs to reach a useful number of steps.
FEWEST_DEFAULT_STEPS = 300


@dataclass(frozen=True)
class Part:
    """Some rows of a split."""

    name: str
    split: Split
    rows: np.ndarray


@dataclass(frozen=True)
class Plan:
    model_name: str
    model: Any
    dataset: Dataset
    train: Part
    monitor: Part
    preprocessing: Preprocessing
    recipe: Recipe
    folder: Path
    config: dict[str, Any]  # what run.json holds

    @property
    def labels(self) -> list[str]:
        return readable(self.dataset.classes)


def make_plan(options: Options, processes: int) -> Plan:
    source = options.model or DEFAULT_MODEL
    pretrained = options.pretrained or storage.has_own_weights(source)
    recipe_name = options.recipe or ("finetune" if pretrained else "fast")
    if recipe_name == "finetune" and not pretrained:
        raise FoldNetError("--recipe finetune starts from trained weights. Add --pretrained")
    if options.overrides.get("head_only") and not pretrained:
        raise FoldNetError("--head-only needs trained weights to build on. Add --pretrained")
    Recipe(**options.overrides)  # refuse a bad value before any download
    probe = storage.create(source, False, **options.model_kwargs)

    dataset = options.opened()
    dataset = options.subset.of(dataset) if options.subset else dataset
    stops_early = options.overrides.get("patience", RECIPES[recipe_name].patience)  # that must not look at test images
    train, monitor = _parts(dataset, options.holdout or (HOLDOUT if stops_early else None))
    with naming_all_unreadable(train.split):
        size = _input_size(probe, train, options, pretrained)
    recipe = resolve_recipe(recipe_name, max(size), dataset.mirror, options.overrides)
    fixed_epochs = "epochs" in options.overrides or recipe_name not in ("fast", "finetune")
    recipe = _fit_to_data(recipe, len(train.rows), processes, fixed_epochs)
    if not isinstance(probe, FoldNet) or probe.block != "conv":  # others may need one size, or pool to nothing
        recipe = replace(recipe, start_scale=options.overrides.get("start_scale", 1.0))

    torch.manual_seed(options.seed)
    kwargs: dict[str, Any] = {
        "in_chans": options.in_chans,
        "drop_rate": recipe.drop or None,
        "drop_path_rate": recipe.drop_path or None,
    }
    if probe.pretrained_cfg.get("fixed_input_size"):
        kwargs["img_size"] = size
    model = storage.create(source, pretrained, **(kwargs | options.model_kwargs))
    _fit_head(model, dataset.classes, pretrained)
    if isinstance(model, FoldNet) and not pretrained:
        _initialise(model, recipe)
    if recipe.head_only:
        model.requires_grad_(False)
        for parameter in head_parameters(model):
            parameter.requires_grad_()
    crop = {} if pretrained else {"crop_pct": 1.0}
    preprocessing = model_preprocessing(model, input_size=(getattr(model, "in_chans", 3), *size), **crop)
    with naming_all_unreadable(train.split):
        sample = Streamed(train.split, preprocessing)[train.rows[:: len(train.rows) // 256 + 1]]

    name = storage.timm_name(source)
    data = {"classes": _digest("\0".join(dataset.classes).encode()), "holdout": options.holdout}
    data["training pixels"] = _digest(sample.tobytes())  # unlike the files' dates, these hold when the data moves
    for role, part in (("training", train), ("evaluation", monitor)):
        data |= {f"{role} images": len(part.rows), f"{role} labels": _digest(part.split.labels[part.rows].tobytes())}
    config = {
        "command": options.command,
        "dataset": dataset.name,
        "source": locate(options.data),
        "split": monitor.name,
        "model": {"model": name, "pretrained": pretrained, "model_kwargs": options.model_kwargs},
        "data": data | asdict(preprocessing),
        "training": {"seed": options.seed, **asdict(recipe)},
    }
    short = re.sub(r"[^\w.-]+", "_", f"{Path(name.rpartition(':')[2]).name}-{Path(dataset.name).name}-{recipe_name}")
    return Plan(
        name, model, dataset, train, monitor, preprocessing, recipe, options.output or Path("runs", short), config
    )


@torch.no_grad()
def _initialise(model: FoldNet, recipe: Recipe) -> None:
    """Layers that start quiet, with filters that pass a pixel on, learn faster."""
    centre = model.kernel_size // 2
    for layer in model.blocks:
        layer.get_parameter("norm2.weight").fill_(recipe.branch_gain)
        if model.block == "conv":
            layer.get_parameter("depthwise.weight")[:, :, centre, centre] += recipe.identity_gain


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _parts(dataset: Dataset, holdout: float | None) -> tuple[Part, Part]:
    split = dataset.split("train")
    rows = kept_rows(split.labels)
    if len(np.unique(split.labels[rows])) < 2:
        raise FoldNetError(f"{dataset.name} has training images of one class only. Give one folder for each class")
    other = dataset.scored_on
    if other and holdout is None:
        monitor = dataset.splits[other]
        return Part("train", split, rows), Part(other, monitor, kept_rows(monitor.labels))
    kept, held = (rows[part] for part in hold_out(split.labels[rows], holdout or HOLDOUT))
    if not len(held):
        raise FoldNetError(f"{dataset.name} has one image a class, and none to hold out. Add images or a val split")
    return Part("train", split, kept), Part(HELD_OUT, split, held)


def _input_size(model: Any, train: Part, options: Options, pretrained: bool) -> tuple[int, int]:
    """Trained weights keep their size. A new model takes the images' own, up to a limit."""
    if options.img_size:
        return options.img_size, options.img_size
    own = model.pretrained_cfg["input_size"][1:]
    if pretrained:
        return own[0], own[1]
    limit = LARGEST_DEFAULT_SIDE if isinstance(model, FoldNet) else max(own)
    sizes = [train.split.image(int(row)).size for row in train.rows[:: len(train.rows) // 16 + 1]]
    if len(set(sizes)) == 1 and max(sizes[0]) <= limit:
        return sizes[0][1], sizes[0][0]
    side = min(limit, int(np.median([min(size) for size in sizes])))
    return side, side


def _fit_to_data(recipe: Recipe, images: int, processes: int, fixed_epochs: bool) -> Recipe:
    if recipe.batch_size % processes:
        raise FoldNetError(f"--batch-size {recipe.batch_size} does not divide among {processes} processes. Change it")
    batch = min(recipe.batch_size, images // recipe.grad_accum_steps // processes * processes)
    if batch < 2 * processes:
        raise FoldNetError("each process needs two images in a batch. Use more images, or fewer processes or passes")
    steps = recipe.epoch_repeats * images // (batch * recipe.grad_accum_steps)
    epochs = recipe.epochs if fixed_epochs else max(recipe.epochs, min(100, -(-FEWEST_DEFAULT_STEPS // steps)))
    return replace(recipe, batch_size=batch, epochs=epochs)


def _fit_head(model: Any, classes: list[str], pretrained: bool) -> None:
    """Give the model one output a class. If trained weights know all the classes, their rows of the head stay."""
    known, old = storage.label_names(model) if pretrained else None, model.get_classifier()
    rows = positions(classes, known or [])
    model.reset_classifier(len(classes))
    if (rows >= 0).all() and isinstance(old, torch.nn.Linear):
        model.get_classifier().load_state_dict({key: value[rows] for key, value in old.state_dict().items()})
