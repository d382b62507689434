"""From a complexity study's design to its runs. Everything that can be refused is refused here, before training."""

import hashlib
import math
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from timm_foldnet.data.dataset import Dataset
from timm_foldnet.data.labels import some
from timm_foldnet.data.subsets import ClassSubset, class_counts, without
from timm_foldnet.errors import FoldNetError
from timm_foldnet.files import read_json, write_json
from timm_foldnet.progress import say
from timm_foldnet.studies import folder as store
from timm_foldnet.studies.complexity import orders
from timm_foldnet.studies.complexity.ambiguity import confusion
from timm_foldnet.studies.complexity.design import FIXED, Design, Point
from timm_foldnet.studies.complexity.networks import matched
from timm_foldnet.studies.complexity.protocol import with_drawn_rate
from timm_foldnet.studies.runner import Trial, check_count
from timm_foldnet.training import range_test
from timm_foldnet.training.jobs import QueueOptions, SharedData
from timm_foldnet.training.options import TrainOptions
from timm_foldnet.training.recipes import RECIPES, Recipe
from timm_foldnet.training.trainer import FORWARD_SHARE

ORDERS = "orders.json"
DEFAULT_STEPS = 6
HOLDOUT = 0.2  # of each class, where the data has nothing else to score on


def set_aside(design: Design, dataset: Dataset) -> tuple[float, ...]:
    """Held-out images are chosen before any subset, so that all regimes are scored on the same ones."""
    return (design.holdout or HOLDOUT,) if design.holdout or not dataset.scored_on else ()


def class_orders(design: Design, dataset: Dataset, folder: Path) -> list[list[int]]:
    """Those saved in the folder, and more if the design asks. A class needs images to learn from and to score."""
    fewest = max(orders.FEWEST_IMAGES, design.min_per_class)
    usable = class_counts(dataset, "train") >= fewest
    usable &= class_counts(dataset, str(dataset.scored_on)) > 0
    if lacking := [dataset.classes[index] for index in np.flatnonzero(~usable)]:
        wanted = f"{fewest:,} training images and a {dataset.scored_on} image"
        say(f"note    a class needs {wanted}, which leaves out {len(lacking):,}: {some(lacking)}")
    if usable.sum() < (needed := max(design.steps, default=3)):
        raise FoldNetError(
            f"the study needs {needed:,} classes, and {dataset.name} has {usable.sum():,} with enough images. "
            "Lower --classes, or give it no numbers for steps that fit"
        )
    found, position = [], {name: i for i, name in enumerate(dataset.classes)}
    if (folder / ORDERS).exists():
        saved = read_json(folder / ORDERS, store.FORMAT_VERSION)
        if saved["made_from"] == _made_from(design, dataset):
            found = [[position[name] for name in order] for order in saved["orders"]]
    seeds = [design.seed * 2**32 + index for index in range(len(found), design.orders)]
    if seeds and design.references:
        matrix = confusion(dataset, design.references, design.reference_images, folder)
        return found + [orders.easy_first_order(usable, seed, matrix, design.max_ambiguity) for seed in seeds]
    return found + [orders.random_order(usable, seed) for seed in seeds]


def _made_from(design: Design, dataset: Dataset) -> list[Any]:
    return [
        store.identity(dataset)["digest"],
        design.seed,
        design.min_per_class,
        *design.references,
        design.reference_images,
        design.max_ambiguity,
    ]


def settled(design: Design, class_order: list[list[int]]) -> Design:
    """The design with its class steps and the compared models' sizes worked out."""
    reach = min(map(len, class_order[: design.orders]))
    steps = sorted(set(design.steps)) or orders.exponential_steps(max(3, reach), DEFAULT_STEPS)
    if steps[-1] > reach:
        raise FoldNetError(
            f"only {reach:,} classes stay within an ambiguity of {design.max_ambiguity:g}, and the study needs "
            f"{steps[-1]:,}. Raise --max-ambiguity, or lower --classes"
        )
    if steps[0] < 2:
        raise FoldNetError("a subset needs at least 2 classes. Change --classes")
    if late := [regime for regime in design.regimes if regime.start > steps[-1]]:
        raise FoldNetError(f"a fixed total starts at {late[0].start:,} classes, past the last step of {steps[-1]:,}")
    if not design.networks():
        raise FoldNetError("the study has no models. Give --scale or --compare")
    compared = [matched(n, design.budget, steps[-1]) if design.budget else n for n in design.compared]
    return replace(design, steps=steps, compared=compared)


