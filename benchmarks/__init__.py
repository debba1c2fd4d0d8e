"""Measurements of gpusample against PyG's loaders. `python -m benchmarks --help` lists them."""
