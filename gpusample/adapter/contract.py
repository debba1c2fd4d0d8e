"""PyG's contract for a sampler: its input objects in, and its output objects out, on the host."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch_geometric.sampler import EdgeSamplerInput, NodeSamplerInput

from gpusample.adapter.inputs import Given, Inputs, read_input_ids, read_nodes
from gpusample.adapter.links import read_link_inputs, read_negative_sampling
from gpusample.adapter.sampler_output import as_output
from gpusample.adapter.structure import Structure
from gpusample.adapter.values import as_tensor, describe_value
from gpusample.core.ranges import WAIT, ranged
from gpusample.engine.request import SamplerConfig
from gpusample.engine.writer import Batch


def node_inputs(index: NodeSamplerInput, structure: Structure, config: SamplerConfig) -> Inputs:
    _check_kind(index, NodeSamplerInput)
    if structure.hetero and index.input_type is None:
        raise ValueError(f"input_type must be one of the node types {list(structure.node_types)}")
    nodes = index.node if index.input_type is None else (index.input_type, index.node)
    given = Given("node", nodes), Given("time", index.time), Given("input_id", None)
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
) -> Inputs:
    """The ids and the labels are only checked, since `output` passes them on from `index`."""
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
    batch: Batch, index: NodeSamplerInput | EdgeSamplerInput, inputs: Inputs, structure: Structure
) -> Any:
    """What PyG's loaders gather by. They may pin it, so it is on the host."""
    device = batch.inputs.pop("input_id").device
    if device.type == "cuda":
        for fields in (*batch.parts, batch.inputs):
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
    out = as_output(structure, inputs.seeds, batch)
    if structure.hetero:  # PyG takes a type that is left out to have no edges
        out.edge = dict.fromkeys(structure.edge_types) | (out.edge or {})
    return out
