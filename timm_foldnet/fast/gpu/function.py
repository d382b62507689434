"""The GPU kernels as one differentiable layer."""

from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from triton import cdiv, next_power_of_2

from timm_foldnet.fast.gpu import activation, batchnorm, depthwise, fusion
from timm_foldnet.fast.recognition import Stage, Watch, layer_stages, working_dtype
from timm_foldnet.models.layers import Layer
from timm_foldnet.models.recompute import ModuleState, Rerun, needs_autograd

LARGEST_KERNEL = 7  # a larger filter does not fit the registers
# Measured on an H100. A kernel loops over its work, and PROGRAMS is how many share it on each multiprocessor.
TILE = {"ROWS": 8, "COLUMNS": 128}
FORWARD, BACKWARD = {"STRIP": 8, "LANES": 32}, {"STRIP": 4, "LANES": 64}
PROGRAMS = {"tiles": 16, "forward": 64, "backward": 8}
NORM_COLUMNS = 8  # channels in a program of the `batchnorm` kernels


class Parameters(NamedTuple):
    """A stage's parameters, or their gradients."""

    conv_weight: Tensor
    conv_bias: Tensor
    norm_weight: Tensor
    norm_bias: Tensor


class Snapshot(NamedTuple):
    """A layer that the kernels recognise."""

    depthwise: Stage
    pointwise: Stage
    state: ModuleState
    watch: Watch


_snapshots: WeakKeyDictionary[Layer, Snapshot] = WeakKeyDictionary()


def run_layer(layer: Layer, x: Tensor, skip: Tensor | None) -> Tensor | None:
    """`layer.mix(x) + skip` for x of shape (N, C, H, W), or None if the kernels cannot take these."""
    dtype = working_dtype(x)
    if x.dim() != 4 or dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return None
    if x.dtype != torch.float32 and not torch.is_autocast_enabled(x.device.type):
        return None
    # BatchNorm refuses a single pixel in training. Offsets inside an image, and rows, are 32 bits wide.
    if not x.size(1) < x.numel() < 2**30 * min(len(x), x.size(1)):
        return None
    if skip is not None and (type(skip), skip.device, skip.shape, skip.dtype) != (Tensor, x.device, x.shape, dtype):
        return None
    snapshot = _snapshot(layer, x)
    if snapshot is None:
        return None
    x = x.to(dtype).contiguous(memory_format=torch.channels_last)
    skip = None if skip is None else skip.contiguous(memory_format=torch.channels_last)
    with torch.cuda.device_of(x):
        return _Layer.apply(layer, snapshot, torch.is_grad_enabled(), skip, x, *snapshot.state.parameters)


def _snapshot(layer: Layer, x: Tensor) -> Snapshot | None:
    snapshot = _snapshots.get(layer)
    if snapshot is None or not snapshot.watch.unchanged():
        _snapshots.pop(layer, None)
        stages = layer_stages(layer, x.size(1), x.device)
        if stages is None or not 3 <= stages[0].conv.weight.size(3) <= LARGEST_KERNEL:
            return None
        if any(stage.norm.momentum is None for stage in stages):  # a cumulative average needs its count on the host
            return None
        state = ModuleState([*stages[0], *stages[1]])
        snapshot = _snapshots[layer] = Snapshot(*stages, state, Watch(list(layer.modules())))
    filters = snapshot.state.parameters[0]
    return snapshot if (filters.device, len(filters)) == (x.device, x.size(1)) else None


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _grid(device: torch.device, channels: int, lanes: int, jobs: int, kind: str) -> tuple[int, int]:
    """Blocks of channels, and the programs for each. Those get equal numbers of jobs, as far as possible."""
    blocks = cdiv(channels, lanes)
    rounds = cdiv(jobs * blocks, PROGRAMS[kind] * multiprocessors(device))
    return blocks, cdiv(jobs, rounds)


def _tiles(matrix: Tensor) -> tuple[int, int]:
    rows, channels = matrix.shape
    return _grid(matrix.device, channels, TILE["COLUMNS"], cdiv(rows, TILE["ROWS"]), "tiles")


def _new_table(norm: nn.BatchNorm2d, weight: Tensor) -> Tensor:
    table = weight.new_empty((batchnorm.TABLE_ROWS, len(weight)))
    if not norm.training:
        table[batchnorm.PIVOT.value] = norm.running_mean  # type: ignore[assignment]
    return table


def _fill_table(table: Tensor, parts: Tensor, rows: int, norm: nn.BatchNorm2d, parameters: Parameters) -> None:
    channels = table.size(1)
    batchnorm.forward[(cdiv(channels, NORM_COLUMNS),)](
        table, parts, len(parts), rows, parameters.norm_weight, parameters.norm_bias,
        norm.running_mean, norm.running_var, norm.num_batches_tracked, float(norm.eps), float(norm.momentum or 0),
        FROM_BATCH=norm.training, C=channels, COLUMNS=NORM_COLUMNS,
    )  # fmt: skip


