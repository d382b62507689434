import shutil

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import TINY
from torch import nn

from timm_foldnet import train
from timm_foldnet.data.sources import open_dataset
from timm_foldnet.inference.calibration import divide_logits, fit_temperature
from timm_foldnet.inference.trained import model_preprocessing


@given(st.floats(0.3, 4), st.integers(2, 20))
def test_the_temperature_that_made_the_labels_is_found(temperature, classes):
    random = torch.Generator().manual_seed(0)
    honest = 2 * torch.randn(5000, classes, generator=random)
    labels = torch.multinomial(honest.softmax(1), 1, generator=random)[:, 0]
    assert fit_temperature(honest * temperature, labels) == pytest.approx(temperature, rel=0.08)


def test_one_picture_with_wild_logits_does_not_set_the_temperature():
    random = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(600, 10, generator=random)
    labels = torch.multinomial(logits.softmax(1), 1, generator=random)[:, 0]
    expected = fit_temperature(logits, labels)
    logits[0], labels[0] = 1000 * logits[0], logits[0].argmin()
    assert fit_temperature(logits, labels) == pytest.approx(expected, rel=0.02)


def test_a_small_set_with_no_mistakes_does_not_give_certainty():
    logits, labels = torch.tensor([[3.0, 0.0]] * 18), torch.zeros(18, dtype=torch.int64)
    assert (logits / fit_temperature(logits, labels)).softmax(1)[0, 0] == pytest.approx(19 / 20, abs=1e-3)


@pytest.mark.parametrize("name", ["foldnet2_h64_n16", "deit_tiny_distilled_patch16_224", "dla34", "levit_128s"])
def test_a_temperature_folds_into_any_kind_of_head(name):
    model = timm.create_model(name, num_classes=5).eval()
    images = torch.randn(1, *model.pretrained_cfg["input_size"])
    before = model(images)
    divide_logits(model, 2.0)
    torch.testing.assert_close(model(images), before / 2)


def test_a_run_is_calibrated_on_held_out_training_images_inside_its_weights(tmp_path):
    settings = {"epochs": 6, "smoothing": 0.4, "precise_bn": False, "amp_dtype": "float32"}
    plain, run = (train("foldnet2_h16_n2", calibrate=on, output=tmp_path / str(on), **settings) for on in (False, True))
    assert run.calibration.split == "held-out" and run.scores.split == "test" and plain.calibration is None
    assert run.scores.ece < 6 and plain.scores.ece > 25


def test_images_too_few_to_calibrate_on_are_trained_on_and_the_run_says_so(cli, digit_folder, tmp_path):
    shutil.copytree(digit_folder / "train", tmp_path / "data" / "train")
    shutil.copytree(digit_folder / "val", tmp_path / "data" / "test")
    code, _, err = cli("train", *TINY, "--data", tmp_path / "data", "--epochs", 1, "--output", tmp_path / "run")
    assert code == 0 and "60 training and 21 test images" in err and "not calibrated" in err


@pytest.mark.parametrize("altering", [{"mixup": 5.0}, {"crop_scale": 0.1}, {"epochs": 1}], ids=str)
def test_after_mixup_crops_or_few_steps_the_statistics_are_those_of_plain_images(tmp_path, altering):
    def error(precise_bn):
        settings = {"epochs": 10, "shift": 0, "calibrate": False, "amp_dtype": "float32", **altering}
        model = train("foldnet2_h16_n2", precise_bn=precise_bn, output=tmp_path / str(precise_bn), **settings).model
        pixels = torch.from_numpy(open_dataset("digits").splits["train"].pixels).expand(-1, -1, -1, 3)
        features = nn.functional.gelu(model.stem.conv(model_preprocessing(model).normalise(pixels)))
        return (model.stem.norm.running_var / features.var((0, 2, 3))).log().abs().median()

    assert error(True) < 0.03 and error(False) > 0.1
