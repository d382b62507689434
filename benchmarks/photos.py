"""A user's own files: how commands scale with the number of files, and `predict`'s speed."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.harness import MODEL, ROOT, ratio, timed
from benchmarks.reading import phone_photo
from timm_foldnet.data.listing import image_files, subfolders

FOLDNET = ["-m", "foldnet_launcher"]
PHONE_PHOTOS = 600


def link_subset(tiny_imagenet: Path, folder: Path, classes: slice, images: slice) -> Path:
    for source in subfolders(tiny_imagenet / "train")[classes]:
        (folder / source.name).mkdir(parents=True)
        for file in list(image_files(source))[images]:
            (folder / source.name / Path(file).name).symlink_to(file)
    return folder


def watched(command: list[Any], **env: str) -> dict[str, float]:
    """Wall time, and the peak of the main process's memory without files that it has only mapped."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen(
        [sys.executable, *map(str, command)], cwd=ROOT, env=os.environ | env, stdout=subprocess.DEVNULL
    )
    while process.poll() is None:
        with suppress(psutil.Error):
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
        time.sleep(0.05)
    if process.returncode:
        raise RuntimeError(f"{command} failed")
    return {"seconds": time.perf_counter() - started, "mib": peak / 2**20}


def scaling(tiny_imagenet: Path, work: Path) -> list[dict[str, Any]]:
    """Each command starts with an empty cache of pixels, and with its kernels compiled. Fine-tuning is one epoch."""
    rows = []
    for count in (1000, 100_000):
        data, run = (
            link_subset(tiny_imagenet, work / str(count), slice(None), slice(count // 200)),
            work / f"run{count}",
        )
        commands: dict[str, list[Any]] = {
            "fine-tune": ["train", "--pretrained", "--data", data, "--epochs", 1, "--output", run],
            "eval": ["eval", "--model", run, "--data", data, "--split", "train"],
            "predict": ["predict", data, "--model", run, "--output", work / "predictions.csv"],
        }
        for name, command in commands.items():
            measured = watched([*FOLDNET, *command, "--optimize"], FOLDNET_CACHE=str(work / f"cache-{name}"))
            rows.append({"command": name, "files": count, **measured})
    return rows


def against_timm(tiny_imagenet: Path, work: Path, script: Path) -> list[dict[str, Any]]:
    small, large = link_subset(tiny_imagenet, work / "small", slice(None), slice(50)), work / "large"
    large.mkdir()
    (work / "photo.jpg").write_bytes(phone_photo())
    for index in range(PHONE_PHOTOS):
        os.link(work / "photo.jpg", large / f"{index}.jpg")
    cases = {"10,000 of 64 by 64 pixels": small, f"{PHONE_PHOTOS} of 12 megapixels": large}
    return [{"files": files, **_race_predict(data, work, script)} for files, data in cases.items()]


def _race_predict(data: Path, work: Path, script: Path) -> dict[str, Any]:
    # The script has no flag for importing a plugin.
    shim = f"import runpy, timm_foldnet; runpy.run_path({str(script)!r}, run_name='__main__')"
    flags = f"--model {MODEL} --pretrained --device cpu --channels-last --batch-size 64 --workers 2 --label-type none"
    results = "--results-dir", work, "--results-file", "timm", "--results-format", "csv", "--no-console-results"
    commands: dict[str, list[Any]] = {
        "ours": [*FOLDNET, "predict", data, "--model", MODEL, "--output", work / "ours.csv"],
        "timm": ["-c", shim, "--data-dir", data, *flags.split(), *results],
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(3):
        for name, command in commands.items():
            times[name].append(timed(command))
    return {"seconds": times, "speedup": ratio(times["timm"], times["ours"]), "flags": flags}
