"""What the benchmarks share: interleaved timing, a description of the machine, and where results go."""

import json
import multiprocessing
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from timm_foldnet.runtime.machine import cores, processor

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results"
MODEL = "foldnet2_h64_n16"  # for whole commands
SETTLE_SECONDS = 0.05  # for the threads of the contender before to stop spinning
Work = Callable[[], Any]


def seconds(work: Work, repeats: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / repeats


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def in_new_process[T](function: Callable[..., T], *arguments: Any) -> T:
    # A child of the fork server starts small. On Linux a spawned one would inherit this process's peak memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def timed(command: list[Any], **env: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *map(str, command)], cwd=ROOT, env=os.environ | env, check=True)
    return time.perf_counter() - started


def race(contenders: dict[str, Work], rounds: int = 5, round_seconds: float = 0.15) -> dict[str, list[float]]:
    """Seconds a call in each round. The contenders take turns, to share the machine's noise. Warm them first."""
    repeats = {name: max(1, round(round_seconds / seconds(work))) for name, work in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            time.sleep(SETTLE_SECONDS)
            if repeats[name] > 1:
                work()  # wakes its threads
            times[name].append(seconds(work, repeats[name]))
    return times


def ratio(slow: list[float], fast: list[float]) -> dict[str, float]:
    """The median ratio over the rounds, and its range."""
    ratios = [a / b for a, b in zip(slow, fast, strict=True)]
    return {"median": statistics.median(ratios), "low": min(ratios), "high": max(ratios)}


def milliseconds(times: list[float]) -> float:
    return 1000 * statistics.median(times)


def machine() -> dict[str, Any]:
    return {
        "processor": processor(),
        "cores": cores(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "python": platform.python_version(),
        **{name: version(name) for name in ("torch", "timm", "numba", "onnxruntime", "openvino") if find_spec(name)},
    }


def save(name: str, rows: Any) -> None:
    RESULTS.mkdir(exist_ok=True)
    content = {"format_version": 1, "machine": machine(), "rows": rows}
    (RESULTS / f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")


def load(name: str) -> Any:
    path = RESULTS / f"{name}.json"
    return json.loads(path.read_text())["rows"] if path.exists() else None


def last_metrics(run: Path) -> dict[str, Any]:
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
