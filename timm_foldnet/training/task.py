"""What is learnt: the targets, the loss and the training metrics of classification."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from timm_foldnet.training.recipes import Recipe


class Classification:
    def __init__(self, train_labels: np.ndarray, classes: int, recipe: Recipe, device: torch.device) -> None:
        self.classes, self.smoothing = classes, recipe.smoothing
        # With the classes' log frequencies added to the logits, the model need not learn them.
        counts = np.bincount(train_labels, minlength=classes).clip(min=1) if recipe.balance else np.ones(classes)
        self.log_prior = torch.tensor(np.log(counts / counts.max()), dtype=torch.float32, device=device)

    def targets(self, labels: Tensor, mixed: float = 0.0) -> Tensor:
        """Probabilities (image, class). Each image holds the share `mixed` of the one before it."""
        one_hot = F.one_hot(labels, self.classes).float()
        return one_hot.lerp(one_hot.roll(1, 0), mixed) if mixed else one_hot

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits + self.log_prior, targets, label_smoothing=self.smoothing)

    @staticmethod
    def sums(logits: Tensor, targets: Tensor, loss: Tensor) -> Tensor:
        """The batch's summed loss, its hits and its number of images."""
        hits = targets.gather(1, logits.argmax(1, keepdim=True)).sum()
        return torch.stack([loss * len(logits), hits, hits.new_full((), len(logits))]).detach()
