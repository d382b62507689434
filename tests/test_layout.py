import re

from support import ROOT

LEVELS = [{"graph"}, {"models"}, {"data", "fast"}, {"training"}, {"deploy", "studies", "zoo"}, {"cli"}]


def test_imports_run_one_way():
    level = {name: index for index, names in enumerate(LEVELS) for name in names}
    for path in (ROOT / "timm_foldnet").glob("*/**/*.py"):
        own = path.relative_to(ROOT / "timm_foldnet").parts[0]
        for other in set(re.findall(r"from timm_foldnet\.(\w+)", path.read_text(encoding="utf-8"))) - {own}:
            assert level.get(other, -1) < level[own], f"{path} imports {other}"
