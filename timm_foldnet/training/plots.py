"""The training curves, and the losses of a range test."""

from pathlib import Path
from typing import Any

from matplotlib.ticker import MaxNLocator

from timm_foldnet.figures import panels, save
from timm_foldnet.training.range_test import SPAN, Sweep


def plot_curves(history: list[dict[str, Any]], split: str, path: Path) -> None:
    (figure, grid), epochs = panels(1, 2, (4.5, 3.5)), [row["epoch"] for row in history]
    # Every run draws this, and fitting the margins to the labels would take almost as long as the drawing.
    figure.set_layout_engine(None)
    figure.subplots_adjust(left=0.11, right=0.97, bottom=0.14, top=0.93, wspace=0.3)
    for axes, key, title in zip(grid, ("loss", "top1"), ("loss", "top-1 accuracy (%)"), strict=True):
        axes.plot(epochs, [row[f"train_{key}"] for row in history], ".-", label="train")
        axes.plot(epochs, [row[f"eval_{key}"] for row in history], ".-", label=split)
        axes.set(xlabel="epoch", ylabel=title)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()
    save(figure, path)


def plot_sweep(sweep: Sweep, path: Path) -> None:
    figure, (axes,) = panels(1, 1, (6, 4))
    axes.plot(sweep.rates, sweep.losses, ".", alpha=0.3, label="each step")
    axes.plot(sweep.rates, sweep.smoothed, label="smoothed")
    axes.axvspan(sweep.divergence / SPAN, sweep.divergence, color="grey", alpha=0.2, label="where the fall levels off")
    axes.set(xscale="log", xlabel="learning rate", ylabel="training loss")
    axes.legend()
    save(figure, path)
