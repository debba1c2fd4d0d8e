"""Graphs to train on, each with its split: tables, OGB, `.npz` files and synthetic graphs."""

from gpusample.io.dataset import Dataset, NodeIds
from gpusample.io.npz import npz
from gpusample.io.ogb import ogb
from gpusample.io.readers import resolve
from gpusample.io.synthetic import products_twin, synthetic
from gpusample.io.tables.graph import tables

__all__ = ["Dataset", "NodeIds", "npz", "ogb", "products_twin", "resolve", "synthetic", "tables"]
