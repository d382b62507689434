import copy
import re
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
import warm
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_as_accurate, only_kernels
from support import distance, python, unsettle

from timm_foldnet import FoldNet, optimize
from timm_foldnet.fast import gpu

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture
def no_tf32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def test_the_kernels_match_the_plain_model_in_tritons_interpreter():
    pytest.importorskip("triton")
    code = """
import copy, sys; sys.path[:0] = ["tests"]
import torch
from reference import observe, only_kernels
from support import distance, unsettle
from timm_foldnet import FoldNet
from timm_foldnet.fast import gpu, modules
from timm_foldnet.fast.gpu import function
gpu.has_kernels, function.multiprocessors = lambda device: True, lambda device: 1

# The interpreter labels a comparison of scalars as int32, and from Triton 3.9 then refuses it in a mask.
from triton.language import int1
from triton.runtime.interpreter import InterpreterBuilder as Builder, TensorHandle
splat = Builder.create_splat
Builder.create_splat = lambda self, to, x: splat(self, to, TensorHandle(x.data, int1) if x.data.dtype == bool else x)

def second_derivative(model):
    (grad,) = torch.autograd.grad(model(small).square().sum(), model.stem.conv.weight, create_graph=True)
    return torch.cat([h.flatten() for h in torch.autograd.grad(grad.square().sum(), list(model.parameters()))])

torch.manual_seed(0)
plain, images = unsettle(FoldNet(2, 10, 2, num_classes=5)), torch.randn(2, 3, 6, 18)
plain.blocks[1].eval()
fast, small = copy.deepcopy(plain), images[:, :, :2, :4]
modules.switch_classes(fast)
with only_kernels("gpu"):
    found = observe(fast, images)
for name, expected in observe(plain, images).items():
    assert distance(found[name], expected, 1e-3) < 1e-4, name
assert distance(second_derivative(fast), second_derivative(plain)) < 1e-3
for model in (plain, fast):
    model.train().zero_grad()
    model.set_grad_checkpointing(model is fast)
    model(images[:, :, :4, :8]).square().sum().backward()
assert distance(fast.stem.conv.weight.grad, plain.stem.conv.weight.grad) < 1e-2
for model in (plain, fast):
    model.blocks[0].act1.register_forward_hook(lambda _, __, out: -out)
assert distance(fast(small), plain(small)) < 1e-4
"""
    python("-c", code, env={"TRITON_INTERPRET": "1"})


def test_the_kernels_compile_for_an_h100_without_a_card(tmp_path):
    """The interpreter takes code that the compiler refuses. Here each launch only compiles, so results are garbage."""
    pytest.importorskip("triton")
    code = """
from unittest import mock
import torch, triton
from triton.backends.compiler import GPUTarget
from timm_foldnet import FoldNet
from timm_foldnet.fast import gpu, modules
from timm_foldnet.fast.gpu import function
gpu.has_kernels, function.multiprocessors = lambda device: True, lambda device: 1
triton.runtime.driver.set_active(mock.Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32)))

run = triton.JITFunction.run
def compile_only(kernel, *arguments, warmup, **keywords):
    assert run(kernel, *arguments, warmup=True, **keywords).asm["cubin"]
    print(f"{kernel.__module__.rpartition('.')[2]}.{kernel.__name__}")
triton.JITFunction.run = compile_only
torch.mm = lambda a, b, out_dtype=None: (a @ b).to(out_dtype or a.dtype)  # only CUDA has this keyword

model = FoldNet(2, 40, 1, kernel_size=3, num_classes=5)
modules.switch_classes(model)
with torch.autocast("cpu", torch.bfloat16):
    model(torch.randn(2, 3, 6, 18)).sum().backward()
"""
    compiled = warm.python("-c", code, env={"TRITON_CACHE_DIR": str(tmp_path)}).stdout.split()
    launched = re.findall(r"(\w+\.\w+)\[.*\]\(", Path(gpu.__file__).with_name("function.py").read_text())
    assert set(compiled) == set(launched) != set()


def test_triton_needs_a_compiler_and_pythons_header(tmp_path, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": tmp_path})
    monkeypatch.setenv("CC", sys.executable)
    assert not gpu.can_build_launchers()
    (tmp_path / "Python.h").touch()
    assert gpu.can_build_launchers()
    monkeypatch.setenv("CC", str(tmp_path / "missing"))
    assert not gpu.can_build_launchers()


@pytest.mark.parametrize("count", [20, 132])
def test_launches_grow_with_the_cards_multiprocessors(count, monkeypatch):
    function = pytest.importorskip("timm_foldnet.fast.gpu.function", exc_type=ImportError)
    monkeypatch.setattr(function, "multiprocessors", lambda device: count)
    blocks, programs = function._tiles(torch.empty(2**20, 256, device="meta"))
    assert blocks * programs == pytest.approx(16 * count, rel=0.02)


@needs_gpu
@pytest.mark.parametrize(("dim", "kernel", "bf16"), [(64, 5, False), (17, 3, False), (200, 5, True), (96, 7, True)])
def test_outputs_gradients_and_statistics_match(dim, kernel, bf16, no_tf32):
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


@needs_gpu
@pytest.mark.parametrize("convolution", ["depthwise", "pointwise"])
def test_awkward_channels_and_a_large_batch_are_as_accurate_as_in_the_plain_model(convolution, no_tf32):
    torch.manual_seed(0)
    model = FoldNet(2, 64, 2, num_classes=5).cuda()
    part = model.blocks[0].get_submodule(convolution)
    part.bias.data[:3] = torch.tensor([1000, 2, -30])  # far from zero, constant and dead
    part.weight.data[1] = 0
    assert_as_accurate(model, torch.randn(700, 3, 64, 64, device="cuda"), tolerance=2e-4)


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
def test_inference_matches_and_no_image_depends_on_another(no_tf32):
    model, images = unsettle(FoldNet(3, 64, 8, num_classes=10)).cuda().eval(), torch.randn(4, 3, 32, 32).cuda()
    with torch.inference_mode():
        expected = model(images)
        images[0] = torch.nan
        with only_kernels("cuda"):
            assert distance(optimize(model)(images)[1:], expected[1:]) < 1e-5
