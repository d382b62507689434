"""Any timm model to and from a folder in the layout of a Hub repo."""

import difflib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import save
from timm.data import ImageNetInfo, infer_imagenet_subset
from timm.models import PretrainedCfg, load_model_config_from_hf
from torch.nn.modules.module import register_module_parameter_registration_hook

from timm_foldnet.errors import FoldNetError, brief
from timm_foldnet.files import check_version, read_json, write_bytes, write_json
from timm_foldnet.models import parts
from timm_foldnet.models.config import MAX_PARAMETERS, CfgWithIncoherence, model_args, parse_name
from timm_foldnet.models.foldnet import PARTS, FoldNet
from timm_foldnet.models.interface import TimmModel
from timm_foldnet.models.registry import register
from timm_foldnet.models.weights import CONFIG, DATA_FIELDS, WEIGHTS
from timm_foldnet.private import filter_model_args, load_model_config_from_path, save_config_for_hf

FORMAT_VERSION = 1
CUSTOM = "custom"  # the architecture of a module that timm cannot build
MAX_ARGUMENT, MAX_TENSORS = 50_000, 3000


def timm_name(source: str) -> str:
    """A name, folder or `hf-hub:` repo as timm's factory wants it."""
    path = Path(source.removeprefix("local-dir:")).expanduser()
    if (path / CONFIG).is_file():
        return f"local-dir:{path.resolve()}"
    if not source.startswith("hf-hub:") and (source.startswith("local-dir:") or path.name != source):
        raise FoldNetError(f"no {CONFIG} in {path}. Give a run folder, a model name, or hf-hub:OWNER/REPO")
    return source


def has_own_weights(source: str) -> bool:
    return ":" in timm_name(source)


def folder_of(source: str) -> Path | None:
    scheme, _, place = timm_name(source).partition(":")
    return Path(place) if scheme == "local-dir" else None


@dataclass(frozen=True)
class Config:
    """What is known of a model before it is built."""

    architecture: str
    pretrained_cfg: dict[str, Any]
    model_args: dict[str, Any]


@contextmanager
def one_line_errors(source: str) -> Iterator[None]:
    try:
        yield
    except FoldNetError:
        raise
    except SafetensorError as error:
        raise FoldNetError(f"the weights of {source} are damaged ({brief(error)}). Get a new copy") from error
    except (ValueError, TypeError, KeyError, RuntimeError, AssertionError) as error:
        sizes = "A FoldNet's sizes are fold, dim, depth, kernel_size and patch_size"
        advice = sizes if "FoldNet.__init__" in str(error) else "Check its name, config and arguments"
        raise FoldNetError(f"cannot build {source}: {brief(error)}. {advice}") from error
    except Exception as error:  # the Hub's clients raise many unrelated types
        raise FoldNetError(
            f"cannot fetch {source}: {brief(error)}. Check the name and the network, or give a local folder"
        ) from error


def read_config(source: str) -> Config:
    """The config of a name, folder or Hub repo. A FoldNet of any size becomes known to timm."""
    name, cfg, arguments = timm_name(source), None, {}
    architecture = name.partition(".")[0]
    with one_line_errors(source):
        if folder := folder_of(source):
            config = read_json(folder / CONFIG)
            check_version(folder / CONFIG, config.get("foldnet_format_version", FORMAT_VERSION), FORMAT_VERSION)
            cfg, architecture, arguments = load_model_config_from_path(folder)
        elif ":" in name:
            cfg, architecture, arguments = load_model_config_from_hf(name.partition(":")[2])
        if architecture == CUSTOM:
            raise FoldNetError(
                f"{source} holds the weights of a module that timm cannot build. Use the model that train() returned, "
                f"or build the module and load {WEIGHTS} into it"
            )
        if parse_name(architecture):
            register(architecture)
        if not timm.is_model(architecture):
            close = difflib.get_close_matches(architecture, timm.list_models(), 1)
            hint = f"Did you mean {close[0]}?" if close else "Give a timm name such as foldnet2_h64_n16, or a folder"
            raise FoldNetError(f"unknown model {architecture!r}. {hint}")
        return Config(architecture, cfg or (timm.get_pretrained_cfg(name) or PretrainedCfg()).to_dict(), arguments)


def create(source: str, pretrained: bool, **kwargs: Any) -> TimmModel:
    """`timm.create_model` for a name, folder or Hub repo, with any FoldNet size known and errors in one line."""
    config, folder = read_config(source), folder_of(source)
    if pretrained and folder and not (folder / WEIGHTS).is_file():
        raise FoldNetError(f"{folder} has no {WEIGHTS}. Copy the whole folder, or finish its training")
    with one_line_errors(source):
        if has_own_weights(source) and not parse_name(config.architecture):  # a FoldNet checks its own size
            classes = config.pretrained_cfg.get("num_classes")
            _check_foreign_size(config.architecture, {"num_classes": classes, **config.model_args})
        model = cast(TimmModel, timm.create_model(timm_name(source), pretrained=pretrained, **kwargs))
    model.base_model = read_json(folder / CONFIG).get("base_model") if folder and pretrained else None
    return model


