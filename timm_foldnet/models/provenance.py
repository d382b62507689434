"""The wiring that weights were trained with. They fit any wiring of their size, and answer wrongly in all the others.
The same goes for an activation, and for some blocks and norms.

The tensors do not tell, so this is read from what comes with them: the metadata of a state dict or a safetensors file,
the arguments in a checkpoint of timm's `train.py`, or the `config.json` of their folder or Hub repo.
"""

import json
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from timm.models import PretrainedCfg, load_model_config_from_hf
from torch import Tensor, nn

from timm_foldnet import private
from timm_foldnet.errors import FoldNetError
from timm_foldnet.graph.wiring import skip_sources
from timm_foldnet.models import parts, weights
from timm_foldnet.models.config import check_size, parse_name
from timm_foldnet.models.foldnet import GRID, PARTS, SKIPS, FoldNet

# The files that a config.json speaks for. Any other file in its folder may be of another model.
DESCRIBED_FILES = (weights.WEIGHTS, "pytorch_model.bin", "pytorch_model.pth", "model.pth")


class Trained(NamedTuple):
    skips: list[int]
    parts: Mapping[str, object]  # by keyword, where they are known not to be the paper's
    grid: Sequence[int] | None = None  # the rows and columns of patches in an image, where the weights note them


Found = Trained | None  # None where the source does not say


def check(state: dict[str, Tensor], model: nn.Module, trained: Found) -> dict[str, Tensor]:
    """Return `state`, unless `model` is wired otherwise than `trained`, or has other parts."""
    if trained := trained or _of_shipped_tensors(state):
        for net in foldnets_in(model):
            if net.skips[: len(trained.skips)] != trained.skips[: len(net.skips)]:  # the shapes tell another depth
                raise FoldNetError(
                    f"these weights were trained with another wiring, {_as_keyword(trained.skips)}. Build the model "
                    "with that, or to rewire them on purpose, copy them over with load_state_dict"
                )
            check_parts(net, trained.parts)
    return state


def check_parts(net: FoldNet, trained: Mapping[str, object]) -> None:
    """An activation or a norm that the caller has chosen stands, as when timm's weights get a frozen BatchNorm."""
    for key, default in parts.DEFAULTS.items():
        ours = getattr(net, key)
        theirs = trained.get(key, ours)
        if ours != theirs and (key == "block" or ours == default):
            raise FoldNetError(
                f"these weights were trained with {key}={theirs!r}. Build the model with that, "
                "or to change it on purpose, copy them over with load_state_dict"
            )


def foldnets_in(model: nn.Module) -> list[FoldNet]:
    return [module for module in model.modules() if isinstance(module, FoldNet)]


def _as_keyword(skips: list[int]) -> str:
    folds = (fold for fold in range(1, len(skips) + 2) if skip_sources(fold, len(skips)) == skips)
    return next((f"fold={fold}" for fold in folds), f"skips={skips}")


def of_source(cfg: PretrainedCfg, cache_dir: str | Path | None) -> Found:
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


def of_file(path: Path) -> Found:
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        found = _of_metadata({key: json.loads(metadata[key]) for key in (SKIPS, PARTS, GRID) if key in metadata})
    else:  # as timm reads it: tensors and plain values only
        found = _of_checkpoint(private.torch_load(str(path), weights_only=True, mmap=zipfile.is_zipfile(path)))
    return found or (_of_folder(path.parent) if path.name in DESCRIBED_FILES else None)


def _of_metadata(metadata: Mapping[str, Any]) -> Found:
    return Trained(metadata[SKIPS], metadata.get(PARTS, {}), metadata.get(GRID)) if SKIPS in metadata else None


def _of_state(state: object) -> Found:
    by_module = getattr(state, "_metadata", {})
    return next(filter(None, map(_of_metadata, by_module.values())), None)


def _of_checkpoint(checkpoint: Mapping[str, object]) -> Found:
    """A state dict, or a dict that holds one."""
    for state in (checkpoint, *(checkpoint.get(key) for key in ("state_dict", "model"))):
        if found := _of_state(state):
            return found
    return of_arguments(str(checkpoint.get("arch")), getattr(checkpoint.get("args"), "model_kwargs", None) or {})


def _of_folder(folder: Path) -> Found:
    try:
        _, architecture, arguments = private.load_model_config_from_path(folder)
    except (FileNotFoundError, KeyError):  # it has no config.json, or that of another library
        return None
    return of_arguments(architecture, arguments)


def _of_repo(repo: str, cache_dir: str | Path | None) -> Found:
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


def of_arguments(architecture: str, arguments: Mapping[str, object]) -> Found:
    size = parse_name(architecture.partition(".")[0])
    if size is None:
        return None
    if isinstance(skips := arguments.get("skips"), list | tuple):
        return Trained(list(skips), arguments)
    size |= {key: value for key, value in arguments.items() if key in size and isinstance(value, int)}
    check_size(**size)
    return Trained(skip_sources(size["fold"], size["depth"]), arguments)


def _of_shipped_tensors(state: Mapping[str, Tensor]) -> Found:
    """Recognise a copy of shipped weights by the last BatchNorm's statistics, which any training would change."""
    for name in weights.shipped():
        found, path = of_arguments(name, {}), weights.HUB / name / weights.WEIGHTS
        assert found is not None
        key = f"blocks.{len(found.skips) - 1}.norm2.running_var"
        if key in state and path.is_file():
            with safe_open(path, "pt") as file:
                ours = file.get_tensor(key)
            if torch.equal(state[key].to(ours), ours):
                return found
    return None
