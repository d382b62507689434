"""Holding the fast path to the plain model."""

import copy

import torch
from support import distance

from timm_foldnet import optimize


def observe(model, images, bf16=False):
    """The logits, every gradient and every statistic after one pass."""
    images = images.to(model.stem.conv.weight.dtype).clone().requires_grad_()
    torch.manual_seed(1)
    with torch.autocast(images.device.type, torch.bfloat16, bf16):
        logits = model(images)
    (logits * torch.linspace(-1, 2, logits.numel(), device=images.device).view_as(logits)).sum().backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"logits": logits, "images": images.grad, **grads, **dict(model.named_buffers())}


def assert_as_accurate(plain, images, bf16=False, tolerance=2e-5):
    """Against float64, the fast path's error must be small, or of the order of the plain model's own."""
    exact = observe(copy.deepcopy(plain).double(), images)
    stock, fast = observe(copy.deepcopy(plain), images, bf16), observe(optimize(copy.deepcopy(plain)), images, bf16)
    assert fast.keys() == exact.keys()
    for name, expected in exact.items():
        allowed = max(0.04 if bf16 else tolerance, 3 * distance(stock[name], expected, 1e-3))
        assert distance(fast[name], expected, 1e-3) < allowed, name