def _activation_backward(
    grad: Tensor, z: Tensor, table: Tensor, moments: Tensor, from_batch: bool, fused: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of z, of the convolution's bias, and of the BatchNorm's weight and bias."""
    rows, channels = z.shape
    grid, grad_weight, grad_bias = _tiles(z), table.new_empty(channels), table.new_empty(channels)
    batchnorm.backward[(cdiv(channels, NORM_COLUMNS),)](
        table, moments, len(moments), rows, grad_weight, grad_bias, from_batch, channels, NORM_COLUMNS
    )
    grad_z, parts = torch.empty_like(z), table.new_empty((grid[1], channels))
    activation.backward[grid](grad, z, grad_z, table, parts, rows, fused, channels, **TILE)
    return grad_z, parts.sum(0), grad_weight, grad_bias


class _Layer(torch.autograd.Function):
    """Names that end in 1 are of the depthwise stage, and in 2 of the pointwise one. z1, a1 and z2 are (rows, C)."""

    @staticmethod
    def forward(
        ctx: Any, layer: Layer, snapshot: Snapshot, keep: bool, skip: Tensor | None, x: Tensor, *parameters: Tensor
    ) -> Tensor:
        stage1, stage2 = Parameters(*parameters[:4]), Parameters(*parameters[4:])
        norm1, norm2 = snapshot.depthwise.norm, snapshot.pointwise.norm
        images, channels, height, width = x.shape
        rows, jobs = images * height * width, images * cdiv(width, FORWARD["STRIP"])

        grid, table1 = (
            _grid(x.device, channels, FORWARD["LANES"], jobs, "forward"),
            _new_table(norm1, stage1.norm_weight),
        )
        a1, parts = x.new_empty((rows, channels)), table1.new_empty((grid[1], 2, channels))
        z1 = torch.empty_like(a1) if keep and any(ctx.needs_input_grad) else None
        depthwise.forward[grid](
            x, stage1.conv_weight, stage1.conv_bias, z1, a1, table1, parts, height, width, jobs,
            C=channels, K=stage1.conv_weight.size(3), **FORWARD, FROM_BATCH=norm1.training, num_warps=1,
        )  # fmt: skip
        _fill_table(table1, parts, rows, norm1, stage1)

        fused_weight, fused_bias = x.new_empty((channels, channels)), x.new_empty(channels)
        fusion.forward[(channels,)](
            stage2.conv_weight, stage2.conv_bias, table1, fused_weight, fused_bias, channels, next_power_of_2(channels)
        )
        z2 = torch.nn.functional.linear(a1, fused_weight, fused_bias)

        grid, table2, out = _tiles(z2), _new_table(norm2, stage2.norm_weight), torch.empty_like(x)
        if norm2.training:
            parts, centre = table2.new_empty((grid[1], 2, channels)), height // 2 * width + width // 2
            activation.moments[grid](z2, table2, parts, rows, centre, channels, **TILE)
        _fill_table(table2, parts, rows, norm2, stage2)
        activation.forward[grid](z2, skip, out, table2, rows, channels, **TILE)

        ctx.save_for_backward(x, z1, a1, z2, fused_weight, stage1.conv_weight, stage2.conv_weight)
        ctx.tables, ctx.from_batch = (table1, table2), (norm1.training, norm2.training)
        ctx.layer, ctx.rerun, ctx.has_skip = layer, Rerun(snapshot.state, x, random=False), skip is not None
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, *matrices = ctx.saved_tensors
        if needs_autograd([grad]):
            found = ctx.rerun.gradients(lambda x: [Layer.mix(ctx.layer, x)], x, [grad])
        else:
            # A hook on saved tensors, such as offloading, may hand them back in another layout.
            grad, x = (tensor.contiguous(memory_format=torch.channels_last) for tensor in (grad, x))
            found = _backward(ctx.tables, ctx.from_batch, grad, x, *(matrix.contiguous() for matrix in matrices))
        return None, None, None, grad if ctx.has_skip else None, *found


def _backward(
    tables: tuple[Tensor, Tensor], from_batch: tuple[bool, bool], grad: Tensor,
    x: Tensor, z1: Tensor, a1: Tensor, z2: Tensor, fused_weight: Tensor, filters: Tensor, weight: Tensor,
) -> list[Tensor]:  # fmt: skip
    """The gradients of x and of the parameters."""
    (table1, table2), (from_batch1, from_batch2), (images, channels, height, width) = tables, from_batch, x.shape

    grid = _tiles(z2)
    parts = table2.new_empty((grid[1], 2, channels))
    activation.gradient_moments[grid](grad, z2, table2, parts, len(z2), channels, **TILE)
    grad_z2, grad_bias2, *grad_norm2 = _activation_backward(grad, z2, table2, parts, from_batch2, fused=False)

    if a1.dtype == torch.float32:
        grad_fused = torch.mm(grad_z2.T, a1)
    else:
        grad_fused = torch.mm(grad_z2.T, a1, out_dtype=torch.float32)
    grid = cdiv(channels, TILE["COLUMNS"]), cdiv(channels, TILE["ROWS"])
    grad_weight, parts = torch.empty_like(weight), table1.new_empty((grid[1], 2, channels))
    fusion.weight_gradient[grid](weight, table1, grad_fused, grad_bias2, grad_weight, parts, channels, **TILE)
    grad_a1 = torch.mm(grad_z2, fused_weight)
    del grad_z2
    grad_z1, grad_bias1, *grad_norm1 = _activation_backward(grad_a1, z1, table1, parts, from_batch1, fused=True)

    jobs = images * cdiv(width, BACKWARD["STRIP"])
    grid, grad_x = _grid(x.device, channels, BACKWARD["LANES"], jobs, "backward"), torch.empty_like(x)
    parts = filters.new_empty((grid[1], *filters.shape))
    depthwise.backward[grid](
        x, filters, grad_z1, grad_x, parts, height, width, jobs, channels, filters.size(3), **BACKWARD, num_warps=1
    )
    return [grad_x, parts.sum(0), grad_bias1, *grad_norm1, grad_weight, grad_bias2, *grad_norm2]
