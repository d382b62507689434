from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_sample_image
from torchvision.transforms import InterpolationMode, RandAugment
from torchvision.transforms.autoaugment import _apply_op

from timm_foldnet.data import rand_augment

PHOTO = Image.fromarray(load_sample_image("china.jpg"))
NAMES = "ShearX ShearY TranslateX TranslateY Rotate Brightness Color Contrast Sharpness Posterize Solarize AutoContrast"
NAMES = [*NAMES.split(), "Equalize", "Identity"]


def torchvisions(image, name, negated):
    transform = RandAugment()
    magnitudes, signed = transform._augmentation_space(transform.num_magnitude_bins, image.size[::-1])[name]
    magnitude = float(magnitudes[transform.magnitude]) if magnitudes.ndim else 0.0
    return _apply_op(image, name, -magnitude if signed and negated else magnitude, InterpolationMode.NEAREST, None)


@pytest.mark.parametrize("first", range(14), ids=NAMES)
@given(
    st.integers(0, 13),
    st.tuples(st.booleans(), st.booleans()),
    st.integers(3, 70),
    st.integers(3, 70),
    st.sampled_from(["RGB", "L"]),
)
def test_two_operations_give_torchvisions_pixels(first, second, negated, height, width, mode):
    image = PHOTO.resize((width, height), box=(5 * width, 3 * height, 640, 427)).convert(mode)
    pixels, operations, signs = np.atleast_3d(image)[None], np.array([[first, second]]), np.array([negated])
    for turn, operation in enumerate((first, second)):
        expected = np.atleast_3d(torchvisions(image, NAMES[operation], negated[turn]))
        (found,) = rand_augment.apply_operations(pixels, operations[:, : turn + 1], signs[:, : turn + 1])
        np.testing.assert_array_equal(found, expected)
        image = Image.fromarray(found.squeeze())


def test_every_pair_of_operations_and_signs_is_as_likely(monkeypatch):
    monkeypatch.setattr(rand_augment, "apply_operations", lambda _, *choices: np.hstack(choices))
    counts = Counter(map(tuple, rand_augment.rand_augment(None, 10**9 + np.arange(3 * 28 * 28))))
    assert len(counts) == 28 * 28 and set(counts.values()) == {3}
