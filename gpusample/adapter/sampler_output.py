"""Shows a draft to `transform_sampler_output` in PyG's form, and reads its answer back."""

from collections.abc import Callable
from typing import Any

import torch
from torch_geometric.sampler import HeteroSamplerOutput, SamplerOutput

from gpusample.adapter.structure import Structure
from gpusample.adapter.values import describe_value, is_integer
from gpusample.core.seeds import Seeds
from gpusample.engine.finish import Draft, Fields, Part
from gpusample.graph.csr import check_ids

_NODE_FIELDS = {"node": "n_id", "batch": "batch", "num_sampled_nodes": "num_sampled_nodes"}
_EDGE_FIELDS = {"edge": "e_id", "num_sampled_edges": "num_sampled_edges"}
_ORIGIN = "transform_sampler_output's result"


def transformed(
    draft: Draft, rewrite: Callable[[Any], Any], structure: Structure, seeds: Seeds
) -> Draft:
    nodes = dict(zip(structure.node_types, (part.fields for part in draft.nodes), strict=True))
    edges = dict(zip(structure.edge_types, (part.fields for part in draft.edges), strict=True))
    values: dict[str, Any] = {
        name: {kind: fields[key] for kind, fields in parts.items() if key in fields} or None
        for names, parts in ((_NODE_FIELDS, nodes), (_EDGE_FIELDS, edges))
        for name, key in names.items()
    }
    for side, name in enumerate(("row", "col")):
        values[name] = {kind: fields["edge_index"][side] for kind, fields in edges.items()}
    if not structure.hetero:
        values = {name: by_type and by_type[None] for name, by_type in values.items()}
    keys = _metadata_keys(seeds)
    expected = HeteroSamplerOutput if structure.hetero else SamplerOutput
    out = rewrite(expected(**values, metadata=tuple(draft.inputs.get(key) for key in keys)))
    if not isinstance(out, expected):
        raise TypeError(f"{_ORIGIN} must be a {expected.__name__}, not {type(out).__name__}")

    def read(name: str, kind: Any) -> Any:
        value = getattr(out, name)
        return value.get(kind) if structure.hetero and value is not None else value

    device = draft.inputs["input_id"].device
    nothing = torch.empty(0, dtype=structure.dtype, device=device)

    def part(names: dict[str, str], kind: Any, index: str, total: int) -> Fields:
        fields = {
            key: value for name, key in names.items() if (value := read(name, kind)) is not None
        }
        if index in fields:
            fields[index] = _checked(fields[index], total, index, device)
        return fields

    node_parts = [
        Part({"n_id": nothing} | part(_NODE_FIELDS, kind, "n_id", total), {})
        for kind, total in zip(structure.node_types, structure.shape.num_nodes, strict=True)
    ]
    edge_parts = []
    for kind, total in zip(structure.edge_types, structure.shape.num_edges, strict=True):
        fields = part(_EDGE_FIELDS, kind, "e_id", total)
        ends = [nothing if end is None else end for end in (read("row", kind), read("col", kind))]
        fields["edge_index"] = torch.stack(ends).to(device)
        if read("orig_row", kind) is not None:
            fields["_orig_edge_index"] = torch.stack(
                [read("orig_row", kind), read("orig_col", kind)]
            )
        edge_parts.append(Part(fields, {}))
    inputs = draft.inputs | dict(zip(keys, out.metadata, strict=False))
    if "batch_size" in inputs:
        inputs["batch_size"] = len(inputs["input_id"])
    inputs = {key: value for key, value in inputs.items() if value is not None}
    return Draft(node_parts, edge_parts, inputs, draft.size, [])


def _metadata_keys(seeds: Seeds) -> tuple[str, ...]:
    if len(seeds.sides) == 1:
        return "input_id", "seed_time"
    if seeds.triplets:
        return "input_id", "src_index", "dst_pos_index", "dst_neg_index", "seed_time"
    return "input_id", "edge_label_index", "edge_label", "edge_label_time"


def _checked(ids: Any, total: int, key: str, device: torch.device) -> torch.Tensor:
    """These ids go to the gather, which trusts them."""
    if not isinstance(ids, torch.Tensor) or ids.dim() != 1 or not is_integer(ids):
        raise TypeError(
            f"{key} in {_ORIGIN} must be a 1-D integer tensor, not {describe_value(ids)}"
        )
    ids = ids.to(device, ids.dtype if ids.dtype == torch.int32 else torch.int64)
    check_ids(ids, total, f"{key} in {_ORIGIN}")
    return ids
