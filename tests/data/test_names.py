import io
import json
import os
import sys
import unicodedata

import pytest
from data.made_files import found, put
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT
from timm.data import ImageNetInfo
from timm.utils import natural_key

from timm_foldnet.data.dataset import Dataset, ordered
from timm_foldnet.data.known import HUB_SPELLINGS, with_known_facts
from timm_foldnet.data.labels import positions, readable
from timm_foldnet.progress import printable, say
from timm_foldnet.tables import as_cell, as_text


def test_imagenet_matches_by_ids_and_by_the_hubs_words():
    ids = ImageNetInfo().label_names()
    on_hub = ImageNetInfo().label_descriptions()
    assert on_hub[134] == on_hub[517] == "crane"
    on_hub[517] = "crane2"
    assert readable(ids) == on_hub
    assert positions(on_hub, ids).tolist() == positions(ids, on_hub).tolist() == list(range(1000))


def test_the_hubs_tiny_imagenet_matches_the_zoos_weights():
    ours = json.loads((ROOT / "hub/foldnet3_h128_n16.tin/config.json").read_text())["label_names"]
    info = ImageNetInfo()
    id_of = dict(zip(info.label_descriptions(), info.label_names(), strict=True)) | {"crane2": "n03126707"}
    original = [id_of[name] for name in ours]
    on_hub = sorted(HUB_SPELLINGS.get(name, name) for name in original)
    assert len(set(on_hub) - set(original)) == 18
    dataset = with_known_facts(Dataset("zh-plus/tiny-imagenet", on_hub, {}))
    matched = positions(dataset.classes, ours)
    assert sorted(matched) == list(range(200)) and ours[matched[on_hub.index("n07646821")]] == "goose"
    assert dataset.mirror is True
    assert positions(dataset.classes, readable(on_hub)).tolist() == list(range(200))  # a model with the Hub's names


def test_the_hubs_cifar100_gets_its_crab_and_other_data_is_left_alone():
    classes = [
        "aquarium_fish",
        "lawn_mower",
        "pickup_truck",
        "sweet_pepper",
        "willow_tree",
        "cra",
        *map(str, range(94)),
    ]
    assert with_known_facts(Dataset("", classes, {})).classes[5] == "crab"
    other = with_known_facts(Dataset("", ["cra", "left"], {}))
    assert other.classes == ["cra", "left"] and other.mirror is None


def test_spelling_is_overlooked_only_where_it_tells_no_classes_apart():
    assert positions(["Sea Lion", "A", "a", "-1"], ["a", "sea_lion", "1"]).tolist() == [1, -1, 0, -1]
    assert positions(["n03126707"], ["crane"]).tolist() == [0]
    assert positions(["n02012849", "n03126707"], ["crane"]).tolist() == [0, -1]


def test_natural_order_takes_names_that_timms_does_not():
    with pytest.raises(ValueError, match="invalid literal"):
        natural_key("②")
    assert ordered(["②", "a10", "①", "A9"]) == ["A9", "a10", "①", "②"]


def test_odd_folder_names_become_classes_that_can_be_saved_and_shown(tmp_path):
    for name in (os.fsdecode(b"caf\xe9"), os.fsdecode(b"caf\xe8"), "\x1b[2Jred", "猫"):
        put(tmp_path / name / os.fsdecode(b"\xff.png"), 3)
    assert found(tmp_path) == {"train": r"3:\x1b[2Jred 3:caf\xe8 3:caf\xe9 3:猫"}


@given(st.text(st.characters(exclude_categories=())), st.sampled_from(["utf-8", "cp1252", "ascii"]))
def test_any_name_prints_as_one_harmless_line(name, encoding):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    for text in (printable(name, stream), as_text(name), as_cell(name)):
        assert not {unicodedata.category(letter) for letter in text} & {"Cc", "Cs", "Zl", "Zp"}
    assert stream.write(printable(name, stream)) >= len(name)


def test_messages_keep_what_the_console_can_show(monkeypatch):
    monkeypatch.setattr(sys, "stderr", console := io.TextIOWrapper(io.BytesIO(), "cp1252", newline=""))
    say("café 猫\x1b[0m\nnext")
    assert console.buffer.getvalue() == b"caf\xe9 \\u732b\\x1b[0m\nnext\n"
