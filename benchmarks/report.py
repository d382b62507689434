"""The stored results as Markdown tables, which the docs hold between markers."""

import re
import statistics
from pathlib import Path
from typing import Any

from benchmarks.commands import TARGET
from benchmarks.harness import RESULTS, ROOT, load
from timm_foldnet import paper
from timm_foldnet.studies.complexity import report as complexity
from timm_foldnet.studies.complexity.analysis import Findings
from timm_foldnet.studies.folding.analysis import finished_runs
from timm_foldnet.studies.folding.design import read_design
from timm_foldnet.studies.folding.report import tables as folding_tables
from timm_foldnet.tables import markdown_table as table


def _ratio(ratio: dict[str, float]) -> str:
    return "{median:.2f}x ({low:.2f} to {high:.2f})".format_map(ratio)


def _span(values: list[float], form: str) -> str:
    return " to ".join(dict.fromkeys(form.format(value) for value in (min(values), max(values))))


def _speedups(rows: list[Any]) -> str:
    return _span([row["speedup"]["median"] for row in rows], "{:.1f}x")


def _steps(rows: list[Any], *beside: str) -> str:
    lines = [["case", "precision", "ours", "peer", "peer's best setting", "speed-up", *beside]]
    for row in rows:
        names = row["setting"], row["peer"], *beside
        ours, peer, *others = (f"{row['ms'][name]:.1f}" if name in row["ms"] else "" for name in names)
        lines.append([row["case"], row["setting"].split()[0], ours, peer, row["peer"], _ratio(row["speedup"]), *others])
    return table(lines)


def _memory(found: Any) -> str:
    lines = [["path", "precision", "without, MiB", "with, MiB", "less memory", "time"]]
    for row in found["flagship"]:
        before, after = row["mib"]["without"], row["mib"]["with"]
        sizes = f"{before:,.0f}", f"{after:,.0f}", f"{before / after:.1f}x"
        lines.append([row["path"], "bf16" if row["bf16"] else "fp32", *sizes, _ratio(row["time"])])
    depths = [[str(r["depth"]), f"{r['mib']['without']:,.0f}", f"{r['mib']['with']:.1f}"] for r in found["by_depth"]]
    return f"{table(lines)}\n\n{table([['depth at h128, fp32', 'without, MiB', 'with, MiB'], *depths])}"


def _accuracy_ratio(found: Any) -> str:
    ours, peer = found["ours"], found["timm"]
    if ours["top1"] < TARGET:
        return "not reached"
    return f"{'more than' if peer['top1'] < TARGET else 'at most'} {peer['seconds'] / ours['seconds']:.2f}x"


def _share(rows: list[Any]) -> str:
    return _span([row["share"] for row in rows if row["recipe"] == "fast"], "{:.1%}")


def _families(rows: list[Any]) -> str:
    traced = sorted((row for row in rows if "error" not in row), key=lambda row: -row["incoherence"])
    lines = [
        [r["family"], f"`{r['model']}`", str(r["nodes"]), str(r["edges"]), f"{r['incoherence']:.4f}"] for r in traced
    ]
    failures = [f"`{row['model']}`: {row['error']}" for row in rows if "error" in row]
    summary = f"{len(traced)} of {len(rows)} families trace."
    return "\n\n".join([summary, table([["family", "model", "nodes", "edges", "incoherence"], *lines]), *failures])


def _folding() -> dict[str, str]:
    """The stored folding study, and the paper's gains over d = 1."""
    design = read_design(folder := RESULTS / "folding")
    ours = folding_tables(design.cells(), finished_runs(design, folder), {})
    lines = [["data", "model", "d = 1", "gain at d = 2", "at d = 3", "at d = 4"]]
    for data, scores in (("CIFAR-10", paper.CIFAR10_TOP1), ("Tiny ImageNet", paper.TINY_IMAGENET_TOP1)):
        for size, mixup in dict.fromkeys((name.partition("_")[2], mixup) for name, mixup in scores):
            base = scores[f"foldnet1_{size}", mixup]
            folded = (scores.get((f"foldnet{d}_{size}", mixup)) for d in (2, 3, 4))
            gains = (f"{top1 - base:+.2f}" if top1 else "" for top1 in folded)
            lines.append([data, size + ", Mixup" * mixup, f"{base:.2f}", *gains])
    return {"folding": "\n\n".join(ours.values()), "paper": table(lines)}


def _complexity() -> dict[str, str]:
    """The stored complexity study: every model and step in the growing regime, and the findings in all."""
    found = Findings(RESULTS / "complexity")
    design, growing = found.design, found.design.regimes[0]
    depth, width, _ = design.series
    return {
        "complexity_scores": complexity.accuracy(found, design.networks(), growing),
        "complexity_gains": complexity.gains(found, growing),
        "complexity_depth": str(complexity.claims(found, depth)),
        "complexity_width": str(complexity.claims(found, width)),
    }


