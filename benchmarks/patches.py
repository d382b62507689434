"""Shipped weights with a resampled stem: the accuracy that they keep, and their time as a backbone at 224 pixels."""

from functools import partial
from typing import Any

import numpy as np
import timm
import torch

from benchmarks.harness import Work, milliseconds, race, threads
from timm_foldnet import optimize
from timm_foldnet.data.sources import open_dataset

PATCH_SIZES = {"foldnet2_h64_n16.cifar10": (2, 4, 8, 14), "foldnet3_h128_n16.tin": (2, 4, 7)}  # up to 224 pixels
IMAGES, BACKBONE_BATCH = 2000, (4, 3, 224, 224)


def _top1(model: Any, images: list[Any], labels: np.ndarray) -> float:
    """Through timm's own transform, at the size that the model's config gives."""
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    batches = (torch.stack(list(map(transform, images[i : i + 100]))) for i in range(0, len(images), 100))
    return 100 * float(np.mean(torch.cat([model(batch).argmax(1) for batch in batches]).numpy() == labels))


@torch.no_grad()
def measure(cifar10: str, tiny_imagenet: str) -> list[dict[str, Any]]:
    rows, backbone_input = [], torch.randn(BACKBONE_BATCH)
    resnet = timm.create_model("resnet50").eval().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    for name, source in zip(PATCH_SIZES, (cifar10, tiny_imagenet), strict=True):
        dataset = open_dataset(source)
        split = dataset.splits[str(dataset.scored_on)]
        chosen = np.random.default_rng(0).permutation(len(split.labels))[:IMAGES]
        images = [split.image(int(row)).convert("RGB") for row in chosen]
        for patch_size in PATCH_SIZES[name]:
            model: Any = optimize(timm.create_model(name, pretrained=True, patch_size=patch_size).eval())
            top1 = _top1(model, images, split.labels[chosen])
            with threads(1):
                contenders: dict[str, Work] = {
                    "ours": partial(model, backbone_input),
                    "resnet50": partial(resnet, backbone_input),
                }
                ms = {key: milliseconds(times) / len(backbone_input) for key, times in race(contenders, 3).items()}
            side = model.pretrained_cfg["input_size"][1]
            rows.append({"model": name, "patch_size": patch_size, "side": side, "top1": top1, "ms": ms})
    return rows
