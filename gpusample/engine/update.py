"""What a new engine can take from an old one, after the user's data has changed."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from gpusample.backends.select import backend_for
from gpusample.core.graph import CPU, Graph, Relation
from gpusample.core.seeds import Seeds
from gpusample.engine.config import SamplerConfig
from gpusample.engine.engine import Engine
from gpusample.engine.memory_plan import MemoryPlanner
from gpusample.engine.prefetch import free_workspaces
from gpusample.storage import append
from gpusample.storage.attributes import Attribute
from gpusample.storage.stores import Store
from gpusample.storage.update import RowUpdate, invalidate_edited, same_bits

Rows = Mapping[int, Tensor]  # by node type: checked int64 ids on the host


class GraphUpdate:
    """The shared copies that a config's engine will find, kept alive and updated.

    Making one changes nothing that the old engine reads, and does not keep that engine alive.
    """

    def __init__(
        self, old: Engine | None, config: SamplerConfig, refresh: bool, rows: Rows | None
    ) -> None:
        """Find what `config`'s engine can take from `old`.

        A `refresh` compares all copies with the data, or with `rows` only those nodes' rows.
        """
        self._config = config
        self._updates: list[RowUpdate] = []
        self.kept: list[object] = []
        self.graph: Graph | None = None  # the old one, if it was made from the same edge lists
        self.fits_beside = False
        if old is None:
            return
        versions = {edges.version for edges in config.edges}
        if refresh or not versions <= {edges.version for edges in old.config.edges}:
            self.kept += _extended_relations(old, config)
        if refresh:
            self._check_stores(old, rows)
            self.kept += old.setup.seeds, old.writer.contents.input_ids, old.writer.contents.labels
            self.fits_beside = not self._updates and _fits_beside(old, config)
        else:
            pairs = zip(old.graph.relations, old.config.edges, strict=True)
            self.kept += (relation for relation, edges in pairs if edges.version in versions)
            self.kept += old.reusable_stores(config.attributes)
            self.graph = old.graph if config.edges is old.config.edges else None

    def _check_stores(self, old: Engine, rows: Rows | None) -> None:
        """Keep the copies that still equal their attributes, and plan updates of some rows."""
        device = self._config.device
        earlier = {attribute.name: (attribute, store) for attribute, store in old.stores.items()}
        unedited = {id(attribute.value) for attribute in old.stores}
        unedited -= {id(attribute.value) for attribute in old.edited_attributes()}
        for type_index, attributes in enumerate(self._config.kept_attributes()):
            for attribute in attributes.values():
                ids = rows.get(type_index) if rows and attribute.is_by_id else None
                if rows is None or type_index in rows or id(attribute.value) not in unedited:
                    invalidate_edited(attribute, device, ids)
                self.kept += attribute.stores(device)
                if ids is not None and attribute.name in earlier:
                    self._plan_update(attribute, *earlier[attribute.name], ids)

    def check_edges(self) -> None:
        """Raise now the errors that the engine would find in the edges."""
        config = self._config
        for edges in config.edge_lists():
            places = config.device, CPU
            if not any(edges.ready(config.shape, device) for device in places):
                append.check_ends(edges)

    def upload_rows(self) -> None:
        """Write the edited rows: in place, if the old engine is gone and nobody has its copy."""
        backend = backend_for(self._config.device)
        while self._updates:
            # Without memory for a second copy, the memory plan decides as for a new attribute.
            with contextlib.suppress(torch.OutOfMemoryError), torch.inference_mode(False):
                self.kept.append(self._updates.pop().apply(backend, self._config.progress))

    def _plan_update(self, attribute: Attribute, was: Attribute, store: Store, ids: Tensor) -> None:
        device = self._config.device
        if was.rows is None or attribute.is_placed(device):
            return
        if RowUpdate.suits(attribute, store, was.rows, device):
            self._updates.append(RowUpdate(attribute, store, was.rows, ids))
        if isinstance(store.keep, tuple):
            self.kept.append(store.keep)  # its pin, so that the pages stay locked


def with_old_tensors(seeds: Seeds, old: Seeds) -> Seeds:
    """Return `seeds` with `old`'s tensors wherever they are equal, to reuse their uploads."""
    listed = [name for name in ("input_ids", "labels") if getattr(seeds, name) is not None]
    known = [*old.tensors(), *old.per_input(), *(getattr(old, name, None) for name in listed)]

    def find(tensor: Tensor, _: object = None) -> Tensor:
        alike = (other for other in known if other is not None and other.device == tensor.device)
        return next((other for other in alike if same_bits(other, tensor)), tensor)

    others = {name: find(getattr(seeds, name)) for name in listed}
    return dataclasses.replace(seeds.to(CPU, find), **others)  # type: ignore[arg-type]


def _extended_relations(old: Engine, config: SamplerConfig) -> list[Relation]:
    """Return the config's relations that exist, or follow from `old`'s by appending edges."""
    found, shape = [], config.shape
    spare = math.inf if config.budget is None else old.memory_plan.placement.spare
    pairs = zip(old.graph.relations, old.config.edges, config.edge_lists(), strict=False)
    for relation, was, edges in pairs:
        own, size = edges.ready(shape, relation.offsets.device), edges.size(shape)
        free = relation.offsets.is_cpu or edges.num_edges == was.num_edges
        if not own and not free:
            spare -= size
        if not own and (free or spare >= 0):
            with contextlib.suppress(torch.OutOfMemoryError):  # the memory plan will find a way
                own = append.extended(relation, was, edges, shape)
        found.append(own)
    return [relation for relation in found if relation]


def _fits_beside(old: Engine, config: SamplerConfig) -> bool:
    """Return whether the new engine is placed as well beside the old one as it would be alone."""
    if old.backend.device.type == "cpu":
        return True
    if config.budget is not None or old.graph.shape.ends != config.shape.ends:
        return False
    free_workspaces()
    same_steps = old.config.plan == config.plan
    try:
        return (
            same_steps
            and not MemoryPlanner(config).plan(old.memory_plan.batch).placement.stepped_down
        )
    except (torch.OutOfMemoryError, OverflowError):
        return False
