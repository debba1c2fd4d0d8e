"""Puts the one relation that walks read in place, where a loader's memory plan would."""

import torch

from gpusample.backends import gpus
from gpusample.backends.protocol import Backend
from gpusample.core.graph import Relation, Shape
from gpusample.graph.relations import EdgeList, pinned_relation, relation_on
from gpusample.memory import placement
from gpusample.memory.placement import Demand, Item


def place_rows(backend: Backend, edges: EdgeList, shape: Shape, walk_bytes: int) -> Relation:
    """On the device if there is room beside `walk_bytes` of walks, and else pinned on the host."""
    device = backend.device
    if device.type == "cpu":
        return relation_on(backend, edges, shape, None)
    graph = Item(edges.size(shape) + 4 * gpus.ROUNDING, ready=bool(edges.ready(shape, device)))
    demand = Demand(1, lambda _: 0, lambda _: walk_bytes, edges.scratch(shape))
    placed = placement.place(gpus.free_bytes(device), None, graph, [], demand)
    if placed is None:
        raise lack_of_memory(device, walk_bytes)
    if placed.hosted:
        return pinned_relation(backend, edges, shape, None)
    return relation_on(backend, edges, shape, None, placed.via_host)


def lack_of_memory(device: torch.device, walk_bytes: int) -> torch.OutOfMemoryError:
    mends = ["ask for fewer or shorter walks at a time"]
    return placement.out_of_memory(device, None, walk_bytes, "for these walks", mends)
