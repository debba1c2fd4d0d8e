"""What a new engine can take from an old one, after the user's data has changed."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from gpusample.backends.select import backend_for
from gpusample.core.devices import CPU
from gpusample.core.graph import Relation
from gpusample.core.seeds import Seeds
from gpusample.engine import carry
from gpusample.engine.engine import Engine
from gpusample.engine.footprint import Planner
from gpusample.engine.request import Request
from gpusample.features import renew as stores
from gpusample.features.attributes import Attribute
from gpusample.features.stores import Store
from gpusample.graph import renew as relations
from gpusample.memory.bits import same_bits

Rows = Mapping[int, Tensor]  # by node type: checked int64 ids on the host


class Renewal:
    """The shared copies that a request's engine will find, kept alive and brought up to date.

    Making one changes nothing that the old engine reads, and does not keep that engine alive.
    """

    def __init__(self, old: Engine | None, request: Request, rows: Rows | None) -> None:
        """With `rows`, edits that torch has not counted are looked for in those nodes alone."""
        self._request, device = request, request.resources.choice.device
        self.kept: list[object] = [*extended_relations(old, request)] if old else []
        self._updates: list[stores.RowUpdate] = []
        earlier = {a.name: (a, store) for a, store in old.stores.items()} if old else {}
        unedited = {id(attribute.value) for attribute, _ in earlier.values()}
        unedited -= {id(attribute.value) for attribute in (old.edited_attributes() if old else ())}
        for part, attributes in enumerate(request.kept_attributes()):
            for attribute in attributes.values():
                ids = rows.get(part) if rows and attribute.is_by_id else None
                if rows is None or part in rows or id(attribute.value) not in unedited:
                    stores.withdraw_edited(attribute, device, ids)
                self.kept += attribute.stores(device)
                if ids is not None and attribute.name in earlier:
                    self._plan_update(attribute, *earlier[attribute.name], ids)
        if old:
            contents = old.writer.contents
            self.kept += old.setup.seeds, contents.input_ids, contents.labels
        self.fits_beside = not self._updates and (not old or _fits_beside(old, request))

    def check_edges(self) -> None:
        """Raises now the errors that the engine would find in the edges."""
        request = self._request
        for edges in request.edge_lists():
            places = request.resources.choice.device, CPU
            if not any(edges.ready(request.shape, device) for device in places):
                relations.check_ends(edges)

    def upload_rows(self) -> None:
        """Writes the edited rows: in place, if the old engine is gone and nobody has its copy."""
        resources = self._request.resources
        backend = backend_for(resources.choice.device)
        while self._updates:
            # Without room for a second copy, the memory plan decides as for a new attribute.
            with contextlib.suppress(torch.OutOfMemoryError), torch.inference_mode(False):
                self.kept.append(self._updates.pop().apply(backend, resources.progress))

    def _plan_update(self, attribute: Attribute, was: Attribute, store: Store, ids: Tensor) -> None:
        device = self._request.resources.choice.device
        if was.rows is None or attribute.is_placed(device):
            return
        if stores.RowUpdate.suits(attribute, store, was.rows, device):
            self._updates.append(stores.RowUpdate(attribute, store, was.rows, ids))
        if isinstance(store.keep, tuple):
            self.kept.append(store.keep)  # its pin, so that the pages stay locked


def extended_relations(old: Engine, request: Request) -> list[Relation]:
    """The request's relations that exist, or that follow from `old`'s by appending edges."""
    found, shape = [], request.shape
    spare = math.inf if request.resources.budget is None else old.footprint.placement.spare
    pairs = zip(old.graph.relations, old.request.edges, request.edge_lists(), strict=False)
    for relation, was, edges in pairs:
        own, size = edges.ready(shape, relation.offsets.device), edges.size(shape)
        free = relation.offsets.is_cpu or edges.num_edges == was.num_edges
        if not own and (free or (spare := spare - size) >= 0):
            with contextlib.suppress(torch.OutOfMemoryError):  # the memory plan will find a way
                own = relations.extended(relation, was, edges, shape)
        found.append(own)
    return [relation for relation in found if relation]


def with_old_tensors(seeds: Seeds, old: Seeds) -> Seeds:
    """The same seeds, made of `old`'s tensors where they are equal, and so of their uploads."""
    listed = [name for name in ("input_ids", "labels") if getattr(seeds, name, None) is not None]
    known = [*old.tensors(), *old.per_input(), *(getattr(old, name, None) for name in listed)]

    def find(tensor: Tensor, _: object = None) -> Tensor:
        alike = (other for other in known if other is not None and other.device == tensor.device)
        return next((other for other in alike if same_bits(other, tensor)), tensor)

    others = {name: find(getattr(seeds, name)) for name in listed}
    return dataclasses.replace(seeds.to(CPU, find), **others)  # type: ignore[arg-type]


def _fits_beside(old: Engine, request: Request) -> bool:
    """Whether the new engine is as well placed beside the old one as it would be alone."""
    if old.backend.device.type == "cpu":
        return True
    if request.resources.budget is not None or old.graph.shape.ends != request.shape.ends:
        return False
    carry.free_all()
    same_steps = old.request.sampling == request.sampling
    try:
        return same_steps and not Planner(request).plan(old.footprint.batch).placement.stepped_down
    except (torch.OutOfMemoryError, OverflowError):
        return False
