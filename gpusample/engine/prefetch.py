"""Samples and writes batches: one on request, or ahead on the CPU's threads or a GPU's streams.

The functions that work ahead are generators. Closing or dropping one stops its work and waits for
what is under way, except for what it has left to the next epoch.

An epoch on a GPU leaves its workspace in a cache for the next one. Only the loaders that came to an
epoch's last batch group most recently have one cached, however many are alive.
"""

import contextlib
import dataclasses
import functools
import operator
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

import torch

from gpusample.backends.gpus import on_stream
from gpusample.backends.protocol import Sampled, Setup, Workspace, cancel_on
from gpusample.core import tuning
from gpusample.core.capacity import Capacity
from gpusample.core.reporting import GATHER, SAMPLE, WAIT, ranged
from gpusample.core.seeds import BatchGroup, BatchList, Seeds
from gpusample.engine.config import SamplerConfig
from gpusample.engine.writer import Batch, BatchWriter
from gpusample.storage.sharing import moved

T = TypeVar("T")
_caches: "weakref.WeakKeyDictionary[BatchWriter, _WorkspaceCache]" = weakref.WeakKeyDictionary()
_lock = threading.Lock()
Batches = Generator[Batch, None, None]
_SIZE = operator.attrgetter("nbytes")
HOST_DEPTH = 2  # batches gathered ahead when attributes cross PCIe
_MOST_FORMS = 256  # of seeds, for which a RequestSampler keeps writers
_inherited: "list[_WorkspaceCache]" = []  # in a forked child, the parent's caches


def make_one(writer: BatchWriter, workspace: Workspace, group: BatchGroup) -> Batch:
    """Sample and write the first batch of `group`, on the caller's thread."""
    sampled = ranged(SAMPLE, workspace.sample)(group)
    try:
        return ranged(GATHER, writer)(sampled.subgraph(group.start))
    finally:
        sampled.release()


class RequestSampler:
    """Samples requests, which have their own seeds, with one writer for each form of seeds.

    The writers share workspaces, and threads take turns. Nothing is padded, since the engine's
    capacities are for its own seeds.
    """

    def __init__(self, config: SamplerConfig, own: BatchWriter) -> None:
        """Start with no writers. `own` is the writer of the engine's own seeds."""
        self._config, self._own = config, own
        self._writers: dict[Hashable, tuple[BatchWriter, Workspace]] = {}
        self._pools: dict[Hashable, Seeds] = {}  # the latest seeds, which keep their pools alive
        self._workspaces: dict[tuple[int, ...], tuple[Setup, Workspace]] = {}  # by exclusions
        self._lock = threading.Lock()

    def batch(self, batch_list: BatchList, gather: bool) -> Batch:
        """Return the only batch of a request, with ids alone unless `gather`."""
        assert batch_list.seeds
        seeds, form = batch_list.seeds, (batch_list.seeds.form(), gather)
        with self._lock:
            if len(self._writers) > _MOST_FORMS:
                self._writers, self._pools = {}, {}
            if any(seed_list.pool for seed_list in seeds.seed_lists):
                move = functools.partial(moved, device=self._own.backend.device)
                seeds = self._pools[form] = seeds.with_pools(move)
                batch_list = dataclasses.replace(batch_list, seeds=seeds)
            if (ready := self._writers.get(form)) is None:
                setup, workspace = self._workspace(seeds)
                writer = self._writer(dataclasses.replace(setup, seeds=seeds), gather)
                ready = self._writers[form] = writer, workspace
            return make_one(*ready, BatchGroup(batch_list, 0, 1))

    def _workspace(self, seeds: Seeds) -> tuple[Setup, Workspace]:
        """Return the setup and the workspace for a request's seeds.

        A plan depends only on the edges that the seeds exclude, so those are the key.
        """
        own, config = self._own, self._config
        key = tuple(map(seeds.exclusion, range(len(config.edges))))
        if key not in self._workspaces:
            plan = dataclasses.replace(config, seeds=seeds).plan
            max_edges = own.setup.buffer_sizes.max_edges
            capacity = Capacity(own.setup.graph.shape, plan, own.setup.capacity.seeds, max_edges)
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


def on_threads(
    writer: BatchWriter, wanted: Iterator[BatchGroup], ahead: int, threads: int
) -> Batches:
    """Yield the CPU's batches, from a pool of threads.

    They are made on the caller's thread until one proves large enough to hand over. That also
    compiles the Numba functions where Ctrl-C can reach them.
    """
    workspace = writer.new_workspace()
    ready: deque[Batch] = deque()  # so that no local variable keeps a yielded batch alive
    for group in wanted:
        ready.append(make_one(writer, workspace, group))
        if ahead and sum(map(_SIZE, ready[0].outputs)) >= tuning.THREADED_BATCH_BYTES:
            break
        yield ready.pop()
    else:
        return

    idle = deque([workspace])

    def work(group: BatchGroup) -> Batch:
        try:
            workspace = idle.pop()
        except IndexError:
            workspace = writer.new_workspace()
        made = make_one(writer, workspace, group)
        idle.append(workspace)
        return made

    cancelled = threading.Event()
    pool = ThreadPoolExecutor(min(threads, ahead), "gpusample", cancel_on, (cancelled,))
    try:
        pending: deque[Future[Batch]] = deque(pool.submit(work, g) for g in islice(wanted, ahead))
        yield ready.pop()
        while pending:
            pending.extend(pool.submit(work, group) for group in islice(wanted, 1))
            yield ranged(WAIT, pending.popleft().result)()
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)


