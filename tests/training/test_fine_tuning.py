import re

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from support import TINY

from timm_foldnet import train
from timm_foldnet.data import augment, images
from timm_foldnet.training import linear_probe

TUNE = {"model": "foldnet2_h64_n16", "pretrained": True, "img_size": 16, "threads": 1}


def test_the_probe_is_scikit_learns_logistic_regression(monkeypatch):
    random = torch.Generator().manual_seed(0)
    features = torch.randn(200, 6, generator=random)
    labels = (features[:, :3] + torch.randn(200, 3, generator=random)).argmax(1)
    monkeypatch.setattr(linear_probe, "PENALTIES", [0.01])
    weight, _ = linear_probe.logistic_regression(features, labels, torch.zeros(3), has_bias=False)
    expected = LogisticRegression(alpha=0.01 * 200, fit_intercept=False, tol=1e-8).fit(features, labels).coef_
    np.testing.assert_allclose(weight, expected, atol=2e-3)


@pytest.mark.parametrize("name", ["foldnet2_h64_n16", "test_vit", "dla34", "deit_tiny_distilled_patch16_224"])
def test_head_only_runs_each_training_image_once_and_leaves_the_trunk(digit_folder, tmp_path, name):
    torch.manual_seed(0)
    model = timm.create_model(name, pretrained="foldnet" in name, **({"img_size": 32} if "it" in name else {}))
    seen = []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    run = train(model, digit_folder, head_only=True, img_size=32, calibrate=False, amp_dtype="float32", output=tmp_path)
    assert sum(seen) <= 60 + 2 and run.finished and run.steps == 0  # two images check that timm can rebuild it
    assert run.scores.top1 > 70 and run.history[0]["eval_top1"] == run.scores.top1
    trunk = {key: value for key, value in model.state_dict().items() if not key.startswith(("head", "fc"))}
    torch.testing.assert_close({key: run.model.state_dict()[key] for key in trunk}, trunk, atol=0, rtol=0)


def test_fine_tuning_that_goes_wrong_ends_at_the_linear_probe(digit_folder, tmp_path):
    probe = train(**TUNE, data=digit_folder, head_only=True, output=tmp_path / "probe")
    ruined = train(
        **TUNE, data=digit_folder, epochs=2, warmup_epochs=0, lr=1e-9, weight_decay=1e9, output=tmp_path / "ruined"
    )
    assert ruined.history[-1]["eval_top1"] < 50 < probe.scores.top1 == ruined.scores.top1


def test_fine_tuning_shows_its_own_score_and_the_probes_and_keeps_the_better(digit_folder, tmp_path, capsys):
    probe = train(**TUNE, data=digit_folder, head_only=True, output=tmp_path / "probe").scores.top1
    kept = train(**TUNE, data=digit_folder, epochs=6, batch_size=12, output=tmp_path / "tuned").scores.top1
    shown = re.search(r"gives (\S+)% on val images, and the linear probe (\S+)%", capsys.readouterr().err)
    assert shown[2] == f"{probe:.2f}" and max(shown.groups(), key=float) == f"{kept:.2f}"


def test_the_first_step_keeps_what_the_probe_has_learnt_on_images_unlike_the_earlier_ones(digit_folder, tmp_path):
    run = train(**TUNE | {"img_size": 32}, data=digit_folder, epochs=1, batch_size=60, shift=0, output=tmp_path)
    assert run.steps == 1 and run.history[0]["train_top1"] > 95


def test_each_photo_is_decoded_once_apart_from_a_sample_for_their_size(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    for index in range(60):
        (tmp_path / "photos" / str(index % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(60, 90, 3), dtype=np.uint8)).save(
            tmp_path / f"photos/{index % 2}/{index}.jpg"
        )
    opened, open_image = [], images.Image.open
    monkeypatch.setattr(images.Image, "open", lambda *args, **kwargs: opened.append(1) or open_image(*args, **kwargs))
    run = train(**TUNE, data=tmp_path / "photos", epochs=2, output=tmp_path / "run")
    assert run.settings.recipe.crop_scale < 1 and len(opened) == 60 + 16 + 1


@pytest.mark.parametrize(("stored", "cut_from"), [(16, 16), (40, 24)])
def test_crops_come_from_a_larger_picture_unless_the_images_have_the_inputs_size(
    tmp_path, monkeypatch, stored, cut_from
):
    random = np.random.default_rng(0)
    pictures = [Image.fromarray(random.integers(256, size=(stored, stored, 3), dtype=np.uint8)) for _ in range(40)]
    sides, crop = set(), augment.resized_crop
    monkeypatch.setattr(augment, "resized_crop", lambda x, *rest: sides.add(x.shape[-1]) or crop(x, *rest))
    data = [(picture, index % 2) for index, picture in enumerate(pictures)]
    train(**TUNE, data=data, epochs=1, crop_scale=0.5, output=tmp_path)
    assert sides == {cut_from}


def test_a_run_folder_fine_tunes_on_data_that_has_only_a_test_split(cli, tmp_path):
    assert cli("train", *TINY, "--batch-size", 64, "--epochs", 1, "--output", tmp_path / "first")[0] == 0
    code, out, err = cli("train", "--model", tmp_path / "first", "--head-only", "--output", tmp_path / "second")
    assert code == 0 and "test images" in out, err
