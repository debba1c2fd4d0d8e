"""Shows a batch to `transform_sampler_output` in PyG's form, and reads its answer back."""

from collections.abc import Callable
from typing import Any

import torch
from torch_geometric.sampler import HeteroSamplerOutput, SamplerOutput

from gpusample.adapter.pyg_private import ORIGINAL_EDGES
from gpusample.adapter.structure import OwnerType, Structure
from gpusample.adapter.values import describe_value, is_integer
from gpusample.core.seeds import Seeds
from gpusample.engine.writer import Batch, Fields
from gpusample.graph.csr import check_ids

_NODE_FIELDS = {"node": "n_id", "batch": "batch", "num_sampled_nodes": "num_sampled_nodes"}
_EDGE_FIELDS = {"edge": "e_id", "num_sampled_edges": "num_sampled_edges"}
_ORIGIN = "transform_sampler_output's result"


def as_output(structure: Structure, seeds: Seeds, batch: Batch) -> Any:
    """A batch's ids as a `SamplerOutput` or a `HeteroSamplerOutput`."""
    types = len(structure.node_types)
    nodes = dict(zip(structure.node_types, batch.parts[:types], strict=True))
    edges = dict(zip(structure.edge_types, batch.parts[types:], strict=True))
    values: dict[str, Any] = {
        name: {owner: fields[key] for owner, fields in parts.items() if key in fields} or None
        for names, parts in ((_NODE_FIELDS, nodes), (_EDGE_FIELDS, edges))
        for name, key in names.items()
    }
    for side, name in enumerate(("row", "col")):
        values[name] = {owner: fields["edge_index"][side] for owner, fields in edges.items()}
    if not structure.hetero:
        values = {name: by_type and by_type[None] for name, by_type in values.items()}
    kind = HeteroSamplerOutput if structure.hetero else SamplerOutput
    return kind(**values, metadata=tuple(map(batch.inputs.get, seeds.metadata_keys)))


def transformed(
    rewrite: Callable[[Any], Any], structure: Structure, seeds: Seeds, batch: Batch
) -> Batch:
    keys, shown = seeds.metadata_keys, as_output(structure, seeds, batch)
    expected, out = type(shown), rewrite(shown)
    if not isinstance(out, expected):
        raise TypeError(f"{_ORIGIN} must be a {expected.__name__}, not {type(out).__name__}")

    def read(name: str, owner: OwnerType) -> Any:
        value = getattr(out, name)
        return value.get(owner) if structure.hetero and value is not None else value

    device = batch.inputs["input_id"].device
    nothing = torch.empty(0, dtype=structure.dtype, device=device)

    def part(names: dict[str, str], owner: OwnerType, index: str, total: int) -> Fields:
        fields = {
            key: value for name, key in names.items() if (value := read(name, owner)) is not None
        }
        if index in fields:
            fields[index] = _checked(fields[index], total, index, device)
        return fields

    node_parts = [
        {"n_id": nothing} | part(_NODE_FIELDS, owner, "n_id", total)
        for owner, total in zip(structure.node_types, structure.shape.num_nodes, strict=True)
    ]
    edge_parts = []
    for owner, total in zip(structure.edge_types, structure.shape.num_edges, strict=True):
        fields = part(_EDGE_FIELDS, owner, "e_id", total)
        ends = [nothing if end is None else end for end in (read("row", owner), read("col", owner))]
        fields["edge_index"] = torch.stack(ends).to(device)
        if read("orig_row", owner) is not None:
            fields[ORIGINAL_EDGES] = torch.stack([read("orig_row", owner), read("orig_col", owner)])
        edge_parts.append(fields)
    inputs = batch.inputs | dict(zip(keys, out.metadata, strict=False))
    if "batch_size" in inputs:
        inputs["batch_size"] = len(inputs["input_id"])
    inputs = {key: value for key, value in inputs.items() if value is not None}
    return Batch([*node_parts, *edge_parts], batch.attributes, inputs, batch.size, [])


def _checked(ids: object, total: int, key: str, device: torch.device) -> torch.Tensor:
    """These ids go to the gather, which trusts them."""
    if not isinstance(ids, torch.Tensor) or ids.dim() != 1 or not is_integer(ids):
        raise TypeError(
            f"{key} in {_ORIGIN} must be a 1-D integer tensor, not {describe_value(ids)}"
        )
    ids = ids.to(device, ids.dtype if ids.dtype == torch.int32 else torch.int64)
    check_ids(ids, total, f"{key} in {_ORIGIN}")
    return ids
