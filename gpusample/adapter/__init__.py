"""Reads PyG objects and arguments once, and turns finished tensors into PyG batches."""
