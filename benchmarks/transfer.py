"""Fine-tuning on real photos from several starting points: python -m benchmarks.transfer --help

Each run is the whole `foldnet train` command on a folder of training photos, with an empty cache. The saved model is
then scored on other photos, which the command never saw.
"""

import argparse
import json
import statistics
from collections import Counter
from pathlib import Path
from typing import Any

import timm_foldnet
from benchmarks import harness
from timm_foldnet.data.listing import image_files, subfolders
from timm_foldnet.tables import markdown_table

FOLDNET = "--model foldnet3_h128_n16 --pretrained"
STARTS = {
    "`foldnet3_h128_n16`": FOLDNET,
    "`foldnet3_h128_n16`, `--head-only`": f"{FOLDNET} --head-only",
    "`foldnet3_h640_n60`, `--head-only`": "--model foldnet3_h640_n60 --pretrained --head-only",
    "`resnet18`, `--head-only`": "--model resnet18.a1_in1k --pretrained --head-only",
}
SETS = ("flowers", "ants and bees", "Caltech-101")


def link(files: list[str], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        if not (target := folder / Path(file).name).exists():
            target.symlink_to(Path(file).resolve())


def lay_out(flowers: Path, ants_and_bees: Path, caltech: Path, work: Path) -> None:
    """Three quarters of the flowers train. Of every fourth Caltech-101 class, 20 photos train and up to 30 score."""
    for source in subfolders(flowers):
        files = list(image_files(source))
        link([file for index, file in enumerate(files) if index % 4], work / SETS[0] / "train" / source.name)
        link(files[::4], work / SETS[0] / "val" / source.name)
    for split in ("train", "val"):
        for source in subfolders(ants_and_bees / split):
            link(list(image_files(source)), work / SETS[1] / split / source.name)
    objects = [source for source in subfolders(caltech) if source.name != "BACKGROUND_Google"]
    for source in objects[:100:4]:
        files = list(image_files(source))
        link(files[:20], work / SETS[2] / "train" / source.name)
        link(files[20:50], work / SETS[2] / "val" / source.name)


def measure(start: int, data: str, seed: int, work: Path, threads: int) -> dict[str, Any]:
    """A run that `work` has already is not repeated."""
    name, flags = list(STARTS.items())[start]
    run, note = work / "runs" / f"{start}-{data}-{seed}", work / "runs" / f"{start}-{data}-{seed}.json"
    if not note.exists():
        command = ["-m", "foldnet_launcher", "train", *flags.split(), "--data", work / data / "train", "--seed", seed]
        seconds = harness.timed([*command, "--threads", threads, "--output", run], FOLDNET_CACHE=f"{run}-cache")
        scores = timm_foldnet.evaluate(run, work / data / "val", threads=threads, quiet=True)
        row = {"start": name, "data": data, "seed": seed, "threads": threads, "seconds": seconds, "top1": scores.top1}
        row |= {"ece": scores.ece, "megabytes": (run / "model.safetensors").stat().st_size / 1e6}
        note.write_text(json.dumps(row))
    return json.loads(note.read_text())


def table(rows: list[dict[str, Any]]) -> str:
    """Mean top-1 over the seeds. Times are of the runs on two threads."""

    def cell(own: list[dict[str, Any]]) -> str:
        times = [row["seconds"] for row in own if row["threads"] == 2]
        time = f" in {statistics.mean(times):.0f} s" if times else ""
        return f"{statistics.mean(row['top1'] for row in own):.1f}%{time}" if own else ""

    lines = [["start", *SETS, "seeds", "MB"]]
    for start in dict.fromkeys(row["start"] for row in rows):
        own = [row for row in rows if row["start"] == start]
        cells = [cell([row for row in own if row["data"] == data]) for data in SETS]
        seeds = sorted(set(Counter(row["data"] for row in own).values()))
        lines.append([start, *cells, " to ".join(map(str, seeds)), f"{own[0]['megabytes']:.1f}"])
    return markdown_table(lines)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.transfer", description=__doc__)
    for name in ("--flowers", "--ants-and-bees", "--caltech", "--work"):
        parser.add_argument(name, type=Path, required=True, metavar="DIR")
    parser.add_argument("--starts", type=int, nargs="+", default=range(len(STARTS)), help="rows of the table, from 0")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--threads", type=int, default=2, help="only runs on two threads are timed")
    args = parser.parse_args()
    work = args.work.resolve()
    lay_out(args.flowers, args.ants_and_bees, args.caltech, work)
    for start in args.starts:
        for data in args.sets:
            for seed in args.seeds:
                print(measure(start, data, seed, work, args.threads), flush=True)
    rows = [json.loads(note.read_text()) for note in sorted((work / "runs").glob("*.json"))]
    harness.save("transfer", rows)
    print(table(rows))


if __name__ == "__main__":
    main()
