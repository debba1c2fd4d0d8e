"""The engine: a request's graph and attributes in place on its device, ready to make batches."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gpusample.backends.protocol import Setup, Workspace
from gpusample.backends.select import backend_for
from gpusample.core import tuning
from gpusample.core.capacity import Capacity
from gpusample.core.graph import Graph
from gpusample.core.seeds import Group, LinkSeeds, Run
from gpusample.engine import carry, padding, prefetch
from gpusample.engine.footprint import plan_footprint
from gpusample.engine.late import LateReader, Rewrite
from gpusample.engine.request import Request
from gpusample.engine.schedule import Epoch
from gpusample.engine.writer import Batch, BatchWriter, Contents
from gpusample.features.attributes import Attribute
from gpusample.features.stores import DirectStore, Store, StoreMaker
from gpusample.graph.relations import out_degrees, pinned_relation, relation_on
from gpusample.memory.placement import out_of_memory
from gpusample.memory.sharing import moved


class Engine:
    """Makes the batches of one request: `batch` a single one, and a `Cursor` those of an epoch.

        engine = Engine(request)
        for batch in Cursor(engine, engine.begin(0)):
            n_id, x = batch.parts[0]["n_id"], batch.attributes[0]["x"]

    A request never changes. A new engine finds the CSR and the stores of any other that is alive.
    """

    def __init__(self, request: Request, old: Graph | None = None) -> None:
        """`old` is an earlier engine's graph, which is kept even if the user's has been edited."""
        self.request, self.backend = request, backend_for(request.resources.choice.device)
        self._calls: Workspace | None = None
        self._foreseen: dict[int, Epoch] = {}
        self._lock = threading.Lock()
        device = self.backend.device
        if device.type == "cuda":
            carry.free_all()  # or the plan would count that memory as taken
        self.footprint = plan_footprint(request)
        self.group = self.footprint.placement.group  # batches that are sampled together

        with self.explaining("to set up", self.footprint.resident_bytes):
            self.graph = self._place_graph(old)
            parts = request.kept_attributes()
            self.stores = {
                a: self._place(a, n) for n, part in enumerate(parts) for a in part.values()
            }
            plan = request.plan(self.footprint.placement.exact)
            seeds = request.seeds.to(device, moved)
            capacity = Capacity.of(self.graph.shape, plan, seeds, request.planned_size)
            self.setup = Setup(self.graph, plan, seeds, capacity)
            contents, late = self._divide(parts)
            if device.type == "cuda":  # from here on, any stream may read all of it
                torch.cuda.current_stream(device).synchronize()
            contents = contents._replace(padding=self._padding())
        self.writer = BatchWriter(self.backend, self.setup, contents)
        self.complete = LateReader(request, late)
        self._watched = [
            (a, a.value._version)
            for a in self.stores
            if a.rows is not None and isinstance(a.value, Tensor) and not a.value.is_inference()
        ]

    def batch(self, run: Run, rewrite: Rewrite | None = None) -> Batch:
        """The one batch of `run`."""
        with self._lock:
            self._calls = self._calls or self.writer.new_workspace()
            written = prefetch.make_one(self.writer, self._calls, Group(run, 0, 1))
        return self.complete(written, rewrite, -1, -1)

    def begin(self, number: int) -> Epoch:
        """A new epoch, which the one before may have shuffled already."""
        return self._foreseen.pop(number, None) or self.request.schedule.begin(number)

    def groups(self, epoch: Epoch) -> Iterator[Group]:
        """The rest of an epoch, cut into the batches that are sampled together."""
        return prefetch.groups(epoch.remaining(), self.group)

    def written(self, epoch: Epoch) -> prefetch.Batches:
        """The rest of an epoch, made ahead and not yet complete."""
        wanted, ahead = self.groups(epoch), self.request.resources.prefetch
        if self.backend.device.type == "cpu":
            threads = tuning.cpu_threads()
            ahead = threads + 1 if ahead is None else ahead
            return prefetch.on_threads(self.writer, wanted, ahead, threads)
        placement = self.footprint.placement
        crowded = placement.stepped_down or placement.exact or self.group < placement.group
        foresee = None if crowded else functools.partial(self._foresee, epoch.number + 1)
        batches = prefetch.on_streams(self.writer, wanted, ahead != 0, foresee)
        if any(store.job.remote for store in self.writer.stores):
            depth = prefetch.HOST_DEPTH if ahead is None else min(ahead, prefetch.HOST_DEPTH)
            return prefetch.across_bus(batches, self.backend.bus, depth)  # type: ignore[attr-defined]
        return batches

    def edited(self) -> list[Attribute]:
        """The attributes that torch has edited in place since they were read."""
        return [a for a, version in self._watched if a.value._version != version]

    def reusable(self, attributes: Sequence[dict[str, Attribute]]) -> list[Store]:
        """The stores to hold on to while an engine with other attributes is made."""
        wanted = {id(a.value) for part in attributes for a in part.values()}
        return [s for a, s in self.stores.items() if id(a.value) in wanted and a.is_current()]

    @contextlib.contextmanager
    def explaining(self, situation: str, resident: int = 0) -> Iterator[None]:
        """Replaces torch's out-of-memory error by one that says what is needed and what to do."""
        try:
            yield
        except torch.OutOfMemoryError as error:
            if self.backend.device.type == "cpu":
                raise
            placement = self.footprint.placement
            needed = resident + placement.workspace // placement.group + placement.batches
            raise out_of_memory(self.backend.device, None, needed, situation) from error

    def _foresee(self, number: int) -> Group | None:
        """The first group of an epoch that has not begun, if the seed settles it."""
        if not self.request.schedule.is_foreseeable:
            return None
        epoch = self.begin(number)
        first = next(self.groups(epoch), None)
        self._foreseen = {number: epoch}
        return first

    def _place_graph(self, old: Graph | None) -> Graph:
        shape, progress = self.request.shape, self.request.resources.progress
        pinned, via_host = self.footprint.graph_on_host, self.footprint.placement.via_host
        on_host, relations = pinned or self.backend.device.type == "cpu", []
        for number, edges in enumerate(self.request.edge_lists()):
            kept = old and old.relations[number]
            has_ids = kept and (kept.edge_ids is not None or not edges.edge_ids)
            if kept and has_ids and kept.offsets.is_cpu == on_host:
                relations.append(kept)
            elif pinned:
                relations.append(pinned_relation(self.backend, edges, shape, progress))
            else:
                relations.append(relation_on(self.backend, edges, shape, progress, via_host))
        degrees = tuple(relation.max_degree for relation in relations)
        return Graph(dataclasses.replace(shape, max_degrees=degrees), tuple(relations))

    def _place(self, attribute: Attribute, part: int) -> Store:
        def heat() -> Tensor:
            pairs = zip(self.graph.relations, self.graph.shape.ends, strict=True)
            leaving = [relation for relation, (source, _) in pairs if source == part]
            return out_degrees(leaving, self.graph.shape.num_nodes[part])

        progress = self.request.resources.progress
        if isinstance(attribute.value, StoreMaker):
            return attribute.opened(self.backend, heat)
        if (cached := self.footprint.cached_rows(attribute)) is None:
            return attribute.on_device(self.backend, progress)
        return attribute.on_host(self.backend, cached, heat, progress)

    def _divide(self, parts: list[dict[str, Attribute]]) -> tuple[Contents, list[dict[str, Store]]]:
        """What the writer gathers, and by part the stores that are left to be read late."""
        request, seeds = self.request, self.request.seeds
        direct: list[dict[str, DirectStore]] = [{} for _ in parts]
        late: list[dict[str, Store]] = [{} for _ in parts]
        for part, attributes in enumerate(parts):
            for key, attribute in attributes.items():
                store = self.stores[attribute]
                if isinstance(store, DirectStore) and not request.rewritten:
                    direct[part][key] = store
                else:
                    late[part][key] = store
        by_relation = zip(request.kept_edge_ids, late[len(request.shape.num_nodes) :], strict=True)
        edge_ids = [kept and (request.edge_ids or bool(stores)) for kept, stores in by_relation]
        input_ids = self._by_position("input_id", seeds.input_ids)
        labels = self._by_position(
            "edge_label", seeds.labels if isinstance(seeds, LinkSeeds) else None
        )
        return Contents(request.id_dtype, direct, edge_ids, input_ids, labels, None), late

    def _by_position(self, name: str, value: Tensor | None) -> DirectStore | None:
        if value is None:
            return None
        store = Attribute.of(name, value).on_device(self.backend, self.request.resources.progress)
        assert isinstance(store, DirectStore)
        return store

    def _padding(self) -> padding.Padding | None:
        capacities, shape, by_hop = self.request.pad, self.graph.shape, self.setup.plan.keeps_hops
        if capacities is False:
            return None
        size = self.request.planned_size
        if capacities is True:
            trials, workspace = [], self.backend.workspace(self.setup, ())
            run = self.request.schedule.trials(size, padding.TRIALS)
            for group in prefetch.groups([(run, 0)], self.group):
                sampled = workspace.sample(group)
                trials += [sampled.subgraph(b).ends for b in range(group.start, group.stop)]
                sampled.release()
            capacities = padding.capacities_from(trials, shape, by_hop)
        return padding.Padding(capacities, size, shape, by_hop)
