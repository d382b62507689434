"""Facts about the machine, and about the processes that a launcher started on it."""

import os
import platform

import psutil
import torch


def has_fast_bf16() -> bool:
    if torch.cuda.is_available() and os.environ.get("ACCELERATE_USE_CPU", "").lower() != "true":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16")) and not torch.backends.mps.is_available()


def has_avx512() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_f"))


def processor() -> str:
    name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def default_workers() -> int:
    return min(8, max(1, cores() // local_processes()))
