"""A user's own block, activation and norm."""

import copy
import json
from functools import partial

import pytest
import timm
import torch
import warm
from safetensors.torch import save_file
from support import ROOT, distance
from timm.layers import LayerNorm2d
from timm.models.convnext import ConvNeXtBlock
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import timm_foldnet
from timm_foldnet import FoldNet, FoldNetError, grow, incoherence, optimize, register_block
from timm_foldnet.models import parts, reversible, storage

CALLS = ["nn.PReLU(__import__('planted'))", "nn.PReLU(10000000000)", "nn.PReLU(1)(2)", "nn.PReLU('/a/path')"]
EXAMPLE = ROOT / "examples" / "own_block.py"


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(parts, "_registered", dict(parts._registered))
    monkeypatch.setattr("timm_foldnet.models.user_code.imported", [])


class Noisy(nn.Sequential):
    def __init__(self, dim, kernel_size, act_layer, norm_layer, ratio=1):
        convolution = nn.Conv2d(dim, ratio * dim, kernel_size, padding="same")
        super().__init__(convolution, act_layer(), nn.Dropout(0.2), nn.Conv2d(ratio * dim, dim, 1), norm_layer(dim))


class Square(nn.Module):
    def forward(self, x):
        return x * x.sigmoid().square()


def forget_registered():
    for name in set(parts._registered) - set(parts.BUILT_IN_BLOCKS):
        del parts._registered[name]


def small(**kwargs):
    torch.manual_seed(0)
    return timm.create_model("foldnet3_h8_n4", num_classes=3, **kwargs).eval()


def test_a_block_gets_the_settings_that_it_names_and_computes_equation_2():
    calls = []

    def block(dim, index, grid, **others):
        calls.append((dim, index, grid, others))
        return nn.Conv2d(dim, dim, 1)

    model, images = small(block=block, img_size=(8, 12)), torch.randn(2, 3, 8, 12)
    assert calls == [(8, index, (4, 6), {}) for index in range(4)] and model.pretrained_cfg["fixed_input_size"]
    outputs = [model.stem(images)]
    for layer, source in zip(model.blocks, model.skips, strict=True):
        outputs.append(layer.branch(outputs[-1]) + outputs[source])
    assert torch.equal(model.forward_features(images), outputs[-1])
    assert model.pretrained_cfg["incoherence"] == incoherence(model) == incoherence(small())


def test_a_partial_keeps_its_own_keywords():
    model = small(block=partial(Noisy, ratio=2, kernel_size=3), act_layer="relu")
    assert model.blocks[0].branch[0].weight.shape == (16, 8, 3, 3) and type(model.blocks[0].branch[1]) is nn.ReLU
    assert model.block == "Noisy(kernel_size=3, ratio=2)"


def test_a_block_with_dropout_trains_reversibly(monkeypatch):
    def gradient(model):
        torch.manual_seed(1)
        model.train()(images).square().mean().backward()
        return torch.cat([p.grad.flatten() for p in model.parameters()])

    plain, images = small(block=Noisy), torch.randn(4, 3, 8, 8)
    lean = optimize(copy.deepcopy(plain))
    lean.set_grad_checkpointing()
    monkeypatch.setattr(reversible, "checkpointed", None)  # ordinary checkpointing would now fail
    assert distance(gradient(lean), gradient(plain)) < 0.01
    torch.testing.assert_close(dict(lean.named_buffers()), dict(plain.named_buffers()), atol=1e-3, rtol=1e-3)


def test_a_block_traces_and_follows_device_and_dtype():
    model, images = small(block=Noisy), torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(images), model(images))
    model = small(block=Noisy, device="meta", dtype=torch.float16)
    assert {(p.device.type, p.dtype) for p in model.parameters()} == {("meta", torch.float16)}


