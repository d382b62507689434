"""Classifying image files, a batch at a time, in memory that does not grow with their number."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from timm_foldnet.data.folders import image_files
from timm_foldnet.data.images import Preprocessing, read_image
from timm_foldnet.data.labels import readable
from timm_foldnet.data.loading import in_workers, to_device
from timm_foldnet.errors import FoldNetError
from timm_foldnet.progress import tracked
from timm_foldnet.runtime import machine
from timm_foldnet.training import hardware
from timm_foldnet.training.evaluation import class_names, inference_batch, model_preprocessing

# Seconds an image. Below this, on two cores, workers cost the model's threads more than they save.
QUICK_DECODE = 1e-3


@dataclass(frozen=True)
class Prediction:
    file: str
    classes: list[tuple[str, float]]  # names and probabilities, the likeliest first
    error: str | None = None  # why there are none


@dataclass(frozen=True)
class _Decoder:
    preprocessing: Preprocessing

    def __call__(self, files: list[str]) -> tuple[list[str], np.ndarray, dict[str, str]]:
        channels, height, width = self.preprocessing.input_size
        pixels, errors = np.zeros((len(files), height, width, channels), np.uint8), {}
        for row, file in enumerate(files):
            try:
                pixels[row] = self.preprocessing.pixels(read_image(file, file))
            except FoldNetError as error:
                errors[file] = str(error)
        return files, pixels, errors


def _files(inputs: Sequence[Path]) -> Iterator[str]:
    for path in inputs:
        yield from image_files(path) if path.is_dir() else [str(path)]


def count_files(inputs: Sequence[Path]) -> int:
    total = 0
    for path in inputs:
        count = sum(1 for _ in _files([path])) if path.exists() else 0
        if not count:
            raise FoldNetError(f"there is no image at {path}. Give image files, or folders that hold some")
        total += count
    return total


@torch.no_grad()
def predict(
    model: Any,
    inputs: Sequence[Path],
    device: torch.device,
    top: int = 5,
    batch_size: int | None = None,
    fast: bool | None = None,
) -> Iterator[Prediction]:
    """One prediction for each file and for each image below each folder. An unreadable file gets its error."""
    total, names, preprocessing = count_files(inputs), readable(class_names(model)), model_preprocessing(model)
    size = batch_size or inference_batch(preprocessing.input_size[1:], device)
    model = model.to(device).eval()
    hardware.speed_up(model, fast, preprocessing.input_size, total, device, training=False)
    files, decode, started = _files(inputs), _Decoder(preprocessing), time.perf_counter()
    first = decode(list(islice(files, size)))
    quick = device.type == "cpu" and machine.cores() <= 2 and time.perf_counter() - started < size * QUICK_DECODE
    workers = 0 if quick or total <= size else machine.default_workers()
    batches = chain([first], in_workers(decode, iter(lambda: list(islice(files, size)), []), workers))
    for batch, pixels, errors in tracked(batches, "predicting", -(-total // size)):
        shares = model(preprocessing.normalise(to_device(pixels, device))).softmax(1)
        if not shares.isfinite().all():
            raise FoldNetError("the model's outputs are not finite. Check its weights")
        values, indices = (part.tolist() for part in shares.topk(min(top, len(names))))
        for file, best, classes in zip(batch, values, indices, strict=True):
            ranked = [(names[index], share) for index, share in zip(classes, best, strict=True)]
            yield Prediction(file, [] if file in errors else ranked, errors.get(file))
