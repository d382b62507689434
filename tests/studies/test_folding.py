import json
import shlex
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import ROOT, same_weights

from timm_foldnet import evaluate
from timm_foldnet.studies import folder as store
from timm_foldnet.studies.folding.analysis import Run, against_incoherence, effect
from timm_foldnet.studies.folding.design import PRESETS, Cell, trials
from timm_foldnet.studies.statistics import mean, slope
from timm_foldnet.training.jobs import SharedData

SMALL = shlex.split(
    "study folding --data digits --folds 1 3 --depths 3 --widths 8 --epochs 2 --amp-dtype float32 --jobs 1"
)


def scores(folder):
    return {name: store.top1(result) for name, result in store.results(folder).items()}


def test_the_presets_are_the_papers_experiments():
    table1, figure9, table2 = (
        trials(PRESETS[name][1], SharedData("digits")) for name in ("table1", "figure9", "table2")
    )
    assert len(table1) == 24 * 2 * 3 and {t.options.recipe for t in (*table1, *figure9, *table2)} == {"paper"}
    assert {"foldnet4_h256_n45-seed2", "foldnet3_h64_n34-seed0"} <= {t.name for t in table1}
    assert [t.options.model for t in figure9] == [f"foldnet{d}_h256_n32" for d in (1, 2, 3, 4)]
    assert [(t.options.model, t.options.epochs, t.options.mixup) for t in table2] == [
        (f"foldnet{d}_h640_n60", 100, mixup) for mixup in (0, 1) for d in (1, 2, 3, 4)
    ]


@given(st.integers(0, 1000), st.integers(3, 12))
def test_intervals_and_slopes_are_scipys(seed, count):
    x, y = np.random.default_rng(seed).normal(size=(2, count))
    found, expected = mean(y), stats.ttest_1samp(y, 0)
    assert (found.value + found.margin, found.p) == pytest.approx(
        (expected.confidence_interval().high, expected.pvalue)
    )
    line = stats.linregress(x, y)
    assert slope(x, y) == pytest.approx((line.slope, line.rvalue))
    shifted = slope([*x, *(x + 3)], [*y, *(y - 7)], [0] * count + [1] * count)
    assert shifted == pytest.approx((line.slope, line.rvalue))


def test_a_gain_of_the_detectable_size_shows_four_times_in_five():
    noise = np.random.default_rng(0).normal(size=(4000, 5))
    size = np.sqrt(np.mean([mean(row).detectable ** 2 for row in noise[:500]]))
    assert (stats.ttest_1samp(noise + size, 0, axis=1).pvalue < 0.05).mean() == pytest.approx(0.8, abs=0.04)


def test_runs_that_tie_claim_no_certainty():
    assert (mean([0.3, 0.3, 0.1 + 0.2]).text(), mean([0.3] * 3).p_text) == ("0.30", "-")


def invented(gain):
    """Accuracy that rises with depth and with the seed, and by `gain` with folding."""
    random, cells = np.random.default_rng(0), [Cell(d, n, 64, None) for d in (1, 2, 3, 4) for n in (12, 24, 48)]
    return [
        Run(cell, seed, 70 + cell.depth / 4 + seed + gain * (cell.wiring > 1) + random.normal(0, 0.05), [])
        for cell in cells
        for seed in range(4)
    ]


def test_depth_alone_makes_a_correlation_that_the_control_removes():
    runs = invented(0)
    assert against_incoherence(runs, False)[1] > 0.7 and against_incoherence(runs, True)[0].p > 0.05


def test_pairing_finds_a_gain_far_smaller_than_the_spread_between_seeds():
    gain, pairs = effect(invented(0.3)[1:], lambda cell: True)  # one baseline is missing, and its three pairs
    assert (pairs, gain.freedom) == (33, 3) and abs(gain.value - 0.3) < gain.margin < 0.15


def test_shards_collect_to_the_whole_study_and_more_seeds_add_to_it(cli, refused, tmp_path):
    whole, first, second, other = (tmp_path / name for name in ("whole", "first", "second", "other"))
    code, _, err = cli(*SMALL, "--seeds", 2, "--output", whole, "--plan")
    assert code == 0 and "4 runs, 4 to do" in err and "cost    about 0:" in err and not whole.exists()
    assert cli(*SMALL, "--seeds", 1, "--output", whole)[0] == 0
    code, out, err = cli(*SMALL, "--seeds", 2, "--output", whole)
    assert code == 0 and "4 runs, 2 to do" in err and (whole / "accuracy-h8.png").exists()
    gains = [scores(whole)[f"foldnet3_h8_n3-seed{n}"] - scores(whole)[f"foldnet1_h8_n3-seed{n}"] for n in (0, 1)]
    assert f"| d = 3 | 2 | {np.mean(gains):+.2f} | - | - |" in out and "**No verdict yet:**" in out

    for index, folder in enumerate((first, second)):
        assert "2 not run" in cli(*SMALL, "--seeds", 2, "--shard", f"{index}/2", "--output", folder)[1]
    assert "Runs: 4 finished" in cli("study", "report", first, second)[1] and scores(first) == scores(whole)

    assert "it has --lr unset, not 0.1" in refused(*SMALL, "--lr", 0.1, "--output", whole)
    cli(*SMALL, "--seeds", 1, "--folds", 1, "--holdout", 0.5, "--output", other)
    assert "it has holdout 0.5, not None" in refused("study", "report", whole, other)
    (whole / "study.json").write_text(json.dumps({"format_version": 2}))
    assert "format version 2" in refused("study", "report", whole)


