import csv
import json
import shutil

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import warm
from PIL import Image
from sklearn.datasets import load_sample_image
from support import python, unsettle

from timm_foldnet.inference import export
from timm_foldnet.inference.trained import describe_inputs, model_preprocessing
from timm_foldnet.models import storage

LABELS = ["=1+1", "café, crème", "猫"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model = unsettle(timm.create_model("foldnet3_h64_n16", dim=16, depth=3, num_classes=3)).eval()
    describe_inputs(model, LABELS, model_preprocessing(model, crop_pct=0.9))
    storage.save_model(model, folder)
    return model, folder


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "my photos" / "more").mkdir(parents=True)
    for name, sample, size in [
        ("a.JPG", "china", (90, 60)),
        ("é 2.png", "flower", (40, 70)),
        ("more/c.webp", "china", (32, 32)),
    ]:
        Image.fromarray(load_sample_image(f"{sample}.jpg")).resize(size).save(tmp_path / "my photos" / name)
    (tmp_path / "my photos" / "._a.JPG").write_bytes(b"clutter")
    return tmp_path / "my photos"


@pytest.mark.parametrize("path", ["--optimize", "--no-optimize"])
def test_predictions_equal_those_of_timms_transform(cli, saved, photos, path):
    model = timm.create_model(f"local-dir:{saved[1]}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    rows = json.loads(cli("predict", photos, "--model", saved[1], "--json", "--batch-size", 2, path)[1])
    assert len(rows) == 3
    for row in rows:
        expected = model(transform(Image.open(row["file"]))[None]).softmax(1)[0].tolist()
        found = {entry["label"]: entry["probability"] for entry in row["classes"]}
        assert found == pytest.approx(dict(zip(LABELS, expected, strict=True)), abs=2e-6)
        assert list(found.values()) == sorted(found.values(), reverse=True)


def test_a_corrupt_file_gets_a_row_and_names_stay_text_in_a_csv(cli, saved, photos, tmp_path):
    (photos / "broken.jpg").write_bytes((photos / "a.JPG").read_bytes()[:700])
    code, _, err = cli("predict", photos, "--model", saved[1], "--output", tmp_path / "out.csv")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
    assert code == 1 and "broken.jpg" in err and len(rows) == 3 * 3 + 1
    assert {row["label"] for row in rows} == {"'=1+1", "café, crème", "猫", ""}
    assert [row["file"] for row in rows if row["error"]] == [str(photos / "broken.jpg")]


def test_missing_inputs_and_unknown_formats_are_refused(refused, saved, photos, tmp_path):
    assert "no image at" in refused("predict", photos, tmp_path / "gone.jpg", "--model", saved[1])
    assert ".csv" in refused("predict", photos, "--model", saved[1], "--output", tmp_path / "out.xls")
    assert ".onnx" in refused("export", "--model", saved[1], "--output", tmp_path / "model.tflite")


def test_exports_take_any_batch_and_carry_labels_but_no_paths(cli, saved, tmp_path):
    code, _, err = cli("export", "--model", saved[1], "--output", tmp_path / "m.onnx", tmp_path / "m.pt2")
    assert code == 0, err
    images, extras = torch.randn(7, 3, 32, 32), {"foldnet.json": ""}
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    program = torch.export.load(tmp_path / "m.pt2", extra_files=extras).module()
    for logits in (session.run(["logits"], {"images": images.numpy()})[0], program(images).detach()):
        np.testing.assert_allclose(logits, saved[0](images).detach(), atol=1e-4)
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["foldnet.json"])
    assert metadata == json.loads(extras["foldnet.json"])
    assert metadata["labels"] == LABELS and metadata["preprocessing"]["crop_pct"] == 0.9
    assert not any(b"models/foldnet.py" in (tmp_path / name).read_bytes() for name in ("m.onnx", "m.pt2"))


def test_an_export_that_disagrees_is_not_written(refused, saved, tmp_path, monkeypatch):
    write = export.FORMATS[".pt2"]

    def wrong(*arguments):
        content, forward = write(*arguments)
        return content, lambda images: forward(images) + 0.1

    monkeypatch.setitem(export.FORMATS, ".pt2", wrong)
    assert "off by 0.1" in refused("export", "--model", saved[1], "--output", tmp_path / "m.pt2")
    assert not list(tmp_path.iterdir())


def test_absurd_configs_and_images_are_refused_at_once_under_a_memory_cap(saved, tmp_path):
    changes = [
        {"model_args": {"dim": 16000, "depth": 1000}},
        {"num_classes": 10**12},
        {"architecture": "foldnet2_h64_n999999999"},
        {"architecture": "vit_tiny_patch16_224", "model_args": {"depth": 10**9}},
        {"architecture": "vit_tiny_patch16_224", "model_args": {"embed_dim": 48000}},
        {"architecture": "resnet18", "model_args": {"layers": [40000] * 4}},
        {"pretrained_cfg": {"input_size": [3, 10**6, 10**6]}},
    ]
    for index, change in enumerate(changes):
        config = shutil.copytree(saved[1], tmp_path / str(index)) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_bytes()) | change))
    shutil.copytree(saved[1], tmp_path / str(len(changes)))
    (tmp_path / "huge.pgm").write_bytes(b"P5 13000 13000 255 ")
    code = """
import psutil, resource, sys
from timm_foldnet.cli import main
import timm_foldnet.inference.formats
cap = psutil.Process().memory_info().vms + 2**30
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for index in range(8):
    assert main(["predict", f"{sys.argv[1]}/huge.pgm", "--model", f"{sys.argv[1]}/{index}", "--threads", "1"]) == 1
"""
    lines = warm.python("-c", code, tmp_path).stderr.splitlines()
    assert [any(word in line for word in ("limit", "must be", "outside")) for line in lines[:8]] == [True] * 8, lines


def test_help_does_not_load_pytorch():
    done = python("-X", "importtime", "-m", "foldnet_launcher", "--help")
    assert "predict" in done.stdout and "torch" not in done.stderr


def test_the_examples_work(photos, tmp_path):
    assert float(warm.python("examples/dense_prediction.py").stdout.split()[-1]) > 0.6
    label = warm.python("examples/grad_cam.py", photos / "a.JPG", tmp_path / "heat.png").stdout.strip()
    assert label in timm.get_pretrained_cfg("foldnet2_h64_n16").label_names
    added = np.asarray(Image.open(tmp_path / "heat.png"), int) - np.asarray(Image.open(photos / "a.JPG"))
    assert added[..., 0].max() > 20 and (added[:, :15] == 0).all()
