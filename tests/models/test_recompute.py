import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import distance, unsettle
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
def test_streams_too_large_to_rebuild_are_detected_also_above_frozen_layers(fold):
    model = FoldNet(fold, 8, 6, num_classes=3)
    for part in (model.stem, model.blocks[0]):
        part.requires_grad_(fold == 2)
    model.blocks[3].norm2.weight.data.fill_(1e5)
    model.set_grad_checkpointing()
    with pytest.raises(FoldNetError, match="could not rebuild"):
        gradients(model, torch.randn(4, 3, 8, 8))


def test_a_layer_that_changed_before_the_backward_pass_is_detected():
    model = FoldNet(2, 8, 6, num_classes=3)
    model.set_grad_checkpointing()
    loss = model(torch.randn(4, 3, 8, 8)).sum()
    model.blocks[2].norm2.bias.data += 0.5
    with pytest.raises(FoldNetError, match="could not rebuild"):
        loss.backward()


def test_a_retained_graph_can_run_backwards_again():
    model, images = FoldNet(3, 8, 7, num_classes=3, drop_path_rate=0.3), torch.randn(4, 3, 8, 8, requires_grad=True)
    model.set_grad_checkpointing()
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


@pytest.mark.parametrize("fast", [False, True])
def test_peak_memory_is_flat_in_depth(fast):
    from benchmarks.memory import peak_bytes

    def peak(depth):
        model, images = FoldNet(3, 16, depth, num_classes=3), torch.randn(8, 3, 64, 64)
        (optimize(model) if fast else model).set_grad_checkpointing()
        model(images).sum().backward()
        return peak_bytes(lambda: model(images).sum().backward())

    assert peak(160) < peak(16) + 144 * 5200  # a layer adds its 5 kB random state; one activation is 524 kB
