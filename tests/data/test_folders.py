import re
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.made_files import SMALL, contents, found, lay_out, png, put
from PIL import Image

from timm_foldnet import FoldNetError
from timm_foldnet.data.cache import load_pixels
from timm_foldnet.data.labels import match, readable
from timm_foldnet.data.listing import image_files
from timm_foldnet.data.sources import open_dataset


@pytest.mark.parametrize("name", ["val", "Valid", "VALIDATION"])
def test_split_folders_are_never_classes_and_labels_match_by_name(tmp_path, name):
    for shade, label in enumerate(["ant", "bee", "cat"]):
        put(tmp_path / "Train" / label / "a.JPG", shade)
    put(tmp_path / name / "cat" / "b.png", 9)
    dataset = open_dataset(str(tmp_path))
    assert dataset.classes == ["ant", "bee", "cat"] and contents(dataset, "val") == [(9, "cat")]


def test_clutter_is_passed_over_and_numbers_sort_naturally(tmp_path):
    for label in ["10", "2", "1"]:
        put(tmp_path / label / "a b.png", int(label))
    for clutter in [
        "__MACOSX/1/a.png",
        ".ipynb_checkpoints/a.png",
        "1/.ipynb_checkpoints/a.png",
        "1/._a.png",
        "2/Thumbs.db",
    ]:
        put(tmp_path / clutter, 99)
    dataset = open_dataset(str(tmp_path))
    assert dataset.classes == ["1", "2", "10"] and contents(dataset, "train") == [(1, "1"), (2, "2"), (10, "10")]


@pytest.mark.parametrize("split", ["train", "val/bus"])
def test_classes_beside_a_split_folder_are_ambiguous(tmp_path, split):
    put(tmp_path / "bus" / "a.png")
    put(tmp_path / split / "a.png")
    with pytest.raises(FoldNetError, match="names a split"):
        open_dataset(str(tmp_path))


def test_an_accent_is_one_class_however_it_is_stored(tmp_path):
    put(tmp_path / "train" / "café" / "a.png")
    put(tmp_path / "val" / unicodedata.normalize("NFD", "café") / "a.png")
    assert open_dataset(str(tmp_path)).classes == ["café"]


def test_tiny_imagenet_as_downloaded(tmp_path):
    root = tmp_path / "tiny-imagenet-200"
    for shade, wnid in enumerate(["n01443537", "n01629819"]):
        put(root / "train" / wnid / "images" / "a.JPEG", shade)
        put(root / "val" / "images" / f"val_{shade}.JPEG", 10 + shade)
    put(root / "test" / "images" / "test_0.JPEG")
    (root / "val" / "val_annotations.txt").write_text(
        "val_0.JPEG\tn01629819\t0\t0\t9\t9\r\nval_1.JPEG\tn01443537\t0\t0\t9\t9\r\n"
    )
    for source in (root, tmp_path):
        dataset = open_dataset(str(source))
        assert list(dataset.splits) == ["train", "val"]
        assert contents(dataset, "val") == [(10, "n01629819"), (11, "n01443537")]
    names = readable(dataset.classes)
    assert names[0].startswith("goldfish") and match(np.array([0, 1]), dataset.classes, names[::-1]).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set/training_set/{}", "test_set/test_set/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("archive/data/TrainImages/{}", "archive/data/TestImages/{}"),
        ("train2017/images/{}", "testset/images/{}"),
        ("train/pets/{}", "test/pets/{}"),
        ("{}/train", "{}/Testing"),
    ],
)
def test_splits_under_other_names_doubled_or_below_the_classes(tmp_path, train, test):
    lay_out(tmp_path, " ".join(f"{split.format(name)}/1.png" for split in (train, test) for name in ("cat", "dog")))
    assert found(tmp_path) == {"train": "0:cat 1:dog", "test": "2:cat 3:dog"}


@pytest.mark.parametrize(
    "extra", ["test/1.png", "test/test/1.png", "test/unknown/1.png", "seg_pred/seg_pred/1.png", "train_aug/cat/1.png"]
)
def test_a_folder_without_classes_or_a_split_is_left_out_and_named(tmp_path, capsys, extra):
    lay_out(tmp_path, f"train/cat/1.png train/dog/1.png {extra}")
    assert found(tmp_path) == {"train": "0:cat 1:dog"}
    assert capsys.readouterr().err.startswith(extra.split("/")[0] + "/ ")


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        ("bullet_train/1.png test_tube/1.png", "0:bullet_train 1:test_tube"),
        ("freight_train/images/1.png bus/images/1.png", "0:freight_train 1:bus"),
        ("pets/cat/1.png pets/dog/1.png", "0:cat 1:dog"),
        ("cat/siamese/1.png cat/tabby/1.png dog/pug/1.png dog/collie/1.png", "0:cat 1:cat 2:dog 3:dog"),
        ("train/bus/1.png train/train/1.png", "0:bus 1:train"),
        ("A/1.png a/1.png", "0:A 1:a"),
        ("cat/1.png", "0:cat"),
        ("cat/1.png dog/1.png no_label/1.png", "0:cat 1:dog"),
        (
            "cat/1.jpe cat/photo dog/1.jpg_large dog/2.jpg?w=8 dog/2.jpg.bak dog/2.jpg_original",
            "0:cat 1:cat 2:dog 3:dog",
        ),
    ],
)
def test_classes_that_only_look_like_something_else(tmp_path, images, expected):
    assert found(lay_out(tmp_path, images)) == {"train": expected}


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        ("lernen/cat/1.png lernen/dog/1.png probe/cat/1.png probe/dog/1.png", "both hold 'cat', 'dog'"),
        ("cat/1.png dog/1.png pets/cat/1.png pets/dog/1.png", "holds the classes 'cat', 'dog' again"),
        ("cat/1.png dog/1.png split/train/cat/1.png split/val/cat/1.png", "has split folders"),
        ("tr/cat/1.png tr/dog/1.png te/cat/1.png", "both hold 'cat'"),
        ("set/Training/a/1.png set/Training/b/1.png set/more/1.png papers/1.png", "has split folders"),
        ("images/cat/1.png images/dog/1.png masks/1.png", "the classes seem to be in"),
        ("train/cat/1.png training/cat/1.png", "both the train split"),
        ("train/cat/1.png train/dog/1.png val/cats/1.png val/dog/1.png", "'cat' only in train, and 'cats' only in val"),
        ("train/cat/1.png train/dog/1.png val/0/1.png val/1/1.png", "share no class"),
        ("cat/1.png dog/1.png 3.png", "3.png is in no class folder"),
        ("images/1.png", "has images such as 1.png, with no class folders"),
        ("train/cat.1.png test/1.png", "with no class folders and no label file"),
        ("cat/1.nef dog/1.nef", r"its files: 2 \.nef"),
    ],
)
def test_an_ambiguous_layout_is_described(tmp_path, images, cause):
    with pytest.raises(FoldNetError, match=cause):
        open_dataset(str(lay_out(tmp_path, images)))


