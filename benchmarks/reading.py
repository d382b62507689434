"""What a large photo, a long label file and a plot of many classes cost: python -m benchmarks.reading"""

import argparse
import io
import os
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_image

from timm_foldnet.data.images import read_image
from timm_foldnet.data.preprocessing import Preprocessing
from timm_foldnet.data.sources import open_dataset
from timm_foldnet.inference.confusion import plot_confusion
from timm_foldnet.runtime.machine import processor
from timm_foldnet.tables import markdown_table

ROUNDS = 9
CLASSES = 1000


def phone_photo() -> bytes:
    """A 12-megapixel JPEG of a real scene, with a sensor's noise, and taken with the phone upright."""
    pixels = np.asarray(Image.fromarray(load_sample_image("china.jpg")).resize((4000, 3000)))
    noise = np.random.default_rng(0).integers(-4, 5, (3000, 4000, 1), np.int16)
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.fromarray((pixels + noise).clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=90, exif=exif)
    return file.getvalue()


def photo_row(photo: bytes, side: int) -> list[str]:
    preprocessing = Preprocessing((3, side, side), "bicubic", 1.0, "center", (0.0,) * 3, (1.0,) * 3)

    def pillow_draft() -> np.ndarray:
        image = Image.open(io.BytesIO(photo))
        image.draft("RGB", (side, side))
        return np.asarray(image.convert("RGB").resize((side, side), Image.Resampling.BICUBIC))

    ways: list[Callable[[], np.ndarray]] = [
        lambda: preprocessing.pixels(read_image(photo, "photo")),
        pillow_draft,
        lambda: preprocessing.read(photo, "photo"),
    ]
    exact, _, ours = (way() for way in ways)
    seconds: list[list[float]] = [[] for _ in ways]
    for _ in range(ROUNDS):
        for times, way in zip(seconds, ways, strict=True):
            started = time.process_time()
            way()
            times.append(time.process_time() - started)
    difference = np.abs(exact.astype(int) - ours).mean()
    return [str(side), *(f"{1000 * statistics.median(times):.0f}" for times in seconds), f"{difference:.2f}"]


def _peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts in KiB


def _open_and_measure(folder: Path) -> tuple[int, float, float]:
    started = time.process_time()
    images = len(open_dataset(str(folder)).split("train").labels)
    return images, time.process_time() - started, _peak_gigabytes()


def label_file_row(rows: int, images: int) -> list[str]:
    """The images are hard links. Where there are more rows than images, the rows repeat."""

    def name(image: int) -> str:
        return f"class_{image % CLASSES}/IMG_{image:08}.png"

    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for image in range(images):
            if image < CLASSES:
                (folder / name(image)).parent.mkdir()
                Image.new("L", (8, 8)).save(folder / name(image))
            else:
                os.link(f"{folder}/{name(image % CLASSES)}", f"{folder}/{name(image)}")
        with (folder / "labels.csv").open("w") as file:
            file.write("filename,label\n")
            file.writelines(f"{name(row % images)},class_{row % images % CLASSES}\n" for row in range(rows))
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            found, seconds, gigabytes = fresh.submit(_open_and_measure, folder).result()
    return [f"{rows:,}", f"{found:,}", f"{seconds:.0f}", f"{gigabytes:.2f}"]


def _plot_and_measure(classes: int, images: int, path: Path) -> tuple[float, float]:
    started, random = time.process_time(), np.random.default_rng(0)
    labels = random.integers(classes, size=images)
    answers = np.where(random.random(images) < 0.5, labels, random.integers(classes, size=images))
    plot_confusion(labels, answers, [f"class {index}" for index in range(classes)], path)
    return time.process_time() - started, _peak_gigabytes()


def confusion_row(classes: int = 20_000, images: int = 1_000_000) -> list[str]:
    with TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        seconds, gigabytes = fresh.submit(_plot_and_measure, classes, images, Path(folder, "plot.png")).result()
    return [f"{classes:,}", f"{images:,}", f"{seconds:.0f}", f"{gigabytes:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.reading", description=__doc__)
    parser.add_argument("part", choices=["photo", "labels", "confusion"])
    parser.add_argument("--rows", type=int, default=10_000_000, help="of the label file")
    parser.add_argument("--images", type=int, default=1_000_000, help="that the label file lists")
    args = parser.parse_args()
    print(processor())
    if args.part == "photo":
        photo = phone_photo()
        print(f"A JPEG of {len(photo) / 1e6:.1f} MB; medians of {ROUNDS} rounds")
        header = ["input size", "full decoding, ms", "Pillow's draft mode, ms", "ours, ms", "mean difference, of 255"]
        print(markdown_table([header, *(photo_row(photo, side) for side in (32, 224))]))
    elif args.part == "confusion":
        print(markdown_table([["classes", "images", "CPU seconds", "peak memory, GB"], confusion_row()]))
    else:
        header = ["rows", "images", "CPU seconds", "peak memory, GB"]
        print(markdown_table([header, label_file_row(args.rows, args.images)]))


if __name__ == "__main__":
    main()
