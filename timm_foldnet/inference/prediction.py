"""Classifying images, a batch at a time, in memory that does not grow with their number."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from timm_foldnet.data.images import UnreadableImage
from timm_foldnet.data.in_memory import as_picture
from timm_foldnet.data.labels import readable
from timm_foldnet.data.listing import image_files, report_unsupported
from timm_foldnet.data.loading import to_device
from timm_foldnet.data.preprocessing import Preprocessing
from timm_foldnet.data.workers import in_workers
from timm_foldnet.errors import FoldNetError
from timm_foldnet.inference.scoring import inference_batch
from timm_foldnet.inference.trained import (
    ModelOptions,
    SizeOptions,
    class_names,
    model_preprocessing,
    numbered,
    open_model,
)
from timm_foldnet.models.interface import recording_embeddings
from timm_foldnet.options import Kind, RuntimeOptions, number, option, path, whole
from timm_foldnet.progress import say, tracked
from timm_foldnet.runtime import machine
from timm_foldnet.runtime.context import Runtime

# Seconds an image. Below this, on two cores, workers cost the model's threads more than they save.
QUICK_DECODE = 1e-3
Input = str | Path | Image.Image | np.ndarray | torch.Tensor
Item = tuple[str, object]  # a name, and an image or its path


def _listed(inputs: object) -> list[object]:
    """One input, or any number. A batch of four dimensions is a number of images."""
    single = isinstance(inputs, Input) and getattr(inputs, "ndim", 0) < 4
    return list(inputs) if isinstance(inputs, Iterable) and not single else [inputs]


@dataclass(frozen=True)
class _Positional(ModelOptions):
    inputs: Input | Iterable[Input] = option(
        Kind(_listed, "FILE|FOLDER", "+"), "image files and folders; from Python also PIL images, arrays and tensors"
    )


@dataclass(frozen=True, kw_only=True)
class PredictOptions(RuntimeOptions, SizeOptions, _Positional):
    topk: int | None = option(whole(1), "classes to give for each image (default: 3)")
    threshold: float | None = option(number(0, 1), 'answer "unsure" where the best probability is below this')
    output: str | Path | None = option(path(), "write a .csv, .json or .jsonl file")
    embeddings: str | Path | None = option(path("FILE.npy"), "write what the classifier reads, a row for each image")
    batch_size: int | None = option(whole(1), "images in one forward pass", "-b", group="execution")


@dataclass(frozen=True)
class Prediction:
    """The answer for one image."""

    file: str  # its path, or "image 3" for the fourth input if that was no file
    classes: list[tuple[str, float]]  # names and probabilities, the likeliest first
    unsure: bool = False  # whether the best probability is below the threshold
    error: str | None = None  # why the file could not be read; it then has no classes
    embedding: np.ndarray | None = field(default=None, repr=False, compare=False)  # if embeddings were asked for

    @property
    def label(self) -> str:
        """The likeliest class, or "unsure", or "unreadable"."""
        return "unreadable" if self.error else "unsure" if self.unsure else self.classes[0][0]

    @property
    def probability(self) -> float:
        """That of the likeliest class."""
        return self.classes[0][1] if self.classes else 0.0


@dataclass(frozen=True)
class _Decoder:
    preprocessing: Preprocessing

    def __call__(self, items: list[Item]) -> tuple[list[str], np.ndarray, list[str | None]]:
        """Their names, their pixels as uint8 (image, height, width, channel), and their errors."""
        channels, height, width = self.preprocessing.input_size
        pixels = np.zeros((len(items), height, width, channels), np.uint8)
        errors: list[str | None] = [None] * len(items)
        for row, (name, image) in enumerate(items):
            try:
                is_file = isinstance(image, str)
                pixels[row] = (
                    self.preprocessing.read(name, name)
                    if is_file
                    else self.preprocessing.pixels(as_picture(image, name))
                )
            except UnreadableImage as error:
                errors[row] = str(error)
        return [name for name, _ in items], pixels, errors


def _items(inputs: Iterable[object], unsupported: list[str] | None = None) -> Iterator[Item]:
    for index, given in enumerate(inputs):
        if not isinstance(given, str | Path):
            yield f"image {index}", given
            continue
        place, found = Path(given).expanduser(), False
        for file in (
            image_files(place, unsupported=unsupported) if place.is_dir() else [str(place)] if place.exists() else []
        ):
            found = True
            yield file, file
        if not found:
            report_unsupported(unsupported or [])
            raise FoldNetError(f"there is no image at {place}. Give image files, or folders that hold some")


def count_images(options: PredictOptions) -> int:
    if options.inputs is None:
        raise FoldNetError("there is nothing to classify. Give image files, folders or images")
    unsupported: list[str] = []
    total = sum(1 for _ in _items(_listed(options.inputs), unsupported))
    report_unsupported(unsupported)
    return total


def predictions(options: PredictOptions, total: int, runtime: Runtime) -> Iterator[Prediction]:
    """One for each of the `total` images, in the order of the inputs. An unreadable file gets its error."""
    model = open_model(options.model, options.img_size).to(runtime.device)
    names, preprocessing = readable(class_names(model) or numbered(model)), model_preprocessing(model)
    runtime.speed_up(model, preprocessing.input_size, total, training=False)
    with ExitStack() as stack:
        embeddings = stack.enter_context(recording_embeddings(model)) if options.embeddings else None
        for files, pixels, errors in _decoded(options, total, preprocessing, runtime):
            with torch.no_grad():
                probabilities = model(preprocessing.normalise(to_device(pixels, runtime.device))).softmax(1)
            if not probabilities.isfinite().all():
                raise FoldNetError("the model's outputs are not finite. Check its weights")
            values, indices = (part.tolist() for part in probabilities.topk(min(options.topk or 3, len(names))))
            vectors = embeddings().cpu().numpy() if embeddings else [None] * len(files)
            for file, best, classes, error, vector in zip(files, values, indices, errors, vectors, strict=True):
                if error:
                    say(error)
                    yield Prediction(file, [], error=error, embedding=None if vector is None else vector * np.nan)
                else:
                    ranked = [(names[index], value) for index, value in zip(classes, best, strict=True)]
                    yield Prediction(file, ranked, best[0] < (options.threshold or 0), embedding=vector)


def _decoded(
    options: PredictOptions, total: int, preprocessing: Preprocessing, runtime: Runtime
) -> Iterable[tuple[list[str], np.ndarray, list[str | None]]]:
    """Batches from `_Decoder`. The first few images are timed, to see whether workers would pay."""
    inputs, decode = _listed(options.inputs), _Decoder(preprocessing)
    size = options.batch_size or inference_batch(preprocessing.input_size[1:], runtime.device)
    items, trial, started = _items(inputs), min(size, 4), time.perf_counter()
    first = [decode(list(islice(items, trial)))] if total else []
    seconds = (time.perf_counter() - started) / trial
    quick = runtime.device.type == "cpu" and machine.cores() <= 2 and seconds < QUICK_DECODE
    in_memory = not all(isinstance(given, str | Path) for given in inputs)  # sending those would cost more
    workers = 0 if quick or in_memory or total * seconds < 0.3 else runtime.workers
    if workers and not options.batch_size:  # so that a few large photos still keep every worker busy
        size = min(size, max(4, total // (4 * workers)))
    rest = in_workers(decode, iter(lambda: list(islice(items, size)), []), workers)
    return tracked(chain(first, rest), "predicting", 1 + -(-(total - trial) // size))
