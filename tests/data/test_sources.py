import io
import pickle
import shutil
import struct
import tarfile
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import CLASSES, TINY, digit_images, python, shared

from timm_foldnet import FoldNetError
from timm_foldnet.data.cache import load_pixels
from timm_foldnet.data.dataset import hold_out
from timm_foldnet.data.images import Preprocessing
from timm_foldnet.data.labels import match, readable
from timm_foldnet.data.sources import open_dataset

SMALL = Preprocessing((3, 8, 8), "bicubic", 1.0, "center", (0.5,) * 3, (0.5,) * 3)


def put(path, shade=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (8, 8), shade).save(path, "PNG")


def png(shade):
    file = io.BytesIO()
    Image.new("L", (8, 8), shade).save(file, "PNG")
    return file.getvalue()


def contents(dataset, split):
    """Each image's shade with its class name."""
    data = dataset.splits[split]
    return sorted((data.image(i).getpixel((0, 0))[0], dataset.classes[label]) for i, label in enumerate(data.labels))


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


def test_parquet_with_other_column_names_string_labels_and_an_unlabelled_test_split(tmp_path):
    (tmp_path / "data").mkdir()
    pq.write_table(
        pa.table({"photo": [png(1), png(2)], "species": ["owl", "bat"]}), tmp_path / "data/train-0000.parquet"
    )
    pq.write_table(pa.table({"photo": [png(3)], "species": ["owl"]}), tmp_path / "data/validation-0000.parquet")
    pq.write_table(pa.table({"photo": [png(4)], "species": [-1]}), tmp_path / "data/test-0000.parquet")
    dataset = open_dataset(str(tmp_path))
    assert set(dataset.splits) == {"train", "val"}
    assert (contents(dataset, "train"), contents(dataset, "val")) == ([(1, "owl"), (2, "bat")], [(3, "owl")])


def test_ambiguous_columns_ask_for_a_choice(tmp_path):
    pq.write_table(pa.table({"img": [png(1)], "colour": ["red"], "shape": ["round"]}), tmp_path / "train.parquet")
    with pytest.raises(FoldNetError, match="--target-key"):
        open_dataset(str(tmp_path))
    assert open_dataset(str(tmp_path), label_key="shape").classes == ["round"]


def test_the_cifar_copy_has_its_class_names():
    dataset = open_dataset(str(shared("cifar10-jpeg")))
    assert dataset.classes[:2] == ["airplane", "automobile"]
    assert np.bincount(dataset.splits["test"].labels).tolist() == [1000] * 10


def python2_batch(pixels, label):
    """A one-image batch, in the opcodes that Python 2 wrote for the official archive."""
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x01M\x00\x0c\x86"
        b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T"
    )
    return (
        b"\x80\x02}(U\x04data" + array + struct.pack("<i", 3072) + pixels + b"tbU\x06labels]K" + bytes([label]) + b"au."
    )


@pytest.mark.parametrize("binary", [False, True])
def test_the_official_cifar_archive_packed_or_not(tmp_path, binary):
    image = np.asarray(digit_images(3)[0].resize((32, 32)))[None] // np.array([1, 2, 3], np.uint8)[:, None, None]
    folder = tmp_path / "cifar-10-batches"
    folder.mkdir()
    for name in [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]:
        content = b"\x01" + image.tobytes() if binary else python2_batch(image.tobytes(), 1)
        (folder / (name + ".bin" * binary)).write_bytes(content)
    meta = b"cat\ndog\n\n" if binary else pickle.dumps({b"label_names": [b"cat", b"dog"]})
    (folder / ("batches.meta" + ".txt" * binary)).write_bytes(meta)
    with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    for source in (tmp_path / "cifar.tar.gz", folder, tmp_path):
        dataset = open_dataset(str(source))
        assert dataset.classes == ["cat", "dog"] and dataset.splits["train"].labels.tolist() == [1] * 5
        assert np.array_equal(dataset.splits["test"].image(0), image.transpose(1, 2, 0))


def test_a_pickle_in_a_cifar_folder_runs_nothing(tmp_path):
    (tmp_path / "batches.meta").write_bytes(b"cos\nmkdir\n(V" + str(tmp_path / "ran").encode() + b"\ntR.")
    with pytest.raises(FoldNetError, match=r"asks for os\.mkdir"):
        open_dataset(str(tmp_path))
    assert not (tmp_path / "ran").exists()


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


def test_a_prepared_folder_trains_without_the_datasets_library(cli, digit_folder, tmp_path):
    shutil.copytree(digit_folder, tmp_path / "source")
    assert cli("prepare", "--data", tmp_path / "source", "--img-size", 8, "--output", tmp_path / "ready")[0] == 0
    shutil.rmtree(tmp_path / "source")
    assert set(open_dataset(str(tmp_path / "ready")).classes) == set(CLASSES)
    code = "import sys; sys.modules['datasets'] = None; from timm_foldnet.cli import main; sys.exit(main(sys.argv[1:]))"
    done = python("-c", code, "train", *TINY, "--data", tmp_path / "ready", "--epochs", 1, "--output", tmp_path / "run")
    assert "on 21 val images" in done.stdout


@given(st.lists(st.integers(0, 5), min_size=1, max_size=200), st.floats(0.05, 0.9))
def test_holding_out_is_stratified_and_leaves_every_class_in_training(labels, share):
    labels = np.array(labels)
    kept, held = hold_out(labels, share)
    assert sorted([*kept, *held]) == list(range(len(labels))) and set(labels[kept]) == set(labels)
    assert np.abs(np.bincount(labels[held], minlength=6) - share * np.bincount(labels, minlength=6)).max() <= 1
