"""A checkpoint's record: the facts from which every card and table is written."""

import re
import shlex
from copy import deepcopy
from pathlib import Path, PurePath
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from timm_foldnet.errors import FoldNetError
from timm_foldnet.models.foldnet import FoldNet
from timm_foldnet.models.interface import TimmModel
from timm_foldnet.models.parts import must_be_registered
from timm_foldnet.models.weights import CONFIG, FORMAT_VERSION, WEIGHTS, sha256
from timm_foldnet.run_folder import format1
from timm_foldnet.run_folder.checkpoint import epochs_since_best
from timm_foldnet.run_folder.folder import RunFolder

Record = dict[str, Any]


def describe_model(model: TimmModel) -> Record:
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


def check_hashes(folder: Path, record: Record) -> None:
    actual = hashes(folder)
    if changed := [name for name, digest in record["sha256"].items() if actual.get(name) != digest]:
        raise FoldNetError(f"{folder / changed[0]} is missing, or its SHA-256 is not the recorded one. Get a new copy")


def stages(record: Record) -> list[Record]:
    """How a checkpoint was trained. A stage that does not name its data had the record's."""
    return [{"data": record["data"]["title"]} | stage for stage in record["training"]]


def training_stage(folder: Path) -> Record:
    """How a finished run was trained."""
    run = RunFolder(folder)
    if position := run.unfinished_at():
        raise FoldNetError(f"{folder} is an unfinished run, at {position}. Resume it first")
    settings, history = run.read_settings(), run.read_history()
    best = max(history, key=lambda row: row["eval_top1"])
    return {
        "command": without_paths(settings["command"]),
        "recipe": settings["training"] | {"epochs": len(history) if settings["steps"] else 0},
        "images": settings["train_images"],
        "hardware": settings["hardware"],
        "seconds": round(history[-1]["seconds"]),
        "best_epoch": {"epoch": best["epoch"], "top1": best["eval_top1"], "split": settings["split"]},
    }


def describe_run(folder: Path, model: TimmModel, name: str) -> Record:
    """The record of a user's own finished run."""
    run = RunFolder(folder)
    settings, result = run.read_settings(), run.read_result()
    terms = model.pretrained_cfg.get("license")
    if result is None:  # a folder of format 1 has only the score of the epoch that it kept
        terms = format1.true_license(settings["model"], settings["pretrained"])
        history, side = run.read_history(), max(settings["preprocessing"]["input_size"][1:])
        row = history[-1 - ((settings["training"]["patience"] and epochs_since_best(history, side)) or 0)]
        scores = {key: row[f"eval_{key}"] for key in ("top1", "top5", "loss", "samples")}
        result = {"scores": scores | {"split": settings["split"]}, "calibration": None}
    own_parts = model.own_parts() if isinstance(model, FoldNet) else {}
    return {
        **describe_model(model),
        "name": name,
        "labels": model.pretrained_cfg["label_names"],
        "base_model": model.base_model,
        "blocks_to_register": [part for keyword, part in own_parts.items() if must_be_registered(keyword, part)],
        "data": {
            "title": settings["dataset"],
            "split": result["scores"]["split"],
            "license": terms,
        },
        "scores": {key: value for key, value in result["scores"].items() if key != "per_class"},
        "calibration": result["calibration"],
        "training": [training_stage(folder)],
        "sha256": hashes(folder),
    }


def with_data(command: str, name: str) -> str:
    """A command with the catalogue's name for its data, and without what concerned only the machine that ran it."""
    words, kept = iter(shlex.split(command)), []
    for word in words:
        if word in ("--output", "--threads", "-j", "--data"):
            next(words)
        else:
            kept.append(word)
    return shlex.join([*kept, "--data", name])


def without_paths(command: str) -> str:
    """A command fit to publish: absolute paths, which name users and machines, keep only their last part."""

    def shortened(word: str) -> str:
        match = re.fullmatch(r"(--[\w-]+=)?(local-dir:)?((?:[/~]|\.\./|[A-Za-z]:\\).*)", word, re.DOTALL)
        return f"{match[1] or ''}{PurePath(match[3]).name}" if match else word

    return shlex.join(map(shortened, shlex.split(command)))
