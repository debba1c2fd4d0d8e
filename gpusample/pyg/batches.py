"""Converts between the engine's batches and PyG's `Data`, `SamplerInput` and `SamplerOutput`."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.sampler import (
    EdgeSamplerInput,
    HeteroSamplerOutput,
    NodeSamplerInput,
    SamplerOutput,
)

from gpusample.core.reporting import WAIT, ranged
from gpusample.core.seeds import Seeds
from gpusample.engine.config import SamplerConfig
from gpusample.engine.writer import Batch, Fields
from gpusample.pyg import private
from gpusample.pyg.attributes import ADJACENCY_VALUES, Reserved
from gpusample.pyg.frames import FrameForm
from gpusample.pyg.graph import GraphData, Structure, TypeName, storages_of, typed_storage
from gpusample.pyg.links import read_link_inputs, read_negative_sampling
from gpusample.pyg.nodes import LoaderInputs, NamedArgument, read_input_ids, read_nodes
from gpusample.pyg.private import ORIGINAL_EDGES
from gpusample.pyg.values import as_tensor, describe_value, is_integer
from gpusample.storage.csr import check_ids

# The ends of a link's type whose storages get a field of triplets.
_TRIPLET_ENDPOINTS = {
    "src_index": (0,),
    "dst_pos_index": (-1,),
    "dst_neg_index": (-1,),
    "seed_time": (0, -1),
}
_NODE_FIELDS = {"node": "n_id", "batch": "batch", "num_sampled_nodes": "num_sampled_nodes"}
_EDGE_FIELDS = {"edge": "e_id", "num_sampled_edges": "num_sampled_edges"}
_ORIGIN = "transform_sampler_output's result"


def reserved_names(structure: Structure, inputs: LoaderInputs, config: SamplerConfig) -> Reserved:
    """Return the names that a batch uses itself, and so does not inherit from the data."""
    replaced = {(type_name, key) for type_name in inputs.type_names for key in inputs.replaced}
    if config.disjoint:
        replaced |= {(node_type, "batch") for node_type in structure.node_types}
    stale = {(type_name, key) for type_name in inputs.type_names for key in inputs.stale}
    masks: set[tuple[TypeName, str]] = {
        (type_name, "pad_node_mask") for type_name in structure.node_types
    }
    masks |= {(type_name, "pad_edge_mask") for type_name in structure.edge_types}
    if config.pad is False:
        return Reserved(replaced, stale | masks)
    return Reserved(replaced | masks, stale)


class Assembler:
    """A function from the engine's `Batch` to the `Data` or `HeteroData` that a loader yields."""

    def __init__(
        self,
        structure: Structure,
        template: GraphData,
        inputs: LoaderInputs,
        deferred: frozenset[str],
    ) -> None:
        self.structure, self._template, self.inputs = structure, template, inputs
        self._deferred = deferred
        self._type_names = (*structure.node_types, *structure.edge_types)
        if structure.hetero:
            for type_name in (*self._type_names, *inputs.type_names):
                typed_storage(template, type_name)
        self._plain = type(template).__copy__ is Data.__copy__
        nodes, edges = storages_of(template)
        types, storages = len(structure.node_types), nodes | edges
        # The types for which the data stores its count, with the field that tells a batch's.
        self._counted = [
            (type_index, key, field)
            for type_index, type_name in enumerate(self._type_names)
            for key, field in [
                ("num_nodes", "n_id") if type_index < types else ("num_edges", "edge_index")
            ]
            if key in storages[type_name]
        ]
        self._frames = [
            (type_index, key, form, "n_id" if type_index < types else "edge_index")
            for type_index, type_name in enumerate(self._type_names)
            for key, form in storages[type_name].items()
            if isinstance(form, FrameForm) and form.per_edge == (type_index >= types)
        ]
        self._matrices = [
            relation
            for relation, form in enumerate(structure.adjacencies)
            if form or not structure.has_edge_index[relation]
        ]

    def __call__(self, batch: Batch, inputs: LoaderInputs | None = None) -> GraphData:
        """Return the batch in PyG's form. `inputs` are those of a request, if it is one."""
        inputs = inputs or self.inputs
        for relation in self._matrices:
            self._add_matrix(batch, relation)
        entries: dict[TypeName, Fields]
        if self._plain:
            data, own = private.copy_data(self._template)
            entries = {None: own}
        else:
            data = copy.copy(self._template)
            nodes, edges = storages_of(data)
            entries = {type_name: private.entries(s) for type_name, s in (nodes | edges).items()}

        for type_index, key, form, field in self._frames:
            del entries[self._type_names[type_index]][key]
            frame = form.build(
                batch.attributes[type_index], batch.sampled[type_index][field].shape[-1]
            )
            if frame is not None:
                batch.attributes[type_index][key] = frame
        for type_index, type_name in enumerate(self._type_names):
            own = entries[type_name]
            own |= batch.sampled[type_index]
            own |= batch.attributes[type_index]  # the user's own `n_id` or `e_id` wins, as in PyG
            if self._deferred and any(
                map(batch.attributes[type_index].__contains__, self._deferred)
            ):
                private.defer(data.stores[0] if type_name is None else data[type_name])
        for type_index, key, field in self._counted:
            entries[self._type_names[type_index]][key] = batch.sampled[type_index][field].shape[-1]
        for relation in self._matrices:
            if not self.structure.has_edge_index[relation]:
                del entries[self.structure.edge_types[relation]]["edge_index"]
        if not inputs.type_names:  # GraphSAINT's inputs are only the steps of an epoch
            entries[None]["num_nodes"] = len(batch.sampled[0]["n_id"])
            return data
        for type_name, fields in zip(
            inputs.type_names, batch.seed_lists or [batch.inputs], strict=True
        ):
            for key in inputs.columns:
                fields[key] = fields[key].view(-1, 1)
            if isinstance(type_name, tuple):
                self._add_links(fields, type_name, entries)
            else:
                entries[type_name] |= fields
        return data

    def _add_matrix(self, batch: Batch, relation: int) -> None:
        structure = self.structure
        if form := structure.adjacencies[relation]:
            type_index = len(structure.node_types) + relation
            sources, targets = (
                len(batch.sampled[n]["n_id"]) for n in structure.shape.ends[relation]
            )
            edge_index, attributes = (
                batch.sampled[type_index]["edge_index"],
                batch.attributes[type_index],
            )
            values = attributes.pop(ADJACENCY_VALUES, None)
            attributes[form.key] = form.build(edge_index, values, (sources, targets))

    @staticmethod
    def _add_links(
        inputs: Fields, edge_type: tuple[str, str, str], entries: dict[TypeName, Fields]
    ) -> None:
        for key, value in inputs.items():
            ends: list[TypeName] = [
                edge_type[endpoint] for endpoint in _TRIPLET_ENDPOINTS.get(key, ())
            ]
            for type_name in ends or [edge_type]:
                entries[type_name][key] = value


