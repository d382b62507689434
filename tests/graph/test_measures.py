import math
from collections import Counter

import networkx as nx
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st

import timm_foldnet
from timm_foldnet import FoldNet, incoherence, path_lengths, to_dag
from timm_foldnet.graph.wiring import skip_sources

SKIPS = {
    1: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11],
    2: [0, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10],
    3: [0, 0, 1, 0, 3, 2, 5, 4, 7, 6, 9, 8],
    4: [0, 0, 0, 2, 1, 0, 5, 4, 3, 8, 7, 6],
}
# From networkx, by folding length and depth.
INCOHERENCE = {
    1: {16: 0.840510483667, 18: 0.852381205976, 32: 0.90056514275, 48: 0.925837616601, 60: 0.937167114446},
    2: {16: 0.879213440171, 18: 0.890458663734, 32: 0.933813614713, 48: 0.954514298018, 60: 0.963180156086},
    3: {16: 0.884428878186, 18: 0.895027489251, 32: 0.936276687066, 48: 0.956229360751, 60: 0.964621286492},
    4: {16: 0.90124109146, 18: 0.920324856646, 32: 0.954488412698, 48: 0.975673147023, 60: 0.98221696443},
    5: {16: 0.928349806891, 18: 0.934830415576, 32: 0.978038776002, 48: 0.994287618474, 60: 1.000193002644},
    6: {16: 0.933155304397, 18: 0.945415546525, 32: 0.989448943481, 48: 1.004779780426, 60: 1.013968194435},
}
# At depth 18, for paths of 1 to 19 edges.
PATHS = {
    1: [1, 18, 153, 816, 3060, 8568, 18564, 31824, 43758, 48620, 43758, 31824, 18564, 8568, 3060, 816, 153, 18, 1],
    2: [1, 9, 45, 120, 330, 462, 924, 792, 1287, 715, 1001, 364, 455, 105, 120, 16, 17, 1, 1],
    3: [1, 5, 25, 40, 120, 119, 259, 176, 316, 160, 246, 92, 126, 35, 43, 8, 9, 1, 1],
    4: [1, 3, 12, 24, 45, 58, 88, 76, 101, 70, 83, 44, 49, 19, 20, 6, 6, 1, 1],
}


@pytest.mark.parametrize("fold", SKIPS)
def test_skips_follow_equation_3(fold):
    assert skip_sources(fold, 12) == SKIPS[fold]


@pytest.mark.parametrize("fold", INCOHERENCE)
def test_registry_and_model_carry_the_reference_incoherence(fold):
    for depth, expected in INCOHERENCE[fold].items():
        name = f"foldnet{fold}_h8_n{depth}"
        timm_foldnet.register(name)
        model = timm.create_model(name, device="meta")
        found = timm.get_pretrained_cfg(name).incoherence, model.pretrained_cfg["incoherence"], incoherence(model)
        assert found == pytest.approx([expected] * 3, abs=1e-11)


@pytest.mark.parametrize("fold", PATHS)
def test_path_counts_equal_the_reference(fold):
    assert path_lengths(FoldNet(fold, 1, 18)) == dict(enumerate(PATHS[fold], 1))


@given(st.integers(1, 7), st.integers(1, 30))
def test_incoherence_agrees_with_networkx(fold, depth):
    graph = to_dag(FoldNet(fold, 1, depth))
    assert incoherence(graph) == pytest.approx(nx.trophic_incoherence_parameter(graph))


@given(st.integers(1, 7), st.integers(1, 20))
def test_the_graph_is_the_wiring_of_the_forward_pass(fold, depth):
    """Each node outputs its own unit vector, so what a node reads lists the terms of that sum."""
    model, units, read = FoldNet(fold, 1, depth), torch.eye(depth + 1), []
    model.stem.forward = lambda x: units[0]
    for node, layer in enumerate(model.blocks, 1):
        layer.transform = lambda x, node=node: (read.append(x), units[node])[1]
    read.append(model.forward_features(None))
    edges = {(int(source), node) for node, x in enumerate(read, 1) for source in x.nonzero()}
    assert edges == set(to_dag(model).edges)


def test_a_residual_network_is_the_complete_dag_and_a_chain_is_coherent():
    assert to_dag(FoldNet(1, 1, 9)).number_of_edges() == math.comb(11, 2)
    assert incoherence(nx.path_graph(9, nx.DiGraph)) == 0


@pytest.mark.parametrize(("graph", "cause"), [(nx.DiGraph(), "no edges"), (nx.cycle_graph(3, nx.DiGraph), "cycle")])
def test_graphs_with_no_levels_are_refused(graph, cause):
    with pytest.raises(ValueError, match=cause):
        incoherence(graph)


@given(st.integers(2, 11), st.integers(0, 1000))
def test_every_measure_agrees_with_networkx_on_random_dags(nodes, seed):
    pairs = [(0, 1), *nx.gnp_random_graph(nodes, 0.45, seed).edges]
    graph = nx.DiGraph((f"n{a}", f"n{b}") for a, b in reversed(pairs))
    assert timm_foldnet.trophic_levels(graph) == pytest.approx(nx.trophic_levels(graph))
    assert incoherence(graph) == pytest.approx(nx.trophic_incoherence_parameter(graph))
    sources, sinks = ([node for node, count in degree if not count] for degree in (graph.in_degree, graph.out_degree))
    lengths = [len(path) - 1 for source in sources for path in nx.all_simple_paths(graph, source, sinks)]
    assert path_lengths(graph) == Counter(lengths)
    assert timm_foldnet.short_path_share(graph, 2) == sum(length <= 2 for length in lengths) / len(lengths)


def test_short_paths_are_a_third_of_the_longest_and_folding_adds_to_them():
    shares = [timm_foldnet.short_path_share(FoldNet(fold, 1, 18)) for fold in PATHS]
    assert shares == [sum(counts[:6]) / sum(counts) for counts in PATHS.values()] == sorted(shares)