def test_with_early_stopping_the_report_scores_the_kept_models(cli, tmp_path):
    flags = "--seeds", 2, "--recipe", "adam", "--epochs", 30, "--lr", 0.1, "--patience", 2, "-b", 64
    code, out, err = cli(*SMALL, *flags, "--output", tmp_path)
    assert code == 0 and len({len(result["history"]) for result in store.results(tmp_path).values()}) > 1, err
    for fold in (1, 3):
        kept = [evaluate(tmp_path / "runs" / f"foldnet{fold}_h8_n3-seed{seed}", "digits").top1 for seed in (0, 1)]
        assert f"| 2 | {np.mean(kept):.2f} |" in out


def test_a_named_wiring_keeps_its_runs_when_renamed_and_packed(cli, tmp_path):
    flags = *SMALL, "--folds", 1, "--seeds", 1, "--epochs", 1, "--output", tmp_path
    assert "| 3 | star |" in cli(*flags, "--skips", "star=0,0,0")[1]
    before = store.results(tmp_path)
    assert "| 3 | star |" in cli("study", "report", tmp_path, "--pack")[1] and not any(tmp_path.glob("results/*"))
    _, out, err = cli(*flags, "--skips", "fan=0,0,0")
    assert "2 runs, 0 to do" in err and "| fan | 0,0,0 |" in out and store.results(tmp_path) == before


def test_a_study_notices_any_changed_image(cli, refused, digit_folder, tmp_path):
    data = shutil.copytree(digit_folder, tmp_path / "data")
    flags = *SMALL, "--data", data, "--folds", 1, "--seeds", 1, "--output", tmp_path / "study"
    assert cli(*flags)[0] == 0
    shutil.copy(data / "train/one/0.png", data / "train/one/1.png")
    assert "its data differs" in refused(*flags)


def test_a_diverged_run_is_shown_and_not_tried_again(cli, tmp_path):
    ruinous = *SMALL, "--seeds", 1, "--lr", 1e30, "--skips", "0,1,1", "--output", tmp_path
    code, out, _ = cli(*ruinous)
    assert code == 0 and "Runs: 3 diverged" in out and "| foldnet3_h8_n3-seed0 | diverged | the " in out
    assert (tmp_path / "runs.csv").read_text().count("diverged") == 3 and "0 to do" in cli(*ruinous)[2]


def test_jobs_stopped_by_a_signal_resume_to_the_same_weights(cli, tmp_path):
    flags = [*SMALL, "--seeds", "1", "--epochs", "6", "--jobs", "2", "--output"]
    process = subprocess.Popen([sys.executable, "-m", "foldnet_launcher", *flags, tmp_path / "broken"], cwd=ROOT)
    while not any(tmp_path.glob("broken/runs/*/metrics.jsonl")) and process.poll() is None:
        time.sleep(0.01)
    process.terminate()
    assert process.wait() == 128 + signal.SIGTERM and len(scores(tmp_path / "broken")) < 2
    for name in ("broken", "unbroken"):
        assert cli(*flags, tmp_path / name, "--jobs", 1)[0] == 0
    assert same_weights(*(tmp_path / name / "runs" / "foldnet3_h8_n3-seed0" for name in ("broken", "unbroken")))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--skips", "0,5"), "layer 2 must add to an earlier output"),
        (("--skips", "a b=0,1"), "is no name"),
        (("--skips", "a=0,1", "a=0,0"), "one name of its own"),
        (("--skips", "a=0,1", "b=0,1"), "one name of its own"),
        (("--depths", 5000), "depth must be"),
        (("--seeds", 10**9), "the limit is 100,000"),
        (("--shard", "2/2"), "I from 0 to N - 1"),
        (("--lr", -1), "--lr must be"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(flags, cause, refused, tmp_path):
    assert cause in refused(*SMALL, *flags, "--output", tmp_path / "out") and not (tmp_path / "out").exists()
