import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT

from timm_foldnet.tables import table
from timm_foldnet.terminal import fitted_markdown

NUMBER = re.compile(r"[+-]?\d[\d,.]*\d%?(?: ± [\d.]*\d)?")


@given(st.sampled_from(["folding", "complexity"]), st.integers(30, 200))
def test_a_report_fits_any_width_with_every_number_whole(study, columns):
    markdown = (ROOT / "benchmarks" / "results" / study / "report.md").read_text(encoding="utf-8")
    text = fitted_markdown(markdown, columns)
    assert max(map(len, text.splitlines())) <= columns
    assert set(NUMBER.findall(text)) == set(NUMBER.findall(markdown))


def test_a_wide_table_comes_in_parts_that_repeat_the_names_and_users_text_stays_as_it_is():
    markdown = table(["name", "a", "b", "c"], [["x | *y*", "1.25 ± 0.50", "", "10,000"], ["z", "-3.00", "7%", "2"]])
    assert fitted_markdown(markdown, 26).splitlines() == [
        "name     a            b",
        "-------  -----------  --",
        "x | *y*  1.25 ± 0.50",
        "z        -3.00        7%",
        "",
        "name     c",
        "-------  ------",
        "x | *y*  10,000",
        "z        2",
    ]


@pytest.mark.parametrize("command", [["list"], ["graph", "foldnet3_h64_n16"]])
def test_a_command_fits_the_terminal_and_gives_a_pipe_whole_rows(command, cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    piped = cli(*command)[1]
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = cli(*command)[1]
    assert max(map(len, shown.splitlines())) <= 60 < max(map(len, piped.splitlines()))
    assert set(NUMBER.findall(shown)) == set(NUMBER.findall(piped))


def test_a_command_that_succeeds_prints_no_error_as_it_exits():
    done = subprocess.run([sys.executable, ROOT / "foldnet_launcher.py", "list"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "") and "foldnet3_h128_n16" in done.stdout
