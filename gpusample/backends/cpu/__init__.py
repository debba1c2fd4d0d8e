"""The Numba back end. A compiled function is the CPU version of the kernel with its name."""
