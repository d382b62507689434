"""Trophic incoherence and path lengths of a FoldNet or a directed acyclic graph."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from timm_foldnet.graph.wiring import in_neighbours

if TYPE_CHECKING:
    import networkx as nx


def trophic_incoherence(parents: Sequence[Sequence[int]]) -> float:
    """Standard deviation of the trophic distances, from each node's in-neighbours in topological order."""
    levels: list[float] = []
    squares = 0.0
    for sources in parents:
        level = 1 + (sum(levels[s] for s in sources) / len(sources) if sources else 0)
        # The distances into any node average exactly 1, so 1 is also their mean over the graph.
        squares += sum((level - levels[s] - 1) ** 2 for s in sources)
        levels.append(level)
    return math.sqrt(squares / sum(map(len, parents)))


def to_dag(model: Any) -> nx.DiGraph:
    """The graph of a FoldNet: node 0 is the stem, 1 to n are the layers and n + 1 is the head."""
    import networkx as nx

    return nx.DiGraph((source, node) for node, sources in enumerate(_model_parents(model)) for source in sources)


def incoherence(model_or_graph: Any) -> float:
    """The incoherence parameter q: 0 for a plain chain, larger as edges span more uneven distances."""
    return trophic_incoherence(_parents(model_or_graph))


def path_lengths(model_or_graph: Any) -> dict[int, int]:
    """The exact number of paths from a source to a sink, by the number of edges on the path."""
    parents = _parents(model_or_graph)
    arriving: list[Counter[int]] = []
    for sources in parents:
        total = sum((arriving[s] for s in sources), Counter[int]())
        arriving.append(Counter({edges + 1: count for edges, count in total.items()} or {0: 1}))
    sinks = set(range(len(parents))).difference(*parents)
    return dict(sorted(sum((arriving[sink] for sink in sinks), Counter[int]()).items()))


def _model_parents(model: Any) -> list[list[int]]:
    # features_only wraps the FoldNet, as do torch.compile and DistributedDataParallel.
    found = [module for module in model.modules() if hasattr(module, "skips")] if hasattr(model, "modules") else []
    if len(found) != 1:
        raise TypeError(f"expected a FoldNet, got {type(model).__name__}")
    return in_neighbours(found[0].skips)


def _parents(model_or_graph: Any) -> list[list[int]]:
    import networkx as nx

    if not isinstance(model_or_graph, nx.DiGraph):
        return _model_parents(model_or_graph)
    graph = model_or_graph
    if graph.number_of_edges() == 0:
        raise ValueError("the graph has no edges")
    if not nx.is_directed_acyclic_graph(graph):
        raise ValueError(f"the graph has a cycle: {nx.find_cycle(graph)}")
    position = {node: i for i, node in enumerate(nx.topological_sort(graph))}
    return [[position[source] for source in graph.predecessors(node)] for node in position]
