import re
import shlex
import shutil

from support import ROOT, python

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


def test_the_guide_from_photos_to_onnx_works_as_written(cli, digit_folder, tmp_path, monkeypatch):
    from PIL import Image

    shutil.copytree(digit_folder / "train", tmp_path / "my_photos")
    shutil.copytree(digit_folder / "val" / "two", tmp_path / "new_photos")
    Image.open(tmp_path / "new_photos" / "22.png").save(tmp_path / "photo.jpg", quality=100)
    monkeypatch.chdir(tmp_path)
    guide = (ROOT / "docs" / "photos.md").read_text(encoding="utf-8")
    commands, script = (re.search(f"```{language}\n(.*?)```", guide, re.DOTALL)[1] for language in ("sh", "python"))
    outputs = []
    for line in commands.splitlines():
        quick = ["--epochs", 12, "--optimize"] if line.startswith("foldnet train") else []
        code, out, err = cli(*shlex.split(line)[1:], *quick)
        assert code == 0, err
        outputs.append(out)
    assert outputs[1].count(".png: two ") >= 6
    assert python("-c", f"import os; os.chdir({str(tmp_path)!r})\n{script}").stdout == "two\n"
