"""Extends a relation if the user has only appended to the arrays that it was made from."""

import dataclasses

import torch
from torch import Tensor

from gpusample.backends.select import backend_for
from gpusample.core import tuning
from gpusample.core.changes import Hashes, content_hash
from gpusample.core.graph import Reading, Relation, Shape
from gpusample.graph import append, refine
from gpusample.graph.relations import EdgeList, has_widths
from gpusample.memory.sharing import shared


def extended(old: Relation, was: EdgeList, edges: EdgeList, shape: Shape) -> Relation | None:
    """The shared relation for `edges`, on `old`'s device, if they begin with those of `old`.

    `old` was made for `was`, and stays as it is.
    """
    if not _could_extend(old, was, edges, shape):
        return None
    assert isinstance(edges.content, tuple)
    readings = {}
    for role, array in edges.arrays().items():
        known = _beginning(old.readings.get(role), array)
        if not known and role != "weights":
            return None
        readings[role] = Reading(len(array), content_hash(array, known))
        same_weights = bool(known)  # they come last

    backend = backend_for(device := old.offsets.device)
    edges = dataclasses.replace(edges, edge_ids=old.edge_ids is not None)
    plainer = dataclasses.replace(edges, weights=None)
    with torch.inference_mode(False), torch.no_grad():
        new = append.plan_insertion(old, edges.content, edges.times, edges.node_times)  # type: ignore[arg-type]

    def make_rows() -> Relation:
        own = {role: reading for role, reading in readings.items() if role != "weights"}
        grown = append.insert_edges(old, new, backend)
        return dataclasses.replace(grown, readings=own, keep=(plainer,))

    def weigh() -> Relation:
        assert edges.weights is not None
        sums: Tensor | None
        if same_weights and old.weights is not None:
            sums = append.insert_weights(old.weights, rows, new, edges.weights, backend)
        else:
            sums = refine.add_weights(rows, edges.weights, backend, lambda _: None).weights
        return dataclasses.replace(rows, weights=sums, readings=readings, keep=(rows, edges))

    try:
        rows = shared(plainer.key(shape, device), make_rows, device)
        return rows if edges.weights is None else shared(edges.key(shape, device), weigh, device)
    finally:
        if device.type == "cuda":  # `old` may be freed next
            torch.cuda.current_stream(device).synchronize()


def check_ends(edges: EdgeList) -> None:
    """Raises the error that building the relation would."""
    for end in edges.content if isinstance(edges.content, tuple) else ():
        for _ in end.chunks(end.ids.device):
            pass


def _could_extend(old: Relation, was: EdgeList, edges: EdgeList, shape: Shape) -> bool:
    """All that can be told without reading an array. Many new edges are better sorted afresh."""
    added = edges.num_edges - old.num_edges
    same_order = (was.times is None, was.node_times) == (edges.times is None, edges.node_times)
    return (
        0 <= added <= min(old.num_edges, tuning.CHUNK_EDGES)
        and old.num_edges > 0
        and isinstance(edges.content, tuple)
        and edges.num_sources >= was.num_sources
        and edges.num_targets >= was.num_targets
        and same_order
        and not (was.as_matrix or edges.as_matrix)
        and has_widths(old, shape)
        and (old.edge_ids is not None or not (edges.edge_ids or edges.weights is not None))
    )


def _beginning(reading: Reading | None, array: Tensor) -> Hashes:
    """The reading's hashes if the array begins with what was read, and otherwise none."""
    same = reading and content_hash(array[: reading.length]) == reading.hashes
    return reading.hashes if reading and same else ()
