"""The engine, which keeps a config's graph and attributes on its device, and its epochs."""

import functools
import os
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Generic, NoReturn, TypeVar

import torch
from torch import Tensor

from gpusample.backends.protocol import Workspace
from gpusample.backends.select import backend_for
from gpusample.core import tuning
from gpusample.core.graph import Graph
from gpusample.core.reporting import BATCH, ranged, warn_once
from gpusample.core.seeds import BatchGroup, BatchList
from gpusample.engine import prefetch
from gpusample.engine.config import Fingerprint, SamplerConfig
from gpusample.engine.fetcher import FeatureFetcher, Rewrite, fetched_ahead, is_deferred
from gpusample.engine.memory_plan import MemoryPlanner, plan_and_upload
from gpusample.engine.prefetch import (
    Batches,
    RequestSampler,
    free_workspaces,
    retry_without_workspaces,
)
from gpusample.engine.schedule import Epoch
from gpusample.engine.writer import Batch, BatchContents, BatchWriter
from gpusample.storage.attributes import Attribute, Role
from gpusample.storage.relations import out_degrees
from gpusample.storage.stores import DenseStore, Store, StoreMaker, await_host_reads, lend
from gpusample.storage.update import invalidate_edited

T = TypeVar("T")
B = TypeVar("B")


