"""Train, verify, push and pull the model zoo.

examples:
  foldnet zoo verify --data cifar10=cifar10 --quick
  foldnet zoo push runs/my_model --namespace my_name
  foldnet zoo pull timm/resnet18.a1_in1k --output resnet18
  foldnet zoo train foldnet2_h64_n16.cifar10 --improve --budget 1h
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

from timm_foldnet.cli import arguments
from timm_foldnet.data.sources import open_dataset
from timm_foldnet.errors import FoldNetError
from timm_foldnet.models.weights import HUB, read_records
from timm_foldnet.options import RuntimeOptions
from timm_foldnet.runtime.context import open_runtime
from timm_foldnet.zoo.catalogue import DATA, QUEUES, entries


def _named_source(text: str) -> tuple[str, str]:
    name, _, source = text.partition("=")
    if name not in DATA or not source:
        raise argparse.ArgumentTypeError(f"write NAME=SOURCE, where NAME is one of {', '.join(DATA)}")
    return name, source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    commands = {}
    for action in (train, score, calibrate, verify, push, pull, cards):
        commands[action] = actions.add_parser(action.__name__, help=action.__doc__, description=action.__doc__)
        commands[action].set_defaults(action=action)
    commands[train].add_argument("--hub", type=Path, default=Path("hub"), metavar="DIR", help="the zoo (default: hub)")
    for action in (score, calibrate, verify, push, cards):
        commands[action].add_argument("--hub", type=Path, default=HUB, metavar="DIR", help="default: the package's zoo")
    for action in (train, score, calibrate, verify):
        where = f"where to find a dataset: {', '.join(DATA)}"
        commands[action].add_argument(
            "--data", action="append", default=[], type=_named_source, metavar="NAME=SOURCE", help=where
        )
        commands[action].add_argument("--threads", type=arguments.positive, metavar="N", help="CPU threads a process")
    for action in (score, calibrate):
        commands[action].add_argument("names", nargs="+", metavar="NAME", help="checkpoints")

    add = commands[train].add_argument
    add("names", nargs="*", metavar="NAME", help=f"checkpoints, or queues: {', '.join(QUEUES)} (default: zoo)")
    length = commands[train].add_mutually_exclusive_group().add_argument
    length(
        "--budget", type=arguments.seconds, metavar="30m", help="training time for each checkpoint, in place of epochs"
    )
    length("--epochs", type=arguments.positive, metavar="N", help="for each checkpoint (default: its own)")
    add("--jobs", type=arguments.positive, default=1, metavar="N", help="runs at a time (default: 1)")
    add("--time-limit", type=arguments.seconds, metavar="9m", help="save and stop after this long")
    mode = commands[train].add_mutually_exclusive_group()
    mode.add_argument("--improve", action="store_true", help="continue from checkpoints that the zoo already has")
    mode.add_argument("--again", action="store_true", help="train those from the start, and keep the better")
    add("--work", type=Path, default=Path("runs/zoo"), metavar="DIR", help="for the run folders (default: runs/zoo)")
    commands[verify].add_argument("--quick", action="store_true", help="measure accuracy on a sample")
    add = commands[push].add_argument
    add("sources", nargs="*", metavar="NAME|DIR", help="checkpoints or run folders (default: the whole zoo)")
    add("--namespace", required=True, metavar="NAME", help="your user or organisation on the Hub")
    add("--private", action="store_true")
    add("--dry-run", action="store_true", help="show the files and the card, without using the network")
    commands[pull].add_argument("repo", metavar="OWNER/REPO[@REVISION]")
    commands[pull].add_argument("--output", type=Path, metavar="DIR", help="also copy it here")


def run(args: argparse.Namespace) -> int | None:
    return args.action(args)


def train(args: argparse.Namespace) -> None:
    """Work through the queue of checkpoints. The same command resumes."""
    from timm_foldnet.training.jobs import QueueOptions, SharedData, work_through
    from timm_foldnet.zoo import checkpoints
    from timm_foldnet.zoo.queue import ZooOptions, jobs_for

    sources = {name: data.source for name, data in DATA.items() if data.source} | dict(args.data)
    data = {name: SharedData(source) for name, source in sources.items()}
    length = {name: value for name in ("budget", "epochs") if (value := getattr(args, name)) is not None}
    jobs = jobs_for(args.names or ["zoo"], ZooOptions(args.hub, args.work, data, length, args.improve, args.again))
    deadline = None if args.time_limit is None else time.time() + args.time_limit
    checkpoints.recover(args.hub)
    work_through(jobs, args.work, QueueOptions(args.jobs, args.threads, deadline=deadline))


def score(args: argparse.Namespace) -> None:
    """Measure checkpoints on the catalogue's data, and write their records again."""
    from timm_foldnet.zoo.checkpoints import rescore

    _for_each(args, rescore)


def calibrate(args: argparse.Namespace) -> None:
    """Fold a temperature into checkpoints that lack one, after recomputing BatchNorm if they had Mixup."""
    from timm_foldnet.zoo.checkpoints import recalibrate

    _for_each(args, recalibrate)


def _for_each(args: argparse.Namespace, work: Callable[..., str]) -> None:
    held, known = read_records(args.hub), entries()
    if missing := [name for name in args.names if name not in held]:
        raise FoldNetError(f"{args.hub} has no checkpoint {missing[0]!r}. It has: {', '.join(held)}")
    with open_runtime(RuntimeOptions(threads=args.threads)) as runtime:
        for name in args.names:
            key = known[name].data if name in known else held[name]["data"]["key"]
            dataset = open_dataset(dict(args.data).get(key) or DATA[key].source or key)
            print(f"{name}: {work(args.hub, name, key, dataset, runtime)}", flush=True)


def verify(args: argparse.Namespace) -> int:
    """Check each checkpoint's hashes and cards, and measure its figures again."""
    from timm_foldnet.zoo import verification

    datasets, failed = {name: open_dataset(source) for name, source in args.data}, False
    with open_runtime(RuntimeOptions(threads=args.threads)) as runtime:
        for good, line in verification.verify(args.hub, datasets, runtime, args.quick):
            print("ok    " if good else "FAILED", line, flush=True)
            failed |= not good
    return int(failed)


def push(args: argparse.Namespace) -> None:
    """Publish the zoo, or run folders, on the Hugging Face Hub."""
    from timm_foldnet.zoo import remote

    held = read_records(args.hub)
    if not (args.sources or held):
        raise FoldNetError(f"{args.hub} holds no checkpoints. Give a run folder, or a zoo folder with --hub")
    for source in args.sources or held:
        folder = args.hub / source if source in held else Path(source)
        print(remote.push(folder, f"{args.namespace}/{folder.resolve().name}", args.private, args.dry_run), flush=True)


def pull(args: argparse.Namespace) -> None:
    """Download a timm model from the Hub, check it, and print its folder."""
    from timm_foldnet.zoo import remote

    print(remote.pull(args.repo, args.output))


def cards(args: argparse.Namespace) -> None:
    """Write the cards and the README's table from the records."""
    from timm_foldnet.zoo import checkpoints

    checkpoints.write_cards(args.hub)
