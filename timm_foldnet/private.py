"""Every private name of timm, transformers and Accelerate that we use, for want of a public one. Check on upgrades."""

from collections.abc import Iterator
from contextlib import contextmanager

from timm.models import _factory as factory
from timm.models._builder import _resolve_pretrained_source as resolve_pretrained_source
from timm.models._builder import resolve_pretrained_cfg
from timm.models._features import FeatureGetterNet, feature_take_indices
from timm.models._helpers import _torch_load as torch_load
from timm.models._hub import (
    download_cached_file,
    download_from_hf,
    hf_split,
    load_model_config_from_path,
    save_config_for_hf,
)
from timm.models._input import _filter_model_args as filter_model_args
from torch import nn

__all__ = [
    "FeatureGetterNet",
    "download_cached_file",
    "download_from_hf",
    "factory",
    "feature_take_indices",
    "filter_model_args",
    "fresh_accelerate_state",
    "hf_split",
    "load_model_config_from_path",
    "mark_as_loaded",
    "resolve_pretrained_cfg",
    "resolve_pretrained_source",
    "save_config_for_hf",
    "torch_load",
]


def mark_as_loaded(model: nn.Module) -> None:
    """transformers' `TimmBackbone` resets the statistics of every BatchNorm that lacks this mark, trained or not."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            vars(module)["_is_hf_initialized"] = True


@contextmanager
def fresh_accelerate_state() -> Iterator[None]:
    """Accelerate keeps the first Accelerator's settings for the whole process. This sets the caller's aside."""
    from accelerate.state import AcceleratorState, GradientState, PartialState

    states = [kind._shared_state for kind in (AcceleratorState, GradientState, PartialState)]
    saved = [dict(state) for state in states]
    for state in states:
        state.clear()
    try:
        yield
    finally:
        for state, before in zip(states, saved, strict=True):
            state.clear()
            state.update(before)
