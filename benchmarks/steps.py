"""One training step and one forward pass: FoldNet's fast path against ConvMixer, which has the same layers."""

import io
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.nn.functional as F
from timm.models import ConvMixer

from benchmarks.harness import Work, milliseconds, race, ratio, seconds
from timm_foldnet import FoldNet, optimize
from timm_foldnet.fast.replay import Replay
from timm_foldnet.runtime.machine import has_fast_bf16


@dataclass(frozen=True)
class Case:
    dim: int
    depth: int
    size: tuple[int, int] = (32, 32)
    batch: int = 64
    kernel: int = 5
    fold: int = 2

    def __str__(self) -> str:
        kernel = "" if self.kernel == 5 else f", kernel {self.kernel}"
        return f"h{self.dim} n{self.depth}, {self.size[0]}x{self.size[1]}, batch {self.batch}{kernel}"


# Time is proportional to depth, so the slow cases are shallow.
# The kernels were tuned on the first three and on batch 16.
TRAINING = (
    Case(64, 16),
    Case(128, 4, (64, 64), 32),
    Case(256, 4),
    Case(96, 4),
    Case(200, 4),
    Case(64, 4, kernel=7),
    Case(64, 4, (40, 56)),
    Case(64, 8, batch=16),
    Case(64, 4, batch=256),
)
GPU = (Case(256, 16, batch=512), Case(640, 16, (64, 64), 128, fold=3))
INFERENCE = (
    Case(64, 16, batch=1),
    Case(64, 16),
    Case(256, 48, batch=1),
    Case(256, 6),
    Case(640, 60, (64, 64), batch=1, fold=3),
    Case(640, 2, (64, 64), fold=3),
)


def build(case: Case, setting: str, device: str) -> tuple[Any, torch.Tensor]:
    """A model and its input. `setting` has the word ours, or some of channels-last and compiled for the peer."""
    torch.manual_seed(0)
    images = torch.randn(case.batch, 3, *case.size, device=device)
    sizes: dict[str, Any] = {"dim": case.dim, "depth": case.depth, "kernel_size": case.kernel, "patch_size": 2}
    if "ours" in setting:
        return optimize(FoldNet(case.fold, **sizes, num_classes=10).to(device)), images
    layout = torch.channels_last if "channels-last" in setting else torch.contiguous_format
    model: Any = ConvMixer(**sizes, num_classes=10).to(device, memory_format=layout)  # type: ignore[call-overload]
    if "compiled" in setting:
        for part in (model.stem, *model.blocks):  # the blocks share one compilation
            part.compile(dynamic=False)
    return model, images.contiguous(memory_format=layout)


def training_step(case: Case, setting: str, device: str = "cpu") -> Work:
    model, images = build(case, setting, device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    labels = torch.randint(10, (case.batch,), device=device)

    replay = Replay(model)

    def both_ways(images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, "bf16" in setting):
            loss = F.cross_entropy(model(images), labels)
        loss.backward()
        return loss.detach()

    def step() -> None:
        replay(both_ways, images) if "graphed" in setting else both_ways(images)
        optimizer.step()
        optimizer.zero_grad()

    return step


def forward_pass(case: Case, setting: str, device: str = "cpu") -> Work:
    model, images = build(case, setting, device)
    model.eval()
    if "weights" in setting:
        model, images = model.bfloat16(), images.bfloat16()

    @torch.inference_mode()
    def forward() -> None:
        with torch.autocast(device, torch.bfloat16, "bf16" in setting and "weights" not in setting):
            model(images)

    return forward


def products_alone(case: Case, precision: str) -> Work:
    """The pointwise convolutions and nothing else: a floor for any implementation that calls the same library."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    x = torch.randn(case.batch, case.size[0] // 2, case.size[1] // 2, case.dim, dtype=dtype).permute(0, 3, 1, 2)
    weights = torch.randn(case.depth, case.dim, case.dim, 1, 1, dtype=dtype).unbind()

    def products() -> None:
        for weight in weights:
            F.conv2d(x, weight)

    return products


def onnx_pass(case: Case) -> Work:
    import onnxruntime

    model, images = build(case, "ours", "cpu")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Threads that spin would take cores from the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with TemporaryDirectory() as scratch, redirect_stdout(io.StringIO()):
        path = Path(scratch, "model.onnx")
        torch.onnx.export(model.eval(), (images,), path, input_names=["images"])
        session = onnxruntime.InferenceSession(path, options)
    return lambda: session.run(None, {"images": images.numpy()})


def compare(case: Case, ours: dict[str, Work], peers: dict[str, Work], beside: dict[str, Work]) -> dict[str, Any]:
    """Try every setting of the peer, then race its best two against ours."""
    everyone = ours | peers | beside
    warm_up = {name: seconds(work) for name, work in everyone.items()}
    trial = {name: min(times) for name, times in race(peers, rounds=1, round_seconds=0.1).items()}
    finalists = sorted(trial, key=trial.__getitem__)[:2]
    times = race({name: everyone[name] for name in (*ours, *finalists, *beside)})
    best, first = min(finalists, key=lambda name: milliseconds(times[name])), next(iter(ours))
    row = {
        "case": str(case),
        "sizes": asdict(case),
        "setting": first,
        "peer": best,
        "speedup": ratio(times[best], times[first]),
        "ms": {name: 1000 * time for name, time in trial.items()}
        | {name: milliseconds(t) for name, t in times.items()},
        "first_call_seconds": warm_up,
    }
    print(f"{case}: {first} is {row['speedup']['median']:.2f}x {best}", flush=True)  # type: ignore[index]
    torch.compiler.reset()
    return row


def precisions() -> tuple[str, ...]:
    return ("bf16", "fp32") if has_fast_bf16() else ("fp32",)


LAYOUTS = ("", " channels-last", " channels-last compiled")  # the compiler picks channels-last by itself


def training(cases: tuple[Case, ...] = TRAINING, device: str = "cpu") -> list[dict[str, Any]]:
    def steps(case: Case, *kinds: str) -> dict[str, Work]:
        types = precisions()[: 1 if device == "cuda" else 2]  # float32 is never the faster on a GPU
        return {p + kind: training_step(case, p + kind, device) for p in types for kind in kinds}

    if device == "cuda":  # train.py replays a CUDA graph, so the peer may too
        peers = *LAYOUTS, f"{LAYOUTS[-1]} graphed"
        return [compare(case, steps(case, " ours graphed", " ours"), steps(case, *peers), {}) for case in cases]
    return [compare(case, steps(case, " ours"), steps(case, *LAYOUTS), {}) for case in cases]


def inference(cases: tuple[Case, ...] = INFERENCE) -> list[dict[str, Any]]:
    def passes(case: Case, *settings: str) -> dict[str, Work]:
        return {setting: forward_pass(case, setting) for setting in settings}

    rows = []
    for case in cases:
        for precision in precisions():
            # In bfloat16 the peer may also hold its weights in that type, which saves it a conversion a call.
            peers = [f"{precision}{' weights' * (precision == 'bf16')}{layout}" for layout in LAYOUTS]
            peers += ["bf16 channels-last"] * (precision == "bf16")
            beside = {"ONNX Runtime": onnx_pass(case)} if precision == "fp32" else {}
            beside["products alone"] = products_alone(case, precision)
            rows.append(compare(case, passes(case, f"{precision} ours"), passes(case, *peers), beside))
    return rows
