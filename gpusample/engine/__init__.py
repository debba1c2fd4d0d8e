"""Makes batches of plain tensors from a request. It knows nothing of PyG."""
