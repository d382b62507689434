"""The CPU kernels against the plain model. Each precision, and each size of filter, takes seconds to compile."""

import copy
from itertools import accumulate
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_as_accurate, observe, only_kernels
from support import distance, python, unsettle, wirings
from torch import nn
from torch.testing import assert_close

from timm_foldnet import FoldNet, optimize
from timm_foldnet.fast.cpu import buffers, passes, simd

sizes = {
    "skips": wirings.map(lambda skips: skips[:4]),
    "dim": st.sampled_from([1, 7, 16, 17, 40, 64, 100]),
    "patch": st.sampled_from([1, 2, 2, 4]),
    "shape": st.tuples(st.integers(2, 5), st.integers(2, 3), st.integers(8, 40), st.integers(8, 40)),
    "bf16": st.booleans(),
    "layout": st.sampled_from([torch.contiguous_format, torch.channels_last]),
}


def build(skips, dim, patch, shape, layout, **kwargs):
    torch.manual_seed(dim)
    model = FoldNet(2, dim, len(skips), patch_size=patch, in_chans=shape[1], num_classes=5, skips=skips, **kwargs)
    return unsettle(model).to(memory_format=layout), torch.randn(shape).contiguous(memory_format=layout)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@settings(max_examples=60)
@given(**sizes, training=st.booleans(), frozen=st.sets(st.integers(0, 2)), drop_path=st.sampled_from([0, 0, 0.3]))
def test_outputs_gradients_and_statistics_match(skips, dim, patch, shape, bf16, layout, training, frozen, drop_path):
    model, images = build(skips, max(dim, 7), patch, shape, layout, drop_path_rate=drop_path * (not bf16))
    model.train(training)
    for index in frozen:
        [model.stem, *model.blocks][index % (len(skips) + 1)].requires_grad_(False).eval()
    assert_as_accurate(model, images, bf16)


@settings(max_examples=40)
@given(**sizes, batch=st.integers(1, 2), take=st.sets(st.integers(0, 3), min_size=1), stop_early=st.booleans())
def test_inference_matches_at_any_layer(skips, dim, patch, shape, bf16, layout, batch, take, stop_early):
    model, images = build(skips, dim, patch, shape, layout)
    arguments = images[:batch, :, :, 1:], [i % len(skips) for i in take], False, stop_early
    with torch.inference_mode():
        last, expected = model.eval().forward_intermediates(*arguments)
        with torch.autocast("cpu", enabled=bf16), only_kernels():
            found_last, found = optimize(model).forward_intermediates(*arguments)
    for ours, theirs in zip([found_last, *found], [last, *expected], strict=True):
        assert ours.dtype == (torch.bfloat16 if bf16 else torch.float32) and ours.shape == theirs.shape
        assert distance(ours, theirs) < (0.02 if bf16 else 2e-6)


@pytest.mark.parametrize("bf16", [False, True])
def test_inference_matches_across_the_strips_of_a_large_image(bf16):
    model, images = build([0, 0, 1], 40, 2, (2, 3, 118, 90), torch.contiguous_format)
    with torch.no_grad():
        expected = model.eval().forward_features(images)
        with torch.autocast("cpu", enabled=bf16), only_kernels():
            assert distance(optimize(model).forward_features(images), expected) < (0.02 if bf16 else 2e-6)


@pytest.mark.parametrize(("kernel", "bf16"), [(1, False), (3, True), (7, False)])
def test_other_sizes_of_filter_match(kernel, bf16):
    torch.manual_seed(0)
    model, images = unsettle(FoldNet(3, 24, 3, kernel, num_classes=5)), torch.randn(3, 3, 22, 38)
    assert_as_accurate(model, images, bf16)
    with torch.no_grad():
        expected = model.eval().forward_features(images)
        with torch.autocast("cpu", enabled=bf16), only_kernels():
            assert distance(optimize(model).forward_features(images), expected) < (0.02 if bf16 else 2e-6)


@pytest.mark.parametrize("shape", [(60, 3, 2, 2), (4, 3, 2, 30), (4, 3, 30, 3)])
@pytest.mark.parametrize("bf16", [False, True])
def test_maps_smaller_than_the_filter_match(shape, bf16):
    torch.manual_seed(0)
    model = unsettle(FoldNet(2, 20, 2, num_classes=5))
    for layer in model.blocks:  # few taps count here. On a narrow input GELU is linear, and its bias has no gradient
        layer.depthwise.weight.data[:, :, 2, 2] = 1
    assert_as_accurate(model, torch.randn(shape), bf16, tolerance=1e-4)