@pytest.mark.parametrize(
    ("kwargs", "act", "norm"),
    [
        ({"act_layer": "relu", "norm_layer": "layernorm"}, nn.ReLU, LayerNorm2d),
        ({"act_layer": nn.LeakyReLU, "norm_layer": LayerNorm2d}, nn.LeakyReLU, LayerNorm2d),
        ({"act_layer": nn.Hardswish, "block": "mlp"}, nn.Hardswish, nn.BatchNorm2d),
        ({"act_layer": partial(nn.LeakyReLU, 0.3), "norm_layer": partial(nn.GroupNorm, 4)}, nn.LeakyReLU, nn.GroupNorm),
        ({"act_layer": partial(nn.GELU, approximate="tanh"), "norm_layer": nn.Identity}, nn.GELU, nn.Identity),
        ({"act_layer": timm.layers.GELU, "norm_layer": nn.InstanceNorm2d}, timm.layers.GELU, nn.InstanceNorm2d),
        ({"act_layer": nn.GELU, "norm_layer": nn.BatchNorm2d}, nn.GELU, nn.BatchNorm2d),
    ],
)
def test_the_libraries_layers_reload_without_registering(kwargs, act, norm, tmp_path):
    model, images = small(**kwargs), torch.randn(2, 3, 32, 32)
    storage.save_model(model, tmp_path)
    forget_registered()
    loaded = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    assert (type(loaded.stem.act), type(loaded.blocks[3].norm2)) == (act, norm)
    assert any(type(module) is act for module in loaded.blocks[3].modules())
    assert torch.equal(loaded(images), model(images))
    torch.testing.assert_close(optimize(loaded)(images), model(images))


def test_a_saved_model_needs_its_own_parts_registered(tmp_path):
    model, images = small(block=partial(Noisy, ratio=2), act_layer=Square), torch.randn(2, 3, 8, 8)
    storage.save_model(model, tmp_path)
    forget_registered()
    with pytest.raises(ValueError, match=r"block 'Noisy\(ratio=2\)'.*register_block"):
        timm.create_model(f"local-dir:{tmp_path}", pretrained=True)
    register_block(Noisy)
    loaded = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, act_layer=Square).eval()
    assert torch.equal(loaded(images), model(images))


@pytest.mark.parametrize("keyword", parts.DEFAULTS)
@pytest.mark.parametrize(
    "name", ["planted", "planted.Block", "planted:Block", "planted.py", ["planted"], "__class__", *CALLS]
)
def test_a_config_cannot_make_anything_be_imported(keyword, name, tmp_path, monkeypatch):
    storage.save_model(small(), tmp_path)
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["model_args"][keyword] = name
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(FoldNetError, match=r"nor registered|give a module's class"):
        storage.create(str(tmp_path), True)


def test_weights_do_not_lose_their_activation_silently(tmp_path):
    model = small(act_layer="relu")
    storage.save_model(model, tmp_path)
    torch.save(model.state_dict(), tmp_path / "state.pt")
    for file in ("model.safetensors", "state.pt"):
        with pytest.raises(FoldNetError, match="act_layer='relu'"):
            small(checkpoint_path=tmp_path / file)
        assert type(small(checkpoint_path=tmp_path / file, act_layer=nn.ReLU).stem.act) is nn.ReLU
    assert type(timm.create_model("foldnet2_h64_n16", pretrained=True, act_layer="silu").stem.act) is nn.SiLU


def test_another_activation_grows_but_another_norm_does_not():
    model, images = small(act_layer="silu"), torch.randn(2, 3, 8, 8)
    torch.testing.assert_close(grow(model, "foldnet3_h16_n8")(images), model(images))
    with pytest.raises(FoldNetError, match="its own norm_layer"):
        grow(small(norm_layer="layernorm2d"), "foldnet3_h16_n8")


@pytest.mark.parametrize(
    ("block", "cause"),
    [
        (nn.Conv2d(8, 8, 1), "not a Conv2d object"),
        (lambda dim: nn.Conv2d(dim, dim, 1), "no name to be saved under"),
        (type("conv", (nn.Identity,), {}), "conv is the name of"),
        (type("relu", (nn.Identity,), {}), "relu is the name of"),
        (nn.functional.relu, "Give a class"),
        (float, "must be an nn.Module"),
    ],
)
def test_a_bad_block_is_refused(block, cause):
    with pytest.raises(ValueError, match=cause):
        FoldNet(block=block)


@pytest.mark.parametrize("norm", [nn.LayerNorm, partial(nn.RMSNorm, eps=0.1), timm.layers.LayerNorm])
def test_a_norm_for_channels_last_is_refused_though_it_would_run_on_a_map_as_wide(norm):
    with pytest.raises(ValueError, match="layernorm2d"):
        small(norm_layer=norm)


def test_a_block_that_works_in_place_leaves_the_skips_alone():
    def block(dim, inplace):
        return nn.Sequential(nn.ReLU(inplace), nn.Conv2d(dim, dim, 1))

    images = torch.randn(2, 3, 8, 8)
    assert torch.equal(*(small(block=partial(block, inplace=inplace))(images) for inplace in (True, False)))


