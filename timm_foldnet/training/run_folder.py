"""A run's output folder. The checkpoint is its one source of truth; every other file is written from it."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from timm_foldnet.errors import FoldNetError, brief
from timm_foldnet.files import check_free, check_version, read_json, write_bytes, write_json
from timm_foldnet.models.weights import WEIGHTS
from timm_foldnet.training.recipes import Recipe

FORMAT_VERSION = 1
RUN, CHECKPOINT, METRICS, CURVES = "run.json", "checkpoint.safetensors", "metrics.jsonl", "curves.png"


@dataclass
class State:
    """Where a run stands, apart from its tensors."""

    step: int = 0
    seconds: float = 0.0
    grad_checkpointing: bool = False
    sums: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])  # this epoch's loss, hits and images
    history: list[dict[str, Any]] = field(default_factory=list)  # one row of metrics an epoch
    scaler: dict[str, Any] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)  # the parts of its state that are not tensors


def epochs_since_best(history: list[dict[str, Any]]) -> int:
    """By the evaluation loss. Of equal ones, the first is the best."""
    return max(range(len(history)), key=lambda age: (-history[-1 - age]["eval_loss"], age), default=0)


def kept_row(history: list[dict[str, Any]], patience: int) -> dict[str, Any]:
    """The metrics of the epoch whose weights a run keeps."""
    return history[-1 - (epochs_since_best(history) if patience else 0)]


def stopped_early(history: list[dict[str, Any]], patience: int) -> bool:
    return 0 < patience <= epochs_since_best(history)


@contextmanager
def claimed(folder: Path, config: dict[str, Any]) -> Iterator[None]:
    """Hold the folder for the run with this config. It must be new, empty, or that same run's."""
    check_free(folder, RUN)
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise FoldNetError(f"another run is using {folder}. Wait for it, or choose another --output") from None
    try:
        config = json.loads(json.dumps({"format_version": FORMAT_VERSION, **config}))
        if (folder / CHECKPOINT).exists() or (folder / WEIGHTS).exists():
            _check_same(folder, read_json(folder / RUN, FORMAT_VERSION), config)
        else:  # no work is stored yet
            write_json(folder / RUN, config)
        yield
    finally:
        lock.release()


def _check_same(folder: Path, stored: dict[str, Any], config: dict[str, Any]) -> None:
    stored["training"] = asdict(Recipe()) | stored["training"]  # a setting newer than the run was off
    changes = [
        # The data's entries are counts and digests, which would tell the user nothing.
        "its images, classes or their preprocessing differ" if part == "data" else f"{key} was {before}, now {value}"
        for part in ("model", "training", "data")
        for key, value in config[part].items()
        if (before := stored[part].get(key)) != value
    ]
    changes = list(dict.fromkeys(changes))
    if changes:
        raise FoldNetError(
            f"{folder} holds a different run ({'; '.join(changes[:3])}). To start a new one, choose another --output"
        )
    if not (folder / CHECKPOINT).exists():
        raise FoldNetError(f"{folder} holds a model but no {CHECKPOINT} to resume from. Choose another --output")


def _checksum(tensors: dict[str, Tensor], state: str) -> str:
    checksum = zlib.crc32(state.encode())
    for key in sorted(tensors):
        checksum = zlib.crc32(tensors[key].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return str(checksum)


def write_checkpoint(folder: Path, tensors: dict[str, Tensor], state: State) -> None:
    tensors = {key: value.detach().to("cpu", copy=True).contiguous() for key, value in tensors.items()}
    text = json.dumps(asdict(state))
    metadata = {"format_version": str(FORMAT_VERSION), "state": text, "crc32": _checksum(tensors, text)}
    write_bytes(folder / CHECKPOINT, save(tensors, metadata))


def read_checkpoint(folder: Path) -> tuple[dict[str, Tensor], State]:
    path = folder / CHECKPOINT
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            check_version(path, int(metadata["format_version"]), FORMAT_VERSION)
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 (not a dict)
        if _checksum(tensors, metadata["state"]) != metadata["crc32"]:
            raise ValueError("its checksum is wrong")
        return tensors, State(**json.loads(metadata["state"]))
    except (SafetensorError, KeyError, ValueError) as error:
        raise FoldNetError(f"{path} is damaged ({brief(error)}). Restore a copy, or choose another --output") from error


def write_metrics(folder: Path, history: list[dict[str, Any]]) -> None:
    write_bytes(folder / METRICS, "".join(json.dumps(row) + "\n" for row in history).encode())