def test_other_splits_take_the_training_splits_spelling(tmp_path):
    lay_out(tmp_path, "train/sea_lion/1.png train/01/1.png train/-1/1.png val/Sea-Lion/1.png val/1/1.png")
    assert found(tmp_path) == {"train": "0:sea_lion 1:01 2:-1", "val": "3:sea_lion 4:01"}


@pytest.mark.parametrize(
    "links", [{"train/a/x": "../b", "train/b/x": "../a"}, {"train/c": "a"}, {"val": "train"}, {"train/a/x": "../.."}]
)
def test_folders_that_link_to_each_other_are_refused(tmp_path, links):
    lay_out(tmp_path, "train/a/1.png train/b/1.png")
    for link, target in links.items():
        (tmp_path / link).symlink_to(target)
    with pytest.raises(FoldNetError, match="Remove the link"):
        open_dataset(str(tmp_path))


def test_links_to_elsewhere_are_followed_and_a_plain_listing_counts_a_folder_once(tmp_path):
    lay_out(tmp_path, "set/train/a/1.png store/1.png set/test/a/1.png")
    (tmp_path / "set/train/b").symlink_to(tmp_path / "store")
    (tmp_path / "set/val").symlink_to("test")
    assert found(tmp_path / "set") == {"train": "0:a 1:b", "val": "2:a", "test": "2:a"}
    assert len(list(image_files(tmp_path))) == 3


def test_pictures_in_formats_that_cannot_be_read_are_counted(tmp_path, capsys):
    assert found(lay_out(tmp_path, "a/1.png a/2.CR2 b/1.png c/1.jxl")) == {"train": "0:a 2:b"}
    assert "2 files such as 2.CR2 are not used, because .cr2, .jxl" in capsys.readouterr().err


def test_stray_files_do_not_take_the_place_of_class_folders(tmp_path):
    strays = {
        "LICENSE.txt": "cat/1.png by Ann\ndog/1.png by Bob\n",
        "labels.txt": "cat\ndog\n",
        "predictions.csv": "file,label\ncat/1.png,dog\n",
        "metadata.csv": "file_name,text\ncat/1.png,a cat on a mat\n",
        "notes.json": "{",
        "README.md": "---\n: [\n---\n",
        "broken.parquet": "x",
    }
    lay_out(tmp_path, "cat/1.png dog/1.png", strays)
    pq.write_table(pa.table({"embedding": [[0.5]]}), tmp_path / "features.parquet")
    pq.write_table(pa.table({"image": [png(9)], "label": ["owl"]}), tmp_path / "cat/train.parquet")
    assert found(tmp_path) == {"train": "0:cat 1:dog"}


def test_a_table_under_an_unusual_name_is_pointed_out(tmp_path, capsys):
    lay_out(tmp_path, "cat/1.png dog/1.png", {"mine.csv": "file,label\ncat/1.png,tabby\n"})
    assert found(tmp_path) == {"train": "0:cat 1:dog"}
    assert capsys.readouterr().err.count("To use mine.csv instead") == 1


def test_unreadable_images_are_listed_and_left_out_and_sound_ones_checked_once(tmp_path, capsys, monkeypatch):
    lay_out(tmp_path, "a/1.png b/3.png", {"a/0.jpg": "<html>", "b/2.png": png(5)[:45]})
    (tmp_path / "b/4.png").symlink_to("gone.png")
    with pytest.raises(
        FoldNetError, match=r"0\.jpg.*--skip-unreadable. Other unreadable images \(2\): .*2\.png, .*4\.png"
    ):
        load_pixels(open_dataset(str(tmp_path)).splits["train"], SMALL)
    assert found(tmp_path, skip_unreadable=True) == {"train": "0:a 1:b"}
    opened, real_open = [], Image.open
    monkeypatch.setattr(Image, "open", lambda file, **options: opened.append(file) or real_open(file, **options))
    capsys.readouterr()
    split = open_dataset(str(tmp_path), skip_unreadable=True).splits["train"]
    assert re.findall(r"/(\d\.\w+):", capsys.readouterr().err) == ["0.jpg", "2.png", "4.png"]
    assert {Path(file).name for file in opened} == {"0.jpg", "2.png", "4.png"}
    assert (split.name(1), split.encoded(1)) == (str(tmp_path / "b/3.png"), png(1))
    put(tmp_path / "a/0.jpg", 7)
    assert found(tmp_path, skip_unreadable=True) == {"train": "0:a 1:b 7:a"}
