"""What a user asks of a training run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from timm_foldnet.data.dataset import Dataset
from timm_foldnet.data.sources import open_dataset
from timm_foldnet.data.subsets import Subset


@dataclass(frozen=True)
class Options:
    # These decide the result, and a run folder remembers them.
    model: str | None = None
    data: str = "digits"
    recipe: str | None = None
    overrides: dict[str, Any] = field(default_factory=dict)  # fields of Recipe
    pretrained: bool = False
    model_kwargs: dict[str, Any] = field(default_factory=dict)
    img_size: int | None = None
    in_chans: int | None = None
    input_key: str | None = None
    target_key: str | None = None
    holdout: float | None = None
    subset: Subset | None = None
    seed: int = 42
    # These say how to carry it out, and may change when it resumes.
    dataset: Dataset | None = field(default=None, repr=False, compare=False)  # `data`, if it is open already
    output: Path | None = None
    amp_dtype: str = "auto"
    optimize: bool | None = None
    grad_checkpointing: bool | None = None
    stream: bool | None = None
    workers: int | None = None
    threads: int | None = None
    time_limit: float | None = None
    checkpoint_interval: float = 120.0
    log_with: list[str] = field(default_factory=list)
    command: str = ""

    def opened(self) -> Dataset:
        return self.dataset or open_dataset(self.data, self.input_key, self.target_key)
