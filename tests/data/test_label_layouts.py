import json
import tracemalloc

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.made_files import found, lay_out, put
from hypothesis import given
from hypothesis import strategies as st

from timm_foldnet import FoldNetError

FLAT = "images/1.png images/2.png images/3.png"
SPLIT = "train/1.png train/2.png valid/1.png"
IN_CLASSES = "cat/1.png dog/1.png cat/2.png"
PETS = {"train": "0:cat 1:dog", "val": "2:cat"}
UNSPLIT = {"train": "0:cat 1:dog 2:cat"}


def task(image, *choices):
    result = [{"from_name": "animal", "type": "choices", "value": {"choices": list(choices)}}]
    return {"id": 1, "data": {"image": image}, "annotations": [{"result": result}] if choices else []}


def coco(*pairs):
    return json.dumps(
        {
            "images": [{"id": i, "file_name": f"{i}.png"} for i in (1, 2, 3)],
            "categories": [{"id": 7, "name": "cat"}, {"id": 8, "name": "dog"}],
            "annotations": [{"image_id": image, "category_id": category} for image, category in pairs],
        }
    )


LAYOUTS = {
    "Roboflow": (
        SPLIT + " train/9.png",
        {
            "train/_classes.csv": "filename, Unlabeled, cat, dog\n1.png, 0, 1, 0\n2.png, 0, 0, 1\n9.png, 1, 0, 0\n",
            "valid/_classes.csv": "filename, Unlabeled, cat, dog\n1.png, 0, 1, 0\n",
        },
        PETS,
    ),
    "the Hub's imagefolder": (
        SPLIT,
        {
            "train/metadata.csv": "file_name,label,text\n1.png,cat,a\n2.png,dog,b\n",
            "valid/metadata.jsonl": '{"file_name": "1.png", "label": "cat"}',
        },
        PETS,
    ),
    "Kaggle": (
        "train_images/001.png train_images/002.png test_images/001.png",
        {
            "train.csv": "id_code,diagnosis\n1,cat\n2,dog\n",
            "test.csv": "id_code,age\n1,4\n",
            "sample_submission.csv": "id_code,diagnosis\n1,cat\n",
        },
        {"train": "0:cat 1:dog"},
    ),
    "one-hot floats": (
        FLAT,
        {"ISIC_GroundTruth.csv": "image,cat,dog\n1,1.0,0.0\n2,0.0,1.0\n3,1.0,0.0\n"},
        UNSPLIT,
    ),
    "marks and remarks": (FLAT, {"labels.csv": "id,cat,dog,Remarks\n1,x,,\n2,,1E0,blurred\n3,X,,\n"}, UNSPLIT),
    "a log beside the labels": (
        FLAT,
        {"labels.csv": "1.png,cat\n2.png,dog\n3.png,cat\n", "train_log.txt": "1/9 loss 0.5\n", "old.xlsx": "x"},
        UNSPLIT,
    ),
    "spaces in names": (
        FLAT + " images/4.png",
        {"labels.csv": "1.png,tiger\n2.png,cat\n3.png,tiger cat\n4.png,sea lion\n"},
        {"train": "0:tiger 1:cat 2:tiger cat 3:sea lion"},
    ),
    "a list under any name": (
        FLAT,
        {"all.txt": "1.png cat\n2.png dog\n3.png cat", "LICENSE.txt": "1.png Ann"},
        UNSPLIT,
    ),
    "shards": (
        "pets_images_part_1/1.png pets_images_part_1/2.png pets_images_part_2/3.png",
        {"pets_metadata.csv": "image_id,dx\n1,cat\n2,dog\n3,cat\n"},
        UNSPLIT,
    ),
    "fastai": (FLAT, {"labels.csv": "name,label,is_valid\n1.png,cat,False\n2.png,dog,0\n3.png,cat,True\n"}, PETS),
    "splits in the paths": (
        SPLIT,
        {"labels.csv": "path,label\ntrain/1.png,cat\ntrain/2.png,dog\nvalid/1.png,cat\n"},
        PETS,
    ),
    "another name for split": (
        FLAT,
        {"cards.csv": "class index,filepaths,labels,data set\n0,1.png,cat,train\n1,2.png,dog,train\n0,3.png,cat,valid"},
        PETS,
    ),
    "Vertex AI": (
        FLAT,
        {"all.csv": "TRAINING,gs://b/1.png,cat\nTRAINING,gs://b/2.png,dog\nVALIDATION,gs://b/3.png,cat"},
        PETS,
    ),
    "Caffe": (
        FLAT,
        {
            "train.txt": "./images/1.png 0\n./images/2.png  1\n",
            "val.txt": "images/3.png 0",
            "synsets.txt": "cat\ndog\n",
        },
        PETS,
    ),
    "lists beside class folders": (
        IN_CLASSES,
        {"train_list.txt": "cat/1.png 1\ndog/1.png 0\n", "val_list.txt": "cat/2.png 1\n"},
        PETS,
    ),
    "Food-101": (
        "images/cat/1.png images/dog/1.png images/cat/2.png",
        {"meta/train.txt": "cat/1\ndog/1\n", "meta/val.txt": "cat/2\n", "meta/classes.txt": "cat\ndog\n"},
        PETS,
    ),
    "labels apart from splits": (
        FLAT,
        {"labels.csv": "1.png,cat\n2.png,dog\n3.png,cat\n", "train.txt": "1.png\n2.png\n", "val.txt": "3.png\n"},
        PETS,
    ),
    "folders for one split": (
        "train/cat/1.png train/dog/1.png val/1.png",
        {"val.csv": "file,label\n1.png,Cat\n"},
        PETS,
    ),
    "other machines": (
        "data/cat/1.png data/dog/1.png data/cat/2.png",
        {"labels.csv": "C:\\Users\\Ann\\cat\\1.png,cat\n/content/x/dog/1.png,dog\nhttps://x.test/2.png?w=1,cat\n"},
        UNSPLIT,
    ),
    "Label Studio's CSV": (
        FLAT + " images/4.png",
        {
            "project-1-at-2024.csv": "annotation_id,annotator,animal,created_at,id,image,lead_time,updated_at\n"
            "1,1,cat,x,1,/data/upload/1/0a1b2c3d-1.png,2.5,x\n"
            "2,1,dog,x,2,/data/local-files/?d=images%2F2.png,2.5,x\n"
            "3,1,cat,x,3,s3://bucket/3.png,2.5,x\n,,,,4,4.png,,\n"
        },
        UNSPLIT,
    ),
    "Label Studio's JSON": (
        FLAT,
        {
            "project-1.json": json.dumps(
                [task("1.png", "cat"), task("2.png", "dog"), task("3.png", "cat"), task("4.png")]
            )
        },
        UNSPLIT,
    ),
    "CVAT": (
        FLAT,
        {
            "annotations.xml": '<annotations><image id="0" name="1.png" subset="default"><tag label="cat"/></image>'
            '<image id="1" name="2.png" subset="Train"><tag label="dog"/></image>'
            '<image id="2" name="3.png" subset="Validation"><tag label="cat"/></image></annotations>'
        },
        PETS,
    ),
    "COCO": (FLAT, {"annotations/instances.json": coco((1, 7), (2, 8), (3, 7), (3, 7))}, UNSPLIT),
    "an object of names": (FLAT, {"labels.json": '{"1.png": "cat", "2.png": "dog", "3.png": "cat"}'}, UNSPLIT),
    "a header in German": (FLAT, {"Liste.csv": "Bild;Tier\n1.png;cat\n2.png;dog\n3.png;cat\n"}, UNSPLIT),
    "-1 as a class": (
        FLAT,
        {"labels.csv": "file,label,split\n1.png,-1,train\n2.png,1,train\n3.png,-1,test\n"},
        {"train": "0:-1 1:1", "test": "2:-1"},
    ),
}


