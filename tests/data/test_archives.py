import os
import random
import shutil
import zipfile
from pathlib import Path

import pytest
from data.made_files import found, lay_out, png, put, summary

from timm_foldnet import FoldNetError
from timm_foldnet.data.sources import open_dataset

PETS = {"train": "0:cat 1:dog"}


def zipped(path, members, **options):
    with zipfile.ZipFile(path, "w", **options) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar", "zstdtar"])
def test_an_archive_reads_as_its_folder_and_is_unpacked_once(tmp_path, kind):
    lay_out(tmp_path / "in", "pets/cat/1.png pets/dog/1.png __MACOSX/pets/cat/._1.png pets/cat/._1.png")
    archive = shutil.make_archive(tmp_path / "photos", kind, tmp_path / "in")
    first, again = open_dataset(archive), open_dataset(archive)
    assert summary(first) == PETS and first.splits["train"].name(1) == f"{archive}/pets/dog/1.png"
    assert first.splits["train"].fingerprint == again.splits["train"].fingerprint


@pytest.mark.parametrize("kind", ["tar", "gztar", "bztar", "xztar", "zstdtar"])
@pytest.mark.parametrize("filler", [b"", b"\xff", b"\0"], ids=["cut short", "overwritten", "blanked"])
def test_a_damaged_tar_is_refused_whatever_its_compression(tmp_path, kind, filler):
    for number in range(30):  # several compressed blocks, so that the first of them is whole
        put(tmp_path / f"in/cat/{number}.png", random.Random(number).randbytes(40_000).hex())
    archive = Path(shutil.make_archive(tmp_path / "photos", kind, tmp_path / "in"))
    whole = archive.read_bytes()
    middle = len(whole) // 2
    archive.write_bytes(whole[:middle] + (filler * (middle // 2) + whole[-middle // 2 :] if filler else b""))
    with pytest.raises(FoldNetError, match="not a whole zip or tar"):
        found(archive)


def test_a_changed_archive_is_read_afresh_and_a_damaged_image_is_named_inside_it(tmp_path):
    assert found(zipped(tmp_path / "download", {"cat\\1.png": png(0), "dog\\1.png": png(1)})) == PETS
    split = open_dataset(str(zipped(tmp_path / "download", {"cat/1.png": "x"}))).splits["train"]
    with pytest.raises(FoldNetError, match=r"download/cat/1\.png"):
        split.image(0)


@pytest.mark.parametrize(("name", "encoding"), [("Möwe", "cp850"), ("Möwe", "utf-8"), ("向日葵玫瑰", "gbk")])
def test_names_in_a_zip_that_does_not_state_their_encoding(tmp_path, name, encoding):
    raw = name.encode(encoding)
    archive = zipped(tmp_path / "birds.zip", {"Q" * len(raw) + "/1.png": png(0)})
    archive.write_bytes(archive.read_bytes().replace(b"Q" * len(raw), raw))
    assert open_dataset(str(archive)).classes == [name]


def test_a_folder_of_one_zip_for_each_split(tmp_path):
    zipped(tmp_path / "train.zip", {"train/cat/1.png": png(0), "train/dog/1.png": png(1)})
    zipped(tmp_path / "test.zip", {"cat/1.png": png(2)})
    assert found(tmp_path) == PETS | {"test": "2:cat"}


def test_a_link_in_a_tar_is_a_copy_and_never_leads_outside(tmp_path):
    lay_out(tmp_path / "in", "cat/1.png dog/1.png")
    os.link(tmp_path / "in/cat/1.png", tmp_path / "in/cat/2.png")
    (tmp_path / "in/dog/2.png").symlink_to("1.png")
    assert found(shutil.make_archive(tmp_path / "a", "tar", tmp_path / "in")) == {"train": "0:cat 0:cat 1:dog 1:dog"}
    (tmp_path / "in/dog/up").symlink_to(tmp_path)
    with pytest.raises(FoldNetError, match="links to no file in it"):
        found(shutil.make_archive(tmp_path / "b", "tar", tmp_path / "in"))


def test_nothing_is_written_outside_the_unpacked_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FOLDNET_CACHE", str(tmp_path / "cache"))
    with pytest.raises(FoldNetError, match="leads outside"):
        found(zipped(tmp_path / "a.zip", {"cat/1.png": png(0), "../../../escaped.png": png(0)}))
    with pytest.raises(FoldNetError, match="no images"):
        found(zipped(tmp_path / "b.zip", {str(tmp_path / "escaped.txt"): "x"}))
    assert not list(tmp_path.glob("escaped.*")) and not list(tmp_path.rglob("*.png"))


def test_an_archive_that_is_cut_short_nested_or_explodes_is_refused(tmp_path, monkeypatch):
    whole = zipped(tmp_path / "whole.zip", {"cat/1.png": png(0)}).read_bytes()
    put(tmp_path / "cut.zip", whole[:-30])
    with pytest.raises(FoldNetError, match="not a whole zip or tar"):
        found(tmp_path / "cut.zip")
    with pytest.raises(FoldNetError, match=r"outer\.zip holds the archives 'train\.zip'"):
        found(zipped(tmp_path / "outer.zip", {"train.zip": whole}))
    monkeypatch.setattr("timm_foldnet.data.archives.ALWAYS_ALLOWED_BYTES", 10**5)
    with pytest.raises(FoldNetError, match="more than 100 times its size"):
        found(zipped(tmp_path / "zeros.zip", {"a/1.png": bytes(10**6)}, compression=zipfile.ZIP_DEFLATED))


def test_an_archive_opens_without_a_cache(tmp_path, monkeypatch):
    put(tmp_path / "file")
    monkeypatch.setenv("FOLDNET_CACHE", str(tmp_path / "file" / "cache"))
    assert found(zipped(tmp_path / "a.zip", {"cat/1.png": png(0), "dog/1.png": png(1)})) == PETS
