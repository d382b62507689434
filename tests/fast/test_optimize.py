import copy
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_as_accurate
from support import distance, python, unsettle
from torch import nn
from torch.testing import assert_close

from timm_foldnet import FoldNet, optimize
from timm_foldnet.fast import cpu
from timm_foldnet.models.recompute import GRID, add_rounded


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, layer = [], cpu.layer
    monkeypatch.setattr(cpu, "layer", lambda *args: (calls.append(1), layer(*args))[1])
    return calls


sizes = {
    "fold": st.integers(1, 4),
    "dim": st.sampled_from([16, 17, 24, 40, 64, 100]),
    "kernel": st.sampled_from([3, 5, 5, 7]),
    "shape": st.tuples(st.integers(2, 5), st.just(3), st.integers(6, 40), st.integers(6, 40)),
    "bf16": st.booleans(),
}


@settings(max_examples=60)
@given(**sizes, training=st.booleans(), frozen=st.sets(st.integers(0, 3)), drop_path=st.sampled_from([0, 0, 0.3]))
def test_outputs_gradients_and_statistics_match(fold, dim, kernel, shape, bf16, training, frozen, drop_path):
    torch.manual_seed(dim)
    kernel = 5 if bf16 else kernel  # every pair of kernel and type takes seconds to compile
    model = unsettle(FoldNet(fold, dim, 3, kernel, num_classes=5, drop_path_rate=drop_path * (not bf16))).train(
        training
    )
    for index in frozen:
        [model.stem, *model.blocks][index].requires_grad_(False).eval()
    assert_as_accurate(model, torch.randn(shape), bf16)


@given(**sizes)
def test_inference_matches(fold, dim, kernel, shape, bf16):
    torch.manual_seed(dim)
    model, images = unsettle(FoldNet(fold, dim, 4, 5 if bf16 else kernel)).eval(), torch.randn(shape)[:1]
    with torch.inference_mode():
        expected = model.forward_features(images)
        with torch.autocast("cpu", enabled=bf16):
            found = optimize(model).forward_features(images)
    assert distance(found, expected) < (0.02 if bf16 else 2e-6)


@pytest.mark.parametrize(("dtype", "atol", "rtol"), [(torch.float32, 6e-7, 2e-7), (torch.bfloat16, 5e-4, 2**-8)])
def test_gelu_is_as_accurate_as_its_type(dtype, atol, rtol):
    z = torch.linspace(-12, 12, 16 * 4096).view(1, 64, 64, 16).permute(0, 3, 1, 2).to(dtype).requires_grad_()
    norm, exact = nn.BatchNorm2d(16, eps=0).eval(), z.detach().double().requires_grad_()
    found, expected = cpu.activate(z, norm, norm.weight, norm.bias), nn.functional.gelu(exact)
    (found.sum() + expected.sum()).backward()
    assert_close((found.double(), z.grad.double()), (expected, exact.grad), atol=atol, rtol=rtol)


@pytest.mark.parametrize("convolution", ["depthwise", "pointwise"])
@pytest.mark.parametrize("kind", ["far from zero", "constant", "dead"])
def test_awkward_channels_are_as_accurate_as_in_the_plain_model(convolution, kind):
    torch.manual_seed(0)
    model = FoldNet(2, 32, 2, num_classes=5)
    layer = model.blocks[0].get_submodule(convolution)
    layer.bias.data[3] = {"far from zero": 1000, "constant": 2, "dead": -30}[kind]
    layer.weight.data[3] *= kind != "constant"
    assert_as_accurate(model, torch.randn(8, 3, 16, 16), tolerance=1e-4)


@given(st.sampled_from([torch.float32, torch.bfloat16]), st.sampled_from([GRID, -GRID]), st.integers(1, 40))
def test_the_exact_sum_has_the_bits_of_its_reference(dtype, step, side):
    stream = torch.randint(-(2**20), 2**20, (3, 16, side, 23)) * GRID
    term = (torch.randn_like(stream) * torch.logspace(-5, 3, 23)).to(dtype)
    assert_close(cpu.add_rounded(stream, term, step), add_rounded(stream, term, step), atol=0, rtol=0)


