"""The CPU kernels as differentiable operations on tensors. Callers check `supports` first."""

import ctypes
import platform
import threading
from functools import lru_cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from timm_foldnet.fast import activation, depthwise, folding
from timm_foldnet.fast.channels import Norm
from timm_foldnet.fast.simd import LANES

_LIKE = {torch.float32: np.float32(0), torch.bfloat16: np.int16(0)}
_NHWC, _FLOAT, _PLAIN = torch.channels_last, torch.float32, (nn.Parameter, Tensor)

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


def working_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype


def supports(x: Tensor, width: int, *vectors: Any) -> bool:
    """Whether the kernels can take `x`, with `width` channels and these per-channel parameters.

    The kernels read raw memory, so whatever they assume is checked here. The rest takes the plain path.
    """
    if type(x) is not Tensor or x.dim() != 4 or x.dtype not in _LIKE or working_dtype(x) not in _LIKE:
        return False
    if width < LANES or x.numel() <= x.shape[1]:  # BatchNorm refuses a single pixel in training
        return False
    for v in vectors:
        if type(v) not in _PLAIN or not (v.dtype is _FLOAT and v.is_cpu and v.is_contiguous() and v.size(0) == width):
            return False
    return working_dtype(x) == torch.float32 or torch.is_autocast_enabled("cpu")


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
        buffers["num_batches_tracked"].add_(1)
        momentum = 1 / int(buffers["num_batches_tracked"]) if momentum is None else momentum
    mean, var = buffers["running_mean"], buffers["running_var"]
    addresses = weight.data_ptr(), bias.data_ptr(), mean.data_ptr(), var.data_ptr()
    return *addresses, float(norm.eps), float(momentum or 0), norm.training


def _dense(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x if x.dtype == dtype else x.to(dtype, memory_format=_NHWC)).contiguous(memory_format=_NHWC)


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def mix(x: Tensor, norm: nn.BatchNorm2d, *parameters: Tensor) -> Tensor:
    """pointwise(norm(gelu(depthwise(x)))), given the weight and bias of each of the three in that order of use."""
    x = _dense(x, working_dtype(x))
    if norm.training or _needs_gradient(x, *parameters):
        return _Mix.apply(x, norm, *parameters)
    filters, bias, norm_weight, norm_bias, point_weight, point_bias = parameters
    out, taps = torch.empty_like(x), (0,) * filters.shape[-1]
    addresses = x.data_ptr(), filters.data_ptr(), bias.data_ptr(), _norm(norm, norm_weight, norm_bias), out.data_ptr()
    depthwise.infer(_LIKE[x.dtype], _tasks(), tuple(x.shape), taps, *addresses)
    return torch.conv2d(out, point_weight, point_bias)


def activate(z: Tensor, skip: Tensor | None, norm: nn.BatchNorm2d, weight: Tensor, bias: Tensor) -> Tensor:
    """norm(gelu(z)) + skip, where `skip` has the shape and dtype of `z`."""
    z, skip = _dense(z, z.dtype), None if skip is None else _dense(skip, z.dtype)
    if norm.training or _needs_gradient(z, skip, weight, bias):
        return _Activate.apply(z, skip, norm, weight, bias)
    _tasks()
    out, width = torch.empty_like(z), z.shape[1]
    addresses = z.data_ptr(), 0 if skip is None else skip.data_ptr(), out.data_ptr()
    activation.infer(_LIKE[z.dtype], z.numel() // width, width, *addresses, _norm(norm, weight, bias))
    return out


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: nn.BatchNorm2d, *parameters: Tensor) -> Tensor:
        filters, bias, norm_weight, norm_bias, point_weight, point_bias = parameters
        like, stored, slopes = _LIKE[x.dtype], torch.empty_like(x), torch.empty_like(x)
        ctx.taps, ctx.from_batch = (0,) * filters.shape[-1], norm.training
        inputs = x.data_ptr(), filters.data_ptr(), bias.data_ptr(), _norm(norm, norm_weight, norm_bias)
        ctx.table = depthwise.forward(
            like, _tasks(), tuple(x.shape), ctx.taps, *inputs, stored.data_ptr(), slopes.data_ptr()
        )
        weight, shift = x.new_empty(point_weight.shape), x.new_empty(point_bias.shape)
        folding.forward(
            like, point_weight.data_ptr(), point_bias.data_ptr(), ctx.table, weight.data_ptr(), shift.data_ptr()
        )
        ctx.save_for_backward(x, stored, slopes, weight, filters, point_weight)
        # As a convolution the product goes to oneDNN, which is twice as fast as MKL's on AMD processors.
        return torch.conv2d(stored, weight, shift)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *images, weight, filters, point_weight = ctx.saved_tensors
        x, stored, slopes = (_dense(image, weight.dtype) for image in images)
        filters, point_weight, width = filters.contiguous(), point_weight.contiguous(), x.shape[1]
        grad, grad_weight, grad_bias = torch.ops.aten.convolution_backward.default(
            grad, stored, weight, [width], [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [True, True, True]
        )
        grad, grad_weight, grad_bias = _dense(grad, x.dtype), grad_weight.float().contiguous(), grad_bias.float()
        sums = folding.backward(point_weight.data_ptr(), ctx.table, grad_weight.data_ptr(), grad_bias.data_ptr())
        grad_x = torch.empty_like(x)
        grads = torch.empty_like(filters), *(torch.empty_like(grad_bias) for _ in range(3))
        depthwise.backward(
            _LIKE[x.dtype],
            _tasks(),
            tuple(x.shape),
            ctx.taps,
            tuple(tensor.data_ptr() for tensor in (x, stored, slopes, grad, grad_x)),
            filters.data_ptr(),
            ctx.table,
            sums,
            ctx.from_batch,
            tuple(tensor.data_ptr() for tensor in grads),
        )
        return grad_x, None, *grads, grad_weight, grad_bias


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, skip: Tensor | None, norm: nn.BatchNorm2d, weight: Tensor, bias: Tensor) -> Tensor:
        _tasks()
        out, stored, slopes, width = torch.empty_like(z), torch.empty_like(z), torch.empty_like(z), z.shape[1]
        addresses = (0 if tensor is None else tensor.data_ptr() for tensor in (z, skip, out, stored, slopes))
        ctx.table = activation.forward(_LIKE[z.dtype], z.numel() // width, width, *addresses, _norm(norm, weight, bias))
        ctx.from_batch = norm.training
        ctx.save_for_backward(stored, slopes)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        stored, slopes = (_dense(image, image.dtype) for image in ctx.saved_tensors)
        grad, width = _dense(grad, stored.dtype), stored.shape[1]
        grads = torch.empty_like(stored), *(stored.new_empty(width, dtype=torch.float32) for _ in range(2))
        activation.backward(
            _LIKE[stored.dtype],
            stored.numel() // width,
            *(tensor.data_ptr() for tensor in (grad, stored, slopes)),
            ctx.table,
            ctx.from_batch,
            *(tensor.data_ptr() for tensor in grads),
        )
        return grads[0], grad if ctx.needs_input_grad[1] else None, None, grads[1], grads[2]
