"""A complexity study's report. Runs that failed or diverged are marked wherever a score stands."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from timm_foldnet.studies.complexity import plots
from timm_foldnet.studies.complexity.analysis import CLAIMS, NEAR, Claim, Findings, pooled
from timm_foldnet.studies.complexity.design import Design
from timm_foldnet.studies.complexity.networks import Network, series_title, short_name
from timm_foldnet.studies.complexity.orders import Regime
from timm_foldnet.studies.reporting import no_verdict, write_report
from timm_foldnet.studies.statistics import FEWEST_SAMPLES, shown
from timm_foldnet.tables import as_text, table

METHOD = (
    "Top-1 is in percent. Beside a score, ± is one standard deviation over repeats and class orders, as is a plot's "
    f"band. Beside any other figure, and in the answer above, it is the 95% interval, from {FEWEST_SAMPLES} repeats or "
    "class orders on. Parameters include the head for the most classes. "
    "A cross on a plot's lower edge marks a run that failed or diverged. "
    "Chance is the score of always answering with the largest class."
)
CHOICE = (
    f"A model is as good as the most accurate one if it is within {NEAR:g} point, or within the standard error that so "
    "many images leave. They are chosen on the images that score them, so a narrow win may be luck."
)
GAIN = "Which way to grow: points of top-1 for twice the parameters or, where two models have one size, for the change."


def report(folder: Path) -> str:
    """Write report.md, the table of runs and the plots from the results there are. Returns the report."""
    design = (found := Findings(folder)).design
    parts = [f"{_schedule(design)} {METHOD}"]
    if len(design.networks()) > 1:
        plots.by_parameters(found, folder / "parameters.png")
        parts += ["## Which model", CHOICE, choices(found, design.regimes), "![Accuracy by parameters](parameters.png)"]
    if design.series:
        plots.by_classes(found, design.series, folder / "scaling.png")
        parts += ["## Scaling", "![Accuracy by classes as models scale](scaling.png)"]
    if any(len(series) > 1 for series in design.series):
        parts += [GAIN]
        for regime in design.regimes:
            parts += [f"### {regime.title.capitalize()}", gains(found, regime)]
    for series in design.series:
        parts += [f"## {as_text(series_title(series))}", *filter(None, [claims(found, series)])]
        for regime in design.regimes:
            parts += [f"### {regime.title.capitalize()}", accuracy(found, series, regime)]
    if design.compared:
        plots.by_classes(found, [design.compared], folder / "architectures.png")
        parts += ["## Architectures" + (f" at {design.budget:,} parameters" if design.budget else "")]
        parts += ["![Accuracy by classes for each architecture](architectures.png)"]
        for regime in design.regimes:
            parts += [f"### {regime.title.capitalize()}", accuracy(found, design.compared, regime)]
    rows = {
        point.run_name: {"model": point.network.label, **found.facts[point.network.key], "regime": point.regime.label}
        | {"classes": point.classes, "order": point.order, "repeat": point.repeat}
        for point in design.points()
    }
    return write_report(folder, "Complexity study", answer(found), rows, parts)


def answer(found: Findings) -> str:
    """Which model the most classes need, and whether it is clearly the most accurate."""
    regime, design = found.design.regimes[0], found.design
    reached = [k for k in found.steps(regime) if any(found.scores(n, regime, k) for n in design.networks())]
    if not reached:
        return f"**No answer yet:** no run has finished in which {regime.title}."
    if not (chosen := found.choices(regime, classes := reached[-1])):
        return f"**No model is clearly above chance** on {classes:,} classes. Train for longer, or on more images."
    best, smallest = chosen
    top1, rival = pooled(found.scores(best, regime, classes)), found.closest_rival(best, regime, classes)
    about = f"{as_text(best.label)} ({found.parameters(best):,} parameters)"
    score = f"{top1.text('.1f')}% top-1"
    if top1.freedom + 1 < FEWEST_SAMPLES:
        return no_verdict(f"on {classes:,} classes, {about} {'leads with' if rival else 'has'} {score}", top1, "repeat")
    orders = {order for order, _ in found.scores(best, regime, classes)}
    over = f"95% interval over {top1.freedom + 1} {'class orders' if len(orders) >= FEWEST_SAMPLES else 'repeats'}"
    if rival is None:
        fall = found.fit(best, regime)[0]
        trend = "" if fall.sign is None else f" Twice the classes change that by {fall.text('+.1f')} points."
        return f"**On {classes:,} classes, {about} reaches {score}** ({over}).{trend}"
    lead = f"{rival[1].text('.1f')} points ahead of {as_text(rival[0].label)} ({over})"
    if rival[1].sign == 1:
        first = f"**On {classes:,} classes, the most accurate model is {about}:** it has {score}, {lead}."
    else:
        first = f"**On {classes:,} classes, no model is clearly the most accurate:** {about} has {score}, {lead}."
    if smallest.key == best.key:
        return f"{first} No smaller model comes near it."
    behind = found.lead(best, smallest, regime, classes).text(".1f")
    size = f"{found.parameters(smallest):,} parameters"
    return f"{first} The smallest that comes near it is {as_text(smallest.label)} ({size}), {behind} points behind."


def _schedule(design: Design) -> str:
    recipe = design.training()
    text = f"A run has {'up to ' if recipe.patience else ''}{recipe.epochs} epochs"
    text += f", which repeat a small subset to reach about {design.min_steps:,} steps." if design.min_steps else "."
    if design.per_class:
        text += f" In the growing regime a class brings up to {design.per_class:,} images."
    if design.references:
        names = ", ".join(Path(name).name for name in design.references)
        text += f" Easy classes come first, as judged by {as_text(names)}."
    return text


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


def gains(found: Findings, regime: Regime) -> str:
    """A row for each pair of neighbours in each series."""

    def row(first: Network, second: Network, series: Sequence[Network]) -> list[object]:
        before, after = (short_name(network, series) for network in (first, second))
        step = f"{before} to {after}" if series[0].name in before else f"{series[0].name} {before} to {after}"
        cells = (found.gain(first, second, regime, k).text("+.1f") for k in found.steps(regime))
        return [step, f"{2 ** found.doublings(first, second):.1f}x", *cells]

    rows = (row(first, second, series) for series in found.design.series for first, second in pairwise(series))
    return table(["gain from", "parameters", *_counts(found, regime)], rows)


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
    def row(regime: Regime, classes: int) -> list[object]:
        scored, chance = found.baseline(regime, classes)
        about = [regime.title, f"{classes:,}", shown(scored, ",.0f"), f"{chance:.1f}"]
        if not (chosen := found.choices(regime, classes)):
            return [*about, "none is clearly above chance" if scored > 0 else "-", *["-"] * 4]
        cells = (cell for network in chosen for cell in (network.label, _score(found, network, regime, classes)))
        return [*about, *cells, f"{found.parameters(chosen[1]):,}"]

    header = ["regime", "classes", "scored images", "chance", "most accurate", "top-1", "smallest as good", "top-1"]
    return table([*header, "parameters"], (row(regime, k) for regime in regimes for k in found.steps(regime)))
