"""Custom wirings, and attention and MLP blocks."""

import copy

import pytest
import timm
import torch
from hypothesis import given
from support import TINY, distance, metrics, wirings
from timm.models._hub import save_for_hf

from timm_foldnet import FoldNet, FoldNetError, grow, incoherence, optimize
from timm_foldnet.graph.wiring import is_reversible, skip_sources
from timm_foldnet.models.weights import HUB

VARIANTS = [{"skips": [0, 0, 0, 2, 2]}, {"fold": 6, "depth": 7}, {"block": "attention"}, {"block": "mlp", "fold": 3}]


@given(wirings)
def test_any_wiring_computes_equation_2(skips):
    model, images = FoldNet(dim=4, depth=len(skips), skips=skips).eval(), torch.randn(2, 3, 8, 8)
    outputs = [model.stem(images)]
    for layer, source in zip(model.blocks, skips, strict=True):
        outputs.append(layer.mix(outputs[-1]) + outputs[source])
    assert torch.equal(model.forward_features(images), outputs[-1])
    assert torch.equal(torch.stack(model.forward_intermediates(images)[1]), torch.stack(outputs[1:]))


def gradient(model, images):
    model(images).square().mean().backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()])


@given(wirings)
def test_any_wiring_can_be_checkpointed_and_optimized(skips):
    torch.manual_seed(0)
    plain, images = FoldNet(dim=16, depth=len(skips), skips=skips, num_classes=3), torch.randn(4, 3, 8, 8)
    lean = optimize(copy.deepcopy(plain))
    lean.set_grad_checkpointing()
    assert distance(gradient(lean, images), gradient(plain, images)) < 0.01


def test_a_wiring_is_reversible_if_no_output_is_needed_twice():
    assert all(is_reversible(skip_sources(fold, 30)) for fold in range(2, 12)) and is_reversible([0, 0, 0, 1, 3])
    assert not any(map(is_reversible, (skip_sources(1, 5), [0, 0, 1, 1], [0, 0, 2])))


@pytest.mark.parametrize("block", ["attention", "mlp"])
def test_other_blocks_run_backwards_and_keep_to_their_size(block):
    torch.manual_seed(0)
    model, images = FoldNet(3, 40, 6, num_classes=3, block=block, img_size=(8, 12)), torch.randn(4, 3, 8, 12)
    lean = copy.deepcopy(model)
    lean.set_grad_checkpointing()
    assert distance(gradient(lean, images), gradient(model, images)) < 0.01
    with pytest.raises(AssertionError, match="img_size"):
        model(images.transpose(2, 3))


@pytest.mark.parametrize("kwargs", VARIANTS, ids=str)
def test_a_variant_learns_and_comes_back_from_its_folder(kwargs, cli, tmp_path):
    words = [f"{key}={value}" for key, value in kwargs.items()]
    assert (
        cli("train", *TINY, "--batch-size", 48, "--epochs", 4, "--model-kwargs", *words, "--output", tmp_path)[0] == 0
    )
    assert metrics(tmp_path)[-1]["eval_top1"] > 70
    loaded, made = (timm.create_model(f"local-dir:{tmp_path}", pretrained=True), FoldNet(**{"depth": 5} | kwargs))
    assert loaded.block == made.block and loaded.skips == made.skips[: len(loaded.skips)]
    assert loaded.pretrained_cfg["incoherence"] == incoherence(FoldNet(depth=len(loaded.skips), skips=loaded.skips))
    assert f"{metrics(tmp_path)[-1]['eval_top1']:.2f}" in cli("eval", "--model", tmp_path, "--data", "digits")[1]


@pytest.mark.parametrize("kwargs", [*VARIANTS, {"block": "mlp", "img_size": 12}], ids=str)
def test_a_variant_survives_timms_own_saving(kwargs, tmp_path):
    model = timm.create_model("foldnet2_h64_n16", dim=8, **kwargs).eval()
    save_for_hf(model, tmp_path, safe_serialization=True)
    loaded = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    images = torch.randn(1, *loaded.pretrained_cfg["input_size"])
    assert torch.equal(loaded(images), model(images))
    assert loaded.pretrained_cfg["incoherence"] == incoherence(model)


@pytest.mark.parametrize(
    ("kwargs", "cause"),
    [
        ({"skips": [0, 2]}, "layer 2 must add to an earlier output, 0 to 1"),
        ({"skips": [0, 0.5]}, "layer 2"),
        ({"skips": [0, 0], "depth": 3}, "each of the 3 layers"),
        ({"skips": "0,0"}, "must be a list"),
        ({"block": "lstm"}, "conv, attention, mlp"),
        ({"block": "mlp", "img_size": 10**6}, "patches, and the limit"),
    ],
)
def test_a_bad_variant_is_refused(kwargs, cause):
    with pytest.raises(ValueError, match=cause):
        timm.create_model("foldnet2_h64_n16", **kwargs)


def test_trained_weights_refuse_another_wiring(refused):
    for kwargs in ({"fold": 3}, {"skips": [0] * 16}):
        with pytest.raises(FoldNetError, match="another wiring"):
            timm.create_model("foldnet2_h64_n16", pretrained=True, **kwargs)
    assert timm.create_model("foldnet2_h64_n16", pretrained=True, skips=skip_sources(2, 16)).num_classes == 10
    assert "another wiring" in refused("train", "--model", HUB / "foldnet2_h64_n16.cifar10", "--model-kwargs", "fold=1")


def test_a_variant_does_not_grow():
    with pytest.raises(FoldNetError, match="its own skips"):
        grow(FoldNet(2, 8, 2, skips=[0, 1]), "foldnet2_h16_n4")
