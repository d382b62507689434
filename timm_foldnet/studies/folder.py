"""A study's folder: its design, one result a run, and the run folders. Reports need only the first two."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from timm_foldnet.data import symmetry
from timm_foldnet.data.dataset import Dataset
from timm_foldnet.data.identity import content_digest
from timm_foldnet.data.loading import Loader
from timm_foldnet.data.preprocessing import Preprocessing
from timm_foldnet.data.splits import Subset
from timm_foldnet.errors import FoldNetError, brief
from timm_foldnet.files import check_version, claimed, read_json, write_bytes, write_json
from timm_foldnet.options import flag
from timm_foldnet.training.recipes import RECIPES

FORMAT_VERSION = 1
STUDY, RESULTS, PACKED, RUNS = "study.json", "results", "results.jsonl", "runs"
FINISHED, DIVERGED, FAILED, NOT_RUN = "finished", "diverged", "failed", "not run"
# A folder that stores no defaults was begun before these settings existed. Its further runs must match its first.
EARLIER_DEFAULTS = {"crop_scale": 1.0, "crop_mode": "center", "precise_bn": False}
Result = dict[str, Any]


def identity(dataset: Dataset) -> dict[str, str]:
    """Tells datasets apart by their content, which holds when the files move to another machine."""
    digest = hashlib.sha256("\0".join(dataset.classes).encode())
    for _, split in sorted(dataset.splits.items()):
        digest.update(np.ascontiguousarray(split.labels).data)
        for row in range(0, len(split.labels), len(split.labels) // 32 + 1):
            digest.update(split.image(row).tobytes())
    return {"name": dataset.name, "digest": digest.hexdigest()[:16]}


def locked(folder: Path) -> AbstractContextManager[None]:
    """Hold this to write the folder's own files. Shards that share it may start or end together."""
    return claimed(folder, STUDY, wait=True)


def claim(folder: Path, kind: str, dataset: Dataset, fixed: dict[str, Any], grid: dict[str, Any]) -> None:
    """Start the study, or check that the folder holds this one. The `grid` may change between calls; `fixed` not."""
    data = identity(dataset) | {"images": content_digest(dataset)}
    study = json.loads(json.dumps({"kind": kind, "data": data, "fixed": fixed, "grid": grid}))
    with locked(folder):
        flip = "none" if dataset.mirror is False else RECIPES[fixed["recipe"]].flip
        if any((folder / RUNS).glob("*/checkpoint.*")) or any(r["status"] != FAILED for r in results(folder).values()):
            _check_same(folder, study, "To start a new one, choose another --output")
            defaults = read_study(folder).get("defaults") or EARLIER_DEFAULTS | {"flip": flip}
        else:  # it is decided here, so that all runs are augmented alike
            decided = fixed["recipe"] == "paper" or "flip" in fixed["overrides"] or dataset.mirror is not None
            defaults = {"flip": flip if decided or _can_mirror(dataset) else "none"}
        write_json(folder / STUDY, {"format_version": FORMAT_VERSION, **study, "defaults": defaults})
    (folder / RESULTS).mkdir(exist_ok=True)


def _can_mirror(dataset: Dataset) -> bool:
    small = Preprocessing((3, symmetry.SIDE, symmetry.SIDE), "bicubic", 1.0, "squash", (0.0,) * 3, (1.0,) * 3)
    return symmetry.can_mirror(Loader(Subset.whole(dataset, "train"), small, torch.device("cpu"), 0, stream=True))


def read_study(folder: Path) -> dict[str, Any]:
    if not (folder / STUDY).is_file():
        raise FoldNetError(f"{folder} has no {STUDY}. Give the --output folder of a study")
    return read_json(folder / STUDY, FORMAT_VERSION)