def _as_output(structure: Structure, seeds: Seeds, batch: Batch) -> Any:
    """Return a batch's ids as a `SamplerOutput` or a `HeteroSamplerOutput`."""
    types = len(structure.node_types)
    nodes = dict(zip(structure.node_types, batch.sampled[:types], strict=True))
    edges = dict(zip(structure.edge_types, batch.sampled[types:], strict=True))
    values: dict[str, Any] = {
        name: {type_name: fields[key] for type_name, fields in by_type.items() if key in fields}
        or None
        for names, by_type in ((_NODE_FIELDS, nodes), (_EDGE_FIELDS, edges))
        for name, key in names.items()
    }
    for endpoint, name in enumerate(("row", "col")):
        values[name] = {
            type_name: fields["edge_index"][endpoint] for type_name, fields in edges.items()
        }
    if not structure.hetero:
        values = {name: by_type and by_type[None] for name, by_type in values.items()}
    kind = HeteroSamplerOutput if structure.hetero else SamplerOutput
    return kind(**values, metadata=tuple(map(batch.inputs.get, seeds.metadata_keys)))


def transformed(
    rewrite: Callable[[Any], Any], structure: Structure, seeds: Seeds, batch: Batch
) -> Batch:
    """Return the batch that the user's `transform_sampler_output` makes of `batch`, checked."""
    keys, shown = seeds.metadata_keys, _as_output(structure, seeds, batch)
    expected, out = type(shown), rewrite(shown)
    if not isinstance(out, expected):
        raise TypeError(f"{_ORIGIN} must be a {expected.__name__}, not {type(out).__name__}")

    def read(name: str, type_name: TypeName) -> Any:
        value = getattr(out, name)
        return value.get(type_name) if structure.hetero and value is not None else value

    device = batch.inputs["input_id"].device
    nothing = torch.empty(0, dtype=structure.dtype, device=device)

    def read_fields(names: dict[str, str], type_name: TypeName, index: str, total: int) -> Fields:
        fields = {
            key: value
            for name, key in names.items()
            if (value := read(name, type_name)) is not None
        }
        if index in fields:
            fields[index] = _checked(fields[index], total, index, device)
        return fields

    node_fields = [
        {"n_id": nothing} | read_fields(_NODE_FIELDS, type_name, "n_id", total)
        for type_name, total in zip(structure.node_types, structure.shape.num_nodes, strict=True)
    ]
    edge_fields = []
    for type_name, total in zip(structure.edge_types, structure.shape.num_edges, strict=True):
        fields = read_fields(_EDGE_FIELDS, type_name, "e_id", total)
        ends = [
            nothing if end is None else end
            for end in (read("row", type_name), read("col", type_name))
        ]
        fields["edge_index"] = torch.stack(ends).to(device)
        if read("orig_row", type_name) is not None:
            fields[ORIGINAL_EDGES] = torch.stack(
                [read("orig_row", type_name), read("orig_col", type_name)]
            )
        edge_fields.append(fields)
    inputs = batch.inputs | dict(zip(keys, out.metadata, strict=False))
    if "batch_size" in inputs:
        inputs["batch_size"] = len(inputs["input_id"])
    inputs = {key: value for key, value in inputs.items() if value is not None}
    return Batch([*node_fields, *edge_fields], batch.attributes, inputs, batch.size, [])


