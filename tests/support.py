"""Helpers that several test files use."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file
from sklearn.datasets import load_digits

ROOT = Path(__file__).resolve().parents[1]
TINY = ("--model", "foldnet2_h16_n2", "--batch-size", "12", "--amp-dtype", "float32", "--threads", "1")
CLASSES = {"zero": 0, "one": 1, "two": 2}
wirings = st.integers(1, 9).flatmap(lambda n: st.tuples(*(st.integers(0, i) for i in range(n)))).map(list)


def shared(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"needs the images in {path}")
    return path


def samples(page, language):
    """The code blocks of a page of the docs."""
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


def digit_images(digit):
    digits = load_digits()
    return [Image.fromarray((image * 15).astype(np.uint8)) for image in digits.images[digits.target == digit]]


def write_digit_folder(root):
    for name, digit in CLASSES.items():
        for index, image in enumerate(digit_images(digit)[:27]):
            folder = root / ("train" if index < 20 else "val") / name
            folder.mkdir(parents=True, exist_ok=True)
            image.save(folder / f"{index}.png")
    return root


def python(*arguments, env=None, check=True):
    """Runs a new Python process in the checkout."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | (env or {}), capture_output=True, text=True)
    assert not check or done.returncode == 0, done.stderr[-3000:]
    return done


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def two_ranks(*arguments, check=True):
    launch = ("-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port")
    return python(*launch, free_port(), *arguments, env={"ACCELERATE_USE_CPU": "true"}, check=check)


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def same_weights(first, second):
    ours, theirs = (load_file(run / "model.safetensors") for run in (first, second))
    return ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


def unsettle(model):
    """Gives every BatchNorm random parameters and statistics, as after training."""
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.BatchNorm2d):
                module.weight.uniform_(0.5, 1.5), module.bias.normal_(0, 0.3)
                module.running_mean.normal_(0.1, 0.1), module.running_var.uniform_(0.3, 1)
    return model


def distance(found, expected, floor=1e-12):
    """The size of the difference, relative to the expected tensor."""
    return float(
        (found.detach().double() - expected.detach().double()).norm()
        / expected.detach().double().norm().clamp(min=floor)
    )