def _check_same(folder: Path, study: dict[str, Any], advice: str) -> None:
    stored = read_study(folder)
    ours, theirs = ({"kind": s["kind"], "the data": s["data"]["digest"], **s["fixed"]} for s in (study, stored))
    if all("images" in s["data"] for s in (study, stored)):  # the digest alone is of a sample
        ours["the data"], theirs["the data"] = study["data"]["images"], stored["data"]["images"]
    if all("defaults" in s for s in (study, stored)):
        ours["defaults"], theirs["defaults"] = study["defaults"], stored["defaults"]
    for name in sorted({*ours["overrides"], *theirs["overrides"]}):
        for settings in (ours, theirs):
            settings[flag(name)] = settings["overrides"].get(name, "unset")
    if changed := [key for key in theirs if key in ours and key != "overrides" and ours[key] != theirs[key]]:
        key = changed[0]
        change = "its data differs" if key == "the data" else f"it has {key} {theirs[key]}, not {ours[key]}"
        raise FoldNetError(f"{folder} holds a different study: {change}. {advice}")


def read_result(folder: Path, name: str) -> Result:
    try:
        return read_json(folder / RESULTS / f"{name}.json", FORMAT_VERSION)
    except FileNotFoundError:
        return _packed(folder).get(name, {"status": NOT_RUN})


def _packed(folder: Path) -> dict[str, Result]:
    path = (folder / PACKED).absolute()
    if not path.exists():
        return {}
    status = path.stat()
    return _read_packed(path, (status.st_ino, status.st_mtime_ns, status.st_size))


@lru_cache(maxsize=4)
def _read_packed(path: Path, version_of_file: tuple[int, ...]) -> dict[str, Result]:
    found = {}
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            result = json.loads(line)
            name, version = result["run"], result["format_version"]
            if Path(name).name != name:  # it becomes a file's name when shards are collected
                raise ValueError(f"{name!r} is no name of a run")
        except (ValueError, TypeError, KeyError) as error:
            raise FoldNetError(
                f"{path} is damaged at line {number} ({brief(error)}). Restore it from a copy"
            ) from error
        check_version(path, version, FORMAT_VERSION)
        found[name] = {key: value for key, value in result.items() if key != "run"}
    return found


def pack(folder: Path) -> None:
    """Move the settled results into one file, a line each. Runs write a file each, so that they need no lock."""
    with locked(folder):
        settled = {name: result for name, result in results(folder).items() if is_settled(result)}
        lines = (json.dumps({"run": name, **result}, separators=(",", ":")) + "\n" for name, result in settled.items())
        write_bytes(folder / PACKED, "".join(lines).encode())
        for name in settled:
            (folder / RESULTS / f"{name}.json").unlink(missing_ok=True)


def write_result(folder: Path, name: str, result: Result) -> None:
    (folder / RESULTS).mkdir(exist_ok=True)
    write_json(folder / RESULTS / f"{name}.json", {**result, "format_version": FORMAT_VERSION})


def results(folder: Path) -> dict[str, Result]:
    names = {path.stem for path in (folder / RESULTS).glob("[!.]*.json")} | _packed(folder).keys()
    return {name: read_result(folder, name) for name in sorted(names)}


def top1(result: Result) -> float:
    """A finished run's score: that of its saved model. An older result has only the rows of its epochs."""
    if "top1" in result:
        return result["top1"]
    stopped_early = result.get("training", {}).get("patience")
    return (min(result["history"], key=lambda row: row["eval_loss"]) if stopped_early else result["history"][-1])[
        "eval_top1"
    ]


def curve(result: Result) -> list[float]:
    """A finished run's top-1 after each epoch."""
    return [row["eval_top1"] for row in result["history"]]


def is_settled(result: Result) -> bool:
    """A run that diverged would do so again. One that failed, say for want of memory, is tried again."""
    return result["status"] in (FINISHED, DIVERGED)


def collect(folder: Path, others: Sequence[Path]) -> None:
    """Copy in the results of the same study from other folders. A settled result is never replaced."""
    study = read_study(folder)
    for other in others:
        _check_same(other, study, f"Collect only shards of the study in {folder}")
    for other in others:
        for name, result in results(other).items():
            if not is_settled(read_result(folder, name)):
                write_result(folder, name, result)
