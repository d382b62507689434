"""The launcher that started this process, and what its user asked of it.

The environment does not tell: `accelerate launch` exports `no` as the precision whether or not that was typed, and on
CPUs it exports no rank for each machine. So its command line and config file are read again.
"""

import os
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from timm_foldnet.errors import FoldNetError

_SHARDING = {"FSDP": "FSDP", "DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}
_ACCELERATE = ("accelerate", "accelerate-launch", "accelerate.commands.launch", "accelerate.commands.accelerate_cli")
_TORCHRUN = ("torchrun", "torch.distributed.run")


def is_launched() -> bool:
    return "ACCELERATE_MIXED_PRECISION" in os.environ or "LOCAL_WORLD_SIZE" in os.environ


@cache
def _find() -> tuple[psutil.Process | None, list[str] | None]:
    """The launcher's process and, if it is Accelerate's, its arguments."""
    for process in psutil.Process().parents() if is_launched() else []:
        try:
            words = process.cmdline()
        except psutil.Error:
            continue
        for index, word in enumerate(words[:4]):
            program, rest = Path(word).name.removesuffix(".exe"), words[index + 1 :]
            if program in _TORCHRUN:
                return process, None
            if program in _ACCELERATE:
                return process, rest[1:] if rest[:1] == ["launch"] else rest
    return None, None


def has_ended() -> bool:
    """Whether the launcher was killed, and left this process behind."""
    process, _ = _find()
    try:
        return process is not None and (not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True


@cache
def _asked() -> dict[str, Any] | None:
    """The settings that `accelerate launch` was given as flags or in its config file. None without that launcher."""
    _, words = _find()
    if words is None:
        return None
    from accelerate.commands.config import default_config_file, load_config_from_file
    from accelerate.commands.launch import launch_command_parser

    flags = vars(launch_command_parser().parse_args(words))
    has_config = flags["config_file"] or (Path(default_config_file).is_file() and not flags["cpu"])
    config = vars(load_config_from_file(flags["config_file"])) if has_config else {}
    return config | {name: value for name, value in flags.items() if value is not None}


def mixed_precision() -> str | None:
    """In Accelerate's words, or None if the user chose none."""
    asked = _asked()
    return os.environ.get("ACCELERATE_MIXED_PRECISION") if asked is None else asked.get("mixed_precision")


def missing_environment() -> dict[str, str]:
    """What makes one process on each of several machines join the others, where the launcher left that out."""
    asked = _asked() or {}
    if asked.get("num_machines", 1) < 2 or "WORLD_SIZE" in os.environ or asked.get("mpirun_hostfile"):
        return {}
    ranks = {"WORLD_SIZE": asked["num_machines"], "RANK": asked.get("machine_rank", 0)}
    return {name: str(value) for name, value in ranks.items()} | {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}


def is_first_process() -> bool:
    """For printing once under a launcher, where no Runtime is at hand."""
    return (os.environ | missing_environment()).get("RANK", "0") == "0"


def process_count() -> int:
    return int((os.environ | missing_environment()).get("WORLD_SIZE", 1))


def refuse_sharding() -> None:
    """Checkpoints and scores are made from whole weights on each process."""
    for variable, name in _SHARDING.items():
        if os.environ.get(f"ACCELERATE_USE_{variable}", "").lower() == "true":
            raise FoldNetError(
                f"{name} is not supported. Launch with --multi_gpu, and add --grad-checkpointing to save memory"
            )
