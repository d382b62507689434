import json
import shutil
import zipfile

import pytest
import timm
import torch
from huggingface_hub import ModelCard
from support import ROOT, distance, metrics, python, shared

import timm_foldnet
from timm_foldnet import FoldNetError
from timm_foldnet.inference.calibration import Calibration
from timm_foldnet.models import weights
from timm_foldnet.zoo import catalogue, remote, verification
from timm_foldnet.zoo.catalogue import Entry

SMALL, LARGE = "foldnet2_h16_n2.test", "foldnet2_h20_n4.test"
# The first step decays every weight to zero, which leaves the model at chance.
RUINOUS = {"lr": 1e-9, "muon_lr": 1e-9, "weight_decay": 1e9, "warmup_epochs": 0}


@pytest.fixture
def zoo_train(cli, monkeypatch, digit_folder, tmp_path):
    quick = {"batch_size": 30, "epochs": 1}
    entries = Entry(SMALL, "cifar10-jpeg", quick), Entry(LARGE, "cifar10-jpeg", quick, start=SMALL)
    monkeypatch.setitem(catalogue.QUEUES, "zoo", entries)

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
    assert set(records) == {SMALL, LARGE}
    assert [stage["checkpoint"] for stage in records[LARGE]["training"]] == [SMALL, LARGE]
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
        json.loads((tmp_path / b / SMALL / "run/run.json").read_bytes())["training"]["epochs"] for b in ("0.01", "100")
    )
    assert 1 <= short < long


def test_a_worse_run_never_replaces_a_checkpoint(zoo_train, monkeypatch, tmp_path):
    zoo_train(SMALL, "--epochs", 15)
    before = (tmp_path / "hub" / SMALL / "model.safetensors").read_bytes()
    monkeypatch.setattr("timm_foldnet.zoo.catalogue.CONTINUING", RUINOUS)
    assert "kept the checkpoint" in zoo_train(SMALL, "--improve", "--epochs", 1)
    assert (tmp_path / "hub" / SMALL / "model.safetensors").read_bytes() == before
    assert len(metrics(next((tmp_path / "work").glob("*-from-*/run")))) == 1


def test_a_grown_run_that_falls_below_its_origin_is_not_admitted(zoo_train, monkeypatch, tmp_path):
    zoo_train(SMALL, "--epochs", 15)
    monkeypatch.setitem(catalogue.QUEUES, "zoo", [Entry(LARGE, "cifar10-jpeg", RUINOUS, start=SMALL)])
    assert f"kept the checkpoint {SMALL}" in zoo_train("--epochs", 1)
    assert not (tmp_path / "hub" / LARGE).exists()


def test_a_better_run_from_the_start_replaces_a_checkpoint(zoo_train, tmp_path):
    zoo_train(SMALL, "--epochs", 1)
    assert "written to" in zoo_train(SMALL, "--again", "--epochs", 15)
    records = weights.read_records(tmp_path / "hub")
    assert [stage["recipe"]["epochs"] for stage in records[SMALL]["training"]] == [15]


def test_the_table_2_queue_is_the_papers():
    entries = catalogue.QUEUES["table2"]
    assert [catalogue.paper_top1(e.name) for e in entries] == [70.89, 71.43, 71.49, 71.47, 72.01, 72.59, 72.64, 72.67]
    assert {(e.options["recipe"], e.options["epochs"]) for e in entries} == {("paper", 100)}


@pytest.mark.parametrize("name", weights.shipped())
def test_shipped_weights_load_with_labels_and_adapt(name):
    model = timm.create_model(name, pretrained=True)
    assert len(model.pretrained_cfg["label_names"]) == model.num_classes
    stored = json.loads((weights.HUB / name / "config.json").read_bytes())["incoherence"]
    assert model.pretrained_cfg["incoherence"] == pytest.approx(stored, abs=1e-12)
    adapted = timm.create_model(name, pretrained=True, in_chans=1, num_classes=5)
    assert torch.equal(adapted.blocks[-1].pointwise.weight, model.blocks[-1].pointwise.weight)


def test_improving_outside_the_checkout_continues_the_shipped_weights(cli, monkeypatch, digit_folder, tmp_path):
    name = "foldnet2_h64_n16.cifar10"
    monkeypatch.setitem(catalogue.QUEUES, "zoo", [Entry(name, "cifar10", {"batch_size": 30, "epochs": 2})])
    monkeypatch.chdir(tmp_path)
    assert (
        "saved at step 1" in cli("zoo", "train", "--improve", "--time-limit", 0, "--data", f"cifar10={digit_folder}")[1]
    )
    (run,) = tmp_path.glob("runs/zoo/*-from-*/run")
    begun, shipped = (timm.create_model(source, pretrained=True) for source in (f"local-dir:{run}", name))
    assert distance(begun.blocks[5].pointwise.weight, shipped.blocks[5].pointwise.weight) < 0.01


