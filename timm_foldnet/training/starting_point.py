"""The model that a run starts from: what is known of it beforehand, and building it once with its new head."""

import hashlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from timm_foldnet.data.dataset import Dataset
from timm_foldnet.data.known import is_wordnet_id
from timm_foldnet.data.labels import positions
from timm_foldnet.errors import FoldNetError
from timm_foldnet.files import read_json
from timm_foldnet.inference.trained import ModelSource, run_folder_of, say_if_unfinished
from timm_foldnet.models import parts, storage
from timm_foldnet.models.config import parse_name
from timm_foldnet.models.foldnet import PATCH_SIZE, FoldNet
from timm_foldnet.models.interface import TimmModel, output_layers
from timm_foldnet.models.modules import adopt, has_known_size
from timm_foldnet.models.resampling import grid_of, with_grid
from timm_foldnet.models.weights import IMAGENET_LICENSE, RECORD, shipped
from timm_foldnet.run_folder.folder import RunFolder
from timm_foldnet.training.options import DEFAULT_MODEL, TrainOptions
from timm_foldnet.training.recipes import Recipe

USUAL_SIDE = 224  # for a module with no config


def model_name(model: ModelSource) -> str:
    """A name as it is, a folder by its whole path, and a module by its class and a digest of its weights."""
    if isinstance(model, nn.Module):
        digest = hashlib.sha256()
        for value in model.state_dict().values():
            digest.update(value.cpu().double().numpy().tobytes())
        return f"<{type(model).__name__} {digest.hexdigest()[:8]}>"
    place = Path(str(model).removeprefix("local-dir:")).expanduser()
    is_folder = (place / storage.CONFIG).is_file() or (place.name != model and not str(model).startswith("hf-hub:"))
    return f"local-dir:{place.resolve()}" if is_folder else str(model)


