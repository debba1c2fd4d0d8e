"""Reads the `nodes` of `refresh`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gpusample.adapter.structure import NodeType, Structure
from gpusample.adapter.values import (
    as_tensor,
    check_length,
    describe_value,
    flat,
    is_integer,
    own_copy,
)
from gpusample.graph.csr import check_ids


def read_rows(nodes: Any, structure: Structure) -> dict[int, Tensor]:
    """By node type, checked ids on the host."""
    typed = isinstance(nodes, tuple | list) and len(nodes) == 2 and isinstance(nodes[0], str)
    pairs = nodes.items() if isinstance(nodes, Mapping) else [nodes if typed else (None, nodes)]
    rows = {}
    for name, value in pairs:
        if name is None and structure.hetero:
            raise ValueError(
                "nodes must be (node type, nodes) or a dict of nodes by type, because the graph "
                f"is heterogeneous; it has {list(structure.node_types)}"
            )
        if name is not None and not structure.hetero:
            raise ValueError(f"nodes names the node type {name!r}, but the graph has no types")
        number = structure.node_type(name, "nodes")
        rows[number] = _ids(value, structure.shape.num_nodes[number], name)
    return rows


def _ids(value: object, count: int, name: NodeType) -> Tensor:
    nodes = flat(torch.atleast_1d(as_tensor([value] if type(value) is int else value, "nodes")))
    if nodes.dtype == torch.bool:
        check_length(nodes, "nodes, being a mask,", count, "node")
        nodes = nodes.nonzero().view(-1)
    if nodes.dim() != 1 or (len(nodes) and not is_integer(nodes)):
        raise TypeError(
            f"nodes must be a list of node ids or a boolean mask, not {describe_value(nodes)}"
        )
    check_ids(ids := own_copy(nodes), count, "nodes", name)
    return ids
