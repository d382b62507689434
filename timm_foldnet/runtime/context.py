"""The Runtime: one Accelerator and the process-wide settings, for the length of a `with` block."""

import atexit
import math
import os
import random
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
from accelerate import Accelerator
from accelerate.utils import patch_environment
from torch import nn

from timm_foldnet.errors import FoldNetError
from timm_foldnet.fast import optimize, uses_cpu_kernels
from timm_foldnet.models.foldnet import FoldNet
from timm_foldnet.options import RuntimeOptions
from timm_foldnet.private import fresh_accelerate_state
from timm_foldnet.progress import silenced
from timm_foldnet.runtime import launcher, machine

_ACCELERATE_NAMES = {"float32": "no", "bfloat16": "bf16", "float16": "fp16"}
# Activations (images x positions x width x depth) above which the fast path is the default, by device and by whether
# it trains. A CPU's kernels are compiled once and then kept, so there it is enough that a few such jobs repay that.
_BREAK_EVEN = {("cpu", True): 3e8, ("cpu", False): 4e8, ("cuda", True): 2e11, ("cuda", False): 1e12}


@dataclass(frozen=True)
class Runtime:
    accelerator: Accelerator
    precision: str  # float32, bfloat16 or float16
    workers: int  # processes that decode images
    fast_path: bool | None  # None takes it where it pays
    automatic: bool  # nobody chose the precision

    @property
    def device(self) -> torch.device:
        return self.accelerator.device

    @property
    def is_main(self) -> bool:
        return self.accelerator.is_main_process

    @property
    def processes(self) -> int:
        return self.accelerator.num_processes

    def autocast(self) -> torch.autocast:
        mixed = self.precision != "float32"
        return torch.autocast(self.device.type, getattr(torch, self.precision) if mixed else None, mixed)

    def seed(self, seed: int) -> None:
        """Unlike `torch.manual_seed`, this leaves other devices' generators alone."""
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Over all processes."""
        return self.accelerator.reduce(values.to(self.device), "sum")

    def gather(self, number: float) -> torch.Tensor:
        """Each process's number, as (process,)."""
        return self.accelerator.gather(torch.tensor([number], device=self.device))

    def speed_up(self, model: nn.Module, input_size: Sequence[int], images: int, training: bool) -> bool:
        """Switch to the fast path if asked to or, by default, if the job is long enough. Returns whether it did.

        The default ignores the compiler's cache, so that a rerun takes the same path.
        """
        wanted = self.fast_path
        if wanted is None and isinstance(model, FoldNet) and not model.own_parts():
            work = images * math.prod(input_size[1:]) / model.patch_size**2 * model.num_features * len(model.blocks)
            wanted = work > _BREAK_EVEN.get((self.device.type, training), math.inf)
        if wanted:
            optimize(model)
        return bool(wanted)

    def for_training(self, model: nn.Module) -> "Runtime":
        """On a CPU that cannot compute in bfloat16, the kernels gain by storing it, and anything else slows down."""
        if not self.automatic or self.device.type != "cpu" or machine.has_fast_bf16():
            return self
        pays = machine.has_avx512() and uses_cpu_kernels(model)  # with AVX2, converting costs what it saves
        return replace(self, precision="bfloat16" if pays else "float32")

    def describe(self) -> str:
        if self.device.type == "cpu":
            threads = self.processes * torch.get_num_threads()
            return f"{threads} thread{'s' * (threads > 1)} of {machine.processor()}, {self.precision}"
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type
        return f"{self.processes} x {name}, {self.precision}"


@contextmanager
def open_runtime(
    options: RuntimeOptions | None = None,
    amp_dtype: str = "float32",
    workers: int | None = None,
    trackers: Sequence[str] = (),
) -> Iterator[Runtime]:
    """Set the process up, and put back on leaving all that was changed. `amp_dtype` may also be `auto`."""
    options = options or RuntimeOptions()
    launcher.refuse_sharding()
    chosen = _launcher_precision() if amp_dtype == "auto" else amp_dtype
    precision = chosen or ("bfloat16" if machine.has_fast_bf16() else "float32")
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(random.setstate, random.getstate())
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        stack.enter_context(patch_environment(**launcher.missing_environment()))
        stack.enter_context(fresh_accelerate_state())
        stack.enter_context(_explaining_failures())
        accelerator = _accelerator(precision, trackers)
        device = accelerator.device
        devices = [] if device.type == "cpu" else [device.index or 0]
        stack.enter_context(torch.random.fork_rng(devices, device_type=device.type))
        stack.enter_context(torch.inference_mode(False))  # which also turns gradients on
        stack.enter_context(silenced(bool(options.quiet) or not accelerator.is_local_main_process))
        torch.set_num_threads(options.threads or _default_threads(device))
        torch.backends.cudnn.benchmark = True
        workers = machine.default_workers() if workers is None else workers
        yield Runtime(accelerator, precision, workers, options.optimize, automatic=chosen is None)


def _launcher_precision() -> str | None:
    """The one that the launcher's user chose, if any."""
    chosen = launcher.mixed_precision()
    if chosen is None:
        return None
    for name, short in _ACCELERATE_NAMES.items():
        if short == chosen:
            return name
    raise FoldNetError(f"the precision {chosen} is not supported. Launch with --mixed_precision no, bf16 or fp16")


def _default_threads(device: torch.device) -> int:
    """The launchers set one thread by default, which would leave the other cores idle."""
    if device.type == "cpu" and launcher.is_launched() and os.environ.get("OMP_NUM_THREADS") == "1":
        return max(1, machine.cores() // machine.local_processes())
    return torch.get_num_threads()


def _accelerator(precision: str, trackers: Sequence[str]) -> Accelerator:
    joined_before = torch.distributed.is_available() and torch.distributed.is_initialized()
    try:
        accelerator = Accelerator(
            cpu=not torch.accelerator.is_available(),  # only then does Accelerate join the processes of a CPU run
            mixed_precision=_ACCELERATE_NAMES[precision],
            log_with=list(trackers) or None,
            project_dir=".",
        )
    except ValueError as error:
        raise FoldNetError(str(error)) from error
    if accelerator.num_processes > 1 and not joined_before:  # the group stays for later calls
        atexit.register(torch.distributed.destroy_process_group)
    if missing := set(trackers) - {"all", *map(str, accelerator.log_with)}:
        raise FoldNetError(f"the tracker {min(missing)} is not installed. Run pip install {min(missing)}")
    if launcher.process_count() != accelerator.num_processes:
        raise FoldNetError("the processes did not join each other. Start them with accelerate launch or torchrun")
    if accelerator.device.type == "cpu" and precision == "float16":  # Accelerate would run float32 and not say so
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")
    return accelerator


@contextmanager
def _explaining_failures() -> Iterator[None]:
    """PyTorch gives these failures no type of their own on a CPU."""
    try:
        yield
    except FoldNetError:
        raise
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.distributed.DistError) or re.search("gloo|DataLoader worker", str(error)):
            raise FoldNetError("lost contact with another process. Run the same command to resume") from error
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            raise FoldNetError("out of memory. Lower --batch-size; in training, raise --grad-accum-steps") from error
        raise