@given(st.integers(1, 3), st.sets(st.integers(0, 4), min_size=1), st.booleans())
def test_a_loss_on_some_intermediates_has_the_right_gradient(fold, take, checkpointing):
    def gradients(model):
        _, features = model.forward_intermediates(images, sorted(take))
        sum((feature * weights).square().sum() for feature in features).backward()
        return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in model.parameters()])

    torch.manual_seed(0)
    plain, images, weights = unsettle(FoldNet(fold, 20, 5)), torch.randn(3, 3, 10, 14), torch.randn(3, 20, 5, 7)
    fast = optimize(copy.deepcopy(plain))
    fast.set_grad_checkpointing(checkpointing)
    with only_kernels():
        found = gradients(fast)
    assert distance(found, gradients(plain)) < (3e-3 if checkpointing else 2e-5)


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_several_threads_are_right_and_repeat_bit_for_bit(count, checkpointing, threads):
    torch.manual_seed(0)
    model, images = unsettle(FoldNet(3, 40, 4, num_classes=5)), torch.randn(7, 3, 30, 44)
    model.set_grad_checkpointing(checkpointing)
    threads(count)
    assert_as_accurate(model, images, tolerance=3e-3 if checkpointing else 2e-5)
    first, second = (observe(optimize(copy.deepcopy(model)), images) for _ in range(2))
    assert_close(first, second, atol=0, rtol=0)
    with torch.no_grad():
        assert_close(optimize(copy.deepcopy(model)).eval()(images[:1]), model.eval()(images[:1]))


@pytest.mark.parametrize(("bf16", "atols", "rtol"), [(False, (6e-7, 6e-7), 2e-7), (True, (3e-4, 1.1e-3), 2**-7)])
def test_gelu_is_as_accurate_as_its_type(bf16, atols, rtol):
    """The stem copies its input and the layer adds nothing, so the features are GELU of the image."""
    model = FoldNet(1, 1, 1, patch_size=1, in_chans=1).eval()
    model.stem.norm.eps = 1e-30
    for name, parameter in model.named_parameters():
        nn.init.constant_(parameter, name.startswith("stem") and name.endswith("weight"))
    z = torch.linspace(-12, 12, 256 * 256).view(1, 1, 256, 256)
    z = (z.bfloat16().float() if bf16 else z).requires_grad_()
    exact = z.detach().double().requires_grad_()
    with torch.autocast("cpu", enabled=bf16), only_kernels():
        found = optimize(model).forward_features(z)
    expected = nn.functional.gelu(exact)
    (found.sum() + expected.sum()).backward()
    assert_close(found.double(), expected, atol=atols[0], rtol=rtol)
    assert_close(z.grad.double(), exact.grad, atol=atols[1], rtol=rtol)


@pytest.mark.parametrize("convolution", ["stem.conv", "blocks.0.depthwise", "blocks.0.pointwise"])
@pytest.mark.parametrize("kind", ["far from zero", "constant", "dead"])
def test_awkward_channels_are_as_accurate_as_in_the_plain_model(convolution, kind):
    torch.manual_seed(0)
    model = FoldNet(2, 32, 2, num_classes=5)
    layer = model.get_submodule(convolution)
    layer.bias.data[3] = {"far from zero": 1000, "constant": 2, "dead": -30}[kind]
    layer.weight.data[3] *= kind != "constant"
    # A constant channel's bias has the gradient 0, as a sum of terms that BatchNorm has multiplied by 316.
    assert_as_accurate(model, torch.randn(8, 3, 16, 16), tolerance=1e-3 if kind == "constant" else 1e-4)


