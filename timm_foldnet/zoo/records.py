"""A checkpoint's record: the facts from which every card and table is written."""

import json
import re
import shlex
from copy import deepcopy
from pathlib import Path, PurePath
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from timm_foldnet.errors import FoldNetError
from timm_foldnet.files import read_json
from timm_foldnet.models.weights import CONFIG, FORMAT_VERSION, WEIGHTS, sha256
from timm_foldnet.training import run_folder

Record = dict[str, Any]


def describe_model(model: Any) -> Record:
    size = list(model.pretrained_cfg["input_size"])
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        deepcopy(model).to("meta").eval()(torch.zeros(1, *size, device="meta"))
    return {
        "format_version": FORMAT_VERSION,
        "architecture": model.pretrained_cfg["architecture"],
        "input_size": size,
        "classes": model.num_classes,
        "parameters": sum(p.numel() for p in model.parameters()),
        "flops": counter.get_total_flops(),
        "incoherence": model.pretrained_cfg.get("incoherence"),
    }


def hashes(folder: Path) -> dict[str, str]:
    return {name: sha256(folder / name) for name in (CONFIG, WEIGHTS) if (folder / name).is_file()}


def read_run(folder: Path) -> tuple[Record, Record]:
    """How a finished run was trained, and the metrics of the epoch that it kept."""
    run = read_json(folder / run_folder.RUN, run_folder.FORMAT_VERSION)
    rows = [json.loads(line) for line in (folder / run_folder.METRICS).read_bytes().splitlines()]
    patience = run["training"].get("patience", 0)
    if len(rows) < run["training"]["epochs"] and not run_folder.stopped_early(rows, patience):
        raise FoldNetError(f"{folder} has finished {len(rows)} of {run['training']['epochs']} epochs. Resume it first")
    training = {
        "command": without_paths(run["command"]),
        "recipe": run["training"] | {"epochs": len(rows)},
        "images": run["data"]["training images"],
        "hardware": run["hardware"],
        "seconds": round(rows[-1]["seconds"]),
    }
    return training, {**run_folder.kept_row(rows, patience), "dataset": run["dataset"], "split": run["split"]}


def describe_run(folder: Path, model: Any, name: str) -> Record:
    """The record of a user's own run."""
    training, last = read_run(folder)
    return {
        **describe_model(model),
        "name": name,
        "data": {"title": last["dataset"], "split": last["split"]},
        "scores": {key: last[f"eval_{key}"] for key in ("top1", "top5", "loss", "samples")},
        "training": [training],
        "sha256": hashes(folder),
    }


def without_paths(command: str) -> str:
    """A command fit to publish: absolute paths, which name users and machines, keep only their last part."""

    def shortened(word: str) -> str:
        match = re.fullmatch(r"(--[\w-]+=)?(local-dir:)?((?:[/~]|\.\./|[A-Za-z]:\\).*)", word, re.DOTALL)
        return f"{match[1] or ''}{PurePath(match[3]).name}" if match else word

    return shlex.join(map(shortened, shlex.split(command)))
