"""What the package uses of any timm model, and how to reach the layer that makes its logits."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from timm_foldnet.errors import FoldNetError

OutputLayer = nn.Linear | nn.Conv2d


class TimmModel(nn.Module):
    """The type of a model from `timm.create_model`. timm has no base class, so this is for annotations only."""

    pretrained_cfg: dict[str, Any]
    num_classes: int
    base_model: str | None  # the published weights that it was fine-tuned from
    run_folder: Path  # of the run that returned it
    reset_classifier: Callable[[int], None]
    set_grad_checkpointing: Callable[[], None]
    forward_features: Callable[[Tensor], Tensor]
    forward_head: Callable[[Tensor], Tensor]


def head_modules(model: nn.Module) -> list[nn.Module]:
    """The classifier, or both of a distilled model. In a module that is not timm's, the last linear layer."""
    if get_classifier := getattr(model, "get_classifier", None):
        head = get_classifier()
        return list(head) if isinstance(head, tuple) else [head]
    layers: list[nn.Module] = [module for module in model.modules() if isinstance(module, OutputLayer)]
    return layers[-1:]


def output_layers(model: nn.Module) -> list[OutputLayer]:
    """The last linear layer of each classifier. The model's logits are the mean of their outputs."""
    layers = [[module for module in head.modules() if isinstance(module, OutputLayer)] for head in head_modules(model)]
    if not (layers and all(layers)):
        raise FoldNetError("the model has no classifier that ends in a linear layer. Give one with num_classes above 0")
    return [inside[-1] for inside in layers]


@contextmanager
def recording_embeddings(model: nn.Module) -> Iterator[Callable[[], Tensor]]:
    """Yields a function that gives what the output layers read in the latest forward pass, as (image, feature)."""
    layers, inputs = output_layers(model), {}

    def record(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        x = arguments[0].float()
        inputs[layer] = x.mean((2, 3)) if isinstance(layer, nn.Conv2d) else x.reshape(len(x), -1, x.shape[-1]).mean(1)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(record))
        yield lambda: torch.cat([inputs[layer] for layer in layers], 1)
