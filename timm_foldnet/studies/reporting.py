"""What every study's report has: its answer, how it was run, a table of all runs, and the runs that have no score."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from timm_foldnet.files import write_bytes
from timm_foldnet.progress import duration
from timm_foldnet.studies import folder as store
from timm_foldnet.studies.statistics import FEWEST_SAMPLES, Estimate
from timm_foldnet.tables import as_cell, as_text, table

REPORT, TABLE = "report.md", "runs.csv"


def no_verdict(finding: str, estimate: Estimate, unit: str) -> str:
    """The answer when `estimate` has no interval. `unit` is what its values come from, such as a seed."""
    count = estimate.freedom + 1
    if count >= FEWEST_SAMPLES:
        return f"**No verdict:** {finding}, but all {count} {unit}s tie, which says nothing of their spread."
    return (
        f"**No verdict yet:** {finding}, but {count} {unit}{'s' * (count > 1)} cannot tell that from chance. "
        f"It takes at least {FEWEST_SAMPLES}: run the study again with more `--{unit}s`."
    )


def write_report(folder: Path, title: str, answer: str, runs: dict[str, dict[str, Any]], parts: Sequence[str]) -> str:
    """`runs` has the columns that describe each planned run, by its name."""
    study, results = store.read_study(folder), {name: store.read_result(folder, name) for name in runs}
    finished = [result for result in results.values() if result["status"] == store.FINISHED]
    counts = ", ".join(
        f"{count:,} {status}" for status, count in Counter(r["status"] for r in results.values()).items()
    )
    lines = [
        f"# {title}",
        answer if finished else "No run has finished, so there is no answer yet.",
        f"Data: {as_text(study['data']['name'])}. Runs: {counts}.",
    ]
    if finished:
        seconds = sum(result["history"][-1]["seconds"] for result in finished)
        side = finished[0]["history"][-1]["img_size"]
        machines = " or ".join(sorted({result["hardware"] for result in finished}))
        lines[-1] += (
            f" Training by the recipe {as_text(study['fixed']['recipe'])} took {duration(seconds)} in all, "
            f"each run on {as_text(machines)}. "
            f"Scores are on {as_text(finished[0]['split'])} images of {side} pixels."
        )
        if repeated := max(result.get("repeated", 0) for result in finished):
            lines[-1] += f" Up to {repeated:,} of those are copies of training images, which raises the scores."
        lines += parts
    if lost := [(name, result["status"], result["error"]) for name, result in results.items() if "error" in result]:
        lines += ["## Runs with no score", "These enter no mean.", table(["run", "status", "cause"], lost)]
    text = "\n\n".join(lines) + "\n"
    write_bytes(folder / REPORT, text.encode())
    write_bytes(folder / TABLE, _csv(runs, results).encode())
    return text


def _csv(runs: dict[str, dict[str, Any]], results: dict[str, store.Result]) -> str:
    rows = []
    for name, columns in runs.items():
        history = results[name].get("history")
        last = history[-1] if history else {}
        scores = {
            "top1": history and store.top1(results[name]),
            "best_top1": history and max(store.curve(results[name])),
        }
        row = {"run": name, **columns, "status": results[name]["status"], **scores, "seconds": last.get("seconds")}
        row["lr"] = results[name].get("training", {}).get("lr")
        rows.append({key: as_cell(value) for key, value in row.items()})
    writer = csv.DictWriter(content := io.StringIO(), list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return content.getvalue()
