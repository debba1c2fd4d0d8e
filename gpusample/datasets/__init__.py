"""Graphs to train on, each with its split: OGB, `.npz` files and synthetic graphs."""

from gpusample.datasets._dataset import Dataset
from gpusample.datasets._npz import npz
from gpusample.datasets._ogb import ogb
from gpusample.datasets._resolve import resolve
from gpusample.datasets._synthetic import products_twin, synthetic

__all__ = ["Dataset", "npz", "ogb", "products_twin", "resolve", "synthetic"]
