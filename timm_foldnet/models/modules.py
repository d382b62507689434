"""Taking in a caller's own `nn.Module`, so that the rest of the package can treat it as a timm model."""

from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import torch
from torch import nn

from timm_foldnet.errors import FoldNetError
from timm_foldnet.models import storage
from timm_foldnet.models.config import model_args
from timm_foldnet.models.foldnet import FoldNet
from timm_foldnet.models.interface import TimmModel, output_layers


def adopt(module: object) -> TimmModel:
    """A float32 copy on the CPU that has a `pretrained_cfg`. The caller's module stays as it is."""
    if not isinstance(module, nn.Module):
        raise FoldNetError(f"the model must be a name, a folder or an nn.Module, got {type(module).__name__}")
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    model = cast(TimmModel, deepcopy(module).float().cpu())
    if not getattr(model, "pretrained_cfg", None):
        first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
        model.pretrained_cfg = {"architecture": storage.CUSTOM, "crop_pct": 1.0}
        if first:  # a side of 0 stands for one that is not known
            model.pretrained_cfg["input_size"] = (first.in_channels, 0, 0)
        if isinstance(model, FoldNet):  # built by its constructor
            name = f"foldnet{model.fold}_h{model.num_features}_n{len(model.blocks)}"
            twin = storage.create_on_meta(name, in_chans=model.in_chans, **model_args(model))
            model.pretrained_cfg = twin.pretrained_cfg | {"label_names": None, "license": None}
    if channels := getattr(model, "in_chans", None):  # timm leaves the config's count at 3
        model.pretrained_cfg["input_size"] = (channels, *model.pretrained_cfg["input_size"][1:])
    model.num_classes = len(output_layers(model)[0].weight)
    return model


def has_known_size(cfg: dict) -> bool:
    return bool(cfg.get("input_size", (0, 0, 0))[1])


@torch.no_grad()
def mark_if_custom(model: TimmModel) -> None:
    """Mark a model that timm would not rebuild from its config, as after a layer was replaced."""
    if model.pretrained_cfg["architecture"] == storage.CUSTOM:
        return
    images = torch.randn(2, *model.pretrained_cfg["input_size"], generator=torch.Generator().manual_seed(0))
    try:
        with TemporaryDirectory() as scratch, torch.random.fork_rng([]):
            storage.save_model(model, Path(scratch))
            rebuilt = storage.create(scratch, pretrained=True)
        same = torch.allclose(rebuilt.eval()(images), model.eval()(images), rtol=1e-3, atol=1e-5)
    except (RuntimeError, ValueError):
        same = False
    if not same:
        model.pretrained_cfg["architecture"] = storage.CUSTOM
