"""The GPU kernels as one differentiable layer. Callers check `supports` first."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from timm_foldnet.fast.gpu import channels, depthwise
from timm_foldnet.fast.tensors import dense, readable, working_dtype

_NHWC, _FLOAT = torch.channels_last, torch.float32
LARGEST_KERNEL = 7  # a larger filter does not fit the registers
# Measured on an H100. A kernel loops over its work, and PROGRAMS is how many share it.
TILE = {"ROWS": 8, "COLUMNS": 128}
FORWARD, BACKWARD = {"STRIP": 8, "LANES": 32}, {"STRIP": 4, "LANES": 64}
PROGRAMS = {"tiles": 2112, "forward": 8448, "backward": 1056}


def supports(x: Tensor, norms: tuple[nn.BatchNorm2d, ...], *vectors: Any) -> bool:
    """Whether the kernels can take `x` with these parameters, the filters first. The rest takes the plain path."""
    if not readable(x, (_FLOAT, torch.bfloat16, torch.float16), vectors):
        return False
    if any(norm.momentum is None for norm in norms):  # a cumulative average needs its count on the host
        return False
    small = x.numel() < 2**30 * min(len(x), x.size(1))  # offsets inside an image, and rows, are 32 bits wide
    return small and 3 <= vectors[0].size(-1) <= LARGEST_KERNEL


def layer(x: Tensor, skip: Tensor | None, norms: tuple[nn.BatchNorm2d, nn.BatchNorm2d], *parameters: Tensor) -> Tensor:
    """F(x) + skip, given the weight and bias of each of F's four parts in their order of use."""
    x = dense(x, working_dtype(x))
    skip = None if skip is None else dense(skip, x.dtype)
    with torch.cuda.device_of(x):
        return _Layer.apply(x, skip, norms, torch.is_grad_enabled(), *parameters)


def _grid(width: int, lanes: int, jobs: int, kind: str) -> tuple[int, int]:
    """Blocks of channels, and the programs for each. Those get equal numbers of jobs, as far as possible."""
    blocks = -(-width // lanes)
    rounds = -(-jobs * blocks // PROGRAMS[kind])
    return blocks, -(-jobs // rounds)


def _tiles(rows: int, width: int) -> tuple[int, int]:
    return _grid(width, TILE["COLUMNS"], -(-rows // TILE["ROWS"]), "tiles")


def _table(norm: Any, weight: Tensor) -> Tensor:
    table = weight.new_empty((channels.TABLE_ROWS, len(weight)))
    if not norm.training:
        table[channels.PIVOT.value] = norm.running_mean
    return table


def _normalise(table: Tensor, parts: Tensor, rows: int, norm: Any, weight: Tensor, bias: Tensor) -> None:
    buffers, width = norm._buffers, table.size(1)
    state = buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
    settings = float(norm.eps), float(norm.momentum), norm.training, width, 8
    channels.normalise[(-(-width // 8),)](table, parts, parts.size(0), rows, weight, bias, *state, *settings)


def _activate_backward(
    grad: Tensor, z: Tensor, table: Tensor, moments: Tensor, from_batch: bool, folded: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of z (as a matrix), of the bias in z, and of the BatchNorm's weight and bias."""
    rows, width = z.shape
    grid, grad_weight, grad_bias = _tiles(rows, width), table.new_empty(width), table.new_empty(width)
    sums = table, moments, moments.size(0), rows, grad_weight, grad_bias
    channels.normalise_backward[(-(-width // 8),)](*sums, from_batch, width, 8)
    grad_z, parts = torch.empty_like(z), table.new_empty((grid[1], width))
    channels.activate_backward[grid](grad, z, grad_z, table, parts, rows, folded, width, **TILE)
    return grad_z, parts.sum(0), grad_weight, grad_bias


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, skip: Tensor | None, norms: Any, keep: bool, *parameters: Tensor) -> Tensor:
        filters, bias, weight1, bias1, point_weight, point_bias, weight2, bias2 = parameters
        images, width, height, columns = x.shape
        rows, ctx.from_batch = images * height * columns, (norms[0].training, norms[1].training)

        jobs = images * -(-columns // FORWARD["STRIP"])
        grid, table1 = _grid(width, FORWARD["LANES"], jobs, "forward"), _table(norms[0], weight1)
        a, parts = x.new_empty((rows, width)), table1.new_empty((grid[1], 2, width))
        z1 = torch.empty_like(a) if keep and any(ctx.needs_input_grad) else None
        sizes = height, columns, jobs, width, filters.size(3)
        depthwise.forward[grid](
            x, filters, bias, z1, a, table1, parts, *sizes, **FORWARD, FROM_BATCH=norms[0].training, num_warps=1
        )
        _normalise(table1, parts, rows, norms[0], weight1, bias1)

        weight, shift = x.new_empty((width, width)), x.new_empty(width)
        channels.fold[(width,)](point_weight, point_bias, table1, weight, shift, width, 1 << (width - 1).bit_length())
        z2 = torch.nn.functional.linear(a, weight, shift)

        grid, table2, out = _tiles(rows, width), _table(norms[1], weight2), torch.empty_like(x)
        if norms[1].training:
            parts = table2.new_empty((grid[1], 2, width))
            channels.moments[grid](z2, table2, parts, rows, height // 2 * columns + columns // 2, width, **TILE)
        _normalise(table2, parts, rows, norms[1], weight2, bias2)
        channels.activate[grid](z2, skip, out, table2, rows, width, **TILE)
        ctx.save_for_backward(x, z1, a, z2, weight, filters, point_weight)
        ctx.tables = table1, table2
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # A hook on saved tensors, such as offloading, may hand them back in another layout.
        x, *matrices = ctx.saved_tensors
        grad, x = grad.contiguous(memory_format=_NHWC), x.contiguous(memory_format=_NHWC)
        z1, a, z2, weight, filters, point_weight = (matrix.contiguous() for matrix in matrices)
        (table1, table2), (rows, width), (images, _, height, columns) = ctx.tables, a.shape, x.shape

        grid = _tiles(rows, width)
        parts = table2.new_empty((grid[1], 2, width))
        channels.gradient_moments[grid](grad, z2, table2, parts, rows, width, **TILE)
        grad_z, point_bias, weight2, bias2 = _activate_backward(grad, z2, table2, parts, ctx.from_batch[1], False)

        folded = torch.mm(grad_z.T, a) if a.dtype is _FLOAT else torch.mm(grad_z.T, a, out_dtype=_FLOAT)
        grid = -(-width // TILE["COLUMNS"]), -(-width // TILE["ROWS"])
        grad_weight, parts = torch.empty_like(point_weight), table1.new_empty((grid[1], 2, width))
        channels.fold_backward[grid](point_weight, table1, folded, point_bias, grad_weight, parts, width, **TILE)
        grad_a = torch.mm(grad_z, weight)
        grad_z, bias, weight1, bias1 = _activate_backward(grad_a, z1, table1, parts, ctx.from_batch[0], True)

        jobs = images * -(-columns // BACKWARD["STRIP"])
        grid, grad_x = _grid(width, BACKWARD["LANES"], jobs, "backward"), torch.empty_like(x)
        parts, sizes = filters.new_empty((grid[1], *filters.shape)), (height, columns, jobs, width, filters.size(3))
        depthwise.backward[grid](x, filters, grad_z, grad_x, parts, *sizes, **BACKWARD, num_warps=1)
        grads = parts.sum(0), bias, weight1, bias1, grad_weight, point_bias, weight2, bias2
        return grad_x, grad if ctx.needs_input_grad[1] else None, None, None, *grads
