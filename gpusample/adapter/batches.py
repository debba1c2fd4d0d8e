"""Turns a draft into the `Data` or `HeteroData` object that the loader yields."""

import copy
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data

from gpusample.adapter.inputs import Inputs
from gpusample.adapter.levels import ADJACENCY_VALUES, Levels
from gpusample.adapter.sampler_output import transformed
from gpusample.adapter.structure import Structure, storages_of
from gpusample.engine.finish import Draft, Fields, Part
from gpusample.features.attributes import Attribute
from gpusample.features.stores import Store, as_bytes

_TRIPLET_SIDES = {
    "src_index": (0,),
    "dst_pos_index": (-1,),
    "dst_neg_index": (-1,),
    "seed_time": (0, -1),
}


class _Extras(NamedTuple):
    """What is left to do for one node type or relation."""

    late: dict[str, Store]
    axes: dict[str, int]  # of the attributes whose rows do not come first
    counted: bool  # whether the data stores num_nodes or num_edges


class Assembler:
    def __init__(
        self,
        structure: Structure,
        levels: Levels,
        inputs: Inputs,
        late: list[dict[str, Store]],
        edge_ids: bool,
        rewrite: Callable[[Any], Any] | None,
    ) -> None:
        """`late` has the stores that drafts leave out, by node type and then by relation."""
        self._structure, self._inputs, self._edge_ids, self._rewrite = (
            structure,
            inputs,
            edge_ids,
            rewrite,
        )
        self._late = [store for stores in late for store in stores.values()]
        self._template = template = levels.template
        if structure.hetero:
            for kind in (*structure.node_types, *structure.edge_types, inputs.kind):
                template[kind].keys()  # makes the store if there is none
        node_stores, edge_stores = storages_of(template)
        counted = ["num_nodes" in node_stores[kind] for kind in structure.node_types]
        counted += ["num_edges" in edge_stores[kind] for kind in structure.edge_types]
        self._plain = type(template).__copy__ is Data.__copy__
        axes = map(_moved_axes, (*levels.nodes, *levels.edges))
        extras = [*map(_Extras, late, axes, counted)]
        self._nodes, self._edges = extras[: len(levels.nodes)], extras[len(levels.nodes) :]

    def _blank(self) -> tuple[Any, dict[Any, Any], dict[Any, Any]]:
        """A shallow copy of the template, and its stores. `Data`'s own copy takes twice as long."""
        template = self._template
        if not self._plain:
            batch = copy.copy(template)
            return batch, *storages_of(batch)
        old = template._store
        batch, store = object.__new__(type(template)), object.__new__(type(old))
        vars(batch).update(vars(template), _store=store)
        vars(store).update(vars(old), _mapping=old._mapping.copy(), _parent=weakref.ref(batch))
        vars(store).pop("_cached_attr", None)
        return batch, {None: store}, {None: store}

    def __call__(self, draft: Draft, epoch: int = -1, number: int = -1) -> Any:
        for late in self._late:
            late.announce(epoch, number)
        structure = self._structure
        if self._rewrite:
            draft = transformed(draft, self._rewrite, structure, self._inputs.seeds)
        batch, node_stores, edge_stores = self._blank()

        for kind, part, extras in zip(structure.node_types, draft.nodes, self._nodes, strict=True):
            fields = _merged(part, extras, "n_id", "pad_node_mask")
            if extras.counted:
                fields["num_nodes"] = part.fields["n_id"].shape[0]
            _fill(node_stores[kind], fields)

        for number, (part, extras) in enumerate(zip(draft.edges, self._edges, strict=True)):
            fields = _merged(part, extras, "e_id", "pad_edge_mask")
            if extras.counted:
                fields["num_edges"] = fields["edge_index"].size(1)
            if not self._edge_ids and "e_id" not in part.rows and "e_id" not in extras.late:
                fields.pop("e_id", None)
            if form := structure.adjacencies[number]:
                source, target = (
                    len(draft.nodes[end].fields["n_id"]) for end in structure.shape.ends[number]
                )
                values = fields.pop(ADJACENCY_VALUES, None)
                fields[form.key] = form.build(fields["edge_index"], values, (source, target))
            if not structure.has_edge_index[number]:
                del fields["edge_index"]
            _fill(edge_stores[structure.edge_types[number]], fields)

        kind = self._inputs.kind
        if not isinstance(kind, tuple):
            _fill(node_stores[kind], draft.inputs)
            return batch
        for key, value in draft.inputs.items():
            for store in [node_stores[kind[side]] for side in _TRIPLET_SIDES.get(key, ())] or [
                edge_stores[kind]
            ]:
                store[key] = value
        return batch


def _moved_axes(attributes: dict[str, Attribute]) -> dict[str, int]:
    return {key: a.axis for key, a in attributes.items() if a.axis}


def _fill(store: Any, fields: Fields) -> None:
    """A fresh copy of a store has no cache to clear, which is most of what assigning costs."""
    store._mapping.update(fields)


def _merged(part: Part, extras: _Extras, index_key: str, mask_key: str) -> Fields:
    """The user's own `n_id` or `e_id` attribute wins over the sampler's, as in PyG."""
    fields = part.fields | part.rows
    if extras.late and (index := part.fields.get(index_key)) is not None:
        for key, store in extras.late.items():
            fields[key] = _cleared(store.read(index), part.fields.get(mask_key))
    for key, axis in extras.axes.items():
        if isinstance(fields.get(key), Tensor):
            fields[key] = fields[key].movedim(0, axis).contiguous()
    return fields


def _cleared(rows: Any, real: Tensor | None) -> Any:
    """Zeroes the padding of dense rows, as the gather does."""
    if real is None or type(rows) is not Tensor or rows.layout != torch.strided or not rows.numel():
        return rows
    if rows.requires_grad or not rows.is_contiguous():
        return rows.masked_fill(~real.view(-1, *[1] * (rows.dim() - 1)), 0)
    as_bytes(rows).masked_fill_(~real[:, None], 0)
    return rows
