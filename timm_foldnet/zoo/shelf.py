"""A zoo folder: putting a trained model into it, and checking what it holds."""

import math
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from timm_foldnet.data.dataset import Dataset
from timm_foldnet.errors import FoldNetError
from timm_foldnet.files import read_json, write_bytes, write_json
from timm_foldnet.models import storage
from timm_foldnet.models.registry import grow
from timm_foldnet.models.weights import CONFIG, PUBLISHED, RECORD, WEIGHTS, read_records
from timm_foldnet.training.evaluation import default_split, evaluate, model_preprocessing, wilson_interval
from timm_foldnet.zoo import cards, records
from timm_foldnet.zoo.catalogue import DATA, GROWN, Entry, paper_top1
from timm_foldnet.zoo.records import Record

HALF_TOLERANCE = 0.1  # points of top-1 that half-precision weights may differ by
QUICK_IMAGES = 200


def load(hub: Path, name: str) -> Any:
    origin = read_json(hub / name / RECORD).get("grown_from")
    return grow(load(hub, origin), name.partition(".")[0]) if origin else storage.create(str(hub / name), True)


def save(model: Any, folder: Path, half: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    storage.save_model(model, folder, storage.label_names(model) or [], model_preprocessing(model), half)


def admit(hub: Path, entry: Entry, run: Path, earlier: list[Record], dataset: Dataset, accelerator: Accelerator) -> str:
    """Put a finished run into the zoo, unless the checkpoint there is at least as good. Says what happened."""
    split, staged, folder = default_split(dataset), run / "staged", hub / entry.name

    def measure(source: Path) -> Record:
        return evaluate(storage.create(str(source), True), dataset, split, accelerator)[0].summary()

    def stage(half: bool) -> None:
        if accelerator.is_main_process:
            save(model, staged, half)
        accelerator.wait_for_everyone()

    model = storage.create(str(run), True)
    training, last = records.read_run(run)
    stage(half=all(value.abs().max() < 65504 for key, value in model.state_dict().items() if "tracked" not in key))
    scores = measure(staged)
    if (
        scores["top1"] < last["eval_top1"] - HALF_TOLERANCE
        and (full := measure(run))["top1"] > scores["top1"] + HALF_TOLERANCE
    ):
        stage(half=False)
        scores = full
    for rival in (hub / name for name in (entry.name, entry.start) if name and (hub / name / RECORD).exists()):
        held = measure(rival)["top1"] if (rival / WEIGHTS).exists() else read_json(rival / RECORD)["scores"]["top1"]
        # A grown model may equal the one it grew from, but not fall below it.
        if held > scores["top1"] or (held == scores["top1"] and rival == folder):
            return (
                f"{entry.name}: kept the checkpoint {rival.name} with {held:.2f}%; this run has {scores['top1']:.2f}%"
            )
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        data = {key: value for key, value in asdict(DATA[entry.data]).items() if key != "source"}
        record = {
            **records.describe_model(model),
            "name": entry.name,
            "data": {"key": entry.data, **data, "split": split},
            "scores": scores,
            "paper_top1": paper_top1(entry.name),
            "training": [*earlier, {"checkpoint": entry.name, **training}],
            "sha256": records.hashes(staged),
        }
        write_json(staged / RECORD, record)
        _replace(staged, folder)
        refresh(hub)
    accelerator.wait_for_everyone()
    return f"{entry.name}: {scores['top1']:.2f}% top-1, written to {folder}"


def _replace(source: Path, folder: Path) -> None:
    """Swap a whole folder, so that a record never stands beside other weights."""
    new, old = (folder.with_name(f".{folder.name}.{age}") for age in ("new", "old"))
    shutil.copytree(source, new, dirs_exist_ok=True)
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


def refresh(hub: Path) -> None:
    """Write what follows from the trained checkpoints: the grown ones, the cards and the tables."""
    trained = read_records(hub)
    for name, origin in GROWN.items():
        if origin not in trained or trained.get(name, {}).get("origin_sha256") == trained[origin]["sha256"]:
            continue
        folder, model = hub / name, grow(load(hub, origin), name.partition(".")[0])
        record = trained[origin] | records.describe_model(model)
        record |= {
            "name": name,
            "grown_from": origin,
            "origin_sha256": record["sha256"],
            "paper_top1": paper_top1(name),
        }
        save(model, folder, half=True)
        for stale in (WEIGHTS, PUBLISHED):
            (folder / stale).unlink(missing_ok=True)
        config = read_json(folder / CONFIG)
        config["pretrained_cfg"]["description"] = cards.grown_notice(record)
        write_json(folder / CONFIG, config)
        write_json(folder / RECORD, record | {"sha256": records.hashes(folder)})
    for path, content in cards.documents(hub).items():
        write_bytes(path, content.encode())


def verify(
    hub: Path, datasets: dict[str, Dataset], accelerator: Accelerator, quick: bool
) -> Iterator[tuple[bool, str]]:
    """Whether each checkpoint is what its record says, with a line about it. Accuracy needs its data."""
    found = read_records(hub)
    if not found:
        raise FoldNetError(f"{hub} holds no checkpoints. Give a zoo folder with --hub")
    for name, record in found.items():
        try:
            yield True, f"{name}: {_verify(hub, record, datasets.get(record['data']['key']), accelerator, quick)}"
        except FoldNetError as error:
            yield False, f"{name}: {error}"
    for path, content in cards.documents(hub).items():
        if not path.is_file() or path.read_text(encoding="utf-8") != content:
            yield False, f"{path} does not follow from the records. Run foldnet zoo cards"


def check_hashes(folder: Path, record: Record) -> None:
    actual = records.hashes(folder)
    if changed := [name for name, digest in record["sha256"].items() if actual.get(name) != digest]:
        raise FoldNetError(f"{folder / changed[0]} is missing, or its SHA-256 is not the recorded one. Get a new copy")


def _verify(hub: Path, record: Record, dataset: Dataset | None, accelerator: Accelerator, quick: bool) -> str:
    check_hashes(hub / record["name"], record)
    model = load(hub, record["name"])
    for key, value in records.describe_model(model).items():
        if not (math.isclose(value, record[key]) if isinstance(value, float) else value == record[key]):
            raise FoldNetError(f"{key} is {value}, and the record says {record[key]}")
    if dataset is None:
        return f"files and sizes agree; accuracy not measured without --data {record['data']['key']}=SOURCE"
    # A grown model takes a hundred times as long as its origin, and is compared with it image by image instead.
    origin = load(hub, record["grown_from"]) if "grown_from" in record else model
    split, claimed = record["data"]["split"], record["scores"]["top1"]
    if origin is not model:
        ours, theirs = (evaluate(m, dataset, split, accelerator, limit=4 if quick else 100)[0] for m in (model, origin))
        if abs(ours.losses - theirs.losses).max() > 1e-3:
            raise FoldNetError(f"its outputs differ from those of {record['grown_from']}")
    scores = evaluate(origin, dataset, split, accelerator, limit=QUICK_IMAGES if quick else None)[0].summary()
    count = scores["samples"]
    # A sample is held to a 99.9% interval. In full, rounding on another processor may change a few images.
    low, high = (100 * bound for bound in wilson_interval(round(scores["top1"] * count / 100), count, z=3.29))
    if not (low <= claimed <= high if quick else abs(scores["top1"] - claimed) <= 0.05):
        raise FoldNetError(f"top-1 is {scores['top1']:.2f}% on {count:,} images, and the record says {claimed:.2f}%")
    return f"files and sizes agree; top-1 {scores['top1']:.2f}% on {count:,} images (recorded {claimed:.2f}%)"
