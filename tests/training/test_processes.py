"""Training in real processes that are killed, signalled, short of disk, or one of several."""

import os
import random
import resource
import signal
import subprocess
import sys
import time

import pytest
from support import ROOT, TINY, metrics, same_weights, two_ranks

from timm_foldnet.training import run_folder


@pytest.fixture
def command(digit_folder):
    # Saving in every step makes most random moments fall into a save.
    return [
        "train",
        *TINY,
        "--data",
        str(digit_folder),
        "--epochs",
        "30",
        "--drop-path",
        "0.1",
        "--checkpoint-interval",
        "0",
    ]


def start(command, folder, **options):
    """Starts training, and returns once it has saved a new checkpoint."""
    path = folder / run_folder.CHECKPOINT
    before = path.exists() and path.stat().st_mtime_ns
    arguments = [sys.executable, "-m", "timm_foldnet", *command, "--output", folder]
    process = subprocess.Popen(
        arguments, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    while process.poll() is None and (path.exists() and path.stat().st_mtime_ns) == before:
        time.sleep(0.005)
    return process


def test_kills_and_signals_lose_nothing(cli, refused, command, tmp_path):
    folder, moments, step = tmp_path / "broken", random.Random(0), 0
    for number, code in [(signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGKILL, -9), (signal.SIGINT, 130)]:
        process = start(command, folder)
        if number == signal.SIGTERM:
            process.send_signal(signal.SIGSTOP)
            assert "another run is using" in refused(*command, "--output", folder)
            process.send_signal(signal.SIGCONT)
        time.sleep(moments.uniform(0, 0.1))
        process.send_signal(number)
        output = process.communicate(timeout=60)[0]
        assert process.returncode == code and "Traceback" not in output, output
        assert step < (step := run_folder.read_checkpoint(folder)[1].step) < 150
    for name in ("broken", "whole"):
        assert cli(*command, "--checkpoint-interval", "1h", "--output", tmp_path / name)[0] == 0
    assert same_weights(folder, tmp_path / "whole")
    assert [row["epoch"] for row in metrics(folder)] == list(range(1, 31))


def test_a_failed_write_keeps_the_last_checkpoint(cli, command, tmp_path):
    assert cli(*command, "--output", tmp_path, "--time-limit", 0)[0] == 0
    process = start(command, tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000)))
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 1 and "error: cannot write" in output and "Traceback" not in output
    assert run_folder.read_checkpoint(tmp_path)[1].step == 1
    assert not [name for name in os.listdir(tmp_path) if name.endswith(".partial")]  # noqa: PTH208


def test_two_ranks_have_the_schedule_and_counts_of_one_and_resume_exactly(cli, digit_folder, tmp_path):
    settings = ["--data", digit_folder, "--epochs", 4, "--batch-size", 8, "--grad-accum-steps", 2, "--drop-path", 0.2]
    settings = [*TINY, *settings, "--grad-checkpointing", "--optimize", "--amp-dtype", "bfloat16"]
    assert cli("train", *settings, "--output", tmp_path / "one")[0] == 0
    two_ranks("train.py", *settings, "--output", tmp_path / "two")
    one, two = metrics(tmp_path / "one"), metrics(tmp_path / "two")
    assert [row["processes"] for row in one + two] == [1] * 4 + [2] * 4
    for key in ("step", "lr", "train_samples", "eval_samples"):
        assert [row[key] for row in one] == [row[key] for row in two]
    assert two[-1]["eval_samples"] == 21 and two[-1]["train_loss"] < two[0]["train_loss"]

    assert (
        "Saved at step 3" in two_ranks("train.py", *settings, "--output", tmp_path / "sliced", "--time-limit", 0).stdout
    )
    two_ranks("train.py", *settings, "--output", tmp_path / "sliced")
    assert same_weights(tmp_path / "two", tmp_path / "sliced")
