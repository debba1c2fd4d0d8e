"""Batches of seeds that come with their run, from the graph and the stores of an engine."""

import dataclasses
import functools
import threading
from collections.abc import Hashable

from gpusample.backends.protocol import Setup, Workspace
from gpusample.core.capacity import Capacity
from gpusample.core.seeds import Group, Run, Seeds
from gpusample.engine import prefetch
from gpusample.engine.request import SamplerConfig
from gpusample.engine.writer import Batch, BatchWriter
from gpusample.memory.sharing import moved

_MOST_FORMS = 256


class BroughtSeeds:
    """A writer for each form of seeds that runs have brought, and the workspace that they share.

    Threads take turns. Nothing is padded, since the engine's capacities are for its own seeds.
    """

    def __init__(self, config: SamplerConfig, own: BatchWriter) -> None:
        """`own` is the writer of the engine's own seeds."""
        self._config, self._own = config, own
        self._writers: dict[Hashable, tuple[BatchWriter, Workspace]] = {}
        self._pools: dict[Hashable, Seeds] = {}  # the latest, which keeps them for the next run
        self._workspaces: dict[tuple[int, ...], tuple[Setup, Workspace]] = {}  # by exclusions
        self._lock = threading.Lock()

    def batch(self, run: Run, gather: bool) -> Batch:
        """The one batch of `run`, with ids alone unless `gather`."""
        assert run.seeds
        seeds, form = run.seeds, (run.seeds.form(), gather)
        with self._lock:
            if len(self._writers) > _MOST_FORMS:
                self._writers, self._pools = {}, {}
            if any(side.pool for side in seeds.sides):
                move = functools.partial(moved, device=self._own.backend.device)
                seeds = self._pools[form] = seeds.with_pools(move)
                run = dataclasses.replace(run, seeds=seeds)
            if (ready := self._writers.get(form)) is None:
                setup, workspace = self._workspace(seeds)
                writer = self._writer(dataclasses.replace(setup, seeds=seeds), gather)
                ready = self._writers[form] = writer, workspace
            return prefetch.make_one(*ready, Group(run, 0, 1))

    def _workspace(self, seeds: Seeds) -> tuple[Setup, Workspace]:
        """The edges that seeds exclude are all that a plan knows of them."""
        own, config = self._own, self._config
        key = tuple(map(seeds.exclusion, range(len(config.edges))))
        if key not in self._workspaces:
            plan, limits = dataclasses.replace(config, seeds=seeds).plan, own.setup.room.limits
            capacity = Capacity(own.setup.graph.shape, plan, own.setup.capacity.seeds, limits)
            plan.run(capacity)
            setup = dataclasses.replace(own.setup, plan=plan, capacity=capacity)
            reads = [tensor for store in own.stores for tensor in store.tensors]
            self._workspaces[key] = setup, own.backend.workspace(setup, reads)
        return self._workspaces[key]

    def _writer(self, setup: Setup, gather: bool) -> BatchWriter:
        contents = self._own.contents._replace(input_ids=None, labels=None, padding=None)
        if not gather:
            edge_ids = list(self._config.kept_edge_ids)
            contents = contents._replace(stores=[{} for _ in contents.stores], edge_ids=edge_ids)
        return BatchWriter(self._own.backend, setup, contents)