@pytest.mark.parametrize("loss_scale", [1e-8, 1, 1e8])
def test_bfloat16_keeps_channels_and_gradients_of_any_size(loss_scale):
    """Each channel's output is scaled by 0.1 to 1,000, which the BatchNorm after it undoes."""

    def gradients(model, bf16):
        with torch.autocast("cpu", enabled=bf16):
            features = model.forward_features(images)
        (features * weights * loss_scale).sum().backward()
        return {name: p.grad / loss_scale for name, p in model.named_parameters() if name.endswith("wise.weight")}

    torch.manual_seed(0)
    model, images, weights = unsettle(FoldNet(2, 40, 2)), torch.randn(4, 3, 16, 20), torch.randn(4, 40, 8, 10)
    for layer in model.blocks:
        layer.norm1.eps = layer.norm2.eps = 1e-12
        for convolution in (layer.depthwise, layer.pointwise):
            factors = torch.logspace(-1, 3, 40)[torch.randperm(40)]
            convolution.weight.data *= factors.view(-1, 1, 1, 1)
            convolution.bias.data *= factors
    with only_kernels():
        found = gradients(optimize(copy.deepcopy(model)), True)
    for name, expected in gradients(model, False).items():
        errors = (found[name] - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
        assert errors.quantile(0.9) < 0.15, name


def test_images_far_from_zero_are_as_accurate_as_in_the_plain_model():
    torch.manual_seed(0)
    assert_as_accurate(FoldNet(2, 32, 2, num_classes=5), 300 + torch.randn(8, 3, 16, 16), tolerance=1e-4)


@pytest.mark.parametrize("bf16", [False, True])
def test_not_a_number_stays_in_its_image_and_its_call(bf16):
    model, images = optimize(FoldNet(2, 20, 2)).eval(), torch.randn(3, 3, 14, 10)
    spoilt = images.clone()
    spoilt[1, 0, 0, 0] = torch.nan
    for gradients in (False, True):
        with torch.set_grad_enabled(gradients), torch.autocast("cpu", enabled=bf16), only_kernels():
            assert model(spoilt).isnan().any(1).tolist() == [False, True, False]
            assert not model(images).isnan().any()
    with torch.autocast("cpu", enabled=bf16):
        model(spoilt).sum().backward()
        model.zero_grad()
        model(images).sum().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())


@settings(max_examples=40)
@given(**sizes, side=st.integers(4, 150), mode=st.sampled_from(["inference", "training", "checkpointing"]))
def test_no_kernel_writes_outside_its_arrays(skips, dim, patch, shape, bf16, layout, side, mode):
    """Each array gets a gap after it, which must stay zero."""
    model, images = build(skips, dim, patch, (2, shape[1], side, shape[3]), layout)
    optimize(model).train(mode != "inference").set_grad_checkpointing(mode == "checkpointing")
    gap, padded_bytes, gaps = 2**16, buffers._padded_bytes, []

    def carve(memory, shapes):
        arrays, ends = buffers.carve(memory, shapes), accumulate(padded_bytes(s) + gap for s, _ in shapes.values())
        gaps.extend(memory[end - gap : end] for end in ends)
        return arrays

    with (
        mock.patch.object(buffers, "_padded_bytes", lambda s: padded_bytes(s) + gap),
        mock.patch.object(passes, "carve", carve),
    ):
        with torch.set_grad_enabled(mode != "inference"), torch.autocast("cpu", enabled=bf16):
            features = model.forward_features(images.requires_grad_())
        if mode != "inference":
            features.square().sum().backward()
    assert gaps and not any(found.any() for found in gaps)


def test_passes_that_overlap_keep_their_own_activations():
    torch.manual_seed(0)
    plain, batches = FoldNet(2, 16, 3, num_classes=5), torch.randn(3, 4, 3, 8, 8)
    fast = optimize(copy.deepcopy(plain))
    for model in (plain, fast):
        for _ in range(2):  # the second time, memory comes from the pool
            losses = [model(images).square().sum() for images in batches]
            with torch.no_grad():
                model(batches[0, :2])
            losses[1].backward(retain_graph=True)
            sum(losses).backward()
    assert_close([p.grad for p in fast.parameters()], [p.grad for p in plain.parameters()], atol=1e-4, rtol=1e-3)
    assert_close(dict(fast.named_buffers()), dict(plain.named_buffers()))


def test_a_processor_without_avx512_and_a_machine_without_a_compiler_get_right_results():
    code = """
import sys; sys.path[:0] = ["tests"]
import torch
from reference import assert_as_accurate, only_kernels
from timm_foldnet import FoldNet, optimize
from timm_foldnet.fast.cpu.simd import HAS_BFLOAT16, LANES
assert LANES == 8 and not HAS_BFLOAT16
torch.manual_seed(0)
model, images = FoldNet(2, 20, 2, num_classes=5), torch.randn(3, 3, 14, 22)
for bf16 in (False, True):
    assert_as_accurate(model, images, bf16)
expected = model.eval()(images)
with torch.no_grad(), only_kernels():
    torch.testing.assert_close(optimize(model)(images), expected)
assert torch.get_num_threads() == 1
"""
    python("-c", code, env={"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "PATH": "", "OMP_NUM_THREADS": "1"})


@pytest.mark.skipif(not simd.HAS_INT16, reason="this processor multiplies no pairs")
def test_the_other_kind_of_pair_gets_right_results(tmp_path):
    python("tests/fast/other_processor.py", env={"NUMBA_CACHE_DIR": str(tmp_path)})
