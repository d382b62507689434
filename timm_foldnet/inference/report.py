"""One page that shows what a model has learnt and where it fails, and a CSV file with every image's answer."""

import base64
import csv
import io
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image

from timm_foldnet.data.splits import Subset
from timm_foldnet.figures import panels, style
from timm_foldnet.files import write_bytes
from timm_foldnet.inference.confusion import confusion_counts, confusion_figure
from timm_foldnet.inference.grad_cam import grad_cam
from timm_foldnet.inference.scoring import Outcomes, Scores
from timm_foldnet.inference.trained import model_preprocessing
from timm_foldnet.models.interface import TimmModel
from timm_foldnet.progress import escaped
from timm_foldnet.tables import as_cell

TABLE = "predictions.csv"
MISTAKES = 24
PICTURE = 160  # pixels a side
MAX_TABLE_CLASSES = 30  # above this, the matrix is a plot and its largest cells are a list
MAX_ROWS = 30
THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


def write_report(page: Path, title: str, model: TimmModel, subset: Subset, names: list[str], scores: Scores) -> None:
    """The page has no scripts, and its pictures are inside it."""
    outcomes = scores.outcomes
    assert outcomes is not None
    template = Template(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    content = template.substitute(
        title=_text(title),
        images=f"{scores.samples:,} {_text(scores.split)} images",
        warning=f'<p class="warning">{_text(scores.about_repeats())}</p>' if scores.repeated else "",
        scores=_headline(scores),
        confusion=_confusion(outcomes, names),
        classes=_weakest_classes(scores),
        mistakes=_mistakes(model, subset, names, outcomes),
        unsure=_unsure_plot(outcomes) + _unsure_table(outcomes),
        table=TABLE,
    )
    page.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(page, content.encode())
    # The byte-order mark makes Excel read the file as UTF-8.
    write_bytes(page.with_name(TABLE), _csv(subset, names, outcomes).encode("utf-8-sig", "backslashreplace"))


def _text(value: object) -> str:
    return escape(escaped(str(value)))


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head = "".join(f"<th>{_text(cell)}</th>" for cell in header)
    body = "".join("<tr>" + "".join(f"<td>{_text(cell)}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<table><tr>{head}</tr>{body}</table>"


def _embedded(picture: Image.Image | Figure, description: str) -> str:
    content = io.BytesIO()
    if isinstance(picture, Figure):
        picture.savefig(content, format="png", dpi=100)
    else:
        picture.save(content, "jpeg", quality=88)
    kind = "png" if isinstance(picture, Figure) else "jpeg"
    encoded = base64.b64encode(content.getvalue()).decode()
    return f'<img alt="{_text(description)}" src="data:image/{kind};base64,{encoded}">'


def _headline(scores: Scores) -> str:
    low, high = scores.top1_ci95
    figures = [
        (f"{scores.top1:.1f}%", f"right (95% interval {low:.1f} to {high:.1f})"),
        (f"{scores.balanced_top1:.1f}%", "with every class counted equally"),
        *([(f"{scores.top5:.1f}%", "right within five guesses")] if scores.top5_can_miss() else []),
        (f"{scores.ece:.1f}%", "mean gap between confidence and accuracy"),
        (f"{scores.loss:.3f}", "loss"),
    ]
    return "".join(f"<div><b>{value}</b>{meaning}</div>" for value, meaning in figures)


def _confusion(outcomes: Outcomes, names: list[str]) -> str:
    shown, counts = confusion_counts(outcomes.labels, outcomes.predictions)
    if len(shown) > MAX_TABLE_CLASSES:
        wrong = ~outcomes.hits
        pairs = Counter(zip(outcomes.labels[wrong].tolist(), outcomes.predictions[wrong].tolist(), strict=True))
        rows = [(names[truth], names[answer], count) for (truth, answer), count in pairs.most_common(MAX_ROWS)]
        plot = _embedded(confusion_figure(outcomes.labels, outcomes.predictions, names), "The confusion matrix")
        return plot + _table(["true class", "taken for", "images"], rows)
    lines = ["<tr><td></td>" + "".join(f'<th class="up"><span>{_text(names[i])}</span></th>' for i in shown) + "</tr>"]
    for row, label in enumerate(shown):
        cells = []
        for column, count in enumerate(counts[row]):
            colour = "0 114 178" if row == column else "213 94 0"
            strength = 0.6 * (count / max(1, counts[row].sum())) ** 0.5
            cells.append(f'<td style="background: rgb({colour} / {strength:.2f})">{count or ""}</td>')
        lines.append(f"<tr><th>{_text(names[label])}</th>{''.join(cells)}</tr>")
    return f'<table class="matrix">{"".join(lines)}</table>'


def _weakest_classes(scores: Scores) -> str:
    weakest = sorted(scores.per_class.items(), key=lambda item: item[1]["top1"])[:MAX_ROWS]
    return _table(
        ["class", "right", "images"], [(name, f"{row['top1']:.1f}%", row["samples"]) for name, row in weakest]
    )


def _mistakes(model: TimmModel, subset: Subset, names: list[str], outcomes: Outcomes) -> str:
    wrong = np.flatnonzero(~outcomes.hits)
    preprocessing, device = model_preprocessing(model), next(model.parameters()).device
    _, height, width = preprocessing.input_size
    scale = PICTURE / max(height, width)
    for_display = replace(preprocessing, input_size=(3, max(1, round(height * scale)), max(1, round(width * scale))))
    cards = []
    for position in wrong[np.argsort(-outcomes.confidences[wrong], kind="stable")][:MISTAKES]:
        row = int(subset.rows[position])
        image = subset.split.image(row, max(preprocessing.decode_size, for_display.decode_size))
        picture = Image.fromarray(for_display.pixels(image))
        heat = grad_cam(model, preprocessing.normalise(torch.tensor(preprocessing.pixels(image)[None], device=device)))
        overlay = "" if heat is None else _embedded(_with_heat(picture, heat[0].cpu().numpy()), "Its heat map")
        truth, answer = names[outcomes.labels[position]], names[outcomes.predictions[position]]
        cards.append(
            f"<figure>{_embedded(picture, truth)}{overlay}<figcaption><b>{_text(truth)}</b> taken for "
            f"<b>{_text(answer)}</b> at {outcomes.confidences[position]:.0%}"
            f"<small>{_text(Path(*Path(subset.split.name(row)).parts[-2:]))}</small></figcaption></figure>"
        )
    return "".join(cards) or "<p>There are none.</p>"


def _with_heat(picture: Image.Image, heat: np.ndarray) -> Image.Image:
    smooth = np.asarray(Image.fromarray(heat).resize(picture.size, Image.Resampling.BICUBIC)).clip(0, 1)
    colours = Image.fromarray(colormaps["inferno"](smooth, bytes=True)).convert("RGB")
    return Image.blend(picture.convert("L").convert("RGB"), colours, 0.6)


def _unsure_plot(outcomes: Outcomes) -> str:
    hits = outcomes.hits[np.argsort(-outcomes.confidences, kind="stable")]
    kept = np.arange(1, len(hits) + 1)
    shown = np.unique(np.linspace(len(hits) // 10, len(hits) - 1, 500).astype(int))  # fewer answers are all noise
    figure, (axes,) = panels(1, 1, (5.5, 3.4))
    axes.plot((100 - 100 * kept / len(hits))[shown], (100 * hits.cumsum() / kept)[shown], color=style(0)["color"])
    axes.set(xlabel="least sure answers set aside (%)", ylabel="right among the rest (%)")
    return _embedded(figure, "Accuracy as unsure answers are set aside")


def _unsure_table(outcomes: Outcomes) -> str:
    rows = []
    for threshold in THRESHOLDS:
        if (sure := outcomes.confidences >= threshold).any():
            rows.append((f"{threshold:g}", f"{1 - sure.mean():.1%}", f"{outcomes.hits[sure].mean():.1%}"))
    return _table(["threshold", "set aside", "right among the rest"], rows)


def _csv(subset: Subset, names: list[str], outcomes: Outcomes) -> str:
    writer = csv.writer(content := io.StringIO())
    writer.writerow(["image", "class", "prediction", "probability", "right"])
    answers = zip(subset.rows.tolist(), outcomes.labels, outcomes.predictions, outcomes.confidences, strict=True)
    for row, label, prediction, confidence in answers:
        words = subset.split.name(row), names[label], names[prediction]
        writer.writerow([*map(as_cell, words), f"{confidence:.6f}", int(label == prediction)])
    return content.getvalue()
