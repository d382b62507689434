import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_sample_image

from timm_foldnet.data import augment
from timm_foldnet.data.splits import held_out_by_content
from timm_foldnet.data.symmetry import mirroring_is_harmless


def random_images(seed, count):
    random = np.random.default_rng(seed)
    return random.integers(-(2**63), 2**63, count), random.integers(3, size=count), random


@given(st.integers(0, 1000), st.floats(0.1, 0.4))
def test_an_image_keeps_its_side_as_others_come_and_go_and_copies_share_it(seed, share):
    ids, labels, random = random_images(seed, 600)
    sides, others = held_out_by_content(ids, labels, share), random.integers(600, size=400)
    assert (held_out_by_content(ids[others], labels[others], share) == sides[others]).all()
    assert sides.mean() == pytest.approx(share, abs=0.08)


@given(st.integers(0, 1000), st.integers(4, 12), st.floats(0.01, 0.99))
def test_in_a_tiny_set_each_class_trains_and_something_is_held_out(seed, count, share):
    ids, labels, _ = random_images(seed, count)
    held = held_out_by_content(ids, labels, share)
    assert held.any() and set(labels[~held]) == set(labels)


@given(st.integers(0, 1000), st.floats(0.1, 0.9))
def test_images_that_were_learnt_are_not_held_out(seed, share):
    ids, labels, _ = random_images(seed, 100)
    held = held_out_by_content(ids, labels, share, learnt=ids[:70])
    assert held[70:].any() and not held[:70].any()


def crops(name, count, random):
    photo = Image.fromarray(load_sample_image(name))
    corners = random.integers(0, [440, 227], (count, 2)).tolist()
    pixels = np.stack([photo.resize((32, 32), box=(x, y, x + 200, y + 200)) for x, y in corners])
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2).float()
    return torch.where(torch.from_numpy(random.random(count) < 0.5)[:, None, None, None], images, images.flip(3))


def marked(images, size, random):
    """With a triangle that points left, somewhere."""
    y, x = np.ogrid[:size, :size]
    for image in images:
        top, left = random.integers(0, 33 - size, 2)
        image[:, top : top + size, left : left + size][:, torch.from_numpy(abs(y - size // 2) * 2 <= x)] = 255
    return images


@given(st.integers(0, 1000), st.integers(3, 28), st.integers(10, 80))
def test_classes_that_mirror_each_other_are_never_mirrored_however_faint_the_sign(seed, size, count):
    random = np.random.default_rng(seed)
    left, right = (marked(crops("china.jpg", count, random), size, random) for _ in range(2))
    images = torch.cat([left, right.flip(3), crops("flower.jpg", count, random)])
    assert not mirroring_is_harmless(images, np.repeat([0, 1, 2], count))


def test_photos_with_no_side_are_mirrored_and_those_that_lean_are_not():
    random, labels = np.random.default_rng(0), np.repeat([0, 1], 60)
    images = torch.cat([crops("china.jpg", 60, random), crops("flower.jpg", 60, random)])
    assert mirroring_is_harmless(images, labels) and not mirroring_is_harmless(marked(images, 24, random), labels)


def test_a_random_crop_has_its_area_and_can_reach_each_corner():
    ramps = torch.stack(torch.meshgrid(torch.arange(48.0), torch.arange(48.0), indexing="ij"))[None].expand(
        2, -1, -1, -1
    )
    uniform = torch.tensor([[0, 0.5, 0, 0], [0, 0.5, 1, 1]])
    found = augment.resized_crop(ramps, uniform, 0.25, (24, 24))
    torch.testing.assert_close(found, torch.stack([ramps[0, :, :24, :24], ramps[0, :, 24:, 24:]]), atol=1e-4, rtol=0)
