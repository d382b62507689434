"""Our models in the hands of timm, transformers and git."""

import json
import shutil
import subprocess
from functools import partial

import pytest
import timm
import torch
from support import ROOT
from timm.models import resolve_model_input_args
from timm.models._hub import save_for_hf

from timm_foldnet import FoldNetError
from timm_foldnet.models import storage
from timm_foldnet.models.weights import HUB
from timm_foldnet.zoo import records

SHIPPED = HUB / "foldnet2_h64_n16.cifar10"


def saved_as(name, folder):
    """A model, and its folder under a name that this process has never seen."""
    model = timm.create_model("foldnet2_h64_n16", fold=3, dim=8, depth=4, num_classes=3).eval()
    storage.save_model(model, folder)
    config = json.loads((folder / "config.json").read_bytes())
    (folder / "config.json").write_text(json.dumps(config | {"architecture": name}))
    assert not timm.is_model(name)
    return model


def test_timm_loads_a_size_that_nobody_registered(tmp_path):
    model, images = saved_as("foldnet3_h8_n901", tmp_path), torch.randn(1, 3, 8, 8)
    assert torch.equal(timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()(images), model(images))
    assert timm.create_model("foldnet7_h5_n3").fold == 7
    with pytest.raises(RuntimeError, match="Unknown model"):
        timm.create_model("foldnet7_h5")


def test_transformers_loads_a_size_that_nobody_registered(tmp_path):
    from transformers import AutoModelForImageClassification

    model, images = saved_as("foldnet3_h8_n902", tmp_path), torch.randn(1, 3, 8, 8)
    torch.testing.assert_close(AutoModelForImageClassification.from_pretrained(tmp_path)(images).logits, model(images))


@pytest.mark.parametrize("trained", [{"fold": 3}, {"skips": [0, 0, 1, 1]}, {"act_layer": "relu"}])
@pytest.mark.parametrize("save", [storage.save_model, partial(save_for_hf, safe_serialization=True)])
def test_transformers_refuses_model_args_that_lose_what_the_weights_were_trained_with(trained, save, tmp_path):
    from transformers import AutoModelForImageClassification as Auto

    model, images = timm.create_model("foldnet2_h8_n4", num_classes=3, **trained).eval(), torch.randn(1, 3, 8, 8)
    save(model, tmp_path)
    assert torch.equal(timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()(images), model(images))
    with pytest.raises(FoldNetError, match="were trained with"):
        Auto.from_pretrained(tmp_path, model_args={"drop_path_rate": 0.1})
    loaded = Auto.from_pretrained(tmp_path, model_args={"drop_path_rate": 0.1, **trained})
    torch.testing.assert_close(loaded(images).logits, model(images))


def test_timms_scripts_resolve_a_folder_that_timm_saved(tmp_path):
    model, images = timm.create_model("foldnet3_h8_n4", num_classes=3).eval(), torch.randn(1, 3, 8, 8)
    save_for_hf(model, tmp_path, safe_serialization=True)
    loaded = timm.create_model(**resolve_model_input_args(f"local-dir:{tmp_path}"), pretrained=True).eval()
    assert torch.equal(loaded(images), model(images))


def test_timm_lists_the_family_by_its_module():
    assert timm.list_models(module="foldnet") == timm.list_models("foldnet*")
    assert "foldnet2_h64_n16.cifar10" in timm.list_models(module="foldnet", pretrained=True)


def test_other_families_load_a_checkpoint_as_before(tmp_path):
    model = timm.create_model("test_resnet")
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    assert torch.equal(
        timm.create_model("test_resnet", checkpoint_path=tmp_path / "weights.pt").fc.weight, model.fc.weight
    )


@pytest.mark.parametrize("labels", [list("abcdefghij"), ["x", "y", "z"]], ids=len)
def test_a_new_head_keeps_its_labels_through_transformers(labels, tmp_path):
    from transformers import AutoModelForImageClassification as Auto

    source = SHIPPED
    for generation, names in enumerate((labels, labels[::-1])):  # a fine-tuned model is fine-tuned again
        id2label = dict(reversed(list(enumerate(names))))
        model = Auto.from_pretrained(source, num_labels=len(names), id2label=id2label, ignore_mismatched_sizes=True)
        model.save_pretrained(source := tmp_path / str(generation))
        assert Auto.from_pretrained(source).config.id2label == id2label
        assert storage.label_names(loaded := storage.create(str(source), True)) == names
        assert torch.equal(loaded.head.weight, model.timm_model.head.weight)


def test_transformers_keeps_the_labels_of_an_unchanged_head_and_invents_none(tmp_path):
    from transformers import AutoModelForImageClassification as Auto

    for options, first in (({}, "airplane"), ({"num_labels": 4, "ignore_mismatched_sizes": True}, "LABEL_0")):
        Auto.from_pretrained(SHIPPED, **options).save_pretrained(tmp_path)
        config = Auto.from_pretrained(tmp_path).config
        assert (config.id2label[0], config.num_labels) == (first, options.get("num_labels", 10))


def test_the_docs_sample_for_transformers_works_as_written(tmp_path, monkeypatch):
    section = (ROOT / "docs" / "models.md").read_text(encoding="utf-8").partition("## transformers")[2]
    monkeypatch.chdir(tmp_path)
    exec(section.partition("```python")[2].partition("```")[0], {})
    assert storage.label_names(storage.create("cats_and_dogs", True)) == ["cat", "dog"]


def test_a_transformers_backbone_gives_every_hidden_state():
    from transformers import TimmBackbone, TimmBackboneConfig

    backbone = TimmBackbone(TimmBackboneConfig(backbone="foldnet3_h8_n6", out_indices=[1, 4])).eval()
    images = torch.randn(1, 3, 8, 8)
    expected = backbone._backbone.model.forward_intermediates(images, intermediates_only=True)
    found = backbone(images, output_hidden_states=True)
    torch.testing.assert_close(found.hidden_states, expected)
    for maps in (found.feature_maps, backbone(images).feature_maps):
        torch.testing.assert_close(maps, (expected[1], expected[4]))


def test_a_pretrained_transformers_backbone_keeps_its_batchnorm_statistics():
    from transformers import TimmBackbone

    backbone, images = TimmBackbone.from_pretrained(SHIPPED.name).eval(), torch.randn(1, 3, 8, 8)
    expected = timm.create_model(SHIPPED.name, pretrained=True).eval().forward_features(images)
    torch.testing.assert_close(backbone(images).feature_maps[-1], expected)


def test_a_checkout_with_windows_line_endings_keeps_the_hashes(tmp_path):
    folder = shutil.copytree(SHIPPED, tmp_path / "hub" / SHIPPED.name)
    shutil.copy(ROOT / ".gitattributes", tmp_path)
    git = ["git", "-C", tmp_path, "-c", "core.autocrlf=true"]
    for command in (["init", "-q"], ["add", "."], ["checkout-index", "--all", "--prefix=copy/"]):
        subprocess.run(git + command, check=True)
    assert records.hashes(tmp_path / "copy" / "hub" / SHIPPED.name) == records.hashes(folder)
