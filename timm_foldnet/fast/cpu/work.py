"""`Work`: everything that the kernels of a pass read and write, by name, with the layout of each array.

A *stage* is a convolution with its GELU and BatchNorm. The stem is stage 0 and layer 0. Layer l has the depthwise
stage 2l - 1 and the pointwise stage 2l, and its output is x_l.

Channels come in *blocks* of LANES, padded with zeros to an even number of blocks. One block of one image is a
*plane*, of shape (words, LANES). In bfloat16 a word pairs a pixel with the one below it. Planes are padded to whole
tiles of pixels, and the padding is kept at zero. A *strip* is a few whole rows of an image, in all its blocks.
"""

from typing import NamedTuple

import numpy as np

from timm_foldnet.fast.cpu.memory import broadcast, load, load_lanes, store, store_lanes
from timm_foldnet.fast.cpu.simd import GROUP, LANES, TILE, Vector, and_bits, inline, view, zeros


def _integers(*names: str) -> list[tuple[str, type]]:
    return [(name, np.int64) for name in names]


# The addresses of a stage's float32 parameters, or of their gradients.
PARAMETERS = np.dtype(_integers("conv_weight", "conv_bias", "norm_weight", "norm_bias"))
# Its BatchNorm: the addresses of two buffers, whether it uses the batch's statistics, and two settings.
NORM = np.dtype([*_integers("running_mean", "running_var", "training"), ("eps", np.float32), ("momentum", np.float32)])
# A PyTorch tensor of shape (N, C, H, W). Strides are in bytes, and address 0 means that there is none.
TENSOR = np.dtype(_integers("address", "image_stride", "channel_stride", "row_stride", "column_stride"))
# A layer: the j of its skip x_j, its stream, and its places in `outputs` and in `activations`.
LAYER = np.dtype(_integers("skip", "stream", "output", "kept"))

# The rows of a stage's table, which has one number a channel in each.
BIAS = 0  # added to the convolution
EXPECTED = 1  # an estimate of the convolution's mean
PIVOT = 2  # a = gelu(z) - PIVOT is what gets stored
MEAN, INVERSE_STD = 3, 4  # of a
SCALE, SHIFT = 5, 6  # the BatchNorm's output is a * SCALE + SHIFT
GRAD_SCALE, GRAD_SHIFT = 7, 8  # a's gradient is g * SCALE + a * GRAD_SCALE + GRAD_SHIFT, where g is the output's
OUTPUT_MEAN = 9  # in a pointwise stage, an estimate of the mean of x_l
TABLE_ROWS = 10

# The rows of `sums`, each over pixels: of a, a * a, g, g * a, z's gradient, and then one for each tap of the filter.
SUM_A, SUM_AA, SUM_G, SUM_GA, SUM_GRAD_Z, SUM_TAPS = range(6)