class Engine:
    """A config's graph and attributes on its device, which give single batches and epochs.

        engine = Engine(config)
        for batch in EpochIterator(engine, engine.begin(0)):
            n_id, x = batch.sampled[0]["n_id"], batch.attributes[0]["x"]

    A config never changes. A new engine finds the CSR and the stores of any other that is alive.
    """

    def __init__(
        self, config: SamplerConfig, old: Graph | None = None, current: Collection[object] = ()
    ) -> None:
        """Plan the memory, and put the graph and the attributes in place.

        `old` is an earlier engine's graph, which is kept even if the user's has been edited.
        Another engine's store is compared with the user's value first, unless it is in `current`.
        """
        self.config, self.backend = config, backend_for(config.device)
        self._workspace: Workspace | None = None  # for single batches
        self._prefetched_epochs: dict[int, Epoch] = {}
        self._lock = threading.Lock()
        device = self.backend.device
        if device.type == "cuda":
            free_workspaces()  # or the plan would count that memory as taken
        by_type = config.kept_attributes()
        attributes = [attribute for of_type in by_type for attribute in of_type.values()]
        watches = [(attribute, attribute.watch(device)) for attribute in attributes]
        self._watches = [(attribute, watch) for attribute, watch in watches if watch]
        for attribute in attributes:
            invalidate_edited(attribute, device, current=current)
        self._planner = MemoryPlanner(config)
        self.setup, self.memory_plan, padding = plan_and_upload(
            config, self.backend, self._planner, old
        )
        self.graph, self.buffer_sizes = self.setup.graph, self.setup.buffer_sizes

        with self._planner.explaining(self.memory_plan, "to set up", resident=True):
            self.stores = {
                attribute: self._store(attribute, type_index)
                for type_index, of_type in enumerate(by_type)
                for attribute in of_type.values()
            }
            contents, on_yield = self._divide(by_type)
            if device.type == "cuda":  # from here on, any stream may read all of it
                torch.cuda.current_stream(device).synchronize()
        self.writer = BatchWriter(self.backend, self.setup, contents._replace(padding=padding))
        self._requests = RequestSampler(config, self.writer)
        self.fetch_features = FeatureFetcher(config, on_yield)
        self.fetches_ahead = bool(fetched_ahead(config, self.memory_plan.prefetch))

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        """The options and checksums that decide which batches come, as a saved state holds them."""
        return self.config.fingerprint(self.graph)

    def graph_version(self) -> object:
        """Return a value that changes with the nodes, edges, times, weights or input count."""
        hashes = [dict(relation.checksums) for relation in self.graph.relations]
        return self.config.shape, self.config.seeds.count, hashes

    def batch(self, batch_list: BatchList, rewrite: Rewrite | None = None) -> Batch:
        """Return the only batch of `batch_list`, with its attributes."""
        if batch_list.seeds:
            written = self._requests.batch(batch_list, gather=True)
        else:
            with self._lock:
                self._workspace = self._workspace or self.writer.new_workspace()
                written = prefetch.make_one(
                    self.writer, self._workspace, BatchGroup(batch_list, 0, 1)
                )
        await_host_reads(self.writer.stores, self.backend.device)
        return self.fetch_features(written, rewrite, batch_list, -1, -1)

    def ids(self, batch_list: BatchList) -> Batch:
        """Return the only batch of a request, with all its ids and no attribute."""
        return self._requests.batch(batch_list, gather=False)

    def begin(self, number: int) -> Epoch:
        """Return a new epoch, which the one before may have shuffled already."""
        return self._prefetched_epochs.pop(number, None) or self.config.schedule.begin(number)

    def groups(self, epoch: Epoch) -> Iterator[BatchGroup]:
        """Yield the rest of an epoch, cut into the batches that are sampled together."""
        for batch_list, start in epoch.remaining():
            while start < len(batch_list):
                stop = min(start + self.buffer_sizes.group_size, len(batch_list))
                yield BatchGroup(batch_list, start, stop)
                start = stop

    def write_ahead(self, epoch: Epoch) -> prefetch.Batches:
        """Return the rest of an epoch's batches, sampled and written ahead.

        Each batch still needs `fetch_features`.
        """
        wanted, ahead = self.groups(epoch), self.memory_plan.prefetch
        if self.backend.device.type == "cpu":
            threads = tuning.cpu_threads()
            ahead = threads + 1 if ahead is None else ahead
            return prefetch.on_threads(self.writer, wanted, ahead, threads)
        placement = self.memory_plan.placement
        memory_is_tight = (
            placement.stepped_down or self.buffer_sizes.has_shrunk or self.config.known_max_edges
        )
        prefetch_next_epoch = (
            None if memory_is_tight else functools.partial(self._begin_next_epoch, epoch.number + 1)
        )
        batches = prefetch.on_streams(self.writer, wanted, ahead != 0, prefetch_next_epoch)
        # Ids that are to be sent ahead must not be written behind the model's kernels either.
        uva = any(store.job.uva for store in self.writer.stores)
        if uva or self.fetches_ahead:
            most = prefetch.HOST_DEPTH if uva else 0
            depth = most if ahead is None else min(ahead, most)
            lead = max(depth, 1) if self.fetches_ahead else depth
            pcie_stream = self.backend.pcie_stream  # type: ignore[attr-defined]
            return prefetch.across_pcie(batches, pcie_stream, depth, lead)
        return batches

    def edited_attributes(self) -> list[Attribute]:
        """Return the attributes that have been edited in place since they were read."""
        return [attribute for attribute, watch in self._watches if watch.is_edited()]

    def reusable_stores(self, attributes: Sequence[dict[str, Attribute]]) -> list[Store]:
        """Return the stores that an engine with these attributes will share, if kept alive."""
        wanted = {id(a.value) for of_type in attributes for a in of_type.values()}
        wanted -= {id(attribute.value) for attribute in self.edited_attributes()}
        return [s for a, s in self.stores.items() if id(a.value) in wanted and a.is_current()]

    def retry_on_oom(self, work: Callable[[], T], situation: str) -> T:
        """Call `work` again with a smaller workspace, for as long as it runs out of memory.

        If even the smallest does not help, later batches keep the one that they had.
        """
        buffer_sizes, device, before = self.buffer_sizes, self.backend.device, None
        while True:
            try:
                made = retry_without_workspaces(work)
                break
            except torch.OutOfMemoryError:
                before = before or vars(buffer_sizes).copy()
                if device.type == "cpu" or not buffer_sizes.shrink(
                    [s.rng_stream for s in self.setup.plan.steps]
                ):
                    vars(buffer_sizes).update(before)
                    with self._planner.explaining(self.memory_plan, situation):
                        raise
        if before:
            warn_once(
                f"{device} ran out of memory, so gpusample samples fewer batches at a time from "
                "now on. The batches are the same."
            )
        return made

    def _begin_next_epoch(self, number: int) -> BatchGroup | None:
        """Begin an epoch early and return its first batch group, if the seed determines it."""
        if not self.config.schedule.is_predictable:
            return None
        epoch = self.begin(number)
        first = next(self.groups(epoch), None)
        self._prefetched_epochs = {number: epoch}
        return first

    def _store(self, attribute: Attribute, type_index: int) -> Store:
        def hotness() -> Tensor:
            pairs = zip(self.graph.relations, self.graph.shape.ends, strict=True)
            leaving = [relation for relation, (source, _) in pairs if source == type_index]
            return out_degrees(leaving, self.graph.shape.num_nodes[type_index])

        progress = self.config.progress
        if isinstance(attribute.value, StoreMaker):
            return attribute.opened(self.backend, hotness)
        if (cached := self.memory_plan.cached_rows(attribute)) is None:
            return attribute.on_device(self.backend, progress)
        return attribute.on_host(self.backend, cached, hotness, progress)

    def _divide(
        self, by_type: list[dict[str, Attribute]]
    ) -> tuple[BatchContents, list[dict[str, Store]]]:
        """Return what the writer gathers, and by type the stores that are read on yield."""
        config, seeds = self.config, self.config.seeds
        fused: list[dict[str, DenseStore]] = [{} for _ in by_type]
        on_yield: list[dict[str, Store]] = [{} for _ in by_type]
        roles = (Role.ROWS, Role.COLUMN) if config.pad is False else (Role.ROWS,)
        for type_index, attributes in enumerate(by_type):
            for key, attribute in attributes.items():
                store = self.stores[attribute]
                is_postponed = config.rewritten or is_deferred(config, type_index, key, store)
                if isinstance(store, DenseStore) and attribute.role in roles and not is_postponed:
                    fused[type_index][key] = store
                else:
                    on_yield[type_index][key] = store
        by_relation = zip(
            config.kept_edge_ids, on_yield[len(config.shape.num_nodes) :], strict=True
        )
        edge_ids = [kept and (config.edge_ids or bool(stores)) for kept, stores in by_relation]
        input_ids = self._by_position("input_id", seeds.input_ids)
        labels = self._by_position("edge_label", seeds.labels)
        contents = BatchContents(
            config.id_dtype, fused, edge_ids, input_ids, labels, None, config.edges_reversed
        )
        return contents, on_yield

    def _by_position(self, name: str, value: Tensor | None) -> DenseStore | None:
        if value is None:
            return None
        store = Attribute.of(name, value).on_device(self.backend, self.config.progress)
        assert isinstance(store, DenseStore)
        return store