@dataclass(frozen=True)
class Study:
    design: Design  # settled
    data: SharedData
    class_order: list[list[int]]
    set_aside: tuple[float, ...] = ()

    @cached_property
    def dataset(self) -> Dataset:
        return without(self.data.dataset, self.set_aside)

    def trials(self) -> list[Trial]:
        design, names = self.design, self.dataset.classes
        check_count(design.repeats * design.orders * len(design.regimes) * len(design.steps) * len(design.networks()))
        counts, scored = (class_counts(self.dataset, split) for split in ("train", str(self.dataset.scored_on)))
        recipe, facts = design.training(), self.facts

        @cache
        def subset(order: int, classes: int, regime: orders.Regime) -> ClassSubset:
            found = orders.subset(self.class_order[order], classes, regime, counts, names, design.per_class)
            return replace(found, seed=design.seed * 2**32 + order, set_aside=self.set_aside)

        def trial(point: Point) -> Trial:
            part, network = subset(point.order, point.classes, point.regime), point.network
            images = sum(part.quotas)
            passes = math.ceil(design.min_steps * min(images, recipe.batch_size) / (recipe.epochs * images))
            overrides: dict[str, Any] = design.overrides | {
                "epochs": recipe.epochs,
                "epoch_repeats": max(recipe.epoch_repeats, passes),
            }
            options = TrainOptions(network.name, model_kwargs=network.kwargs, recipe=design.recipe, **overrides)
            options = replace(options, img_size=design.img_size, seed=point.repeat)
            prepare = None if "lr" in design.overrides else partial(with_drawn_rate, point)
            known = facts[network.key] | {"classes": point.classes, "images": images}
            own = scored[list(part.classes)]  # chance is always answering with the largest class
            known |= {"scored": int(own.sum()), "chance": float(100 * own.max() / own.sum())}
            return Trial(point.run_name, options, self.data, part, known, prepare)

        return [trial(point) for point in design.points()]

    @cached_property
    def facts(self) -> dict[str, dict[str, Any]]:
        """Each model's parameters, with its largest head, and its incoherence."""
        most = self.design.steps[-1]
        return {
            n.key: {"parameters": n.parameters(most), "incoherence": n.incoherence()} for n in self.design.networks()
        }

    def claim(self, folder: Path) -> None:
        grid = asdict(self.design) | {"facts": self.facts}
        fixed = {key: grid.pop(key) for key in FIXED}
        for index, order in enumerate(self.class_order):  # so that shards with other orders are not collected
            fixed[f"class order {index}"] = hashlib.sha256(repr(order).encode()).hexdigest()[:16]
        store.claim(folder, "complexity", self.dataset, fixed, grid)
        named = [[self.dataset.classes[index] for index in order] for order in self.class_order]
        saved = {"made_from": _made_from(self.design, self.dataset), "orders": named}
        with store.locked(folder):
            write_json(folder / ORDERS, {"format_version": store.FORMAT_VERSION, **saved})


def estimate(trials: list[Trial], queue: QueueOptions) -> dict[str, float]:
    """Seconds for each run. Each model is timed once, on its largest subset."""
    image_seconds: dict[str, float] = {}
    seconds = {}
    for trial in sorted(trials, key=lambda trial: -trial.facts["images"]):
        options, images = trial.options, trial.facts["images"]
        recipe = replace(RECIPES[str(options.recipe)], **options.given(Recipe))
        epoch = recipe.epoch_repeats * images + FORWARD_SHARE * trial.facts["scored"]
        if (key := repr((options.model, options.model_kwargs))) not in image_seconds:
            with trial.for_timing(queue) as trainer:
                image_seconds[key] = trainer.image_seconds()
        sweep = range_test.STEPS * min(images, recipe.batch_size) if trial.prepare and options.seed == 0 else 0
        seconds[trial.name] = image_seconds[key] * (epoch * recipe.epochs + sweep)
    return seconds
