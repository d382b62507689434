"""Pictures of wirings and their graphs."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure

from timm_foldnet.figures import COLOURS, panels, style
from timm_foldnet.graph.measures import incoherence, path_lengths, trophic_incoherence
from timm_foldnet.graph.wiring import in_neighbours, skip_sources, stream_indices

MOST_NUMBERED_LAYERS = 32
MOST_STAGES = 12
SWEEP_NODES = 50  # as in the paper's Figure 3
# An edge that climbs exactly one level is coherent, and grey.
_DISTANCES = LinearSegmentedColormap.from_list("distance", [COLOURS[0], "#c8c8c8", COLOURS[1]])


@dataclass(frozen=True)
class Subject:
    name: str
    graph: nx.DiGraph
    skips: Sequence[int] | None  # of a FoldNet


def draw(subjects: Sequence[Subject]) -> Figure:
    """A row for each model: a FoldNet's streams, and the graph by trophic level."""
    columns = 2 if any(subject.skips for subject in subjects) else 1
    figure, grid = panels(len(subjects), columns, (6, 2.6) if columns == 2 else (10, 3.1))
    for row, subject in enumerate(subjects):
        first, last = grid[row * columns], grid[row * columns + columns - 1]
        edges = _levels(last, subject.graph)
        _label_stages(last, subject.graph, letters=90 if columns == 2 else 150)
        if subject.skips:
            _streams(first, subject.skips)
        elif first is not last:
            first.axis("off")
        named = first if subject.skips else last
        named.set_title(subject.name, loc="left", fontsize=11, fontweight="bold", parse_math=False)
        last.set_title(f"incoherence {incoherence(subject.graph):.4f}", loc="right", fontsize=11)
    grid[-1].set_xlabel("trophic level")
    figure.colorbar(edges, ax=grid, label="levels that an edge climbs", aspect=12 * len(subjects), pad=0.02, shrink=0.9)
    return figure


def _streams(axes: Axes, skips: Sequence[int]) -> None:
    """A line for each stream. Each F reads the sum made last, and adds to the stream that it points at."""
    lanes = [written for _, written in stream_indices(skips)]
    if len(set(lanes)) > 1:  # in the order of their last use, the streams of a folded wiring make an accordion
        order = list(dict.fromkeys(reversed(lanes)))
        turn = next((i for i in range(len(lanes) - 2, 0, -1) if lanes[i - 1] == lanes[i + 1]), 0)
        order = list(dict.fromkeys([*reversed(lanes[: turn + 1]), *order]))
        lanes = [order.index(lane) for lane in lanes]
    sums = np.array([(0, (max(lanes)) / 2), *enumerate(lanes, 1)], float)
    small = len(skips) > MOST_NUMBERED_LAYERS
    for layer, source in enumerate(skips, 1):
        start, end, before = sums[source], sums[layer], sums[layer - 1]
        corner = (start[0] + 0.3, end[1]) if start[1] != end[1] else start
        axes.plot(*np.array([start, corner, end]).T, color=COLOURS[lanes[layer - 1] % 6], lw=2.5, zorder=1)
        middle = (before + end) / 2 + (0, 0.55 * (before[1] == end[1]))
        axes.plot(*np.array([before, middle, end]).T, color="#444444", lw=1, zorder=2)
        box = {"boxstyle": "round,pad=0.2", "facecolor": "#444444", "linewidth": 0}
        text = " " if small else str(layer)
        axes.text(
            middle[0], middle[1], text, color="white", fontsize=3 if small else 7, ha="center", va="center", bbox=box
        )
    axes.scatter(
        sums[1:, 0], sums[1:, 1], s=8 if small else 50, facecolor="white", edgecolor="#444444", lw=0.8, zorder=3
    )
    axes.scatter(sums[1:, 0], sums[1:, 1], s=3 if small else 25, marker="+", color="#444444", lw=0.8, zorder=4)
    for (x, y), word, side, offset in ((sums[0], "stem", "right", -5), (sums[-1], "head", "left", 7)):
        axes.annotate(word, (x, y), (offset, 0), textcoords="offset points", ha=side, va="center", fontsize=9)
    centre, reach = max(lanes) / 2, max(1.8, max(lanes) / 2 + 0.8)
    axes.set(xlim=(-0.09 * len(sums), 1.06 * len(sums)), ylim=(centre - reach, centre + reach))
    axes.axis("off")


