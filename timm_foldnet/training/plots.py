"""Training curves and the confusion matrix."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from timm_foldnet.figures import panels, save

MAX_NAMED_CLASSES = 50


def plot_curves(history: list[dict[str, Any]], split: str, path: Path) -> None:
    (figure, grid), epochs = panels(1, 2, (4.5, 3.5)), [row["epoch"] for row in history]
    for axes, key, title in zip(grid, ("loss", "top1"), ("loss", "top-1 accuracy (%)"), strict=True):
        axes.plot(epochs, [row[f"train_{key}"] for row in history], ".-", label="train")
        axes.plot(epochs, [row[f"eval_{key}"] for row in history], ".-", label=split)
        axes.set(xlabel="epoch", ylabel=title)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    save(figure, path)


def plot_confusion(labels: np.ndarray, predictions: np.ndarray, classes: Sequence[str], path: Path) -> None:
    """Each row shows where the images of one class went. Classes that never occur are left out."""
    from sklearn.metrics import confusion_matrix

    shown = np.union1d(labels, predictions)
    side = 4 + 0.2 * min(len(shown), MAX_NAMED_CLASSES)
    figure = Figure((side + 1, side), layout="constrained")
    axes = figure.subplots()
    shares = 100 * confusion_matrix(labels, predictions, labels=shown, normalize="true")
    figure.colorbar(
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=100), label="share of the true class (%)", shrink=0.8
    )
    axes.set(xlabel="predicted class", ylabel="true class")
    if len(shown) <= MAX_NAMED_CLASSES:
        names = [classes[index][:24] for index in shown]
        axes.set_xticks(range(len(shown)), names, rotation=60, ha="right", rotation_mode="anchor", parse_math=False)
        axes.set_yticks(range(len(shown)), names, parse_math=False)
    if len(shown) <= 12:
        for (row, column), share in np.ndenumerate(shares):
            colour = "white" if share > 50 else "black"
            axes.text(column, row, f"{share:.0f}" if share >= 0.5 else "", ha="center", va="center", color=colour)
    save(figure, path)
