"""Weights refuse another wiring on every route through `timm.create_model`."""

import argparse
import shutil

import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import wirings
from timm.models._hub import save_for_hf
from timm.utils import CheckpointSaver

from timm_foldnet import FoldNetError
from timm_foldnet.models import storage
from timm_foldnet.models.weights import HUB

NAME, SMALL = "foldnet2_h8_n6", {"num_classes": 3}


def our_folder(model, folder):
    storage.save_model(model, folder)
    return folder / "model.safetensors"


def our_file_alone(model, folder):
    return shutil.copy(our_folder(model, folder / "run"), folder / "copy.safetensors")


def timms_folder(model, folder):
    save_for_hf(model, folder, safe_serialization=True)
    return folder / "model.safetensors"


def torch_file(model, folder):
    torch.save(model.state_dict(), folder / "weights.pt")
    return folder / "weights.pt"


def timms_checkpoint(model, folder):
    """With no metadata, as in one that an earlier release trained."""
    arguments = argparse.Namespace(model=NAME, model_kwargs={"fold": model.fold})
    saver = CheckpointSaver(model, torch.optim.SGD(model.parameters()), arguments, checkpoint_dir=folder)
    saver.save_checkpoint(0, 1.0)
    checkpoint = torch.load(folder / "last.pth.tar", weights_only=False)
    torch.save(checkpoint | {"state_dict": dict(checkpoint["state_dict"])}, folder / "old.pth.tar")
    return folder / "old.pth.tar"


def by_path(path):
    return {"checkpoint_path": path}


def by_overlay(path):
    return {"pretrained": True, "pretrained_cfg_overlay": {"file": str(path), "num_classes": 3}}


@pytest.mark.parametrize("route", [by_path, by_overlay])
@pytest.mark.parametrize("save", [our_folder, our_file_alone, timms_folder, torch_file, timms_checkpoint])
def test_a_file_loads_into_its_own_wiring_only(save, route, tmp_path):
    model = timm.create_model(NAME, fold=3, **SMALL)
    options = route(save(model, tmp_path)) | SMALL
    assert torch.equal(timm.create_model("foldnet3_h8_n6", **options).head.weight, model.head.weight)
    for kwargs in ({}, {"fold": 1}, {"skips": [0] * 6}):
        with pytest.raises(FoldNetError, match="another wiring, fold=3"):
            timm.create_model(NAME, **kwargs, **options)


@pytest.mark.parametrize("save", [our_folder, timms_folder])
@pytest.mark.parametrize("kwargs", [{}, {"num_classes": 5}, {"features_only": True}], ids=str)
def test_a_folder_loads_into_its_own_wiring_only(save, kwargs, tmp_path):
    save(timm.create_model(NAME, fold=3, **SMALL), tmp_path)
    timm.create_model(f"local-dir:{tmp_path}", pretrained=True, fold=3, **kwargs)
    with pytest.raises(FoldNetError, match="another wiring, fold=3"):
        timm.create_model(f"local-dir:{tmp_path}", pretrained=True, fold=2, **kwargs)
    assert timm.create_model(f"local-dir:{tmp_path}", fold=2).fold == 2  # with no weights, any wiring will do


@settings(max_examples=10)
@given(wirings, st.data())
def test_a_state_dict_refuses_a_change_of_any_one_skip(skips, data):
    layer = data.draw(st.integers(0, len(skips) - 1))
    other = [*skips[:layer], data.draw(st.integers(0, layer)), *skips[layer + 1 :]]
    overlay = {"state_dict": timm.create_model(NAME, skips=skips).state_dict()}
    try:
        loaded = timm.create_model(NAME, pretrained=True, pretrained_cfg_overlay=overlay, skips=other).skips
    except FoldNetError as error:
        assert "another wiring" in str(error) and other != skips
    else:
        assert loaded == skips


def test_shipped_weights_are_recognised_with_nothing_beside_them(tmp_path):
    state = load_file(HUB / "foldnet2_h64_n16.cifar10" / "model.safetensors")
    save_file({key: value.float() for key, value in state.items()}, tmp_path / "bare.safetensors")
    for options in (by_path(tmp_path / "bare.safetensors"), {"pretrained_cfg_overlay": {"state_dict": state}}):
        with pytest.raises(FoldNetError, match="another wiring, fold=2"):
            timm.create_model("foldnet2_h64_n16", pretrained="checkpoint_path" not in options, fold=1, **options)


def test_a_config_does_not_speak_for_another_file_in_its_folder(tmp_path):
    our_folder(timm.create_model(NAME, **SMALL), tmp_path)
    other = timm.create_model(NAME, fold=1, **SMALL)
    save_file(other.state_dict(), tmp_path / "other.safetensors")
    loaded = timm.create_model(NAME, fold=1, checkpoint_path=tmp_path / "other.safetensors", **SMALL)
    assert torch.equal(loaded.head.weight, other.head.weight)


def test_load_state_dict_rewires_on_purpose(tmp_path):
    trained, rewired = timm.create_model(NAME, **SMALL), timm.create_model(NAME, fold=1, **SMALL)
    rewired.load_state_dict(trained.state_dict())
    loaded = timm.create_model(NAME, fold=1, checkpoint_path=torch_file(rewired, tmp_path), **SMALL)
    assert torch.equal(loaded.head.weight, trained.head.weight)


def test_the_same_model_saves_to_the_same_bytes(tmp_path):
    model = timm.create_model(NAME, **SMALL)
    assert len({our_folder(model, tmp_path).read_bytes() for _ in range(12)}) == 1
