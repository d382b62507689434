"""Whether a batch fits the device's memory."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from timm_foldnet.models.recompute import PreservedBuffers
from timm_foldnet.runtime.context import Runtime
from timm_foldnet.runtime.machine import local_processes


def activation_bytes(model: torch.nn.Module, images: torch.Tensor) -> int:
    """The memory that a forward pass over `images` keeps for its backward pass."""
    sizes: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with PreservedBuffers(model), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(images)
    return sum(sizes.values())


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free, process = psutil.virtual_memory().available // local_processes(), psutil.Process()
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):  # a container's
        with suppress(OSError, ValueError):
            free = min(free, int(Path(limit).read_text()) // local_processes() - process.memory_info().rss)
    if hasattr(psutil, "RLIMIT_AS") and (limit_bytes := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        free = min(free, limit_bytes - process.memory_info().vms)
    return free


def batch_fits(model: torch.nn.Module, input_size: tuple[int, ...], batch: int, runtime: Runtime) -> bool:
    """Estimated from the activations of two and of four images, leaving room for the optimizer and for slack."""
    with runtime.autocast():
        two, four = (activation_bytes(model, torch.zeros(n, *input_size, device=runtime.device)) for n in (2, 4))
    weights = sum(p.nbytes for p in model.parameters())
    return (four - two) / 2 * batch + 6 * weights < 0.7 * free_bytes(runtime.device)
