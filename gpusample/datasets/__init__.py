"""Graphs to train on, each with its split: tables, OGB, `.npz` files and synthetic graphs."""

from gpusample.datasets._dataset import Dataset
from gpusample.datasets._ids import NodeIds
from gpusample.datasets._npz import npz
from gpusample.datasets._ogb import ogb
from gpusample.datasets._resolve import resolve
from gpusample.datasets._synthetic import products_twin, synthetic
from gpusample.datasets._tables.graph import tables

__all__ = ["Dataset", "NodeIds", "npz", "ogb", "products_twin", "resolve", "synthetic", "tables"]
