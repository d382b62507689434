import io

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_sample_image
from timm.data import create_transform

from timm_foldnet import FoldNetError
from timm_foldnet.data import augment
from timm_foldnet.data.images import Preprocessing, read_image

PHOTO = Image.fromarray(load_sample_image("china.jpg")).resize((60, 40))
GREY = PHOTO.convert("L")


def encoded(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def sideways():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(PHOTO.transpose(Image.Transpose.ROTATE_90), "PNG", exif=exif)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (encoded(PHOTO, "BMP"), PHOTO),
        (encoded(PHOTO, "WEBP", lossless=True), PHOTO),
        (encoded(PHOTO.convert("RGBA"), "PNG"), PHOTO),
        (encoded(PHOTO.convert("CMYK"), "TIFF"), PHOTO),
        (encoded(GREY.convert("P"), "PNG"), GREY),
        (encoded(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257), "PNG"), GREY),
        (encoded(Image.fromarray(np.asarray(GREY).astype(np.float32) / 255), "TIFF"), GREY),
        (encoded(Image.new("RGBA", (2, 2)), "PNG"), Image.new("RGB", (2, 2), "white")),
        (sideways(), PHOTO),
    ],
    ids=["bmp", "webp", "rgba", "cmyk", "palette", "16-bit", "float", "transparent", "exif"],
)
def test_every_way_of_saving_reads_the_same(content, expected):
    assert np.array_equal(read_image(content, "x"), expected.convert("RGB"))


@pytest.mark.parametrize("content", [b"", b"not an image", encoded(PHOTO, "JPEG")[:-300], b"P5 20000 8000 255 "])
def test_a_broken_or_huge_image_is_named(content):
    with pytest.raises(FoldNetError, match=r"holiday\.jpg"):
        read_image(content, "holiday.jpg")


@given(st.integers(8, 70), st.integers(8, 70), st.sampled_from([1.0, 0.875]), st.sampled_from(["center", "squash"]))
def test_preprocessing_equals_timms_transform(height, width, crop, mode):
    config = {
        "interpolation": "bicubic",
        "crop_pct": crop,
        "crop_mode": mode,
        "mean": (0.4, 0.5, 0.6),
        "std": (0.2, 0.3, 0.4),
    }
    ours = Preprocessing((3, height, width), **config)
    for image in (PHOTO, PHOTO.resize((width, height))):
        found = ours.normalise(torch.tensor(ours.pixels(image))[None])[0]
        torch.testing.assert_close(found, create_transform((3, height, width), **config)(image))


@given(st.integers(-4, 4), st.integers(-4, 4), st.booleans())
def test_shifting_reflects_at_the_edges(down, right, flip):
    image = np.asarray(PHOTO)
    source = np.pad(image[:, ::-1] if flip else image, ((4, 4), (4, 4), (0, 0)), "reflect")
    found = augment.shift_and_flip(torch.tensor(image)[None], torch.tensor([[down, right]]), torch.tensor([flip]))
    assert np.array_equal(found[0], source[4 + down : 44 + down, 4 + right : 64 + right])


def test_cutout_blanks_the_rectangle_it_is_given():
    found = augment.cut_out(torch.ones(1, 3, 8, 16), torch.tensor([[0.25, 0.5]]), 0.5)
    assert found[0, :, :4, 4:12].sum() == 0 and found.sum() == 3 * (128 - 32)