class Work(NamedTuple):
    """Arrays of *words* are float32, or int32 for pairs; see `factors`. Those that a pass does not use are empty."""

    batch: int
    height: int  # of the layers' maps
    width: int
    channels: int
    blocks: int
    patch_size: int
    patch_values: int  # the stem is a pointwise stage with this many input channels
    patch_order: int  # 1 if channels are the last axis of the stem's weight in memory, else 0
    strip_rows: int
    strips: int  # in an image
    fits_cache: int  # 1 if the streams are so small that inference need not prefetch them
    grid: float  # in reversible training, streams are multiples of this

    # The model, and the tensors outside.
    parameters: np.ndarray  # (stages,) of PARAMETERS
    gradients: np.ndarray  # (stages,) of PARAMETERS
    norms: np.ndarray  # (stages,) of NORM
    layers: np.ndarray  # (layers,) of LAYER
    images: np.ndarray  # (1,) of TENSOR
    features: np.ndarray  # (layers,) of TENSOR: where x_l goes or, in the backward pass, its gradient comes from
    drop_path: np.ndarray  # (layers, batch): the factor on F(x)
    mask: np.ndarray  # (pixels,): all bits set for a pixel of the image, none for padding

    # What the forward pass leaves for the backward pass.
    patches: np.ndarray  # (batch, input blocks, words, LANES)
    outputs: np.ndarray  # (places, batch, blocks, words, LANES): x_l
    activations: np.ndarray  # (places, 2, batch, blocks, words, LANES): a, of the pointwise and the depthwise stage
    derivatives: np.ndarray  # the same shape: gelu'(z)
    tables: np.ndarray  # (stages, blocks, TABLE_ROWS, LANES) float32
    streams: np.ndarray  # (streams, batch, blocks, pixels, LANES) float32, in reversible training
    checksums: np.ndarray  # (parts, layers, 2, GROUP, LANES): of a layer's stream, before the sum and after undoing it

    # Shared scratch memory. Packed weights alternate between two places, so that the next layer's can be prepared.
    filters: np.ndarray  # (2, blocks, taps, LANES) words
    weights: np.ndarray  # (2, output blocks, input words, LANES) words
    sums: np.ndarray  # (parts, blocks, rows, LANES) float32
    weight_sums: np.ndarray  # (parts, input blocks, output channels, LANES) float32
    grad_streams: np.ndarray  # (streams, batch, blocks, words, LANES): x_l's gradient, in its stream's place
    grad_inputs: np.ndarray  # (batch, blocks, words, LANES): the gradient of the pointwise convolution's input
    grad_patches: np.ndarray  # as `patches`

    # Each thread's scratch memory.
    padded: np.ndarray  # (threads, rows, pitch, LANES) words: a plane with the convolution's border of zeros
    z: np.ndarray  # (threads, 2, pixels, LANES) float32: a convolution's result, for one or two blocks
    plane: np.ndarray  # (threads, words, LANES)
    strip: np.ndarray  # (threads, blocks, a strip's words, LANES)
    panel: np.ndarray  # (threads, 2, input words, LANES): in inference, the weights of two blocks of outputs
    operand: np.ndarray  # (threads, tiles * input words * TILE / LANES, LANES) words: a strip, laid out for a product

    # For products in `fixed_point`. Without those, the first two are `weights` and `strip`, and the others are empty.
    product_weights: np.ndarray  # as `weights`
    product_strip: np.ndarray  # as `strip`
    product_inputs: np.ndarray  # (threads, 2, a strip's words, LANES): two blocks of inputs, for the weights' gradient
    balances: np.ndarray  # (2, input blocks, LANES): each input's balance, and its inverse
    weight_units: np.ndarray  # (output blocks, LANES)
    units: np.ndarray  # (threads, tiles or blocks, LANES): of `operand`, or of `product_strip`


@inline
def pixel_index(y: int, x: int, width: int, per_word: int) -> int:
    """Where a pixel lies in its plane."""
    return (y // per_word * width + x) * per_word + y % per_word


@inline
def operand_index(pixel: int, group: int, groups: int) -> int:
    """Where a pixel's group of LANES words lies in `operand`, which is (tiles, groups, TILE, LANES)."""
    within = pixel & (TILE - 1)
    return (pixel - within) * groups + group * TILE + within


@inline
def plane_of(work: Work, item: int) -> tuple[int, int]:
    """The image and the block of a plane."""
    return item // work.blocks, item % work.blocks


@inline
def strip_of(work: Work, item: int) -> tuple[int, int, int, int]:
    """A strip's image, first row, first pixel and number of pixels, which is a multiple of TILE."""
    image, row = item // work.strips, item % work.strips * work.strip_rows
    start = row * work.width
    return image, row, start, min(work.strip_rows * work.width, len(work.mask) - start)


@inline
def input_channels(work: Work, stage: int) -> int:
    """Of a pointwise stage."""
    return work.channels if stage > 0 else work.patch_values


@inline
def input_blocks(work: Work, stage: int) -> int:
    """Of a pointwise stage."""
    return work.blocks if stage > 0 else work.patches.shape[1]


@view
def kept(arrays: np.ndarray, work: Work, stage: int, image: int) -> np.ndarray:
    """One image of a stage's `activations` or `derivatives`: (blocks, words, LANES)."""
    return arrays[work.layers[(stage + 1) // 2].kept, stage % 2, image]


@view
def output(work: Work, layer: int, image: int) -> np.ndarray:
    """One image of x_layer: (blocks, words, LANES)."""
    return work.outputs[work.layers[layer].output, image]


@inline
def masked(vector: Vector, mask: np.ndarray, pixel: int) -> Vector:
    """A GROUP of pixels, with zeros in those that are padding."""
    return and_bits(vector, broadcast(mask, pixel, 1, GROUP))


@inline
def load_block(work: Work, address: int, block: int) -> Vector:
    """One block of a parameter that has a number for each channel."""
    return load_lanes(address + 4 * LANES * block, work.channels - LANES * block, None)


@inline
def store_block(work: Work, address: int, block: int, vector: Vector) -> None:
    store_lanes(address + 4 * LANES * block, work.channels - LANES * block, vector, None)


@inline
def take_total(partial: np.ndarray, block: int, row: int) -> Vector:
    """Add up one row of (parts, blocks, rows, LANES) in a fixed order, and clear it for its next use."""
    total = zeros(1)
    for part in range(len(partial)):
        total += load(partial[part, block], row)
        store(partial[part, block], row, zeros(1))
    return total
