import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import unsettle
from torch.testing import assert_close

from timm_foldnet import FoldNet, FoldNetError, grow, incoherence


@given(
    st.integers(1, 5),
    st.integers(1, 7),
    st.integers(0, 3),
    st.integers(0, 9),
    st.booleans(),
    st.sampled_from(["avg", "catavgmax"]),
)
def test_a_grown_model_gives_the_same_logits(fold, depth, groups, wider, training, pool):
    model = unsettle(FoldNet(fold, 6, depth, 3, in_chans=1, num_classes=4, global_pool=pool)).double().train(training)
    larger = grow(model, f"foldnet{fold}_h{6 + wider}_n{depth + groups * max(1, 2 * (fold - 1))}")
    images = torch.randn(3, 1, 8, 8, dtype=torch.float64)
    assert_close(larger(images), model(images))
    assert larger.pretrained_cfg["incoherence"] == incoherence(larger)


def test_new_weights_start_to_learn():
    larger = grow(FoldNet(3, 6, 4, num_classes=4), "foldnet3_h10_n8")
    before = {name: p.detach().clone() for name, p in larger.named_parameters()}
    optimizer = torch.optim.Adam(larger.parameters(), 0.01)
    for _ in range(6):  # the gradient passes one more of the four new layers in each step
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(larger(torch.randn(8, 3, 8, 8)), torch.arange(8) % 4).backward()
        optimizer.step()
    moved = {name: (p != before[name]).float().mean() for name, p in larger.named_parameters() if "weight" in name}
    assert min(moved.values()) > 0.99


def test_labels_and_preprocessing_carry_over():
    model = timm.create_model("foldnet2_h64_n16", pretrained=True)
    cfg = grow(model, "foldnet2_h96_n20").pretrained_cfg
    assert all(cfg[key] == model.pretrained_cfg[key] for key in ("label_names", "mean", "input_size", "num_classes"))
    assert cfg["architecture"] == "foldnet2_h96_n20" and "file" not in cfg


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("foldnet2_h8_n8", "folding"),
        ("foldnet3_h4_n8", "width"),
        ("foldnet3_h8_n6", "steps of 4"),
        ("foldnet3_h8_n2", "steps"),
    ],
)
def test_sizes_that_cannot_keep_the_function_are_refused(name, cause):
    with pytest.raises(FoldNetError, match=cause):
        grow(FoldNet(3, 8, 4), name)
