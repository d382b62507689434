"""A pass through the kernels: from tensors to a `Work`, through its queue of tasks, and back to tensors."""

import weakref
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from timm_foldnet.errors import FoldNetError
from timm_foldnet.fast.cpu import tasks
from timm_foldnet.fast.cpu.buffers import CACHE_LINE, Pools, allocate, carve
from timm_foldnet.fast.cpu.plan import Plan
from timm_foldnet.fast.cpu.residual import BEFORE, UNDONE
from timm_foldnet.fast.cpu.schedule import Schedule
from timm_foldnet.fast.cpu.simd import LANES
from timm_foldnet.fast.cpu.snapshot import Snapshot, addresses
from timm_foldnet.fast.cpu.work import TENSOR, Work
from timm_foldnet.models.reversible import GRID, INEXACT

Arrays = dict[str, np.ndarray]


class Pass:
    """One forward pass, and the backward passes through it."""

    def __init__(self, pools: Pools, snapshot: Snapshot, plan: Plan, dtype: torch.dtype) -> None:
        self.pools, self.snapshot, self.plan, self.request, self.dtype = pools, snapshot, plan, plan.request, dtype
        self.kernel_dtype = torch.bfloat16 if plan.request.paired else torch.float32
        self.norms, self.drop_path = snapshot.norms, _NO_DROP_PATH
        self.checks_streams = False
        self.rewound = False  # whether a backward pass has undone the streams

    def infer(self, images: Tensor) -> list[Tensor]:
        self.pools.saved.clear()
        return self._compute_outputs("inference", images, {})

    def forward(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """The outputs, and the bytes to save for the backward pass. Those return to the pool when they are freed."""
        request, shapes = self.request, self.plan.shapes[0]
        self.norms = self.snapshot.count_batch(self.plan.depth)
        self.drop_path = np.ones((self.plan.depth + 1, request.batch), np.float32)
        if self.snapshot.drops:
            ones = torch.ones(request.batch, dtype=self.dtype, device="cpu")
            self.drop_path[1:] = [drop(ones).float().numpy() for drop in self.snapshot.drop_paths[: self.plan.depth]]

        memory, give_back = self.pools.saved.take(request, lambda: allocate(shapes))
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
        if memory.data_ptr() % CACHE_LINE or not memory.is_contiguous():  # a hook on saved tensors has moved it
            memory = memory.clone(memory_format=torch.contiguous_format)
        request, saved = self.request, carve(memory.numpy(), self.plan.shapes[0])
        assert request.first_trained is not None
        if self.rewound:
            saved["checksums"].fill(0)
            self._run("forward again", images, saved, [])
        self.rewound = request.reversible

        gradients = [torch.empty_like(parameter) for parameter in self.snapshot.up_to(self.plan.depth)]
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
        grad = None if grad is None else grad.to_dense()
        if grad is None or not grad.data_ptr():  # autograd has zeros that take no memory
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
        scratch, give_back = self.pools.scratch.take(self.request, self._make_scratch)
        if kind != "inference":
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
