"""Which earlier output each layer adds to. The forward pass, its reverse and the graph all follow from `skip`."""

from collections.abc import Sequence
from typing import Any


def skip(layer: int, fold: int) -> int:
    """The index j in x_layer = F(x_{layer-1}) + x_j (Equation 3 of the paper). Layers count from 1."""
    if fold == 1:
        return layer - 1
    if layer < fold:
        return 0
    return layer - 2 * (1 + (layer - 1) % (fold - 1))


def skip_sources(fold: int, depth: int) -> list[int]:
    """`skip` for layers 1 to `depth`."""
    return [skip(layer, fold) for layer in range(1, depth + 1)]


def checked_skips(skips: Any, depth: int) -> list[int]:
    """A custom wiring as a list. Raises ValueError unless each layer adds to an earlier output."""
    if isinstance(skips, str) or not hasattr(skips, "__len__"):
        raise ValueError(f"skips must be a list of numbers, such as [0, 0, 1], got {skips!r}")
    if len(skips) != depth:
        raise ValueError(f"skips must have one number for each of the {depth} layers, and has {len(skips)}")
    for layer, source in enumerate(skips, start=1):
        if not hasattr(source, "__index__") or not 0 <= source < layer:
            raise ValueError(f"layer {layer} must add to an earlier output, 0 to {layer - 1}, and skips has {source!r}")
    return [int(source) for source in skips]


def stream_indices(skips: Sequence[int]) -> list[tuple[int, int]]:
    """The stream that each layer takes its skip from, and the one that holds its sum.

    Every skip from x_0 opens a stream. So does a skip that a later layer needs too, which only a custom wiring has.
    """
    last_reader = {source: layer for layer, source in enumerate(skips)}
    streams: list[tuple[int, int]] = []
    opened = 0
    for layer, source in enumerate(skips):
        opens, read = source == 0 or last_reader[source] > layer, streams[source - 1][1] if source else opened
        streams.append((read, opened if opens else read))
        opened += opens
    return streams


def is_reversible(skips: Sequence[int]) -> bool:
    """Whether every layer adds, in place, to a stream that it does not read."""
    in_place = all(read == written for read, written in stream_indices(skips))
    return len(skips) > 1 and in_place and all(source != layer for layer, source in enumerate(skips) if layer)


def in_neighbours(skips: Sequence[int]) -> list[list[int]]:
    """For the stem (node 0), each layer and the head: the nodes whose outputs are terms of the sum that it reads."""
    terms = [[0]]
    for layer, source in enumerate(skips, start=1):
        terms.append([*terms[source], layer])
    return [[], *terms]
