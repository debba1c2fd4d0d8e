"""A graph whose CSR exists already, which loaders take in place of a `Data` object."""

import torch
from torch_geometric.data import Data, HeteroData

from gpusample.core.edge_types import EdgeType
from gpusample.core.graph import Relation

EDGES_ELSEWHERE = "_edges_elsewhere"  # marks a store of `data`, so that it is not taken for a graph


class IndexedGraph:
    """A graph whose CSR exists already, with its attributes in `data`.

    The relations are by edge type, or under None. They lie on the host, have edge ids, and have
    been checked: kernels will trust them.
    `id_dtype` is that of a batch's ids, which follows the `edge_index` that they were made from.
    """

    def __init__(
        self,
        data: Data | HeteroData,
        relations: dict[EdgeType | None, Relation],
        id_dtype: torch.dtype = torch.int64,
    ) -> None:
        self.data, self._relations, self._id_dtype = data, relations, id_dtype
