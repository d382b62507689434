"""The fast path on a CPU: Numba kernels that run the stem and all layers in one call. See docs/kernels.md."""
