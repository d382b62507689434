"""Run timm's own model tests on our models: python -m benchmarks.conformance TIMM_SDIST_FOLDER [PATTERN...]

timm's suite collects its cases from `timm.list_models`, partly by the names of timm's own modules. Here that
function lists ours only, for those cases too, and the count of tests that really ran is printed.
"""

import sys
from collections import Counter
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import pytest
import timm

import timm_foldnet  # noqa: F401

OURS = ("foldnet*", "base_*")


class OnlyOurs:
    def __init__(self) -> None:
        self.outcomes: Counter[tuple[str, str]] = Counter()

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        items[:] = [item for item in items if any(fnmatch(item.name, f"*[[-]{ours}") for ours in OURS)]

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or report.outcome != "passed":
            self.outcomes[report.head_line.partition("[")[0], report.outcome] += 1


def main(sdist: str, *patterns: str) -> int:
    list_models = timm.list_models

    def our_models(*args: Any, module: Any = "", **kwargs: Any) -> list[str]:
        names = list_models(*args, **kwargs)
        return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns or OURS)]

    timm.list_models = our_models  # type: ignore[assignment]
    plugin = OnlyOurs()
    arguments = [str(Path(sdist, "tests", "test_models.py")), "-q", "--import-mode=importlib", "--disable-warnings"]
    # The suite's time limits are too short for our largest model on one core.
    code = pytest.main([*arguments, "-p", "no:cacheprovider", "-p", "no:timeout"], plugins=[plugin])
    for (test, outcome), count in sorted(plugin.outcomes.items()):
        print(f"{count:4} {outcome:8} {test}")
    return int(code)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
