import json
import shutil
import zipfile

import pytest
import timm
import torch
from support import ROOT, metrics, python, shared

from timm_foldnet import FoldNetError
from timm_foldnet.models import weights
from timm_foldnet.zoo import catalogue, shelf
from timm_foldnet.zoo.catalogue import Entry

SMALL, LARGE, GROWN = "foldnet2_h16_n2.test", "foldnet2_h20_n4.test", "foldnet2_h24_n6.grown_test"
# The first step decays every weight to zero, which leaves the model at chance.
RUINOUS = {"lr": 1e-9, "muon_lr": 1e-9, "weight_decay": 1e9, "warmup_epochs": 0}


@pytest.fixture
def zoo_train(cli, monkeypatch, digit_folder, tmp_path):
    quick = {"batch_size": 30}
    entries = Entry(SMALL, "cifar10-jpeg", 0.005, quick), Entry(LARGE, "cifar10-jpeg", 0.005, quick, start=SMALL)
    monkeypatch.setitem(catalogue.QUEUES, "zoo", entries)
    monkeypatch.setattr(shelf, "GROWN", {GROWN: SMALL})

    def run(*arguments, work="work"):
        places = "--hub", tmp_path / "hub", "--work", tmp_path / work, "--data", f"cifar10-jpeg={digit_folder}"
        code, out, err = cli("zoo", "train", *arguments, *places)
        assert code == 0, err
        return out

    return run


def test_the_queue_runs_in_slices_grows_and_writes_a_zoo_that_verifies(zoo_train, cli, digit_folder, tmp_path):
    assert "saved at step 1 of 6" in zoo_train("--epochs", 3, "--time-limit", "0.001")
    zoo_train("--epochs", 3)
    records = weights.read_records(tmp_path / "hub")
    assert set(records) == {SMALL, LARGE, GROWN}
    assert [stage["checkpoint"] for stage in records[LARGE]["training"]] == [SMALL, LARGE]
    assert records[GROWN]["scores"] == records[SMALL]["scores"]
    assert not (tmp_path / "hub" / GROWN / "model.safetensors").exists()
    assert zoo_train().count("in the zoo already") == 2

    verify = "zoo", "verify", "--hub", tmp_path / "hub", "--data", f"cifar10-jpeg={digit_folder}"
    assert cli(*verify)[0] == 0
    records[SMALL]["scores"]["top1"] += 1
    (tmp_path / "hub" / SMALL / "record.json").write_text(json.dumps(records[SMALL]))
    code, out, _ = cli(*verify)
    assert code == 1 and "the record says" in out and "does not follow from the records" in out


def test_a_larger_budget_buys_more_epochs(zoo_train, tmp_path):
    for budget in ("0.01", "100"):
        zoo_train(SMALL, "--budget", budget, "--time-limit", "0.001", work=budget)
    short, long = (
        json.loads((tmp_path / b / SMALL / "schedule.json").read_bytes())["settings"]["epochs"] for b in ("0.01", "100")
    )
    assert 1 <= short < long


def test_a_worse_run_never_replaces_a_checkpoint(zoo_train, monkeypatch, tmp_path):
    zoo_train(SMALL, "--epochs", 15)
    before = (tmp_path / "hub" / SMALL / "model.safetensors").read_bytes()
    monkeypatch.setattr("timm_foldnet.zoo.queue.IMPROVING", RUINOUS)
    assert "kept the checkpoint" in zoo_train(SMALL, "--improve", "--epochs", 1)
    assert (tmp_path / "hub" / SMALL / "model.safetensors").read_bytes() == before
    assert len(metrics(next((tmp_path / "work").glob("*-from-*/run")))) == 1


def test_a_grown_run_that_falls_below_its_origin_is_not_admitted(zoo_train, monkeypatch, tmp_path):
    zoo_train(SMALL, "--epochs", 15)
    monkeypatch.setitem(catalogue.QUEUES, "zoo", [Entry(LARGE, "cifar10-jpeg", 1, RUINOUS, start=SMALL)])
    assert f"kept the checkpoint {SMALL}" in zoo_train("--epochs", 1)
    assert not (tmp_path / "hub" / LARGE).exists()


