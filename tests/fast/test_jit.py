import importlib
import sys

import numba
import pytest

from timm_foldnet.fast import jit

CALLER = """
from timm_foldnet.fast.jit import cached_jit
from jit_callee import factor

@cached_jit()
def scale(x):
    return x * factor()
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Imports a kernel afresh, as a new process would. Returns its result, and whether it came from the cache."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    (tmp_path / "jit_caller.py").write_text(CALLER)

    def run(factor=2):
        (tmp_path / "jit_callee.py").write_text(f"import numba\nfactor = numba.njit(lambda: {factor})")
        jit._source_digest.cache_clear()
        importlib.invalidate_caches()
        scale = importlib.import_module("jit_caller").scale
        result = scale(10)
        del sys.modules["jit_caller"], sys.modules["jit_callee"]
        return result, bool(scale.stats.cache_hits)

    return run


def test_an_edit_to_a_called_function_compiles_the_caller_again(run):
    assert [run(2), run(2), run(3), run(3)] == [(20, False), (20, True), (30, False), (30, True)]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:100], lambda b: b[:900] + bytes(40 * [7]) + b[940:]])
def test_a_damaged_file_is_replaced(run, tmp_path, damage):
    run()
    (file,) = tmp_path.rglob("*.nbc")
    file.write_bytes(damage(file.read_bytes()))
    assert [run(), run()] == [(20, False), (20, True)]


def test_it_works_with_nowhere_to_write(run, tmp_path, monkeypatch):
    for name in ("__pycache__", "home"):  # files in place of the folders stop root too
        (tmp_path / name).touch()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    assert [run(), run()] == [(20, False), (20, False)]


def test_it_works_when_the_file_cannot_be_written(run, tmp_path):
    run()
    (file,) = tmp_path.rglob("*.nbc")
    file.unlink()
    file.mkdir()
    assert run() == (20, False)
