"""Making and writing Matplotlib figures, with no global state and no display."""

import io
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from timm_foldnet.files import write_bytes

FORMATS = (".png", ".svg", ".pdf")
# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "osD^v<>P"


def style(index: int, markersize: float = 4) -> dict[str, Any]:
    """The keywords that tell one line of a plot from the others."""
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)], "markersize": markersize}


def panels(rows: int, columns: int, size: tuple[float, float] = (5, 3.7), **options: Any) -> tuple[Figure, list[Axes]]:
    """A figure and its axes, row by row. `size` is of one panel, in inches."""
    figure = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    grid = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for axes in grid:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid


def save(figure: Figure, path: Path) -> None:
    content = io.BytesIO()
    figure.savefig(content, format=path.suffix[1:], dpi=120)
    write_bytes(path, content.getvalue())
