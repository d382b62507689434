"""A run goes on from what its folder stores: with --resume, from args.yaml, and from folders of format 1."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, TINY, same_weights

from timm_foldnet import FoldNetError, evaluate, train
from timm_foldnet.models import weights
from timm_foldnet.training import recipes
from timm_foldnet.zoo import remote


@pytest.fixture
def old(digit_folder, tmp_path):
    """Run folders as release 0.3.0 wrote them, with their data in its place on this machine."""
    shutil.copytree(ROOT / "tests" / "training" / "format1", tmp_path, dirs_exist_ok=True)
    for path in tmp_path.glob("*/run.json"):
        path.write_text(path.read_text().replace("/data/digit_folder", digit_folder.as_posix()))
    return tmp_path


@pytest.fixture
def later_release(monkeypatch):
    """Other defaults, and shipped weights that can no longer be loaded."""

    def change():
        for name in ("fast", "finetune"):
            monkeypatch.setitem(recipes.RECIPES, name, replace(recipes.RECIPES[name], lr=0.5, shift=0.4, batch_size=4))
        monkeypatch.setitem(weights.shipped()["foldnet2_h64_n16.cifar10"]["sha256"], "model.safetensors", "0" * 64)

    return change


def test_a_run_needs_neither_its_starting_weights_nor_the_same_defaults(digit_folder, tmp_path, later_release):
    options = {"model": "foldnet2_h64_n16", "data": digit_folder, "pretrained": True, "img_size": 8, "epochs": 3}
    train(**options, threads=1, output=tmp_path / "whole")
    train(**options, threads=1, output=tmp_path / "sliced", time_limit=0)
    later_release()
    assert train(**options, threads=1, output=tmp_path / "sliced", time_limit=0).step == 2
    assert train(resume=tmp_path / "sliced").finished and same_weights(tmp_path / "whole", tmp_path / "sliced")


def test_a_runs_args_repeat_it_and_flags_outrank_them(cli, digit_folder, tmp_path, later_release):
    cli("train", *TINY, "--data", digit_folder, "--epochs", 2, "--model-kwargs", "fold=3", "--output", tmp_path / "a")
    later_release()
    config = "train", "--config", tmp_path / "a" / "args.yaml", "--output"
    assert cli(*config, tmp_path / "b")[0] == 0 and same_weights(tmp_path / "a", tmp_path / "b")
    assert "Finished" in cli(*config, tmp_path / "a")[1]
    assert "1-epoch schedule" in cli(*config, tmp_path / "c", "--epochs", 1)[2]
    assert "100-epoch schedule" in cli(*config, tmp_path / "d", "--recipe", "paper", "--time-limit", 0)[2]


@pytest.mark.parametrize(
    "content",
    [
        b"lr: 1e-3\nbatch-size: 64\nrand_augment: no\n",
        b"\xef\xbb\xbf# mine\r\nlr: 0.001\r\nb: '64'\r\nseed:\r\n",
        "lr: .001\nbatch_size: 64".encode("utf-16"),
    ],
)
def test_a_config_as_people_write_it(tmp_path, content):
    (tmp_path / "args.yaml").write_bytes(content)
    run = train("foldnet2_h8_n2", config=tmp_path / "args.yaml", time_limit=0, output=tmp_path / "run")
    assert (run.settings.recipe.lr, run.settings.recipe.batch_size) == (0.001, 64)


@pytest.mark.parametrize(
    ("content", "cause"),
    [("epoch: 3", "Did you mean epochs"), ("epochs: many", "whole number"), ("a: !!python/name:os.system", "not YAML")],
)
def test_a_bad_config_is_named(refused, tmp_path, content, cause):
    (tmp_path / "mine.yaml").write_text(content)
    line = refused("train", "--config", tmp_path / "mine.yaml")
    assert cause in line and "mine.yaml" in line


def test_a_budget_is_fitted_once_and_a_larger_one_buys_more_epochs(digit_folder, tmp_path):
    short, long = (
        train("foldnet2_h8_n2", digit_folder, budget=budget, time_limit=0, output=tmp_path / budget)
        for budget in ("0", "1h")
    )
    assert short.steps == 1 and long.steps > 1000 and f"--epochs {long.steps}" in long.settings.command
    again = train("foldnet2_h8_n2", digit_folder, budget="60m", time_limit=0, output=tmp_path / "1h")
    assert (again.step, again.steps) == (2, long.steps)


def test_leaving_out_a_flag_is_another_run_and_resume_refuses_a_changed_one(digit_folder, tmp_path):
    train("foldnet2_h8_n2", digit_folder, epochs=2, time_limit=0, output=tmp_path)
    with pytest.raises(FoldNetError, match="--epochs was 2, and is now left out"):
        train("foldnet2_h8_n2", digit_folder, output=tmp_path)
    with pytest.raises(FoldNetError, match="--epochs was 2, now 3"):
        train(resume=tmp_path, epochs=3)


@pytest.mark.parametrize("how", ["the same command", "--resume"])
def test_a_folder_of_format_1_ends_where_its_own_release_did(cli, old, digit_folder, later_release, how):
    later_release()
    command = json.loads((old / "begun" / "run.json").read_bytes())["command"].split()[1:-4]
    command[command.index("--data") + 1] = digit_folder / "train"
    code, out, err = cli(*(["train", "--resume"] if how == "--resume" else [*command, "--output"]), old / "begun")
    assert code == 0 and "resuming at step 1 of 6" in err and "on 6 held-out images" in out
    found, expected = (load_file(old / name / "model.safetensors") for name in ("begun", "finished"))
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0.02)


@pytest.mark.parametrize("model", ["foldnet2_h64_n16", "foldnet2_h64_n16.grown_cifar10"])
@pytest.mark.parametrize("has_config", [True, False])
def test_a_folder_of_format_1_resumes_after_the_zoo_has_changed(old, later_release, model, has_config):
    later_release()
    run, checkpoint = old / "from_the_zoo" / "run.json", load_file(old / "from_the_zoo" / "checkpoint.safetensors")
    run.write_text(run.read_text().replace("foldnet2_h64_n16", model))
    if not has_config:
        (old / "from_the_zoo" / "config.json").unlink()
    result = train(resume=old / "from_the_zoo")
    assert result.finished and result.step == 2
    assert torch.equal(result.model.stem.conv.weight, checkpoint["model/stem.conv.weight"])


def test_a_folder_of_format_1_knows_its_held_out_images_its_step_and_its_data(old, digit_folder, capsys):
    scores = evaluate(old / "finished", digit_folder / "train")
    assert (scores.split, scores.samples, scores.top1) == (
        "held-out",
        6,
        50,
    ) and "unfinished run" not in capsys.readouterr().err
    assert "| top-1 | 50.00% |" in remote.push(old / "finished", "owner/old", dry_run=True)
    evaluate(old / "begun", digit_folder / "train")
    assert "at step 1 of 6" in capsys.readouterr().err
    with pytest.raises(FoldNetError, match="its images, labels or classes differ"):
        train(resume=old / "begun", data=digit_folder / "val")


def test_a_folder_of_format_1_gets_the_true_terms_of_its_starting_weights(old):
    assert "license" not in remote.push(old / "finished", "owner/old", dry_run=True)
    run = old / "from_the_zoo" / "run.json"
    run.write_text(run.read_text().replace("foldnet2_h64_n16", "foldnet3_h128_n16"))
    assert train(resume=run.parent).model.pretrained_cfg["license"] == "imagenet-non-commercial"


def test_the_record_names_each_precision_that_a_run_trained_in(digit_folder, tmp_path):
    options = {"model": "foldnet2_h8_n2", "data": digit_folder, "epochs": 3, "threads": 1, "output": tmp_path}
    for amp_dtype in ("float32", "float32", "bfloat16"):
        train(**options, amp_dtype=amp_dtype, time_limit=0)
    hardware = train(**options, amp_dtype="float32").settings.hardware
    assert [part.rpartition(" ")[2] for part in hardware.split(", then ")] == ["float32", "bfloat16"]
    assert train(**options, amp_dtype="float16").settings.hardware == hardware  # it has finished
