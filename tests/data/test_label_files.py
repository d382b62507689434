import pytest
from PIL import Image

from timm_foldnet import FoldNetError
from timm_foldnet.data.sources import open_dataset

CLEAN = "filename,label\na.png,cat\nb c.png,café\nmore/d.PNG,cat\n"


@pytest.fixture
def read(tmp_path):
    (tmp_path / "more").mkdir()
    for shade, name in enumerate(["a.png", "b c.png", "more/d.PNG"]):
        Image.new("L", (4, 4), shade).save(tmp_path / name)

    def opened(content, name="labels.csv", **keys):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        dataset = open_dataset(str(tmp_path), **keys)
        return {
            (split, data.image(row).getpixel((0, 0))[0], dataset.classes[label])
            for split, data in dataset.splits.items()
            for row, label in enumerate(data.labels)
        }

    return opened


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "My photos,\n,\n" + CLEAN + ",\n\n",
        CLEAN.replace("filename,label", " File Name , Species").replace(",c", ",\u00a0c"),
        CLEAN.replace("\n", ",,\n").replace("/", "\\").replace("é", "e\u0301"),
        CLEAN.removeprefix("filename,label\n"),
        CLEAN + CLEAN,
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        ',class,notes,id\n0,cat,"one, two",a\n1,café,,b c\n2,cat,,d\n',
    ],
)
def test_as_spreadsheets_save_it(read, content):
    assert read(content) == {("train", 0, "cat"), ("train", 1, "café"), ("train", 2, "cat")}


def test_json_lines_with_splits_and_an_unlabelled_test_split(read):
    rows = (
        '{"file_name": "a.png", "label": 7, "split": "Train"}\n\n{"file_name": "d.png", "label": 0, "split": "valid"}\n'
    )
    rows += '{"file_name": "b c.png", "label": -1, "split": "test"}'
    assert read(rows, "metadata.jsonl") == {("train", 0, "7"), ("val", 2, "0")}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN + "e.png,cat\n", "line 5: there is no image 'e.png'"),
        (CLEAN + "a.png,café\n", "line 5: a.png is listed before"),
        (CLEAN.replace("PNG,cat", "PNG,Cat"), "line 4: 'Cat' may be the class 'cat'"),
        (CLEAN.replace("PNG,cat", "PNG,\uff43at."), "may be the class 'cat'"),
        (CLEAN.replace("PNG,cat", "PNG,"), "line 4: there is no class"),
        (CLEAN.replace("café", "café, black"), "line 3 has more cells"),
        ("file,colour,shape\na.png,red,round\n", "--target-key"),
        ("file,label,split\na.png,cat,later\n", "Write train, val or test"),
        ("", "no rows"),
        ("file,label\na.png,cat\n".encode("utf-16-le"), "UTF-16 with no byte order mark"),
        (CLEAN + "x" * 400 + ",cat\n", "line 5: there is no image"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(read, content, cause):
    with pytest.raises(FoldNetError, match=cause):
        read(content)


@pytest.mark.parametrize(
    ("encoding", "first", "second"),
    [("cp1252", "niño", "año"), ("cp1250", "żółw", "łoś"), ("cp1251", "кошка", "собака"), ("cp932", "ねこ", "いぬ")],
)
def test_excels_code_pages_even_where_the_first_rows_are_ascii(read, encoding, first, second):
    content = "file,label\n" + f"a.png,cat{' ' * 2000}\n" * 600 + f"b c.png,{first}\nd.png,{second}\n" * 50
    assert read(content.encode(encoding)) == {("train", 0, "cat"), ("train", 1, first), ("train", 2, second)}
