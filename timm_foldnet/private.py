"""Every private name of timm and Accelerate that we use. None has a public equivalent; check them on an upgrade."""

from collections.abc import Iterator
from contextlib import contextmanager

from timm.models import _factory as factory
from timm.models._builder import _resolve_pretrained_source as resolve_pretrained_source
from timm.models._builder import resolve_pretrained_cfg
from timm.models._features import FeatureGetterNet
from timm.models._helpers import _torch_load as torch_load
from timm.models._hub import (
    download_cached_file,
    download_from_hf,
    hf_split,
    load_model_config_from_path,
    save_config_for_hf,
)
from timm.models._input import _filter_model_args as filter_model_args

__all__ = [
    "FeatureGetterNet",
    "download_cached_file",
    "download_from_hf",
    "factory",
    "filter_model_args",
    "fresh_accelerate_state",
    "hf_split",
    "load_model_config_from_path",
    "resolve_pretrained_cfg",
    "resolve_pretrained_source",
    "save_config_for_hf",
    "torch_load",
]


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
