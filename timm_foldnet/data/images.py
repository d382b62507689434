"""The one reader of image files."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from PIL import ExifTags, Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from timm_foldnet.data import bit_depth
from timm_foldnet.data.formats import RAW_SUFFIXES, suffix_of
from timm_foldnet.errors import FoldNetError, brief

MAX_PIXELS = 120_000_000
MAX_JPEG_PIXELS = 210_000_000  # phones have 200-megapixel cameras
MAX_METADATA_BYTES = 2**28
MIN_DRAFT_SIDE = 256  # draft mode leaves at least this many pixels a side, so small JPEGs are decoded exactly
_UPRIGHT = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImage(FoldNetError):
    """Its arguments are the image's name and the cause."""

    def __str__(self) -> str:
        return "cannot read the image {}: {}. Repair, convert or remove it".format(*self.args)


def read_image(source: str | Path | bytes, name: str, at_least: tuple[int, int] | None = None) -> Image.Image:
    """Decode a file to an upright 8-bit RGB image. Transparent parts are white.

    Args:
        source: The file's path, or its content.
        name: What an error calls the image.
        at_least: The width and height that the caller needs. A large JPEG is then decoded at a half, a quarter or an
            eighth of its size (Pillow's draft mode), which is several times faster.
    """
    if not isinstance(source, bytes) and suffix_of(str(source)) in RAW_SUFFIXES:
        raise UnreadableImage(name, "it is a camera's raw file")  # Pillow would take its thumbnail for the photo
    try:
        with _relaxed_limits():
            return _decode(source, at_least)
    except UnidentifiedImageError as error:
        raise UnreadableImage(name, "its format is unknown") from error
    except MemoryError:
        raise
    except Exception as error:  # on damaged files, decoders raise many unrelated types
        raise UnreadableImage(name, brief(error)) from error


def to_rgb(image: Image.Image) -> Image.Image:
    """An open image as `read_image` would give it. `image` itself is not changed."""
    image.load()  # Pillow turns a TIFF upright as it loads it, and drops the tag
    turn = _UPRIGHT.get(_orientation(image))
    if image.mode[0] in "IF":  # Pillow would clip these values instead of scaling them
        image = bit_depth.grey_to_8_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    if turn is not None:
        image = image.transpose(turn)
        image.info = {}  # the tag would turn it a second time
    return image


def _decode(source: str | Path | bytes, at_least: tuple[int, int] | None) -> Image.Image:
    def file() -> str | Path | io.BytesIO:
        return io.BytesIO(source) if isinstance(source, bytes) else source

    def open_image() -> ImageFile.ImageFile:
        return Image.open(file(), formats=_formats())

    try:
        image = open_image()
    except UnidentifiedImageError:
        return to_rgb(bit_depth.read_scientific_tiff(file(), MAX_PIXELS))
    with image:
        is_jpeg = image.format in ("JPEG", "MPO")
        limit = MAX_JPEG_PIXELS if is_jpeg else MAX_PIXELS
        if image.width * image.height > limit:
            raise ValueError(f"{image.width}x{image.height} is past the limit of {limit:,} pixels")
        if is_jpeg and at_least and min(image.size) >= 2 * MIN_DRAFT_SIDE:
            is_sideways = _orientation(image) >= 5
            width, height = at_least[::-1] if is_sideways else at_least
            image.draft(None, (max(width, MIN_DRAFT_SIDE), max(height, MIN_DRAFT_SIDE)))
        if bit_depth.is_16_bit_colour(image):
            return to_rgb(bit_depth.colour_to_8_bits(image, open_image))
        return to_rgb(image)


def _orientation(image: Image.Image) -> int:
    """`ImageOps.exif_transpose` also rewrites the other tags, and fails on any of an unexpected type."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # damaged metadata does not spoil the picture
        return 1
    return int(orientation) if orientation in _UPRIGHT else 1


@cache
def _formats() -> tuple[str, ...]:
    """Named, so that Pillow does not try its rare formats, one of which runs Ghostscript."""
    from pillow_heif import register_heif_opener

    register_heif_opener()
    return "JPEG", "PNG", "WEBP", "AVIF", "HEIF", "BMP", "TIFF", "GIF", "PPM", "JPEG2000"


@contextmanager
def _relaxed_limits() -> Iterator[None]:
    """Pillow's limits are process-wide, and lower than what phones and editors write. Ours hold for one image."""
    before = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY
    Image.MAX_IMAGE_PIXELS = MAX_JPEG_PIXELS // 2  # Pillow refuses at twice this
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = MAX_METADATA_BYTES
    try:
        with warnings.catch_warnings(action="ignore"):  # about size and metadata, with no file's name
            yield
    finally:
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY = before
