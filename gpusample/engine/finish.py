"""Turns a sampled subgraph into tensors of its own."""

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusample.backends.protocol import Backend, Task
from gpusample.core.subgraph import Subgraph, skip
from gpusample.engine.padding import Padding
from gpusample.engine.writer import Extent, Writer
from gpusample.features.stores import DirectStore

Fields = dict[str, Any]


class Part(NamedTuple):
    """The tensors of one node type or relation."""

    fields: Fields  # made by sampling
    rows: Fields  # gathered attributes


class Draft(NamedTuple):
    """A batch, short of the attributes that are read when it is yielded."""

    nodes: list[Part]
    edges: list[Part]
    inputs: Fields
    size: int
    outputs: list[Tensor]


@dataclass(frozen=True, eq=False)
class Finisher:
    backend: Backend
    task: Task
    dtype: torch.dtype  # of the user's edge_index
    node_rows: list[dict[str, DirectStore]]
    edge_rows: list[dict[str, DirectStore]]
    edge_ids: list[bool]  # by relation: whether e_id is written
    input_ids: DirectStore | None  # by position; else the positions themselves
    labels: DirectStore | None
    reports_times: bool
    padding: Padding | None

    def stores(self) -> list[DirectStore]:
        named = [store for rows in (*self.node_rows, *self.edge_rows) for store in rows.values()]
        return named + [store for store in (self.input_ids, self.labels) if store]

    def __call__(self, subgraph: Subgraph) -> Draft:
        writer, plan, padding = Writer(self.backend), self.task.plan, self.padding
        by_hop = plan.keeps_hops
        if padding:
            node_extents, edge_extents, room = padding.extents(subgraph)
        else:
            node_extents = [Extent(nodes.ends[-1]) for nodes in subgraph.nodes]
            edge_extents = [Extent(edges.ends[-1] if edges.ends else 0) for edges in subgraph.edges]
            room = subgraph.size

        node_parts = []
        for nodes, extent, stores in zip(subgraph.nodes, node_extents, self.node_rows, strict=True):
            fields: Fields = {"n_id": writer.ids(nodes.ids, extent, self.dtype)}
            if plan.disjoint:
                fields["batch"] = writer.ids(nodes.owners, extent, self.dtype, subgraph.inputs)
            if by_hop:
                fields["num_sampled_nodes"] = _sizes(extent, nodes.ends)
            if padding:
                fields["pad_node_mask"] = writer.ones(extent)
            rows = {key: writer.rows(store, nodes.ids, extent) for key, store in stores.items()}
            node_parts.append(Part(fields, rows))

        edge_parts = []
        for number, (edges, extent) in enumerate(zip(subgraph.edges, edge_extents, strict=True)):
            source, target = self.task.graph.shape.ends[number]
            layouts = node_extents[source].layout, node_extents[target].layout
            ends = edges.sources, edges.targets
            fields = {"edge_index": writer.pairs(ends, extent, self.dtype, layouts)}
            if self.edge_ids[number]:
                fields["e_id"] = writer.ids(edges.ids, extent)
            if by_hop:
                fields["num_sampled_edges"] = _sizes(extent, edges.ends)
            if padding:
                fields["pad_edge_mask"] = writer.ones(extent)
            stores = self.edge_rows[number]
            rows = {key: writer.rows(store, edges.ids, extent) for key, store in stores.items()}
            edge_parts.append(Part(fields, rows))

        inputs = self._inputs(writer, subgraph, room)
        writer.flush()
        return Draft(node_parts, edge_parts, inputs, subgraph.size, writer.outputs)

    def _inputs(self, writer: Writer, subgraph: Subgraph, room: int) -> Fields:
        """The fields that describe a batch's seeds or links, with `room` for that many."""
        seeds, size, positions = self.task.seeds, subgraph.size, subgraph.positions
        extent = Extent.of(size, room)
        fields: Fields = {
            "input_id": writer.rows(self.input_ids, positions, extent)
            if self.input_ids
            else writer.ids(positions, extent)
        }
        if self.padding:
            fields["pad_input_mask"] = writer.ones(extent)
        if self.reports_times and (len(seeds.sides) == 1 or seeds.triplets):
            fields["seed_time"] = writer.ids(subgraph.times, extent)
        if len(seeds.sides) == 1:
            fields["batch_size"] = size
            return fields

        kinds = [side.node_type for side in seeds.sides]
        sources, targets = (subgraph.nodes[kind].places for kind in kinds)
        if kinds[0] == kinds[1]:
            targets = skip(targets, seeds.lengths(size)[0])
        negatives, more_room = seeds.negatives(size), seeds.negatives(room)
        if seeds.triplets:
            drawn = writer.ids(skip(targets, size), Extent.of(negatives, more_room))
            fields["src_index"] = writer.ids(sources, extent)
            fields["dst_pos_index"] = writer.ids(targets, extent)
            fields["dst_neg_index"] = (
                drawn if seeds.amount == 1 else drawn.view(room, int(seeds.amount))
            )
            return fields

        links, positives = (Extent.of(real, room + more_room) for real in (size + negatives, size))
        fields["edge_label_index"] = writer.pairs((sources, targets), links)
        if self.labels:
            fields["edge_label"] = writer.rows(self.labels, positions, positives)
        elif seeds.amount:
            fields["edge_label"] = writer.ones(positives, torch.float32)
        if self.reports_times:
            fields["edge_label_time"] = writer.ids(subgraph.times, links)
        if self.padding:
            fields["pad_label_mask"] = writer.ones(links)
        return fields


def _sizes(extent: Extent, ends: list[int]) -> list[int]:
    """The size of each level, padding included."""
    padded = extent.layout[1::2] or ends
    return [*map(operator.sub, padded, (0, *padded))]