def on_streams(
    writer: BatchWriter,
    wanted: Iterator[BatchGroup],
    ahead: bool,
    prefetch_next_epoch: Callable[[], BatchGroup | None] | None = None,
) -> Batches:
    """Yield a GPU's batches, and sample the next batch group on a side stream meanwhile.

    Each batch is finished just in time on the current stream, so that its large outputs belong to
    the stream that uses them and can be reused at once.

    With `ahead` and `prefetch_next_epoch`, the workspace is left to the next epoch. If that
    function returns the next epoch's first batch group, it is sampled behind this epoch's last.
    """
    own = _pop_workspace(writer) or _WorkspaceCache(writer.new_workspace())
    started: deque[tuple[BatchGroup, Sampled]] = deque()
    most_started = 2 if ahead else 1

    def finish(batch: int) -> Batch:
        group, sampled = started[0]
        made = ranged(GATHER, writer)(sampled.subgraph(batch))
        if batch + 1 == group.stop:
            started.popleft()[1].release()
        return made

    try:
        while True:
            for group in islice(wanted, most_started - len(started)):
                started.append((group, own.start(group)))
            if not started:
                return
            if prefetch_next_epoch and ahead and len(started) == 1:
                put_workspace(writer, own.workspace, prefetch_next_epoch())
            for batch in range(started[0][0].start, started[0][0].stop):
                yield finish(batch)
    finally:
        for _, sampled in started:
            sampled.release()


def across_pcie(batches: Batches, stream: torch.cuda.Stream, depth: int, lead: int) -> Batches:
    """Finish batches `depth` ahead on `stream`, so that reading the host overlaps the model.

    A batch is complete when it is given. The host stays within `lead` batches of the consumer.
    """
    ready: deque[tuple[Batch, torch.cuda.Event]] = deque()
    taken: deque[torch.cuda.Event] = deque()

    def make() -> bool:
        with on_stream(stream):
            ready.extend((made, stream.record_event()) for made in islice(batches, 1))
        return len(ready) > 0

    def hand_over() -> Batch:
        made, done = ready.popleft()
        consumer = torch.cuda.current_stream(stream.device)
        ranged(WAIT, done.synchronize)()  # the caller may now edit the host's memory
        for out in made.outputs:
            out.record_stream(consumer)
        # The allocator holds outputs until the consumer has passed them, so keep close to it.
        taken.append(consumer.record_event())
        if len(taken) > lead:
            ranged(WAIT, taken.popleft().synchronize)()
        return made

    try:
        stream.wait_stream(torch.cuda.current_stream(stream.device))
        for _ in range(depth):
            make()
        while make():
            yield hand_over()
    finally:
        batches.close()
        stream.synchronize()


class _WorkspaceCache:
    """A workspace, and perhaps a batch group that is sampled in it before it is asked for."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self._early: dict[BatchGroup, Sampled] = {}
        weakref.finalize(self, _abandon, self._early, workspace).atexit = False

    def start_early(self, group: BatchGroup) -> None:
        # If the group is ever asked for, it meets the error then.
        with contextlib.suppress(torch.OutOfMemoryError, OverflowError):
            self._early[group] = ranged(SAMPLE, self.workspace.sample)(group)

    def start(self, group: BatchGroup) -> Sampled:
        """Return a sampled batch group. It is sampled now unless it was started early."""
        found = self._early.pop(group, None)
        _abandon(self._early, self.workspace)
        return found or ranged(SAMPLE, self.workspace.sample)(group)


def _abandon(early: dict[BatchGroup, Sampled], workspace: Workspace) -> None:
    """Release the batch groups that were started early.

    `workspace` is passed only to keep the graph alive until the GPU is done with it.
    """
    while early:
        early.popitem()[1].release()


def put_workspace(writer: BatchWriter, workspace: Workspace, coming: BatchGroup | None) -> None:
    """Cache a workspace that its epoch is done with, and start to sample `coming` in it."""
    left = _WorkspaceCache(workspace)
    if coming:
        left.start_early(coming)
    with _lock:
        _caches[writer] = left
        for oldest in list(_caches)[: max(len(_caches) - tuning.WARM_LOADERS, 0)]:
            del _caches[oldest]


def _pop_workspace(writer: BatchWriter) -> _WorkspaceCache | None:
    with _lock:
        return _caches.pop(writer, None)


def free_workspaces() -> bool:
    """Free the cached workspaces of all loaders, and return whether there were any."""
    with _lock:
        found = len(_caches) > 0
        _caches.clear()
    return found


def retry_without_workspaces(work: Callable[[], T]) -> T:
    """Call `work`. If it runs out of memory, free any cached workspaces and call it again."""
    try:
        return work()
    except torch.OutOfMemoryError:
        if not free_workspaces():
            raise
    return work()


def _keep_for_ever() -> None:
    """Keep the cached workspaces alive in a forked child, which may not call CUDA to free them."""
    global _lock
    _lock = threading.Lock()
    _inherited.extend(_caches.values())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_for_ever)
