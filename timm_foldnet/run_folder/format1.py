"""Reading run folders of format version 1, which stored digests of their data and no list of their images."""

import hashlib
import re
import shlex
from dataclasses import fields
from typing import Any

import numpy as np

from timm_foldnet.data.dataset import Dataset
from timm_foldnet.data.known import HUB_SPELLINGS
from timm_foldnet.data.preprocessing import Preprocessing
from timm_foldnet.data.splits import Subset, divide, held_out_by_class
from timm_foldnet.models.weights import IMAGENET_LICENSE

# The value that means "off" for each setting of a recipe that such a run may lack.
_LATER_SETTINGS = {
    "epoch_repeats": 1,
    "cycle_epochs": 8.0,
    "patience": 0,
    "rotate": 0.0,
    "color_jitter": 0.0,
    "noise": 0.0,
    "cutmix": 0.0,
    "crop_scale": 1.0,
    "precise_bn": False,
    "calibrate": False,
    "fit_head": False,
}


def migrate(run: dict[str, Any]) -> dict[str, Any]:
    """The content of run.json in today's format. `format1_data` stands in for the digest of the images."""
    data, training = run["data"], _LATER_SETTINGS | run["training"]
    images_per_step = training["batch_size"] * training["grad_accum_steps"]
    typed = _typed_flags(run["command"])
    asked = {name: training[name] for name in typed if name in training}
    asked |= {name: typed[name] for name in ("recipe", "input_key", "target_key") if name in typed}
    if typed.get("batch_size", "").isdecimal():  # the stored one may have been lowered to fit the data
        asked["batch_size"] = int(typed["batch_size"])
    return {
        **{key: run[key] for key in ("command", "dataset", "source", "split", "hardware")},
        **run["model"],
        "asked": asked,
        "execution": {name: typed[name] for name in ("amp_dtype", "threads", "workers") if name in typed},
        "recipe_name": typed.get("recipe"),
        "training": training,
        "preprocessing": {field.name: data[field.name] for field in fields(Preprocessing)},
        "holdout": data["holdout"],
        "stratified_holdout": True,
        "train_images": data["training images"],
        "steps": training["epochs"] * (training["epoch_repeats"] * data["training images"] // images_per_step),
        "data_digest": None,
        "format1_data": data,
    }


def true_license(model: str, pretrained: bool) -> str | None:
    """Such a run's config says apache-2.0, whatever it started from. These names had Tiny ImageNet's weights."""
    from_imagenet = pretrained and model.partition(".")[0] in ("foldnet3_h128_n16", "foldnet3_h640_n60")
    return IMAGENET_LICENSE if from_imagenet else None


def _typed_flags(command: str) -> dict[str, str]:
    """The word after each flag, by the option's name."""
    words = [part for word in shlex.split(command) for part in re.split(r"(?<=[a-z])=", word, maxsplit=1)]
    words = [{"-b": "--batch-size", "-j": "--workers"}.get(word, word) for word in words]
    return {
        word.removeprefix("--").removeprefix("no-").replace("-", "_"): after
        for word, after in zip(words, [*words[1:], ""], strict=False)
        if word.startswith("--")
    }


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def held_out_mask(run: dict[str, Any], dataset: Dataset) -> np.ndarray | None:
    """Which training images a migrated run held out, or None if this is not the dataset that it had."""
    data = run["format1_data"]
    spellings = dataset.classes, [HUB_SPELLINGS.get(name, name) for name in dataset.classes]
    if "train" not in dataset.splits or data["classes"] not in [
        _digest("\0".join(names).encode()) for names in spellings
    ]:
        return None
    images = Subset.whole(dataset, "train")
    holds_out = data["holdout"] or run["training"]["patience"] or not dataset.scored_on
    mask = held_out_by_class(images.labels, data["holdout"] or 0.1) if holds_out else np.zeros(len(images), bool)
    train, validation = divide(images, mask)
    if not holds_out:
        validation = Subset.whole(dataset, str(dataset.scored_on))
    labels = [_digest(subset.labels.tobytes()) for subset in (train, validation)]
    if labels != [data["training labels"], data["evaluation labels"]]:
        return None
    preprocessing = Preprocessing.from_config(run["preprocessing"])
    sample = [preprocessing.pixels(train.split.image(int(row))) for row in train.rows[:: len(train) // 256 + 1]]
    return mask if _digest(np.stack(sample).tobytes()) == data["training pixels"] else None
