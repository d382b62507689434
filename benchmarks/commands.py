"""Whole commands: the time to 85% on CIFAR-10, the share of a step that data takes, and the cost of the import."""

import csv
import math
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.harness import MODEL, ROOT, last_metrics, timed
from timm_foldnet import optimize
from timm_foldnet.data.sources import open_dataset
from timm_foldnet.runtime import machine
from timm_foldnet.training.batches import Batches
from timm_foldnet.training.learner import Learner
from timm_foldnet.training.options import TrainOptions
from timm_foldnet.training.run import open_trainer

TARGET = 85.0
GOAL = 6  # timm's script is given this many times our wall time


def ours(data: str, work: Path) -> dict[str, Any]:
    """From nothing: the images are decoded and the kernels compiled within the time."""
    work.mkdir(parents=True)
    caches = {name: str(work / name) for name in ("FOLDNET_CACHE", "NUMBA_CACHE_DIR", "HF_DATASETS_CACHE")}
    command = ["-m", "accelerate.commands.launch", "train.py", "--model", MODEL, "--data", data]
    wall = timed([*command, "--output", work / "run"], **caches)
    last = last_metrics(work / "run")
    return {"epochs": last["epoch"], "seconds": wall, "top1": last["eval_top1"]}


def write_images(data: str, folder: Path, limit: int | None = None) -> Path:
    dataset = open_dataset(data)
    for name, split in dataset.splits.items():
        for row in range(0, len(split.labels), 1 if limit is None else len(dataset.splits["train"].labels) // limit):
            parent = folder / name / dataset.classes[split.labels[row]]
            parent.mkdir(parents=True, exist_ok=True)
            split.image(row).save(parent / f"{row}.png")
    return folder


def peer(data: str, work: Path, script: Path, budget: float) -> dict[str, Any]:
    """timm's train.py on the plain model, at its faster precision, with the paper's recipe shortened to the budget."""
    flags = (
        f"--model {MODEL} --device-modules timm_foldnet --device cpu --num-classes 10 --val-split test --channels-last "
        "--batch-size 256 --opt adamw --lr 0.01 --weight-decay 0.1 --sched cosine --sched-on-updates --warmup-epochs 1 "
        "--warmup-lr 1e-5 --aa rand-m9-n2 --scale 1 1 --ratio 1 1 --color-jitter 0 --smoothing 0 --workers 1"
    )
    # Our fast path keeps freed memory in the allocator. The peer gets the same advantage.
    allocator = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
    sample, rates = write_images(data, work / "sample", 2000), {}
    for precision in ("", " --amp --amp-dtype bfloat16")[: 1 + machine.has_fast_bf16()]:
        pilot = [*(flags + precision).split(), "--epochs", "1", "--log-interval", "1", "--data-dir", str(sample)]
        command = [sys.executable, str(script), *pilot, "--output", str(work / "pilot")]
        log = subprocess.run(command, env=os.environ | allocator, check=True, capture_output=True, text=True).stderr
        rates[precision] = statistics.median(map(float, re.findall(r"Train:.*?s, +([\d.]+)/s", log)[2:]))
    flags += max(rates, key=rates.__getitem__)
    epochs = math.ceil(budget * max(rates.values()) / 50_000)
    places = ["--data-dir", write_images(data, work / "images"), "--output", work, "--experiment", "run"]
    wall = timed([script, *flags.split(), "--epochs", epochs, *places], **allocator)
    with (work / "run" / "summary.csv").open() as summary:
        best = max(float(row["eval_top1"]) for row in csv.DictReader(summary))
    return {"epochs": epochs, "seconds": wall, "top1": best, "flags": flags, "pilot_images_per_second": rates}


def time_to_accuracy(data: str, work: Path, script: Path) -> dict[str, Any]:
    first = ours(data, work / "ours")
    print(first, flush=True)
    return {"ours": first, "timm": peer(data, work / "timm", script, GOAL * first["seconds"])}


def data_share(data: str) -> list[dict[str, Any]]:
    """The time that the loop waits for a batch, as a share of the whole step, at each size of the schedule."""
    rows = []
    for name, done in (("fast", 0.0), ("fast", 0.9), ("paper", 0.0)):
        with open_trainer(TrainOptions(MODEL, data, recipe=name), fresh=True) as trainer:
            recipe = trainer.settings.recipe
            learner = Learner(optimize(trainer.model), trainer.task, recipe, trainer.runtime)
            stream = Batches(trainer.data.train, trainer.size, recipe, 0).starting_at(
                int(done * trainer.settings.steps)
            )
            waits, steps = [], []
            for step in range(30):
                started = time.perf_counter()
                batch = next(stream)
                waits.append(time.perf_counter() - started)
                learner.step(step, 0.1, iter([batch]))
                steps.append(time.perf_counter() - started)
        wait, whole = statistics.mean(waits[10:]), statistics.mean(steps[10:])
        rows.append({"recipe": name, "side": batch.images.shape[-1], "step_ms": 1000 * whole, "share": wait / whole})
    return rows


def import_cost() -> list[float]:
    code = "import time, timm; t = time.perf_counter(); import timm_foldnet; print(time.perf_counter() - t)"
    return [float(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)) for _ in range(3)]
