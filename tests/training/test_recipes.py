import math
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.optim import Muon

from timm_foldnet.data.dataset import Dataset, array_split
from timm_foldnet.data.loading import Loader
from timm_foldnet.data.preprocessing import Preprocessing
from timm_foldnet.data.splits import Subset
from timm_foldnet.training.batches import Batches
from timm_foldnet.training.optimizers import StackedMuon
from timm_foldnet.training.options import TrainOptions
from timm_foldnet.training.recipes import FAST, RECIPES, Recipe
from timm_foldnet.training.run import open_trainer
from timm_foldnet.training.schedule import image_size, lr_factor
from timm_foldnet.training.task import Classification


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_sets_every_field(name):
    assert RECIPES[name].given().keys() == Recipe.__dataclass_fields__.keys()


@pytest.mark.parametrize(("side", "epochs", "batch"), [(32, 100, 256), (64, 50, 128)])
def test_the_paper_recipe_is_section_4_1(side, epochs, batch):
    split = array_split(np.zeros((300, side, side, 3), np.uint8), np.arange(300) % 2)
    data = Dataset("x", ["a", "b"], {"train": split, "test": split})
    with open_trainer(TrainOptions("foldnet2_h8_n2", data, recipe="paper"), fresh=True) as trainer:
        recipe = trainer.settings.recipe
    assert trainer.settings.train_images == 300 and not (recipe.calibrate or recipe.precise_bn or recipe.cutmix)
    assert (recipe.epochs, recipe.batch_size, recipe.opt, recipe.weight_decay) == (epochs, batch, "adamw", 0.1)
    assert recipe.flip == "random" and recipe.rand_augment and recipe.start_scale == recipe.branch_gain == 1
    extras = recipe.mixup, recipe.shift, recipe.cutout, recipe.smoothing, recipe.identity_gain
    assert not any(extras)
    rates = [recipe.lr * lr_factor(recipe, epoch * 7, 7) for epoch in (0, 5, 10, 10 + (epochs - 10) // 2, epochs - 1)]
    last = 0.01 * (1 - math.cos(math.pi / (epochs - 10))) / 2
    assert rates == pytest.approx([1e-5, (1e-5 + 1e-2) / 2, 1e-2, 5e-3, last])


@given(st.sampled_from([8, 32, 64, 224]), st.floats(0.1, 1), st.floats(0, 1))
def test_images_only_grow_and_end_at_full_size(side, start, full_at):
    recipe = replace(FAST, start_scale=start, full_size_at=full_at)
    sides = [image_size(recipe, (side, side), done, 2)[0] for done in np.linspace(0, 1, 50)]
    assert sides == sorted(sides) and sides[-1] == side


def batches(rank=0, ranks=1, **settings):
    pixels = np.random.default_rng(0).integers(256, size=(50, 8, 8, 3), dtype=np.uint8)
    preprocessing = Preprocessing((3, 8, 8), "bicubic", 1.0, "center", (0.5,) * 3, (0.5,) * 3)
    recipe = replace(FAST, **{"epochs": 3, "batch_size": 12, "shift": 0.25, "cutout": 0.3, "crop_scale": 1, **settings})
    subset = Subset("train", array_split(pixels, np.arange(50)), np.arange(50))
    return Batches(Loader(subset, preprocessing, torch.device("cpu"), 0), (8, 8), recipe, 7, rank, ranks)


@given(st.integers(0, 5), st.integers(1, 2), st.booleans(), st.sampled_from([0, 1.0]))
def test_resuming_gives_the_batches_of_an_unbroken_run(step, passes, rand_augment, mixup):
    source = batches(grad_accum_steps=passes, rand_augment=rand_augment, mixup=mixup, cutmix=mixup, crop_scale=0.5)
    expected = list(islice(source.starting_at(0), step * passes, None))
    torch.testing.assert_close(list(source.starting_at(step)), expected, rtol=0, atol=0)


@pytest.mark.parametrize("rand_augment", [False, True])
def test_ranks_together_see_the_batches_of_one(rand_augment):
    whole, *parts = (batches(*place, rand_augment=rand_augment).starting_at(0) for place in [(0, 1), (0, 2), (1, 2)])
    for expected, first, second in zip(whole, *parts, strict=True):
        assert all(torch.equal(torch.cat([first[i], second[i]]), expected[i]) for i in (0, 1))


def test_each_epoch_is_a_new_order_and_alternate_flips_show_both_sides():
    source = batches(batch_size=50, shift=0, cutout=0, flip="alternate").starting_at(0)
    (first, first_labels, _), (second, second_labels, _), _ = source
    orders = first_labels, second_labels
    assert not torch.equal(*orders) and sorted(orders[1].tolist()) == list(range(50))
    assert torch.equal(first[orders[0].argsort()].flip(3), second[orders[1].argsort()])


def test_mixup_blends_images_and_targets_alike():
    task = Classification(np.arange(50), 50, FAST, torch.device("cpu"))
    plain, mixed = (next(batches(mixup=alpha).starting_at(0)) for alpha in (0, 1.0))
    targets = task.targets(mixed.labels, mixed.mixed)
    assert 0 < targets.max() < 1
    torch.testing.assert_close(
        mixed.images.flatten(1), targets @ task.targets(plain.labels).T @ plain.images.flatten(1)
    )


@given(st.integers(0, 8))
def test_cutmix_gives_each_class_the_share_of_the_pixels_that_it_has(step):
    plain, mixed = (next(batches(cutmix=alpha, cutout=0).starting_at(step)) for alpha in (0, 1.0))
    own, pasted = ((mixed.images == images).all(1) for images in (plain.images, plain.images.roll(1, 0)))
    assert (own ^ pasted).all() and pasted.float().mean((1, 2)).tolist() == [mixed.mixed] * 12


def test_stacked_muon_takes_the_steps_of_timms_muon_and_of_adamw():
    torch.manual_seed(0)
    ours = [torch.randn(shape, requires_grad=True) for shape in [(16, 16, 1, 1), (16, 16, 1, 1), (5,)]]
    theirs, start = [p.detach().clone().requires_grad_() for p in ours], [p.detach().clone() for p in ours]
    common = {"lr": 0.05, "weight_decay": 0.1}
    optimizers = [
        StackedMuon(
            [{"params": ours[:2], "muon": True, **common}, {"params": ours[2:], **common}], 0.9, torch.bfloat16
        ),
        Muon(theirs[:2], **common, momentum=0.9, nesterov=True, ns_coefficients="original", adjust_lr_fn="original"),
        torch.optim.AdamW(theirs[2:], **common, betas=(0.9, 0.99)),
    ]
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for a, b, first in zip(ours, theirs, start, strict=True):
        assert (a - b).norm() < 0.03 * (b - first).norm()
