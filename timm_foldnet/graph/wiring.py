"""Which earlier output each layer adds to. The forward pass, its reverse and the graph all follow from `skip`."""

from collections.abc import Sequence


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


def stream_indices(skips: Sequence[int]) -> list[int]:
    """The stream that each layer adds to. Every skip from x_0 opens a new one."""
    streams: list[int] = []
    opened = 0
    for source in skips:
        streams.append(streams[source - 1] if source else opened)
        opened += source == 0
    return streams


def in_neighbours(skips: Sequence[int]) -> list[list[int]]:
    """For the stem (node 0), each layer and the head: the nodes whose outputs are terms of the sum that it reads."""
    terms = [[0]]
    for layer, source in enumerate(skips, start=1):
        terms.append([*terms[source], layer])
    return [[], *terms]
