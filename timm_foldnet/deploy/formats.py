"""Writing predictions as they arrive: as text, CSV, JSON or JSON Lines."""

import csv
import json
from collections.abc import Callable, Iterable
from typing import TextIO

from timm_foldnet.deploy.prediction import Prediction
from timm_foldnet.tables import as_cell


def _json(prediction: Prediction) -> str:
    classes = [{"label": name, "probability": round(share, 6)} for name, share in prediction.classes]
    return json.dumps(
        {"file": prediction.file, "classes": classes} | ({"error": prediction.error} if prediction.error else {})
    )


def write_text(predictions: Iterable[Prediction], out: TextIO) -> None:
    for prediction in predictions:
        classes = "; ".join(f"{name} {share:.1%}" for name, share in prediction.classes)
        print(f"{prediction.file}: {classes or 'unreadable'}".encode(errors="backslashreplace").decode(), file=out)


def write_csv(predictions: Iterable[Prediction], out: TextIO) -> None:
    """One row for each file and rank."""
    writer = csv.writer(out)
    writer.writerow(["file", "rank", "label", "probability", "error"])
    for prediction in predictions:
        file = as_cell(prediction.file)
        for rank, (name, share) in enumerate(prediction.classes, 1):
            writer.writerow([file, rank, as_cell(name), f"{share:.6f}", ""])
        if prediction.error:
            writer.writerow([file, "", "", "", prediction.error])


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
