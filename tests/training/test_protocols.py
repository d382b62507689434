"""The range test, cyclic rates, early stopping and their augmentations."""

import re
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import TINY, distance, metrics
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as vision

from timm_foldnet import FoldNetError
from timm_foldnet.data import augment
from timm_foldnet.training.range_test import SPAN, Sweep
from timm_foldnet.training.recipes import ADAM, SGD
from timm_foldnet.training.schedule import lr_factor
from timm_foldnet.training.workarounds import guard_small_convolutions


def test_the_recipes_follow_the_complexity_paper():
    assert (SGD.epochs, SGD.batch_size, SGD.opt, SGD.patience) == (90, 128, "momentum", 0) and SGD.warmup_epochs
    factors = [lr_factor(replace(ADAM, cycle_epochs=2), step, 2) for step in range(9)]
    assert factors == pytest.approx([0.05 + 0.95 * share for share in (0, 0.5, 1, 0.5, 0, 0.25, 0.5, 0.25, 0)])


@given(st.integers(0, 1000), st.integers(60, 110), st.floats(0, 0.1))
def test_a_drawn_rate_lies_before_the_first_turn_of_the_loss(seed, turn, deeper):
    """After diverging, the loss falls into a second valley, which may be a little deeper."""
    losses = np.interp(range(200), [0, *(turn + np.array([0, 10, 30, 50, 70])), 199], [3, 2, 2, 3, 2 - deeper, 2, 4])
    sweep = Sweep([1.05**i for i in range(200)], losses.tolist(), classes=20)
    assert 0.8 * turn < sweep.rates.index(sweep.divergence) <= turn and not sweep.still_falling
    assert 0.99 / SPAN < sweep.draw(seed) / sweep.divergence < 1.01


@pytest.mark.parametrize("start", [5.5, 6.5, 9])
def test_a_start_above_a_blind_guess_does_not_lower_the_rate(start):
    losses = np.interp(range(200), [0, 30, 130, 199], [start, 5.3, 5, 6])
    assert 90 < Sweep(list(range(200)), losses.tolist(), classes=200).divergence <= 130


def test_a_range_test_that_misses_the_turn_says_where_to_look(cli, refused, tmp_path):
    flags = "train", *TINY, "--recipe", "sgd", "--batch-size", 64, "--lr-range-test"
    assert "still falling at 0.03. Run the test again" in cli(*flags, "--lr", 3e-4)[1]
    assert "Set a lower --lr" in refused(*flags, "--lr", 1e4)
    assert "Set a higher --lr" in refused(*flags, tmp_path / "flat.png", "--lr", 1e-8) and any(tmp_path.iterdir())


def test_noise_alone_seldom_passes_for_a_fall():
    passed = 0
    for losses in np.random.default_rng(0).normal(5, 0.1, (300, 200)).tolist():
        with suppress(FoldNetError):
            passed += Sweep(losses, losses, 150).check() is None
    assert passed <= 3


def test_the_range_test_finds_a_rate_that_trains(cli, tmp_path):
    flags = "train", *TINY, "--recipe", "sgd", "--batch-size", 32, "--output", tmp_path / "run"
    code, out, _ = cli(*flags, "--lr-range-test", tmp_path / "rates.png")
    assert code == 0 and [path.name for path in tmp_path.iterdir()] == ["rates.png"]
    cli(*flags, "--lr", re.search(r"from (\S+)", out)[1], "--epochs", 4)
    assert metrics(tmp_path / "run")[-1]["eval_top1"] > 70


def test_early_stopping_keeps_the_best_epoch_and_stays_finished(cli, tmp_path):
    flags = "train", *TINY, "--recipe", "adam", "--lr", 0.3, "--patience", 2, "-b", 128, "--output", tmp_path
    out, rows = cli(*flags)[1], metrics(tmp_path)
    assert len(rows) < 90 and min(rows, key=lambda row: row["eval_loss"]) is rows[-3]
    assert "on 359 test images" in out and rows[0]["eval_samples"] < 200  # it chose on held-out training images
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
    assert model.stem.norm.num_batches_tracked == rows[-3]["step"]
    assert cli(*flags)[1] == out and metrics(tmp_path) == rows


def test_rotation_and_brightness_are_torchvisions():
    images, pixels = torch.rand(1, 3, 20, 30), torch.randint(200, (1, 6, 6, 3), dtype=torch.uint8)
    turned = augment.rotate(images, torch.tensor([20.0])), vision.rotate(images, 20, InterpolationMode.BILINEAR)
    torch.testing.assert_close(*(image[..., 6:14, 10:20] for image in turned), atol=1e-4, rtol=0)
    assert torch.equal(augment.jitter(pixels, torch.tensor([[1.25, 1, 1]])), (pixels * 1.25).round().byte())
    assert augment.jitter(pixels, torch.tensor([[1.0, 0, 1]])).unique().numel() == 1


@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_over_one_pixel_has_the_right_gradient_in_bfloat16(stride):
    conv, x = torch.nn.Conv2d(16, 32, 3, stride, 1), torch.randn(32, 16, 1, 1)
    expected = torch.autograd.grad(conv(x).square().sum(), conv.weight)[0]
    guard_small_convolutions(conv)
    for _ in range(5):
        [torch.full((size,), torch.nan) for size in (300, 3000, 30000)]  # for a kernel that reads stale memory to find
        with torch.autocast("cpu"):
            out = conv(x)
        assert distance(torch.autograd.grad(out.float().square().sum(), conv.weight)[0], expected) < 0.02
