"""FoldNet for timm. Importing this package registers the models."""

from timm_foldnet.errors import FoldNetError
from timm_foldnet.fast import optimize
from timm_foldnet.graph.measures import incoherence, path_lengths, short_path_share, to_dag, trophic_levels
from timm_foldnet.models import baselines  # noqa: F401 (registers them)
from timm_foldnet.models.config import attach_incoherence
from timm_foldnet.models.foldnet import FoldNet
from timm_foldnet.models.registry import grow, register

__all__ = [
    "FoldNet",
    "FoldNetError",
    "attach_incoherence",
    "grow",
    "incoherence",
    "optimize",
    "path_lengths",
    "register",
    "short_path_share",
    "to_dag",
    "trophic_levels",
]
