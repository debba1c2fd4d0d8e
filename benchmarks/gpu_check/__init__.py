"""Checks of correctness on a real GPU, and `python -m benchmarks.gpu_check`, which runs them."""
