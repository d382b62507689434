"""What each ingredient of the fast recipe buys: short runs without it, scored on held-out training images."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.harness import MODEL, last_metrics, timed
from timm_foldnet.runtime import machine

VARIANTS = {
    "fast": "",
    "fast, another seed": "--seed 1",
    "AdamW in place of Muon": "--opt adamw",
    "full-size images, 1 epoch": "--start-scale 1 --epochs 1",
    "PyTorch's initial weights": "--identity-gain 0 --branch-gain 1",
    "random in place of alternating flips": "--flip random",
    "no decay of biases and norms": "--no-decay-all",
    "no label smoothing": "--smoothing 0",
    "the paper's recipe, 1 epoch": "--recipe paper --epochs 1 --workers 0",
    "1 epoch, plain model": "--epochs 1 --no-optimize",
    "1 epoch, fast path": "--epochs 1",
    "1 epoch, fast path, another seed": "--epochs 1 --seed 1",
}


def measure(data: str, work: Path, jobs: int | None = None) -> list[dict[str, Any]]:
    """One run a core. Finished runs in `work` are not repeated."""

    def run(index: int, name: str) -> dict[str, Any]:
        folder, flags = work / str(index), ["--holdout", "0.1", "--epochs", "2", *VARIANTS[name].split()]
        timed(["train.py", "--model", MODEL, "--data", data, "--output", folder, *flags], OMP_NUM_THREADS="1")
        last = last_metrics(folder)
        return {"variant": name, "flags": " ".join(flags), "top1": last["eval_top1"], "seconds": last["seconds"]}

    with ThreadPoolExecutor(jobs or machine.cores()) as pool:
        return list(pool.map(run, range(len(VARIANTS)), VARIANTS))
