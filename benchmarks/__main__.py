"""Measure the given parts on an idle machine into results/, then print all results and put them in the docs."""

import argparse
from collections.abc import Callable
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from benchmarks import (
    commands,
    graphs,
    growth,
    harness,
    inference,
    memory,
    patches,
    photos,
    planning,
    recipe,
    report,
    short_jobs,
    steps,
)

NEEDS = {"timm": {"accuracy", "predict"}, "tiny_imagenet": {"scaling", "predict", "patches", "short_jobs"}}
OTHER_MACHINES = ("second_training", "second_inference", "gpu")


def main() -> None:
    parts: dict[str, Callable[[], Any]] = {
        "training": steps.training,
        "allocator": steps.training_with_kept_memory,
        "inference": inference.against_runtimes,
        "second_training": lambda: steps.training(steps.TRAINING[:4]),
        "second_inference": lambda: inference.against_runtimes(inference.MODELS[:3]),
        "export": inference.fused_export,
        "contention": steps.contention,
        "memory": memory.peaks,
        "checkpointing": memory.time_cost,
        "import": commands.import_cost,
        "data": lambda: commands.data_share(args.data),
        "accuracy": lambda: commands.time_to_accuracy(args.data, work / "accuracy", args.timm / "train.py"),
        "recipe": lambda: recipe.measure(args.data, work / "recipe", args.jobs),
        "scaling": lambda: photos.scaling(args.tiny_imagenet.resolve(), work / "scaling"),
        "predict": lambda: photos.against_timm(
            args.tiny_imagenet.resolve(), work / "predict", args.timm / "inference.py"
        ),
        "short_jobs": lambda: short_jobs.measure(args.tiny_imagenet.resolve(), work / "short_jobs"),
        "growth": lambda: growth.measure(args.data, work / "growth"),
        "patches": lambda: patches.measure(args.data, str(args.tiny_imagenet)),
        "families": graphs.families,
        "incoherence": graphs.speed,
        "planning": planning.measure,
        "gpu": lambda: steps.training(steps.GPU, "cuda"),
    }
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    everything = f"{', '.join(parts)}, or all, which leaves out {', '.join(OTHER_MACHINES)}"
    parser.add_argument("parts", nargs="*", metavar="PART", help=everything)
    parser.add_argument("--data", default="cifar10", help="CIFAR-10, for the parts that train or score")
    parser.add_argument("--tiny-imagenet", type=Path, metavar="DIR", help="Tiny ImageNet as downloaded")
    parser.add_argument("--timm", type=Path, metavar="DIR", help="a checkout of timm, for its scripts")
    parser.add_argument("--work", type=Path, metavar="DIR", help="for run folders (default: a temporary folder)")
    parser.add_argument("--jobs", type=int, help="runs at a time, for recipe (default: one a core)")
    args = parser.parse_args()
    chosen = [part for part in parts if part not in OTHER_MACHINES] if args.parts == ["all"] else args.parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {min(unknown)}")
    for flag, needing in NEEDS.items():
        if (found := set(chosen) & needing) and not getattr(args, flag):
            parser.error(f"{min(found)} needs --{flag.replace('_', '-')}")
    work = (args.work or Path(mkdtemp())).resolve() if chosen else Path()
    for part in chosen:
        harness.save(part, parts[part]())
    print(*report.tables().values(), sep="\n\n")
    report.update_docs()


if __name__ == "__main__":
    main()
