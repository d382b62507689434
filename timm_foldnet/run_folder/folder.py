"""The files of a run folder. Settings are written once, and all that changes is written from the checkpoint."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from timm_foldnet.data.dataset import Dataset
from timm_foldnet.data.splits import NO_IMAGES, Subset
from timm_foldnet.errors import FoldNetError, brief
from timm_foldnet.files import check_version, read_json, write_bytes, write_json
from timm_foldnet.models.weights import WEIGHTS
from timm_foldnet.run_folder import format1
from timm_foldnet.run_folder.checkpoint import History, read_state, stopped_early

FORMAT_VERSION = 2
RUN, ARGS, IMAGES, RESULT = "run.json", "args.yaml", "images.safetensors", "result.json"
CHECKPOINT, METRICS, CURVES = "checkpoint.safetensors", "metrics.jsonl", "curves.png"


@dataclass(frozen=True)
class ImageRecord:
    """What a run did with the images of its training split."""

    held_out: np.ndarray  # a mask over them
    learnt: np.ndarray  # the ids of those that it trained on, and of those that its starting model had
    held_out_ids: np.ndarray = field(default_factory=lambda: NO_IMAGES)  # for a later run on data that has changed


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def is_run(self) -> bool:
        return (self.path / RUN).is_file()

    @property
    def checkpoint(self) -> Path:
        return self.path / CHECKPOINT

    @property
    def has_work(self) -> bool:
        return self.is_run and (self.checkpoint.exists() or (self.path / WEIGHTS).exists())

    def read_settings(self) -> dict[str, Any]:
        run = read_json(self.path / RUN)
        version = run.pop("format_version", None)
        if version == 1:
            return format1.migrate(run)
        check_version(self.path / RUN, version, FORMAT_VERSION)
        return run

    def write_settings(self, settings: dict[str, Any], images: ImageRecord) -> None:
        """In an order that leaves a usable folder after a kill: run.json marks it, and must not outrun its images."""
        run = {"format_version": FORMAT_VERSION, **settings}
        if not self.is_run:
            write_json(self.path / RUN, run)
        write_bytes(self.path / IMAGES, save(vars(images), {"format_version": str(FORMAT_VERSION)}))
        write_json(self.path / RUN, run)

    def read_images(self, dataset: Dataset) -> ImageRecord | None:
        """None if the folder does not tell. One of format 1 tells only for the very dataset that it had."""
        if (self.path / IMAGES).is_file():
            try:
                return ImageRecord(**load_file(self.path / IMAGES))
            except (SafetensorError, TypeError) as error:
                raise FoldNetError(f"{self.path / IMAGES} is damaged ({brief(error)}). Restore a copy") from error
        run = self.read_settings() if self.is_run else {}
        held_out = format1.held_out_mask(run, dataset) if "format1_data" in run else None
        if held_out is None:
            return None
        ids = Subset.whole(dataset, "train").ids
        return ImageRecord(held_out, ids[~held_out], ids[held_out])

    def read_history(self) -> History:
        path = self.path / METRICS
        return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []

    def write_history(self, history: History) -> None:
        write_bytes(self.path / METRICS, "".join(json.dumps(row) + "\n" for row in history).encode())

    def read_result(self) -> dict[str, Any] | None:
        """The scores and calibration of the saved model. The file is written last, when the run is finished."""
        return read_json(self.path / RESULT, FORMAT_VERSION) if (self.path / RESULT).exists() else None

    def write_result(self, result: dict[str, Any]) -> None:
        write_json(self.path / RESULT, {"format_version": FORMAT_VERSION, **result})

    def unfinished_at(self) -> str | None:
        """Where the run stands, such as "step 5 of 90", or None if it has finished."""
        if (self.path / RESULT).exists():
            return None
        run, history = self.read_settings(), self.read_history()
        step = history[-1]["step"] if history else 0
        side = max(run["preprocessing"]["input_size"][1:])
        ended = step == run["steps"] or stopped_early(history, side, run["training"]["patience"])
        if ended and "format1_data" in run:
            return None
        return f"step {read_state(self.checkpoint).step if self.checkpoint.exists() else step:,} of {run['steps']:,}"
