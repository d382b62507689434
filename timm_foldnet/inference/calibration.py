"""The last touches to trained weights: BatchNorm statistics from plain images, and a temperature in the head."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from timm_foldnet.data.augment import resize
from timm_foldnet.data.loading import Loader
from timm_foldnet.inference.scoring import measure
from timm_foldnet.models.interface import output_layers
from timm_foldnet.runtime.context import Runtime

STATISTICS_IMAGES, STATISTICS_BATCH = 1024, 64
FEWEST_IMAGES = 10  # to fit a temperature on
MOST_LOGITS = 50_000_000


@dataclass(frozen=True)
class Calibration:
    temperature: float
    split: str  # the images that it was fitted on
    samples: int


def has_batch_norm(model: nn.Module) -> bool:
    return any(getattr(module, "running_var", None) is not None for module in model.modules())


def recompute_batch_norm(model: nn.Module, loader: Loader, size: tuple[int, int], runtime: Runtime) -> None:
    """Mixed or cropped images vary less than plain ones, so the statistics that training leaves do not fit those.

    Variances that are too small make an outlier grow with every layer. A picture that is held at a larger size, for
    crops, is reduced with the bicubic filter, since a bilinear one would blur it more than prediction does.
    """
    rows = np.random.default_rng(0).permutation(loader.subset.rows)[:STATISTICS_IMAGES]
    requests = [(part, None) for part in np.array_split(rows, math.ceil(len(rows) / STATISTICS_BATCH))]
    batches = (resize(loader.preprocessing.normalise(pixels), size, "bicubic") for pixels in loader.fetch(requests))
    runtime.seed(0)  # for dropout, which stays on, as it was when the weights met these statistics
    with runtime.autocast():
        update_bn(batches, model)


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The divisor of `logits` (image, class) that gives the lowest loss.

    As in Platt's method, the targets allow for one more mistake than was seen. Without that, a small set that the
    model gets all right would drive the temperature to zero. And each image's loss has a ceiling, since on a strange
    picture a network can give logits in the thousands, and that one picture would then set the temperature.
    """
    from scipy.optimize import minimize_scalar

    ceiling = math.log(logits.numel()) + 2

    def loss(log_temperature: float) -> float:
        log_probabilities = (logits / math.exp(log_temperature)).log_softmax(1)
        right = log_probabilities.gather(1, labels[:, None]).clamp(min=-ceiling)
        wrong = log_probabilities.scatter(1, labels[:, None], -torch.inf).logsumexp(1).clamp(min=-ceiling)
        return -float(right.mean() + wrong.mean() / (len(labels) + 1))

    rough = min(np.arange(-3, 3.1, 0.5), key=loss)  # the ceiling leaves flat parts, on which a search would stall
    return math.exp(minimize_scalar(loss, bounds=(rough - 0.5, rough + 0.5), options={"xatol": 1e-3}).x)


@torch.no_grad()
def divide_logits(model: nn.Module, temperature: float) -> None:
    for layer in output_layers(model):
        for parameter in layer.parameters():
            parameter.div_(temperature)


def calibrate(
    model: nn.Module, loader: Loader, runtime: Runtime, labels: np.ndarray | None = None
) -> Calibration | None:
    """Fold a temperature into the head. None if the images are too few, or the logits are not the head's output."""
    count = min(len(loader.subset), MOST_LOGITS // len(output_layers(model)[0].weight))
    if count < FEWEST_IMAGES:
        return None
    chosen = np.sort(np.random.default_rng(0).permutation(len(loader.subset))[:count])
    truths = (loader.subset.labels if labels is None else labels)[chosen]

    def logits_of(positions: np.ndarray) -> Tensor:
        return measure(model, loader.over(loader.subset.where(positions)), runtime, lambda logits, _: logits)

    logits = logits_of(chosen)
    temperature = fit_temperature(logits, torch.from_numpy(truths))
    divide_logits(model, temperature)
    if (logits_of(chosen[:2]) * temperature - logits[:2]).norm() > 0.1 * logits[:2].norm():
        divide_logits(model, 1 / temperature)
        return None
    return Calibration(temperature, loader.subset.name, count)
