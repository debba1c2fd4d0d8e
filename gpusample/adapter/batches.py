"""Turns the engine's batch into the `Data` or `HeteroData` object that a loader yields."""

import copy

from torch_geometric.data import Data

from gpusample.adapter import pyg_private
from gpusample.adapter.attributes import ADJACENCY_VALUES, Reserved
from gpusample.adapter.frames import FrameForm
from gpusample.adapter.inputs import Inputs
from gpusample.adapter.structure import GraphData, OwnerType, Structure, storages_of, typed_storage
from gpusample.engine.request import SamplerConfig
from gpusample.engine.writer import Batch, Fields

# The ends of a link's type whose storages get a field of triplets.
_TRIPLET_SIDES = {
    "src_index": (0,),
    "dst_pos_index": (-1,),
    "dst_neg_index": (-1,),
    "seed_time": (0, -1),
}


def reserved_names(structure: Structure, inputs: Inputs, config: SamplerConfig) -> Reserved:
    """Return the names that a batch uses itself, and so does not inherit from the data."""
    replaced = {(owner, key) for owner in inputs.owners for key in inputs.replaced}
    if config.disjoint:
        replaced |= {(node_type, "batch") for node_type in structure.node_types}
    stale = {(owner, key) for owner in inputs.owners for key in inputs.stale}
    masks: set[tuple[OwnerType, str]] = {(owner, "pad_node_mask") for owner in structure.node_types}
    masks |= {(owner, "pad_edge_mask") for owner in structure.edge_types}
    if config.pad is False:
        return Reserved(replaced, stale | masks)
    return Reserved(replaced | masks, stale)


class Assembler:
    """A function from the engine's `Batch` to the `Data` or `HeteroData` that a loader yields."""

    def __init__(
        self, structure: Structure, template: GraphData, inputs: Inputs, deferred: frozenset[str]
    ) -> None:
        self.structure, self._template, self._inputs = structure, template, inputs
        self._deferred = deferred
        self._owners = (*structure.node_types, *structure.edge_types)
        if structure.hetero:
            for owner in (*self._owners, *inputs.owners):
                typed_storage(template, owner)
        self._plain = type(template).__copy__ is Data.__copy__
        nodes, edges = storages_of(template)
        types, storages = len(structure.node_types), nodes | edges
        # The parts for which the data stores its count, with the field that tells a batch's.
        self._counted = [
            (part, key, field)
            for part, owner in enumerate(self._owners)
            for key, field in [
                ("num_nodes", "n_id") if part < types else ("num_edges", "edge_index")
            ]
            if key in storages[owner]
        ]
        self._frames = [
            (part, key, form, "n_id" if part < types else "edge_index")
            for part, owner in enumerate(self._owners)
            for key, form in storages[owner].items()
            if isinstance(form, FrameForm) and form.per_edge == (part >= types)
        ]
        self._matrices = [
            relation
            for relation, form in enumerate(structure.adjacencies)
            if form or not structure.has_edge_index[relation]
        ]

    def __call__(self, batch: Batch, inputs: Inputs | None = None) -> GraphData:
        """`inputs` are the nodes that the batch's run has brought, if it has."""
        inputs = inputs or self._inputs
        for relation in self._matrices:
            self._add_matrix(batch, relation)
        entries: dict[OwnerType, Fields]
        if self._plain:
            data, own = pyg_private.copy_data(self._template)
            entries = {None: own}
        else:
            data = copy.copy(self._template)
            nodes, edges = storages_of(data)
            entries = {owner: pyg_private.entries(s) for owner, s in (nodes | edges).items()}

        for part, key, form, field in self._frames:
            del entries[self._owners[part]][key]
            frame = form.build(batch.attributes[part], batch.parts[part][field].shape[-1])
            if frame is not None:
                batch.attributes[part][key] = frame
        for part, owner in enumerate(self._owners):
            own = entries[owner]
            own |= batch.parts[part]
            own |= batch.attributes[part]  # the user's own `n_id` or `e_id` wins, as in PyG
            if self._deferred and any(map(batch.attributes[part].__contains__, self._deferred)):
                pyg_private.defer(data.stores[0] if owner is None else data[owner])
        for part, key, field in self._counted:
            entries[self._owners[part]][key] = batch.parts[part][field].shape[-1]
        for relation in self._matrices:
            if not self.structure.has_edge_index[relation]:
                del entries[self.structure.edge_types[relation]]["edge_index"]
        if not inputs.owners:  # GraphSAINT's inputs are only the steps of an epoch
            entries[None]["num_nodes"] = len(batch.parts[0]["n_id"])
            return data
        for owner, fields in zip(inputs.owners, batch.sides or [batch.inputs], strict=True):
            for key in inputs.columns:
                fields[key] = fields[key].view(-1, 1)
            if isinstance(owner, tuple):
                self._add_links(fields, owner, entries)
            else:
                entries[owner] |= fields
        return data

    def _add_matrix(self, batch: Batch, relation: int) -> None:
        structure = self.structure
        if form := structure.adjacencies[relation]:
            part = len(structure.node_types) + relation
            sources, targets = (len(batch.parts[n]["n_id"]) for n in structure.shape.ends[relation])
            edge_index, attributes = batch.parts[part]["edge_index"], batch.attributes[part]
            values = attributes.pop(ADJACENCY_VALUES, None)
            attributes[form.key] = form.build(edge_index, values, (sources, targets))

    @staticmethod
    def _add_links(
        inputs: Fields, edge_type: tuple[str, str, str], entries: dict[OwnerType, Fields]
    ) -> None:
        for key, value in inputs.items():
            ends: list[OwnerType] = [edge_type[side] for side in _TRIPLET_SIDES.get(key, ())]
            for owner in ends or [edge_type]:
                entries[owner][key] = value
