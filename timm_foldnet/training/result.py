"""What a training run gives back. The command, the zoo and the studies all read this."""

from dataclasses import dataclass, field
from pathlib import Path

from timm_foldnet.inference.calibration import Calibration
from timm_foldnet.inference.scoring import Scores
from timm_foldnet.models.interface import TimmModel
from timm_foldnet.run_folder.checkpoint import History
from timm_foldnet.training.settings import Settings


@dataclass(frozen=True)
class Result:
    """A finished run, or one that stopped at its time limit."""

    model: TimmModel = field(repr=False)  # as loaded from the folder: on the CPU, in eval mode
    folder: Path
    scores: Scores  # of that model with its saved preprocessing, in float32
    finished: bool
    step: int
    steps: int  # of the whole schedule; early stopping may finish before that
    history: History = field(repr=False)  # a row of metrics for each epoch
    calibration: Calibration | None
    settings: Settings = field(repr=False)
