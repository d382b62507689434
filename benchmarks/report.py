"""The stored results as Markdown tables, which the docs hold between markers."""

import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import short_jobs, transfer
from benchmarks.commands import TARGET
from benchmarks.harness import RESULTS, ROOT, load
from benchmarks.steps import FLOOR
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
    return _span([row["speedup"]["median"] for row in rows], "{:.2f}x")


def _slowdowns(rows: list[Any]) -> str:
    return _span([row["slowdown"]["median"] for row in rows], "{:.2f}x")


def _steps(rows: list[Any], *beside: str) -> str:
    lines = [["case", "precision", "ours", "peer", "peer's best setting", "speed-up", *beside]]
    for row in rows:
        names = row["setting"], row["peer"], *beside
        ours, peer, *others = (f"{row['ms'][name]:.1f}" if name in row["ms"] else "" for name in names)
        lines.append([row["case"], row["setting"].split()[0], ours, peer, row["peer"], _ratio(row["speedup"]), *others])
    return table(lines)


def _figure(ms: float) -> str:
    return f"{ms:,.0f}" if ms >= 100 else f"{ms:#.3g}"


def _inference(rows: list[Any]) -> str:
    names = "OpenVINO", "ONNX Runtime", FLOOR
    lines = [["case", "threads", "precision", "ours", *names, "ours in Python", "speed-up"]]
    for row in rows:
        times = (_figure(row["ms"][name]) if name in row["ms"] else "" for name in (row["setting"], *names))
        figures = *times, f"{row['python_share']:.0%}", _ratio(row["speedup"])
        lines.append([row["case"], str(row["threads"]), row["setting"].split()[0], *figures])
    return table(lines)


def _contention(rows: list[Any]) -> str:
    lines = [["case", "AdamW's threads", "idle", "beside a busy process", "time"]]
    for row in rows:
        times = (f"{ms:.1f}" for ms in row["ms"].values())
        lines.append([row["case"], str(row["optimizer_threads"]), *times, _ratio(row["slowdown"])])
    return table(lines)


def _growth(row: Any, name: str) -> float:
    """How far a process's peak memory lies above what it held before the step."""
    return row["mib"][name]["peak"] - row["mib"][name]["before"]


def _saving(row: Any) -> float:
    return _growth(row, "without") / _growth(row, "with")


def _memory(rows: list[Any]) -> str:
    lines = [["case", "path", "precision", "before", "added without", "added with", "less memory added"]]
    for row in rows:
        sizes = (f"{mib:,.0f}" for mib in (row["mib"]["with"]["before"], _growth(row, "without"), _growth(row, "with")))
        lines.append([row["case"], row["path"], row["precision"], *sizes, f"{_saving(row):.1f}x"])
    return table(lines)


def _accuracy_ratio(found: Any) -> str:
    ours, peer = found["ours"], found["timm"]
    if ours["top1"] < TARGET:
        return "not reached"
    return f"{'more than' if peer['top1'] < TARGET else 'at most'} {peer['seconds'] / ours['seconds']:.2f}x"


