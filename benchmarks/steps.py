"""One training step: FoldNet's fast path against ConvMixer, which has the same layers."""

import os
import sys
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from timm.models import ConvMixer

from benchmarks import peak
from benchmarks.harness import Work, in_new_process, milliseconds, race, ratio, seconds, threads
from timm_foldnet import FoldNet, optimize
from timm_foldnet.fast.replay import Replay
from timm_foldnet.runtime.allocator import keep_freed_memory
from timm_foldnet.runtime.machine import has_fast_bf16

FLOOR = "multiply-adds alone"
QUICK_SECONDS = 0.02


@dataclass(frozen=True)
class Case:
    dim: int
    depth: int
    size: tuple[int, int] = (32, 32)
    batch: int = 64
    kernel: int = 5
    fold: int = 2

    @property
    def multiply_adds(self) -> int:
        """Of the layers, in one forward pass."""
        pixels = self.batch * (self.size[0] // 2) * (self.size[1] // 2)
        return pixels * self.depth * self.dim * (self.dim + self.kernel**2)

    def __str__(self) -> str:
        kernel = "" if self.kernel == 5 else f", kernel {self.kernel}"
        return f"h{self.dim} n{self.depth}, {self.size[0]}x{self.size[1]}, batch {self.batch}{kernel}"


# Time is proportional to depth, so the slow cases are shallow.
# The kernels were tuned on h64, h128 and h256 with a 5x5 filter and square images.
TRAINING = (
    Case(64, 16),
    Case(128, 4, (64, 64), 32),
    Case(256, 4),
    Case(96, 4, (40, 56)),
    Case(200, 4),
    Case(64, 4, kernel=7),
    Case(64, 8, batch=16),
    Case(64, 4, batch=256),
)
GPU = (Case(256, 16, batch=512), Case(640, 16, (64, 64), 128, fold=3))


def build(case: Case, setting: str, device: str) -> tuple[Any, torch.Tensor]:
    """A model and its input. `setting` has the word ours, or some of channels-last and compiled for the peer."""
    torch.manual_seed(0)
    images = torch.randn(case.batch, 3, *case.size, device=device)
    sizes: dict[str, Any] = {"dim": case.dim, "depth": case.depth, "kernel_size": case.kernel, "patch_size": 2}
    if "ours" in setting:
        return optimize(FoldNet(case.fold, **sizes, num_classes=10).to(device)), images
    layout = torch.channels_last if "channels-last" in setting else torch.contiguous_format
    model: Any = ConvMixer(**sizes, num_classes=10).to(device, memory_format=layout)  # type: ignore[call-overload]
    if "compiled" in setting:
        for part in (model.stem, *model.blocks):  # the blocks share one compilation
            part.compile(dynamic=False)
    return model, images.contiguous(memory_format=layout)


def training_step(case: Case, setting: str, device: str = "cpu", optimizer_threads: int | None = None) -> Work:
    model, images = build(case, setting, device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    labels = torch.randint(10, (case.batch,), device=device)

    replay = Replay(model)

    def both_ways(images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, "bf16" in setting):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        return loss.detach()

    def step() -> None:
        replay(both_ways, images) if "graphed" in setting else both_ways(images)
        with threads(optimizer_threads) if optimizer_threads else nullcontext():
            optimizer.step()
        optimizer.zero_grad()

    return step


def compare(case: Case, ours: dict[str, Work], peers: dict[str, Work], multiply_adds: int = 0) -> dict[str, Any]:
    """Try every setting of the peer, then race its best two against ours, and against so many bare `multiply_adds`."""
    everyone, first = ours | peers, next(iter(ours))
    if multiply_adds:
        everyone[FLOOR], probed = peak.probe(first.split()[0])
    warm_up = {name: seconds(work) for name, work in everyone.items()}
    trial = {name: min(times) for name, times in race(peers, rounds=1, round_seconds=0.1).items()}
    finalists = sorted(trial, key=trial.__getitem__)[:2]
    racing = {name: work for name, work in everyone.items() if name in finalists or name not in peers}
    # The host's speed changes within a second, so quick calls take more and shorter turns.
    times = race(racing, 15, 0.03) if trial[finalists[0]] < QUICK_SECONDS else race(racing)
    if multiply_adds:
        times[FLOOR] = [time * multiply_adds / probed for time in times[FLOOR]]
    best = min(finalists, key=lambda name: milliseconds(times[name]))
    speedup = ratio(times[best], times[first])
    row = {
        "case": str(case),
        "sizes": asdict(case),
        "setting": first,
        "peer": best,
        "speedup": speedup,
        "ms": {name: 1000 * time for name, time in trial.items()}
        | {name: milliseconds(t) for name, t in times.items()},
        "first_call_seconds": warm_up,
    }
    print(f"{case}: {first} is {speedup['median']:.2f}x {best}, in {milliseconds(times[first]):.3g} ms", flush=True)
    torch.compiler.reset()
    return row


def precisions() -> tuple[str, ...]:
    return ("bf16", "fp32") if has_fast_bf16() else ("fp32",)


LAYOUTS = ("", " channels-last", " channels-last compiled")  # the compiler picks channels-last by itself


def training(cases: tuple[Case, ...] = TRAINING, device: str = "cpu") -> list[dict[str, Any]]:
    def steps(case: Case, *kinds: str) -> dict[str, Work]:
        types = ("bf16",) if device == "cuda" else ("bf16", "fp32")  # float32 is never the faster on a GPU
        return {p + kind: training_step(case, p + kind, device) for p in types for kind in kinds}

    if device == "cuda":  # train.py replays a CUDA graph, so the peer may too
        peers = *LAYOUTS, f"{LAYOUTS[-1]} graphed"
        return [compare(case, steps(case, " ours graphed", " ours"), steps(case, *peers)) for case in cases]
    # Each convolution has a product for its output, one for its input's gradient, and one for its weights'.
    return [compare(case, steps(case, " ours"), steps(case, *LAYOUTS), 3 * case.multiply_adds) for case in cases]


def _training_with_kept_memory() -> list[dict[str, Any]]:
    keep_freed_memory()
    return training(TRAINING[:3])


def training_with_kept_memory() -> list[dict[str, Any]]:
    """With our commands' setting of the allocator, which helps the peer. It cannot be undone, hence the process."""
    return in_new_process(_training_with_kept_memory)


def contention(case: Case = TRAINING[0]) -> list[dict[str, Any]]:
    """A step on two threads beside one busy process, against the same step alone. All share two cores.

    Fused AdamW makes its threads meet once for each parameter, so it is also tried on one thread.
    """
    allowed, rows = psutil.Process().cpu_affinity(), []
    _set_affinity(allowed[:2])
    busy = psutil.Popen([sys.executable, "-c", "while True: pass"])
    try:
        for count in (1, 2):
            step, idle, beside = training_step(case, f"{precisions()[0]} ours", optimizer_threads=count), [], []
            with threads(2):
                seconds(step, 2)
                for _ in range(5):
                    busy.suspend()
                    idle.append(seconds(step, 10))
                    busy.resume()
                    beside.append(seconds(step, 10))
            ms = {"idle": milliseconds(idle), "busy": milliseconds(beside)}
            rows.append({"case": str(case), "optimizer_threads": count, "ms": ms, "slowdown": ratio(beside, idle)})
    finally:
        busy.kill()
        _set_affinity(allowed)
    return rows


def _set_affinity(cores: list[int]) -> None:
    for thread in psutil.Process().threads():
        os.sched_setaffinity(thread.id, cores)
