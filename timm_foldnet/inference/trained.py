"""Opening a trained model for inference, with its class names and its preprocessing."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from timm.data import resolve_data_config
from torch import nn

from timm_foldnet.data.preprocessing import Preprocessing
from timm_foldnet.errors import FoldNetError
from timm_foldnet.models import storage
from timm_foldnet.models.interface import TimmModel
from timm_foldnet.models.modules import adopt, has_known_size
from timm_foldnet.options import TRAINED_HELP, Options, option, source, whole
from timm_foldnet.progress import say
from timm_foldnet.run_folder.folder import RunFolder

ModelSource = str | Path | nn.Module


@dataclass(frozen=True)
class ModelOptions(Options):
    model: ModelSource = option(source("NAME"), TRAINED_HELP)


@dataclass(frozen=True, kw_only=True)
class SizeOptions(Options):
    img_size: int | None = option(whole(1), "side of the images (default: the model's own)", group="execution")


def open_model(model: ModelSource | None, img_size: int | None = None) -> TimmModel:
    """The model in eval mode. A caller's module is copied."""
    if model is None:
        raise FoldNetError(f"--model is required: {TRAINED_HELP}")
    opened = storage.create(model, pretrained=True) if isinstance(model, str) else adopt(model)
    say_if_unfinished(run_folder_of(model))
    cfg = opened.pretrained_cfg
    if img_size:
        if cfg.get("fixed_input_size") and tuple(cfg["input_size"][1:]) != (img_size, img_size):
            raise FoldNetError(f"this model takes images of {cfg['input_size'][1]} pixels only. Leave --img-size out")
        cfg["input_size"] = (cfg.get("input_size", (3,))[0], img_size, img_size)
    elif not has_known_size(cfg):
        raise FoldNetError("the module has no timm config to tell the size of its images. Give img_size")
    return opened.eval()


def run_folder_of(model: ModelSource) -> RunFolder | None:
    """The run that a folder holds, or that a module was returned by."""
    path = storage.folder_of(model) if isinstance(model, str) else getattr(model, "run_folder", None)
    return RunFolder(path) if path and RunFolder(path).is_run else None


def say_if_unfinished(run: RunFolder | None) -> None:
    if run and (position := run.unfinished_at()):
        say(f"note    {run.path} is an unfinished run, at {position}. foldnet train --resume continues it")


def model_preprocessing(model: TimmModel, **overrides: Any) -> Preprocessing:
    config = resolve_data_config(overrides, model=model)
    for key in ("mean", "std"):  # timm keeps three values for a model adapted to one channel
        if len(config[key]) != (channels := config["input_size"][0]):
            config[key] = (sum(config[key]) / len(config[key]),) * channels
    return Preprocessing.from_config(config)


def describe_inputs(model: TimmModel, labels: list[str], preprocessing: Preprocessing) -> None:
    """Put the class names and the preprocessing into the model's config, from where they are saved."""
    model.pretrained_cfg.update(asdict(preprocessing), label_names=labels, num_classes=len(labels))
    model.num_classes = len(labels)


def class_names(model: TimmModel) -> list[str] | None:
    """None if the config does not name each class."""
    names = storage.label_names(model)
    return names if names and len(names) == model.num_classes else None


def numbered(model: TimmModel) -> list[str]:
    return [str(index) for index in range(model.num_classes)]
