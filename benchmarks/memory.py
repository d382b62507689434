"""The peak memory of a process that trains, with and without `set_grad_checkpointing()`, and the cost in time."""

import resource
import sys
from dataclasses import replace
from typing import Any

import psutil
import torch

from benchmarks.harness import Work, in_new_process, race, ratio, seconds
from benchmarks.steps import Case, precisions
from timm_foldnet import FoldNet, optimize

CASE = Case(128, 60, (64, 64), batch=32, fold=3)


def build(case: Case, path: str) -> FoldNet:
    torch.manual_seed(0)
    model = FoldNet(case.fold, case.dim, case.depth, num_classes=200)
    return optimize(model) if path == "fast" else model


def stepper(model: FoldNet, case: Case, precision: str, checkpointing: bool) -> Work:
    images = torch.randn(case.batch, 3, *case.size).contiguous(memory_format=torch.channels_last)
    model.set_grad_checkpointing(checkpointing)

    def step() -> None:
        with torch.autocast("cpu", enabled=precision == "bf16"):
            loss = model(images).float().square().mean()
        loss.backward()

    return step


def _resident_mib(case: Case, path: str, precision: str, checkpointing: bool) -> dict[str, float]:
    """In a new process: its memory after a tiny step has loaded every library, and its peak in two steps."""
    model = build(case, path)
    stepper(model, replace(case, batch=2, size=(8, 8)), precision, checkpointing)()
    before = psutil.Process().memory_info().rss
    seconds(stepper(model, case, precision, checkpointing), 2)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"before": before / 2**20, "peak": peak / 2**20}


def settings() -> list[tuple[str, str]]:
    return [*(("fast", precision) for precision in precisions()), ("plain", "fp32")]


def peaks() -> list[dict[str, Any]]:
    cases = [(CASE, *setting) for setting in settings()] + [(replace(CASE, depth=16), "fast", "fp32")]
    rows = []
    for case, path, precision in cases:
        mib = {
            name: in_new_process(_resident_mib, case, path, precision, name == "with") for name in ("with", "without")
        }
        rows.append({"case": str(case), "path": path, "precision": precision, "mib": mib})
        print(rows[-1], flush=True)
    return rows


def time_cost() -> list[dict[str, Any]]:
    case, rows = replace(CASE, depth=8), []
    for path, precision in settings():
        steps = {name: stepper(build(case, path), case, precision, name == "with") for name in ("with", "without")}
        for step in steps.values():
            seconds(step)
        times = race(steps, rounds=3)
        slowdown = ratio(times["with"], times["without"])
        rows.append({"case": str(case), "path": path, "precision": precision, "slowdown": slowdown})
    return rows
