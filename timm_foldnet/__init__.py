"""FoldNet for timm. Importing this package registers the models."""

from typing import TYPE_CHECKING

from timm_foldnet.errors import FoldNetError
from timm_foldnet.fast import optimize
from timm_foldnet.graph.measures import incoherence, path_lengths, short_path_share, to_dag, trophic_levels
from timm_foldnet.models import baselines  # noqa: F401 (registers them)
from timm_foldnet.models.config import attach_incoherence
from timm_foldnet.models.foldnet import FoldNet
from timm_foldnet.models.parts import register_block
from timm_foldnet.models.registry import grow, register

__version__ = "0.7.2"
__all__ = [
    "FoldNet",
    "FoldNetError",
    "Prediction",
    "Result",
    "Scores",
    "attach_incoherence",
    "evaluate",
    "export",
    "grow",
    "incoherence",
    "optimize",
    "path_lengths",
    "predict",
    "register",
    "register_block",
    "short_path_share",
    "to_dag",
    "train",
    "trophic_levels",
]

if TYPE_CHECKING:
    from timm_foldnet.api import evaluate, export, predict, train
    from timm_foldnet.inference.prediction import Prediction
    from timm_foldnet.inference.scoring import Scores
    from timm_foldnet.training.result import Result
else:

    def __getattr__(name: str) -> object:
        """The API and its libraries load on first use."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from timm_foldnet import api

        return getattr(api, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
