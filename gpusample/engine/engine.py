"""A loader's graph, attributes and plan, in place on its device and ready to make batches."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gpusample.adapter.batches import Assembler
from gpusample.adapter.capacities import read_capacities
from gpusample.adapter.fanouts import Fanouts
from gpusample.adapter.levels import Levels
from gpusample.adapter.options import make_plan
from gpusample.backends.protocol import Task, Workspace
from gpusample.backends.select import backend_for
from gpusample.core import tuning
from gpusample.core.graph import Graph
from gpusample.core.plan import Plan
from gpusample.core.reporting import warn_once
from gpusample.core.seeds import Group, Run
from gpusample.engine import carry, padding, prefetch
from gpusample.engine.finish import Draft, Finisher
from gpusample.engine.footprint import plan_memory
from gpusample.engine.hops import dry_run, sample
from gpusample.engine.report import step_down_message
from gpusample.engine.schedule import Epoch
from gpusample.features.attributes import Attribute
from gpusample.features.stores import DirectStore, RowSource, Store
from gpusample.graph.relations import EdgeList, out_degrees, pinned_relation, relation_on
from gpusample.loaders.settings import Settings
from gpusample.memory.placement import out_of_memory


class Engine:
    """Made anew whenever the fanouts or the attributes change.

    What has not changed is found again through `storage.sharing`, provided that the caller still
    holds the old engine's part of it.
    """

    def __init__(
        self,
        settings: Settings,
        fanouts: Fanouts,
        levels: Levels,
        rewritten: bool,
        old: Graph | None,
    ) -> None:
        """With `rewritten`, a transform may change the ids, so nothing is gathered ahead."""
        self.settings, self.fanouts = settings, fanouts
        self.backend = backend_for(settings.choice.device)
        self._calls: Workspace | None = None
        self._foreseen: dict[int, Epoch] = {}
        self._lock = threading.Lock()
        options, device = settings.options, self.backend.device
        edge_ids = [
            (options.edge_ids or bool(attributes)) and not options.loses_edge_ids(relation)
            for relation, attributes in enumerate(levels.edges)
        ]
        edges = [
            dataclasses.replace(e, edge_ids=ids)
            for e, ids in zip(options.edges, edge_ids, strict=True)
        ]
        plan = make_plan(settings.structure, options, fanouts, edge_ids, settings.inputs.exclude)
        if device.type == "cuda":
            carry.free_all()  # or the plan would count that memory as taken
        self.memory = plan_memory(settings, plan, edges, levels)
        placement = self.memory.placement
        self.group = placement.group

        with self.explaining("to set up", self.memory.resident_bytes):
            self.graph = self._place_graph(edges, old)
            parts = (*levels.nodes, *levels.edges)
            self.stores = {
                a: self._place(a, n) for n, part in enumerate(parts) for a in part.values()
            }
            stores = [{key: self.stores[a] for key, a in part.items()} for part in parts]
            direct = [
                {key: s for key, s in part.items() if isinstance(s, DirectStore) and not rewritten}
                for part in stores
            ]
            self.late = [
                {key: store for key, store in part.items() if key not in gathered}
                for part, gathered in zip(stores, direct, strict=True)
            ]
            self.finisher = self._finisher(
                dataclasses.replace(plan, exact=placement.exact), direct, edge_ids
            )
            if device.type == "cuda":  # from here on, any stream may read all of it
                torch.cuda.current_stream(device).synchronize()
            if settings.pad is not False:
                self.finisher = dataclasses.replace(self.finisher, padding=self._padding())
        self._watched = [
            (a, a.value._version)
            for a in self.stores
            if a.rows is not None and isinstance(a.value, Tensor) and not a.value.is_inference()
        ]
        if placement.stepped_down:
            warn_once(step_down_message(self.memory, device))

    def edited(self) -> list[Attribute]:
        """The attributes that torch has edited in place since they were read."""
        return [a for a, version in self._watched if a.value._version != version]

    @contextlib.contextmanager
    def explaining(self, situation: str, resident: int = 0) -> Iterator[None]:
        """Replaces torch's out-of-memory error by one that says what is needed and what to do."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            if self.backend.device.type == "cpu":
                raise
            placement = self.memory.placement
            needed = resident + placement.workspace // placement.group + placement.batches
            raise out_of_memory(self.backend.device, None, needed, situation) from error

    def _finisher(
        self, plan: Plan, direct: list[dict[str, DirectStore]], edge_ids: list[bool]
    ) -> Finisher:
        settings, inputs = self.settings, self.settings.inputs
        seeds, types = inputs.seeds.to(self.backend.device), len(settings.structure.node_types)
        capacity = dry_run(self.graph.shape, plan, seeds, settings.planned_size)
        return Finisher(
            self.backend,
            Task(self.graph, plan, seeds, capacity),
            settings.structure.dtype,
            direct[:types],
            direct[types:],
            edge_ids=[
                ids and (settings.options.edge_ids or bool(late))
                for ids, late in zip(edge_ids, self.late[types:], strict=True)
            ],
            input_ids=self._by_position("input_id", inputs.input_ids),
            labels=self._by_position("edge_label", inputs.labels),
            reports_times=inputs.reports_times,
            padding=None,
        )

    def _place_graph(self, edges: list[EdgeList], old: Graph | None) -> Graph:
        shape, progress, placement = (
            self.settings.structure.shape,
            self.settings.progress,
            self.memory.placement,
        )
        on_host = self.memory.graph_on_host or self.backend.device.type == "cpu"
        relations = []
        for number, edge_set in enumerate(edges):
            kept = old and old.relations[number]
            if (
                kept
                and kept.offsets.is_cpu == on_host
                and (kept.edge_ids is not None or not edge_set.edge_ids)
            ):
                relations.append(kept)  # even if edge_index has been edited since
            elif self.memory.graph_on_host:
                relations.append(pinned_relation(self.backend, edge_set, shape, progress))
            else:
                relations.append(
                    relation_on(self.backend, edge_set, shape, progress, placement.via_host)
                )
        degrees = tuple(relation.max_degree for relation in relations)
        return Graph(dataclasses.replace(shape, max_degrees=degrees), tuple(relations))

    def _place(self, attribute: Attribute, part: int) -> Store:
        def heat() -> Tensor:
            shape = self.graph.shape
            leaving = [
                r
                for r, ends in zip(self.graph.relations, shape.ends, strict=True)
                if ends[0] == part
            ]
            return out_degrees(leaving, shape.num_nodes[part])

        if isinstance(attribute.value, RowSource):
            return attribute.opened(self.backend, heat)
        if (cached := self.memory.cached_rows(attribute)) is None:
            return attribute.on_device(self.backend, self.settings.progress)
        return attribute.on_host(self.backend, cached, heat, self.settings.progress)

    def _by_position(self, name: str, value: Tensor | None) -> DirectStore | None:
        if value is None:
            return None
        store = Attribute.of(name, value).on_device(self.backend, self.settings.progress)
        assert isinstance(store, DirectStore)
        return store

    def _padding(self) -> padding.Padding:
        settings, task = self.settings, self.finisher.task
        levels, size = padding.count_levels(task.plan), settings.batch_size
        assert size
        if settings.pad is True:
            trials, workspace = [], prefetch.new_workspace(self.finisher)
            for group in prefetch.groups(
                [(settings.schedule.trials(size, padding.TRIALS), 0)], self.group
            ):
                sampled = sample(workspace, task.plan, group)
                batches = range(group.start, group.stop)
                trials += [padding.level_sizes(sampled.subgraph(b), task.plan) for b in batches]
                sampled.release()
            capacities = padding.capacities_from(trials, task.graph.shape)
        else:
            capacities = read_capacities(settings.pad, settings.structure, levels)
        return padding.Padding(capacities, min(size, task.seeds.count), task.graph.shape, task.plan)

    def reusable(self, levels: Levels) -> tuple[Graph, list[Store]]:
        """What to hold on to while an engine for `levels` is made."""
        wanted = {id(a.value) for part in (*levels.nodes, *levels.edges) for a in part.values()}
        return self.graph, [
            store
            for attribute, store in self.stores.items()
            if id(attribute.value) in wanted and attribute.is_current()
        ]

    def assembler(self, levels: Levels, rewrite: Callable[[Any], Any] | None) -> Assembler:
        settings = self.settings
        return Assembler(
            settings.structure,
            levels,
            settings.inputs,
            self.late,
            settings.options.edge_ids,
            rewrite,
        )

    def begin(self, number: int) -> Epoch:
        """A new epoch, which the one before may have shuffled already."""
        return self._foreseen.pop(number, None) or self.settings.schedule.begin(number)

    def _foresee(self, number: int) -> Group | None:
        """The first group of an epoch that has not begun, if the seed settles it."""
        if not self.settings.schedule.is_foreseeable:
            return None
        epoch = self.begin(number)
        first = next(prefetch.groups(epoch.remaining(), self.group), None)
        self._foreseen = {number: epoch}
        return first

    def drafts(self, epoch: Epoch) -> prefetch.Drafts:
        """The rest of an epoch."""
        wanted, ahead = prefetch.groups(epoch.remaining(), self.group), self.settings.prefetch
        if self.backend.device.type == "cpu":
            threads = tuning.cpu_threads()
            return prefetch.on_threads(
                self.finisher, wanted, threads + 1 if ahead is None else ahead, threads
            )
        placement = self.memory.placement
        crowded = placement.stepped_down or self.group < placement.group
        foresee = None if crowded else functools.partial(self._foresee, epoch.number + 1)
        drafts = prefetch.on_streams(self.finisher, wanted, ahead != 0, foresee)
        if any(store.tensor.is_cpu for store in self.finisher.stores()):
            depth = prefetch.HOST_DEPTH if ahead is None else min(ahead, prefetch.HOST_DEPTH)
            return prefetch.across_bus(drafts, self.backend.bus, depth)  # type: ignore[attr-defined]
        return drafts

    def draft(self, run: Run) -> Draft:
        """The one batch of `run`."""
        with self._lock:
            self._calls = self._calls or prefetch.new_workspace(self.finisher)
            return prefetch.make_one(self.finisher, self._calls, Group(run, 0, 1))
