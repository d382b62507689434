"""The checkpoint: a run's tensors and its State in one safetensors file, with a checksum."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from timm_foldnet.errors import FoldNetError, brief
from timm_foldnet.files import check_version, write_bytes

FORMAT_VERSION = 1
History = list[dict[str, Any]]  # one row of metrics for each epoch


@dataclass
class State:
    """Where a run stands, apart from its tensors."""

    step: int = 0
    seconds: float = 0.0
    grad_checkpointing: bool = False
    sums: list[float] = field(default_factory=lambda: [0.0, 0.0, 0.0])  # this epoch's loss, hits and images
    history: History = field(default_factory=list)
    scaler: dict[str, Any] = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)  # the parts of its state that are not tensors


def epochs_since_best(history: History, side: int) -> int | None:
    """By validation loss, among the epochs at the image `side` that the model is saved for. None before the first."""
    losses = [row["eval_loss"] for row in history if row["img_size"] == side]
    return len(losses) - 1 - losses.index(min(losses)) if losses else None


def stopped_early(history: History, side: int, patience: int) -> bool:
    return 0 < patience <= (epochs_since_best(history, side) or 0)


def _checksum(tensors: dict[str, Tensor], state: str) -> str:
    checksum = zlib.crc32(state.encode())
    for key in sorted(tensors):
        checksum = zlib.crc32(tensors[key].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return str(checksum)


def write_checkpoint(path: Path, tensors: dict[str, Tensor], state: State) -> None:
    tensors = {key: value.detach().to("cpu", copy=True).contiguous() for key, value in tensors.items()}
    text = json.dumps(asdict(state))
    metadata = {"format_version": str(FORMAT_VERSION), "state": text, "crc32": _checksum(tensors, text)}
    write_bytes(path, save(tensors, metadata))


@contextmanager
def _opened(path: Path) -> Iterator[safe_open]:
    try:
        with safe_open(path, "pt") as file:
            check_version(path, int((file.metadata() or {})["format_version"]), FORMAT_VERSION)
            yield file
    except (SafetensorError, KeyError, ValueError) as error:
        raise FoldNetError(f"{path} is damaged ({brief(error)}). Restore a copy, or choose another --output") from error


def read_state(path: Path) -> State:
    with _opened(path) as file:
        return State(**json.loads(file.metadata()["state"]))


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], State]:
    with _opened(path) as file:
        tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 (not a dict)
        metadata = file.metadata()
        if _checksum(tensors, metadata["state"]) != metadata["crc32"]:
            raise ValueError("its checksum is wrong")
        return tensors, State(**json.loads(metadata["state"]))
