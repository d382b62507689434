"""The confusion matrix as a plot, in memory that does not grow with the square of the classes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from timm_foldnet.figures import save

MAX_NAMED_CLASSES = 50
MAX_CELLS = 1000  # a side. More classes than a plot has pixels are pooled with their neighbours


def confusion_counts(labels: np.ndarray, predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The classes that occur, and the counts as (true, predicted), pooled into at most MAX_CELLS a side."""
    shown = np.union1d(labels, predictions)
    cells = min(len(shown), MAX_CELLS)
    rows, columns = (np.searchsorted(shown, values) * cells // len(shown) for values in (labels, predictions))
    return shown, np.bincount(rows * cells + columns, minlength=cells**2).reshape(cells, cells)


def confusion_figure(labels: np.ndarray, predictions: np.ndarray, classes: Sequence[str]) -> Figure:
    """Each row shows where the images of one class went. Classes that never occur are left out."""
    shown, counts = confusion_counts(labels, predictions)
    shares = 100 * counts / counts.sum(1, keepdims=True).clip(min=1)
    side = 4 + 0.2 * min(len(shown), MAX_NAMED_CLASSES)
    figure = Figure((side + 1, side), layout="constrained")
    axes = figure.subplots()
    edges = (-0.5, len(shown) - 0.5, len(shown) - 0.5, -0.5)
    picture = axes.imshow(shares, cmap="Blues", vmin=0, vmax=100, extent=edges)
    figure.colorbar(picture, label="share of the true class (%)", shrink=0.8)
    axes.set(xlabel="predicted class", ylabel="true class")
    if len(shown) <= MAX_NAMED_CLASSES:
        names = [classes[index][:24] for index in shown]
        axes.set_xticks(range(len(shown)), names, rotation=60, ha="right", rotation_mode="anchor", parse_math=False)
        axes.set_yticks(range(len(shown)), names, parse_math=False)
    if len(shown) <= 12:
        for row, column in zip(*counts.nonzero(), strict=True):
            colour = "white" if shares[row, column] > 50 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour)
    return figure


def plot_confusion(labels: np.ndarray, predictions: np.ndarray, classes: Sequence[str], path: Path) -> None:
    save(confusion_figure(labels, predictions, classes), path)
