"""A forward pass: the fast path against OpenVINO and ONNX Runtime, and our ONNX export against the plain model's."""

import logging
import statistics
import warnings
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import onnxruntime
import torch
from torch import Tensor, nn

from benchmarks.harness import Work, milliseconds, race, ratio, seconds, threads
from benchmarks.steps import Case, compare, precisions
from timm_foldnet import FoldNet, optimize
from timm_foldnet.fast.cpu import tasks
from timm_foldnet.fast.export import fuse_batchnorms

# The kernels were tuned on the first two and on h640. Time is proportional to depth, so the others are shallow.
MODELS = (Case(64, 16), Case(256, 48), Case(96, 8, (48, 40)), Case(128, 8, (64, 64), fold=3), Case(200, 8, (28, 28)))
FLAGSHIP = Case(640, 60, (64, 64), batch=1, fold=3)
BATCHES, THREADS = (1, 64), (1, 2)
TOLERANCE = {"fp32": 1e-4, "bf16": 5e-2}  # of the largest logit


def build(case: Case) -> FoldNet:
    """A model whose BatchNorms have seen data, so that its activations have the sizes of a trained one's."""
    torch.manual_seed(0)
    model = FoldNet(case.fold, case.dim, case.depth, case.kernel, num_classes=10)
    torch.optim.swa_utils.update_bn([torch.randn(2, 3, *case.size)], model)
    return model.eval()


def export(model: nn.Module, case: Case, path: Path) -> Path:
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        example = (torch.randn(2, 3, *case.size),)
        torch.onnx.export(model, example, path, input_names=["images"], dynamic_shapes=({0: "batch"},), verbose=False)
    return path


def ours(model: FoldNet, images: Tensor, precision: str) -> Work:
    def forward() -> Tensor:
        with torch.inference_mode():
            if precision == "fp32":
                return model(images)
            with torch.autocast("cpu", torch.bfloat16):
                return model(images)

    return forward


def onnx_runtime(path: Path, images: Tensor) -> Work:
    options, feed = onnxruntime.SessionOptions(), {"images": images.numpy()}
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_free_dimension_override_by_name("batch", len(images))
    session = onnxruntime.InferenceSession(path, options)
    return lambda: session.run(None, feed)[0]


def open_vino(path: Path, images: Tensor, precision: str) -> Work:
    import openvino

    core, feed = openvino.Core(), images.numpy()
    network = core.read_model(path)
    network.reshape(list(images.shape))
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": precision.replace("fp", "f"),
        "ENABLE_CPU_PINNING": False,  # it would pin the thread that the other contenders run on
    }
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda: request.infer([feed], share_inputs=True, share_outputs=True)[0]


def python_share(forward: Work) -> float:
    """The share of a call that passes outside the kernels: checking the modules, and the head."""
    inside: list[float] = []
    run = tasks.run
    with mock.patch.object(tasks, "run", lambda *arguments: inside.append(seconds(partial(run, *arguments)))):
        whole = [seconds(forward) for _ in range(max(1, min(50, round(0.2 / seconds(forward)))))]
    return statistics.median(1 - kernels / total for kernels, total in zip(inside[1:], whole, strict=True))


def _race(case: Case, model: FoldNet, path: Path, images: Tensor, expected: Tensor, precision: str) -> dict[str, Any]:
    """One row. Every contender must give the plain model's logits for the first image."""
    contender, peers = {f"{precision} ours": ours(model, images, precision)}, {}
    peers["OpenVINO"] = open_vino(path, images, precision)
    if precision == "fp32":  # ONNX Runtime has no bfloat16 convolutions on a CPU
        peers["ONNX Runtime"] = onnx_runtime(path, images)
    row, errors = compare(case, contender, peers, case.multiply_adds), {}
    for name, work in (contender | peers).items():
        errors[name] = error = float((torch.as_tensor(work())[:1] - expected).abs().max() / expected.abs().max())
        if not error < TOLERANCE[precision]:
            raise RuntimeError(f"{name} is off by {error:.2g} for {case}")
    share = python_share(contender[row["setting"]])
    return row | {"threads": torch.get_num_threads(), "error": errors, "python_share": share}


def against_runtimes(models: tuple[Case, ...] = (*MODELS, FLAGSHIP)) -> list[dict[str, Any]]:
    if not find_spec("openvino"):
        raise SystemExit("this part needs OpenVINO: pip install --no-deps openvino")
    rows = []
    for sizes in models:
        model, images = build(sizes), torch.randn(max(BATCHES), 3, *sizes.size)
        with TemporaryDirectory() as folder, torch.no_grad():
            path, expected = export(fuse_batchnorms(model), sizes, Path(folder, "fused.onnx")), model(images[:1])
            optimize(model)
            for case in [sizes] if sizes == FLAGSHIP else [replace(sizes, batch=batch) for batch in BATCHES]:
                for count in THREADS:
                    with threads(count):
                        rows += [_race(case, model, path, images[: case.batch], expected, p) for p in precisions()]
    return rows


def convolutions_and_gelus(model: FoldNet) -> nn.Module:
    """What no exact rewriting of the graph can leave out: the model without its BatchNorms and its sums."""
    layers = [(layer.depthwise, layer.act1, layer.pointwise, layer.act2) for layer in fuse_batchnorms(model).blocks]
    return nn.Sequential(model.stem.conv, model.stem.act, *chain(*layers), model.global_pool, model.head).eval()


def fused_export(models: tuple[Case, ...] = (Case(64, 16), Case(256, 8))) -> list[dict[str, Any]]:
    """In ONNX Runtime on one thread: the export of `fuse_batchnorms(model)` against that of `model`."""
    rows = []
    for sizes in models:
        model = build(sizes)
        with TemporaryDirectory() as folder, threads(1):
            versions = {"plain": model, "fused": fuse_batchnorms(model), "bare": convolutions_and_gelus(model)}
            paths = {name: export(version, sizes, Path(folder, f"{name}.onnx")) for name, version in versions.items()}
            for batch in BATCHES:
                images = torch.randn(batch, 3, *sizes.size)
                sessions = {name: onnx_runtime(path, images) for name, path in paths.items()}
                for session in sessions.values():
                    session()
                times = race(sessions, 15, 0.03)
                ms = {name: milliseconds(found) for name, found in times.items()}
                speedup = ratio(times["plain"], times["fused"])
                rows.append({"case": str(replace(sizes, batch=batch)), "ms": ms, "speedup": speedup})
    return rows
