"""Fine-tuning a grown model against training the same model from scratch, for the same steps on the same images."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import last_metrics, timed
from timm_foldnet import grow
from timm_foldnet.data.cache import Streamed
from timm_foldnet.data.dataset import array_split
from timm_foldnet.data.prepared import prepare
from timm_foldnet.data.sources import open_dataset
from timm_foldnet.inference.trained import model_preprocessing
from timm_foldnet.models import storage

ORIGIN = "foldnet3_h128_n16.tin"
# Training images, test images and batch. The task is CIFAR-10, which the origin has not seen.
CASES = {"foldnet3_h256_n32": (3200, 1000, 32), "foldnet3_h640_n60": (480, 300, 16)}


def measure(data: str, work: Path) -> list[dict[str, Any]]:
    dataset, origin, rows = open_dataset(data), storage.create(ORIGIN, pretrained=True), []
    preprocessing = model_preprocessing(origin, img_size=32)
    for name, (*counts, batch) in CASES.items():
        splits = {}
        for split, count in zip(("train", "test"), counts, strict=True):
            source = dataset.splits[split]
            chosen = np.random.default_rng(0).permutation(len(source.labels))[:count]
            splits[split] = array_split(Streamed(source, preprocessing)[chosen], source.labels[chosen])
        prepare(replace(dataset, splits=splits), preprocessing, work / name / "data")
        storage.save_model(grow(origin, name), work / name / "start")
        for start, model in (("scratch", name), ("grown", work / name / "start")):
            flags = f"--epochs 1 --batch-size {batch} --img-size 32 --start-scale 1 --opt adamw".split()
            flags += ["--no-fit-head", "--no-calibrate", "--flip", "alternate", "--optimize"]
            timed(
                ["train.py", "--model", model, "--data", work / name / "data", "--output", work / name / start, *flags]
            )
            last = last_metrics(work / name / start)
            scores = {"top1": last["eval_top1"], "loss": last["eval_loss"]}
            rows.append({"model": name, "start": start, "steps": last["step"], **scores})
    return rows
