"""Under `accelerate launch`, and the end of worker processes."""

import io
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from support import ROOT, TINY, free_port, metrics

from timm_foldnet import predict, train
from timm_foldnet.data import workers
from timm_foldnet.run_folder.checkpoint import read_state
from timm_foldnet.runtime.machine import has_fast_bf16

LAUNCH = [sys.executable, "-m", "accelerate.commands.launch"]


def start(*command):
    return psutil.Popen([*map(str, command)], cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        time.sleep(0.02)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_ended(processes):
    deadline = time.monotonic() + 60
    while (alive := list(filter(is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for process in alive:
        process.kill()
    assert processes and not alive


@pytest.mark.parametrize("typed", ["flag", "config", None])
def test_the_precision_that_was_typed_holds_and_the_bare_command_takes_the_fast_one(digit_folder, tmp_path, typed):
    (tmp_path / "config.yaml").write_text("distributed_type: 'NO'\nmixed_precision: 'no'\nnum_processes: 1\n")
    flags = {"flag": ["--mixed_precision", "no"], "config": ["--config_file", tmp_path / "config.yaml"], None: []}[
        typed
    ]
    run = "train.py", "--model", "foldnet2_h8_n2", "--data", digit_folder, "--epochs", 1, "--output", tmp_path / "run"
    output = start(*LAUNCH, *flags, *run).communicate()[0]
    assert (", bfloat16" if has_fast_bf16() and not typed else ", float32") in output, output


@pytest.mark.parametrize(("variable", "name"), [("FSDP", "FSDP"), ("DEEPSPEED", "DeepSpeed")])
def test_a_sharding_config_is_refused_in_one_line(refused, monkeypatch, tmp_path, variable, name):
    monkeypatch.setenv(f"ACCELERATE_USE_{variable}", "true")  # as the launcher does for such a config
    assert f"{name} is not supported" in refused("train", "--output", tmp_path / "run") and not any(tmp_path.iterdir())


def test_two_machines_share_a_run_and_resume_it_after_one_is_killed(digit_folder, tmp_path):
    def machines(folder):
        group = (
            "--num_machines",
            2,
            "--num_processes",
            2,
            "--main_process_ip",
            "127.0.0.1",
            "--main_process_port",
            free_port(),
        )
        run = "train.py", *TINY, "--data", digit_folder, "--epochs", 30, "--output", folder
        return [start(*LAUNCH, *group, "--machine_rank", rank, *run) for rank in (0, 1)]

    first, second = machines(tmp_path / "broken")
    wait_until((tmp_path / "broken" / "checkpoint.safetensors").exists, first)
    for process in (*second.children(recursive=True), second):
        process.kill()
    assert "lost contact" in first.communicate(timeout=120)[0]
    assert 0 < read_state(tmp_path / "broken" / "checkpoint.safetensors").step < 150
    outputs = [process.communicate(timeout=300)[0] for process in machines(tmp_path / "broken")]
    assert "resuming at step" in outputs[0] and "Finished" in outputs[0] and "Finished" not in outputs[1], outputs
    assert [row["epoch"] for row in metrics(tmp_path / "broken")] == list(range(1, 31))
    assert {(row["processes"], row["train_samples"]) for row in metrics(tmp_path / "broken")} == {(2, 60)}


def test_a_run_saves_and_ends_when_its_launcher_is_killed(digit_folder, tmp_path):
    launcher = start(
        *LAUNCH, "train.py", *TINY, "--data", digit_folder, "--epochs", 10**5, "--stream", "--output", tmp_path
    )
    wait_until((tmp_path / "checkpoint.safetensors").exists, launcher)
    children = launcher.children(recursive=True)
    launcher.kill()
    assert "Saved at step" in launcher.communicate(timeout=60)[0]
    assert_ended(children)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_decoding_workers_end_with_their_command(number):
    code = """
import numpy, sys, time
from timm_foldnet.data.workers import in_workers
results = in_workers(numpy.zeros, [10**6] * 100, 2)  # their results fill the pipe
print(next(results).size, flush=True)
time.sleep(100)
"""
    command = start(sys.executable, "-c", code)
    assert command.stdout.readline() == "1000000\n"
    children = command.children()
    os.kill(command.pid, number)
    assert_ended(children)


def test_a_studys_jobs_save_and_end_when_it_is_killed(tmp_path):
    flags = (
        "--data",
        "digits",
        "--folds",
        1,
        2,
        "--depths",
        2,
        "--widths",
        8,
        "--seeds",
        1,
        "--epochs",
        10**4,
        "--jobs",
        2,
    )
    study = start(sys.executable, "-m", "foldnet_launcher", "study", "folding", *flags, "--output", tmp_path)
    wait_until(lambda: any(tmp_path.glob("runs/*/checkpoint.safetensors")), study)
    jobs = study.children(recursive=True)
    study.kill()
    assert_ended(jobs)


def test_no_tensor_is_sent_to_a_worker(digit_folder, tmp_path, monkeypatch):
    """Where workers are spawned, as on Apple silicon, their work is pickled, and a tensor on that device cannot be."""
    sent = []

    class Refusing(pickle.Pickler):
        def persistent_id(self, value):
            assert not isinstance(value, torch.Tensor)

    class Checked(workers.DataLoader):
        def __iter__(self):
            Refusing(io.BytesIO()).dump(self.dataset)
            sent.append(self.dataset)
            return super().__iter__()

    monkeypatch.setattr(workers, "DataLoader", Checked)
    data = shutil.copytree(digit_folder, tmp_path / "data")
    run = train("foldnet2_h8_n2", data, epochs=2, stream=True, workers=0, rand_augment=True, output=tmp_path / "run")
    predict(run.model, data)
    assert len(sent) > 4
