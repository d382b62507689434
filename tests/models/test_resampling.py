"""Trained weights at another patch size."""

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from reference import only_kernels
from sklearn.datasets import load_sample_images
from support import distance

import timm_foldnet
from timm_foldnet import grow, optimize
from timm_foldnet.training.recipes import RECIPES
from timm_foldnet.training.schedule import image_size

NAME = "foldnet2_h64_n16"


@torch.no_grad()
def logits(model):
    """Of two real photos, at the size that the model's config gives."""
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    return model.eval()(torch.stack([transform(Image.fromarray(image)) for image in load_sample_images().images]))


@pytest.mark.parametrize("patch_size", [3, 8, 14])
def test_larger_patches_keep_nearly_the_same_function_on_larger_photos(patch_size):
    model = timm.create_model(NAME, pretrained=True, patch_size=patch_size)
    assert model.pretrained_cfg["input_size"] == (3, 16 * patch_size, 16 * patch_size)
    assert model.pretrained_cfg["pool_size"] == (16, 16)
    found = logits(model)
    assert distance(found, logits(timm.create_model(NAME, pretrained=True))) < 0.2
    torch.testing.assert_close(logits(grow(model, "foldnet2_h80_n18")), found, atol=1e-4, rtol=1e-4)
    grown = grow(timm.create_model(NAME, pretrained=True), "foldnet2_h80_n18", patch_size=patch_size)
    torch.testing.assert_close(logits(grown), found, atol=1e-4, rtol=1e-4)
    with only_kernels():
        torch.testing.assert_close(logits(optimize(model)), found, atol=1e-4, rtol=1e-4)


def test_it_combines_with_timms_other_adaptations():
    backbone = timm.create_model(NAME, pretrained=True, patch_size=14, in_chans=1, features_only=True)
    assert backbone.feature_info.reduction() == [14] * 4 and backbone.pretrained_cfg["input_size"][1:] == (224, 224)
    assert backbone(torch.randn(2, 1, 224, 224))[-1].shape == (2, 64, 16, 16)
    own_size = {"input_size": (3, 96, 96)}
    model = timm.create_model(NAME, pretrained=True, patch_size=8, pretrained_cfg_overlay=own_size)
    assert model.pretrained_cfg["input_size"] == (3, 96, 96)
    assert timm.create_model(NAME, pretrained=True).pretrained_cfg["input_size"] == (3, 32, 32)


def test_resampled_weights_bring_their_image_size_from_a_file(tmp_path):
    torch.save(timm.create_model(NAME, pretrained=True, patch_size=8).state_dict(), path := tmp_path / "state.pt")
    overlay = {"pretrained": True, "pretrained_cfg_overlay": {"file": str(path)}}
    routes = [({"checkpoint_path": path, "num_classes": 10}, 8), (overlay, 8), (overlay, 4), (overlay, 2)]
    for route, patch_size in routes:
        model = timm.create_model(NAME, patch_size=patch_size, **route)
        assert model.pretrained_cfg["input_size"] == (3, 16 * patch_size, 16 * patch_size)


def test_fine_tuning_takes_the_larger_size_and_a_saved_model_is_not_scaled_twice(digit_folder, tmp_path):
    options = {"pretrained": True, "model_kwargs": {"patch_size": 5}, "head_only": True, "quiet": True}
    run = timm_foldnet.train(NAME, digit_folder, output=tmp_path, **options)
    assert run.scores.top1 > 80
    for patch_size, side in ((None, 80), (5, 80), (2, 32)):
        model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, patch_size=patch_size)
        assert tuple(model.pretrained_cfg["input_size"]) == (3, side, side)


@given(st.integers(1, 32), st.integers(1, 20), st.floats(0, 1))
def test_growing_images_are_whole_patches(patch_size, patches, done):
    side, _ = image_size(RECIPES["fast"], (patch_size * patches,) * 2, done, patch_size)
    assert side % patch_size == 0 and min(2, patches) <= side // patch_size <= patches
