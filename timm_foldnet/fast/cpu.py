"""The CPU kernels as differentiable operations on tensors. Callers check `supports` first."""

import ctypes
import math
import platform
import threading
from functools import lru_cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from timm_foldnet.fast import activation, depthwise, folding, streams
from timm_foldnet.fast.channels import Norm
from timm_foldnet.fast.simd import LANES
from timm_foldnet.fast.tensors import dense, readable, working_dtype

_LIKE = {torch.float32: np.float32(0), torch.bfloat16: np.int16(0)}
_NHWC, _FLOAT = torch.channels_last, torch.float32

# Share PyTorch's OpenMP threads: a second pool would spin against the first.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
_threads = torch.get_num_threads()
numba.get_num_threads()  # starts Numba's threading layer, which resets the thread count that PyTorch shares
torch.set_num_threads(_threads)
if platform.libc_ver()[0] == "glibc":
    # Keep freed activations in the allocator. Otherwise every step returns them to the system and faults them in again.
    _M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
    ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def supports(x: Tensor, norms: tuple[nn.BatchNorm2d, ...], *vectors: Any) -> bool:
    """Whether the kernels can take `x` with these per-channel parameters. The rest takes the plain path."""
    return readable(x, _LIKE, vectors) and x.size(1) >= LANES


def _tasks() -> int:
    """Give Numba PyTorch's number of threads, and return it."""
    return _set_threads(threading.get_ident(), torch.get_num_threads())


@lru_cache(maxsize=1)
def _set_threads(caller: int, wanted: int) -> int:
    """Numba keeps a count for each calling thread."""
    numba.set_num_threads(min(wanted, numba.config.NUMBA_NUM_THREADS))
    return numba.get_num_threads()


def _norm(norm: nn.BatchNorm2d, weight: Tensor, bias: Tensor) -> Norm:
    buffers: Any = norm._buffers
    momentum = norm.momentum
    if norm.training:
        batches = buffers["num_batches_tracked"].numpy()
        batches += 1
        momentum = 1 / batches if momentum is None else momentum
    mean, var = buffers["running_mean"], buffers["running_var"]
    addresses = weight.data_ptr(), bias.data_ptr(), mean.data_ptr(), var.data_ptr()
    return *addresses, float(norm.eps), float(momentum or 0), norm.training


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def activate(z: Tensor, norm: nn.BatchNorm2d, weight: Tensor, bias: Tensor) -> Tensor:
    """norm(gelu(z))."""
    _tasks()
    z = dense(z, z.dtype)
    if norm.training or _needs_gradient(z, weight, bias):
        return _Activate.apply(z, norm, weight, bias)
    return _activate_frozen(z, None, _norm(norm, weight, bias))


def layer(x: Tensor, skip: Tensor | None, norms: tuple[nn.BatchNorm2d, nn.BatchNorm2d], *parameters: Tensor) -> Tensor:
    """F(x) + skip, given the weight and bias of each of F's four parts in their order of use."""
    x = dense(x, working_dtype(x))
    skip = None if skip is None else dense(skip, x.dtype)
    if norms[0].training or norms[1].training or _needs_gradient(x, skip, *parameters):
        return _Layer.apply(x, skip, norms, *parameters)
    filters, bias, weight1, bias1, point_weight, point_bias, weight2, bias2 = parameters
    mixed, taps = torch.empty_like(x), (0,) * filters.size(3)
    addresses = x.data_ptr(), filters.data_ptr(), bias.data_ptr(), _norm(norms[0], weight1, bias1), mixed.data_ptr()
    depthwise.infer(_LIKE[x.dtype], _tasks(), tuple(x.shape), taps, *addresses)
    z = torch.conv2d(mixed, point_weight, point_bias)
    # A last block of channels that overlaps the one before would read what that has written.
    return _activate_frozen(z, skip, _norm(norms[1], weight2, bias2), in_place=z.size(1) % LANES == 0)


def add_rounded(stream: Tensor, term: Tensor, step: float) -> tuple[Tensor, Tensor]:
    """`models.recompute.add_rounded` in one pass."""
    _tasks()
    term, stream = dense(term, term.dtype), dense(stream, _FLOAT)
    out = torch.empty_like(stream)
    addresses = stream.data_ptr(), term.data_ptr(), out.data_ptr()
    return out, torch.from_numpy(streams.add_rounded(_LIKE[term.dtype], term.numel(), *addresses, step))


