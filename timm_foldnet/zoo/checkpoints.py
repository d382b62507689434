"""Writing checkpoints into a zoo folder, each calibrated, scored and with its record."""

import shutil
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from timm_foldnet.data.dataset import Dataset
from timm_foldnet.data.labels import match
from timm_foldnet.data.loading import Loader
from timm_foldnet.data.splits import Subset, held_out_by_content
from timm_foldnet.files import read_json, write_bytes, write_json
from timm_foldnet.inference.calibration import calibrate, recompute_batch_norm
from timm_foldnet.inference.evaluation import default_split, score_model
from timm_foldnet.inference.scoring import Scores, calibration_error
from timm_foldnet.inference.trained import class_names, model_preprocessing
from timm_foldnet.models import storage
from timm_foldnet.models.interface import TimmModel
from timm_foldnet.models.weights import CONFIG, RECORD, WEIGHTS
from timm_foldnet.runtime.context import Runtime
from timm_foldnet.training.result import Result
from timm_foldnet.zoo import cards, records
from timm_foldnet.zoo.catalogue import DATA, Entry, paper_top1
from timm_foldnet.zoo.records import Record

HALF_TOLERANCE = 0.1  # points of top-1 that half-precision weights may cost
CALIBRATION_SHARE = 0.1  # of the scored split, where training used every training image


def scored_images(dataset: Dataset) -> Subset:
    return Subset.whole(dataset, default_split(dataset))


def score_folder(folder: Path, images: Subset, dataset: Dataset, runtime: Runtime) -> Scores:
    model = storage.create(str(folder), True)
    loader = Loader(images.detached(), model_preprocessing(model), runtime.device, runtime.workers)
    return score_model(model, loader, dataset.classes, runtime)


def add_checkpoint(
    hub: Path, entry: Entry, run: Result, origin: Path | None, start: Path | None, dataset: Dataset, runtime: Runtime
) -> str:
    """Put a finished run into the zoo, unless a rival is better: the checkpoint there, or the one it began from.

    `origin` holds the record of its earlier training. Says what happened.
    """
    model, images = deepcopy(run.model), scored_images(dataset)
    same_images = run.scores.split == images.name
    top1 = run.scores.top1 if same_images else score_folder(run.folder, images, dataset, runtime).top1
    for rival in dict.fromkeys(place for place in (hub / entry.name, start) if place and (place / WEIGHTS).exists()):
        theirs = score_folder(rival, images, dataset, runtime).top1
        if theirs > top1 or (theirs == top1 and rival.name == entry.name):
            return f"kept the checkpoint {rival.name} with {theirs:.2f}%; this run has {top1:.2f}%"
    calibration = asdict(run.calibration) if run.calibration else _calibrate_on_a_tenth(model, dataset, runtime)
    stage = {"checkpoint": entry.name, "data": DATA[entry.data].title, **records.training_stage(run.folder)}
    stage["command"] = records.with_data(stage["command"], entry.data)
    earlier = records.stages(read_json(origin / RECORD)) if origin else []
    facts = {"training": [*earlier, stage], "calibration": calibration}
    top1 = _write(hub, entry.name, entry.data, model, facts, top1, dataset, runtime)
    return f"{top1:.2f}% top-1, written to {hub / entry.name}"


def rescore(hub: Path, name: str, data: str, dataset: Dataset, runtime: Runtime) -> str:
    """Measure a checkpoint on the catalogue's dataset `data`, and write its record again. Its weights stay."""
    old, folder = read_json(hub / name / RECORD), hub / name
    scores = score_folder(folder, scored_images(dataset), dataset, runtime)
    model = storage.create(str(folder), True)
    if runtime.is_main:
        write_json(
            folder / RECORD, old | {"training": records.stages(old)} | _measured(name, data, model, scores, folder)
        )
        write_cards(hub)
    return f"{scores.top1:.2f}% top-1, with a calibration error of {scores.ece:.2f}%"


