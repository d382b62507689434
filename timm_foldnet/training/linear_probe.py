"""A linear probe: the model's head, fitted by logistic regression on features that are computed once."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from timm_foldnet.data.loading import Loader
from timm_foldnet.inference.scoring import measure
from timm_foldnet.models.interface import output_layers, recording_embeddings
from timm_foldnet.runtime.context import Runtime

PENALTIES = (3e-1, 1e-1, 3e-2, 1e-2, 3e-3, 1e-3, 3e-4, 1e-4)  # on the squared weights of standardised features
FOLDS = 5
CHOOSING_IMAGES = 1000  # more folds are tried only until this many images have been left out
ITERATIONS = 60
MOST_LENGTH = 3.0  # of an image's features, in medians


def fit_head(
    model: nn.Module, loader: Loader, size: tuple[int, int], log_prior: Tensor, runtime: Runtime
) -> list[float]:
    """Set the weights of the model's output layers. Returns the summed loss, hits and images of the training set."""
    # Pictures that are held at a larger size, for crops, must come out as sharp as they do in prediction.
    with recording_embeddings(model) as embeddings:  # features are (image, feature)
        features = measure(model, loader, runtime, lambda *_: embeddings(), size=size, resampling="bicubic")
    labels, layers = torch.from_numpy(loader.subset.labels), output_layers(model)
    # On a strange picture, a network's features can be a thousand times their usual size.
    features = features.renorm(2, 0, MOST_LENGTH * float(features.norm(dim=1).median()))
    mean, spread = features.mean(0), features.std(0)
    # A feature that hardly varies is noise, and must not be blown up. Without a bias, nothing can be subtracted.
    spread, mean = spread + 0.1 * spread.mean() + 1e-6, mean * (layers[0].bias is not None)
    standardised = (features - mean) / spread
    weight, bias = logistic_regression(standardised, labels, log_prior.cpu(), layers[0].bias is not None)
    logits = F.linear(standardised, weight, bias)
    with torch.no_grad():  # the model averages its output layers
        parts = (weight / spread * len(layers)).split([layer.weight.shape[1] for layer in layers], 1)
        for layer, part in zip(layers, parts, strict=True):
            layer.weight.copy_(part.reshape(layer.weight.shape))
            if layer.bias is not None:
                layer.bias.copy_(bias - (weight / spread) @ mean)
    return [
        float(F.cross_entropy(logits, labels, reduction="sum")),
        float((logits.argmax(1) == labels).sum()),
        len(labels),
    ]


def logistic_regression(
    features: Tensor, labels: Tensor, log_prior: Tensor, has_bias: bool = True
) -> tuple[Tensor, Tensor]:
    """The weight (class, feature) and bias (class,), at the penalty with the lowest cross-validated loss."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    fold = torch.empty_like(labels)
    fold[order[labels[order].argsort(stable=True)]] = torch.arange(len(labels)) % FOLDS  # each class evenly
    tried = min(FOLDS, len(labels), math.ceil(CHOOSING_IMAGES * FOLDS / len(labels)))
    blank = torch.zeros(len(log_prior), features.shape[1] + 1)  # the last column is the bias
    inputs = F.pad(features, (0, 1), value=float(has_bias))
    solutions, best = [blank] * tried, (math.inf, PENALTIES[0], blank)
    for penalty in PENALTIES:  # each starts from the solution of the one before
        loss = 0.0
        for index in range(tried):
            inside = fold != index
            solutions[index] = _minimise(inputs[inside], labels[inside], log_prior, penalty, solutions[index])
            loss += float(
                F.cross_entropy(inputs[~inside] @ solutions[index].T + log_prior, labels[~inside], reduction="sum")
            )
        if loss >= best[0]:
            break
        best = loss, penalty, solutions[0]
    solution = _minimise(inputs, labels, log_prior, best[1], best[2])
    return solution[:, :-1], solution[:, -1]


def _minimise(inputs: Tensor, labels: Tensor, log_prior: Tensor, penalty: float, start: Tensor) -> Tensor:
    solution = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([solution], max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(inputs @ solution.T + log_prior, labels) + penalty / 2 * solution.square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    return solution.detach()
