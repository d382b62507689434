"""Scoring a trained model on a dataset, on images that it has not learnt where that can be told."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from timm_foldnet.data.dataset import HELD_OUT, Dataset, split_name
from timm_foldnet.data.in_memory import Data, as_dataset
from timm_foldnet.data.labels import match, readable
from timm_foldnet.data.loading import Loader
from timm_foldnet.data.splits import Subset
from timm_foldnet.errors import FoldNetError
from timm_foldnet.files import check_free, check_target
from timm_foldnet.inference.scoring import Scores, classify
from timm_foldnet.inference.trained import (
    ModelOptions,
    SizeOptions,
    class_names,
    model_preprocessing,
    numbered,
    open_model,
    run_folder_of,
)
from timm_foldnet.models.interface import TimmModel
from timm_foldnet.options import (
    DATA_HELP,
    PRECISIONS,
    SWITCH,
    DataOptions,
    RuntimeOptions,
    one_of,
    option,
    path,
    source,
    text,
    whole,
)
from timm_foldnet.progress import say
from timm_foldnet.runtime.context import Runtime, open_runtime

REPORT = "index.html"
ALL = "all"  # what is scored in data that has no splits


@dataclass(frozen=True)
class _Positional(ModelOptions):
    data: Data = option(source("SOURCE"), DATA_HELP, "--data-dir")


@dataclass(frozen=True, kw_only=True)
class EvalOptions(RuntimeOptions, SizeOptions, DataOptions, _Positional):
    split: str | None = option(text(), "default: test, else val, else a run's held-out images, else all")
    report: str | Path | None = option(path("DIR"), "write a page with the scores and the worst mistakes, and a CSV")
    confusion: str | Path | None = option(path("FILE.png"), "plot the confusion matrix")
    per_class: bool | None = option(SWITCH, "print the accuracy of each class; from Python it is always in the result")
    batch_size: int | None = option(whole(1), "images in one forward pass", "-b", group="execution")
    amp_dtype: str | None = option(one_of(PRECISIONS), "default: float32", group="execution")


def evaluate(options: EvalOptions) -> tuple[Scores, str]:
    """The scores, and the dataset's name."""
    if options.data is None:
        raise FoldNetError(f"--data is required: {DATA_HELP}")
    if options.confusion:
        from timm_foldnet.figures import FORMATS

        check_target(Path(options.confusion), FORMATS)
    if options.report:
        check_free(Path(options.report), REPORT)
    with open_runtime(options, options.amp_dtype or "float32") as runtime:
        model = open_model(options.model, options.img_size)
        dataset = as_dataset(options.data, options, class_names(model) or ())
        folder = run_folder_of(options.model)
        record = folder.read_images(dataset) if folder else None
        learnt = record.learnt if record else None
        subset = _choose_images(dataset, options.split, learnt)
        loader = Loader(subset.detached(), model_preprocessing(model), runtime.device, runtime.workers)
        repeats = None if learnt is None else np.isin(subset.ids, learnt)
        scores = score_model(model, loader, dataset.classes, runtime, repeats, options.batch_size)
        if runtime.is_main and (options.confusion or options.report):
            from timm_foldnet.inference.confusion import plot_confusion
            from timm_foldnet.inference.report import write_report

            names = readable(_names_for(model, dataset.classes))
            assert scores.outcomes is not None
            if options.confusion:
                plot_confusion(scores.outcomes.labels, scores.outcomes.predictions, names, Path(options.confusion))
            if options.report:
                title = f"{options.model if isinstance(options.model, str) else 'The model'} on {dataset.name}"
                write_report(Path(options.report) / REPORT, title, model, subset, names, scores)
    return scores, dataset.name


def score_model(
    model: TimmModel,
    loader: Loader,
    classes: list[str],
    runtime: Runtime,
    learnt: np.ndarray | None = None,
    batch_size: int | None = None,
) -> Scores:
    """Every final or published score comes from here. `classes` are the dataset's; `learnt` is a mask of its images."""
    if loader.preprocessing != model_preprocessing(model):
        raise ValueError("the images were not prepared as the model's config says")
    names = _names_for(model, classes)
    labels = match(loader.subset.labels, classes, names)
    runtime.speed_up(model.to(runtime.device), loader.preprocessing.input_size, len(labels), training=False)
    outcomes = classify(model, loader, runtime, labels, batch_size)
    if not np.isfinite(outcomes.losses).all():
        raise FoldNetError("the model's outputs are not finite. Check its weights, or use --amp-dtype float32")
    return Scores.of(outcomes, loader.subset.name, readable(names), learnt)


def _names_for(model: TimmModel, classes: list[str]) -> list[str]:
    """A model that does not name its classes can be scored only on data whose classes are numbers."""
    if names := class_names(model):
        return names
    if not set(classes) <= set(numbered(model)):
        raise FoldNetError(
            "the model's config does not name its classes. Add label_names to its config.json, or to its pretrained_cfg"
        )
    return numbered(model)


def default_split(dataset: Dataset) -> str:
    return next(name for name in ("test", "val", "train") if name in dataset.splits)


def _choose_images(dataset: Dataset, split: str | None, learnt: np.ndarray | None) -> Subset:
    """`learnt` has the ids of the model's training images, if they are known."""
    name = split_name(split) or split if split else default_split(dataset)
    if name not in (HELD_OUT, ALL) and (split or name != "train"):
        return Subset.whole(dataset, name)
    images = replace(Subset.whole(dataset, "train"), name=ALL)
    unseen = np.ones(len(images), bool) if learnt is None else ~np.isin(images.ids, learnt)
    if name == HELD_OUT and learnt is None:
        raise FoldNetError("only a run folder knows its held-out images, and only for its own data. Choose a split")
    if name == HELD_OUT and not unseen.any():
        raise FoldNetError(f"the run trained on all {len(images):,} training images, and held none out. Choose a split")
    if name == ALL or not unseen.any():
        return images
    if unseen.all():
        doubt = "some of them" if learnt is None else "other versions of them, resized or saved again"
        say(f"note    scoring all images. If the model was trained on {doubt}, the score is too high")
        return images
    say(f"note    scoring the {unseen.sum():,} held-out images; the run trained on the other {(~unseen).sum():,}")
    return images.where(unseen, HELD_OUT)
