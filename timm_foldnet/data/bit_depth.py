"""Pixels of more than 8 bits, scaled to 0..255.

A file's type says little about its range: cameras put 10, 12 or 14 bits into 16, and floats hold 0..1, 0..255 or
physical units. Each image gets the smallest usual range that holds its values. That depends on no other image, so
training and prediction see the same pixels.
"""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin, UnidentifiedImageError

USUAL_BITS = (8, 10, 12, 14, 16)
OVERSHOOT = 1.25  # resampling and noise push floats a little past their range
NO_DATA = 1e30  # maps mark missing pixels with the largest or smallest float
_UNSIGNED = (1,)  # TIFF's SampleFormat


def to_8_bits(values: np.ndarray, white: float | None = None) -> np.ndarray:
    """`white` is the top of the range, where the file states it. Pixels with no value become black."""
    is_valid = np.abs(values, dtype=np.float64) < NO_DATA  # false for NaN too
    if not is_valid.any():
        return np.zeros(values.shape, np.uint8)
    black, white = (0.0, white) if white else _range(values[is_valid])
    scaled = (np.where(is_valid, values, np.float64(black)).clip(black, white) - black) * 255 / (white - black)
    return np.rint(scaled).astype(np.uint8)


def _range(values: np.ndarray) -> tuple[float, float]:
    """The values to show as black and as white."""
    low, high = float(values.min()), float(values.max())
    is_float = values.dtype.kind == "f"
    if is_float and low >= 1 - OVERSHOOT and 1 / 32 <= high <= OVERSHOOT:
        return 0, 1
    if is_float and -1 <= low < 1 - OVERSHOOT and high <= 1:
        return -1, 1
    if is_float and low >= -32 and 32 <= high <= 255 * OVERSHOOT:
        return 0, 255
    if low >= 0 and (high >= 32 or np.array_equal(values, np.rint(values))):
        if high <= 65535 and not (values.astype(np.uint16) % 257).any():  # 8 bits, widened to 16
            return 0, 65535
        needed = int(high).bit_length()
        return 0, 2 ** next((bits for bits in USUAL_BITS if bits >= needed), needed) - 1
    return (low, high) if low < high else (low, low + max(1, abs(low)))


def grey_to_8_bits(image: Image.Image) -> Image.Image:
    """For Pillow's modes I, I;16 and F."""
    values, white = np.asarray(image), None
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        if image.mode == "I" and image.tag_v2.get(ExifTags.Base.SampleFormat, _UNSIGNED) == _UNSIGNED:
            values = values.view(np.uint32)  # Pillow has only signed 32-bit pixels
        if image.tag_v2.get(ExifTags.Base.BitsPerSample) == (12,):
            white = 4095
    return Image.fromarray(to_8_bits(values, white))


def _raw_mode(arguments: tuple[object, ...] | str | None) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def is_16_bit_colour(image: ImageFile.ImageFile) -> bool:
    """For an image that is not loaded yet."""
    return bool(image.tile) and _raw_mode(image.tile[0].args).startswith(("RGB;16", "RGBA;16", "RGBX;16"))


def colour_to_8_bits(image: ImageFile.ImageFile, open_again: Callable[[], ImageFile.ImageFile]) -> Image.Image:
    """Pillow keeps the high byte of 16-bit colour, which is nearly black if the camera had 12 bits.

    Decoding again in the opposite byte order gives the low byte.
    """
    pixels = np.array(image)
    if pixels[..., :3].max() >= 2 ** (USUAL_BITS[-2] - 8):
        return image
    with open_again() as again:
        for index, tile in enumerate(again.tile):
            mode = _raw_mode(tile.args)
            opposite = mode[:-1] + ("L" if mode.endswith("B") else "B")
            arguments = (opposite, *tile.args[1:]) if isinstance(tile.args, tuple) else opposite
            again.tile[index] = tile._replace(args=arguments)
        values = pixels.astype(np.uint16) * 256 + np.asarray(again)
    scaled = Image.fromarray(_channels_to_8_bits(values))
    scaled.info = image.info
    return scaled


def _channels_to_8_bits(values: np.ndarray) -> np.ndarray:
    """Colours share one range, and opacity has its own."""
    if values.ndim == 3 and values.shape[-1] in (2, 4):
        return np.dstack([to_8_bits(values[..., :-1]), to_8_bits(values[..., -1])])
    return to_8_bits(values)


def read_scientific_tiff(file: str | Path | io.BytesIO, max_pixels: int) -> Image.Image:
    """The TIFFs that Pillow has no mode for, such as float colour and 64-bit grey."""
    import tifffile

    try:
        tiff = tifffile.TiffFile(file)
    except tifffile.TiffFileError as error:
        raise UnidentifiedImageError from error
    with tiff:
        page = tiff.pages.first
        channels = page.samplesperpixel
        if channels > 4 or (channels > 2 and page.photometric != tifffile.PHOTOMETRIC.RGB):
            raise ValueError(f"its {channels} bands are not grey or RGB")
        if page.size > max_pixels * channels:
            raise ValueError(f"it is past the limit of {max_pixels:,} pixels")
        values = page.asarray()
        if page.axes.startswith("S"):  # one plane a channel
            values = np.moveaxis(values, 0, -1)
    return Image.fromarray(_channels_to_8_bits(values))