def test_a_blocks_own_defaults_stand_until_the_model_sets_others():
    branch = small(block=ConvNeXtBlock).blocks[0].branch
    assert branch.conv_dw.kernel_size == (7, 7) and isinstance(branch.norm, nn.LayerNorm)
    assert small(block=ConvNeXtBlock, kernel_size=3).blocks[0].branch.conv_dw.kernel_size == (3, 3)


@pytest.mark.parametrize("fold", [1, 3])
def test_a_block_whose_buffers_change_in_its_forward_pass_checkpoints(fold):
    def spectral(dim):
        return nn.utils.parametrizations.spectral_norm(nn.Conv2d(dim, dim, 1))

    plain, images = small(block=spectral, fold=fold).train(), torch.randn(4, 3, 8, 8)
    for layer in plain.blocks:  # so that the power iteration has far to go
        nn.init.normal_(layer.branch.parametrizations.weight.original)
    lean = copy.deepcopy(plain)
    lean.set_grad_checkpointing()
    for model in (plain, lean):
        model(images).square().mean().backward()
    assert distance(*(torch.cat([p.grad.flatten() for p in model.parameters()]) for model in (lean, plain))) < 2e-3


def test_a_file_that_notes_its_wiring_but_not_its_block_loads(tmp_path):
    model, images = small(block="mlp"), torch.randn(2, 3, 32, 32)
    storage.save_model(model, tmp_path)
    save_file(model.state_dict(), tmp_path / "model.safetensors", {"foldnet_skips": json.dumps(model.skips)})
    assert torch.equal(timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()(images), model(images))


def test_weights_refuse_another_block_and_take_a_frozen_batchnorm(tmp_path):
    storage.save_model(small(block=partial(Noisy, kernel_size=5)), tmp_path)
    with pytest.raises(FoldNetError, match="trained with block"):
        timm.create_model(f"local-dir:{tmp_path}", pretrained=True, block=Noisy)
    images, norms = torch.randn(2, 3, 32, 32), (None, FrozenBatchNorm2d)
    usual, frozen = (timm.create_model("foldnet2_h64_n16", pretrained=True, norm_layer=norm).eval() for norm in norms)
    torch.testing.assert_close(frozen(images), usual(images), atol=1e-3, rtol=1e-3)


def test_a_block_of_another_shape_is_refused_though_it_would_broadcast():
    register_block(lambda dim: nn.AdaptiveAvgPool2d(1), "pooled")
    with pytest.raises(AssertionError, match="must return the shape"):
        small(block="pooled")(torch.randn(2, 3, 8, 8))


def test_a_run_with_a_block_resumes_and_exports(tmp_path):
    options = {"model_kwargs": {"block": Noisy}, "epochs": 1, "output": tmp_path / "run", "quiet": True}
    assert not timm_foldnet.train("foldnet2_h8_n2", "digits", time_limit=0, **options).finished
    run = timm_foldnet.train("foldnet2_h8_n2", "digits", **options)
    assert run.finished and type(run.model.blocks[0].branch) is Noisy
    assert max(timm_foldnet.export(run.folder, tmp_path / "model.pt2").values()) < 1e-4
    with pytest.raises(FoldNetError, match="Build the module"):
        timm_foldnet.train("resnet18", "digits", model_kwargs={"act_layer": nn.SiLU}, output=tmp_path / "other")


def test_the_example_learns_and_the_commands_take_its_block(cli, refused, tmp_path):
    assert len(EXAMPLE.read_text().splitlines()) < 30
    top1 = float(warm.python(EXAMPLE, tmp_path / "run").stdout.splitlines()[-1].split()[1].rstrip("%,"))
    assert top1 > 85
    evaluate = "eval", "--model", tmp_path / "run", "--data", "digits"
    assert "--import FILE.py" in refused(*evaluate)
    code, out, _ = cli(*evaluate, "--import", EXAMPLE)
    assert code == 0 and f"{top1:.2f}%" in out
    assert "own, Gated," in cli("zoo", "push", tmp_path / "run", "--namespace", "me", "--dry-run")[1]

    grid = [
        "--block",
        "Gated",
        "--folds",
        "1",
        "2",
        "--depths",
        "2",
        "--widths",
        "8",
        "--seeds",
        "1",
        "--epochs",
        "1",
        "--data",
        "digits",
        "--jobs",
        "2",
    ]
    code, _, err = cli("study", "folding", "--import", EXAMPLE, *grid, "--output", tmp_path / "study")
    assert code == 0, err
    report = (tmp_path / "study" / "report.md").read_text(encoding="utf-8")
    assert "of the kind Gated" in report and "changed top-1 by" in report