def _share(rows: list[Any], recipe: str) -> str:
    return _span([row["share"] for row in rows if row["recipe"] == recipe], "{:.1%}")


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
            lines.append([data, f"{size}, Mixup" if mixup else size, f"{base:.2f}", *gains])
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
    def inference(batches: set[int], flagship: bool = False) -> Callable[[list[Any]], str]:
        return lambda rows: _speedups(
            [r for r in rows if r["sizes"]["batch"] in batches and (r["sizes"]["dim"] > 256) == flagship]
        )

    def saving(path: str) -> Callable[[list[Any]], str]:
        return lambda rows: _span([_saving(r) for r in rows if r["path"] == path and "n60" in r["case"]], "{:.0f}x")

    peers = "against the faster of OpenVINO and ONNX Runtime"
    lines: list[tuple[str, str, Callable[[Any], str]]] = [
        ("speed of a CPU training step, against timm's ConvMixer at its best", "training", _speedups),
        ("the same when the allocator keeps freed memory", "allocator", _speedups),
        ("the same on a processor without bfloat16, with the allocator left alone", "second_training", _speedups),
        (f"speed of CPU inference up to h256 at batch 64, {peers}", "inference", inference({64})),
        ("the same at batch 1", "inference", inference({1})),
        ("the same for `foldnet3_h640_n60` at batch 1", "inference", inference({1}, flagship=True)),
        ("the same up to h256 on a processor without bfloat16, at batch 64", "second_inference", inference({64})),
        ("the same there at batch 1", "second_inference", inference({1})),
        ("speed of our ONNX export in ONNX Runtime, against a plain export", "export", _speedups),
        ("speed to 85% on CIFAR-10 (JPEG copy), against timm's `train.py`", "accuracy", _accuracy_ratio),
        ("share of a step spent on data", "data", lambda rows: _share(rows, "fast")),
        ("the same with RandAugment", "data", lambda rows: _share(rows, "paper")),
        (
            "slow-down of a step beside a busy process, with AdamW on one thread",
            "contention",
            lambda rows: _slowdowns(rows[:1]),
        ),
        ("the same with AdamW on two", "contention", lambda rows: _slowdowns(rows[1:])),
        ("less memory added by a step with checkpointing, fast path", "memory", saving("fast")),
        ("the same for the plain model", "memory", saving("plain")),
        ("slow-down of a step with checkpointing", "checkpointing", _slowdowns),
        ("time that the import adds", "import", lambda found: f"{statistics.median(found):.3f} s"),
        ("speed of a GPU training step, against timm's ConvMixer at its best", "gpu", _speedups),
    ]
    rows = [[what, show(load(part)) if load(part) else "not measured"] for what, part, show in lines]
    return table([["what", "measured"], *rows])


def tables() -> dict[str, str]:
    makers: dict[str, Any] = {
        "training": lambda rows: _steps(rows, "fp32 ours", FLOOR),
        "allocator": lambda rows: _steps(rows, "fp32 ours"),
        "gpu": lambda rows: _steps(rows, "bf16 ours", "bf16 channels-last"),
        "inference": _inference,
        "second_training": lambda rows: _steps(rows, "fp32 ours", FLOOR),
        "second_inference": _inference,
        "export": lambda rows: table(
            [["case", "plain", "fused", "convolutions and GELUs alone", "speed-up"]]
            + [[r["case"], *(f"{ms:.2f}" for ms in r["ms"].values()), _ratio(r["speedup"])] for r in rows]
        ),
        "contention": _contention,
        "checkpointing": lambda rows: table(
            [["case", "path", "precision", "time with checkpointing"]]
            + [[r["case"], r["path"], r["precision"], _ratio(r["slowdown"])] for r in rows]
        ),
        "memory": _memory,
        "accuracy": lambda found: table(
            [["script", "epochs", "wall time, s", "top-1"]]
            + [[name, str(r["epochs"]), f"{r['seconds']:.0f}", f"{r['top1']:.2f}%"] for name, r in found.items()]
        ),
        "data": lambda rows: table(
            [["recipe", "image side", "step, ms", "share of data"]]
            + [[r["recipe"], str(r["side"]), f"{r['step_ms']:.1f}", f"{r['share']:.1%}"] for r in rows]
        ),
        "transfer": transfer.table,
        "short_jobs": short_jobs.table,
        "scaling": lambda rows: table(
            [["command", "files", "seconds", "peak memory, MiB"]]
            + [[r["command"], f"{r['files']:,}", f"{r['seconds']:.0f}", f"{r['mib']:,.0f}"] for r in rows]
        ),
        "predict": lambda rows: table(
            [["JPEG files", "`foldnet predict`, s", "timm's `inference.py`, s", "speed-up"]]
            + [
                [
                    r["files"],
                    *(f"{statistics.median(times):.1f}" for times in r["seconds"].values()),
                    _ratio(r["speedup"]),
                ]
                for r in rows
            ]
        ),
        "growth": lambda rows: table(
            [["model", "start", "steps", "top-1", "loss"]]
            + [[r["model"], r["start"], str(r["steps"]), f"{r['top1']:.1f}%", f"{r['loss']:.3f}"] for r in rows]
        ),
        "patches": lambda rows: table(
            [["weights", "patch size", "image side", "top-1", "ms at 224 pixels", "ResNet-50's ms"]]
            + [
                [
                    f"`{r['model']}`",
                    str(r["patch_size"]),
                    str(r["side"]),
                    f"{r['top1']:.1f}%",
                    *map(_figure, r["ms"].values()),
                ]
                for r in rows
            ]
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
