"""The baseline for `prepare`: reading a graph from tables with pandas, and sorting it with PyG."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.sampler.utils import to_csc


def read_and_sort(read: Callable, edge_file: Path, node_file: Path, vectorized: bool) -> None:
    """Read the tables, and sort the edges in memory as PyG's loader does. Nothing is saved.

    PyG's tutorial on CSV files maps ids through a dict. With `vectorized`, they go through
    `Index.get_indexer`, which is pandas' own way.
    """
    nodes, edges = read(node_file).set_index("id"), read(edge_file)
    if vectorized:
        ends = np.stack([nodes.index.get_indexer(edges[end]) for end in ("source", "target")])
        edge_index = torch.from_numpy(ends)
    else:
        mapping = {id: node for node, id in enumerate(nodes.index.unique())}
        edge_index = torch.tensor([[mapping[id] for id in edges[e]] for e in ("source", "target")])
    y = torch.tensor(nodes.pop("kind").factorize(sort=True)[0])
    x = torch.tensor(np.ascontiguousarray(nodes.to_numpy(np.float32)))
    to_csc(Data(x=x, y=y, edge_index=edge_index))
