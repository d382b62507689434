"""Measure the given parts on an idle machine, store them in results/, and print the table of all stored results."""

import argparse
from collections.abc import Callable
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from benchmarks import commands, harness, memory, recipe, report, steps


def main() -> None:
    parts: dict[str, Callable[[], Any]] = {
        "training": steps.training,
        "inference": steps.inference,
        "memory": memory.measure,
        "import": commands.import_cost,
        "data": lambda: commands.data_share(args.data),
        "accuracy": lambda: commands.time_to_accuracy(args.data, work / "accuracy", args.timm_train),
        "recipe": lambda: recipe.measure(args.data, work / "recipe", args.jobs),
        "gpu": lambda: steps.training(steps.GPU, "cuda"),
    }
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)}, or all (which leaves out gpu)")
    parser.add_argument("--data", default="cifar10", help="CIFAR-10, for data, accuracy and recipe")
    parser.add_argument("--timm-train", type=Path, metavar="train.py", help="timm's own script, for accuracy")
    parser.add_argument("--work", type=Path, metavar="DIR", help="for run folders (default: a temporary folder)")
    parser.add_argument("--jobs", type=int, help="runs at a time, for recipe (default: one a core)")
    args = parser.parse_args()
    chosen = [part for part in parts if part != "gpu"] if args.parts == ["all"] else args.parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {min(unknown)}")
    if "accuracy" in chosen and not (args.timm_train and args.timm_train.is_file()):
        parser.error("accuracy needs --timm-train, the path of train.py in a checkout of timm")
    work = (args.work or Path(mkdtemp())).resolve() if chosen else Path()
    for part in chosen:
        harness.save(part, parts[part]())
    print(*report.tables().values(), sep="\n\n")
    if chosen:
        report.update_docs()


if __name__ == "__main__":
    main()
