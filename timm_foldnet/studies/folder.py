"""A study's folder: its design, one result a run, and the run folders. Reports need only the first two."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from timm_foldnet.data.dataset import Dataset
from timm_foldnet.errors import FoldNetError
from timm_foldnet.files import check_free, read_json, write_json
from timm_foldnet.training.recipes import flag

FORMAT_VERSION = 1
STUDY, RESULTS, RUNS = "study.json", "results", "runs"
FINISHED, DIVERGED, FAILED, NOT_RUN = "finished", "diverged", "failed", "not run"
Result = dict[str, Any]


def identity(dataset: Dataset) -> dict[str, str]:
    """Tells datasets apart by their content, which holds when the files move to another machine."""
    digest = hashlib.sha256("\0".join(dataset.classes).encode())
    for _, split in sorted(dataset.splits.items()):
        digest.update(np.ascontiguousarray(split.labels).data)
        for row in range(0, len(split.labels), len(split.labels) // 32 + 1):
            digest.update(split.image(row).tobytes())
    return {"name": dataset.name, "digest": digest.hexdigest()[:16]}


def locked(folder: Path) -> AbstractContextManager[Any]:
    """Hold this to write the folder's own files. Shards that share it may start or end together."""
    return FileLock(folder / ".lock")


def claim(folder: Path, kind: str, data: dict[str, str], fixed: dict[str, Any], grid: dict[str, Any]) -> None:
    """Start the study, or check that the folder holds this one. The `grid` may change between calls; `fixed` not."""
    study = json.loads(json.dumps({"kind": kind, "data": data, "fixed": fixed, "grid": grid}))
    check_free(folder, STUDY)
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        if any((folder / RUNS).glob("*/*.safetensors")) or any(r["status"] != FAILED for r in results(folder).values()):
            _check_same(folder, study, "To start a new one, choose another --output")
        write_json(folder / STUDY, {"format_version": FORMAT_VERSION, **study})
    (folder / RESULTS).mkdir(exist_ok=True)


def read_study(folder: Path) -> dict[str, Any]:
    if not (folder / STUDY).is_file():
        raise FoldNetError(f"{folder} has no {STUDY}. Give the --output folder of a study")
    return read_json(folder / STUDY, FORMAT_VERSION)


def _check_same(folder: Path, study: dict[str, Any], advice: str) -> None:
    stored = read_study(folder)
    ours, theirs = ({"kind": s["kind"], "the data": s["data"]["digest"], **s["fixed"]} for s in (study, stored))
    for name in sorted({*ours["overrides"], *theirs["overrides"]}):
        for settings in (ours, theirs):
            settings[flag(name)] = settings["overrides"].get(name, "unset")
    if changed := [key for key in theirs if key in ours and key != "overrides" and ours[key] != theirs[key]]:
        key = changed[0]
        change = "its data differs" if key == "the data" else f"it has {key} {theirs[key]}, not {ours[key]}"
        raise FoldNetError(f"{folder} holds a different study: {change}. {advice}")


def read_result(folder: Path, name: str) -> Result:
    path = folder / RESULTS / f"{name}.json"
    return read_json(path, FORMAT_VERSION) if path.exists() else {"status": NOT_RUN}


def write_result(folder: Path, name: str, result: Result) -> None:
    (folder / RESULTS).mkdir(exist_ok=True)
    write_json(folder / RESULTS / f"{name}.json", {**result, "format_version": FORMAT_VERSION})


def results(folder: Path) -> dict[str, Result]:
    return {path.stem: read_result(folder, path.stem) for path in sorted((folder / RESULTS).glob("[!.]*.json"))}


def top1(result: Result) -> float:
    """A finished run's score: its last epoch's, unless it was scored apart."""
    return result.get("top1", result["history"][-1]["eval_top1"])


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
