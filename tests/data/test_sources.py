import json
import pickle
import shutil
import struct
import tarfile

import numpy as np
import pytest
from data.made_files import found, lay_out, put
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import CLASSES, TINY, digit_images, python, shared

from timm_foldnet import FoldNetError
from timm_foldnet.data.dataset import hold_out
from timm_foldnet.data.sources import open_dataset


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


@pytest.mark.parametrize(("flags", "squashed"), [((), True), (("--crop-mode", "center"), False)])
def test_prepare_keeps_the_ends_of_wide_pictures_and_the_model_says_so(cli, tmp_path, flags, squashed):
    for index in range(16):
        colour, picture = ("red", "blue")[index % 2], Image.new("RGB", (64, 16), (index,) * 3)
        picture.paste(colour, (0, 0, 16, 16))
        (tmp_path / "in" / colour).mkdir(parents=True, exist_ok=True)
        picture.save(tmp_path / "in" / colour / f"{index}.png")
    assert cli("prepare", "--data", tmp_path / "in", "--img-size", 8, "--output", tmp_path / "out", *flags)[0] == 0
    assert (open_dataset(str(tmp_path / "out")).split("train").pixels.max() > 200) == squashed
    assert cli("train", *TINY, "--epochs", 1, "--data", tmp_path / "out", "--output", tmp_path / "run")[0] == 0
    config = json.loads((tmp_path / "run" / "config.json").read_text())
    assert config["pretrained_cfg"]["crop_mode"] == ("squash" if squashed else "center")


def test_a_failed_prepare_can_be_run_again_and_a_finished_one_is_kept(cli, refused, tmp_path):
    lay_out(tmp_path / "in", "train/a/1.png train/b/1.png val/a/1.png", {"val/b/1.png": ""})
    command = ("prepare", "--data", tmp_path / "in", "--img-size", 8, "--output", tmp_path / "out")
    assert "val/b/1.png" in refused(*command)
    with pytest.raises(FoldNetError, match="not prepared to the end"):
        found(tmp_path / "out")
    assert cli(*command, "--skip-unreadable")[0] == 0
    assert found(tmp_path / "out") == {"train": "0:a 1:b", "val": "2:a"}
    assert "holds other files" in refused(*command)


@pytest.mark.parametrize(("stored", "expected"), [(True, None), (None, None), (False, False)])
def test_a_prepared_folder_of_a_users_images_is_not_taken_to_be_mirrorable(tmp_path, stored, expected):
    np.save(tmp_path / "train.pixels.npy", np.zeros((2, 8, 8, 3), np.uint8))
    np.save(tmp_path / "train.labels.npy", np.arange(2))
    index = {"format_version": 1, "name": "signs", "classes": ["left", "right"], "splits": ["train"], "mirror": stored}
    put(tmp_path / "prepared.json", json.dumps(index))
    assert open_dataset(str(tmp_path)).mirror is expected


def test_an_unknown_file_or_a_needless_config_is_named(tmp_path):
    lay_out(tmp_path, "a/1.png", {"set.rar": "Rar!"})
    with pytest.raises(FoldNetError, match=r"set\.rar is not a zip, tar, Parquet or label file"):
        found(tmp_path / "set.rar")
    with pytest.raises(FoldNetError, match="has no configs"):
        found(tmp_path, config="large")
