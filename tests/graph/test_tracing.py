import copy
import json
import math
from itertools import combinations

import networkx as nx
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import wirings
from timm.layers import SqueezeExcite
from timm.models._hub import save_for_hf
from timm.models.densenet import DenseBlock
from timm.models.inception_v3 import InceptionA
from timm.models.resnet import BasicBlock
from torch import nn

from timm_foldnet import FoldNet, FoldNetError, attach_incoherence, incoherence, optimize, path_lengths, to_dag
from timm_foldnet.graph import drawing
from timm_foldnet.graph.tracing import trace
from timm_foldnet.graph.wiring import in_neighbours


def complete(nodes):
    return set(combinations(range(nodes), 2))


def edges(model, example=None):
    return set(to_dag(model, example).edges)


def named_edges(model):
    graph = to_dag(model)
    return {(graph.nodes[a]["name"], graph.nodes[b]["name"]) for a, b in graph.edges}


def hollow(name):
    return timm.create_model(name, device="meta")


class Wired(nn.Module):
    """Linear layers, joined by the given function."""

    def __init__(self, forward, count=3):
        super().__init__()
        self.parts, self.wire = nn.ModuleList(nn.Linear(4, 4) for _ in range(count)), forward

    def forward(self, x):
        return self.wire(x, *self.parts)


@given(st.integers(1, 9), st.integers(1, 24), st.sampled_from(["conv", "conv", "attention", "mlp"]))
def test_a_traced_foldnet_is_its_analytic_graph(fold, depth, block):
    model = FoldNet(fold, 4, depth, block=block, img_size=8, drop_path_rate=0.1)
    assert trace(optimize(model), (3, 8, 8))[0] == in_neighbours(model.skips)


@given(wirings)
def test_so_is_one_with_any_wiring(skips):
    assert trace(FoldNet(dim=4, depth=len(skips), skips=skips), (3, 8, 8))[0] == in_neighbours(skips)


@pytest.mark.parametrize("attention", [None, "se", "eca", "cbam"])
def test_residual_blocks_give_the_complete_dag_with_or_without_gates(attention):
    blocks = [BasicBlock(16, 16, attn_layer=attention) for _ in range(5)]
    assert edges(nn.Sequential(*blocks)) == complete(7)  # with the input and the output
    assert edges(nn.Sequential(nn.Conv2d(3, 16, 3), *blocks, nn.Conv2d(16, 2, 1))) == complete(7)


def test_a_dense_block_gives_the_complete_dag():
    assert edges(DenseBlock(6, 8, 2, 4), (8, 8, 8)) == complete(8)


def test_vgg_is_one_node_and_coherent():
    graph = to_dag(hollow("vgg11_bn"))
    assert (len(graph), incoherence(graph), path_lengths(graph)) == (1, 0, {0: 1})


def test_resnet18_restarts_its_sum_at_each_projection():
    expected, terms = set(), ["bn1+conv1"]
    for stage in range(1, 5):
        for block in range(2):
            branch, shortcut = f"layer{stage}.{block}.bn1+bn2+more", f"layer{stage}.0.downsample.0+1"
            made = [branch, shortcut] if stage > 1 and block == 0 else [branch]
            expected |= {(term, node) for term in terms for node in made}
            terms = made if len(made) == 2 else terms + made
    assert named_edges(hollow("resnet18")) == expected | {(term, "fc") for term in terms}


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "mixer_b16_224", "eva02_tiny_patch14_224"])
def test_twelve_transformer_blocks_are_the_complete_dag_of_their_branches(name):
    assert edges(hollow(name)) == complete(2 * 12 + 2)


def test_an_inception_block_is_four_parallel_nodes():
    two = nn.Sequential(InceptionA(8, 4), InceptionA(228, 4))
    first, second = range(1, 5), range(5, 9)
    expected = {(0, a) for a in first} | {(a, b) for a in first for b in second} | {(b, 9) for b in second}
    assert edges(two) == expected and incoherence(two) == 0


def test_a_gate_on_the_trunk_is_a_node_that_every_path_crosses():
    model = nn.Sequential(BasicBlock(8, 8), SqueezeExcite(8), BasicBlock(8, 8))
    assert edges(model) == complete(3) | {(2, 3), (2, 4), (3, 4)}


def in_place(x, a, b, c):
    x = a(x)
    x += b(x)
    return c(x)


def through_a_view(x, a, b, c):
    x = a(x)
    x[:, :2] = b(x)[:, :2]
    return c(x)


def into_a_buffer(x, a, b, c):
    x, out = a(x), x.new_zeros(2, 4)
    out[:, :2], out[:, 2:] = x[:, :2], b(x)[:, 2:]
    return c(out)


@pytest.mark.parametrize(
    "forward",
    [
        in_place,
        through_a_view,
        into_a_buffer,
        lambda x, a, b, c: c(torch.stack([x := a(x), b(x)]).mean(0)),
        lambda x, a, b, c: c(torch.addcmul(x := a(x), b(x), torch.ones(4))),
        lambda x, a, b, c: c(torch.lerp(x := a(x), b(x), 0.5).relu()),
        lambda x, a, b, c: c((x := a(x)) + b(x - x.mean()) + torch.zeros_like(c(x))),
    ],
)
def test_every_way_to_write_a_skip_gives_the_same_triangle(forward):
    assert edges(Wired(forward)) == complete(3)


