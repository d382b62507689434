"""Planning a complexity study at the size of ImageNet-21k, from invented labels and confusions."""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
from PIL import Image
from scipy import sparse

from timm_foldnet.data.dataset import Dataset, Split
from timm_foldnet.studies.complexity import orders, trials
from timm_foldnet.studies.complexity.design import presets
from timm_foldnet.training.jobs import SharedData

CLASSES, LABELS = 20_000, 14_000_000


def _plan() -> dict[str, Any]:
    random, started = np.random.default_rng(0), time.perf_counter()
    split = Split(
        random.integers(CLASSES, size=LABELS),
        lambda _: Image.new("RGB", (8, 8)),
        "",
        np.zeros((LABELS, 1, 1, 1), np.uint8),
    )
    dataset, folder = Dataset("invented", [str(i) for i in range(CLASSES)], {"train": split}), Path(mkdtemp())
    confusion = sparse.random_array((CLASSES, CLASSES), density=25 / CLASSES, format="csr", rng=random) / 50
    order = [orders.easy_first_order(np.ones(CLASSES, bool), 0, confusion, 2)]
    design = presets()["paper"][1]
    design = trials.settled(replace(design, steps=(*design.steps, CLASSES)), order)
    study = trials.Study(design, SharedData(dataset), order, trials.set_aside(design, dataset))
    planned = study.trials()
    study.claim(folder)
    largest = planned[-1].subset
    assert largest and len(largest.of(dataset).classes) == CLASSES
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    return {
        "classes": CLASSES,
        "labels": LABELS,
        "runs": len(planned),
        "seconds": time.perf_counter() - started,
        "mib": peak,
    }


def measure() -> dict[str, Any]:
    """In a new process, so that its peak memory is this work's."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_plan).result()