def _checked(ids: object, total: int, key: str, device: torch.device) -> torch.Tensor:
    """Return ids on `device`, checked because the gather trusts them."""
    if not isinstance(ids, torch.Tensor) or ids.dim() != 1 or not is_integer(ids):
        raise TypeError(
            f"{key} in {_ORIGIN} must be a 1-D integer tensor, not {describe_value(ids)}"
        )
    ids = ids.to(device, ids.dtype if ids.dtype == torch.int32 else torch.int64)
    check_ids(ids, total, f"{key} in {_ORIGIN}")
    return ids


def node_inputs(
    index: NodeSamplerInput, structure: Structure, config: SamplerConfig
) -> LoaderInputs:
    """Check PyG's `NodeSamplerInput`, and return its seeds."""
    _check_kind(index, NodeSamplerInput)
    if structure.hetero and index.input_type is None:
        raise ValueError(f"input_type must be one of the node types {list(structure.node_types)}")
    nodes = index.node if index.input_type is None else (index.input_type, index.node)
    given = (
        NamedArgument("node", nodes),
        NamedArgument("time", index.time),
        NamedArgument("input_id", None),
    )
    inputs = read_nodes(*given, structure, config)
    read_input_ids(index.input_id, inputs.seeds.count)
    return inputs


def link_inputs(
    index: EdgeSamplerInput,
    neg_sampling: object,
    exclude_edges: str | None,
    true_negatives: bool,
    structure: Structure,
    config: SamplerConfig,
) -> LoaderInputs:
    """Check PyG's `EdgeSamplerInput`, and return its links.

    The ids and the labels are only checked, since `output` passes them on from `index`.
    """
    _check_kind(index, EdgeSamplerInput)
    row, col = as_tensor(index.row, "row"), as_tensor(index.col, "col")
    if row.dim() != 1 or row.shape != col.shape:
        raise ValueError(
            f"row and col must be lists of one length, not {describe_value(row)} and "
            f"{describe_value(col)}"
        )
    pairs = torch.stack((row, col))
    given = {
        "edge_label_index": pairs if index.input_type is None else (index.input_type, pairs),
        "edge_label_time": index.time,
        "edge_label": index.label,
        "input_id": None,
        "neg_sampling": read_negative_sampling(neg_sampling, None),
        "exclude_edges": exclude_edges,
        "true_negatives": true_negatives,
    }
    read_input_ids(index.input_id, len(row))
    inputs = read_link_inputs(given, structure, config, request=True)
    return dataclasses.replace(inputs, seeds=dataclasses.replace(inputs.seeds, labels=None))


def _check_kind(index: object, kind: type) -> None:
    if not isinstance(index, kind):
        raise TypeError(
            f"the sampler takes PyG's {kind.__name__} here, not {describe_value(index)}. "
            "To sample from a list of nodes, call sample(nodes)."
        )


def output(
    batch: Batch,
    index: NodeSamplerInput | EdgeSamplerInput,
    inputs: LoaderInputs,
    structure: Structure,
) -> Any:
    """Return the sampler output that PyG's loaders gather by.

    They may pin it, so it is on the host.
    """
    device = batch.inputs.pop("input_id").device
    if device.type == "cuda":
        for fields in (*batch.sampled, batch.inputs):
            tensors = {key: value for key, value in fields.items() if isinstance(value, Tensor)}
            fields |= {key: value.to("cpu", non_blocking=True) for key, value in tensors.items()}
        ranged(WAIT, torch.cuda.current_stream(device).synchronize)()
    described = batch.inputs
    described["input_id"] = index.input_id
    for key in inputs.columns:
        described[key] = described[key].view(-1, 1)
    if (labels := getattr(index, "label", None)) is not None:
        zeros = labels.new_zeros(inputs.seeds.negatives(batch.size), *labels.shape[1:])
        described["edge_label"] = torch.cat((labels, zeros))
    out = _as_output(structure, inputs.seeds, batch)
    if structure.hetero:  # PyG takes a type that is left out to have no edges
        out.edge = dict.fromkeys(structure.edge_types) | (out.edge or {})
    return out