def recalibrate(hub: Path, name: str, data: str, dataset: Dataset, runtime: Runtime) -> str:
    """Give an older checkpoint the last steps that a run takes today: BatchNorm after Mixup, and a temperature."""
    old, model = read_json(hub / name / RECORD), storage.create(str(hub / name), True).to(runtime.device)
    if old.get("calibration"):
        return "calibrated already"
    stages, preprocessing = records.stages(old), model_preprocessing(model)
    recipe = stages[-1]["recipe"]
    if recipe["mixup"] and "precise_bn" not in recipe and ".paper_" not in name:
        loader = Loader(Subset.whole(dataset, "train"), preprocessing, runtime.device, runtime.workers, stream=True)
        recompute_batch_norm(model, loader, preprocessing.input_size[1:], runtime)
        recipe["precise_bn"] = True
    facts = {"training": stages, "calibration": _calibrate_on_a_tenth(model, dataset, runtime)}
    return f"{_write(hub, name, data, model, facts, 0.0, dataset, runtime):.2f}% top-1, written to {hub / name}"


def _tenth(images: Subset) -> np.ndarray:
    return held_out_by_content(images.ids, images.labels, CALIBRATION_SHARE)


def _calibrate_on_a_tenth(model: TimmModel, dataset: Dataset, runtime: Runtime) -> Record | None:
    images = scored_images(dataset)
    tenth = images.where(_tenth(images)).detached()
    loader = Loader(tenth, model_preprocessing(model), runtime.device, runtime.workers)
    labels = match(tenth.labels, dataset.classes, class_names(model) or [])
    calibration = calibrate(model.to(runtime.device), loader, runtime, labels)
    return asdict(calibration) if calibration else None


def _measured(name: str, data: str, model: TimmModel, scores: Scores, folder: Path) -> Record:
    about = {key: value for key, value in asdict(DATA[data]).items() if key != "source"}
    return {
        **records.describe_model(model),
        "name": name,
        "data": {"key": data, **about, "split": scores.split},
        "scores": scores.to_dict(),
        "paper_top1": paper_top1(name),
        "sha256": records.hashes(folder),
    }


def _write(
    hub: Path, name: str, data: str, model: TimmModel, facts: Record, top1: float, dataset: Dataset, runtime: Runtime
) -> float:
    """Save in half precision unless that falls below `top1`, score what was saved, and swap it in."""
    model.pretrained_cfg["license"], model.base_model = DATA[data].license, None
    fits_half = all(value.abs().max() < 65504 for key, value in model.state_dict().items() if "tracked" not in key)
    images = scored_images(dataset)
    with TemporaryDirectory() as scratch:
        staged = Path(scratch)
        for half in (True, False) if fits_half else (False,):
            storage.save_model(model, staged, half)
            scores = score_folder(staged, images, dataset, runtime)
            if scores.top1 >= top1 - HALF_TOLERANCE:
                break
        if (calibration := facts["calibration"]) and calibration["split"] == images.name and scores.outcomes:
            rest = ~_tenth(images)
            calibration["ece_on_the_rest"] = calibration_error(
                scores.outcomes.confidences[rest], scores.outcomes.hits[rest]
            )
        if runtime.is_main:
            write_json(staged / RECORD, _measured(name, data, model, scores, staged) | facts)
            _swap_in(staged, hub / name)
            write_cards(hub)
    runtime.accelerator.wait_for_everyone()
    return scores.top1


def _swap_in(source: Path, folder: Path) -> None:
    """Replace a whole folder, so that a record never stands beside other weights."""
    new, old = (folder.with_name(f".{folder.name}.{age}") for age in ("new", "old"))
    new.mkdir(parents=True, exist_ok=True)
    for name in (CONFIG, WEIGHTS, RECORD):
        write_bytes(new / name, (source / name).read_bytes())
    shutil.rmtree(old, ignore_errors=True)
    if folder.exists():
        folder.rename(old)
    new.rename(folder)
    shutil.rmtree(old, ignore_errors=True)


def recover(hub: Path) -> None:
    """Undo a swap that was killed between its two renames."""
    for old in hub.glob(".*.old"):
        if not (folder := hub / old.name[1 : -len(".old")]).exists():
            old.rename(folder)


def write_cards(hub: Path) -> None:
    for path, content in cards.documents(hub).items():
        write_bytes(path, content.encode())
