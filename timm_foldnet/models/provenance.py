"""The wiring that weights were trained with. They fit any wiring of their size, and answer wrongly in all the others.

The tensors do not tell, so it is read from what comes with them: the metadata of a state dict or a safetensors file,
the arguments in a checkpoint of timm's `train.py`, or the `config.json` of their folder or Hub repo.
"""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from timm.models import PretrainedCfg, load_model_config_from_hf
from torch import Tensor, nn

from timm_foldnet import private
from timm_foldnet.errors import FoldNetError
from timm_foldnet.graph.wiring import skip_sources
from timm_foldnet.models import weights
from timm_foldnet.models.config import check_size, parse_name
from timm_foldnet.models.foldnet import SKIPS, FoldNet

# The files that a config.json speaks for. Any other file in its folder may be of another model.
DESCRIBED_FILES = (weights.WEIGHTS, "pytorch_model.bin", "pytorch_model.pth", "model.pth")

Skips = list[int] | None  # None where the source does not say


def check_wiring(state: dict[str, Tensor], model: nn.Module, trained: Skips) -> dict[str, Tensor]:
    """Return `state`, unless `model` is wired otherwise than `trained`."""
    trained = trained or _of_shipped_tensors(state) or []
    for part in model.modules():
        # Another depth is left to the check of the shapes.
        if isinstance(part, FoldNet) and part.skips[: len(trained)] != trained[: len(part.skips)]:
            raise FoldNetError(
                f"these weights were trained with another wiring, {_as_keyword(trained)}. Build the model with that, "
                "or to rewire them on purpose, copy them over with load_state_dict"
            )
    return state


def _as_keyword(skips: list[int]) -> str:
    folds = (fold for fold in range(1, len(skips) + 2) if skip_sources(fold, len(skips)) == skips)
    return next((f"fold={fold}" for fold in folds), f"skips={skips}")


def of_source(cfg: PretrainedCfg, cache_dir: str | Path | None) -> Skips:
    """The wiring of the weights that timm loads for `cfg`."""
    kind, place = private.resolve_pretrained_source(vars(cfg))
    if kind == "state_dict":
        return _of_state(place)
    if kind == "url":
        return of_file(Path(private.download_cached_file(place, check_hash=False, cache_dir=cache_dir)))
    if kind == "hf-hub":
        return _of_repo(str(cfg.hf_hub_id), cache_dir)
    if kind == "local-dir":
        file = Path(place, weights.WEIGHTS)
        return of_file(file) if file.is_file() else _of_folder(Path(place))
    return of_file(Path(place))


def of_file(path: Path) -> Skips:
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            skips = json.loads((file.metadata() or {}).get(SKIPS, "null"))
    else:  # as timm reads it: tensors and plain values only
        skips = _of_checkpoint(private.torch_load(str(path), weights_only=True, mmap=zipfile.is_zipfile(path)))
    return skips or (_of_folder(path.parent) if path.name in DESCRIBED_FILES else None)


def _of_state(state: object) -> Skips:
    by_module = getattr(state, "_metadata", {})
    return next((metadata[SKIPS] for metadata in by_module.values() if SKIPS in metadata), None)


def _of_checkpoint(checkpoint: Mapping[str, object]) -> Skips:
    """A state dict, or a dict that holds one."""
    for state in (checkpoint, *(checkpoint.get(key) for key in ("state_dict", "model"))):
        if skips := _of_state(state):
            return skips
    return of_arguments(str(checkpoint.get("arch")), getattr(checkpoint.get("args"), "model_kwargs", None) or {})


def _of_folder(folder: Path) -> Skips:
    try:
        _, architecture, arguments = private.load_model_config_from_path(folder)
    except (FileNotFoundError, KeyError):  # it has no config.json, or that of another library
        return None
    return of_arguments(architecture, arguments)


def _of_repo(repo: str, cache_dir: str | Path | None) -> Skips:
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    try:
        _, architecture, arguments = load_model_config_from_hf(repo, cache_dir)
    except (RemoteEntryNotFoundError, KeyError):
        return None
    except LocalEntryNotFoundError:  # an outage, unless the cache remembers that the repo has no such file
        name, revision = private.hf_split(repo)
        if try_to_load_from_cache(name, weights.CONFIG, cache_dir, revision) is None:
            raise
        return None
    return of_arguments(architecture, arguments)


def of_arguments(architecture: str, arguments: Mapping[str, object]) -> Skips:
    size = parse_name(architecture.partition(".")[0])
    if size is None:
        return None
    if isinstance(skips := arguments.get("skips"), list | tuple):
        return list(skips)
    size |= {key: value for key, value in arguments.items() if key in size and isinstance(value, int)}
    check_size(**size)
    return skip_sources(size["fold"], size["depth"])


def _of_shipped_tensors(state: Mapping[str, Tensor]) -> Skips:
    """Recognise a copy of shipped weights by the last BatchNorm's statistics, which any training would change."""
    for name in weights.shipped():
        skips, path = of_arguments(name, {}) or [], weights.HUB / name / weights.WEIGHTS
        key = f"blocks.{len(skips) - 1}.norm2.running_var"
        if key in state and path.is_file():
            with safe_open(path, "pt") as file:
                ours = file.get_tensor(key)
            if torch.equal(state[key].to(ours), ours):
                return skips
    return None
