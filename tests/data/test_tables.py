import json
import os
import shutil
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.made_files import SMALL, contents, found, lay_out, png, put, summary
from hub_server import Hub
from PIL import Image
from support import ROOT, python

from timm_foldnet import FoldNetError
from timm_foldnet.data.cache import load_pixels
from timm_foldnet.data.sources import open_dataset
from timm_foldnet.data.tables import from_datasets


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


def write(path, shades, labels):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"image": [png(shade) for shade in shades], "label": labels}), path)
    return path


def test_minus_one_is_a_class_where_training_has_it(tmp_path):
    write(tmp_path / "set [1]/train.parquet", [0, 1], [-1, 1])
    write(tmp_path / "set [1]/test.parquet", [2], [-1])
    put(tmp_path / "set [1]/assets/banner.png")
    assert found(tmp_path / "set [1]") == {"train": "0:-1 1:1", "test": "2:-1"}


def test_several_labels_are_refused_and_a_list_of_one_is_a_label(tmp_path):
    assert found(write(tmp_path / "one.parquet", [0, 1], [["cat"], ["dog"]])) == {"train": "0:cat 1:dog"}
    for name, labels in {"lists": [["cat"], ["cat", "dog"]], "texts": ["cat", "cat|dog"]}.items():
        with pytest.raises(FoldNetError, match="Several labels for one image"):
            found(write(tmp_path / f"{name}.parquet", [0, 1], labels))


CARD = """---
configs:
- {config_name: small, data_files: [{split: train, path: small/*}]}
- {config_name: large, data_files: [{split: train, path: large/*}]}
---
"""


@pytest.mark.parametrize("card", [CARD, ""])
def test_the_configs_of_a_local_copy_are_not_merged(tmp_path, card):
    write(tmp_path / "small/train-0.parquet", [0], ["cat"])
    write(tmp_path / "large/train-0.parquet", [1], ["dog"])
    put(tmp_path / "README.md", card)
    for config in (None, "medium"):
        with pytest.raises(FoldNetError, match=r"has the configs (small, large|large, small).*--data-config"):
            found(tmp_path, config=config)
    assert found(tmp_path, config="large") == {"train": "1:dog"}


def numbered(count=10):
    images = [Image.new("L", (4, 4), shade) for shade in range(count)]
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["even", "odd"]))
    return datasets.Dataset.from_dict({"image": images, "label": [i % 2 for i in range(count)]}, features)


def test_a_dataset_in_memory_keeps_its_selection_and_order(tmp_path):
    parts = numbered().shuffle(seed=1).select(range(8)).train_test_split(3, seed=0)
    dataset = from_datasets(parts.with_transform(lambda _: {}))
    for name, part in parts.items():
        split = dataset.splits[name]
        assert [split.image(row).getpixel((0, 0))[0] for row in range(len(part))] == [
            image.getpixel((0, 0)) for image in part["image"]
        ]
        assert split.labels.tolist() == list(part["label"])
    assert dataset.splits["train"].fingerprint != dataset.splits["test"].fingerprint
    assert datasets.is_progress_bar_enabled()
    parts.save_to_disk(tmp_path)
    assert found(tmp_path) == summary(dataset)


def test_a_table_of_paths_notices_a_changed_file(tmp_path):
    table = datasets.Dataset.from_dict({"image": [str(tmp_path / "1.png")], "label": ["cat"]})
    for shade in (1, 2):
        put(tmp_path / "1.png", shade)
        split = from_datasets(table.cast_column("image", datasets.Image())).splits["train"]
        assert load_pixels(split, SMALL).max() == shade


FROM_THE_HUB = """
import json
from data.made_files import found
from timm_foldnet import FoldNetError
try:
    found("owner/sizes")
except FoldNetError as error:
    print(json.dumps([found("owner/zipped"), found("owner/listed"), str(error), found("owner/sizes", config="large")]))
"""


def test_hub_datasets_that_are_zipped_or_have_configs(tmp_path):
    lay_out(tmp_path / "pets", "train/cat/1.png train/dog/1.png test/cat/1.png")
    repos = {
        "owner/zipped": {"pets.zip": Path(shutil.make_archive(tmp_path / "z", "zip", tmp_path / "pets")).read_bytes()},
        "owner/listed": {
            "images.zip": Path(shutil.make_archive(tmp_path / "z", "zip", tmp_path / "pets/train")).read_bytes(),
            "metadata.csv": b"file_name,label\ncat/1.png,tabby\ndog/1.png,pug\n",
        },
        "owner/sizes": {
            "README.md": CARD.encode(),
            "small/train.parquet": write(tmp_path / "small", [0], ["cat"]).read_bytes(),
            "large/train.parquet": write(tmp_path / "large", [1], ["dog"]).read_bytes(),
        },
    }
    hub = Hub()
    for repo, files in repos.items():
        hub.repos[repo] = {"private": False, "head": None, "commits": {}}
        hub.commit(repo, files)
    env = {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_OFFLINE": "0",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")]),
    }
    try:
        zipped, listed, error, large = json.loads(python("-c", FROM_THE_HUB, env=env).stdout)
    finally:
        hub.shutdown()
    assert zipped == {"train": "0:cat 1:dog", "test": "2:cat"} and large == {"train": "1:dog"}
    assert listed == {"train": "0:tabby 1:pug"}
    assert "has the configs small, large. Choose one with --data-config" in error
