"""Measure, export and draw the graph of any timm model.

examples:
  foldnet graph foldnet3_h64_n16 resnet50
  foldnet graph foldnet3_h64_n16 --draw graph.png
"""

import argparse
import io
import json
from decimal import Decimal
from pathlib import Path
from typing import Any

import networkx as nx

from timm_foldnet import terminal
from timm_foldnet.cli import arguments
from timm_foldnet.errors import FoldNetError
from timm_foldnet.figures import FORMATS, save
from timm_foldnet.files import check_target, write_bytes, write_json
from timm_foldnet.graph.measures import incoherence, path_lengths, share_up_to, to_dag
from timm_foldnet.models import storage
from timm_foldnet.models.foldnet import FoldNet
from timm_foldnet.paper import TABLE_1_DEPTHS
from timm_foldnet.tables import markdown_table

MOST_DRAWN = 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="timm names, run folders or hf-hub:OWNER/REPO; no weights are read")
    add(
        "--model-kwargs",
        nargs="+",
        action=arguments.Keywords,
        default={},
        metavar="KEY=VALUE",
        help="for timm.create_model",
    )
    add("--img-size", type=arguments.positive, metavar="N", help="the input to trace with (default: the model's own)")
    add("--short", type=arguments.whole, metavar="N", help="most edges on a short path (default: longest path / 3)")
    add("--json", action="store_true", help="print the measures as JSON, with the exact count of paths of each length")
    add("--export", type=Path, metavar="FILE", help="write one model's graph as .graphml or .json")
    add("--draw", type=Path, metavar="FILE", help="draw the models as .png, .svg or .pdf")
    add("--sweep", type=Path, metavar="FILE", help="draw the paper's Figure 3: incoherence and path lengths by d")
    add("--folds", nargs="+", type=arguments.positive, metavar="D", help="for --sweep (default: 1 2 3 4)")


def run(args: argparse.Namespace) -> None:
    if not (args.names or args.sweep) or ((args.draw or args.json) and not args.names):
        raise FoldNetError("name a model, as in: foldnet graph foldnet3_h64_n16 resnet18")
    if args.export and len(args.names) != 1:
        raise FoldNetError(f"--export takes one model, and {len(args.names)} are named")
    if args.draw and len(args.names) > MOST_DRAWN:
        raise FoldNetError(f"--draw takes up to {MOST_DRAWN} models, and {len(args.names)} are named")
    for path, suffixes in ((args.export, (".graphml", ".json")), (args.draw, FORMATS), (args.sweep, FORMATS)):
        if path:
            check_target(path, suffixes)

    subjects = [(name, *_graph(name, args)) for name in args.names]
    rows = [_measures(name, graph, args.short) for name, graph, _ in subjects]
    if rows:
        print(json.dumps(rows, indent=1) if args.json else _table(rows))
    if args.export:
        _export(subjects[0][1], rows[0], args.export)
    if args.draw or args.sweep:
        from timm_foldnet.graph import drawing

        if args.draw:
            save(drawing.draw([drawing.Subject(*subject) for subject in subjects]), args.draw)
        if args.sweep:
            save(drawing.sweep(args.folds or list(TABLE_1_DEPTHS)), args.sweep)


def _graph(name: str, args: argparse.Namespace) -> tuple[nx.DiGraph, list[int] | None]:
    model = storage.create_on_meta(name, **args.model_kwargs)
    if args.img_size and model.pretrained_cfg.get("fixed_input_size"):
        model = storage.create_on_meta(name, **args.model_kwargs | {"img_size": args.img_size})
    size = args.img_size and (getattr(model, "in_chans", 3), args.img_size, args.img_size)
    try:
        return to_dag(model, size), model.skips if isinstance(model, FoldNet) else None
    except FoldNetError as error:
        raise FoldNetError(f"{name}: {error}") from error


def _measures(name: str, graph: nx.DiGraph, short: int | None) -> dict[str, Any]:
    counts = path_lengths(graph)
    total = sum(counts.values())
    return {
        "model": name,
        "nodes": len(graph),
        "edges": graph.number_of_edges(),
        "incoherence": incoherence(graph),
        "top_level": max(level for _, level in graph.nodes(data="level")),
        "paths": total,
        "mean_path": sum(edges * count for edges, count in counts.items()) / total,
        "short_share": share_up_to(counts, short),
        "path_lengths": counts,
    }


def _table(rows: list[dict[str, Any]]) -> str:
    def cells(row: dict[str, Any]) -> list[object]:
        paths = f"{row['paths']:,}" if row["paths"] < 10**9 else f"{Decimal(row['paths']):.2e}"
        sizes = row["model"], row["nodes"], row["edges"], f"{row['incoherence']:.4f}", f"{row['top_level']:.2f}"
        return [*sizes, paths, f"{row['mean_path']:.1f}", f"{row['short_share']:.1%}"]

    header = "model", "nodes", "edges", "incoherence", "top level", "paths", "mean path", "short paths"
    table, columns = [header, *(list(map(str, cells(row))) for row in rows)], terminal.width()
    return terminal.fitted_table(table, columns) if columns else markdown_table(table, aligned=True)


def _export(graph: nx.DiGraph, measures: dict[str, Any], path: Path) -> None:
    graph.graph.update(model=measures["model"], incoherence=measures["incoherence"])
    if path.suffix.lower() == ".json":
        write_json(path, nx.node_link_data(graph, edges="edges"))
    else:
        nx.write_graphml(graph, content := io.BytesIO())
        write_bytes(path, content.getvalue())
