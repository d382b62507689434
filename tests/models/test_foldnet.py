import weakref

import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import unsettle
from timm.optim import create_optimizer_v2
from torch.testing import assert_close
from torchvision.models.feature_extraction import create_feature_extractor

import timm_foldnet
from timm_foldnet import FoldNet
from timm_foldnet.graph.wiring import skip
from timm_foldnet.models.registry import PAPER_MODELS


def small(**kwargs):
    return unsettle(timm.create_model("foldnet3_h64_n16", **{"dim": 16, "depth": 5, "num_classes": 7, **kwargs})).eval()


@given(st.integers(1, 6), st.integers(1, 14))
def test_streams_compute_equation_2(fold, depth):
    model, images = FoldNet(fold, 4, depth).eval(), torch.randn(2, 3, 6, 8)
    x = [model.stem(images)]
    for index, layer in enumerate(model.blocks, 1):
        x.append(layer.transform(x[index - 1]) + x[skip(index, fold)])
    assert torch.equal(model.forward_features(images), x[-1])
    assert all(map(torch.equal, model.forward_intermediates(images)[1], x[1:]))


@pytest.mark.parametrize(
    ("name", "classes", "parameters"),
    [
        ("foldnet2_h64_n48", 10, 293_450),
        ("foldnet2_h256_n48", 10, 3_533_066),
        ("foldnet3_h256_n32", 200, 2_406_344),
        ("foldnet3_h640_n60", 200, 25_904_200),
    ],
)
def test_parameter_counts(name, classes, parameters):
    model = timm.create_model(name, num_classes=classes, device="meta")
    assert sum(p.numel() for p in model.parameters()) == parameters


def test_every_configuration_of_the_paper_is_registered():
    assert len(PAPER_MODELS) == 2 * 24 + 1 + 4  # of h256_n32, only d = 4 is not in Table 1
    assert {"foldnet4_h256_n32", "foldnet1_h640_n60", "foldnet3_h64_n26"} <= set(PAPER_MODELS)
    assert set(PAPER_MODELS) <= set(timm.list_models("foldnet*"))


@pytest.mark.parametrize(
    "name", ["foldnet0_h8_n2", "foldnet2_h64", "resnet18", "foldnet2_h99999_n2", "foldnet2_h8_n9999"]
)
def test_malformed_and_absurd_names_are_refused(name):
    with pytest.raises(ValueError, match=r"not of the form|must be"):
        timm_foldnet.register(name)


@pytest.mark.parametrize("kwargs", [{"kernel_size": 4}, {"depth": 0}, {"dim": 2.5}, {"dim": 16000, "depth": 900}])
def test_bad_sizes_are_refused(kwargs):
    with pytest.raises(ValueError, match=r"must be|limit"):
        small(**kwargs)


def test_the_config_follows_overrides_and_pruning():
    model = timm.create_model("foldnet2_h64_n16", fold=5, dim=8, depth=18)
    assert model.pretrained_cfg["incoherence"] == pytest.approx(0.934830415576)
    model.prune_intermediate_layers([15])
    assert model.pretrained_cfg["incoherence"] == pytest.approx(0.928349806891)
    features = timm.create_model("foldnet2_h64_n16", fold=5, dim=8, features_only=True)
    assert features.pretrained_cfg["incoherence"] == pytest.approx(0.928349806891)


def test_inference_holds_one_tensor_a_stream():
    model, outputs, alive = small(depth=20), [], []
    for layer in model.blocks:
        layer.register_forward_pre_hook(lambda *_: alive.append(sum(ref() is not None for ref in outputs)))
        layer.register_forward_hook(lambda _, __, out: outputs.append(weakref.ref(out)))
    with torch.no_grad():
        model(torch.randn(1, 3, 8, 8))
    assert max(alive) == 3


@pytest.mark.parametrize("kind", ["getter", "fx"])
def test_features_only_gives_four_levels(kind):
    model = timm.create_model("foldnet2_h64_n16", features_only=True, feature_cls=kind, in_chans=1)
    assert model.feature_info.module_name() == ["blocks.3", "blocks.7", "blocks.11", "blocks.15"]
    assert [tuple(level.shape) for level in model(torch.randn(2, 1, 10, 15))] == [(2, 64, 5, 7)] * 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("optimized", [False, True])
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
        lambda model, x: torch.export.export(model, (x,)).module(),
    ],
    ids=["fx", "compile", "export"],
)
def test_graph_tools_give_the_same_logits(convert, optimized):
    model, images = small(), torch.randn(2, 3, 12, 12)
    other = torch.randn_like(images)
    expected = model(other)
    assert_close(convert(timm_foldnet.optimize(model) if optimized else model, images)(other), expected)


def test_a_checkpointed_model_compiles_whole_and_moves_its_statistics_once():
    model = small().train()
    model.set_grad_checkpointing()
    torch.compile(model, fullgraph=True, backend="aot_eager")(torch.randn(2, 3, 8, 8)).sum().backward()
    assert all(p.grad is not None for p in model.parameters())
    assert {int(value) for name, value in model.named_buffers() if "tracked" in name} == {1}


def test_fx_extracts_a_layers_sum():
    model, images = small(), torch.randn(2, 3, 8, 8)
    found = create_feature_extractor(model, ["blocks.2"])(images)["blocks.2"]
    assert_close(found, model.forward_intermediates(images, [2], intermediates_only=True)[0])


def test_onnx_export_takes_any_batch(tmp_path):
    import onnxruntime

    model, images = small(), torch.randn(5, 3, 8, 8)
    torch.onnx.export(model, (images[:2],), tmp_path / "m.onnx", dynamic_shapes=({0: torch.export.Dim("batch")},))
    (logits,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": images.numpy()})
    assert_close(torch.from_numpy(logits), model(images), atol=1e-4, rtol=1e-4)


def test_layer_decay_gives_each_layer_its_own_rate():
    groups = create_optimizer_v2(small(), "adamw", lr=1.0, layer_decay=0.5).param_groups
    assert sorted({group["lr_scale"] for group in groups}) == [0.5**n for n in range(6, -1, -1)]


def test_stochastic_depth_rises_to_the_last_layer():
    assert [layer.drop_path.drop_prob for layer in small(drop_path_rate=0.4).blocks] == pytest.approx(
        [0, 0.1, 0.2, 0.3, 0.4]
    )
