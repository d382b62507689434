"""Writing predictions as they arrive: as text, CSV, JSON or JSON Lines, and their embeddings as a NumPy file."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import numpy as np

from timm_foldnet.files import check_target, replacing
from timm_foldnet.inference.prediction import Prediction, PredictOptions, count_images, predictions
from timm_foldnet.progress import printable
from timm_foldnet.runtime.context import open_runtime
from timm_foldnet.tables import as_cell


def _json(prediction: Prediction) -> str:
    classes = [{"label": name, "probability": round(share, 6)} for name, share in prediction.classes]
    remarks = {"unsure": prediction.unsure, "error": prediction.error}
    return json.dumps({"file": prediction.file, "classes": classes} | {k: v for k, v in remarks.items() if v})


def write_text(predictions: Iterable[Prediction], out: TextIO) -> None:
    for prediction in predictions:
        answer = "; ".join(f"{name} {share:.1%}" for name, share in prediction.classes)
        if prediction.unsure or prediction.error:
            answer = f"unsure ({answer})" if prediction.unsure else prediction.label
        print(printable(f"{prediction.file}: {answer}", out), file=out)


def write_csv(predictions: Iterable[Prediction], out: TextIO) -> None:
    """One row for each file and rank."""
    writer = csv.writer(out)
    writer.writerow(["file", "rank", "label", "probability", "error", "unsure"])
    for prediction in predictions:
        file = as_cell(prediction.file)
        for rank, (name, share) in enumerate(prediction.classes, 1):
            writer.writerow([file, rank, as_cell(name), f"{share:.6f}", "", int(prediction.unsure)])
        if prediction.error:
            writer.writerow([file, "", "", "", prediction.error, ""])


def write_json(predictions: Iterable[Prediction], out: TextIO) -> None:
    before = "["
    for prediction in predictions:
        out.write(f"{before}\n{_json(prediction)}")
        before = ","
    out.write("\n]\n")


def write_json_lines(predictions: Iterable[Prediction], out: TextIO) -> None:
    out.writelines(f"{_json(prediction)}\n" for prediction in predictions)


WRITERS: dict[str, Callable[[Iterable[Prediction], TextIO], None]] = {
    ".csv": write_csv,
    ".json": write_json,
    ".jsonl": write_json_lines,
}


def write_file(predictions: Iterable[Prediction], path: Path) -> None:
    """In the format that the suffix names."""
    encoding = "utf-8-sig" if path.suffix.lower() == ".csv" else "utf-8"  # the byte-order mark is for Excel
    with replacing(path) as partial, partial.open("w", encoding=encoding, errors="backslashreplace", newline="") as out:
        WRITERS[path.suffix.lower()](predictions, out)


@contextmanager
def streamed_predictions(options: PredictOptions) -> Iterator[Iterator[Prediction]]:
    """The answers one at a time, with their embeddings written on the way. Bad paths are refused first."""
    for target, suffixes in ((options.output, list(WRITERS)), (options.embeddings, [".npy"])):
        if target:
            check_target(Path(target), suffixes)
    total = count_images(options)
    with open_runtime(options) as runtime:
        answers = predictions(options, total, runtime)
        yield _saving_embeddings(answers, total, Path(options.embeddings)) if options.embeddings else answers


def _saving_embeddings(predictions: Iterable[Prediction], total: int, path: Path) -> Iterator[Prediction]:
    """Pass the predictions on, and write their embeddings as a float32 array (image, feature)."""
    with replacing(path) as partial, partial.open("wb") as file:
        for index, prediction in enumerate(predictions):
            assert prediction.embedding is not None
            if index == 0:
                header = {"descr": "<f4", "fortran_order": False, "shape": (total, len(prediction.embedding))}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(prediction.embedding.astype("<f4").tobytes())
            yield prediction
