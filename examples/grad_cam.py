"""Grad-CAM through a forward hook: python examples/grad_cam.py IMAGE HEATMAP.png"""

import sys
from typing import Any

import timm
import torch
from PIL import Image
from torchvision.transforms.functional import to_pil_image

import timm_foldnet  # noqa: F401


def grad_cam(model: Any, images: torch.Tensor, layer: torch.nn.Module) -> tuple[torch.Tensor, torch.Tensor]:
    """The predicted classes, and a map from 0 to 1 of where `layer` saw the evidence for each."""
    outputs = []
    with layer.register_forward_hook(lambda module, inputs, output: outputs.append(output)):
        best = model(images).max(1)
    (gradient,) = torch.autograd.grad(best.values.sum(), outputs)
    heat = (gradient.mean((2, 3), keepdim=True) * outputs[0].detach()).sum(1).relu()
    return best.indices, heat / heat.amax((1, 2), keepdim=True).clamp(min=1e-12)


if __name__ == "__main__":
    model: Any = timm.create_model("foldnet2_h64_n16", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    image = Image.open(sys.argv[1]).convert("RGB")
    classes, heat = grad_cam(model, transform(image)[None], model.blocks[-1])
    side = min(image.size)  # the transform took the central square
    left, top = (image.width - side) // 2, (image.height - side) // 2
    mask = to_pil_image(heat * 0.7).resize((side, side), Image.Resampling.BICUBIC)
    image.paste("red", (left, top), mask)
    image.save(sys.argv[2])
    print(model.pretrained_cfg["label_names"][classes[0]])
