"""The folding study's answer, and the published studies' files."""

import json
import shutil

import pytest
from support import ROOT

from timm_foldnet import FoldNetError
from timm_foldnet.studies import folder as store
from timm_foldnet.studies.complexity import report as complexity
from timm_foldnet.studies.complexity.analysis import Findings
from timm_foldnet.studies.folding.analysis import Run, finished_runs
from timm_foldnet.studies.folding.design import Cell, read_design
from timm_foldnet.studies.folding.report import answer, tables

PUBLISHED = ROOT / "benchmarks" / "results"
CELLS = [Cell(1, 12, 64, None), Cell(3, 12, 64, None)]


def paired(gains):
    rows = [(80 + seed, 80 + seed + gain) for seed, gain in enumerate(gains)]
    return [
        Run(cell, seed, top1, [top1]) for seed, row in enumerate(rows) for cell, top1 in zip(CELLS, row, strict=True)
    ]


def test_two_seeds_that_agree_by_luck_give_no_interval_and_no_verdict():
    runs = paired([-2.78, -2.82])
    assert answer(runs).startswith(
        "**No verdict yet:** against d = 1, d = 3 changed top-1 by -2.80 points, but 2 seeds"
    )
    found = tables(CELLS, runs, {})
    assert "| d = 3 | 2 | -2.80 | - | - |" in found["effects"] and "±" not in "".join(found.values())


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ([0.9, 1.0, 1.1], "**Folding helped:** against d = 1, d = 3 changed top-1 by +1.00 ± 0.25 points"),
        ([-0.9, -1.0, -1.1], "**Folding hurt:**"),
        ([-1, 1, 3], "**Folding made no clear difference:**"),
        ([2, 2, 2], "**No verdict:**"),
    ],
)
def test_the_verdict_follows_the_interval(gains, expected):
    assert answer(paired(gains)).startswith(expected)


def test_without_a_baseline_there_is_no_verdict():
    assert answer(paired([1, 2, 3])[1::2]).startswith("**No verdict on folding:**")


def test_the_published_reports_open_with_the_answer_of_their_stored_runs():
    folding = finished_runs(read_design(PUBLISHED / "folding"), PUBLISHED / "folding")
    answers = {"folding": answer(folding), "complexity": complexity.answer(Findings(PUBLISHED / "complexity"))}
    for (study, text), runs in zip(answers.items(), (40, 715), strict=True):
        assert (PUBLISHED / study / "report.md").read_text(encoding="utf-8").splitlines()[2] == text
        assert len(store.results(PUBLISHED / study)) == runs and not any((PUBLISHED / study).glob("results/*"))


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(ROOT / "tests" / "studies" / "format1", tmp_path / "old")


def test_packing_loses_nothing_and_leaves_a_failed_run_to_be_tried_again(old, tmp_path):
    store.write_result(old, "broken", {"status": store.FAILED, "error": "no memory"})
    before = store.results(old)
    store.pack(old)
    assert store.results(old) == before and [path.stem for path in old.glob("results/*")] == ["broken"]
    store.write_result(old, "broken", {"status": store.DIVERGED, "error": "NaN"})
    store.pack(old)
    assert len(store.results(old)) == 2 and store.read_result(old, "broken")["status"] == store.DIVERGED
    shutil.copy(old / store.STUDY, tmp_path)
    store.collect(tmp_path, [old])
    assert store.results(tmp_path) == store.results(old)


@pytest.mark.parametrize("line", ['{"run": "a", "format', "[]", json.dumps({"run": "../a", "format_version": 1})])
def test_a_damaged_pack_names_its_line(old, line):
    store.pack(old)
    with (old / store.PACKED).open("a") as file:
        file.write(line)
    with pytest.raises(FoldNetError, match="damaged at line 2"):
        store.results(old)