def test_a_better_run_from_the_start_replaces_a_checkpoint_and_what_grows_from_it(zoo_train, tmp_path):
    zoo_train(SMALL, "--epochs", 1)
    assert "written to" in zoo_train(SMALL, "--again", "--epochs", 15)
    records = weights.read_records(tmp_path / "hub")
    assert [stage["recipe"]["epochs"] for stage in records[SMALL]["training"]] == [15]
    assert records[GROWN]["scores"] == records[SMALL]["scores"]


def test_the_table_2_queue_is_the_papers():
    entries = catalogue.QUEUES["table2"]
    assert [catalogue.paper_top1(e.name) for e in entries] == [70.89, 71.43, 71.49, 71.47, 72.01, 72.59, 72.64, 72.67]
    assert {(e.recipe, e.overrides["epochs"], e.minutes) for e in entries} == {("paper", 100, None)}


@pytest.mark.parametrize("name", weights.shipped())
def test_shipped_weights_load_with_labels_and_adapt(name):
    model = timm.create_model(name, pretrained=True)
    assert len(model.pretrained_cfg["label_names"]) == model.num_classes
    stored = json.loads((weights.HUB / name / "config.json").read_bytes())["incoherence"]
    assert model.pretrained_cfg["incoherence"] == pytest.approx(stored, abs=1e-12)
    adapted = timm.create_model(name, pretrained=True, in_chans=1, num_classes=5)
    assert torch.equal(adapted.blocks[-1].pointwise.weight, model.blocks[-1].pointwise.weight)


def test_a_grown_checkpoint_says_so_and_is_no_default(caplog):
    origin = catalogue.GROWN["foldnet3_h640_n60.grown_tin"]
    large, small = (timm.create_model(name, pretrained=True).eval() for name in ("foldnet3_h640_n60.grown_tin", origin))
    assert [timm.get_pretrained_cfg(name.partition(".")[0]).tag for name in catalogue.GROWN] == ["cifar10", "tin"]
    (line,) = [record.getMessage() for record in caplog.records if record.name == "timm_foldnet"]
    assert "grown at load time" in line and f"{weights.shipped()[origin]['scores']['top1']:.2f}%" in line
    assert line == large.pretrained_cfg["description"] and line in (ROOT / "README.md").read_text()
    images = torch.randn(2, 3, 16, 16)
    torch.testing.assert_close(large(images), small(images), atol=1e-4, rtol=1e-4)


def test_a_name_without_weights_lists_those_that_have_them():
    with pytest.raises(FoldNetError, match=r"no pretrained weights.*foldnet2_h64_n16\.cifar10"):
        timm.create_model("foldnet4_h64_n15", pretrained=True)


def test_changed_shipped_weights_are_refused(monkeypatch):
    monkeypatch.setitem(weights.shipped()["foldnet2_h64_n16.cifar10"]["sha256"], "model.safetensors", "0" * 64)
    with pytest.raises(FoldNetError, match="SHA-256"):
        timm.create_model("foldnet2_h64_n16", pretrained=True)


def test_the_shipped_zoo_and_its_cards_follow_from_the_records(cli):
    code, out, _ = cli("zoo", "verify", "--quick")
    assert code == 0, out
    assert all(name in cli("list")[1] for name in weights.shipped())


def test_shipped_accuracy_holds_on_a_sample(cli):
    data = f"cifar10-jpeg={shared('cifar10-jpeg')}", f"tiny-imagenet={shared('tiny-imagenet-val')}"
    code, out, _ = cli("zoo", "verify", "--quick", "--data", data[0], "--data", data[1])
    assert code == 0 and out.count("on 200 images") == len(weights.shipped()), out


def test_the_wheel_holds_the_weights_and_loads_them_offline(tmp_path):
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.stat().st_size < 90e6
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    assert not any("tests/" in name for name in zipfile.ZipFile(wheel).namelist())
    code = f"""
import sys; sys.path.insert(0, {str(tmp_path / "site")!r})
import timm, timm_foldnet
print(timm.create_model("foldnet2_h64_n16", pretrained=True).pretrained_cfg["file"])
"""
    assert python("-c", code, env={"HF_HUB_OFFLINE": "1"}).stdout.startswith(str(tmp_path / "site"))
