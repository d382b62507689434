import ast

import networkx as nx
import pytest
from support import ROOT

LEVELS = [
    {"graph"},
    {"models"},
    {"fast"},
    {"data"},
    {"runtime"},
    {"run_folder"},
    {"inference"},
    {"training"},
    {"studies", "zoo"},
    {"api"},
    {"cli"},
]


@pytest.fixture(scope="module")
def imports():
    """Which module imports which, also inside functions."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "timm_foldnet").rglob("*.py")
    }
    graph = nx.DiGraph()
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                origin = getattr(node, "module", None)
                found = (name if (name := f"{origin}.{a.name}") in paths else origin or a.name for a in node.names)
                graph.add_edges_from((module, other) for other in found if other in paths)
    assert len(graph) > len(paths) / 2
    return graph


def test_no_modules_import_each_other_in_a_circle(imports):
    assert list(nx.simple_cycles(imports)) == []


def test_packages_import_only_those_below_them(imports):
    level = {name: index for index, names in enumerate(LEVELS) for name in names} | {"": len(LEVELS)}
    for edge in imports.edges:
        own, other = ("".join(module.split(".")[1:2]) for module in edge)
        if own != other:  # the single modules at the top of the package are below all else
            assert other not in level or level[other] < level.get(own, -1), "{} imports {}".format(*edge)
