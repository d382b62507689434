import re

from support import ROOT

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
