"""Choices that depend on the machine: precision, threads and the fast path."""

import atexit
import math
import os
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedDataParallelKwargs

from timm_foldnet.errors import FoldNetError
from timm_foldnet.fast import optimize
from timm_foldnet.models.foldnet import FoldNet
from timm_foldnet.runtime.machine import cores, has_fast_bf16, local_processes, processor

PRECISIONS = {"float32": "no", "bfloat16": "bf16", "float16": "fp16"}
# Activations (images x positions x width x depth) that the plain model handles in the time that compiling takes.
_BREAK_EVEN = {("cpu", True): 1e9, ("cpu", False): 2e9, ("cuda", True): 2e11, ("cuda", False): 1e12}


def choose_precision(asked: str) -> str:
    """`auto` is the launcher's mixed precision if it has one, else bfloat16 where the hardware has it."""
    launched = {short: name for name, short in PRECISIONS.items() if short != "no"}
    default = "bfloat16" if has_fast_bf16() else "float32"
    return launched.get(os.environ.get("ACCELERATE_MIXED_PRECISION", ""), default) if asked == "auto" else asked


def start(precision: str, threads: int | None = None, trackers: list[str] | None = None) -> Accelerator:
    AcceleratorState._reset_state()  # Accelerate would keep the first precision for the whole process
    # Each rank keeps its own BatchNorm statistics between evaluations, so that a step has one exchange.
    handlers: list[Any] = [DistributedDataParallelKwargs(broadcast_buffers=False)]
    try:
        accelerator = Accelerator(
            mixed_precision=PRECISIONS[precision], log_with=trackers or None, project_dir=".", kwargs_handlers=handlers
        )
    except ValueError as error:
        raise FoldNetError(str(error)) from error
    atexit.register(accelerator.state.destroy_process_group)
    if missing := set(trackers or ()) - {str(found) for found in accelerator.log_with}:
        raise FoldNetError(f"the tracker {min(missing)} is not installed. Run pip install {min(missing)}")
    if int(os.environ.get("WORLD_SIZE", 1)) != accelerator.num_processes:
        raise FoldNetError("the processes did not join each other. On CPUs, set ACCELERATE_USE_CPU=true")
    if accelerator.device.type == "cpu" and precision == "float16":  # Accelerate would run float32 and not say so
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")
    if accelerator.device.type == "cpu" and threads is None and os.environ.get("OMP_NUM_THREADS") == "1":
        # The launchers set one thread by default, which would leave the other cores idle.
        launched = "ACCELERATE_MIXED_PRECISION" in os.environ or "LOCAL_WORLD_SIZE" in os.environ
        threads = max(1, cores() // local_processes()) if launched else None
    if threads:
        torch.set_num_threads(threads)
    torch.backends.cudnn.benchmark = True
    return accelerator


def describe(accelerator: Accelerator) -> str:
    count, device = accelerator.num_processes, accelerator.device
    if device.type == "cpu":
        threads = count * torch.get_num_threads()
        return f"{threads} thread{'s' * (threads > 1)} of {processor()}"
    return f"{count} x {torch.cuda.get_device_name(device) if device.type == 'cuda' else device.type}"


def speed_up(
    model: Any, asked: bool | None, input_size: tuple[int, ...], images: int, device: torch.device, training: bool
) -> bool:
    """Switch to the fast path if asked to or, by default, if the work outweighs compiling. Returns whether it did.

    The default ignores the compiler's cache, so that a rerun takes the same path.
    """
    if asked is None and isinstance(model, FoldNet) and model.block == "conv":
        work = images * math.prod(input_size[1:]) / model.patch_size**2 * model.num_features * len(model.blocks)
        asked = work > _BREAK_EVEN.get((device.type, training), math.inf)
    if asked:
        optimize(model)
    return bool(asked)


def guard_small_convolutions(model: torch.nn.Module) -> None:
    """Keep a convolution in float32 when its input is smaller than its kernel, as it is deep in a ResNet.

    In bfloat16 on a CPU, torch 2.14 returns uninitialised memory for that gradient, or does not return.
    Depthwise convolutions have another kernel, which is right.
    """
    for module in model.modules():
        if not isinstance(module, torch.nn.Conv2d) or 1 < module.groups == module.in_channels == module.out_channels:
            continue
        if max(module.kernel_size) > 1:
            module.forward = partial(_guarded, module)  # type: ignore[method-assign]


def _guarded(conv: torch.nn.Conv2d, x: torch.Tensor) -> torch.Tensor:
    if min(x.shape[-2:]) >= max(conv.kernel_size):
        return type(conv).forward(conv, x)
    with torch.autocast("cpu", enabled=False):
        return type(conv).forward(conv, x.float())
