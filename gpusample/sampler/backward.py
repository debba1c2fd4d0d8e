"""`sample_direction="backward"`: the reversed graph is sampled, and its edges are turned back."""

import dataclasses
from typing import Protocol

from gpusample.engine.request import Request
from gpusample.engine.writer import Batch
from gpusample.graph.csr import End
from gpusample.graph.relations import EdgeList, edge_ends


class _Arguments(Protocol):
    sample_direction: str
    time_attr: str | None
    exclude_edges: str | None
    true_negatives: bool


def is_asked_for(given: _Arguments) -> bool:
    if given.sample_direction not in ("forward", "backward"):
        raise ValueError(
            f"sample_direction={given.sample_direction!r} is not 'forward' or 'backward'"
        )
    backward = given.sample_direction == "backward"
    for name in ("time_attr", "exclude_edges", "true_negatives"):
        if backward and getattr(given, name) not in (None, False):
            raise NotImplementedError(f"{name} needs sample_direction='forward'")
    return backward


def reversed_request(request: Request) -> Request:
    shape = dataclasses.replace(request.shape, ends=tuple((t, s) for s, t in request.shape.ends))
    return dataclasses.replace(request, shape=shape, edges=tuple(map(_reversed, request.edges)))


def _reversed(edges: EdgeList) -> EdgeList:
    if isinstance(edges.content, tuple):
        sources, targets = edges.content
    else:
        sizes = edges.num_sources, edges.num_targets
        sources, targets = map(End, edge_ends(edges), sizes, ("edge_index",) * 2, (None, None))
    return edges.reversed((targets, sources))


def turned_back(batch: Batch) -> Batch:
    for fields in batch.parts:
        if "edge_index" in fields:
            fields["edge_index"] = fields["edge_index"].flip(0)
    return batch
