import json

import pytest
import timm
import torch
from support import unsettle
from timm.models._hub import save_for_hf

from timm_foldnet import FoldNetError
from timm_foldnet.inference.trained import describe_inputs, model_preprocessing
from timm_foldnet.models import storage


@pytest.fixture
def saved(tmp_path):
    model = unsettle(timm.create_model("foldnet2_h64_n16", fold=5, dim=8, depth=18, num_classes=3)).eval()
    model.to(memory_format=torch.channels_last)
    describe_inputs(model, ["a", "b", "ç"], model_preprocessing(model))
    storage.save_model(model, tmp_path)
    return model, tmp_path


def edit(folder, change):
    config = json.loads((folder / "config.json").read_bytes())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def test_a_saved_folder_loads_in_timm_with_its_overrides(saved):
    model, folder = saved
    config = json.loads((folder / "config.json").read_bytes())
    assert config["incoherence"] == pytest.approx(0.934830415576)
    assert "incoherence" not in config["pretrained_cfg"] and "num_classes" not in config["model_args"]
    loaded, images = timm.create_model(f"local-dir:{folder}", pretrained=True).eval(), torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(loaded(images), model(images))
    assert loaded.pretrained_cfg["incoherence"] == config["incoherence"]
    assert loaded.pretrained_cfg["label_names"] == ["a", "b", "ç"]


def test_what_timm_itself_saves_loads_too(saved):
    model, folder = saved
    save_for_hf(model.to(memory_format=torch.contiguous_format), folder / "timm", safe_serialization=True)
    assert "0.9348" in (folder / "timm" / "config.json").read_text()
    loaded = timm.create_model(f"local-dir:{folder / 'timm'}", pretrained=True)
    assert loaded.pretrained_cfg["incoherence"] == model.pretrained_cfg["incoherence"]


def test_a_new_head_has_none_of_the_old_labels(saved):
    model = timm.create_model(f"local-dir:{saved[1]}", pretrained=True, num_classes=5)
    assert model.pretrained_cfg["num_classes"] == 5 and "label_names" not in model.pretrained_cfg
    assert torch.equal(model.blocks[7].pointwise.weight, saved[0].blocks[7].pointwise.weight)
    model = timm.create_model(f"local-dir:{saved[1]}", pretrained=True)
    model.reset_classifier(3)
    assert "label_names" not in model.pretrained_cfg


@pytest.mark.parametrize("kwargs", [{"depth": 20}, {"depth": 10}, {"dim": 16}, {"kernel_size": 3}])
def test_weights_of_another_trunk_are_refused_with_a_new_head(saved, kwargs):
    with pytest.raises(FoldNetError, match="do not fit"):
        timm.create_model(f"local-dir:{saved[1]}", pretrained=True, num_classes=5, **kwargs)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: (f / "model.safetensors").write_bytes((f / "model.safetensors").read_bytes()[:-9]), "damaged"),
        (lambda f: (f / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda f: (f / "config.json").write_text("{"), "damaged"),
        (lambda f: (f / "config.json").write_text("{}"), "cannot build"),
        (lambda f: edit(f, lambda c: c["model_args"].update(dim=10**7)), "dim must be"),
        (lambda f: edit(f, lambda c: c.update(foldnet_format_version=2)), "Upgrade"),
    ],
)
def test_a_damaged_folder_names_the_cause(saved, damage, cause):
    damage(saved[1])
    with pytest.raises(FoldNetError, match=cause):
        storage.create(str(saved[1]), True)
