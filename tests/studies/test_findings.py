"""The complexity report, on invented scores whose findings are known."""

import math
from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from timm_foldnet.data.dataset import Dataset
from timm_foldnet.studies import folder as store
from timm_foldnet.studies.complexity import report
from timm_foldnet.studies.complexity.analysis import CLAIMS, Findings
from timm_foldnet.studies.complexity.design import FIXED, Design
from timm_foldnet.studies.complexity.networks import parse_series
from timm_foldnet.studies.complexity.orders import Regime

SERIES, FIXED_TOTAL = parse_series("net:width=4,1,16"), Regime(100)  # a series need not be in order of size
DATA = Dataset("x", [], {}, mirror=False)


def invented(folder, top1, series=SERIES, diverged=(), scored=10**5):
    """`top1` takes the logarithms of the parameters and of the classes. A model has as many parameters as its width."""
    design = Design(series=[series], steps=(2, 4, 16), regimes=(Regime(), FIXED_TOTAL))
    grid = asdict(design) | {"facts": {n.key: {"parameters": n.kwargs["width"], "incoherence": 0} for n in series}}
    store.claim(folder, "complexity", DATA, {key: grid.pop(key) for key in FIXED}, grid)
    for point in design.points():
        score = top1(math.log2(point.network.kwargs["width"]), math.log2(point.classes)) + 5 * point.repeat
        noise = np.random.default_rng(list(point.setting.encode())).normal(0, 0.001) * (point.repeat - 1)
        score += noise + point.network.kwargs.get("fold", 0)
        result = {"status": store.FINISHED, "history": [{"eval_top1": score}], "scored": scored}
        lost = {"status": store.DIVERGED, "error": "NaN"}
        store.write_result(folder, point.run_name, lost if point.run_name in diverged else result)
    return Findings(folder)


@settings(max_examples=6)
@given(st.tuples(*[st.sampled_from([-1.0, 0.5, 2.0])] * 3))
def test_each_finding_measures_its_own_term(tmp_path_factory, terms):
    bend, tilt, waning = terms
    found = invented(
        tmp_path_factory.mktemp("study"),
        lambda p, k: 50 - 9 * k + bend * k**2 + tilt * (p - 2) * k - waning * (p - 2) ** 2 + 3 * p,
    )
    estimates = [found.tested(claim, SERIES, FIXED_TOTAL) for claim in CLAIMS]
    # The log classes are 1, 2 and 4: their mean is 7/3, and the line through their squares rises by 36/7.
    expected = [9 - 36 / 7 * bend, 2 * bend, 4 * (3 + tilt * 7 / 3), 4 * tilt, 4 * waning, -10 * tilt]
    assert [estimate.value for estimate in estimates] == pytest.approx(expected, abs=0.01)
    for claim, estimate, value in zip(CLAIMS, estimates, expected, strict=True):
        assert claim.verdict(estimate) == claim.verdicts[2 if value > 0 else 0]
    assert found.tested(CLAIMS[-1], SERIES, Regime()) is None


def test_no_effect_is_undecided_and_a_lost_run_takes_its_repeat_out(tmp_path):
    found = invented(tmp_path, lambda p, k: 80 - 9 * k, diverged={"net-width1-growing-k4-order0-repeat1"})
    text = report.claims(found, SERIES)
    # Two whole repeats are too few for a verdict, so only the fixed total has any.
    assert text.count("held") == 1 and text.count("undecided") == 5
    assert [found.tested(CLAIMS[0], SERIES, regime).freedom for regime in (Regime(), FIXED_TOTAL)] == [1, 2]


def test_the_answer_names_the_best_model_and_the_smallest_near_it(tmp_path):
    answer = report.answer(invented(tmp_path, lambda p, k: 80 - 9 * k + 0.4 * p))
    assert answer.startswith(
        "**On 16 classes, the most accurate model is net width=16 (16 parameters):** it has 50.6 ±"
    )
    assert (
        "0.8 ± 0.0 points ahead of net width=4" in answer and "near it is net width=4 (4 parameters), 0.8 ±" in answer
    )


def test_the_answer_names_no_winner_among_equals_or_on_two_repeats(tmp_path):
    assert "no model is clearly the most accurate" in report.answer(invented(tmp_path / "a", lambda p, k: 80 - 9 * k))
    lost = {f"net-width{width}-growing-k16-order0-repeat1" for width in (1, 4, 16)}
    answer = report.answer(invented(tmp_path / "b", lambda p, k: 80 - 9 * k + p, diverged=lost))
    assert answer.startswith("**No verdict yet:**") and "2 repeats" in answer and "±" not in answer


@pytest.mark.parametrize("widths", ["1,4", "1,4,16,64"])
def test_of_equal_models_one_is_called_the_best_in_at_most_one_study_of_twenty(tmp_path, widths):
    series = parse_series(f"net:width={widths}")
    found, random, wins = invented(tmp_path, lambda p, k: 50, series), np.random.default_rng(0), 0
    for _ in range(300):
        for network in series:
            for _, result in found.runs[network.key, Regime(), 16]:
                result["top1"] = random.normal(50, 2)
        wins += "the most accurate model is" in report.answer(found)
    assert wins / 300 <= 0.075  # two standard errors above 5%


def test_the_smallest_model_within_a_point_is_named(tmp_path):
    found = invented(tmp_path, lambda p, k: 80 - 9 * k + 0.2 * p * k)
    widths = [[network.kwargs["width"] for network in found.choices(Regime(), k)] for k in (2, 4, 16)]
    assert widths == [[16, 1], [16, 4], [16, 16]]


def test_few_images_favour_the_small_model_and_name_none_near_chance(tmp_path):
    found = invented(tmp_path, lambda p, k: 55 - k + p, scored=20)
    assert found.choices(Regime(), 2) is None and "none is clearly above chance" in report.choices(found, [Regime()])
    assert [network.kwargs["width"] for network in found.choices(Regime(), 16)] == [16, 1]


def test_a_series_of_one_size_shows_its_whole_gain_and_claims_nothing_of_size(tmp_path):
    folds = parse_series("net:width=8:fold=1,3")
    found = invented(tmp_path, lambda p, k: 80 - 9 * k, folds)
    assert report.gains(found, Regime()).count("| +2.0 ± 0.0 ") == 3 and not report.claims(found, folds)
