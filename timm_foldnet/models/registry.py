"""Registration with timm: the paper's configurations, the shipped weights, and any other name on request."""

import dataclasses
from typing import Any

from timm.models import (
    DefaultCfg,
    PretrainedCfg,
    build_model_with_cfg,
    create_model,
    generate_default_cfgs,
    is_model,
    register_model,
)
from torch import Tensor, nn

from timm_foldnet.errors import FoldNetError
from timm_foldnet.graph.wiring import skip_sources
from timm_foldnet.models import foldnet, patches, provenance, weights
from timm_foldnet.models.config import (
    FoldNetCfg,
    check_size,
    model_args,
    parse_name,
    refresh_cfg,
    wiring_incoherence,
)
from timm_foldnet.models.features import FoldNetFeatures
from timm_foldnet.models.foldnet import PATCH_SIZE, FoldNet
from timm_foldnet.models.growth import grown_state
from timm_foldnet.models.interface import TimmModel
from timm_foldnet.models.resampling import grid_of, patch_size_of, with_grid, with_patch_size
from timm_foldnet.paper import EXPERIMENTS
from timm_foldnet.private import mark_as_loaded, resolve_pretrained_cfg

PAPER_MODELS = sorted({name for experiment in EXPERIMENTS.values() for name in experiment.architectures()})

# timm lists an entrypoint under its module, as in `list_models(module="foldnet")`, and reads the configs from there.
default_cfgs: dict[str, DefaultCfg] = {}
vars(foldnet).update(default_cfgs=default_cfgs, __all__=["FoldNet"])


def register(name: str) -> None:
    """Make `foldnet{d}_h{h}_n{n}` known to timm. Registering a name again does nothing."""
    size = parse_name(name)
    if size is None:
        raise ValueError(f"{name!r} is not of the form foldnet{{d}}_h{{h}}_n{{n}}, such as foldnet2_h64_n16")
    if is_model(name):
        return
    check_size(**size)
    base = _base_cfg(name)
    tagged: dict[str, Any] = {
        f"{name}.{tag}": dataclasses.replace(base, **fields) for tag, fields in weights.tags(name).items()
    }
    default_cfgs.update(generate_default_cfgs(tagged or {name: base}))

    def entrypoint(pretrained: bool = False, **kwargs: Any) -> nn.Module:
        depth = {"depth": len(kwargs["skips"])} if isinstance(kwargs.get("skips"), list | tuple) else {}
        return _create(name, pretrained, **{**size, **depth, **kwargs})

    entrypoint.__name__ = entrypoint.__qualname__ = name
    entrypoint.__module__ = foldnet.__name__
    setattr(foldnet, name, register_model(entrypoint))


def _base_cfg(name: str) -> FoldNetCfg:
    size = parse_name(name) or {}
    return FoldNetCfg(
        input_size=(3, 32, 32),
        pool_size=(16, 16),
        crop_pct=1.0,
        first_conv="stem.conv",
        classifier="head",
        license="apache-2.0",
        incoherence=wiring_incoherence(tuple(skip_sources(size["fold"], size["depth"]))),
    )


def _create(
    name: str,
    pretrained: bool,
    pretrained_cfg: str | dict[str, Any] | PretrainedCfg | None = None,
    pretrained_cfg_overlay: dict[str, Any] | None = None,
    **kwargs: Any,
) -> nn.Module:
    if isinstance(pretrained_cfg, dict):  # from the Hub or a folder; timm's own class would reject `incoherence`
        pretrained_cfg = FoldNetCfg(**pretrained_cfg)
    cfg = resolve_pretrained_cfg(name, pretrained_cfg, pretrained_cfg_overlay)  # type: ignore[arg-type]
    is_shipped = False
    if pretrained:
        cfg, is_shipped = weights.checked_source(name, cfg, kwargs.get("cache_dir"))

    def checked(state: dict[str, Tensor], model: FoldNet) -> dict[str, Tensor]:
        trained = (
            provenance.of_arguments(name, {}) if is_shipped else provenance.of_source(cfg, kwargs.get("cache_dir"))
        )
        provenance.check(state, model, trained)
        config: Any = model.pretrained_cfg
        grid = trained.grid if trained and not cfg.source else None  # a folder or a repo has a config of its own
        if grid is None and patch_size_of(state) != model.patch_size:
            described = kwargs.get("pretrained_model_args", {}).get("patch_size", PATCH_SIZE)
            grid = grid_of(config["input_size"], described)
        if grid and "input_size" not in (pretrained_cfg_overlay or {}):
            config.update(with_grid(config, grid, model.patch_size))
        state = with_patch_size(state, model.patch_size)
        return weights.fitted(state, model)

    depth = kwargs["depth"]
    quarters = sorted({-(-depth * quarter // 4) - 1 for quarter in (1, 2, 3, 4)}) if isinstance(depth, int) else []
    model = build_model_with_cfg(
        FoldNet,
        name,
        pretrained,
        pretrained_cfg=cfg,  # type: ignore[arg-type]
        pretrained_filter_fn=checked,
        feature_cfg={"out_indices": tuple(quarters), "feature_cls": FoldNetFeatures},
        **kwargs,
    )
    if isinstance(model, FoldNet):
        refresh_cfg(model, new_head=model.num_classes != cfg.num_classes)
    else:  # timm gave the feature extractor a config of its own
        wiring = skip_sources(kwargs["fold"], depth) if kwargs.get("skips") is None else kwargs["skips"]
        skips = next((m.skips for m in model.modules() if isinstance(m, FoldNet)), wiring)
        model.pretrained_cfg["incoherence"] = wiring_incoherence(tuple(skips))
        if pretrained:
            mark_as_loaded(model)
    return model


def grow(model: nn.Module, name: str, **kwargs: Any) -> TimmModel:
    """A new model of the larger size `name` that computes what `model` does.

    `kwargs` go to `timm.create_model`. Another `patch_size` resamples the stem, as it does there.
    """
    if not isinstance(model, FoldNet):
        raise TypeError(f"expected a FoldNet, got {type(model).__name__}")
    # A norm across channels would change with the width.
    if special := (model_args(model).keys() | kwargs.keys()) & {"skips", "block", "norm_layer"}:
        raise FoldNetError(f"only the paper's wiring and layers can grow, and this model has its own {min(special)}")
    register(name)
    kept = {key: getattr(model, key) for key in ("kernel_size", "in_chans", "num_classes", "act_layer")}
    kept["patch_size"] = kwargs.pop("patch_size", model.patch_size)
    fields = (*weights.DATA_FIELDS, "num_classes", "label_names", "label_descriptions", "license")
    cfg = {key: value for key, value in getattr(model, "pretrained_cfg", {}).items() if key in fields}
    like = model.stem.conv.weight
    larger: Any = create_model(
        name,
        pretrained_cfg=dataclasses.replace(_base_cfg(name), **cfg),
        global_pool=model.global_pool.pool_type,
        device=like.device,
        dtype=like.dtype,
        **kept,
        **kwargs,
    )
    if larger.fold != model.fold:
        raise FoldNetError(
            f"growing keeps the folding length, and {name} does not have {model.fold}. Choose one that does"
        )
    larger.load_state_dict(grown_state(with_patch_size(model.state_dict(), larger.patch_size), larger))
    if larger.patch_size != model.patch_size:
        grid = grid_of(larger.pretrained_cfg["input_size"], model.patch_size)
        larger.pretrained_cfg.update(with_grid(larger.pretrained_cfg, grid, larger.patch_size))
    return larger.train(model.training)


for _name in {*PAPER_MODELS, *weights.architectures()}:
    register(_name)
patches.apply(register)
