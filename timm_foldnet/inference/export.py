"""ONNX and torch.export files that carry their labels and preprocessing, checked in their own runtime."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from timm_foldnet.data.labels import readable
from timm_foldnet.errors import FoldNetError, brief
from timm_foldnet.fast.export import fuse_batchnorms
from timm_foldnet.files import check_target, write_bytes
from timm_foldnet.inference.trained import (
    ModelOptions,
    SizeOptions,
    class_names,
    model_preprocessing,
    numbered,
    open_model,
)
from timm_foldnet.models.interface import TimmModel
from timm_foldnet.options import option, path, several

FORMAT_VERSION = 1
METADATA = "foldnet.json"  # the key in ONNX's metadata, and the extra file in a .pt2
TOLERANCE = 1e-3  # of the largest logit
MAX_ONNX_BYTES = 2**31 - 2**24  # of weights; a protobuf message holds 2 GiB
Forward = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class _Positional(ModelOptions):
    output: str | Path | Sequence[str | Path] = option(several(path()), ".onnx or .pt2 files")


@dataclass(frozen=True, kw_only=True)
class ExportOptions(SizeOptions, _Positional):
    pass


def _as_onnx(program: torch.export.ExportedProgram, metadata: str) -> tuple[bytes, Forward]:
    import onnxruntime

    onnx: Any = torch.onnx.export(
        program, dynamic_shapes=({0: "batch"},), input_names=["images"], output_names=["logits"], verbose=False
    )
    onnx.model.metadata_props[METADATA] = metadata
    for node in onnx.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    content = onnx.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def _as_program(program: torch.export.ExportedProgram, metadata: str) -> tuple[bytes, Forward]:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, content := io.BytesIO(), extra_files={METADATA: metadata})
    return content.getvalue(), torch.export.load(io.BytesIO(content.getvalue())).module()


# Each gives the file's bytes, and a function that runs them. A failed write to a file would abort torch's process.
FORMATS = {".onnx": _as_onnx, ".pt2": _as_program}


def export(options: ExportOptions) -> dict[Path, float]:
    """Write each file only if it gives the model's logits. Returns the largest difference found in each."""
    if not options.output:
        raise FoldNetError("--output is required: an .onnx or a .pt2 file")
    paths: list[Path] = several(path()).convert(options.output)
    for target in paths:
        check_target(target, FORMATS)
    with torch.random.fork_rng([]), torch.no_grad():
        model = open_model(options.model, options.img_size)
        return {target: _write(model, target) for target in paths}


def _metadata(model: TimmModel) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "labels": readable(class_names(model) or numbered(model)),
        "preprocessing": asdict(model_preprocessing(model)),
        "incoherence": model.pretrained_cfg.get("incoherence"),
        "license": model.pretrained_cfg.get("license"),
        "base_model": getattr(model, "base_model", None),
    }


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _write(model: TimmModel, target: Path) -> float:
    suffix, preprocessing = target.suffix.lower(), model_preprocessing(model)
    if suffix == ".onnx" and sum(value.nbytes for value in model.state_dict().values()) > MAX_ONNX_BYTES:
        raise FoldNetError("this model is past the limit of 2 GB for an ONNX file. Export it as .pt2")
    channels, height, width = preprocessing.input_size
    random = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (3, height, width, channels), dtype=torch.uint8, generator=random)
    images = preprocessing.normalise(pixels).contiguous()
    expected = model(images)
    with _quiet_exporter():
        try:
            any_batch = ({0: torch.export.Dim("batch")},)
            program = torch.export.export(fuse_batchnorms(model), (images[:2].clone(),), dynamic_shapes=any_batch)
            content, forward = FORMATS[suffix](program, json.dumps(_metadata(model)))
            # Neither batch has the size that was traced.
            found = torch.cat([forward(images[:1]) - expected[:1], forward(images) - expected])
        except Exception as error:  # the exporters and the runtime raise many unrelated types
            raise FoldNetError(f"cannot export this model as {suffix}: {brief(error)}. Try the other format") from error
    difference = float(found.abs().max())
    if not difference <= TOLERANCE * max(1.0, float(expected.abs().max())):
        raise FoldNetError(f"the export's logits are off by {difference:.2g}, so {target} was not written")
    write_bytes(target, content)
    return difference
