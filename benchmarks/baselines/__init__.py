"""What gpusample is compared with: PyG's loaders, a sampler in plain torch, and pandas."""
