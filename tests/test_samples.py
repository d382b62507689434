"""The code samples of the README and the docs."""

import re
import shlex
import shutil

import pytest
import timm
import torch
from PIL import Image
from sklearn.datasets import load_sample_image
from support import ROOT, python, samples

import timm_foldnet
from timm_foldnet.models import parts

PAGES = ["../README.md", *sorted(page.name for page in (ROOT / "docs").glob("*.md"))]
# Samples that have a test of their own. The one that needs the Hub is in tests/zoo/test_remote.py.
OWN_PYTHON_TEST = {"../README.md", "api.md", "photos.md", "zoo.md"}


def commands(page):
    """The words of each command of ours on a page, as `foldnet` would get them."""
    for block in samples(page, "sh"):
        for line in block.replace("\\\n", "").splitlines():
            line = re.sub(r"^(accelerate launch|torchrun) .*?train\.py", "foldnet train", line)
            line = re.sub(r"(\S+)\{(.*)\}(\S+)", lambda m: " ".join(m[1] + x + m[3] for x in m[2].split(",")), line)
            if line.startswith("foldnet "):
                yield shlex.split(line, comments=True)[1:]


def needs_no_download(words):
    return words[0] == "graph" or "my_photos/" in words or "--import" in words


@pytest.fixture
def my_photos(digit_folder, tmp_path, monkeypatch):
    shutil.copytree(digit_folder / "train", tmp_path / "my_photos")
    shutil.copytree(digit_folder / "val" / "two", tmp_path / "new_photos")
    Image.open(tmp_path / "new_photos" / "22.png").save(tmp_path / "photo.jpg", quality=100)
    for name in ("hub", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(parts, "_registered", dict(parts._registered))
    monkeypatch.setattr("timm_foldnet.models.user_code.imported", [])


@pytest.mark.parametrize("page", [page for page in PAGES if page not in OWN_PYTHON_TEST and samples(page, "python")])
def test_a_pages_python_samples_run_in_order(page, my_photos):
    names = {}
    for code in samples(page, "python"):
        exec(code, names)
    assert isinstance(names["model"], torch.nn.Module)


@pytest.mark.parametrize("page", ["../README.md", "complexity.md", "folding.md", "incoherence.md", "models.md"])
def test_a_pages_commands_run(page, cli, my_photos):
    """Training is cut to an epoch, and a study to its plan."""
    own = [words for words in commands(page) if needs_no_download(words) and words not in commands("photos.md")]
    assert own
    for words in own:
        code, _, err = cli(*words, *{"train": ["--epochs", 1], "study": ["--plan"]}.get(words[0], []))
        assert code == 0, (words, err)


def test_every_flag_in_a_sample_exists(cli):
    checked = 0
    for page in PAGES:
        for words in commands(page):
            text = cli(*words[: 2 if words[0] in ("study", "zoo") else 1], "--help")[1]
            for flag in re.findall(r"--[a-z-]+", " ".join(words)):
                assert re.search(rf"{flag}\b", text), (page, words, flag)
                checked += 1
    assert checked > 50


def test_the_guide_from_photos_to_onnx_works_as_written(cli, my_photos, tmp_path):
    outputs = []
    assert list(commands("../README.md"))[:4] == list(commands("photos.md"))
    for words in commands("photos.md"):
        code, out, err = cli(*words, *(["--epochs", 3] if words[0] == "train" else []))
        assert code == 0, err
        outputs.append(out)
    assert "held-out" in outputs[1] and outputs[2].count(".png: two ") >= 6
    assert (
        python("-c", f"import os; os.chdir({str(tmp_path)!r})\n{samples('photos.md', 'python')[0]}").stdout == "two\n"
    )


def test_the_readmes_first_sample_prints_what_it_says(capsys):
    exec(code := samples("../README.md", "python")[0], {})
    assert code.endswith(f"# {capsys.readouterr().out}")


def test_the_sample_of_the_api_works_as_written(my_photos, tmp_path, capsys):
    exec(samples("api.md", "python")[0], {})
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
        exec(samples("photos.md", "python")[0].replace("photo.jpg", name), names := {})
        (expected,) = timm_foldnet.predict(model, name)
        assert torch.tensor(names["logits"]).softmax(1).max().item() == pytest.approx(expected.probability, abs=1e-4), (
            name
        )
    photo.convert("L").convert("I;16").save("deep.png")
    with pytest.raises(ValueError, match="8 bits"):
        exec(samples("photos.md", "python")[0].replace("photo.jpg", "deep.png"), {})
