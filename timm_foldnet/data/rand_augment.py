"""torchvision's RandAugment with its defaults, for whole batches: two of 14 operations, at magnitude 9 of 30.

Each operation gives exactly the pixels that torchvision gives for a PIL image. With a fixed magnitude, the geometric
ones are a fixed rearrangement of pixels, which is taken from torchvision itself. Those that blend two images look
each pair of values up in a table from Pillow, whose rounding depends on its version.
"""

import math
from functools import cache

import numpy as np
from numba import njit
from PIL import Image
from torchvision.transforms import functional

from timm_foldnet.fast.jit import cached_jit

MAGNITUDE = 9 / 30
OPERATIONS = 14
SHEAR_X, SHEAR_Y, TRANSLATE_X, TRANSLATE_Y, ROTATE = range(5)
BRIGHTNESS, COLOR, CONTRAST, SHARPNESS, POSTERIZE, SOLARIZE, AUTO_CONTRAST, EQUALIZE, IDENTITY = range(5, OPERATIONS)


def rand_augment(pixels: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """`pixels` is uint8 (image, height, width, channel), and `seeds` has a large random number for each image."""
    choices = np.stack([seeds, seeds // (2 * OPERATIONS)], axis=1) % (2 * OPERATIONS)  # (image, 2)
    return apply_operations(pixels, choices // 2, choices % 2)


def apply_operations(pixels: np.ndarray, operations: np.ndarray, negated: np.ndarray) -> np.ndarray:
    """Apply each image's row of `operations` in turn, with a negative magnitude where `negated` is 1."""
    result = np.array(pixels, order="C")
    sources = _source_pixels(*pixels.shape[1:3])
    _apply(result, operations.astype(np.int64), negated.astype(np.int64), sources, _blends())
    return result


@cache
def _source_pixels(height: int, width: int) -> np.ndarray:
    """Where each pixel comes from, as (geometric operation, negated, height * width). -1 is outside the image."""
    numbered = Image.fromarray(np.arange(1, height * width + 1, dtype=np.int32).reshape(height, width))

    def moved(sign: int) -> list[Image.Image]:
        shear = math.degrees(math.atan(sign * 0.3 * MAGNITUDE))
        right, down = (int(sign * 150 / 331 * side * MAGNITUDE) for side in (width, height))
        return [
            functional.affine(numbered, 0.0, [0, 0], 1.0, [shear, 0.0], center=[0, 0]),
            functional.affine(numbered, 0.0, [0, 0], 1.0, [0.0, shear], center=[0, 0]),
            functional.affine(numbered, 0.0, [right, 0], 1.0, [0.0, 0.0]),
            functional.affine(numbered, 0.0, [0, down], 1.0, [0.0, 0.0]),
            functional.rotate(numbered, sign * 30 * MAGNITUDE),
        ]

    return np.array(
        [[np.asarray(image).ravel() - 1 for image in pair] for pair in zip(moved(1), moved(-1), strict=True)]
    )


@cache
def _blends() -> np.ndarray:
    """(negated, plain, value): `value`, moved away from its `plain` version or, if negated, towards it."""
    plain, values = map(Image.fromarray, np.indices((256, 256), np.uint8))
    return np.array([Image.blend(plain, values, 1 + sign * 0.9 * MAGNITUDE) for sign in (1, -1)])


@njit(error_model="numpy")
def _move(image: np.ndarray, sources: np.ndarray) -> None:
    """`image` is (pixel, channel), as in the kernels below."""
    before = image.copy()
    for pixel in range(len(image)):
        for channel in range(image.shape[1]):
            image[pixel, channel] = before[sources[pixel], channel] if sources[pixel] >= 0 else 0


@njit(error_model="numpy")
def _grey(image: np.ndarray, pixel: int) -> int:
    """Pillow's luma, in its 16-bit fixed point."""
    if image.shape[1] == 1:
        return image[pixel, 0] + 0
    return (19595 * image[pixel, 0] + 38470 * image[pixel, 1] + 7471 * image[pixel, 2] + 0x8000) >> 16


@njit(error_model="numpy")
def _saturate(image: np.ndarray, blend: np.ndarray) -> None:
    for pixel in range(len(image)):
        grey = _grey(image, pixel)
        for channel in range(image.shape[1]):
            image[pixel, channel] = blend[grey, image[pixel, channel]]


@njit(error_model="numpy")
def _sharpen(image: np.ndarray, width: int, blend: np.ndarray) -> None:
    """The plain version is a 3x3 mean in which the centre counts five times. The border stays."""
    values, before, step = image.ravel(), image.ravel().copy(), image.shape[1]
    row = width * step
    for y in range(1, len(image) // width - 1):
        for at in range(y * row + step, (y + 1) * row - step):
            total = 4 * before[at]
            for middle in (at - row, at, at + row):
                total += before[middle - step] + before[middle] + before[middle + step]
            values[at] = blend[(2 * total + 13) // 26, before[at]]


@njit(error_model="numpy")
def _tone_curve(image: np.ndarray, channel: int, operation: int, blend: np.ndarray) -> np.ndarray:
    """The new value of each of the 256 old ones, for the operations that treat every pixel alike."""
    curve = np.arange(256)
    if operation == POSTERIZE:  # to 7 bits
        for value in range(256):
            curve[value] = value & 0xFE
    elif operation == SOLARIZE:
        for value in range(math.ceil(255 * (1 - MAGNITUDE)), 256):
            curve[value] = 255 - value
    elif operation == BRIGHTNESS or operation == CONTRAST:  # noqa: SIM109 (Numba compiles this form faster)
        total = 0
        for pixel in range(len(image) if operation == CONTRAST else 0):
            total += _grey(image, pixel)
        for value in range(256):
            curve[value] = blend[int(total / len(image) + 0.5), value]
    else:
        _spread_histogram(image, channel, operation == EQUALIZE, curve)
    return curve


@njit(error_model="numpy")
def _spread_histogram(image: np.ndarray, channel: int, equalize: bool, curve: np.ndarray) -> None:
    """Write into `curve` the tones that fill the whole range, evenly if `equalize` and in proportion if not."""
    counts, low, high = np.zeros(256, np.int64), 255, 0
    for pixel in range(len(image)):
        value = image[pixel, channel]
        counts[value] += 1
        low, high = min(low, value), max(high, value)
    step = (len(image) - counts[high]) // 255
    if equalize and step:
        below = step // 2
        for value in range(256):
            curve[value] = min(255, below // step)
            below += counts[value]
    elif not equalize and high > low:
        for value in range(low, high + 1):  # in whole numbers, as Pillow does
            curve[value] = (value - low) * 255 // (high - low)


@cached_jit()
def _apply(
    images: np.ndarray, operations: np.ndarray, negated: np.ndarray, sources: np.ndarray, blends: np.ndarray
) -> None:
    count, height, width, channels = images.shape
    for index in range(count):
        image = images[index].reshape(height * width, channels)
        for turn in range(operations.shape[1]):
            operation = operations[index, turn]
            blend = blends[negated[index, turn]]
            if operation <= ROTATE:
                _move(image, sources[operation, negated[index, turn]])
            elif operation == COLOR:
                _saturate(image, blend)
            elif operation == SHARPNESS:
                _sharpen(image, width, blend)
            elif operation != IDENTITY:
                curve = _tone_curve(image, 0, operation, blend)
                for channel in range(channels):
                    if channel and operation >= AUTO_CONTRAST:  # these two treat each channel by itself
                        curve = _tone_curve(image, channel, operation, blend)
                    for pixel in range(len(image)):
                        image[pixel, channel] = curve[image[pixel, channel]]
