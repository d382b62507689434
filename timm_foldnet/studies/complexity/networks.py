"""The models of a complexity study: series that scale, and sizes that meet a budget."""

import ast
import bisect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from timm_foldnet.errors import FoldNetError
from timm_foldnet.graph.measures import incoherence
from timm_foldnet.models import baselines, storage
from timm_foldnet.models.config import parse_name

TOLERANCE = 0.05


@dataclass(frozen=True)
class Network:
    name: str
    kwargs: dict[str, Any] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return " ".join([self.name, *(f"{key}={value}" for key, value in sorted(self.kwargs.items()))])

    @property
    def key(self) -> str:
        return re.sub(r"[^\w.]+", "-", self.label.replace("=", ""))

    def sized(self, **kwargs: Any) -> "Network":
        return replace(self, kwargs=self.kwargs | kwargs)

    def build(self, classes: int) -> Any:
        return storage.create_on_meta(self.name, num_classes=classes, **self.kwargs)

    def parameters(self, classes: int) -> int:
        return sum(p.numel() for p in self.build(classes).parameters())

    def incoherence(self) -> float | None:
        try:
            return incoherence(self.build(2))
        except FoldNetError:  # a model that cannot be traced can still be trained
            return None


def _varying(network: Network, among: Sequence[Network]) -> list[str]:
    return [key for key, value in network.kwargs.items() if any(other.kwargs.get(key) != value for other in among)]


def short_name(network: Network, among: Sequence[Network]) -> str:
    """What tells it from the others."""
    if len({other.name for other in among}) == len(among):
        return network.name
    own = [f"{key}={network.kwargs[key]}" for key in _varying(network, among)]
    one_family = all(other.name == network.name for other in among)
    return " ".join(own if one_family else [network.name, *own])


def series_title(series: Sequence[Network]) -> str:
    """The models' name and the keys that vary, or their several names."""
    names, keys = ", ".join(dict.fromkeys(network.name for network in series)), _varying(series[0], series)
    return f"{names} by {' and '.join(keys)}" if keys else names


def parse_series(text: str) -> list[Network]:
    """NAME:KEY=A,B,C gives three models. Several keys move in tandem, and a key with one value holds for all."""
    name, *settings = (part.strip() for part in text.split(":"))
    if storage.has_own_weights(name) or name in ("hf-hub", "local-dir"):
        raise FoldNetError(f"a study trains from scratch, so give an architecture's name in place of {text}")
    columns = {}
    for setting in settings:
        key, _, values = (part.strip() for part in setting.partition("="))
        if not (key.isidentifier() and values):
            raise FoldNetError(f"cannot read {setting!r} in {text}. Write NAME:KEY=A,B,C, as in base_resnet:width=8,16")
        columns[key] = [_literal(value.strip()) for value in values.strip(",").split(",")]
    count = max(map(len, columns.values()), default=1)
    if any(len(values) not in (1, count) for values in columns.values()):
        raise FoldNetError(f"the keys in {text} have different numbers of values. Give each one value, or {count}")
    return [Network(name, {key: values[i % len(values)] for key, values in columns.items()}) for i in range(count)]


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def matched(network: Network, budget: int, classes: int) -> Network:
    """The network at the width that comes nearest to `budget` parameters, with a head for `classes`."""

    def nearest(sized: Callable[[int], Network], most: int, fewest: int = 1, below: bool = False) -> Network:
        high = 2 * fewest
        while high < most and sized(high).parameters(classes) < budget:
            high = min(most, 2 * high)
        within = bisect.bisect(range(fewest, high), budget, key=lambda n: sized(n).parameters(classes))
        low = fewest + max(0, within - 1)
        return sized(low if below else min((low, low + 1), key=lambda n: abs(miss(sized(n)))))

    def miss(found: Network) -> float:
        return found.parameters(classes) / budget - 1

    found, most = network, baselines.LIMITS
    if parse_name(network.name):
        found = nearest(lambda n: network.sized(dim=n), 4096)
    elif network.name == "base_densenet":  # a step of growth is coarse, so the stem's width makes up the rest
        coarse = nearest(lambda n: network.sized(growth=n, width=2 * n), most["growth"], below=True)
        found = nearest(lambda n: coarse.sized(width=n), most["width"])
    elif network.name == "base_resnext":  # as in ResNeXt itself, a stage has twice the channels of its groups
        coarse = nearest(lambda n: network.sized(cardinality=n, width=2 * n), most["cardinality"], below=True)
        found = nearest(lambda n: coarse.sized(width=n / 4), 4 * most["width"], fewest=4)
    elif network.name in baselines.NAMES:
        found = nearest(lambda n: network.sized(width=n / 8), 8 * most["width"], fewest=8)
    if abs(miss(found)) > TOLERANCE:
        raise FoldNetError(
            f"{found.label} has {found.parameters(classes):,} parameters, which is not within {TOLERANCE:.0%} of "
            f"{budget:,}. Change --budget, or size the model yourself with NAME:KEY=VALUE"
        )
    return network if found == network else found  # width=16.0 would be another model than a series' width=16
