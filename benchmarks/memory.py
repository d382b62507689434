"""Peak activation memory of a training step with and without `set_grad_checkpointing()`, and its cost in time."""

from itertools import accumulate
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.harness import race, ratio, seconds
from timm_foldnet import FoldNet, optimize
from timm_foldnet.runtime.machine import has_fast_bf16

BATCH, SIZE = 4, 64


def peak_bytes(work: Any) -> int:
    """The most that PyTorch's allocator holds during `work`, above what it held before."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]  # type: ignore[union-attr]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def stepper(model: Any, checkpointing: bool, bf16: bool) -> Any:
    images = torch.randn(BATCH, 3, SIZE, SIZE).contiguous(memory_format=torch.channels_last)

    def step() -> None:
        model.set_grad_checkpointing(checkpointing)
        with torch.autocast("cpu", enabled=bf16):
            loss = model(images).float().square().mean()
        loss.backward()  # gradients are kept from the first call, so they are not counted as activations

    return step


def flagship() -> list[dict[str, Any]]:
    rows = []
    for path, bf16 in (("fast", has_fast_bf16()), ("fast", False), ("plain", False)):
        model = FoldNet(3, 640, 60, num_classes=200)
        model = optimize(model) if path == "fast" else model
        steps = {"without": stepper(model, False, bf16), "with": stepper(model, True, bf16)}
        for step in steps.values():
            seconds(step)
        times = race(steps, rounds=3)
        peaks = {name: peak_bytes(step) / 2**20 for name, step in steps.items()}
        rows.append({"path": path, "bf16": bf16, "mib": peaks, "time": ratio(times["with"], times["without"])})
        print(rows[-1], flush=True)
    return rows


def by_depth() -> list[dict[str, Any]]:
    rows = []
    for depth in (16, 60, 160):
        model = optimize(FoldNet(3, 128, depth, num_classes=200))
        steps = {"without": stepper(model, False, False), "with": stepper(model, True, False)}
        steps["with"]()
        rows.append({"depth": depth, "mib": {name: peak_bytes(step) / 2**20 for name, step in steps.items()}})
    return rows


def measure() -> dict[str, Any]:
    return {"flagship": flagship(), "by_depth": by_depth()}