def _summary() -> str:
    def flagship(found: Any) -> list[Any]:
        return found["flagship"]

    targets: list[tuple[str, str, str, str, Any]] = [
        ("CPU training step", "3x", "4x", "training", _speedups),
        ("CPU inference at equal precision", "1.5x", "2x", "inference", _speedups),
        ("wall time to 85% on CIFAR-10 (JPEG copy)", "4x", "6x", "accuracy", _accuracy_ratio),
        ("share of a step spent on data", "under 10%", "under 5%", "data", _share),
        (
            "less activation memory with checkpointing",
            "15x",
            "25x",
            "memory",
            lambda found: _span([r["mib"]["without"] / r["mib"]["with"] for r in flagship(found)], "{:.0f}x"),
        ),
        (
            "time cost of checkpointing",
            "under 1.4x",
            "1.25x",
            "memory",
            lambda found: _span([r["time"]["median"] for r in flagship(found)], "{:.2f}x"),
        ),
        ("time that the import adds", "under 0.2 s", "", "import", lambda found: f"{statistics.median(found):.3f} s"),
        (
            "GPU training step",
            "2x",
            "",
            "gpu",
            lambda rows: _span([row["speedup"]["median"] for row in rows], "{:.2f}x"),
        ),
    ]
    rows = [[*words, show(load(part)) if load(part) else "not measured"] for *words, part, show in targets]
    return table([["what", "at least", "goal", "measured"], *rows])


def tables() -> dict[str, str]:
    makers: dict[str, Any] = {
        "training": lambda rows: _steps(rows, "fp32 ours"),
        "gpu": lambda rows: _steps(rows, "bf16 ours", "bf16 channels-last"),
        "inference": lambda rows: _steps(rows, "products alone", "ONNX Runtime"),
        "memory": _memory,
        "accuracy": lambda found: table(
            [["script", "epochs", "wall time, s", "top-1"]]
            + [[name, str(r["epochs"]), f"{r['seconds']:.0f}", f"{r['top1']:.2f}%"] for name, r in found.items()]
        ),
        "data": lambda rows: table(
            [["recipe", "image side", "step, ms", "share of data"]]
            + [[r["recipe"], str(r["side"]), f"{r['step_ms']:.1f}", f"{r['share']:.1%}"] for r in rows]
        ),
        "transfer": lambda rows: table([["start", "top-1"]] + [[r["variant"], f"{r['top1']:.1f}%"] for r in rows]),
        "scaling": lambda rows: table(
            [["command", "files", "seconds", "peak memory, MiB"]]
            + [[r["command"], f"{r['files']:,}", f"{r['seconds']:.0f}", f"{r['mib']:,.0f}"] for r in rows]
        ),
        "predict": lambda found: table(
            [
                ["`foldnet predict`", "timm's `inference.py`", "speed-up", "`foldnet --help`"],
                [
                    *(f"{statistics.median(found['seconds'][name]):.1f} s" for name in ("ours", "timm")),
                    _ratio(found["speedup"]),
                    f"{statistics.median(found['seconds']['help']):.2f} s",
                ],
            ]
        ),
        "growth": lambda rows: table(
            [["model", "start", "steps", "top-1", "loss"]]
            + [[r["model"], r["start"], str(r["steps"]), f"{r['top1']:.1f}%", f"{r['loss']:.3f}"] for r in rows]
        ),
        "families": _families,
        "incoherence": lambda r: table(
            [
                ["nodes", "edges", "ours, ms", "networkx, ms", "speed-up"],
                [
                    f"{r['nodes']:,}",
                    f"{r['edges']:,}",
                    *(f"{ms:,.0f}" for ms in r["ms"].values()),
                    _ratio(r["speedup"]),
                ],
            ]
        ),
        "planning": lambda r: table(
            [
                ["classes", "labels", "runs planned", "seconds", "peak memory, MiB"],
                [f"{r[key]:,.0f}" for key in ("classes", "labels", "runs", "seconds", "mib")],
            ]
        ),
        "recipe": lambda rows: table(
            [["run", "held-out top-1", "seconds"]]
            + [[r["variant"], f"{r['top1']:.2f}%", f"{r['seconds']:.0f}"] for r in rows]
        ),
    }
    measured = {part: make(load(part)) for part, make in makers.items() if load(part)}
    return measured | _folding() | _complexity() | {"summary": _summary()}


def docs() -> dict[Path, str]:
    """Each page as it should be."""
    found, pattern = tables(), re.compile(r"(<!-- results: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    pages = {page: page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md")}
    return {page: pattern.sub(lambda m: f"{m[1]}{found.get(m[2], '')}\n{m[3]}", text) for page, text in pages.items()}


def update_docs() -> None:
    for page, text in docs().items():
        page.write_text(text, encoding="utf-8")
