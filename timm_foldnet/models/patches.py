"""Every change that we make to another library: three names in timm's factory, and two methods of transformers.

Neither has a hook for these jobs. Each wrapper passes other people's models through unchanged.
"""

import math
import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from pathlib import Path
from typing import Any

from timm.models import PretrainedCfg
from torch import Tensor, nn

from timm_foldnet.errors import FoldNetError
from timm_foldnet.models import provenance
from timm_foldnet.models.config import FoldNetCfg, parse_name, wiring_incoherence
from timm_foldnet.models.foldnet import PARTS
from timm_foldnet.models.resampling import with_grid
from timm_foldnet.private import factory

TRANSFORMERS_WRAPPER = "transformers.models.timm_wrapper.modeling_timm_wrapper"


def _is_model(register: Callable[[str], None], original: Callable[[str], bool], name: str) -> bool:
    """Register a size when it is first asked for. timm would refuse the name before any code of ours ran."""
    if parse_name(name):
        register(name)
    if module := sys.modules.get(TRANSFORMERS_WRAPPER):  # it builds every model through this factory
        _save_current_labels(module.TimmWrapperConfig)
        _check_what_is_built(module.TimmWrapperPreTrainedModel)
    return original(name)


def _resolve_pretrained_cfg(
    original: Callable[..., PretrainedCfg], name: str, cfg: object, *args: object
) -> PretrainedCfg:
    """timm's `save_for_hf` writes `incoherence` into the config, and its own config class then rejects it."""
    return original(name, FoldNetCfg(**cfg) if parse_name(name) and isinstance(cfg, dict) else cfg, *args)


def _load_checkpoint(original: Callable[..., object], model: nn.Module, path: str | Path) -> object:
    """Check the wiring of `checkpoint_path`, which timm does not show to a model's entrypoint."""
    if not (nets := provenance.foldnets_in(model)):
        return original(model, path)

    def checked(state: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
        trained = provenance.of_file(Path(path))
        if trained and trained.grid:
            model.pretrained_cfg.update(with_grid(model.pretrained_cfg, trained.grid, nets[0].patch_size))
        return provenance.check(state, model, trained)

    return original(model, path, filter_fn=checked)


@cache
def _save_current_labels(config_class: Any) -> None:
    """transformers saves the `label_names` that it loaded, also when the model has since got a new head."""
    original = config_class.to_dict

    @wraps(original)
    def to_dict(config: Any) -> dict[str, object]:
        saved = original(config)
        if parse_name(config.architecture) or "foldnet_format_version" in saved:
            saved["label_names"] = [config.id2label[index] for index in sorted(config.id2label, key=int)]
        return saved

    config_class.to_dict = to_dict


@cache
def _check_what_is_built(model_class: Any) -> None:
    """`from_pretrained(model_args=...)` replaces all the saved arguments, and then loads the weights by itself."""
    original = model_class.post_init

    @wraps(original)
    def post_init(wrapper: Any) -> None:
        config = wrapper.config
        for net in provenance.foldnets_in(wrapper) if config.name_or_path else ():
            saved = getattr(config, "pretrained_cfg", {}) | vars(config)  # timm's `save_for_hf` uses the inner place
            built = wiring_incoherence(tuple(net.skips))
            if not math.isclose(saved.get("incoherence", built), built):
                raise FoldNetError(
                    "these weights were trained with another wiring. model_args replaces the one in their config.json, "
                    "so repeat all that is in there"
                )
            provenance.check_parts(net, saved.get(PARTS, {}))
        original(wrapper)

    model_class.post_init = post_init


def apply(register: Callable[[str], None]) -> None:
    """`register` makes a FoldNet's name known to timm."""
    factory.is_model = partial(_is_model, register, factory.is_model)
    factory.resolve_pretrained_cfg = partial(_resolve_pretrained_cfg, factory.resolve_pretrained_cfg)
    factory.load_checkpoint = partial(_load_checkpoint, factory.load_checkpoint)
