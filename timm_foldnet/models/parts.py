"""Blocks, activations and norms by name, which is how a saved model refers to them.

A name is only ever looked up: among what this process has registered, and among PyTorch's and timm's own layers.
So a config can make nothing be imported or unpickled.

    "conv", "Gated"              a registered part
    "silu", "layernorm2d"        one of timm's names for an activation or a norm
    "nn.SiLU", "timm.RmsNorm2d"  a class of those libraries
    "nn.GroupNorm(4)"            a `functools.partial` of any of these, with plain arguments
"""

import ast
import inspect
import re
from contextlib import suppress
from functools import cache, partial

import timm.layers
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from timm_foldnet.errors import FoldNetError
from timm_foldnet.models.layers import CustomLayer, Layer, Maker, ResidualBlock, TokenLayer

Part = str | Maker

DEFAULTS = {"block": "conv", "act_layer": "gelu", "norm_layer": "batchnorm"}
BUILT_IN_BLOCKS = ("conv", "attention", "mlp")
LONGEST_NAME, LARGEST_ARGUMENT = 200, 1024  # a name may come from a downloaded config
_LAYER_MODULES = re.compile(r"\.(activations?|\w*norm|normalization)$")
_CHANNELS_LAST = re.compile(r"(nn|timm)\.(Layer|RMS|Rms|Simple)Norm(Fp32)?\b")
_registered: dict[str, Maker] = {}


class BadPart(FoldNetError, ValueError):
    """A block, activation or norm that cannot be used."""


def register_block[M: Maker](block: M, name: str | None = None) -> M:
    """Make a block known by name, for loading saved models. It also works as a decorator.

    Args:
        block: A module's class, or a function that builds one. An activation or a norm of your own registers likewise.
        name: Its name in configs. The default is its own.
    """
    if isinstance(block, nn.Module) or not callable(block):
        raise BadPart(f"give a module's class or a function that builds one, not a {type(block).__name__} object")
    name = name or _own_name(block)
    taken = _registered.get(name) or _activation(name) or _norm(name) or block
    if _origin(taken) != _origin(block):  # a class may be defined again, as in a notebook
        raise BadPart(f"{name} is the name of {_origin(taken)}. Choose another with register_block(..., name=...)")
    _registered[name] = block
    return block


def _origin(maker: Maker) -> str:
    if isinstance(maker, partial):
        return f"{_origin(maker.func)}{_arguments(maker)}"
    return f"{maker.__module__}.{getattr(maker, '__qualname__', type(maker).__qualname__)}"


def _arguments(maker: partial) -> str:
    def text(value: object) -> str:
        return getattr(value, "__name__", None) or repr(value)

    keywords = (f"{key}={text(value)}" for key, value in sorted(maker.keywords.items()))
    return f"({', '.join([*map(text, maker.args), *keywords])})"


def _own_name(maker: Maker) -> str:
    if isinstance(maker, partial):
        return name_of(maker.func) + _arguments(maker)
    if not getattr(maker, "__name__", "").isidentifier():
        raise BadPart(f"{maker!r} has no name to be saved under. Give it one with register_block(..., name=...)")
    if maker.__module__.startswith("torch.") and not isinstance(maker, type):
        raise BadPart(f"{maker.__name__} works on tensors, and builds no module. Give a class, such as nn.ReLU")
    return maker.__name__


@cache
def _library_classes() -> dict[str, Maker]:
    """PyTorch's and timm's activations and norms."""
    found: dict[str, Maker] = {"nn.Identity": nn.Identity, "torchvision.FrozenBatchNorm2d": FrozenBatchNorm2d}
    for prefix, library in (("nn", nn), ("timm", timm.layers)):
        for name, value in vars(library).items():
            if isinstance(value, type) and issubclass(value, nn.Module) and _LAYER_MODULES.search(value.__module__):
                found[f"{prefix}.{name}"] = value
    return found


def _activation(name: str) -> Maker | None:
    with suppress(KeyError):
        if name.islower():  # timm ignores case, and would take a user's class Swish for its own
            return nn.GELU if name == "gelu" else timm.layers.get_act_layer(name)  # its GELU computes the same
    return None


