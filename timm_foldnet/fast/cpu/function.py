"""The CPU kernels as one differentiable function, from images to the outputs of the layers."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from timm_foldnet.fast.cpu.buffers import Pools
from timm_foldnet.fast.cpu.passes import Pass
from timm_foldnet.fast.cpu.plan import Plan, Request
from timm_foldnet.fast.cpu.simd import HAS_BFLOAT16
from timm_foldnet.fast.cpu.snapshot import PER_STAGE, Snapshot, take_snapshot
from timm_foldnet.fast.recognition import working_dtype
from timm_foldnet.models.foldnet import FoldNet
from timm_foldnet.models.recompute import Rerun, needs_autograd
from timm_foldnet.models.reversible import can_reverse

_plan = lru_cache(maxsize=32)(Plan)


class Kernels:
    """What one model keeps between calls. Calling it is `FoldNet.run_layers`, or None if that has to do the work."""

    def __init__(self) -> None:
        self.snapshot: Snapshot | None = None
        self.pools = Pools()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Kernels, ()  # a copy of the model starts afresh

    def __call__(
        self, model: FoldNet, images: Tensor, take: list[int], depth: int, checkpointing: bool
    ) -> tuple[Tensor, list[Tensor]] | None:
        dtype, snapshot = working_dtype(images), self.snapshot
        if not _can_read(images, dtype):
            snapshot = None
        elif snapshot is None or not snapshot.is_current(model):
            snapshot = take_snapshot(model)
        self.snapshot = snapshot
        if snapshot is None:
            self.pools.clear()
            return None

        architecture, (batch, in_channels, height, width) = snapshot.architecture, images.shape
        height, width = height // architecture.patch_size, width // architecture.patch_size
        if in_channels != architecture.in_channels or batch * height * width < (2 if snapshot.training else 1):
            return None  # the plain model has the right error, or result, for these
        images = images if images.dtype == torch.float32 else images.float()
        layers = tuple(sorted({depth, *(i + 1 for i in take if i < depth)}))
        first_trained = _first_trained(images, snapshot, depth) if torch.is_grad_enabled() else None
        inference = first_trained is None and not (snapshot.training or snapshot.drops)
        # Where bfloat16 is only for storage, it pays in training alone, whose activations go out to memory.
        paired = dtype == torch.bfloat16 and (HAS_BFLOAT16 or not inference)
        request = Request(architecture, batch, height, width, paired, torch.get_num_threads(), layers, inference)
        if first_trained is not None:
            request = request._replace(
                first_trained=first_trained,
                image_gradient=images.requires_grad,
                recompute=checkpointing,
                reversible=checkpointing and can_reverse(architecture.skips[:depth], model.training),
            )

        this = Pass(self.pools, snapshot, _plan(request), dtype)
        outputs = this.infer(images) if inference else _Layers.apply(this, model, images, *snapshot.up_to(depth))
        if this.kernel_dtype != dtype:
            outputs = [output.to(dtype) for output in outputs]
        return outputs[-1], [output for layer, output in zip(layers, outputs, strict=True) if layer - 1 in take]


def _can_read(images: Tensor, dtype: torch.dtype) -> bool:
    dense = images.is_cpu and images.layout == torch.strided and not (images.is_nested or images.is_neg())
    autocast = dtype == torch.bfloat16 and torch.is_autocast_enabled("cpu")
    return dense and images.dim() == 4 and (dtype == torch.float32 or autocast)


def _first_trained(images: Tensor, snapshot: Snapshot, depth: int) -> int | None:
    """The first layer that a gradient has to reach."""
    if images.requires_grad:
        return 0
    for index, parameter in enumerate(snapshot.up_to(depth)):
        if parameter.requires_grad:
            stage = index // PER_STAGE
            return (stage + 1) // 2
    return None


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, this: Pass, model: FoldNet, images: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.this, ctx.model, ctx.rerun = this, model, Rerun(this.snapshot.state, images, random=this.snapshot.drops)
        ctx.set_materialize_grads(False)
        outputs, memory = this.forward(images)
        ctx.save_for_backward(images, memory, *parameters)  # autograd then checks that the parameters do not change
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        this, (images, memory, *_) = ctx.this, ctx.saved_tensors
        if needs_autograd(grads) or not this.snapshot.watch.same_memory():
            take, depth = [layer - 1 for layer in this.request.outputs], this.plan.depth
            found = ctx.rerun.gradients(lambda x: ctx.model.run_layers(x, take, depth, False)[1], images, grads)
        else:
            found = this.backward(images, memory, grads)
        wanted = ctx.needs_input_grad[2:]
        return None, None, *(grad if want else None for grad, want in zip(found, wanted, strict=False))
