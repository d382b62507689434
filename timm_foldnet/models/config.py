"""Names, size limits, and the metadata hook that keeps a model's config true to the model."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from timm.models import PretrainedCfg

from timm_foldnet.graph.measures import incoherence, trophic_incoherence
from timm_foldnet.graph.wiring import in_neighbours, skip_sources

# Sizes can come from a downloaded config.json, so they are checked before anything is allocated.
LIMITS = {
    "fold": (1, 1000),
    "dim": (1, 16384),
    "depth": (1, 1000),
    "kernel_size": (1, 63),
    "patch_size": (1, 256),
    "in_chans": (1, 4096),
    "num_classes": (0, 1_000_000),
}
MAX_PARAMETERS = 2_000_000_000
MAX_PATCHES = 16384


@dataclass
class FoldNetCfg(PretrainedCfg):
    """timm's config, with the incoherence of the model's graph."""

    incoherence: float | None = None
    foldnet_parts: dict[str, str] | None = None  # `FoldNet.own_parts()`, for the config that timm's own saving writes


class CfgWithIncoherence(dict[str, Any]):
    """Another family's config. It answers for `incoherence` without listing it: timm would save it, then refuse it."""

    incoherence: float

    def __missing__(self, key: str) -> float:
        if key != "incoherence":
            raise KeyError(key)
        return self.incoherence

    def __contains__(self, key: object) -> bool:
        return key == "incoherence" or super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default


def attach_incoherence(model: Any, example: Any = None) -> Any:
    """Measure any timm model as it is now, so that `model.pretrained_cfg["incoherence"]` has the value."""
    if not hasattr(model, "pretrained_cfg"):
        raise TypeError(f"expected a model from timm.create_model, got {type(model).__name__}")
    value = incoherence(model, example)
    if "incoherence" in dict(model.pretrained_cfg):  # a FoldNet's
        model.pretrained_cfg["incoherence"] = value
    else:
        model.pretrained_cfg = model.default_cfg = CfgWithIncoherence(model.pretrained_cfg)
        model.pretrained_cfg.incoherence = value
    return model


def parse_name(name: str) -> dict[str, int] | None:
    """The constructor arguments in `foldnet{d}_h{h}_n{n}`, or None for any other name."""
    match = re.fullmatch(r"foldnet(?P<fold>[1-9]\d*)_h(?P<dim>[1-9]\d*)_n(?P<depth>[1-9]\d*)", name, re.ASCII)
    return {key: int(value) for key, value in match.groupdict().items()} if match else None


def check_size(
    fold: int, dim: int, depth: int, kernel_size: int = 5, patch_size: int = 2, in_chans: int = 3, num_classes: int = 0
) -> None:
    """Raise ValueError for sizes outside `LIMITS`."""
    values = (fold, dim, depth, kernel_size, patch_size, in_chans, num_classes)
    for (name, (low, high)), value in zip(LIMITS.items(), values, strict=True):
        if not hasattr(value, "__index__") or not low <= value <= high:
            raise ValueError(f"{name} must be a whole number from {low} to {high:,}, got {value!r}")
    if kernel_size % 2 == 0:
        raise ValueError(f"kernel_size must be odd, got {kernel_size}")
    weights = dim * (in_chans * patch_size**2 + depth * (dim + kernel_size**2) + num_classes)
    if weights > MAX_PARAMETERS:
        raise ValueError(f"this size needs {weights:,} parameters, and the limit is {MAX_PARAMETERS:,}")


def check_grid(img_size: tuple[Any, ...], patch_size: int, dim: int, depth: int) -> tuple[int, int]:
    """The grid of patches that layers of a fixed size work on. Raises ValueError as `check_size` does."""
    if len(img_size) != 2 or not all(hasattr(side, "__index__") and side >= patch_size for side in img_size):
        raise ValueError(f"img_size must be one or two whole numbers of at least {patch_size}, got {img_size!r}")
    rows, columns = (side // patch_size for side in img_size)
    if rows * columns > MAX_PATCHES:
        raise ValueError(f"img_size gives {rows * columns:,} patches, and the limit is {MAX_PATCHES:,}")
    if (weights := dim * depth * (6 * dim + rows * columns)) > MAX_PARAMETERS:
        raise ValueError(f"this size needs about {weights:,} parameters, and the limit is {MAX_PARAMETERS:,}")
    return rows, columns


@cache
def wiring_incoherence(skips: tuple[int, ...]) -> float:
    return trophic_incoherence(in_neighbours(skips))


def model_args(model: Any) -> dict[str, Any]:
    """The arguments that rebuild this FoldNet's trunk."""
    arguments = {
        "fold": model.fold,
        "dim": model.num_features,
        "depth": len(model.blocks),
        "kernel_size": model.kernel_size,
        "patch_size": model.patch_size,
    }
    if model.skips != skip_sources(model.fold, len(model.skips)):
        arguments["skips"] = list(model.skips)
    if hasattr(model, "img_size"):
        arguments["img_size"] = list(model.img_size)
    return arguments | model.own_parts()


def refresh_cfg(model: Any, new_head: bool = False) -> None:
    """Bring `model.pretrained_cfg` into line with the model. A new head has none of the old labels."""
    cfg = getattr(model, "pretrained_cfg", None)
    if cfg is None:
        return
    cfg["incoherence"] = wiring_incoherence(tuple(model.skips))
    cfg["num_classes"] = model.num_classes
    cfg.pop("foldnet_parts", None)
    if model.own_parts():
        cfg["foldnet_parts"] = model.own_parts()
    if hasattr(model, "img_size"):
        cfg["fixed_input_size"], cfg["input_size"] = True, (cfg["input_size"][0], *model.img_size)
    cfg["pool_size"] = tuple(side // model.patch_size for side in cfg["input_size"][1:])
    if new_head:
        cfg.pop("label_names", None)
        cfg.pop("label_descriptions", None)
