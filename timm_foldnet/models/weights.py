"""The shipped weights, and the checks that any FoldNet weights pass before they are loaded."""

import hashlib
import re
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from timm.models import PretrainedCfg
from torch import Tensor, nn

from timm_foldnet.errors import FoldNetError
from timm_foldnet.files import read_json
from timm_foldnet.private import download_from_hf

FORMAT_VERSION = 1  # of a record, and of the note of where a folder was published
CONFIG, WEIGHTS, RECORD, PUBLISHED = "config.json", "model.safetensors", "record.json", "published.json"
IMAGENET_LICENSE = "imagenet-non-commercial"
DATA_FIELDS = ("input_size", "interpolation", "crop_pct", "crop_mode", "mean", "std")

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package in a wheel, beside it in a checkout.
HUB = _PACKAGE / "hub" if (_PACKAGE / "hub").is_dir() else _PACKAGE.parent / "hub"


def read_records(hub: Path) -> dict[str, dict[str, Any]]:
    """The record of each checkpoint in a zoo folder, by `<architecture>.<tag>`."""
    found = {path.parent.name: read_json(path, FORMAT_VERSION) for path in sorted(hub.glob(f"[!.]*/{RECORD}"))}
    # Releases up to 0.3 also wrote records for models grown at load time. Those folders hold no weights.
    return {name: record for name, record in found.items() if "grown_from" not in record}


@cache
def shipped() -> dict[str, dict[str, Any]]:
    return read_records(HUB)


def architectures() -> set[str]:
    return {name.partition(".")[0] for name in shipped()}


def tags(architecture: str) -> dict[str, dict[str, Any]]:
    """The fields of timm's config for each shipped checkpoint of an architecture. The default comes first."""
    records = {name: record for name, record in shipped().items() if name.startswith(f"{architecture}.")}
    found = {}
    for name in sorted(records, key=lambda name: -records[name]["scores"]["top1"]):
        config = read_json(HUB / name / CONFIG)
        fields = {**config["pretrained_cfg"], "label_names": config["label_names"]}
        fields = {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}
        found[name.partition(".")[2]] = fields | _source(HUB / name)
    return found


def _source(folder: Path) -> dict[str, str]:
    """A build may leave out the weights of a folder that has been published."""
    if (folder / WEIGHTS).is_file() or not (folder / PUBLISHED).is_file():
        return {"file": str(folder / WEIGHTS)}
    return {"hf_hub_id": "{repo}@{revision}".format_map(read_json(folder / PUBLISHED, FORMAT_VERSION))}


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checked_source(name: str, cfg: PretrainedCfg, cache_dir: str | Path | None) -> tuple[PretrainedCfg, bool]:
    """The config to load from, and whether its weights are the shipped ones. Those are checked against their hash."""
    if not (cfg.has_weights or cfg.state_dict):
        raise FoldNetError(f"{name} has no pretrained weights. These have: {', '.join(shipped())}")
    record = shipped().get(f"{name}.{cfg.tag}")
    if record is None or cfg.state_dict or cfg.source:
        return cfg, False
    ours = _source(HUB / record["name"])
    given = {key: getattr(cfg, key) for key in ("file", "hf_hub_id", "url")}
    if any(place and place != ours.get(key) for key, place in given.items()):
        # The caller's own weights. timm ranks a file over a repo over a URL, so our source must make way.
        cleared: dict[str, Any] = {key: None for key in ours if given[key] == ours[key]}
        return replace(cfg, **cleared), False
    path = Path(cfg.file or download_from_hf(str(cfg.hf_hub_id), WEIGHTS, cache_dir))
    if sha256(path) != record["sha256"][WEIGHTS]:
        raise FoldNetError(f"{path} is not the file that was published: its SHA-256 differs. Reinstall timm-foldnet")
    return replace(cfg, file=str(path)), True


def fitted(state: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Refuse weights of another trunk. With a new `num_classes`, timm would load whatever part of them fits."""
    left_out = re.compile(r"head\..*|.*\.num_batches_tracked")  # a frozen BatchNorm counts no batches
    ours = {key: value.shape for key, value in model.state_dict().items() if not left_out.fullmatch(key)}
    theirs = {key: value.shape for key, value in state.items() if not left_out.fullmatch(key)}
    for shapes in (ours, theirs):  # timm adapts the number of input channels
        if "stem.conv.weight" in shapes:
            shapes["stem.conv.weight"] = shapes["stem.conv.weight"][:1] + shapes["stem.conv.weight"][2:]
    wrong = sorted(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key))
    if wrong:
        raise FoldNetError(
            f"the weights do not fit this model: {len(wrong)} tensors are missing, extra or of another shape, "
            f"such as {wrong[0]}. Load them without changing dim, depth, kernel_size, block or norm_layer"
        )
    return state
