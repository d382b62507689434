"""Incoherence across timm's families, and its speed against networkx."""

from typing import Any

import networkx as nx
import numpy as np
import timm

from benchmarks.harness import milliseconds, race, ratio
from timm_foldnet import FoldNetError, incoherence, to_dag
from timm_foldnet.models import storage

NODES, IN_DEGREE = 5000, 3


def representatives() -> dict[str, str]:
    """For each of timm's own model files, the shortest name, among those with weights if there are any."""
    found = {}
    for family in sorted(timm.list_modules()):
        names = timm.list_models(module=family, pretrained=True) or timm.list_models(module=family)
        name = min((name.partition(".")[0] for name in names), key=len)
        if timm.model_entrypoint(name).__module__.startswith("timm."):
            found[family] = name
    return found


def families() -> list[dict[str, Any]]:
    rows = []
    for family, name in representatives().items():
        try:
            graph = to_dag(storage.create_on_meta(name))
            found: dict[str, Any] = {"nodes": len(graph), "edges": len(graph.edges), "incoherence": incoherence(graph)}
        except FoldNetError as error:
            found = {"error": str(error)}
        rows.append({"family": family, "model": name, **found})
        print(rows[-1], flush=True)
    return rows


def speed() -> dict[str, Any]:
    random = np.random.default_rng(0)
    graph = nx.DiGraph((int(s), node) for node in range(1, NODES) for s in random.integers(node, size=IN_DEGREE))
    works = {"ours": lambda: incoherence(graph), "networkx": lambda: nx.trophic_incoherence_parameter(graph)}
    values = {name: float(work()) for name, work in works.items()}
    times = race(works, rounds=3)
    return {
        "nodes": NODES,
        "edges": len(graph.edges),
        "values": values,
        "ms": {name: milliseconds(found) for name, found in times.items()},
        "speedup": ratio(times["networkx"], times["ours"]),
    }
