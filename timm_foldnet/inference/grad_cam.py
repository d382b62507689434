"""Grad-CAM: where in an image a model found the evidence for its answer."""

import torch
from torch import Tensor, nn

from timm_foldnet.models.interface import TimmModel


def grad_cam(model: TimmModel, images: Tensor) -> Tensor | None:
    """Maps (image, height, width) from 0 to 1 for the predicted classes. None for a model with no grid of features."""
    found = _features_and_logits(model, images)
    if found is None:
        return None
    features, logits = found
    (gradient,) = torch.autograd.grad(logits.amax(1).sum(), features)
    grids = [_as_grid(model, tensor) for tensor in (features.detach(), gradient)]  # (image, channel, height, width)
    if grids[0] is None or grids[1] is None:
        return None
    heat = (grids[1].mean((2, 3), keepdim=True) * grids[0]).sum(1).relu()
    return heat / heat.amax((1, 2), keepdim=True).clamp(min=1e-12)


def _features_and_logits(model: TimmModel, images: Tensor) -> tuple[Tensor, Tensor] | None:
    """The last features through which every position reaches the logits."""
    if hasattr(model, "forward_features") and getattr(model, "global_pool", None) != "token":
        with torch.no_grad():
            features = model.forward_features(images)
        return features.requires_grad_(), model.forward_head(features)
    # A transformer's class token reads the patches last in its final attention. Other modules end in a convolution.
    layers = [layer for name, layer in model.named_modules() if name.endswith("norm1") or isinstance(layer, nn.Conv2d)]
    outputs: list[Tensor] = []

    def cut(layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
        outputs.append(output.detach().requires_grad_())
        return outputs[-1].clone()

    if not layers:
        return None
    with layers[-1].register_forward_hook(cut):
        logits = model(images)
    return (outputs[-1], logits) if outputs else None


def _as_grid(model: TimmModel, features: Tensor) -> Tensor | None:
    if features.dim() == 4:
        return features.permute(0, 3, 1, 2) if getattr(model, "output_fmt", None) == "NHWC" else features
    patches = features[:, getattr(model, "num_prefix_tokens", 0) :]  # (image, patch, channel)
    side = round(patches.shape[1] ** 0.5)
    return patches.mT.unflatten(2, (side, side)) if features.dim() == 3 and side**2 == patches.shape[1] else None
