"""The Numba back end. Each compiled function is the twin of the kernel with its name."""
