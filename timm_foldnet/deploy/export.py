"""ONNX and torch.export files that carry their labels and preprocessing, checked in their own runtime."""

import json
import logging
import warnings
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from timm_foldnet.data.labels import readable
from timm_foldnet.errors import FoldNetError, brief
from timm_foldnet.files import replacing
from timm_foldnet.training.evaluation import class_names, model_preprocessing

FORMAT_VERSION = 1
METADATA = "foldnet.json"  # the key in ONNX's metadata, and the extra file in a .pt2
TOLERANCE = 1e-3  # of the largest logit
Runtime = Callable[[Tensor], Tensor]


def _write_onnx(program: Any, metadata: str, path: Path) -> Runtime:
    import onnxruntime

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    shapes = ({0: "batch"},)
    onnx: Any = torch.onnx.export(
        program, dynamic_shapes=shapes, input_names=["images"], output_names=["logits"], verbose=False
    )
    onnx.model.metadata_props[METADATA] = metadata
    for node in onnx.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    path.write_bytes(onnx.model_proto.SerializeToString())
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def _write_program(program: Any, metadata: str, path: Path) -> Runtime:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    with path.open("wb") as file:
        torch.export.save(program, file, extra_files={METADATA: metadata})
    with path.open("rb") as file:
        return torch.export.load(file).module()


WRITERS = {".onnx": _write_onnx, ".pt2": _write_program}


@torch.no_grad()
def export(model: Any, path: Path) -> float:
    """Write `path`, by its suffix, only if it gives the model's logits. Returns the largest difference found."""
    preprocessing = model_preprocessing(model)
    details = {"labels": readable(class_names(model)), "preprocessing": asdict(preprocessing)}
    metadata = {"format_version": FORMAT_VERSION, **details, "incoherence": model.pretrained_cfg.get("incoherence")}
    channels, height, width = preprocessing.input_size
    pixels = torch.randint(
        256, (3, height, width, channels), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )
    images = preprocessing.normalise(pixels).contiguous()
    expected = model.cpu().eval()(images)
    with replacing(path) as partial, warnings.catch_warnings(action="ignore"):
        try:
            program = torch.export.export(
                model, (images[:2].clone(),), dynamic_shapes=({0: torch.export.Dim("batch")},)
            )
            run = WRITERS[path.suffix.lower()](program, json.dumps(metadata), partial)
            # Neither batch has the size that was traced.
            found = torch.cat([run(images[:1]) - expected[:1], run(images) - expected])
        except OSError:
            raise
        except Exception as error:  # the exporters and the runtime raise many unrelated types
            raise FoldNetError(
                f"cannot export this model as {path.suffix}: {brief(error)}. Try the other format"
            ) from error
        difference = float(found.abs().max())
        if not difference <= TOLERANCE * max(1.0, float(expected.abs().max())):
            raise FoldNetError(f"the export's logits are off by {difference:.2g}, so {path} was not written")
    return difference
