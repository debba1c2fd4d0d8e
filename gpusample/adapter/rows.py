"""Reads the `nodes` of `refresh`."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from gpusample.adapter.inputs import Given, read_ids
from gpusample.adapter.structure import Structure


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
        one = type(value) is int or getattr(value, "ndim", None) == 0
        given = Given("nodes", [value] if one else value)
        rows[number], _ = read_ids(given, structure.shape.num_nodes[number], name)
    return rows
