import re
import shlex
import shutil

import pytest
import timm
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from support import ROOT, python

import timm_foldnet
from benchmarks import report


def test_the_docs_tables_are_those_of_the_stored_results():
    for page, expected in report.docs().items():
        assert page.read_text(encoding="utf-8") == expected, f"{page.name}: run python -m benchmarks"
        assert "-->\n\n<!-- end" not in expected


def test_every_link_leads_to_a_file_and_a_heading():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else [""]
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], f"{page.name}: {anchor}"


def sample(page, language):
    return re.search(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)[1]


@pytest.fixture
def my_photos(digit_folder, tmp_path, monkeypatch):
    shutil.copytree(digit_folder / "train", tmp_path / "my_photos")
    shutil.copytree(digit_folder / "val" / "two", tmp_path / "new_photos")
    Image.open(tmp_path / "new_photos" / "22.png").save(tmp_path / "photo.jpg", quality=100)
    monkeypatch.chdir(tmp_path)


def test_the_guide_from_photos_to_onnx_works_as_written(cli, my_photos, tmp_path):
    outputs = []
    for line in sample("photos.md", "sh").splitlines():
        code, out, err = cli(*shlex.split(line)[1:], *(["--epochs", 3] if line.startswith("foldnet train") else []))
        assert code == 0, err
        outputs.append(out)
    assert "held-out" in outputs[1] and outputs[2].count(".png: two ") >= 6
    assert python("-c", f"import os; os.chdir({str(tmp_path)!r})\n{sample('photos.md', 'python')}").stdout == "two\n"


def test_the_readmes_first_sample_prints_what_it_says(capsys):
    exec(code := sample("../README.md", "python"), {})
    assert code.endswith(f"# {capsys.readouterr().out}")


def test_the_sample_of_the_api_works_as_written(my_photos, tmp_path, capsys):
    exec(sample("api.md", "python"), {})
    assert capsys.readouterr().out.split()[1] == "two" and (tmp_path / "my_model.onnx").exists()


@pytest.mark.parametrize(
    ("channels", "crop_mode", "crop_pct"), [(3, "squash", 1.0), (3, "center", 0.875), (1, "center", 1.0)]
)
def test_the_onnx_sample_agrees_with_predict_on_every_image_that_it_accepts(
    tmp_path, monkeypatch, channels, crop_mode, crop_pct
):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model = timm.create_model("foldnet2_h64_n16", dim=8, depth=1, num_classes=4, in_chans=channels)
    model.head.weight.data *= 30
    model.pretrained_cfg.update(crop_mode=crop_mode, crop_pct=crop_pct, mean=(0.5,) * channels, std=(0.2,) * channels)
    timm_foldnet.export(model, "my_model.onnx")
    photo, sideways = Image.fromarray(load_sample_image("china.jpg")).resize((131, 77)), Image.Exif()
    sideways[0x0112] = 6
    cut_out = photo.convert("RGBA")
    cut_out.putalpha(Image.linear_gradient("L").resize(photo.size))
    kinds = {
        "turned.jpg": (photo, {"exif": sideways}),
        "cmyk.jpg": (photo.convert("CMYK"), {}),
        "cut out.png": (cut_out, {}),
        "grey.webp": (cut_out.convert("LA"), {}),
        "palette.gif": (photo.convert("P"), {"transparency": 0}),
        "bits.bmp": (photo.convert("1"), {}),
    }
    for name, (image, options) in kinds.items():
        image.save(name, **options)
        exec(sample("photos.md", "python").replace("photo.jpg", name), names := {})
        (expected,) = timm_foldnet.predict(model, name)
        assert torch.tensor(names["logits"]).softmax(1).max().item() == pytest.approx(expected.probability, abs=1e-4), (
            name
        )
    photo.convert("L").convert("I;16").save("deep.png")
    with pytest.raises(ValueError, match="8 bits"):
        exec(sample("photos.md", "python").replace("photo.jpg", "deep.png"), {})
