"""Sparse adjacency matrices: read as edge lists, and made again for each batch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusample.adapter.values import describe_value

_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


class Adjacency(NamedTuple):
    """The form in which the user holds a relation as a matrix, and a batch must too."""

    key: str  # "adj_t", whose rows are targets, or "adj"
    layout: Any  # a torch layout, or torch-sparse's class
    values: Tensor | None
    reordered: bool = False  # whether it stores its edges in another order than they are numbered

    def build(self, edge_index: Tensor, values: Tensor | None, sizes: tuple[int, int]) -> Any:
        """`sizes` counts sources and targets. Torch's layouts add up repeated edges."""
        if self.key == "adj_t":
            edge_index, sizes = edge_index.flip(0), (sizes[1], sizes[0])
        edge_index = edge_index.long()
        if not isinstance(self.layout, torch.layout):
            row, col = edge_index
            return self.layout(row=row, col=col, value=values, sparse_sizes=sizes, trust_data=True)
        if values is None:
            values = torch.ones(edge_index.size(1), device=edge_index.device)
        size = (*sizes, *values.shape[1:])
        matrix = torch.sparse_coo_tensor(
            edge_index, values, size, device=edge_index.device, check_invariants=False
        ).coalesce()
        return matrix if self.layout == torch.sparse_coo else matrix.to_sparse(layout=self.layout)


def read_adjacency(
    key: str, matrix: Any, name: str
) -> tuple[Adjacency, Tensor, Tensor, tuple[int, int]]:
    """The form, sources, targets and their counts. Edges are numbered in row-major order."""
    layout: Any
    reordered = False
    if hasattr(matrix, "sparse_sizes"):  # torch-sparse's, which need not be installed
        rows, columns, values = matrix.coo()
        layout, sizes = type(matrix), tuple(matrix.sparse_sizes())
    elif isinstance(matrix, Tensor) and matrix.layout in _LAYOUTS and matrix.sparse_dim() == 2:
        if matrix.requires_grad:
            raise ValueError(f"{name} requires a gradient: use edge_index and an edge attribute")
        entries = matrix.to_sparse_coo().coalesce()
        (rows, columns), values = entries.indices(), entries.values()
        layout, sizes = matrix.layout, tuple(matrix.shape[:2])
        if layout == torch.sparse_coo:
            reordered = not torch.equal(matrix._indices(), entries.indices())
        elif layout == torch.sparse_csc:
            reordered = not torch.equal(matrix.row_indices().long(), rows)
    else:
        raise TypeError(
            f"{name} must be a sparse COO, CSR or CSC matrix, not {describe_value(matrix)}"
        )
    form = Adjacency(key, layout, values, reordered)
    return (form, columns, rows, sizes[::-1]) if key == "adj_t" else (form, rows, columns, sizes)