def test_a_recurrent_layer_is_one_operation_and_tokens_can_be_the_input():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.lstm, self.head = nn.Embedding(9, 4), nn.LSTM(4, 4), nn.Linear(4, 2)

        def forward(self, tokens):
            x = self.embed(tokens)
            return {"logits": self.head(x + self.lstm(x)[0])}

    assert edges(Reader(), torch.zeros(5, 2, dtype=torch.long)) == complete(3)


def test_a_model_with_a_kept_activation_or_two_inputs_traces():
    class Pair(Wired):
        def forward(self, x, y):
            return self.parts[2](self.parts[0](x) + self.parts[1](y))

    model = Pair(None)
    model.last = model(torch.ones(4), torch.ones(4))
    assert edges(model, ((4,), (4,))) == {(0, 1), (0, 2), (1, 3), (2, 3)}


def test_a_foldnet_inside_a_larger_model_is_traced_with_it():
    model = nn.Sequential(FoldNet(1, 4, 2, num_classes=4), Wired(in_place))
    assert edges(model) == complete(4) | {(3, 4), (3, 5), (4, 5)}


def test_tracing_leaves_the_model_as_it_was():
    model = timm.create_model("test_resnet")
    before = copy.deepcopy(model.state_dict())
    assert incoherence(torch.compile(model)) == incoherence(model) > 0 and model.training
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (Wired(lambda x, a, b, c: a(x) if x.sum() > 0 else b(x)), "operation aten._local_scalar_dense"),
        (Wired(lambda x, a, b, c: a(x).nonzero()), "operation aten.nonzero"),
        (Wired(lambda x, a, b, c: a(x).numpy()), r"operation `.*numpy"),
        (nn.Sequential(nn.Linear(4, 4), nn.Linear(5, 5)), "aten.addmm.*The input was 2x4"),
        (nn.ReLU(), "holds no weights"),
        (nn.LazyLinear(3), "Run it once first"),
    ],
)
def test_what_cannot_be_traced_is_named(model, cause):
    with pytest.raises(FoldNetError, match=cause):
        to_dag(model)


def test_an_attached_value_is_in_the_config_and_timm_still_loads_what_it_saves(tmp_path):
    model = attach_incoherence(timm.create_model("test_vit"))
    for cfg in (model.pretrained_cfg, copy.deepcopy(model).pretrained_cfg):
        assert cfg["incoherence"] == cfg.get("incoherence") == incoherence(nx.DiGraph(complete(14)))
    save_for_hf(model, tmp_path, safe_serialization=True)
    assert timm.create_model(f"local-dir:{tmp_path}", pretrained=True).num_classes == 1000


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("foldnet3_h8_n8", ["stem", "blocks", "head"]),
        ("resnet18", ["layer1", "layer2", "layer3", "layer4", "fc"]),
        ("convnext_atto", [f"stages.{index}" for index in range(4)]),
    ],
)
def test_a_drawn_graph_labels_its_stages(name, expected):
    graph = to_dag(timm.create_model(name, device="meta"))
    figure = drawing.draw([drawing.Subject(name, graph, None)])
    figure.draw_without_rendering()
    labels = figure.axes[0].texts
    assert set(expected) <= {label.get_text() for label in labels}
    boxes = [label.get_window_extent() for label in labels]
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_the_command_compares_exports_and_draws(cli, refused, tmp_path):
    pictures = "--draw", tmp_path / "graphs.svg", "--sweep", tmp_path / "sweep.png"
    code, out, _ = cli("graph", "foldnet1_h8_n70", "resnet18", "vgg11", "--json", *pictures)
    ours, resnet, vgg = json.loads(out)
    assert code == 0 and (ours["paths"], ours["path_lengths"]["36"]) == (2**70, math.comb(70, 35))
    assert (resnet["paths"], vgg["incoherence"]) == (2**8, 0)
    assert "resnet18" in (tmp_path / "graphs.svg").read_text() and (tmp_path / "sweep.png").stat().st_size > 10_000

    expected = edges(FoldNet(depth=3, skips=[0, 1, 1]))
    for name in ("g.graphml", "g.json"):
        assert cli("graph", "foldnet2_h8_n4", "--model-kwargs", "skips=0,1,1", "--export", tmp_path / name)[0] == 0
    assert set(nx.read_graphml(tmp_path / "g.graphml", node_type=int).edges) == expected
    assert set(nx.node_link_graph(json.loads((tmp_path / "g.json").read_text()), edges="edges").edges) == expected
    assert json.loads(cli("graph", "test_vit", "--img-size", 32, "--json")[1])[0]["nodes"] == 14
    assert "Did you mean resnet18" in refused("graph", "resnet1 8")
    assert ".png or .svg" in refused("graph", "resnet18", "--draw", tmp_path / "x.gif")