def _activate_frozen(z: Tensor, skip: Tensor | None, norm: Norm, in_place: bool = False) -> Tensor:
    z = dense(z, z.dtype)
    out, width = z if in_place else torch.empty_like(z), z.size(1)
    addresses = z.data_ptr(), 0 if skip is None else skip.data_ptr(), out.data_ptr()
    activation.infer(_LIKE[z.dtype], z.numel() // width, width, *addresses, norm)
    return out


def _activate_forward(ctx: Any, z: Tensor, skip: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and the two tensors that the backward pass needs."""
    out, stored, slopes, width = torch.empty_like(z), torch.empty_like(z), torch.empty_like(z), z.size(1)
    addresses = (
        z.data_ptr(),
        0 if skip is None else skip.data_ptr(),
        out.data_ptr(),
        stored.data_ptr(),
        slopes.data_ptr(),
    )
    ctx.last_norm = activation.forward(_LIKE[z.dtype], z.numel() // width, width, *addresses, norm), norm[6]
    return out, stored, slopes


def _activate_backward(ctx: Any, grad: Tensor, stored: Tensor, slopes: Tensor, vectors: Tensor) -> Tensor:
    """The gradient of z. The first rows of `vectors` get its sum over pixels, and the BatchNorm's gradients."""
    grad_z, like, rows = torch.empty_like(stored), _LIKE[stored.dtype], stored.numel() // stored.size(1)
    addresses = grad.data_ptr(), stored.data_ptr(), slopes.data_ptr()
    activation.backward(like, rows, *addresses, *ctx.last_norm, grad_z.data_ptr(), vectors.numpy())
    return grad_z


def _pointwise_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of a 1x1 convolution's input and, in float32, of its weight."""
    if grad.dtype is _FLOAT:  # as a convolution it goes to oneDNN, which is twice as fast as MKL on AMD processors
        settings = None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [True, True, False]
        grad_x, grad_weight, _ = torch.ops.aten.convolution_backward.default(grad, x, weight, *settings)
        return dense(grad_x, _FLOAT), grad_weight.contiguous()
    width = x.size(1)
    rows = x.numel() // width
    parts = math.gcd(rows, _tasks())  # one product a thread is faster than one product shared
    shape, strides = (parts, rows // parts, width), (rows // parts * width, width, 1)
    grads, inputs = grad.as_strided(shape, strides), x.as_strided(shape, strides)
    grad_weight = torch.bmm(grads.mT, inputs).sum(0, dtype=_FLOAT).view(weight.shape)
    return torch.matmul(grads, weight.view(width, width)), grad_weight


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, norm: nn.BatchNorm2d, weight: Tensor, bias: Tensor) -> Tensor:
        out, *kept = _activate_forward(ctx, z, None, _norm(norm, weight, bias))
        ctx.save_for_backward(*kept)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        stored, slopes = (dense(image, image.dtype) for image in ctx.saved_tensors)
        vectors = stored.new_empty((3, stored.size(1)), dtype=_FLOAT)
        return _activate_backward(ctx, dense(grad, stored.dtype), stored, slopes, vectors), None, *vectors[1:]


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, skip: Tensor | None, norms: Any, *parameters: Tensor) -> Tensor:
        filters, bias, weight1, bias1, point_weight, point_bias, weight2, bias2 = parameters
        like, stored, slopes = _LIKE[x.dtype], torch.empty_like(x), torch.empty_like(x)
        ctx.sizes, ctx.from_batch = (tuple(x.shape), (0,) * filters.size(3)), norms[0].training
        inputs = x.data_ptr(), filters.data_ptr(), bias.data_ptr(), _norm(norms[0], weight1, bias1)
        ctx.table = depthwise.forward(like, _tasks(), *ctx.sizes, *inputs, stored.data_ptr(), slopes.data_ptr())
        weight, shift = x.new_empty(point_weight.shape), x.new_empty(point_bias.shape)
        originals = point_weight.data_ptr(), point_bias.data_ptr()
        folding.forward(like, *originals, ctx.table, weight.data_ptr(), shift.data_ptr())
        z = dense(torch.conv2d(stored, weight, shift), x.dtype)
        out, *kept = _activate_forward(ctx, z, skip, _norm(norms[1], weight2, bias2))
        ctx.save_for_backward(x, stored, slopes, *kept, weight, filters, point_weight)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *images, weight, filters, point_weight = ctx.saved_tensors
        # A hook on saved tensors, such as offloading, may hand them back in another layout.
        grad, x, stored, slopes, *kept = (image.contiguous(memory_format=_NHWC) for image in (grad, *images))
        filters, point_weight = filters.contiguous(), point_weight.contiguous()
        vectors = point_weight.new_empty((6, x.size(1)))
        point_bias, weight2, bias2, bias, weight1, bias1 = vectors.unbind()  # each is that parameter's gradient
        grad_mixed, grad_weight = _pointwise_backward(
            _activate_backward(ctx, grad, kept[0], kept[1], vectors), stored, weight
        )
        sums = folding.backward(point_weight.data_ptr(), ctx.table, grad_weight.data_ptr(), point_bias.data_ptr())
        grad_x, grad_filters = torch.empty_like(x), torch.empty_like(filters)
        tensors = x.data_ptr(), stored.data_ptr(), slopes.data_ptr(), grad_mixed.data_ptr(), grad_x.data_ptr()
        results = grad_filters.data_ptr(), bias.data_ptr(), weight1.data_ptr(), bias1.data_ptr()
        statistics = ctx.table, sums, ctx.from_batch
        depthwise.backward(_LIKE[x.dtype], _tasks(), *ctx.sizes, tensors, filters.data_ptr(), *statistics, results)
        grad_skip = grad if ctx.needs_input_grad[1] else None
        return grad_x, grad_skip, None, grad_filters, bias, weight1, bias1, grad_weight, point_bias, weight2, bias2
