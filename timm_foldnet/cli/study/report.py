"""Write a study's tables and plots from its results, after collecting any shards.

example:
  foldnet study report runs/folding-cpu
"""

import argparse
from pathlib import Path

from timm_foldnet.studies import folder as store
from timm_foldnet.terminal import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a study's folder")
    parser.add_argument("others", nargs="*", type=Path, metavar="SHARD", help="folders to collect into it")
    parser.add_argument("--pack", action="store_true", help=f"move the results into one file, {store.PACKED}")


def run(args: argparse.Namespace) -> None:
    store.collect(args.folder, args.others)
    if args.pack:
        store.pack(args.folder)
    show(written(args.folder))


def written(folder: Path) -> str:
    from timm_foldnet.studies.complexity.report import report as complexity
    from timm_foldnet.studies.folding.report import report as folding

    with store.locked(folder):
        return (folding if store.read_study(folder)["kind"] == "folding" else complexity)(folder)