def _levels(axes: Axes, graph: nx.DiGraph) -> LineCollection:
    """Nodes stand at their levels, side by side where those are equal. An edge is an arc as high as it is long."""
    levels, taken = nx.get_node_attributes(graph, "level"), dict[float, int]()
    span = max(2, *levels.values()) - 1
    places = {}
    for node, level in levels.items():
        taken[round(level, 6)] = taken.get(round(level, 6), -1) + 1
        places[node] = np.array([level, -0.12 * taken[round(level, 6)]])
    along, arcs, distances = np.linspace(0, 1, 25)[:, None], [], []
    for source, target in sorted(graph.edges, key=lambda edge: abs(levels[edge[1]] - levels[edge[0]] - 1)):
        distances.append(levels[target] - levels[source])
        bend = np.sin(np.pi * along) * (0, distances[-1] / span)
        arcs.append(places[source] + (1 - np.cos(np.pi * along)) / 2 * (places[target] - places[source]) + bend)
    width = float(np.clip(14 / np.sqrt(max(1, len(arcs))), 0.2, 1.5))
    edges = LineCollection(arcs, array=np.array(distances), cmap=_DISTANCES, norm=Normalize(-1, 3), linewidths=width)
    axes.add_collection(edges)
    x, y = np.array(list(places.values())).T
    axes.scatter(x, y, s=np.clip(600 / len(places), 2, 22), color="#222222", zorder=3)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    return edges


def stages(names: Sequence[str]) -> list[str]:
    """Each node's stage, such as `layer2` or `features.denseblock1`: the start of its name that parts the model up."""
    found = [name.partition(".")[0] for name in names]
    for words in (2, 3):
        largest = max(Counter(found).values())
        finer = [".".join(name.split(".")[:words]) for name in names]
        is_a_stage_a_node = len(set(finer)) == len(names) > 6
        if largest <= len(names) / 2 or len(set(finer)) > MOST_STAGES or is_a_stage_a_node:
            break
        found = finer
    return found


def _label_stages(axes: Axes, graph: nx.DiGraph, letters: int) -> None:
    """Below the nodes, a line under each stage's levels, with its name. About this many `letters` fit side by side."""
    levels = defaultdict(list)
    for node, stage in zip(graph, stages([name for _, name in graph.nodes(data="name")]), strict=True):
        levels[stage].append(graph.nodes[node]["level"])
    left, right = axes.get_xlim()
    ends: list[float] = []  # how far to the right each row of labels is taken
    rows = {}
    spans = sorted(levels.items(), key=lambda item: min(item[1]))
    for stage, own in spans[:: -(-len(spans) // (2 * MOST_STAGES))]:
        middle = (min(own) + max(own)) / 2
        reach = max(middle - min(own), (len(stage) + 2) / 2 * (right - left) / letters)
        row = next((row for row, end in enumerate(ends) if end < middle - reach), len(ends))
        ends[row : row + 1] = [middle + reach]
        rows[stage] = row
    bottom, top = axes.get_ylim()
    step = (top - bottom) * min(0.13, 0.7 / len(ends))
    for stage, row in rows.items():
        low, high, height = min(levels[stage]), max(levels[stage]), bottom - (row + 0.1) * step
        axes.plot([low, high], [height] * 2, color="#666666", lw=1, marker="|", markersize=4)
        axes.text((low + high) / 2, height - 0.2 * step, stage, ha="center", va="top", fontsize=7, parse_math=False)
    axes.set(xlim=(left, right), ylim=(bottom - (len(ends) + 0.1) * step, top))


def sweep(folds: Sequence[int]) -> Figure:
    """The paper's Figure 3: incoherence against depth, and the distribution of path lengths."""
    figure, (by_depth, by_length) = panels(1, 2)
    depths = range(2, SWEEP_NODES - 1)
    for index, fold in enumerate(folds):
        look = style(index, 2.5)
        look["label"] = f"d = {fold}"
        graphs = [in_neighbours(skip_sources(fold, depth)) for depth in depths]
        by_depth.plot([len(parents) for parents in graphs], list(map(trophic_incoherence, graphs)), **look)
        counts = path_lengths(nx.DiGraph((s, node) for node, sources in enumerate(graphs[-1]) for s in sources))
        by_length.plot(list(counts), [total / sum(counts.values()) for total in accumulate(counts.values())], **look)
    by_depth.set(title="Incoherence by depth", xlabel="nodes (depth + 2)", ylabel="incoherence q")
    by_length.set_title("Lengths of the paths from stem to head")
    by_length.set(xlabel=f"edges on a path, at {SWEEP_NODES} nodes", ylabel="share of paths up to this length")
    by_depth.legend()
    return figure
