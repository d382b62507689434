import errno
import os
import shutil
import time

import numpy as np
import pytest
from data.made_files import SMALL, lay_out, put, summary

from timm_foldnet.data import cache_store
from timm_foldnet.data.cache import Streamed, cached_array, load_pixels
from timm_foldnet.data.sources import open_dataset


@pytest.fixture
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("own_cache")
    monkeypatch.setenv("FOLDNET_CACHE", str(folder))
    return folder


def test_the_cache_decodes_once_and_notices_changes(tmp_path):
    put(tmp_path / "a" / "1.png", 1)
    first, again = (load_pixels(open_dataset(str(tmp_path)).splits["train"], SMALL) for _ in range(2))
    assert first.filename == again.filename and first.max() == 1
    put(tmp_path / "a" / "1.png", 2)
    assert load_pixels(open_dataset(str(tmp_path)).splits["train"], SMALL).max() == 2


def test_a_set_larger_than_memory_streams_the_same_pixels(digit_folder, monkeypatch):
    split, rows = open_dataset(str(digit_folder)).splits["train"], np.array([5, 59, 0])
    cached = load_pixels(split, SMALL)
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 1000}))
    streamed = load_pixels(split, SMALL)
    assert not isinstance(streamed, np.ndarray) and np.array_equal(streamed[rows], cached[rows])


def test_an_empty_array_is_cached_too(cache):
    cached_array("none", lambda: np.arange(0))
    assert cached_array("none", lambda: np.arange(5)).tolist() == []


def test_changed_files_replace_their_entry(tmp_path, cache):
    for shade in range(3):
        put(tmp_path / "a" / "1.png", shade)
        assert load_pixels(open_dataset(str(tmp_path)).splits["train"], SMALL).max() == shade
    assert len(list(cache.glob("*.npy"))) == 1


def test_the_entries_unused_for_longest_go_and_other_files_stay(cache, monkeypatch):
    monkeypatch.setenv("FOLDNET_CACHE_GB", "0.0000035")  # three arrays
    put(cache / "thesis.npy", bytes(5000))
    computed = []
    for key in "abcadacdb":
        array = cached_array(key, lambda key=key: computed.append(key) or np.full(1000, ord(key), np.uint8))
        assert array.tolist() == [ord(key)] * 1000
        time.sleep(0.01)  # the resolution of a file's time
    assert "".join(computed) == "abcdb"
    assert len(list(cache.glob("*.npy"))) == 4 and (cache / "thesis.npy").exists()


def test_an_unpacked_archive_is_dropped_only_once_its_process_has_ended(tmp_path, cache, monkeypatch):
    archive = shutil.make_archive(tmp_path / "pets", "zip", lay_out(tmp_path / "in", "cat/1.png dog/1.png"))
    dataset = open_dataset(archive)
    monkeypatch.setenv("FOLDNET_CACHE_GB", "0.000009")
    held = cache_store._held
    monkeypatch.setattr(cache_store, "_held", {})  # as another process sees it
    cached_array("large", lambda: np.zeros(8000, np.uint8))
    assert summary(dataset) == {"train": "0:cat 1:dog"} and not list(cache.glob("*.npy"))
    held.pop(next(path for path in held if path.parent == cache)).release()
    cached_array("large", lambda: np.zeros(8000, np.uint8))
    assert not list(cache.glob("*.unpacked")) and len(list(cache.glob("*.npy"))) == 1


@pytest.mark.parametrize("trouble", ["over the limit", "not writable", "disk fills"])
def test_a_cache_that_cannot_take_the_images_streams_them(tmp_path, cache, monkeypatch, capsys, trouble):
    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    split = open_dataset(str(lay_out(tmp_path, "a/1.png b/1.png"))).splits["train"]
    if trouble == "over the limit":
        monkeypatch.setenv("FOLDNET_CACHE_GB", "0")
    elif trouble == "not writable":
        monkeypatch.setenv("FOLDNET_CACHE", str(tmp_path / "a/1.png/cache"))
    else:
        monkeypatch.setattr(os, "fsync", no_space)
    streamed = load_pixels(split, SMALL)
    assert isinstance(streamed, Streamed) and streamed[np.array([1, 0])][:, 0, 0, 0].tolist() == [1, 0]
    assert "They are streamed" in capsys.readouterr().err
    assert load_pixels(split, SMALL, stream=False)[:, 0, 0, 0].tolist() == [0, 1]
    assert cached_array("key", lambda: np.arange(3)).tolist() == [0, 1, 2]
    assert not list(cache.glob("*.npy*")) and not list(cache.glob(".*"))


def test_a_read_only_cache_still_gives_what_it_has(tmp_path, cache, monkeypatch):
    def read_only(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    split = open_dataset(str(lay_out(tmp_path, "a/1.png b/1.png"))).splits["train"]
    stored = load_pixels(split, SMALL)
    monkeypatch.setattr(os, "utime", read_only)
    monkeypatch.setattr(cache_store, "FileLock", read_only)
    assert load_pixels(split, SMALL).filename == stored.filename
