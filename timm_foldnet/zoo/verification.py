"""Checking that each checkpoint in a zoo folder is what its record says."""

import math
from collections.abc import Iterator
from pathlib import Path

from timm_foldnet.data.dataset import Dataset
from timm_foldnet.data.splits import Subset
from timm_foldnet.errors import FoldNetError
from timm_foldnet.inference.scoring import wilson_interval
from timm_foldnet.models import storage
from timm_foldnet.models.weights import read_records
from timm_foldnet.runtime.context import Runtime
from timm_foldnet.zoo import cards, records
from timm_foldnet.zoo.checkpoints import score_folder
from timm_foldnet.zoo.records import Record

QUICK_IMAGES = 200
TOLERANCE = 0.05  # points. Rounding on another processor may change a few images


def verify(hub: Path, datasets: dict[str, Dataset], runtime: Runtime, quick: bool) -> Iterator[tuple[bool, str]]:
    """Whether each checkpoint is as recorded, with a line about it. Accuracy needs its data."""
    found = read_records(hub)
    if not found:
        raise FoldNetError(f"{hub} holds no checkpoints. Give a zoo folder with --hub")
    for name, record in found.items():
        try:
            yield True, f"{name}: {_verify(hub / name, record, datasets.get(record['data']['key']), runtime, quick)}"
        except FoldNetError as error:
            yield False, f"{name}: {error}"
    for path, content in cards.documents(hub).items():
        if not path.is_file() or path.read_text(encoding="utf-8") != content:
            yield False, f"{path} does not follow from the records. Run foldnet zoo cards"


def _verify(folder: Path, record: Record, dataset: Dataset | None, runtime: Runtime, quick: bool) -> str:
    records.check_hashes(folder, record)
    for key, value in records.describe_model(storage.create(str(folder), True)).items():
        if not (math.isclose(value, record[key]) if isinstance(value, float) else value == record[key]):
            raise FoldNetError(f"{key} is {value}, and the record says {record[key]}")
    if dataset is None:
        return f"files and sizes agree; accuracy not measured without --data {record['data']['key']}=SOURCE"
    images, claimed = Subset.whole(dataset, record["data"]["split"]), record["scores"]
    scores = score_folder(folder, images.sample(QUICK_IMAGES) if quick else images, dataset, runtime)
    measured = f"top-1 {scores.top1:.2f}% on {scores.samples:,} images"
    if quick:  # a sample is held to a 99.9% interval
        low, high = wilson_interval(round(scores.top1 * scores.samples / 100), scores.samples, z=3.29)
        agrees = 100 * low <= claimed["top1"] <= 100 * high
    else:
        agrees = abs(scores.top1 - claimed["top1"]) <= TOLERANCE
    if not agrees:
        raise FoldNetError(f"it has {measured}, and the record says {claimed['top1']:.2f}%")
    if not quick and abs(scores.ece - claimed.get("ece", scores.ece)) > 2 * TOLERANCE:
        raise FoldNetError(f"its calibration error is {scores.ece:.2f}%, and the record says {claimed['ece']:.2f}%")
    return f"files and sizes agree; {measured} (recorded {claimed['top1']:.2f}%)"
