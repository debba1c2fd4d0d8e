"""The types of the public arguments, as an IDE shows them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor
from torch_geometric.data import Data, FeatureStore, GraphStore, HeteroData
from torch_geometric.sampler import NumNeighbors

from gpusample.adapter.indexed import IndexedGraph
from gpusample.core.edge_types import EdgeType

Array: TypeAlias = Tensor | np.ndarray | Sequence[float]
Graph: TypeAlias = Data | HeteroData | IndexedGraph | tuple[FeatureStore, GraphStore]
NumNeighborsLike: TypeAlias = Sequence[int] | Mapping[EdgeType, Sequence[int]] | NumNeighbors
Nodes: TypeAlias = Array | str | tuple[str, Array | None] | Mapping[str, Array | None]
Links: TypeAlias = Array | Sequence[Array] | EdgeType | tuple[EdgeType, Array | None]
Times: TypeAlias = float | Array | Mapping[str, float | Array]
Transform: TypeAlias = Callable[[Any], Any]