def _identity(batch: Batch) -> Any:
    return batch


class EpochIterator(Generic[B]):
    """An iterator over the rest of an epoch, which counts in `epoch` the batches that it yields.

    After an error, the next `next` starts again from the batch that failed.
    """

    def __init__(
        self,
        engine: Engine,
        epoch: Epoch,
        convert: Callable[[Batch], B] = _identity,
        rewrite: Rewrite | None = None,
    ) -> None:
        """Prepare to iterate over `epoch` from its next batch.

        A batch passes `rewrite` before the attributes that are read on yield, and `convert` after.
        """
        self.engine, self.epoch, self._convert, self._rewrite = engine, epoch, convert, rewrite
        self._written: Batches | None = None
        self._coming: list[Batch | Exception | None] = []  # taken from `_written` before its turn
        self._next = epoch.batch  # the batch that `_take` gives next
        self._process = os.getpid()

    def on_engine(self, engine: Engine) -> "EpochIterator[B]":
        """Return an iterator over the rest of the same epoch, from another engine."""
        return type(self)(engine, self.epoch, self._convert, self._rewrite)

    def __iter__(self) -> "EpochIterator[B]":
        return self

    @property
    def is_over(self) -> bool:
        return self.epoch.batch == self.epoch.length

    def __next__(self) -> B:
        made = self.make()
        self.epoch.batch += 1
        return made

    def make(self) -> B:
        """Return the epoch's next batch without counting it.

        Until the batch is counted, each call makes the same one again.
        """
        if self.is_over:
            raise StopIteration
        if self._process != os.getpid():  # a fork copies no threads
            self._process, self._written, self._coming = os.getpid(), None, []
        if self._next != self.epoch.batch:
            self.close()
        return self.engine.retry_on_oom(ranged(BATCH, self._make), "to go on with the epoch")

    def close(self) -> None:
        """End the work ahead, and drop what it has made. The next `next` begins it again."""
        written, self._written, self._coming = self._written, None, []
        if written is not None:
            written.close()

    def _count_own(self, batch: Batch, repeats: int) -> None:
        """Note how many of a sharded batch's inputs no other rank has.

        The last `repeats` inputs, which come at the epoch's end, only even out the ranks.
        """
        seeds = self.engine.config.seeds
        if not seeds.are_mixed:
            batch.inputs["num_own_inputs"] = batch.size - repeats
            return
        order = self.epoch.batch_lists[-1].order
        repeated = seeds.list_of(order[len(order) - repeats :]).tolist()
        for list_index, fields in enumerate(batch.seed_lists):
            fields["num_own_inputs"] = fields["batch_size"] - repeated.count(list_index)

    def _take(self, written: Batches) -> Batch | None:
        if not self._coming:
            return next(written, None)
        if isinstance(self._coming[0], Exception):
            raise self._coming.pop()  # type: ignore[misc]
        if batch := self._coming[0]:
            lend(*batch.outputs)  # the current stream may be another by now
        self._coming = []
        return batch

    def _peek(self, written: Batches) -> Batch | None:
        """Return the next batch, if there is one. An error in making it is kept for its turn."""
        try:
            batch = next(written, None)
            self._coming = [batch]
        except Exception as error:
            self._coming, batch = [error], None
        return batch

    def _make(self) -> B:
        """Take the next written batch, add its remaining attributes, and convert it."""
        engine, epoch, schedule = self.engine, self.epoch, self.engine.config.schedule
        if self._written is None:
            self._written = engine.write_ahead(epoch)
        try:
            self._next = epoch.batch + 1
            batch = self._take(self._written)
            if batch is not None:
                if schedule.shard:
                    self._count_own(batch, schedule.repeats(epoch.batch, batch.size))
                place = epoch.current_batch_list(), epoch.number, epoch.batch
                coming = self._peek(self._written) if engine.fetches_ahead else None
                made = self._convert(engine.fetch_features(batch, self._rewrite, *place, coming))
        except BaseException:
            self.close()
            raise
        if batch is None or self._next == epoch.length:  # the caller may never ask again
            self.close()
        if batch is None:
            self._end()
        return made

    def _end(self) -> NoReturn:
        """End an epoch that has no more batches, unless an error has stopped its sampler."""
        self.epoch.check_end()
        self.epoch.length = self.epoch.batch
        raise StopIteration
