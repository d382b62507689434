"""Train, verify, push and pull the model zoo."""

import argparse
from pathlib import Path

from timm_foldnet.cli import arguments
from timm_foldnet.errors import FoldNetError
from timm_foldnet.models.weights import HUB, read_records
from timm_foldnet.zoo.catalogue import DATA, QUEUES


def _named_source(text: str) -> tuple[str, str]:
    name, _, source = text.partition("=")
    if name not in DATA or not source:
        raise argparse.ArgumentTypeError(f"write NAME=SOURCE, where NAME is one of {', '.join(DATA)}")
    return name, source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    commands = {}
    for action in (train, verify, push, pull, cards):
        commands[action] = actions.add_parser(action.__name__, help=action.__doc__, description=action.__doc__)
        commands[action].set_defaults(action=action)
    commands[train].add_argument("--hub", type=Path, default=Path("hub"), metavar="DIR", help="the zoo (default: hub)")
    for action in (verify, push, cards):
        commands[action].add_argument("--hub", type=Path, default=HUB, metavar="DIR", help="default: the package's zoo")
    for action in (train, verify):
        where = f"where to find a dataset: {', '.join(DATA)}"
        commands[action].add_argument(
            "--data", action="append", default=[], type=_named_source, metavar="NAME=SOURCE", help=where
        )

    add = commands[train].add_argument
    add("names", nargs="*", metavar="NAME", help=f"checkpoints, or queues: {', '.join(QUEUES)} (default: zoo)")
    add("--budget", type=arguments.seconds, metavar="30m", help="training time for each checkpoint (default: its own)")
    add("--epochs", type=arguments.positive, metavar="N", help="a fixed schedule in place of a budget")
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
    add("--dry-run", action="store_true", help="list what would go up, without using the network")
    commands[pull].add_argument("repo", metavar="OWNER/REPO[@REVISION]")
    commands[pull].add_argument("--output", type=Path, metavar="DIR", help="also copy it here")


def run(args: argparse.Namespace) -> int | None:
    return args.action(args)


def train(args: argparse.Namespace) -> None:
    """Work through the queue of checkpoints. The same command resumes."""
    from timm_foldnet.runtime.machine import is_first_process
    from timm_foldnet.zoo.queue import Job, work_through

    known = {entry.name: (entry,) for queue in QUEUES.values() for entry in queue} | QUEUES
    if unknown := [name for name in args.names if name not in known]:
        choices = ", ".join([*QUEUES, *(entry.name for entry in QUEUES["zoo"])])
        raise FoldNetError(f"no queue or checkpoint is called {unknown[0]!r}. Choose from: {choices}")
    job = Job(args.hub, args.work, dict(args.data), args.budget, args.epochs, args.time_limit, args.improve, args.again)
    for line in work_through([entry for name in args.names or ["zoo"] for entry in known[name]], job):
        if is_first_process():
            print(line, flush=True)


def verify(args: argparse.Namespace) -> int:
    """Check each checkpoint's hashes and cards, and measure its figures again."""
    from timm_foldnet.data.sources import open_dataset
    from timm_foldnet.training import hardware
    from timm_foldnet.zoo import shelf

    datasets, failed = {name: open_dataset(source) for name, source in args.data}, False
    for good, line in shelf.verify(args.hub, datasets, hardware.start("float32"), args.quick):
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
    from timm_foldnet.zoo import shelf

    shelf.refresh(args.hub)
