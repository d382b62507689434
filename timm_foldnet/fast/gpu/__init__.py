"""The fast path on a CUDA GPU: Triton kernels around the matrix products of cuBLAS."""
