import json
import shutil

import numpy as np
import pytest
import timm
import torch
import warm
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import binomtest
from support import TINY, two_ranks

from timm_foldnet.cli import main
from timm_foldnet.fast import uses_cpu_kernels
from timm_foldnet.inference.confusion import confusion_counts, plot_confusion
from timm_foldnet.inference.scoring import calibration_error, wilson_interval
from timm_foldnet.models import storage
from timm_foldnet.runtime.context import open_runtime


@pytest.fixture(scope="module")
def run(digit_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    assert (
        main(
            ["train", *TINY, "--data", str(digit_folder), "--epochs", "1", "--img-size", "12", "--output", str(folder)]
        )
        == 0
    )
    return folder


def test_scores_equal_those_of_timms_own_transform(run, digit_folder, tmp_path):
    model = timm.create_model(f"local-dir:{run}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    files = sorted(digit_folder.glob("val/*/*.png"))
    logits = model(torch.stack([transform(Image.open(file).convert("RGB")) for file in files]))
    labels = torch.tensor([model.pretrained_cfg["label_names"].index(file.parent.name) for file in files])
    hits = (logits.argmax(1) == labels).double()

    arguments = "eval.py", "--model", run, "--data", digit_folder, "--json", "--per-class", "--batch-size", 4
    for done in (warm.python(*arguments, "--confusion", tmp_path / "plot.png"), two_ranks(*arguments)):
        result = json.loads(done.stdout.splitlines()[-1])
        assert (result["samples"], result["top5"]) == (21, 100)
        assert result["top1"] == pytest.approx(100 * hits.mean().item())
        assert result["loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item(), rel=1e-4)
        assert result["per_class"]["two"] == pytest.approx(
            {"top1": 100 * hits[labels == 1].mean().item(), "samples": 7}
        )
    assert Image.open(tmp_path / "plot.png").width > 300


def test_a_folder_that_lacks_classes_does_not_shift_labels(cli, run, digit_folder, tmp_path):
    shutil.copytree(digit_folder / "val/zero", tmp_path / "zero")
    whole, part = (
        json.loads(cli("eval", "--model", run, "--data", data, "--json", "--per-class")[1])
        for data in (digit_folder, tmp_path)
    )
    assert part["per_class"] == {"zero": whole["per_class"]["zero"]}


def test_classes_that_the_model_lacks_and_missing_splits_are_errors(refused, run, digit_folder):
    assert "does not know 10 of the dataset's classes" in refused("eval", "--model", run, "--data", "digits")
    assert "It has: train, val" in refused("eval", "--model", run, "--data", digit_folder, "--split", "test")


@given(st.integers(1, 20000), st.floats(0, 1))
def test_the_interval_is_wilsons(count, share):
    hits = round(count * share)
    assert wilson_interval(hits, count) == pytest.approx(
        tuple(binomtest(hits, count).proportion_ci(method="wilson")), abs=1e-9
    )


def test_a_class_name_stays_text_in_the_plot(tmp_path):
    plot_confusion(np.array([0, 1]), np.array([1, 1]), [r"$\nosuch$", "b"], tmp_path / "plot.svg")
    assert r"$\nosuch$" in (tmp_path / "plot.svg").read_text()


def test_the_calibration_error_is_the_mean_gap_over_the_bins():
    confidences, hits = np.array([0.9] * 6 + [0.3] * 4), np.array([1, 1, 1, 0, 0, 0, 1, 1, 0, 0], bool)
    assert calibration_error(confidences, hits) == pytest.approx(0.6 * 40 + 0.4 * 20)


def test_the_confusion_matrix_of_many_classes_is_pooled_and_loses_no_image():
    labels = np.arange(20_000)
    shown, counts = confusion_counts(labels, np.where(labels < 40, 19_999, labels))
    assert (len(shown), counts.shape, counts.trace(), counts[:2, -1].tolist()) == (
        20_000,
        (1000, 1000),
        19_960,
        [20, 20],
    )


def test_top5_is_printed_only_where_five_guesses_can_miss(cli, run, digit_folder, tmp_path):
    assert "top-5" not in cli("eval", "--model", run, "--data", digit_folder)[1]
    model = timm.create_model("foldnet2_h64_n16", dim=8, depth=1, num_classes=9)
    model.pretrained_cfg["label_names"] = ["zero", "one", "two", *"abcdef"]
    model.head.bias.data[:3] = -100
    storage.save_model(model, tmp_path)
    assert "top-5  0.00%" in cli("eval", "--model", tmp_path, "--data", digit_folder)[1]


@pytest.mark.parametrize(("images", "fast"), [(7, False), (300, True)])
def test_a_few_hundred_photos_take_the_fast_path_and_a_handful_do_not_wait_for_it(images, fast):
    model = timm.create_model("foldnet3_h128_n16")
    with open_runtime() as runtime:
        if runtime.device.type != "cpu":
            pytest.skip("this is the CPU's rule")
        runtime.speed_up(model, (3, 64, 64), images, training=False)
    assert uses_cpu_kernels(model) == fast
