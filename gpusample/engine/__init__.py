"""Makes batches of plain tensors from a config. It knows nothing of PyG."""