@pytest.mark.parametrize("wrapper", ["", "download/pets"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_as_tools_and_sites_write_them(tmp_path, name, wrapper):
    images, files, expected = LAYOUTS[name]
    lay_out(tmp_path / wrapper, images, files)
    assert found(tmp_path) == expected


def test_a_workbook_and_a_parquet_file_of_names(tmp_path):
    book = openpyxl.Workbook()
    for row in (["My pets"], [], ["ID", "Class"], [1, "cat"], [2, "dog"], [3, "cat"]):
        book.active.append(row)
    book.save(lay_out(tmp_path, FLAT) / "pets.xlsx")
    assert found(tmp_path) == UNSPLIT
    pq.write_table(pa.table({"file_name": ["images/2.png"], "label": [5]}), tmp_path / "metadata.parquet")
    assert found(tmp_path) == found(tmp_path / "metadata.parquet") == {"train": "1:5"}


def test_a_list_may_have_spaces_in_paths_and_labels_and_reach_outside_its_folder(tmp_path):
    put(tmp_path / "set/my photos/a 1.png", 1)
    put(tmp_path / "elsewhere/a 1.png", 2)
    put(tmp_path / "set/list.txt", "path label\nmy photos/a 1.png hot dog\n../elsewhere/a 1.png dog\n")
    assert found(tmp_path / "set/list.txt") == {"train": "1:hot dog 2:dog"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels.csv", "file,cat,dog\n1.png,1,0\n2.png,1,1\n"),
        ("labels.csv", "file,label\n1.png,cat\n1.png,dog\n"),
        ("labels.csv", "file,label\n1.png,cat\n2.png,cat;dog\n"),
        ("labels.csv", "file,label\n1.png,cat\n2.png,cat dog\n3.png,dog\n"),
        ("labels.csv", "file,label\n1.png,\"['cat', 'dog']\"\n"),
        ("labels.csv", 'image,choice\n1.png,"{""choices"": [""cat"", ""dog""]}"\n'),
        ("train.csv", "image_name,tags\n1,haze primary\n"),
        ("train.txt", "1.png 3 7\n"),
        ("metadata.jsonl", '{"file_name": "1.png", "labels": ["cat", "dog"]}'),
        ("export.json", json.dumps([task("1.png", "cat", "dog")])),
        ("export.json", coco((1, 7), (1, 8))),
    ],
)
def test_several_labels_for_one_image_are_called_that(tmp_path, name, content):
    with pytest.raises(FoldNetError, match=r"(line|entry) \d: .*Several labels for one image"):
        found(lay_out(tmp_path, FLAT, {name: content}))


@pytest.mark.parametrize(
    ("images", "files", "cause"),
    [
        ("cat/1.png dog/2.png", {"labels.csv": "dog/1.png,dog\n"}, "there is no image 'dog/1.png'"),
        ("train/cat/1.png", {"labels.csv": "val/cat/1.png,cat\n"}, "there is no image 'val/cat/1.png'"),
        ("cat/1.png dog/1.png", {"labels.csv": "/home/ann/1.png,dog\n"}, "could be .*cat/1.png or .*dog/1.png"),
        (FLAT, {"train.txt": "1.png 0\n", "val.txt": "1.png 0\n"}, "listed before in train"),
        (FLAT, {"a.csv": "1.png,cat\n", "b.csv": "1.png,dog\n"}, "has both a.csv and b.csv"),
        (FLAT, {"labels.csv": "file,cat,dog\n1.png,1,0\n2.png,0,0\n"}, "line 3: there is no class"),
        (FLAT, {"labels.csv": "file,cat,dog\n1.png,1,0\n2.png,N/A,1\n3.png,1,0\n"}, "line 3: 'N/A' is in a column"),
        (FLAT, {"labels.csv": "file,label,is_valid\n1.png,cat,maybe\n"}, "'maybe' is in a column of 0 and 1"),
    ],
)
def test_an_image_is_never_guessed(tmp_path, images, files, cause):
    with pytest.raises(FoldNetError, match=cause):
        found(lay_out(tmp_path, images, files))


def test_rows_take_no_memory_and_too_many_are_refused(tmp_path, monkeypatch):
    peaks = []
    for copies in (1000, 1000, 6000):  # the first also loads libraries
        lay_out(tmp_path, FLAT, {"labels.csv": "1.png,cat\n2.png,dog\n3.png,cat\n" * copies})
        tracemalloc.start()
        assert found(tmp_path) == UNSPLIT
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 15_000 * 30
    monkeypatch.setattr("timm_foldnet.data.text.MAX_LINES", 10_000)
    with pytest.raises(FoldNetError, match="past the limit of 10,000 lines"):
        found(tmp_path)


@given(
    st.sets(st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map("/".join), min_size=1, max_size=6),
    st.sampled_from(["", "./", "/home/ann/set/", "D:\\set\\"]),
)
def test_whole_paths_find_their_own_image_under_any_prefix(tmp_path_factory, stems, prefix):
    rows = "".join(f"{prefix}{stem}.png,class{shade}\n" for shade, stem in enumerate(sorted(stems)))
    images = " ".join(f"{stem}.png" for stem in sorted(stems))
    root = lay_out(tmp_path_factory.mktemp("set"), images, {"labels.csv": rows})
    assert found(root) == {"train": " ".join(f"{shade}:class{shade}" for shade in range(len(stems)))}
