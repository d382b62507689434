import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin
from sklearn.datasets import load_sample_image
from timm.data import create_transform

from timm_foldnet import FoldNetError
from timm_foldnet.data import augment
from timm_foldnet.data.images import read_image, to_rgb
from timm_foldnet.data.preprocessing import Preprocessing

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


def tiff(values, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, values, photometric="rgb" if values.ndim == 3 else "minisblack", **options)
    return file.getvalue()


def png_48_bit(values):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + header) + chunk(b"IDAT" + zlib.compress(rows)) + chunk(b"IEND")


def error(found, expected):
    return np.abs(np.asarray(found, float) - np.asarray(expected.convert("RGB")))


@pytest.mark.parametrize("image", [GREY, PHOTO], ids=["grey", "colour"])
@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        *(("<u2", 0, 2**bits - 1) for bits in (8, 10, 12, 14, 16)),
        (">u2", 0, 4095),
        ("i2", -1024, 3071),
        *(("i4", 0, 2**bits - 1) for bits in (8, 24, 31)),
        ("u4", 0, 2**32 - 1),
        *(("f4", *span) for span in [(0, 1), (0, 255), (0, 4095), (-1, 1), (-3, 3), (0, 8), (0, 1e-4)]),
        ("f8", 0, 1),
    ],
)
def test_deep_pixels_keep_their_picture(image, dtype, black, white):
    image = ImageOps.autocontrast(image)
    values = black + np.asarray(image) / 255 * (white - black)
    values = (values if dtype[0] == "f" else np.rint(values)).astype(dtype)
    for options in ({}, {"compression": "zlib"}):
        assert error(read_image(tiff(values, byteorder=values.dtype.str[0], **options), "x"), image).max() <= 1


def test_12_bit_colour_png_dark_16_bit_and_missing_values():
    assert error(read_image(png_48_bit(np.asarray(PHOTO).astype(int) * 4095 // 255), "x"), PHOTO).max() == 0
    dark = GREY.point(lambda value: value // 20)
    assert error(read_image(tiff(np.asarray(dark).astype(np.uint16) * 257), "x"), dark).max() == 0
    values = np.array([[np.nan, -3.4e38, 0.2, 1.0]], np.float32)
    assert np.asarray(read_image(tiff(values), "x"))[0, :, 0].tolist() == [0, 0, 51, 255]


@pytest.mark.parametrize("format", ["HEIF", "JPEG2000", "AVIF", "MPO", "TIFF"])
def test_what_phones_and_scanners_write_is_upright(format):
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = PHOTO if format == "JPEG2000" else PHOTO.transpose(Image.Transpose.ROTATE_90)
    options = {} if format == "TIFF" else {"quality": 95}
    assert error(read_image(encoded(turned, format, exif=exif.tobytes(), **options), "x"), PHOTO).mean() < 4


@pytest.mark.parametrize("orientation", range(10))
def test_open_images_turn_as_pillow_turns_them_and_only_once(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = Image.open(io.BytesIO(encoded(PHOTO, "PNG", exif=exif)))
    assert np.array_equal(to_rgb(to_rgb(image)), ImageOps.exif_transpose(image))


def test_odd_damaged_or_large_metadata_does_not_spoil_the_picture():
    tags = struct.pack("<HHHI4sHHI4s", 2, 0x112, 3, 1, b"\3", 0x11A, 2, 3, b"72")  # the resolution as text
    odd = encoded(PHOTO.rotate(180), "PNG", exif=b"Exif\0\0II*\0\x08\0\0\0" + tags + bytes(4))
    notes = PngImagePlugin.PngInfo()
    notes.add_text("XML:com.adobe.xmp", "history " * 10**6, zip=True)
    limit = PngImagePlugin.MAX_TEXT_CHUNK
    for content in (odd, encoded(PHOTO, "PNG", exif=b"Exif\0\0junk"), encoded(PHOTO, "PNG", pnginfo=notes)):
        assert np.array_equal(read_image(content, "x"), PHOTO)
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK


def test_a_large_jpeg_is_decoded_small_and_gives_nearly_the_same_input():
    exif = Image.Exif()
    exif[0x0112] = 6
    large = Image.fromarray(load_sample_image("china.jpg")).resize((2400, 1200))
    content = encoded(large, "JPEG", exif=exif)
    assert read_image(content, "x", (32, 32)).size == (300, 600)
    assert read_image(content, "x", (300, 700)).size == (600, 1200)
    resizing = Preprocessing((3, 64, 64), "bicubic", 0.875, "center", (0.5,) * 3, (0.5,) * 3)
    exact = resizing.pixels(read_image(content, "x"))
    assert np.abs(resizing.read(content, "x").astype(int) - exact).mean() < 0.5
    assert read_image(encoded(large.resize((700, 500)), "JPEG"), "x", (8, 8)).size == (700, 500)


@given(st.sampled_from(["JPEG", "PNG", "TIFF", "WEBP", "GIF", "BMP"]), st.integers(0, 300), st.binary(max_size=4))
def test_damage_anywhere_gives_an_image_or_names_the_file(format, position, junk):
    content = encoded(PHOTO, format)
    try:
        outcome = read_image(content[:position] + junk + content[position + 2 :], "holiday").mode
    except FoldNetError as refusal:
        outcome = refusal.args[0]
    assert outcome in ("RGB", "holiday")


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
