import copy
import importlib
import tracemalloc
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import only_kernels
from support import distance, unsettle
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

from timm_foldnet import FoldNet, FoldNetError, optimize
from timm_foldnet.models import reversible
from timm_foldnet.training.memory import activation_bytes


def gradients(model, images, seed=0):
    torch.manual_seed(seed)
    model.zero_grad()
    model(images).square().sum().backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


@given(st.integers(1, 5), st.integers(1, 9), st.sampled_from([0, 0.5]), st.booleans(), st.booleans(), st.integers(0, 3))
def test_checkpointing_changes_no_gradient_or_statistic(fold, depth, drop_path, fast, training, frozen):
    torch.manual_seed(depth)
    plain = unsettle(FoldNet(fold, 16, depth, num_classes=3, drop_path_rate=drop_path)).train(training)
    for part in [plain.stem, *plain.blocks][:frozen]:
        part.requires_grad_(False)
    model = optimize(copy.deepcopy(plain)) if fast else copy.deepcopy(plain)
    model.set_grad_checkpointing()
    images = torch.randn(4, 3, 8, 10)
    expected, state = gradients(plain, images), torch.get_rng_state()
    assert distance(gradients(model, images), expected) < 3e-3  # streams are rounded to multiples of 2**-12
    assert torch.equal(torch.get_rng_state(), state)
    assert_close(dict(model.named_buffers()), dict(plain.named_buffers()), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixty_layers_rebuild_bit_for_bit_under_autocast(dtype, monkeypatch):
    seen, transform = [], reversible.Tape._transform

    def watched(tape, index, x):
        seen.append(x.detach().clone())
        return transform(tape, index, x)

    monkeypatch.setattr(reversible.Tape, "_transform", watched)
    model = FoldNet(3, 16, 60, num_classes=3, drop_path_rate=0.2)
    model.set_grad_checkpointing()
    with torch.autocast("cpu", dtype):
        loss = model(torch.randn(4, 3, 8, 8)).float().square().mean()
    loss.backward()
    assert len(seen) == 120
    assert all(map(torch.equal, seen[:60], reversed(seen[60:])))


@pytest.mark.parametrize("fold", [2, 3, 4])
@pytest.mark.parametrize("fast", [False, True])
def test_streams_too_large_to_rebuild_are_detected_also_above_frozen_layers(fold, fast):
    model = optimize(FoldNet(fold, 8, 6, num_classes=3)) if fast else FoldNet(fold, 8, 6, num_classes=3)
    for part in (model.stem, model.blocks[0]):
        part.requires_grad_(fold == 2)
    model.blocks[3].norm2.weight.data.fill_(1e5)
    model.set_grad_checkpointing()
    with pytest.raises(FoldNetError, match="could not rebuild"):
        gradients(model, torch.randn(4, 3, 8, 8))


@pytest.mark.parametrize("fast", [False, True])
def test_a_layer_that_changed_before_the_backward_pass_is_detected(fast):
    model = optimize(FoldNet(2, 8, 6, num_classes=3)) if fast else FoldNet(2, 8, 6, num_classes=3)
    model.set_grad_checkpointing()
    loss = model(torch.randn(4, 3, 8, 8)).sum()
    model.blocks[2].pointwise.bias.data += 0.5
    with pytest.raises(FoldNetError, match="could not rebuild"):
        loss.backward()


def test_a_tensor_that_escapes_a_layer_without_a_hook_is_refused():
    class Remembering(torch.nn.GELU):
        def forward(self, x):
            self.latest = super().forward(x)
            return self.latest

    model = FoldNet(2, 8, 3, num_classes=3)
    model.blocks[1].act1 = Remembering()
    model.set_grad_checkpointing()
    with pytest.raises(FoldNetError, match="from inside a layer"):
        (model(torch.randn(4, 3, 8, 8)).sum() + model.blocks[1].act1.latest.sum()).backward()


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("fold", [1, 2])
def test_every_layer_learns_through_data_parallels_replicas(fold, fast, monkeypatch):
    """PyTorch's own `replicate`, with its copies to other GPUs replaced by copies on this CPU."""
    replicating = importlib.import_module("torch.nn.parallel.replicate")
    monkeypatch.setattr(replicating, "_get_device_index", lambda device, _: device)
    monkeypatch.setattr(replicating, "_broadcast_coalesced_reshape", lambda ts, *_, **__: [[t.clone() for t in ts]])
    torch.manual_seed(0)
    plain, images = FoldNet(fold, 8, 4, num_classes=3), torch.randn(4, 3, 8, 8)
    model = optimize(copy.deepcopy(plain)) if fast else copy.deepcopy(plain)
    model.set_grad_checkpointing()
    (replica,) = replicating.replicate(model, [0])
    assert not list(replica.parameters())
    replica(images).square().sum().backward()
    assert distance(torch.cat([p.grad.flatten() for p in model.parameters()]), gradients(plain, images)) < 3e-3


@pytest.mark.parametrize("bf16", [False, True])
def test_the_kernels_rebuild_sixty_layers_exactly(bf16):
    """An inexact stream would fail its checksum."""
    torch.manual_seed(0)
    plain, images = FoldNet(3, 16, 60, num_classes=3), torch.randn(4, 3, 10, 14)
    for layer in plain.blocks:
        torch.nn.init.constant_(layer.norm2.weight, 0.1)
    model = optimize(copy.deepcopy(plain))
    model.set_grad_checkpointing()
    with torch.autocast("cpu", enabled=bf16), only_kernels():
        found = gradients(model, images)
    assert distance(found, gradients(plain, images)) < (0.1 if bf16 else 0.01)


@pytest.mark.parametrize("fast", [False, True])
def test_a_retained_graph_can_run_backwards_again(fast):
    model, images = FoldNet(3, 8, 7, num_classes=3, drop_path_rate=0.3), torch.randn(4, 3, 8, 8, requires_grad=True)
    (optimize(model) if fast else model).set_grad_checkpointing()
    loss = model(images).square().sum()
    (late,) = torch.autograd.grad(loss, model.blocks[5].pointwise.weight, retain_graph=True)
    first = torch.autograd.grad(loss, [images, model.blocks[5].pointwise.weight], retain_graph=True)
    second = torch.autograd.grad(loss, [images, model.blocks[5].pointwise.weight])
    assert torch.equal(first[0], second[0]) and torch.equal(late, second[1])
    assert {int(value) for name, value in model.named_buffers() if "tracked" in name} == {1}


def test_the_graph_keeps_no_more_at_depth_160_than_at_16():
    def kept(depth, checkpointing):
        model = FoldNet(2, 8, depth, num_classes=3)
        model.set_grad_checkpointing(checkpointing)
        return activation_bytes(model, torch.randn(4, 3, 16, 16))

    assert kept(160, True) == kept(16, True) < kept(16, False) / 20


def test_peak_memory_is_flat_in_depth():
    def peak(depth):
        model, images = FoldNet(3, 16, depth, num_classes=3), torch.randn(8, 3, 64, 64)
        model.set_grad_checkpointing()
        model(images).sum().backward()
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            model(images).sum().backward()
        events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
        return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))

    assert peak(48) < peak(8) + 40 * 5200  # a layer adds its 5 kB random state; one activation is 524 kB


def test_the_kernels_memory_is_flat_in_depth():
    def peak(depth):
        model, images = optimize(FoldNet(3, 32, depth, num_classes=3)), torch.randn(8, 3, 64, 64)
        model.set_grad_checkpointing()
        copy.deepcopy(model)(images).sum().backward()  # compiles
        tracemalloc.start()  # the kernels' memory is NumPy's
        model(images).sum().backward()
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert 2**23 < peak(48) < peak(8) + 2**21  # two activations
