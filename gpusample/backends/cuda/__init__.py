"""The CUDA back end: launchers for the kernels, and the only user of CuPy."""