def create_on_meta(source: str, **kwargs: Any) -> TimmModel:
    """The model with no memory behind its weights, which is enough to count and trace them."""
    with torch.device("meta"):
        return create(source, False, **kwargs)


def _check_foreign_size(architecture: str, arguments: dict[str, Any]) -> None:
    """Build the model with no memory behind it, and stop as soon as it is absurd."""
    numbers = re.findall(r"(?<![\d.])\d+", json.dumps({k: v for k, v in arguments.items() if k != "num_classes"}))
    if max(map(int, numbers), default=0) > MAX_ARGUMENT:
        raise ValueError(f"an argument in its config is past the limit of {MAX_ARGUMENT:,}")
    tensors = weights = 0

    def count(module: torch.nn.Module, name: str, parameter: torch.Tensor) -> None:
        nonlocal tensors, weights
        tensors, weights = tensors + 1, weights + parameter.numel()
        if tensors > MAX_TENSORS or weights > MAX_PARAMETERS:
            raise ValueError(f"it is past the limit of {MAX_PARAMETERS:,} parameters in {MAX_TENSORS:,} tensors")

    with register_module_parameter_registration_hook(count), torch.device("meta"):
        timm.create_model(architecture, device="meta", **filter_model_args(arguments))


def label_names(model: TimmModel) -> list[str] | None:
    names = model.pretrained_cfg.get("label_names")
    if isinstance(names, dict):
        return [str(names.get(str(i), names.get(i, f"unnamed {i}"))) for i in range(model.num_classes)]
    if names is None and not isinstance(model, FoldNet) and (subset := infer_imagenet_subset(model)):
        names = ImageNetInfo(subset).label_names()
    return None if names is None else list(names)


def _config_of(model: TimmModel) -> dict[str, Any]:
    cfg = model.pretrained_cfg
    labels, data_config = label_names(model) or [], {key: cfg[key] for key in DATA_FIELDS if key in cfg}
    if cfg["architecture"] == CUSTOM:
        return {"architecture": CUSTOM, "label_names": labels, "pretrained_cfg": data_config}
    # timm has noted the classes that were given, which JSON cannot hold.
    names = {key: getattr(model, key) for key in parts.DEFAULTS} if isinstance(model, FoldNet) else None
    with TemporaryDirectory() as scratch:
        path = Path(scratch) / CONFIG
        save_config_for_hf(model, str(path), {"label_names": labels}, names, data_config)
        config = json.loads(path.read_bytes())
    nested = config["pretrained_cfg"]
    for stale in ("label_names", "label_descriptions", "tag", "description", PARTS):
        nested.pop(stale, None)
    # transformers passes the number of classes too, and the two would collide. timm leaves it out from 1.1 on.
    config.setdefault("model_args", {}).pop("num_classes", None)
    if isinstance(model, FoldNet):
        noted = {key: value for key, value in config["model_args"].items() if key not in parts.DEFAULTS}
        config["model_args"] = noted | model_args(model)
        if model.own_parts():  # again, where transformers' `model_args` cannot replace them
            config[PARTS] = model.own_parts()
        config["incoherence"] = nested.pop("incoherence")  # timm rejects fields that it does not know in there
        nested["pool_size"] = [side // model.patch_size for side in cfg["input_size"][1:]]
    elif isinstance(cfg, CfgWithIncoherence):
        config["incoherence"] = cfg["incoherence"]
    return config


def save_config(model: TimmModel, folder: Path) -> None:
    """Write config.json, with the labels and the preprocessing in `model.pretrained_cfg`."""
    base_model = getattr(model, "base_model", None)
    config = _config_of(model) | ({"base_model": base_model} if base_model else {})
    # Without "dtype", transformers would compute in the precision that the weights are stored in.
    write_json(folder / CONFIG, {**config, "dtype": "float32", "foldnet_format_version": FORMAT_VERSION})


def save_model(model: TimmModel, folder: Path, half: bool = False) -> None:
    """Write model.safetensors and config.json, which `timm.create_model("local-dir:...")` loads."""
    state = {
        key: value.to("cpu", torch.float16 if half and value.is_floating_point() else None, copy=True).contiguous()
        for key, value in model.state_dict().items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    facts = model.weights_metadata() if isinstance(model, FoldNet) else {}
    metadata = {"format": "pt"} | {key: json.dumps(value) for key, value in facts.items()}
    write_bytes(folder / WEIGHTS, _safetensors(state, metadata))
    save_config(model, folder)


def _safetensors(state: dict[str, torch.Tensor], metadata: dict[str, str]) -> bytes:
    """The same bytes for the same weights. The library writes the keys of the metadata in a random order."""
    content = save(state, metadata)
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end]) | {"__metadata__": metadata}
    ordered = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    return b"".join((content[:8], ordered.ljust(end - 8), memoryview(content)[end:]))
