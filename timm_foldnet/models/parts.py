"""Blocks, activations and norms by name, which is how a saved model refers to them.

A name is only ever looked up: among what this process has registered, and among PyTorch's and timm's own layers.
So a config can make nothing be imported or unpickled.
"""

import inspect
from contextlib import suppress
from functools import partial
from typing import TypeVar

from timm.layers import get_act_layer, get_norm_layer
from torch import nn

from timm_foldnet.models.layers import CustomLayer, Layer, Maker, ResidualBlock, TokenLayer

Part = str | Maker
M = TypeVar("M", bound=Maker)

DEFAULTS = {"block": "conv", "act_layer": "gelu", "norm_layer": "batchnorm"}
BUILT_IN_BLOCKS = ("conv", "attention", "mlp")
_registered: dict[str, Maker] = {}


def register_block(block: M, name: str | None = None) -> M:
    """Make a block known by name, for loading saved models and for the commands. It also works as a decorator.

    Args:
        block: A module's class, or a function that builds one. An activation or a norm of your own registers likewise.
        name: Its name in configs. The default is its own, with the keywords of a `functools.partial`.
    """
    if isinstance(block, nn.Module) or not callable(block):
        raise ValueError(f"give a module's class or a function that builds one, not a {type(block).__name__} object")
    name = name or _own_name(block)
    taken = _library_layer(name) or _registered.get(name, block)
    if _origin(taken) != _origin(block):  # a class may be defined again, as in a notebook
        raise ValueError(f"{name} is the name of {_origin(taken)}. Choose another with register_block(..., name=...)")
    _registered[name] = block
    return block


def _origin(maker: Maker) -> str:
    if isinstance(maker, partial):
        return f"{_origin(maker.func)}{_arguments(maker)}"
    return f"{maker.__module__}.{getattr(maker, '__qualname__', type(maker).__qualname__)}"


def _arguments(maker: partial) -> str:
    keywords = (f"{key}={getattr(value, '__name__', value)}" for key, value in sorted(maker.keywords.items()))
    return f"({', '.join([*map(str, maker.args), *keywords])})"


def _own_name(maker: Maker) -> str:
    if isinstance(maker, partial):
        return _own_name(maker.func) + _arguments(maker)
    if not getattr(maker, "__name__", "").isidentifier():
        raise ValueError(f"{maker!r} has no name to be saved under. Give it one with register_block(..., name=...)")
    return maker.__name__


def _activation(name: str) -> Maker | None:
    if name in nn.modules.activation.__all__:
        return getattr(nn, name)
    with suppress(KeyError):
        return nn.GELU if name == "gelu" else get_act_layer(name)  # timm's own GELU computes the same
    return None


def _norm(name: str) -> Maker | None:
    for spelling in (f"{name}2d", name):  # timm's "layernorm" is for channels that come last
        with suppress(KeyError):
            return get_norm_layer(spelling)
    return None


def _library_layer(name: str) -> Maker | None:
    return _activation(name) or _norm(name)


def name_of(part: Part) -> str:
    """The name to save. A class that has none yet is registered under its own."""
    if isinstance(part, str):
        return part
    known = {DEFAULTS["act_layer"]: nn.GELU, DEFAULTS["norm_layer"]: nn.BatchNorm2d} | _registered
    if name := next((name for name, maker in known.items() if maker is part), None):
        return name
    if isinstance(part, type) and _library_layer(part.__name__) is part:
        return part.__name__
    return _own_name(register_block(part))


def resolve(keyword: str, name: str) -> Maker:
    """What builds the `block`, `act_layer` or `norm_layer` of this name."""
    library = {"act_layer": _activation, "norm_layer": _norm}.get(keyword)
    if found := _registered.get(name) or (library and library(name)):
        return found
    choices = "one of timm's names" if library else f"one of {', '.join(BUILT_IN_BLOCKS)}"
    raise ValueError(
        f"{keyword} {name!r} is neither {choices} nor registered. For your own, call timm_foldnet.register_block "
        "with it first, or give a command --import FILE.py that does"
    )


def must_be_registered(name: str) -> bool:
    """Whether a new process would not know this name."""
    return name not in BUILT_IN_BLOCKS and _library_layer(name) is None


def _wanted_settings(block: Maker) -> set[str]:
    """The keywords that a block names, but for those that a `functools.partial` has set."""
    return set(inspect.signature(block).parameters) - set(getattr(block, "keywords", ()))


def has_fixed_size(block: str) -> bool:
    """Whether the block is built for one grid of patches."""
    return "grid" in _wanted_settings(resolve("block", block))


def build_layer(block: Maker, dim: int, settings: dict[str, object]) -> ResidualBlock:
    """`block(dim)`, with those of the `settings` that it asks for."""
    wanted = _wanted_settings(block)
    module = block(dim, **{key: value for key, value in settings.items() if key in wanted})
    if not isinstance(module, nn.Module):
        raise ValueError(f"a block must be an nn.Module, and {name_of(block)} gave a {type(module).__name__}")
    return module if isinstance(module, ResidualBlock) else CustomLayer(module)


register_block(Layer, "conv")
register_block(partial(TokenLayer, kind="attention"), "attention")
register_block(partial(TokenLayer, kind="mlp"), "mlp")
