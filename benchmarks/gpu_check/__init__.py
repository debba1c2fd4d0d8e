"""`python -m benchmarks.gpu_check`: everything that needs a real GPU."""
