"""The CPU kernels as one differentiable function, from images to the outputs of the layers."""

import weakref
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from timm_foldnet.errors import FoldNetError
from timm_foldnet.fast.cpu import tasks
from timm_foldnet.fast.cpu.buffers import Pool, allocate, carve
from timm_foldnet.fast.cpu.plan import Plan, Request
from timm_foldnet.fast.cpu.residual import BEFORE, UNDONE
from timm_foldnet.fast.cpu.schedule import Schedule
from timm_foldnet.fast.cpu.simd import HAS_BFLOAT16, LANES
from timm_foldnet.fast.cpu.snapshot import Snapshot, addresses, take_snapshot
from timm_foldnet.fast.cpu.work import TENSOR, Work
from timm_foldnet.fast.recognition import working_dtype
from timm_foldnet.models.foldnet import FoldNet
from timm_foldnet.models.recompute import Rerun, needs_autograd
from timm_foldnet.models.reversible import GRID, INEXACT, can_reverse

Arrays = dict[str, np.ndarray]
_plan = lru_cache(maxsize=32)(Plan)


class Kernels:
    """What one model keeps between calls. Calling it is `FoldNet.run_layers`, or None if that has to do the work."""

    def __init__(self) -> None:
        self.snapshot: Snapshot | None = None
        self.saved: Pool[np.ndarray] = Pool()
        self.scratch: Pool[Arrays] = Pool()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Kernels, ()  # a copy of the model starts afresh

    def __call__(
        self, model: FoldNet, images: Tensor, take: list[int], depth: int, checkpointing: bool
    ) -> tuple[Tensor, list[Tensor]] | None:
        dtype = working_dtype(images)
        if not (images.is_cpu and images.dim() == 4 and images.layout == torch.strided and not images.is_nested):
            return None
        if dtype != torch.float32 and not (dtype == torch.bfloat16 and torch.is_autocast_enabled("cpu")):
            return None
        snapshot = self.snapshot
        if snapshot is None or not snapshot.is_current(model):
            self.snapshot = snapshot = take_snapshot(model)
        if snapshot is None:
            return None

        architecture, (batch, in_channels, height, width) = snapshot.architecture, images.shape
        height, width = height // architecture.patch_size, width // architecture.patch_size
        if in_channels != architecture.in_channels or batch * height * width <= snapshot.training:
            return None  # the plain model has the right error, or result, for these
        layers = tuple(sorted({*(i + 1 for i in take if i < depth), depth}))
        paired = dtype == torch.bfloat16 and HAS_BFLOAT16  # other processors are faster in float32
        request = Request(architecture, batch, height, width, paired, torch.get_num_threads(), layers)
        images = images if images.dtype == torch.float32 else images.float()

        parameters = snapshot.state.parameters[: 4 * (2 * depth + 1)]  # four a stage
        trained = [i for i, p in enumerate((images, *parameters)) if p.requires_grad] if torch.is_grad_enabled() else []
        if trained:
            request = request._replace(
                first_trained=(trained[0] + 3) // 8,
                image_gradient=images.requires_grad,
                recompute=checkpointing,
                reversible=checkpointing and can_reverse(architecture.skips[:depth], model.training),
            )
        if trained or snapshot.training or snapshot.drops:
            outputs = _Layers.apply(Pass(self, snapshot, _plan(request), dtype), model, images, *parameters)
        else:
            outputs = Pass(self, snapshot, _plan(request._replace(inference=True)), dtype).infer(images)
        if outputs[-1].dtype != dtype:
            outputs = [output.to(dtype) for output in outputs]
        return outputs[-1], [output for layer, output in zip(layers, outputs, strict=True) if layer - 1 in take]


