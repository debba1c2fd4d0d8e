"""Reads the graph of PyG's older sampler, and builds its `(batch_size, n_id, adjs)`."""

import dataclasses
from typing import Any, NamedTuple, NoReturn

import torch
import torch_geometric.typing
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader.neighbor_sampler import Adj, EdgeIndex

from gpusample.core.graph import CPU
from gpusample.engine.writer import Batch
from gpusample.pyg.attributes import ADJACENCY_VALUES
from gpusample.pyg.batches import Assembler
from gpusample.pyg.graph import GraphData, IndexedGraph, Structure, read_pairs, read_structure
from gpusample.pyg.nodes import LoaderInputs
from gpusample.pyg.values import as_tensor, is_integer, whole_number
from gpusample.storage.relations import EdgeList, edge_ends


def is_sparse_tensor(value: object) -> bool:
    """Return whether a value is torch-sparse's matrix. That package need not be installed."""
    return hasattr(value, "sparse_sizes")


def read_graph(edge_index: Any, node_idx: object, num_nodes: object) -> tuple[Data, Structure]:
    """Return the older sampler's graph, with as many nodes as PyG gives it."""
    count = None if num_nodes is None else whole_number(num_nodes, "num_nodes", 0)
    if is_sparse_tensor(edge_index):
        count = max(edge_index.sparse_sizes()) if count is None else count
        data = Data(adj_t=edge_index, num_nodes=count)
        return data, read_structure(data)
    if isinstance(edge_index, GraphData | IndexedGraph):
        raise TypeError(
            f"edge_index must be a tensor or a SparseTensor, not a {type(edge_index).__name__}: "
            "pass data.edge_index, or use GPUNeighborLoader"
        )
    listed = [*read_pairs(edge_index, "edge_index")]
    if count is None and node_idx is not None:
        nodes = as_tensor(node_idx, "node_idx")
        if nodes.dtype == torch.bool:
            count = nodes.numel()
        elif is_integer(nodes):
            listed.append(nodes)
    if count is None:
        count = max([0, *(int(ids.max()) + 1 for ids in listed if ids.numel())])
    data = Data(edge_index=edge_index, num_nodes=count)
    structure = read_structure(data)
    # PyG makes a matrix of the edges, and so meets a node's neighbors in order of id.
    edges = dataclasses.replace(structure.edges[0], as_matrix=True)
    return data, dataclasses.replace(structure, edges=(edges,))


class BlockAssembler(Assembler):
    """A function from the engine's `Batch` to what the older sampler yields."""

    def __call__(self, batch: Batch, inputs: LoaderInputs | None = None) -> Any:
        (nodes, edges), (form,) = batch.sampled, self.structure.adjacencies
        counts = edges["num_sampled_edges"]
        all_ids, all_values = (
            whole.split(counts) if counts and whole is not None else [None] * len(counts)
            for whole in (edges.get("e_id"), batch.attributes[1].get(ADJACENCY_VALUES))
        )
        adjs: list[Adj | EdgeIndex] = []
        known, *found = nodes["num_sampled_nodes"]
        for hop, (new, e_id, values) in enumerate(zip(found, all_ids, all_values, strict=True)):
            edge_index, size = edges[f"edge_index{hop}"], (known + new, known)
            known += new
            if form is None:
                adjs.append(EdgeIndex(edge_index, e_id, size))
                continue
            if values is None and e_id is not None:  # in PyG, each stands in for the other
                values = e_id.to(edge_index.device, non_blocking=True)
            matrix = _sorted_matrix(form.layout, edge_index[1], edge_index[0], values, size[::-1])
            adjs.append(Adj(matrix, values if e_id is None else e_id, size))
        return batch.size, nodes["n_id"], adjs[0] if len(adjs) == 1 else adjs[::-1]


def _sorted_matrix(
    layout: Any, row: Tensor, col: Tensor, value: Tensor | None, sizes: tuple[int, ...]
) -> Any:
    return layout(
        row=row, col=col, value=value, sparse_sizes=sizes, is_sorted=True, trust_data=True
    )


class PlainMatrix(NamedTuple):
    """What subclasses of the older sampler read of its `adj_t`, where torch-sparse is missing."""

    row: Tensor
    col: Tensor
    value: Tensor | None
    num_nodes: int

    def coo(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.row, self.col, self.value

    def nnz(self) -> int:
        return len(self.row)

    def size(self, dim: int) -> int:
        return (self.num_nodes, self.num_nodes)[dim]

    def sparse_size(self, dim: int) -> int:
        return self.size(dim)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"without torch-sparse, adj_t has only coo, nnz, size and sparse_size, not {name!r}: "
            "install torch-sparse, or draw neighbors with super().sample(ids)"
        )


def transposed_matrix(edges: EdgeList, edge_ids: bool) -> Any:
    """Return the older sampler's `adj_t` on the host. With `edge_ids`, those are its values."""
    if is_sparse_tensor(edges.origin):
        given: Any = edges.origin
        numbers = torch.arange(edges.num_edges, device=CPU)
        return given.cpu().set_value(numbers, layout="coo") if edge_ids else given.cpu()
    sources, targets = edge_ends(edges)
    order = sources.argsort(stable=True)
    order = order[targets[order].argsort(stable=True)]
    entries, count = (
        (targets[order], sources[order], order if edge_ids else None),
        edges.num_targets,
    )
    if not torch_geometric.typing.WITH_TORCH_SPARSE:
        return PlainMatrix(*entries, count)
    return _sorted_matrix(torch_geometric.typing.SparseTensor, *entries, (count, count))
