"""A score is that of the saved model, on images that it has not learnt."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import TINY, digit_images
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from timm_foldnet import FoldNetError, evaluate, export, predict, train
from timm_foldnet.data import identity
from timm_foldnet.zoo import remote

QUICK = {"model": "foldnet2_h16_n2", "batch_size": 12, "threads": 1}
choices = st.fixed_dictionaries(
    {"amp_dtype": st.sampled_from(["float32", "bfloat16"]), "img_size": st.sampled_from([8, 28])},
    optional={
        "recipe": st.sampled_from(["sgd", "adam", "paper"]),
        "patience": st.just(1),
        "time_limit": st.just(0),
        "model_ema": st.just(True),
        "holdout": st.just(0.3),
        "mixup": st.just(1.0),
        "cutmix": st.just(1.0),
        "crop_scale": st.just(0.5),
        "full_size_at": st.sampled_from([0.5, 1.0]),
        "in_chans": st.just(1),
        "stream": st.just(True),
    },
)


@settings(max_examples=25)
@given(choices, st.sampled_from(["", "train"]))
def test_a_runs_score_is_what_evaluate_gives_for_its_folder(digit_folder, tmp_path_factory, options, part):
    folder, data = tmp_path_factory.mktemp("run"), digit_folder / part
    run = train(**QUICK, data=data, epochs=3, workers=0, output=folder, **options)
    assert run.scores == evaluate(folder, data, split=run.scores.split)
    if run.finished:
        card = remote.push(folder, "owner/name", dry_run=True)
        assert f"| top-1 | {run.scores.top1:.2f}% " in card


def test_early_stopping_waits_for_images_of_the_size_that_is_saved(tmp_path):
    run = train(
        "foldnet2_h16_n2", img_size=32, epochs=8, lr=0.2, patience=1, precise_bn=False, threads=1, output=tmp_path
    )
    full_size = [row for row in run.history if row["img_size"] == 32]
    assert full_size and run.history[0]["img_size"] == 16
    assert run.model.stem.norm.num_batches_tracked == min(full_size, key=lambda row: row["eval_loss"])["step"]


@pytest.fixture
def photos(digit_folder, tmp_path):
    return shutil.copytree(digit_folder / "train", tmp_path / "photos")


def held_out_files(run, data, report):
    evaluate(run.folder, data, report=report)
    return {Path(line.split(",")[0]).read_bytes() for line in (report / "predictions.csv").read_text().splitlines()[1:]}


def test_eval_on_a_runs_own_folder_scores_its_held_out_images_and_says_so(cli, photos, tmp_path):
    run = train(**QUICK, data=photos, epochs=2, output=tmp_path / "run")
    _, out, err = cli("eval", "--model", run.folder, "--data", photos)
    assert f"(held-out, {run.scores.samples} images)" in out and "the run trained on the other" in err
    assert evaluate(run.model, photos) == run.scores
    assert evaluate(run.folder, photos, split="train").repeated == 60 - run.scores.samples


def test_continued_training_is_scored_on_images_that_no_stage_has_learnt(photos, tmp_path):
    first = train(**QUICK, data=photos, epochs=1, holdout=0.2, output=tmp_path / "first")
    unseen = held_out_files(first, photos, tmp_path / "report")
    for index, image in enumerate(digit_images(1)[30:50]):
        image.save(photos / "one" / f"0-new-{index}.png")
        unseen.add((photos / "one" / f"0-new-{index}.png").read_bytes())
    shutil.copytree(photos / "two", photos / "two" / "copies")
    second = train(first.folder, photos, epochs=1, holdout=0.6, output=tmp_path / "second")
    held_out = held_out_files(second, photos, tmp_path / "report")
    assert second.scores.repeated == 0 and first.scores.samples < len(held_out) and held_out < unseen


def test_val_images_that_repeat_training_images_are_counted_and_the_rest_is_scored(cli, digit_folder, tmp_path):
    data = shutil.copytree(digit_folder, tmp_path / "data")
    shutil.copytree(data / "train/one", data / "val/one/again")
    trained = cli("train", *TINY, "--data", data, "--epochs", 1, "--output", tmp_path / "run")[1]
    clean = evaluate(tmp_path / "run", digit_folder)
    notice = f"20 of the 41 val images are copies of training images. On the other 21, top-1 is {clean.top1:.2f}%."
    assert notice in trained and notice in cli("eval", "--model", tmp_path / "run", "--data", data)[1]
    assert clean.repeated == 0


@pytest.mark.parametrize("file", ["train/two/7.png", "val/one/23.png"])
def test_any_changed_image_is_noticed_and_unchanged_ones_are_not_read_again(digit_folder, tmp_path, monkeypatch, file):
    data = shutil.copytree(digit_folder, tmp_path / "data")
    options = QUICK | {"data": data, "epochs": 1, "output": tmp_path / "run"}
    first = train(**options)
    with monkeypatch.context() as patch:
        patch.setattr(identity, "image_id", None)
        patch.setattr(Image, "open", None)
        assert train(**options).scores == first.scores
    changed = np.array(Image.open(data / file))
    changed[0, 0] += 1
    Image.fromarray(changed).save(data / file)
    with pytest.raises(FoldNetError, match="its images, labels or classes differ"):
        train(**options)


def test_an_unfinished_run_says_where_it_stands(digit_folder, tmp_path, capsys):
    run = train(**QUICK, data=digit_folder, epochs=2, time_limit=0, output=tmp_path / "run")
    uses = (evaluate, digit_folder), (predict, digit_folder / "val/one"), (export, tmp_path / "model.pt2")
    for use, argument in uses:
        capsys.readouterr()
        use(run.folder, argument)
        assert "unfinished run, at step 1 of 10" in capsys.readouterr().err
    train(resume=run.folder)
    evaluate(run.folder, digit_folder)
    assert "unfinished run" not in capsys.readouterr().err


def write_classes(root, draw):
    random = np.random.default_rng(0)
    for split, count in (("train", 40), ("val", 20)):
        for label in (0, 1):
            (root / split / str(label)).mkdir(parents=True)
            for index in range(count):
                Image.fromarray(draw(label, random)).save(root / split / str(label) / f"{index}.png")
    return root


def test_left_and_right_arrows_are_learnt_by_default(tmp_path):
    def arrow(label, random):
        y, x = np.ogrid[:16, :16]
        pixels = random.integers(80, size=(16, 16, 3), dtype=np.uint8)
        pixels[(abs(y - 8) * 2 < x - 2) & (x < 14)] += 170
        return pixels[:, ::-1] if label else pixels

    run = train(**QUICK, data=write_classes(tmp_path / "data", arrow), epochs=8, output=tmp_path / "run")
    assert run.settings.recipe.flip == "none" and run.scores.top1 > 95


@pytest.mark.parametrize("stream", [False, True])
def test_a_class_that_shows_at_the_ends_of_a_wide_image_is_learnt(tmp_path, stream):
    def strip(label, random):
        pixels = random.integers(90, 160, size=(32, 128, 3), dtype=np.uint8)
        pixels[:, :16] = pixels[:, -16:] = (0, 0, 255) if label else (255, 0, 0)
        return pixels

    data = write_classes(tmp_path / "data", strip)
    run = train(**QUICK, data=data, img_size=16, epochs=6, stream=stream, workers=0, output=tmp_path / "run")
    config = json.loads((run.folder / "config.json").read_bytes())["pretrained_cfg"]
    assert run.scores.top1 > 95 and run.settings.recipe.crop_scale < 1 and config["crop_mode"] == "squash"


def test_run_folders_inside_the_data_are_no_classes(photos, monkeypatch):
    monkeypatch.chdir(photos)
    first = train(**QUICK, data=".", epochs=1)
    assert train(**QUICK | {"batch_size": 50}, data=".", epochs=3, time_limit=0, output="model").history
    assert train(resume="model").model.pretrained_cfg["label_names"] == ["one", "two", "zero"]
    assert evaluate(first.folder, ".") == first.scores


def test_the_files_of_a_torch_dataset_are_the_same_images(photos, tmp_path):
    run, files = train(**QUICK, data=photos, epochs=1, output=tmp_path / "run"), ImageFolder(photos)
    assert (
        evaluate(run.folder, Subset(files, range(30, 60)) + Subset(files, range(30))).per_class == run.scores.per_class
    )


def test_a_later_run_holds_out_what_a_stratified_one_did(photos, tmp_path):
    first = train(**QUICK, data=photos, epochs=1, holdout=0.3, stratified_holdout=True, output=tmp_path / "first")
    second = train(first.folder, photos, epochs=1, output=tmp_path / "second")
    assert (second.scores.samples, second.scores.repeated) == (18, 0)