class Pass:
    """One forward pass, and the backward passes through it."""

    def __init__(self, kernels: Kernels, snapshot: Snapshot, plan: Plan, dtype: torch.dtype) -> None:
        self.kernels, self.snapshot, self.plan, self.request, self.dtype = kernels, snapshot, plan, plan.request, dtype
        self.kernel_dtype = torch.bfloat16 if plan.request.paired else torch.float32
        self.norms, self.drop_path = snapshot.norms, _NO_DROP_PATH
        self.rewound = False  # whether a backward pass has undone the streams

    def infer(self, images: Tensor) -> list[Tensor]:
        self.kernels.saved.clear()
        return self._compute_outputs("inference", images, {})

    def forward(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """The outputs, and the bytes to save for the backward pass. Those return to the pool when they are freed."""
        request, shapes = self.request, self.plan.shapes[0]
        self.norms = self.snapshot.count_batch(self.plan.depth)
        self.drop_path = np.ones((self.plan.depth + 1, request.batch), np.float32)
        if self.snapshot.drops:
            ones = torch.ones(request.batch, dtype=self.dtype, device="cpu")
            self.drop_path[1:] = [drop(ones).float().numpy() for drop in self.snapshot.drop_paths[: self.plan.depth]]

        memory, give_back = self.kernels.saved.take(request, lambda: allocate(shapes))
        lent = memory.view()  # lives as long as the tensor's storage
        weakref.finalize(lent, give_back, memory).atexit = False
        saved = carve(memory, shapes)
        saved["checksums"].fill(0)
        outputs = self._compute_outputs("forward", images, saved)
        # An overflow already shows in the loss.
        self.checks_streams = request.reversible and bool(outputs[-1].sum().isfinite())
        return outputs, torch.from_numpy(lent)

    def backward(self, images: Tensor, memory: Tensor, grads: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        """The gradients of the images and the parameters."""
        request, saved = self.request, carve(memory.contiguous().numpy(), self.plan.shapes[0])
        assert request.first_trained is not None
        if self.rewound:
            saved["checksums"].fill(0)
            self._run("forward again", images, saved, [])
        self.rewound = request.reversible

        parameters = self.snapshot.state.parameters[: 4 * (2 * self.plan.depth + 1)]
        gradients = [torch.empty_like(parameter) for parameter in parameters]
        features = [self._readable(grad) for grad in grads]
        grad_images = self._run("backward", images, saved, features, addresses(gradients))
        if self.checks_streams:
            checksums = saved["checksums"].view(np.int32).sum((0, 3, 4), np.int32) * 2  # as in `add_rounded`
            checksums = checksums[request.first_trained :]
            if (checksums[:, BEFORE] != checksums[:, UNDONE]).any():
                raise FoldNetError(INEXACT)
        return [grad_images, *gradients]

    def _readable(self, grad: Tensor | None) -> Tensor:
        """With adjacent channels. A pooled gradient, which repeats over the pixels, is not copied."""
        if grad is None:
            grad = torch.zeros(self.request.architecture.channels, 1, 1, device="cpu").to(self.kernel_dtype)
            return grad.expand(self.request.batch, -1, self.request.height, self.request.width)
        grad = grad.to(self.kernel_dtype).resolve_neg()
        return grad if grad.stride(1) == 1 else grad.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)

    def _compute_outputs(self, kind: str, images: Tensor, saved: Arrays) -> list[Tensor]:
        request = self.request
        shape = request.batch, request.architecture.channels, request.height, request.width
        options: dict[str, Any] = {"dtype": self.kernel_dtype, "device": "cpu", "memory_format": torch.channels_last}
        outputs = [torch.empty(shape, **options) for _ in request.outputs]
        self._run(kind, images, saved, outputs)
        return outputs

    def _run(
        self, kind: str, images: Tensor, saved: Arrays, features: list[Tensor], gradients: np.ndarray | None = None
    ) -> Tensor | None:
        """Run one kind of pass. Returns the images' gradient if it computes that."""
        plan, parameters = self.plan, self.snapshot.parameters
        scratch, give_back = self.kernels.scratch.take(self.request, self._make_scratch)
        scratch["sums"].fill(0)
        scratch["images"][0] = _describe(images)
        for layer, tensor in zip(self.request.outputs, features, strict=False):
            scratch["features"][layer] = _describe(tensor)
        work = Work(
            grid=GRID,
            parameters=parameters,
            gradients=parameters if gradients is None else gradients,
            norms=self.norms,
            layers=plan.layers,
            drop_path=self.drop_path,
            mask=plan.mask,
            **plan.sizes,  # type: ignore[arg-type]
            **plan.share_memory(saved | scratch),  # type: ignore[arg-type]
        )
        if kind not in plan.queues:
            plan.queues[kind] = tasks.make_queue(Schedule(plan).phases(kind), work)
        tasks.run(plan.queues[kind], work, self.request.threads)
        wanted = kind == "backward" and self.request.image_gradient
        grad_images = self._join_patches(work.grad_patches, images) if wanted else None
        give_back(scratch)
        return grad_images

    def _make_scratch(self) -> Arrays:
        saved, scratch = self.plan.shapes
        shapes = saved | scratch if self.request.inference else scratch
        tensors = {"images": np.zeros(1, TENSOR), "features": np.zeros(self.plan.depth + 1, TENSOR)}
        return carve(allocate(shapes), shapes) | tensors

    def _join_patches(self, patches: np.ndarray, images: Tensor) -> Tensor:
        """The reverse of `layout.read_patches`."""
        request, model, per_word = self.request, self.request.architecture, 1 + self.request.paired
        batch, height, width, size = request.batch, request.height, request.width, model.patch_size
        words = torch.from_numpy(patches)[:, :, : -(-height // per_word) * width].view(self.kernel_dtype)
        words = words.unflatten(3, (LANES, per_word)).unflatten(2, (-1, width))  # (N, block, row, column, lane, half)
        values = words.permute(0, 1, 4, 2, 5, 3).reshape(batch, len(patches[0]) * LANES, -1, width)
        values = values[:, : model.in_channels * size * size, :height].float()  # (N, patch's values, height, width)
        if model.patch_order:
            values = values.unflatten(1, (size * size, -1)).transpose(1, 2)
        return F.fold(values.reshape(batch, -1, height * width), images.shape[2:], size, stride=size)


_NO_DROP_PATH = np.ones((0, 0), np.float32)


def _describe(tensor: Tensor) -> tuple[int, ...]:
    """As TENSOR."""
    size = tensor.element_size()
    return tensor.data_ptr(), *[stride * size for stride in tensor.stride()]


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
