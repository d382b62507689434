"""A program that holds the bfloat16 kernels to the plain model, as compiled for the kind of processor that this is not.

With AVX-512 BF16 it hides that extension, which leaves products in fixed point. Without, it emulates the two
instructions. Give it a NUMBA_CACHE_DIR of its own.
"""

import sys
from pathlib import Path

import torch
from llvmlite import ir

from timm_foldnet import FoldNet, optimize
from timm_foldnet.fast.cpu import simd

sys.path.insert(0, str(Path(__file__).parents[1]))
from reference import assert_as_accurate, only_kernels
from support import distance, unsettle

real_call = simd.call


def emulating_call(builder, name, result, *values):
    if "dpbf16ps" in name:
        total, *factors = values
        for how, amount in (("shl", 16), ("and_", -(2**16))):
            total = simd.multiply_add(builder, *(simd.on_bits(builder, how, f, amount) for f in factors), total)
        return total
    if "cvtne2ps2bf16" in name:
        high, low = (builder.bitcast(simd.on_bits(builder, "add", v, 2**15), simd.HALVES) for v in values)
        upper_halves = ir.VectorType(simd.I32, 2 * simd.LANES)(list(range(1, 4 * simd.LANES, 2)))
        return builder.shuffle_vector(low, high, upper_halves)
    return real_call(builder, name, result, *values)


if __name__ == "__main__":
    assert "timm_foldnet.fast.cpu.memory" not in sys.modules
    simd.HAS_BFLOAT16, simd.call = not simd.HAS_BFLOAT16, emulating_call
    torch.manual_seed(0)
    for dim, shape in ((20, (3, 3, 14, 22)), (64, (2, 3, 46, 50))):
        model, images = unsettle(FoldNet(3, dim, 3, num_classes=5)), torch.randn(shape)
        assert_as_accurate(model, images, bf16=True)
        with torch.no_grad():
            expected = model.eval().forward_features(images)
            with torch.autocast("cpu"), only_kernels():
                assert distance(optimize(model).forward_features(images), expected) < 0.02
