"""Real processes that start in milliseconds, as forks of a server that has imported PyTorch and the package.

A test of what happens during those imports, or of a variable that is read then, needs `support.python` instead.
"""

import multiprocessing
import os
import runpy
import sys
from pathlib import Path
from subprocess import CompletedProcess
from tempfile import TemporaryDirectory

import torch
from support import ROOT, free_port

from timm_foldnet.cli import main

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "timm_foldnet.cli.train",
        "sklearn.datasets",
        "hypothesis.strategies",
        "pytest",
        "scipy.optimize",
        "timm_foldnet.training.plots",
    ]
)


def _command(arguments, environment):
    os.environ.update(environment)
    sys.exit(main(arguments))


def start_command(*arguments):
    """`foldnet` with these arguments, as a running process."""
    process = CONTEXT.Process(target=_command, args=([*map(str, arguments)], dict(os.environ)))
    process.start()
    return process


def _program(arguments, environment, folder):
    os.environ.update(environment)
    os.chdir(ROOT)
    torch.set_num_threads(1)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_CREAT), descriptor)
    if arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], {"__name__": "__main__"})
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


def _run_together(arguments, environments):
    """One process for each environment. All must succeed, and the first one's output is returned."""
    arguments = [*map(str, arguments)]
    with TemporaryDirectory() as scratch:
        folders = [Path(scratch, str(index)) for index in range(len(environments))]
        processes = []
        try:
            for folder, environment in zip(folders, environments, strict=True):
                folder.mkdir()
                processes.append(CONTEXT.Process(target=_program, args=(arguments, os.environ | environment, folder)))
                processes[-1].start()
            for folder, process in zip(folders, processes, strict=True):
                process.join()
                assert process.exitcode == 0, (folder / "stderr").read_text()[-3000:]
        finally:
            for process in processes:
                process.kill()
        return CompletedProcess(arguments, 0, *((folders[0] / name).read_text() for name in ("stdout", "stderr")))


def python(*arguments, env=None):
    """Runs a script, or the code after -c, in the checkout."""
    return _run_together(arguments, [env or {}])


def two_ranks(*arguments):
    """Runs a script as both ranks of a group, with the variables that a launcher sets."""
    group = {"ACCELERATE_USE_CPU": "true", "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    group |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    return _run_together(arguments, [group | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"])