@dataclass(frozen=True)
class StartingPoint:
    name: str
    pretrained: bool
    cfg: dict[str, Any]  # timm's
    kwargs: dict[str, Any]
    is_foldnet: bool
    takes_any_size: bool  # whether one built model does, as a FoldNet with the paper's layers
    run: RunFolder | None  # the run that it came from
    module: TimmModel | None = None  # a copy of the caller's own

    @classmethod
    def of(cls, options: TrainOptions) -> "StartingPoint":
        source = DEFAULT_MODEL if options.model is None else options.model
        kwargs: dict[str, Any] = (options.model_kwargs or {}) | (
            {"in_chans": options.in_chans} if options.in_chans else {}
        )
        if not isinstance(source, str):
            module = adopt(source)
            if options.model_kwargs or options.drop or options.drop_path:
                raise FoldNetError("model_kwargs, drop and drop_path are for building a model. Set them on the module")
            is_foldnet, pretrained = isinstance(module, FoldNet), options.pretrained is not False
            any_size = is_foldnet and not hasattr(module, "img_size")
            run = run_folder_of(source)
            return cls(model_name(source), pretrained, module.pretrained_cfg, {}, is_foldnet, any_size, run, module)
        config, run = storage.read_config(source), run_folder_of(source)
        say_if_unfinished(run)
        is_foldnet = parse_name(config.architecture) is not None
        pretrained = bool(options.pretrained) or storage.has_own_weights(source)
        cfg, any_size = config.pretrained_cfg, False
        if is_foldnet:
            with storage.one_line_errors(source):
                any_size = not parts.has_fixed_size(parts.name_of((config.model_args | kwargs).get("block", "conv")))
                if pretrained and "patch_size" in kwargs:  # its stem will be resampled
                    grid = grid_of(cfg["input_size"], config.model_args.get("patch_size", PATCH_SIZE))
                    cfg = cfg | with_grid(cfg, grid, kwargs["patch_size"])
        elif any(map(callable, kwargs.values())):
            raise FoldNetError(
                "a class in model_kwargs cannot be saved for this model. Build the module, and pass that"
            )
        return cls(model_name(source), pretrained, cfg, kwargs, is_foldnet, any_size, run)

    @property
    def own_size(self) -> tuple[int, int]:
        size = self.kwargs.get("img_size") or (self.cfg["input_size"][1:] if has_known_size(self.cfg) else USUAL_SIDE)
        return (size, size) if isinstance(size, int) else (size[0], size[1])

    @property
    def has_fixed_size(self) -> bool:
        return bool(self.cfg.get("fixed_input_size")) or (self.is_foldnet and not self.takes_any_size)

    def knows(self, classes: list[str]) -> bool:
        names = self.cfg.get("label_names")
        return self.pretrained and isinstance(names, list | tuple) and bool((positions(classes, names) >= 0).all())

    def was_trained_on(self, dataset: Dataset) -> bool:
        """Whether these are published weights for what looks like this very dataset."""
        folder = None if self.module else storage.folder_of(self.name)
        record = read_json(folder / RECORD) if folder and (folder / RECORD).is_file() else None
        record = record or shipped().get(f"{self.cfg.get('architecture')}.{self.cfg.get('tag')}")
        if not (record and self.knows(dataset.classes)):
            return False
        return math.isclose(record["training"][-1]["images"], len(dataset.split("train").labels), rel_tol=0.05)

    def build(self, classes: list[str], size: tuple[int, int], recipe: Recipe) -> TimmModel:
        model = self.module
        if model is None:
            sized = {"img_size": size} if self.has_fixed_size else {}
            model = storage.create(self.name, self.pretrained, **(dropout_arguments(recipe) | sized | self.kwargs))
            if isinstance(model, FoldNet) and not self.pretrained:
                _initialise(model, recipe)
        self._inherit_terms(model, classes)
        _replace_head(model, classes, self.pretrained)
        return model

    def _inherit_terms(self, model: TimmModel, classes: list[str]) -> None:
        """Trained weights pass on their licence and their name. ImageNet's images bring its terms."""
        cfg, folder = model.pretrained_cfg, None if self.module else storage.folder_of(self.name)
        if not self.pretrained:
            cfg["license"] = None
        elif folder and (folder / RECORD).is_file():
            model.base_model = read_json(folder / RECORD)["name"]
        elif self.name.startswith("hf-hub:"):
            model.base_model = self.name.removeprefix("hf-hub:").partition("@")[0]
        elif not (folder or self.module):  # those two keep the one that they have
            own_id = (cfg.get("hf_hub_id") or "").partition("@")[0]
            model.base_model = own_id or ".".join(filter(None, (cfg["architecture"], cfg.get("tag"))))
        if all(map(is_wordnet_id, classes)):
            cfg["license"] = IMAGENET_LICENSE


def dropout_arguments(recipe: Recipe) -> dict[str, float | None]:
    return {"drop_rate": recipe.drop or None, "drop_path_rate": recipe.drop_path or None}


@torch.no_grad()
def _initialise(model: FoldNet, recipe: Recipe) -> None:
    """Layers that start quiet, with filters that pass a pixel on, learn faster. A user's block stays as it is."""
    if model.block not in parts.BUILT_IN_BLOCKS:
        return
    centre = model.kernel_size // 2
    for layer in model.blocks:
        if (gain := getattr(layer.norm2, "weight", None)) is not None:
            gain.fill_(recipe.branch_gain)
        if model.block == "conv":
            layer.get_parameter("depthwise.weight")[:, :, centre, centre] += recipe.identity_gain


def _replace_head(model: TimmModel, classes: list[str], pretrained: bool) -> None:
    """Give the model one output a class. If trained weights know all the classes, their rows of the head stay."""
    old = output_layers(model) if model.num_classes else []
    rows = positions(classes, (pretrained and storage.label_names(model)) or [])
    kept = [{key: value[rows] for key, value in layer.state_dict().items()} for layer in old if (rows >= 0).all()]
    if hasattr(model, "reset_classifier"):
        model.reset_classifier(len(classes))
    elif model.num_classes != len(classes):
        if not isinstance(layer := old[0], nn.Linear):
            raise FoldNetError(f"the module has {model.num_classes} outputs, and the data has {len(classes)} classes")
        name = next(name for name, module in model.named_modules() if module is layer)
        model.set_submodule(name, nn.Linear(layer.in_features, len(classes)))
    for layer, state in zip(output_layers(model), kept, strict=False):
        layer.load_state_dict(state)
