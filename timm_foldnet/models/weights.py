"""The shipped weights, and the checks that any FoldNet weights pass before they are loaded."""

import json
from functools import cache
from pathlib import Path
from typing import Any

from timm.models import PretrainedCfg
from torch import Tensor

from timm_foldnet.errors import FoldNetError

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package in a wheel, beside it in a checkout.
HUB = _PACKAGE / "hub" if (_PACKAGE / "hub").is_dir() else _PACKAGE.parent / "hub"


@cache
def shipped() -> dict[str, dict[str, Any]]:
    """The config.json of each shipped checkpoint, by `<architecture>.<tag>`."""
    return {path.parent.name: json.loads(path.read_bytes()) for path in sorted(HUB.glob("foldnet*/config.json"))}


def architectures() -> set[str]:
    return {config["architecture"] for config in shipped().values()}


def tags(architecture: str) -> dict[str, dict[str, Any]]:
    """The fields of timm's config for each shipped checkpoint of one architecture."""
    found = {}
    for name, config in shipped().items():
        if config["architecture"] == architecture:
            fields = {**config["pretrained_cfg"], "label_names": config["label_names"]}
            fields = {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}
            found[name.partition(".")[2]] = {**fields, "file": str(HUB / name / "model.safetensors")}
    return found


def check_source(name: str, cfg: PretrainedCfg) -> None:
    if not (cfg.has_weights or cfg.state_dict):
        raise FoldNetError(f"{name} has no pretrained weights. These have: {', '.join(shipped())}")


def fitted(state: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Refuse weights of another trunk. With a new `num_classes`, timm would load whatever part of them fits."""
    ours = {key: value.shape for key, value in model.state_dict().items() if not key.startswith("head.")}
    theirs = {key: value.shape for key, value in state.items() if not key.startswith("head.")}
    for shapes in (ours, theirs):  # timm adapts the number of input channels
        if "stem.conv.weight" in shapes:
            shapes["stem.conv.weight"] = shapes["stem.conv.weight"][:1] + shapes["stem.conv.weight"][2:]
    wrong = sorted(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key))
    if wrong:
        raise FoldNetError(
            f"the weights do not fit this model: {len(wrong)} tensors are missing, extra or of another shape, "
            f"such as {wrong[0]}. Load them without changing dim, depth, kernel_size or patch_size"
        )
    return state
