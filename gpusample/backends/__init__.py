"""The two implementations of one small protocol: Numba functions and CUDA kernels."""
