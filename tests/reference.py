"""Holding the fast path to the plain model."""

import copy
from contextlib import contextmanager

import torch
from support import distance
from torch.profiler import ProfilerActivity, profile

from timm_foldnet import optimize


@contextmanager
def plain_gelus():
    """A list that ends up with an item for each time PyTorch's own GELU ran, as it does on the plain path only."""
    calls = []
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        yield calls
    calls += [event for event in profiler.profiler.kineto_results.events() if event.name() == "aten::gelu"]


@contextmanager
def only_kernels(device="cpu"):
    """Fails if anything inside falls back on the plain path. On a GPU the stem has no kernel."""
    with plain_gelus() as calls:
        yield
    assert len(calls) == (device != "cpu"), "the kernels did not run"


def observe(model, images, bf16=False):
    """The logits, every gradient and every statistic after one pass."""
    images = images.detach().to(model.stem.conv.weight.dtype).requires_grad_(model.stem.conv.weight.requires_grad)
    torch.manual_seed(1)
    with torch.autocast(images.device.type, torch.bfloat16, bf16):
        logits = model(images)
    (logits * torch.linspace(-1, 2, logits.numel(), device=images.device).view_as(logits)).sum().backward()
    grads = {name: p.grad for name, p in [("images", images), *model.named_parameters()] if p.grad is not None}
    return {"logits": logits, **grads, **dict(model.named_buffers())}


def assert_as_accurate(plain, images, bf16=False, tolerance=2e-5, kernels=True):
    """Against float64, the fast path's error must be small, or of the order of the plain model's own."""
    exact = observe(copy.deepcopy(plain).double(), images)
    stock = observe(copy.deepcopy(plain), images, bf16)
    with only_kernels(images.device.type) if kernels else plain_gelus():
        fast = observe(optimize(copy.deepcopy(plain)), images, bf16)
    assert fast.keys() == exact.keys()
    for name, expected in exact.items():
        allowed = max(0.04 if bf16 else tolerance, 3 * distance(stock[name], expected, 1e-3))
        if name.endswith(("weight", "bias")) and not bf16:
            allowed = max(allowed, 2e-4)  # a BatchNorm may cancel most of such a sum, and leave its rounding
        assert distance(fast[name], expected, 1e-3) < allowed, (name, distance(fast[name], expected, 1e-3), allowed)
