"""Whole commands that are so short that compiling is much of their time: does the default path pay?"""

import statistics
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from benchmarks.harness import timed
from benchmarks.photos import FOLDNET, link_subset
from timm_foldnet.tables import markdown_table

ROUNDS = 3
WAYS = {"plain model": ["--no-optimize"], "default, first time": [], "default, later": []}


def measure(tiny_imagenet: Path, work: Path) -> list[dict[str, Any]]:
    """Each round starts with no compiled kernels, and its last run finds those of the run before."""
    jobs: dict[str, list[Any]] = {"`foldnet train`, on digits": ["train"]}
    for count in (200, 800):
        files = link_subset(tiny_imagenet, work / f"files{count}", slice(None), slice(count // 200))
        jobs[f"`foldnet predict`, h128 n16 on {count} files"] = ["predict", files, "--model", "foldnet3_h128_n16"]
    rows = []
    for job, command in jobs.items():
        seconds: dict[str, list[float]] = {way: [] for way in WAYS}
        for _ in range(ROUNDS):
            folder = Path(mkdtemp(dir=work))
            for way, flags in WAYS.items():
                output = folder / (way if command[0] == "train" else f"{way}.csv")
                whole = [*FOLDNET, *command, *flags, "--output", output]
                seconds[way].append(timed(whole, NUMBA_CACHE_DIR=str(folder / "kernels")))
        rows.append({"job": job, "seconds": seconds})
    return rows


def table(rows: list[dict[str, Any]]) -> str:
    def cell(times: list[float]) -> str:
        return f"{statistics.median(times):.0f} ({min(times):.0f} to {max(times):.0f})"

    return markdown_table([["job", *WAYS], *([row["job"], *map(cell, row["seconds"].values())] for row in rows)])