def _norm(name: str) -> Maker | None:
    for spelling in (f"{name}2d", name) if name.islower() else ():  # its "layernorm" is for channels that come last
        with suppress(KeyError):
            return timm.layers.get_norm_layer(spelling)
    return None


def name_of(part: Part) -> str:
    """The name to save. What has none yet is registered under its own."""
    if isinstance(part, str):
        return part
    known = {DEFAULTS["act_layer"]: nn.GELU, DEFAULTS["norm_layer"]: nn.BatchNorm2d} | _registered | _library_classes()
    return next((name for name, maker in known.items() if maker is part), None) or _own_name(register_block(part))


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    if isinstance(value, int | float):
        return abs(value) <= LARGEST_ARGUMENT
    return value is None or (isinstance(value, str) and value.isidentifier())


def _find(keyword: str, name: str, registered: dict[str, Maker]) -> Maker | None:
    by_timms_name = {"act_layer": _activation, "norm_layer": _norm}.get(keyword)
    if found := registered.get(name) or _library_classes().get(name) or (by_timms_name and by_timms_name(name)):
        return found
    base, bracket, rest = name.partition("(")
    if not (bracket and len(name) <= LONGEST_NAME and (found := _find(keyword, base, registered))):
        return None
    with suppress(SyntaxError, ValueError, TypeError):  # the arguments are parsed, and never run
        call = ast.parse(f"part({rest}", mode="eval").body
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name):
            args = [ast.literal_eval(value) for value in call.args]
            keywords = {str(item.arg): ast.literal_eval(item.value) for item in call.keywords}
            return partial(found, *args, **keywords) if _is_plain([*args, *keywords.values()]) else None
    return None


def resolve(keyword: str, name: str) -> Maker:
    """What builds the `block`, `act_layer` or `norm_layer` of this name."""
    if keyword == "norm_layer" and _CHANNELS_LAST.match(name):
        raise BadPart(f"{name} takes channels last, and a FoldNet has them first. Use 'layernorm2d' or 'rmsnorm2d'")
    if found := _find(keyword, name, _registered):
        return found
    choices = f"one of {', '.join(BUILT_IN_BLOCKS)}" if keyword == "block" else "one of timm's lower-case names"
    raise BadPart(
        f"{keyword} {name!r} is neither {choices} nor registered. If it is your own, first pass it to "
        "timm_foldnet.register_block, or give the command --import FILE.py"
    )


def must_be_registered(keyword: str, name: str) -> bool:
    """Whether a new process would not know this name."""
    return name not in BUILT_IN_BLOCKS and _find(keyword, name, {}) is None


def _open_settings(block: Maker) -> dict[str, inspect.Parameter]:
    """The keywords that a block names, but for those that a `functools.partial` has set."""
    parameters = inspect.signature(block).parameters
    return {key: parameter for key, parameter in parameters.items() if key not in getattr(block, "keywords", ())}


def has_fixed_size(block: str) -> bool:
    """Whether the block is built for one grid of patches."""
    return "grid" in _open_settings(resolve("block", block))


def build_layer(block: Maker, dim: int, settings: dict[str, object], defaults: dict[str, object]) -> ResidualBlock:
    """`block(dim)`, with the `settings` that it names. Those still at our `defaults` yield to the block's own."""
    keywords = {}
    for key, parameter in _open_settings(block).items():
        if key in settings and (parameter.default is parameter.empty or settings[key] != defaults.get(key)):
            keywords[key] = settings[key]
    module = block(dim, **keywords)
    if not isinstance(module, nn.Module):
        raise BadPart(f"a block must be an nn.Module, and {name_of(block)} gave a {type(module).__name__}")
    return module if isinstance(module, ResidualBlock) else CustomLayer(module)


register_block(Layer, "conv")
register_block(partial(TokenLayer, kind="attention"), "attention")
register_block(partial(TokenLayer, kind="mlp"), "mlp")