def test_the_kernels_really_run_and_keys_stay(kernel_calls):
    model = FoldNet(2, 16, 3)
    keys = list(model.state_dict())
    assert optimize(model) is model and list(model.state_dict()) == keys
    model(torch.randn(2, 3, 8, 8))
    assert len(kernel_calls) == 3


def test_weights_changed_or_loaded_later_take_effect():
    fast, other, images = (
        optimize(FoldNet(2, 16, 3)).eval(),
        unsettle(FoldNet(2, 16, 3)).eval(),
        torch.randn(2, 3, 8, 8),
    )
    with torch.no_grad():
        fast(images)
        fast.load_state_dict(other.state_dict())
        assert_close(fast(images), other(images))
        for model in (fast, other):
            model.blocks[1].norm1.running_var.data.mul_(3)
            model.blocks[2].depthwise.weight = nn.Parameter(torch.ones(16, 1, 5, 5) / 9)
        assert_close(fast(images), other(images))


def test_an_optimized_model_copies_and_pickles():
    model, images, file = optimize(FoldNet(2, 16, 2)).eval(), torch.randn(2, 3, 8, 8), io.BytesIO()
    torch.save(model.state_dict(), file)
    twin = copy.deepcopy(model)
    twin.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(twin(images), model(images))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.pointwise.register_forward_hook(lambda _, __, out: out * 2),
        lambda layer: setattr(layer, "act1", nn.ReLU()),
        lambda layer: setattr(layer, "act2", nn.GELU("tanh")),
        lambda layer: setattr(layer, "norm1", nn.BatchNorm2d(16, affine=False)),
        lambda layer: setattr(layer, "norm2", nn.BatchNorm2d(16, track_running_stats=False)),
        lambda layer: setattr(layer.norm2, "momentum", None),
        lambda layer: setattr(layer.depthwise, "padding_mode", "reflect"),
        lambda layer: setattr(layer, "depthwise", nn.Conv2d(16, 16, 3, padding=2, dilation=2, groups=16)),
        lambda layer: setattr(layer, "pointwise", nn.Conv2d(16, 16, 3, padding=1)),
        lambda layer: setattr(layer.pointwise, "bias", None),
        lambda layer: nn.utils.parametrizations.weight_norm(layer.pointwise),
    ],
)
def test_a_changed_layer_still_computes_what_it_says(change):
    torch.manual_seed(0)
    model = FoldNet(2, 16, 2, num_classes=5)
    change(model.blocks[1])
    assert_as_accurate(model, torch.randn(4, 3, 12, 12))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_other_parameter_types_take_the_plain_path(dtype, kernel_calls):
    model, images = FoldNet(2, 16, 2).to(dtype).eval(), torch.randn(2, 3, 8, 8).to(dtype)
    expected = model(images)
    assert distance(optimize(model)(images), expected) < 0.02 and not kernel_calls


def test_not_a_number_comes_through():
    model, images = optimize(FoldNet(2, 16, 2)).eval(), torch.randn(2, 3, 8, 8)
    images[1, 0, 0, 0] = torch.nan
    for bf16 in (False, True):
        with torch.no_grad(), torch.autocast("cpu", enabled=bf16):
            assert model(images).isnan().any(1).tolist() == [False, True]


def test_a_processor_without_avx512_and_a_machine_without_a_compiler_get_right_results():
    code = """
import sys; sys.path[:0] = ["tests"]
import torch
from reference import assert_as_accurate
from timm_foldnet import FoldNet
from timm_foldnet.fast.simd import LANES
assert LANES == 8
torch.manual_seed(0)
assert_as_accurate(FoldNet(2, 20, 2, num_classes=5), torch.randn(3, 3, 14, 22), bf16=True)
assert torch.get_num_threads() == 1
"""
    python("-c", code, env={"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "PATH": "", "OMP_NUM_THREADS": "1"})
