"""What one pass is to compute, and the sizes that follow: of strips, of tasks, and of each array in `Work`."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from timm_foldnet.fast.cpu.simd import GROUP, HAS_BFLOAT16, HAS_INT16, LANES, TILE
from timm_foldnet.fast.cpu.snapshot import Architecture
from timm_foldnet.fast.cpu.tasks import Queue
from timm_foldnet.fast.cpu.work import LAYER, SUM_TAPS, TABLE_ROWS
from timm_foldnet.graph.wiring import stream_indices

PAIRED_STRIP_PIXELS = 256  # with products in bfloat16. A strip and its copy then fit the L2 cache, beside the weights
STRIP_PIXELS = 64  # otherwise. The blocks that the weights' gradient reads again and again then stay in the L1 cache
INFERENCE_STRIP_PIXELS = 1024  # there each strip packs the weights again, and has no copy
SMALL_BYTES = 2**17  # a few tensors of this size stay in the L2 cache
PARTS_PER_THREAD = 4  # with several tasks each, a thread that loses its core holds the others up less
Shapes = dict[str, tuple[tuple[int, ...], type]]  # the shape and type of arrays, by name


class Request(NamedTuple):
    architecture: Architecture
    batch: int
    height: int  # of the layers' maps
    width: int
    paired: bool  # planes hold bfloat16
    threads: int
    outputs: tuple[int, ...]  # the l of each x_l to return, in order. The last is the last layer to run
    inference: bool = False  # no gradients, running statistics, and no stochastic depth
    first_trained: int | None = None  # the backward pass stops at this layer; None if there is no such pass
    image_gradient: bool = False
    recompute: bool = False  # keep no layer's activations, and compute them again in the backward pass
    reversible: bool = False  # nor its output


def _ceil(count: int, unit: int) -> int:
    return -(-count // unit)


def _even_blocks(channels: int) -> int:
    return 2 * _ceil(channels, 2 * LANES)


class Plan:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.queues: dict[str, Queue] = {}  # for each kind of pass that has run

    @property
    def depth(self) -> int:
        return self.request.outputs[-1]

    @property
    def parts(self) -> int:
        return PARTS_PER_THREAD * self.request.threads

    @property
    def weight_parts(self) -> int:
        """Fewer for the weights' gradient, where each part has a whole matrix of sums to write and add up."""
        request = self.request
        return min(self.parts, max(request.threads, request.batch * len(self.mask) // 2048))

    @property
    def outputs_are_streams(self) -> bool:
        """In float32 the reversible streams need no copy for the convolution to read."""
        return self.request.reversible and not self.request.paired

    @property
    def multiplies_pairs(self) -> bool:
        """Otherwise the factors of a product are float32, even if they come from planes of bfloat16."""
        return self.request.paired and HAS_BFLOAT16

    @property
    def fixed_point(self) -> bool:
        """Whether the pointwise products round those float32 factors to 16-bit integers."""
        return self.request.paired and HAS_INT16 and not HAS_BFLOAT16

    @property
    def patch_blocks(self) -> int:
        return _even_blocks(self.sizes["patch_values"])

    @cached_property
    def mask(self) -> np.ndarray:
        height, width, per_word = self.request.height, self.request.width, 1 + self.request.paired
        rows = np.arange(_ceil(height, per_word) * per_word).reshape(-1, 1, per_word)
        inside = np.repeat(rows < height, width, axis=1).ravel()  # (row of words, column, half)
        return np.pad(-inside.astype(np.int32), (0, -len(inside) % TILE)).view(np.float32)

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The whole numbers in `Work`."""
        request, model = self.request, self.request.architecture
        unit = max(2, TILE // math.gcd(TILE, request.width))  # strips hold whole pairs of rows, and whole tiles
        training_pixels = PAIRED_STRIP_PIXELS if self.multiplies_pairs else STRIP_PIXELS
        pixels = INFERENCE_STRIP_PIXELS if request.inference else training_pixels
        strips = max(_ceil(request.height * request.width, pixels), _ceil(request.threads, request.batch))
        strip_rows = _ceil(request.height, strips * unit) * unit
        return {
            "batch": request.batch,
            "height": request.height,
            "width": request.width,
            "channels": model.channels,
            "blocks": _even_blocks(model.channels),
            "patch_size": model.patch_size,
            "patch_values": model.in_channels * model.patch_size**2,
            "patch_order": model.patch_order,
            "strip_rows": strip_rows,
            "strips": _ceil(request.height, strip_rows),
            "fits_cache": int(
                request.batch * len(self.mask) * model.channels * 4 // (1 + request.paired) <= SMALL_BYTES
            ),
        }

    @cached_property
    def layers(self) -> np.ndarray:
        request, skips = self.request, self.request.architecture.skips[: self.depth]
        streams = [written for _, written in stream_indices(skips)]
        layers = np.zeros(self.depth + 1, LAYER)
        layers["skip"][1:], layers["stream"][1:] = skips, streams
        # On the way back, the first layer reads x_0 from a stream other than its own.
        layers["stream"][0] = max(*streams, request.reversible)
        if self.outputs_are_streams:
            layers["output"] = layers["stream"]
        elif not request.reversible:
            layers["output"] = self._output_places(skips)
        if request.first_trained is not None and not request.recompute:
            layers["kept"] = np.maximum(0, np.arange(self.depth + 1) - request.first_trained)
        return layers

    def _output_places(self, skips: tuple[int, ...]) -> list[int]:
        """A place in `outputs` for each x_l. One is free again once no layer, and no backward pass, will read it."""
        first_trained = self.request.first_trained
        last_reader: dict[int, float] = {j: j + 1 for j in range(self.depth + 1)}
        last_reader |= {j: layer for layer, j in enumerate(skips, start=1)}
        if first_trained is not None:
            last_reader |= dict.fromkeys(range(max(0, first_trained - 1), self.depth), math.inf)
        places, free = [0], []
        for layer, skip in enumerate(skips, start=1):
            if skip != layer - 1 and last_reader[skip] == layer:
                free.append(places[skip])  # a sum may overwrite its skip, but not the input that strips share
            places.append(free.pop() if free else max(places) + 1)
            if last_reader[layer - 1] == layer:
                free.append(places[layer - 1])
        return places

    @cached_property
    def shapes(self) -> tuple[Shapes, Shapes]:
        """The arrays that the backward pass needs from the forward pass, and the others."""
        request, sizes, layers = self.request, self.sizes, self.layers
        batch, blocks, threads, k = request.batch, sizes["blocks"], request.threads, request.architecture.kernel_size
        word, real = np.int32 if request.paired else np.float32, np.float32
        per_word, pixels, strip = 1 + request.paired, len(self.mask), sizes["strip_rows"] * request.width
        factor, per_factor = word if self.multiplies_pairs else real, 1 + self.multiplies_pairs
        patch_blocks, widest = self.patch_blocks, max(blocks, self.patch_blocks)
        # One spare word keeps planes from lying a power of two apart, where they would share the cache's sets.
        plane = (pixels // per_word + 1, LANES)
        tensor = (batch, blocks, *plane)
        # These four switch off the arrays that the pass does not use.
        fixed = self.fixed_point
        training, backward, reversible = not request.inference, request.first_trained is not None, request.reversible
        kept, streams = training * (layers["kept"].max() + 1), layers["stream"].max() + 1
        copied_streams = streams if reversible and not self.outputs_are_streams else 0
        rows = request.height if training else min(request.height, sizes["strip_rows"])
        saved: Shapes = {
            "patches": ((batch, patch_blocks, *plane), word),
            "outputs": ((layers["output"].max() + 1, *tensor), word),
            "activations": ((kept, 2, *tensor), word),
            "derivatives": ((kept, 2, *tensor), word),
            "tables": ((2 * self.depth + 1, blocks, TABLE_ROWS, LANES), real),
            "streams": ((copied_streams, batch, blocks, pixels + 1, LANES), real),
            "checksums": ((reversible * self.parts, self.depth + 1, 2, GROUP, LANES), real),
        }
        scratch: Shapes = {
            "filters": ((2, blocks, k * k + 1, LANES), factor),
            "weights": ((2 * training, widest, widest * LANES // per_factor, LANES), factor),
            "sums": ((training * self.parts, blocks, SUM_TAPS + k * k, LANES), real),
            "weight_sums": ((backward * self.weight_parts, widest, blocks * LANES, LANES), real),
            "grad_streams": ((backward * streams, *tensor), word),
            "grad_inputs": ((backward * (not request.recompute) * batch, blocks, *plane), word),
            "grad_patches": ((request.image_gradient * batch, patch_blocks, *plane), word),
            "padded": ((threads, rows + k + 1, _ceil(request.width, TILE) * TILE + k - 1, LANES), factor),
            # With room for what a convolution's last tiles spill, and for packing weights.
            "z": ((threads, 2, max((request.height + 2) * request.width, k * k) + 4 * LANES, LANES), real),
            "plane": ((training * threads, *plane), word),
            "panel": ((request.inference * threads, 2, widest * LANES // per_factor, LANES), factor),
            "strip": ((backward * threads, blocks, strip // per_factor + 1, LANES), factor),
            "operand": ((threads, strip * widest // (2 if fixed else per_factor), LANES), word if fixed else factor),
            "product_weights": ((fixed * 2, widest, widest * LANES // 2, LANES), word),
            "product_strip": ((fixed * backward * threads, blocks, strip // 2 + 1, LANES), word),
            "product_inputs": ((fixed * backward * threads, 2, strip // 2 + 1, LANES), word),
            "balances": ((fixed * 2, widest, LANES), real),
            "weight_units": ((fixed * widest, LANES), real),
            "units": ((fixed * threads, max(strip // TILE, blocks), LANES), real),
        }
        return saved, scratch

    def share_memory(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Put in the arrays that `shapes` leaves empty because they can be others."""
        if not self.fixed_point:
            arrays["product_weights"], arrays["product_strip"] = arrays["weights"], arrays["strip"]
        if self.outputs_are_streams:
            arrays["streams"] = arrays["outputs"]
        if self.request.recompute:  # each strip of these derivatives is used up just before that gradient is written
            arrays["grad_inputs"] = arrays["derivatives"][0, 0]
        return arrays
