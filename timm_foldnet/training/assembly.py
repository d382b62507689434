"""From a user's options to a Trainer, for a new run or from the folder of one that has begun."""

import json
import re
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from timm_foldnet.data.dataset import Dataset
from timm_foldnet.data.identity import content_digest
from timm_foldnet.data.in_memory import as_dataset
from timm_foldnet.data.labels import readable
from timm_foldnet.data.sources import locate
from timm_foldnet.data.splits import Subset
from timm_foldnet.errors import FoldNetError
from timm_foldnet.inference.trained import describe_inputs, model_preprocessing
from timm_foldnet.models import parts, storage
from timm_foldnet.models.interface import TimmModel
from timm_foldnet.models.modules import mark_if_custom
from timm_foldnet.options import DataOptions, flag
from timm_foldnet.run_folder import format1
from timm_foldnet.run_folder.folder import ImageRecord, RunFolder
from timm_foldnet.runtime.context import Runtime
from timm_foldnet.training import resolution
from timm_foldnet.training.data import CROP_MARGIN, Subsets, TrainingData
from timm_foldnet.training.options import (
    DEFAULT_DATA,
    DEFAULT_MODEL,
    DEFAULT_SEED,
    ExecutionOptions,
    RunOptions,
    TrainOptions,
)
from timm_foldnet.training.recipes import Recipe
from timm_foldnet.training.settings import DifferentRun, Settings, as_command
from timm_foldnet.training.starting_point import StartingPoint, dropout_arguments, model_name
from timm_foldnet.training.task import Classification
from timm_foldnet.training.trainer import Trainer


def assemble(options: TrainOptions, runtime: Runtime, dataset: Dataset | None = None, fresh: bool = False) -> Trainer:
    """Start here to follow a batch.

    --data -> dataset        classes, and splits of labelled images that are decoded on demand
           -> data.train     the rows that are not held out, as uint8 (image, height, width, channel)
           -> Batches        shuffled and augmented, as float32 (image, channel, height, width)
           -> Learner.step   the model's logits (image, class), and `task.loss` against `task.targets`
    """
    dataset = dataset or as_dataset(DEFAULT_DATA if options.data is None else options.data, options)
    folder, stored = (RunFolder(Path()), None) if fresh else _find_folder(options, dataset)
    if stored:
        settings, model, data = _stored_run(*stored, folder, options, dataset, runtime)
    else:
        settings, model, data = _new_run(options, dataset, runtime)
    task = Classification(data.subsets.train.labels, len(dataset.classes), settings.recipe, runtime.device)
    return Trainer(settings, model, data, task, runtime, options, folder, resumes=bool(stored))


def with_stored_options(options: TrainOptions) -> TrainOptions:
    """For `resume`: the run's own data and execution options, where no others were given."""
    if options.resume is None:
        return options
    folder = RunFolder(Path(options.resume))
    if not folder.is_run:
        raise FoldNetError(f"{folder.path} holds no run to resume. Give the --output folder of one")
    if options.output and Path(options.output).resolve() != folder.path.resolve():
        raise FoldNetError("--resume continues a run in its own folder. Leave --output out")
    settings = Settings.from_dict(folder.read_settings())
    if options.data is None and settings.source is None:
        raise FoldNetError(f"the run in {folder.path} was given its data from Python. Pass the same data again")
    columns = {name: value for name, value in settings.asked.items() if name in DataOptions.__dataclass_fields__}
    earlier = {} if folder.has_work else settings.as_options()  # it was stopped before its first save
    return options.with_defaults(
        earlier | settings.execution | columns | {"data": settings.source, "output": folder.path}
    )


def _asked(options: TrainOptions) -> dict[str, Any]:
    """The given options that decide the result, as JSON holds them."""
    model = {} if options.model is None else {"model": model_name(options.model).removeprefix("local-dir:")}
    asked = model | options.given(RunOptions) | options.given(DataOptions) | options.given(Recipe)
    try:
        return json.loads(json.dumps(asked, default=parts.name_of))
    except (TypeError, ValueError) as error:
        raise FoldNetError(f"model_kwargs cannot be saved ({error}). Build the module, and pass that") from error


def _new_run(options: TrainOptions, dataset: Dataset, runtime: Runtime) -> tuple[Settings, TimmModel, TrainingData]:
    start, seed = StartingPoint.of(options), DEFAULT_SEED if options.seed is None else options.seed
    name = resolution.recipe_name(options, start)
    recipe = resolution.base_recipe(name, options)
    record = resolution.choose_held_out(options, recipe, dataset, start)
    subsets = Subsets.arrange(dataset, record.held_out, bool(options.holdout), bool(recipe.patience))
    enough = round(CROP_MARGIN * (options.img_size or max(*start.own_size, resolution.LARGEST_DEFAULT_SIDE)))
    found = resolution.ImageSizes.of(Subset.whole(dataset, "train"), enough)
    size = resolution.choose_size(options, start, found, dataset.classes)
    recipe = resolution.fit_recipe(name, options, start, found, size, len(subsets.train), runtime.processes)

    runtime.seed(seed)
    model = start.build(dataset.classes, size, recipe)
    channels = getattr(model, "in_chans", None) or options.in_chans or model.pretrained_cfg.get("input_size", (3,))[0]
    resizing = resolution.choose_resizing(options, start, found, size, dataset.squashed)
    preprocessing = model_preprocessing(model, input_size=(channels, *size), **resizing)
    describe_inputs(model, readable(dataset.classes), preprocessing)
    if start.module:
        mark_if_custom(model)
    data = TrainingData(dataset, record, subsets, preprocessing, recipe, runtime, options.stream)

    asked = _asked(options)
    source = locate(options.data or DEFAULT_DATA) if isinstance(options.data, str | None) else None
    settings = Settings(
        asked=asked,
        execution={name: value for name, value in options.given(ExecutionOptions).items() if name != "quiet"},
        command=as_command(asked, source or dataset.name),
        hardware=runtime.describe(),
        model=start.name,
        pretrained=start.pretrained,
        model_kwargs=asked.get("model_kwargs", {}),
        preprocessing=preprocessing,
        dataset=dataset.name,
        source=source,
        data_digest=content_digest(dataset),
        holdout=options.holdout,
        stratified_holdout=bool(options.stratified_holdout),
        train_images=len(subsets.train),
        split=subsets.validation.name,
        recipe_name=name,
        recipe=replace(recipe, flip=resolution.choose_flip(name, options, recipe, dataset, data.train)),
        seed=seed,
    )
    return settings, model, data


