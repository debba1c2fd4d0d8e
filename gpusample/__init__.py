"""A neighbor loader for PyTorch Geometric that samples on the GPU."""
