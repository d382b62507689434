"""Any timm model to and from a folder in the layout of a Hub repo."""

import difflib
import json
import re
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import timm
import torch
from safetensors import SafetensorError
from safetensors.torch import save
from timm.data import ImageNetInfo, infer_imagenet_subset
from timm.models._hub import load_model_config_from_hf, load_model_config_from_path, save_config_for_hf
from timm.models._input import _filter_model_args
from torch.nn.modules.module import register_module_parameter_registration_hook

from timm_foldnet.errors import FoldNetError, brief
from timm_foldnet.files import check_version, read_json, write_bytes, write_json
from timm_foldnet.models.config import MAX_PARAMETERS, CfgWithIncoherence, check_same_wiring, model_args, parse_name
from timm_foldnet.models.foldnet import FoldNet
from timm_foldnet.models.registry import register
from timm_foldnet.models.weights import CONFIG, WEIGHTS

FORMAT_VERSION = 1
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


def create(source: str, pretrained: bool, **kwargs: Any) -> Any:
    """`timm.create_model` for a name, folder or Hub repo, with any FoldNet size known and errors in one line."""
    name = timm_name(source)
    scheme, _, place = name.partition(":") if ":" in name else ("", "", name)
    try:
        architecture = name.partition(".")[0]
        if scheme == "local-dir":
            config = read_json(Path(place) / CONFIG)
            check_version(Path(place) / CONFIG, config.get("foldnet_format_version", FORMAT_VERSION), FORMAT_VERSION)
            if pretrained and not (Path(place) / WEIGHTS).is_file():
                raise FoldNetError(f"{place} has no {WEIGHTS}. Copy the whole folder, or finish its training")
        if scheme:
            read_config = load_model_config_from_path if scheme == "local-dir" else load_model_config_from_hf
            cfg, architecture, arguments = read_config(place)
        if parse_name(architecture):
            register(architecture)
            if scheme and pretrained and kwargs.keys() & {"fold", "skips"}:
                check_same_wiring((parse_name(architecture) or {}) | arguments, kwargs)
        if not timm.is_model(architecture):
            close = difflib.get_close_matches(architecture, timm.list_models(), 1)
            hint = f"Did you mean {close[0]}?" if close else "Give a timm name such as foldnet2_h64_n16, or a folder"
            raise FoldNetError(f"unknown model {architecture!r}. {hint}")
        if scheme and not parse_name(architecture):  # a FoldNet checks its own size
            _check_foreign_size(architecture, {"num_classes": cfg.get("num_classes"), **arguments})
        return timm.create_model(name, pretrained=pretrained, **kwargs)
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


def create_on_meta(source: str, **kwargs: Any) -> Any:
    """The model with no memory behind its weights, which is enough to count and trace them."""
    with torch.device("meta"):
        return create(source, False, **kwargs)


def _check_foreign_size(architecture: str, arguments: dict[str, Any]) -> None:
    """Build the model with no memory behind it, and stop as soon as it is absurd."""
    numbers = re.findall(r"(?<![\d.])\d+", json.dumps({k: v for k, v in arguments.items() if k != "num_classes"}))
    if max(map(int, numbers), default=0) > MAX_ARGUMENT:
        raise ValueError(f"an argument in its config is past the limit of {MAX_ARGUMENT:,}")
    tensors = weights = 0

    def count(module: Any, name: str, parameter: torch.Tensor) -> None:
        nonlocal tensors, weights
        tensors, weights = tensors + 1, weights + parameter.numel()
        if tensors > MAX_TENSORS or weights > MAX_PARAMETERS:
            raise ValueError(f"it is past the limit of {MAX_PARAMETERS:,} parameters in {MAX_TENSORS:,} tensors")

    with register_module_parameter_registration_hook(count), torch.device("meta"):
        timm.create_model(architecture, device="meta", **_filter_model_args(arguments))


def label_names(model: Any) -> list[str] | None:
    names = model.pretrained_cfg.get("label_names")
    if isinstance(names, dict):
        return [str(names.get(str(i), names.get(i, f"unnamed {i}"))) for i in range(model.num_classes)]
    if names is None and not isinstance(model, FoldNet) and (subset := infer_imagenet_subset(model)):
        names = ImageNetInfo(subset).label_names()
    return None if names is None else list(names)


def save_model(model: Any, folder: Path, labels: list[str], preprocessing: Any, half: bool = False) -> None:
    """Write config.json and model.safetensors, which `timm.create_model("local-dir:...")` loads."""
    with TemporaryDirectory() as scratch:
        path = Path(scratch) / CONFIG
        save_config_for_hf(model, str(path), {"label_names": labels}, data_config=asdict(preprocessing))
        config = json.loads(path.read_bytes())
    nested = config["pretrained_cfg"]
    for stale in ("label_names", "label_descriptions", "tag", "description"):
        nested.pop(stale, None)
    del config["model_args"]["num_classes"]  # transformers passes it too, and the two would collide
    if isinstance(model, FoldNet):
        config["model_args"] |= model_args(model)
        config["incoherence"] = nested.pop("incoherence")  # timm rejects fields that it does not know in there
        nested["pool_size"] = [side // model.patch_size for side in preprocessing.input_size[1:]]
    elif isinstance(model.pretrained_cfg, CfgWithIncoherence):
        config["incoherence"] = model.pretrained_cfg["incoherence"]
    state = {
        key: value.to("cpu", torch.float16 if half and value.is_floating_point() else None, copy=True).contiguous()
        for key, value in model.state_dict().items()
    }
    write_bytes(folder / WEIGHTS, save(state, {"format": "pt"}))
    # Without "dtype", transformers would compute in the precision that the weights are stored in.
    write_json(folder / CONFIG, {**config, "dtype": "float32", "foldnet_format_version": FORMAT_VERSION})
