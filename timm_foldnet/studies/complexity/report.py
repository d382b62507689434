"""A complexity study's report. Runs that failed or diverged are marked wherever a score stands."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from timm_foldnet.studies.complexity.analysis import CLAIMS, NEAR, Claim, Findings
from timm_foldnet.studies.complexity.design import Design
from timm_foldnet.studies.complexity.networks import Network, short_name
from timm_foldnet.studies.complexity.orders import Regime
from timm_foldnet.studies.complexity.plots import plot
from timm_foldnet.studies.reporting import write_report
from timm_foldnet.studies.statistics import shown
from timm_foldnet.tables import as_text, table
from timm_foldnet.training.recipes import RECIPES

METHOD = (
    "Top-1 is in percent. Beside a score, ± is one standard deviation over repeats and class orders, as is a plot's "
    "band. Beside any other figure, it is the 95% interval. Parameters include the head for the most classes. "
    "A cross on a plot's lower edge marks a run that failed or diverged."
)


def report(folder: Path) -> str:
    """Write report.md, the table of runs and the plots from the results there are. Returns the report."""
    design = (found := Findings(folder)).design
    parts = [f"{_schedule(design)} {METHOD}"]
    if len(design.networks()) > 1:
        parts += ["## Which model", "These are chosen on the images that score them, so a narrow win may be luck."]
        parts += [choices(found, design.regimes)]
    if design.series:
        plot(found, design.series, folder / "scaling.png")
        parts += ["## Scaling", "![Accuracy by classes as models scale](scaling.png)"]
    for series in design.series:
        parts += [f"## {as_text(title(series))}", *filter(None, [claims(found, series)])]
        for regime in design.regimes:
            parts += [f"### {regime.title.capitalize()}", accuracy(found, series, regime)]
            parts += [gains(found, [series], regime)] * (len(series) > 1)
    if design.compared:
        plot(found, [design.compared], folder / "architectures.png")
        parts += ["## Architectures" + (f" at {design.budget:,} parameters" if design.budget else "")]
        parts += ["![Accuracy by classes for each architecture](architectures.png)"]
        for regime in design.regimes:
            parts += [f"### {regime.title.capitalize()}", accuracy(found, design.compared, regime)]
    rows = {
        point.run_name: {"model": point.network.label, **found.facts[point.network.key], "regime": point.regime.label}
        | {"classes": point.classes, "order": point.order, "repeat": point.repeat}
        for point in design.points()
    }
    return write_report(folder, "Complexity study", rows, parts)


def _schedule(design: Design) -> str:
    recipe = replace(RECIPES[design.recipe], **design.overrides)
    text = f"A run has {'up to ' * bool(recipe.patience)}{recipe.epochs} epochs"
    text += f", which repeat a small subset to reach {design.min_steps:,} steps." if design.min_steps else "."
    if design.per_class:
        text += f" In the growing regime a class brings up to {design.per_class:,} images."
    return text


def title(series: Sequence[Network]) -> str:
    names = ", ".join(short_name(network, series) for network in series)
    return names if names.startswith(series[0].name) else f"{series[0].name}: {names}"


def _counts(found: Findings, regime: Regime) -> list[str]:
    return [f"{k:,} classes" for k in found.steps(regime)]


def _score(found: Findings, network: Network, regime: Regime, classes: int) -> str:
    (top1, spread), lost = found.spread(network, regime, classes), found.lost(network, regime, classes)
    marks = "".join(f" ({lost.count(status)} {status})" for status in sorted(set(lost)))
    return shown(top1, ".1f") + (f" ± {spread:.1f}" if spread >= 0 else "") + marks


def accuracy(found: Findings, networks: Sequence[Network], regime: Regime) -> str:
    """Each model's scores, and its log-linear fit."""

    def row(network: Network) -> list[object]:
        about = network.label, f"{found.parameters(network):,}", shown(found.facts[network.key]["incoherence"], ".3f")
        fall, explained = found.fit(network, regime)
        scores = (_score(found, network, regime, k) for k in found.steps(regime))
        return [*about, *scores, fall.text("+.1f"), shown(explained)]

    header = ["model", "parameters", "incoherence", *_counts(found, regime), "slope for twice the classes", "R²"]
    return table(header, map(row, networks))


def gains(found: Findings, groups: Sequence[Sequence[Network]], regime: Regime) -> str:
    """A row for each pair of neighbours in each series."""

    def row(first: Network, second: Network, series: Sequence[Network]) -> list[object]:
        doublings = found.doublings(first, second)
        step = f"{short_name(first, series)} to {short_name(second, series)}"
        cells = (found.gain(first, second, regime, k).text("+.1f") for k in found.steps(regime))
        return [step, f"{doublings:.1f}" if doublings else "none, so the whole gain", *cells]

    rows = (row(first, second, series) for series in groups for first, second in pairwise(series))
    return table(["gain for twice the parameters", "doublings", *_counts(found, regime)], rows)


def claims(found: Findings, series: Sequence[Network]) -> str | None:
    """The paper's findings in each regime, or None for a series whose models have one size."""

    def cell(claim: Claim, regime: Regime) -> str:
        estimate = found.tested(claim, series, regime)
        return ", ".join(filter(None, (estimate.text("+.2f"), claim.verdict(estimate)))) if estimate else ""

    regimes = found.design.regimes
    rows = [[claim.title, claim.measured_as, *(cell(claim, regime) for regime in regimes)] for claim in CLAIMS]
    rows = [row for row in rows if any(row[2:])]
    return table(["the paper's finding", "measured as", *(r.title for r in regimes)], rows) if rows else None


def choices(found: Findings, regimes: Sequence[Regime]) -> str:
    rows = [
        [regime.title, f"{k:,}", *(cell for n in chosen for cell in (n.label, _score(found, n, regime, k)))]
        for regime in regimes
        for k in found.steps(regime)
        if (chosen := found.choices(regime, k))
    ]
    return table(["regime", "classes", "most accurate", "top-1", f"smallest within {NEAR:g} point", "top-1"], rows)