def _stored_run(
    settings: Settings,
    record: ImageRecord,
    folder: RunFolder,
    options: TrainOptions,
    dataset: Dataset,
    runtime: Runtime,
) -> tuple[Settings, TimmModel, TrainingData]:
    """Nothing is resolved again, and the weights that the run began from are not needed."""
    recipe = settings.recipe
    if not folder.checkpoint.exists():
        raise FoldNetError(f"{folder.path} holds a model but no checkpoint to resume from. Choose another --output")
    if recipe.batch_size % runtime.processes:
        raise FoldNetError(
            f"this run's batch of {recipe.batch_size} does not divide among {runtime.processes} processes"
        )
    if not isinstance(options.model, str | None):
        model = StartingPoint.of(options).build(dataset.classes, settings.preprocessing.input_size[1:], recipe)
    elif (folder.path / storage.CONFIG).exists():
        model = storage.create(str(folder.path), False, **(dropout_arguments(recipe) | settings.model_kwargs))
    else:  # a folder of format 1 that was stopped within its first save
        start = StartingPoint.of(
            TrainOptions(settings.model.partition(".grown_")[0], model_kwargs=settings.model_kwargs)
        )
        start = replace(
            start, pretrained=False, kwargs=start.kwargs | {"in_chans": settings.preprocessing.input_size[0]}
        )
        model = start.build(dataset.classes, settings.preprocessing.input_size[1:], recipe)
    describe_inputs(model, readable(dataset.classes), settings.preprocessing)
    if settings.data_digest is None:
        model.pretrained_cfg["license"] = format1.true_license(settings.model, settings.pretrained)
    if not isinstance(options.model, str | None):
        mark_if_custom(model)
    subsets = Subsets.arrange(dataset, record.held_out, bool(settings.holdout), bool(recipe.patience))
    source = locate(options.data) if isinstance(options.data, str) else settings.source  # the data may have moved
    settings = replace(settings, source=source, data_digest=content_digest(dataset))
    return (
        settings,
        model,
        TrainingData(dataset, record, subsets, settings.preprocessing, recipe, runtime, options.stream),
    )


def _find_folder(options: TrainOptions, dataset: Dataset) -> tuple[RunFolder, tuple[Settings, ImageRecord] | None]:
    """The output folder, and the run in it. Without --output, the first in runs/ that is free or has this run."""
    if options.output:
        folder = RunFolder(Path(options.output))
        return folder, _same_run(folder, options, dataset) if folder.has_work else None
    start = StartingPoint.of(options)
    parts = Path(start.name.rpartition(":")[2]).name, Path(dataset.name).name, resolution.recipe_name(options, start)
    name = re.sub(r"[^\w.-]+", "_", "-".join(parts)).strip("_")
    for number in count(1):
        try:
            return _find_folder(
                replace(options, output=Path("runs", name if number == 1 else f"{name}-{number}")), dataset
            )
        except DifferentRun:
            continue
    raise AssertionError


def _same_run(folder: RunFolder, options: TrainOptions, dataset: Dataset) -> tuple[Settings, ImageRecord]:
    """The folder's settings and images, if the options ask for that very run. Defaults are not compared."""
    settings, asked = Settings.from_dict(folder.read_settings()), _asked(options)
    resolved = json.loads(json.dumps(settings.as_options())) | {"crop_mode": settings.preprocessing.crop_mode}
    if options.resume and not isinstance(options.model, str | None):  # its weights come from the checkpoint
        del asked["model"]
    elif not options.resume:
        asked.setdefault("model", DEFAULT_MODEL)
    changes = [
        f"{flag(name)} was {settings.asked.get(name, resolved.get(name, 'not given'))}, now {value}"
        for name, value in asked.items()
        if value not in (settings.asked.get(name), resolved.get(name))
        and name not in DataOptions.__dataclass_fields__  # the data itself is compared
        and not (name == "recipe" and settings.recipe_name is None)
    ]
    if not options.resume:
        left_out = settings.asked.keys() - asked.keys() - ({"budget"} if "epochs" in asked else set())
        changes += [f"{flag(name)} was {settings.asked[name]}, and is now left out" for name in sorted(left_out)]
    record = None if changes else folder.read_images(dataset)
    if not changes and (record is None or settings.data_digest not in (None, content_digest(dataset))):
        changes = ["its images, labels or classes differ"]
    if changes or record is None:
        advice = "Resume it with its own data and flags" if options.resume else "To continue that one, use --resume"
        raise DifferentRun(
            f"{folder.path} holds a different run ({'; '.join(changes[:3])}). {advice}; "
            "to start a new one, choose another --output"
        )
    return settings, record
