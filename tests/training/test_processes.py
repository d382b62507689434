"""Training in real processes that are killed, signalled, short of disk, or one of several."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import warm
from support import ROOT, TINY, free_port, metrics, same_weights

from timm_foldnet.models import storage
from timm_foldnet.run_folder import folder as run_folder
from timm_foldnet.run_folder.checkpoint import read_checkpoint


@pytest.fixture
def command(digit_folder):
    # Saving in every step makes most random moments fall into a save.
    return ["train", *TINY, "--data", digit_folder, "--epochs", 40, "--drop-path", 0.1, "--checkpoint-interval", 0]


def wait_for_save(folder, alive):
    path = folder / run_folder.CHECKPOINT
    before = path.exists() and path.stat().st_mtime_ns
    while alive() and (path.exists() and path.stat().st_mtime_ns) == before:
        time.sleep(0.001)


def start(command, folder, wait=True):
    process = warm.start_command(*command, "--output", folder)
    if wait:
        wait_for_save(folder, process.is_alive)
    return process


def test_twenty_kills_and_three_signals_lose_nothing(cli, command, tmp_path):
    folder, moments, step = tmp_path / "broken", random.Random(0), 0
    endings = [(signal.SIGKILL, -9)] * 20 + [(signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGHUP, 129)]
    for attempt, (number, code) in enumerate(endings):
        process = start(command, folder)
        if attempt % 2:
            time.sleep(moments.uniform(0, 0.03))
        while attempt % 4 == 2 and not (folder / f".{run_folder.CHECKPOINT}.partial").exists() and process.is_alive():
            pass  # in the middle of the next save
        os.kill(process.pid, number)
        process.join(60)
        assert process.exitcode == code
        assert step < (step := read_checkpoint(folder / run_folder.CHECKPOINT)[1].step) < 200
    assert storage.create(str(folder), True).num_classes == 3
    for name in ("broken", "whole"):
        assert cli(*command, "--checkpoint-interval", "1h", "--output", tmp_path / name)[0] == 0
    assert same_weights(folder, tmp_path / "whole")
    assert [row["epoch"] for row in metrics(folder)] == list(range(1, 41))


def test_a_second_run_cannot_use_the_folder_of_a_running_one(refused, command, tmp_path):
    process = start(command, tmp_path)
    os.kill(process.pid, signal.SIGSTOP)
    try:
        assert "another run is using" in refused(*command, "--output", tmp_path)
    finally:
        process.kill()


def test_two_runs_can_build_one_cache_at_once(command, tmp_path, monkeypatch):
    monkeypatch.setenv("FOLDNET_CACHE", str(tmp_path / "cache"))
    processes = [start([*command, "--epochs", 1, "--img-size", 48], tmp_path / name, wait=False) for name in "ab"]
    assert [process.join(120) or process.exitcode for process in processes] == [0, 0]
    assert same_weights(tmp_path / "a", tmp_path / "b") and len(list(tmp_path.glob("cache/*.npy"))) == 4  # pixels, ids


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_keeps_the_last_checkpoint(cli, refused, command, tmp_path):
    command += ["--output", tmp_path, "--time-limit", 0]
    assert cli(*command)[0] == 0
    (tmp_path / f".{run_folder.CHECKPOINT}.partial").symlink_to("/dev/full")
    assert "No space left" in refused(*command)
    assert read_checkpoint(tmp_path / run_folder.CHECKPOINT)[1].step == 1
    assert "Saved at step 2" in cli(*command)[1]


def test_when_one_rank_dies_the_other_ends_and_the_run_resumes(cli, command, tmp_path):
    group = {
        "ACCELERATE_USE_CPU": "true",
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    arguments = [sys.executable, "train.py", *map(str, command[1:]), "--output", tmp_path]
    # Started by hand, as on two machines: no launcher is there to stop the survivor.
    ranks = [
        psutil.Popen(
            arguments, cwd=ROOT, env=os.environ | group | {"RANK": rank, "LOCAL_RANK": rank}, stderr=subprocess.PIPE
        )
        for rank in "01"
    ]
    try:
        wait_for_save(tmp_path, lambda: ranks[0].poll() is None)
        ranks[1].kill()
        assert b"error: lost contact" in ranks[0].communicate(timeout=60)[1] and ranks[0].returncode != 0
    finally:
        for rank in ranks:
            if rank.poll() is None:
                rank.kill()
    assert "resuming at step" in cli(*command, "--output", tmp_path, "--time-limit", 0)[2]


def test_two_ranks_have_the_schedule_and_counts_of_one_and_resume_exactly(cli, digit_folder, tmp_path):
    settings = ["--data", digit_folder, "--epochs", 4, "--batch-size", 8, "--grad-accum-steps", 2, "--drop-path", 0.2]
    settings = [*TINY, *settings, "--grad-checkpointing", "--optimize", "--amp-dtype", "bfloat16"]
    assert cli("train", *settings, "--output", tmp_path / "one")[0] == 0
    assert "Warning" not in warm.two_ranks("train.py", *settings, "--output", tmp_path / "two").stderr
    one, two = metrics(tmp_path / "one"), metrics(tmp_path / "two")
    assert [row["processes"] for row in one + two] == [1] * 4 + [2] * 4
    for key in ("step", "lr", "train_samples", "eval_samples"):
        assert [row[key] for row in one] == [row[key] for row in two]
    assert two[-1]["eval_samples"] == 21 and two[-1]["train_loss"] < two[0]["train_loss"]

    stopped = warm.two_ranks("train.py", *settings, "--output", tmp_path / "sliced", "--time-limit", 0)
    assert "Saved at step 3" in stopped.stdout
    warm.two_ranks("train.py", *settings, "--output", tmp_path / "sliced")
    assert same_weights(tmp_path / "two", tmp_path / "sliced")


def test_a_forward_pass_exchanges_no_statistics_between_ranks():
    code = """
import torch
from timm_foldnet import FoldNet
from timm_foldnet.runtime.context import open_runtime
from timm_foldnet.training.learner import Learner
from timm_foldnet.training.recipes import FAST
from timm_foldnet.training.task import Classification
with open_runtime() as runtime:
    model = FoldNet(2, 8, 2, num_classes=3)
    learner = Learner(model, Classification([0, 1, 2], 3, FAST, runtime.device), FAST, runtime)
    mean = model.stem.norm.running_mean.fill_(100 * runtime.accelerator.process_index)
    learner.wrapped(torch.randn(4, 3, 8, 8))
    print(*runtime.gather(mean[0].item()).round(decimals=-1).int().abs().tolist())
"""
    assert warm.two_ranks("-c", code).stdout == "0 90\n"
