import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_as_accurate
from support import distance, python, unsettle

from timm_foldnet import FoldNet, optimize

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture
def kernel_calls(monkeypatch):
    from timm_foldnet.fast.gpu import layer

    calls, run = [], layer.layer
    monkeypatch.setattr(layer, "layer", lambda *args: (calls.append(1), run(*args))[1])
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return calls


def test_the_kernels_match_the_plain_model_in_tritons_interpreter():
    pytest.importorskip("triton")
    code = """
import sys; sys.path[:0] = ["tests"]
import torch
from reference import assert_as_accurate
from support import unsettle
from timm_foldnet import FoldNet
from timm_foldnet.fast import modules
from timm_foldnet.fast.gpu import layer
calls = []
modules.kernels_for = lambda x: calls.append(x) or layer
torch.manual_seed(0)
model = unsettle(FoldNet(2, 10, 2, num_classes=5))
model.blocks[1].eval()
assert_as_accurate(model, torch.randn(2, 3, 6, 18))
assert len(calls) == 2 and layer.supports(calls[0], (), model.blocks[0].depthwise.weight)
"""
    python("-c", code, env={"TRITON_INTERPRET": "1"})


@needs_gpu
@pytest.mark.parametrize(("dim", "kernel", "bf16"), [(64, 5, False), (17, 3, False), (200, 5, True), (96, 7, True)])
def test_outputs_gradients_and_statistics_match(dim, kernel, bf16, kernel_calls):
    shapes = st.tuples(st.integers(2, 9), st.just(3), st.integers(6, 70), st.integers(6, 70))

    @settings(max_examples=8)
    @given(st.integers(1, 4), shapes, st.booleans(), st.sets(st.integers(0, 3)))
    def check(fold, shape, training, frozen):
        torch.manual_seed(dim)
        model = unsettle(FoldNet(fold, dim, 3, kernel, num_classes=5)).cuda().train(training)
        for index in frozen:
            [model.stem, *model.blocks][index].requires_grad_(False).eval()
        assert_as_accurate(model, torch.randn(shape, device="cuda"), bf16)

    check()
    assert kernel_calls


@needs_gpu
@pytest.mark.parametrize("convolution", ["depthwise", "pointwise"])
def test_awkward_channels_and_a_large_batch_are_as_accurate_as_in_the_plain_model(convolution, kernel_calls):
    torch.manual_seed(0)
    model = FoldNet(2, 64, 2, num_classes=5).cuda()
    part = model.blocks[0].get_submodule(convolution)
    part.bias.data[:3] = torch.tensor([1000, 2, -30])  # far from zero, constant and dead
    part.weight.data[1] = 0
    assert_as_accurate(model, torch.randn(700, 3, 64, 64, device="cuda"), tolerance=2e-4)
    assert kernel_calls


def gradients(model, images, dtype):
    torch.manual_seed(0)
    with torch.autocast("cuda", dtype, dtype is not None):
        loss = model(images).float().square().mean()
    (1024 * loss).backward()  # as a gradient scaler would, for float16
    return torch.cat([p.grad.flatten() for p in model.parameters()])


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixty_layers_are_rebuilt_exactly_under_autocast(dtype):
    """An inexact stream would fail the check on the device, and with it everything after."""
    torch.manual_seed(0)
    plain, images = FoldNet(3, 64, 60, num_classes=10, drop_path_rate=0.1).cuda(), torch.randn(16, 3, 32, 32).cuda()
    for layer in plain.blocks:
        torch.nn.init.constant_(layer.norm2.weight, 0.1)
    fast = optimize(copy.deepcopy(plain))
    fast.set_grad_checkpointing()
    assert distance(gradients(fast, images, dtype), gradients(plain, images, None)) < 0.1
    for ours, theirs in zip(fast.buffers(), plain.buffers(), strict=True):
        assert distance(ours, theirs) < 0.05


@needs_gpu
def test_inference_matches_and_no_image_depends_on_another(kernel_calls):
    model, images = unsettle(FoldNet(3, 64, 8, num_classes=10)).cuda().eval(), torch.randn(4, 3, 32, 32).cuda()
    with torch.inference_mode():
        expected = model(images)
        images[0] = torch.nan
        assert distance(optimize(model)(images)[1:], expected[1:]) < 1e-5
    assert len(kernel_calls) == 8
