"""Trophic levels, incoherence and path lengths, of a directed acyclic graph or of any model.

`example` is for a model that does not take a batch of images of timm's or the usual size: the shape of one input
without the batch, or the tensors to call the model with. Only their shapes and types are used.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

from timm_foldnet.graph.wiring import in_neighbours

if TYPE_CHECKING:
    import networkx as nx

    from timm_foldnet.graph.recording import Example

Parents = Sequence[Sequence[int]]  # each node's in-neighbours, in topological order


def _levels(parents: Parents) -> list[float]:
    levels: list[float] = []
    for sources in parents:
        levels.append(1 + (sum(levels[s] for s in sources) / len(sources) if sources else 0))
    return levels


def trophic_incoherence(parents: Parents) -> float:
    """The standard deviation of the trophic distances. Those into any node average 1, so 1 is also their mean."""
    levels = _levels(parents)
    squares = sum((levels[node] - levels[s] - 1) ** 2 for node, sources in enumerate(parents) for s in sources)
    return math.sqrt(squares / max(1, sum(map(len, parents))))


def to_dag(model: Any, example: Example = None) -> nx.DiGraph:
    """The model's graph. Nodes count from 0 in topological order, and have a `name` and a trophic `level`."""
    import networkx as nx

    parents, names = _model_graph(model, example)
    graph = nx.DiGraph()
    graph.add_nodes_from((i, {"name": names[i], "level": level}) for i, level in enumerate(_levels(parents)))
    graph.add_edges_from((source, node) for node, sources in enumerate(parents) for source in sources)
    return graph


def trophic_levels(model_or_graph: Any, example: Example = None) -> dict[Hashable, float]:
    """Each node's level: 1 at a source, else 1 more than the mean of its in-neighbours."""
    parents, nodes = _parents(model_or_graph, example)
    return dict(zip(nodes, _levels(parents), strict=True))


def incoherence(model_or_graph: Any, example: Example = None) -> float:
    """The incoherence parameter q: 0 for a plain chain, larger as edges span more uneven distances."""
    return trophic_incoherence(_parents(model_or_graph, example)[0])


def path_lengths(model_or_graph: Any, example: Example = None) -> dict[int, int]:
    """The exact number of paths from a source to a sink, by the number of edges on the path."""
    parents = _parents(model_or_graph, example)[0]
    last_reader = {source: node for node, sources in enumerate(parents) for source in sources}
    arriving: dict[int, np.ndarray] = {}  # at a node, by length; of Python integers, which do not overflow

    def one_edge_on(nodes: Sequence[int]) -> np.ndarray:
        counts = np.zeros(1 + max(len(arriving[node]) for node in nodes), object)
        for node in nodes:
            counts[1 : 1 + len(arriving[node])] += arriving[node]
        return counts

    for node, sources in enumerate(parents):
        arriving[node] = one_edge_on(sources) if sources else np.ones(1, object)
        for source in sources:
            if last_reader[source] == node:
                del arriving[source]
    return {edges: count for edges, count in enumerate(one_edge_on(list(arriving))[1:]) if count}  # the sinks remain


def short_path_share(model_or_graph: Any, max_edges: int | None = None, example: Example = None) -> float:
    """The share of paths with at most `max_edges` edges. By default, those at most a third as long as the longest."""
    return share_up_to(path_lengths(model_or_graph, example), max_edges)


def share_up_to(counts: dict[int, int], max_edges: int | None = None) -> float:
    limit = max(counts) // 3 if max_edges is None else max_edges
    return float(Fraction(sum(count for edges, count in counts.items() if edges <= limit), sum(counts.values())))


def _model_graph(model: Any, example: Example) -> tuple[Parents, list[str]]:
    from torch import nn

    from timm_foldnet.graph.tracing import trace

    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch module, got {type(model).__name__}")
    # A FoldNet's wiring gives its graph, also inside a wrapper with no weights of its own, such as features_only.
    inner: Any = next((module for module in model.modules() if getattr(module, "is_foldnet", False)), None)
    if inner is not None and set(inner.parameters()) == set(model.parameters()):
        return in_neighbours(inner.skips), ["stem", *(f"blocks.{i}" for i in range(len(inner.skips))), "head"]
    return trace(getattr(model, "_orig_mod", model), example)  # torch.compile's wrapper would compile the recorder


def _parents(model_or_graph: Any, example: Example) -> tuple[Parents, Sequence[Hashable]]:
    import networkx as nx

    if not isinstance(model_or_graph, nx.Graph):
        parents = _model_graph(model_or_graph, example)[0]
        return parents, range(len(parents))
    graph = model_or_graph
    if not graph.is_directed() or graph.is_multigraph():
        raise TypeError(f"expected a DiGraph, got a {type(graph).__name__}")
    if graph.number_of_edges() == 0 and len(graph) != 1:  # one node is a plain chain, traced
        raise ValueError("the graph has no edges")
    try:
        position = {node: i for i, node in enumerate(nx.topological_sort(graph))}
    except nx.NetworkXUnfeasible:
        raise ValueError(f"the graph has a cycle: {nx.find_cycle(graph)}") from None
    return [[position[source] for source in graph.pred[node]] for node in position], list(position)