def test_another_zoo_leaves_the_readme_beside_it_alone(zoo_train, tmp_path):
    shutil.copy(ROOT / "README.md", tmp_path)
    zoo_train(SMALL)
    assert (tmp_path / "README.md").read_bytes() == (ROOT / "README.md").read_bytes()
    assert not (tmp_path / "MODEL_CARD.md").exists()


def test_an_older_zoo_opens_and_can_be_calibrated(cli, monkeypatch, tmp_path):
    """Its records lack a calibration, and one of them is of a model that was grown at load time."""
    monkeypatch.setitem(
        catalogue.QUEUES, "zoo", [Entry(SMALL, "cifar10", {"epochs": 5, "mixup": 1.0, "precise_bn": False})]
    )
    places, path = ("--hub", tmp_path, "--data", "cifar10=digits"), tmp_path / SMALL / "record.json"
    monkeypatch.setattr("timm_foldnet.training.finishing.calibrate", lambda *_: Calibration(1.0, "held-out", 0))
    assert cli("zoo", "train", *places, "--work", tmp_path / ".work")[0] == 0
    old = json.loads(path.read_bytes())
    del old["calibration"], old["training"][0]["recipe"]["precise_bn"]
    path.write_text(json.dumps(old))
    (tmp_path / "foldnet2_h32_n4.grown_test").mkdir()
    (tmp_path / "foldnet2_h32_n4.grown_test" / "record.json").write_text(json.dumps(old | {"grown_from": SMALL}))

    assert cli("zoo", "calibrate", SMALL, *places)[0] == cli("zoo", "verify", *places)[0] == 0
    new, card = json.loads(path.read_bytes()), (tmp_path / SMALL / "README.md").read_text()
    assert new["calibration"]["ece_on_the_rest"] < old["scores"]["ece"] / 2
    assert "since training used every training image" in card and "BatchNorm statistics were computed again" in card


def test_fine_tuned_weights_inherit_their_terms_and_new_ones_have_none(digit_folder, tmp_path):
    base = "foldnet3_h128_n16.tin"
    first = timm_foldnet.train(base, digit_folder, pretrained=True, head_only=True, img_size=8, output=tmp_path / "a")
    second = timm_foldnet.train(first.folder, digit_folder, epochs=1, output=tmp_path / "b")
    timm_foldnet.export(second.folder, tmp_path / "b.pt2")
    torch.export.load(tmp_path / "b.pt2", extra_files=(extras := {"foldnet.json": ""}))
    exported = json.loads(extras["foldnet.json"])
    assert (exported["license"], exported["base_model"]) == ("imagenet-non-commercial", base)
    card = ModelCard(remote.push(second.folder, "owner/b", dry_run=True).partition("\n\n")[2])
    assert (card.data.license, card.data.base_model) == ("other", base) and "image-net.org" in card.data.license_link
    assert "non-commercial" in card.text and "one; two; zero" in card.text and "95% interval" in card.text
    scratch = timm_foldnet.train(base, digit_folder, epochs=1, output=tmp_path / "c")
    assert scratch.model.pretrained_cfg.get("license") is None and scratch.model.base_model is None


@pytest.mark.parametrize("name", weights.shipped())
def test_a_shipped_config_has_the_terms_of_its_data(name):
    expected = "imagenet-non-commercial" if name.endswith("tin") else "apache-2.0"
    assert timm.get_pretrained_cfg(name).license == weights.shipped()[name]["data"]["license"] == expected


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


def test_shipped_accuracy_holds_on_a_sample(cli, monkeypatch):
    monkeypatch.setattr(verification, "QUICK_IMAGES", 50)  # the largest model takes half a second for each
    code, out, _ = cli("zoo", "verify", "--quick", "--data", f"tiny-imagenet={shared('tiny-imagenet-val')}")
    assert code == 0 and out.count("on 50 images") == sum(name.endswith("tin") for name in weights.shipped()), out


def test_the_wheel_holds_the_weights_and_loads_them_offline(tmp_path):
    python("-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    assert wheel.stat().st_size < 90e6
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    assert "timm_foldnet/py.typed" in zipfile.ZipFile(wheel).namelist() and timm_foldnet.__version__ in wheel.name
    assert not any("tests/" in name for name in zipfile.ZipFile(wheel).namelist())
    code = f"""
import sys; sys.path.insert(0, {str(tmp_path / "site")!r})
import timm, timm_foldnet
print(timm.create_model("foldnet2_h64_n16", pretrained=True).pretrained_cfg["file"])
"""
    assert python("-c", code, env={"HF_HUB_OFFLINE": "1"}).stdout.startswith(str(tmp_path / "site"))
