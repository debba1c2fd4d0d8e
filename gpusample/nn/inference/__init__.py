"""Exact inference on a whole graph, one layer at a time."""
