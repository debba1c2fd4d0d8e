"""Makes batches ahead of the consumer: on threads for the CPU, on streams for a GPU.

These are generators. Closing or dropping one stops its work and waits for what is under way,
short of what it has left to the next epoch.
"""

import operator
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import torch

from gpusample.backends.gpus import on_stream
from gpusample.backends.protocol import Sampled, Workspace
from gpusample.core import tuning
from gpusample.core.cancel import cancel_on
from gpusample.core.ranges import GATHER, SAMPLE, WAIT, ranged
from gpusample.core.seeds import Group
from gpusample.engine import carry
from gpusample.engine.writer import Batch, BatchWriter

Batches = Generator[Batch, None, None]
_SIZE = operator.attrgetter("nbytes")
HOST_DEPTH = 2  # batches gathered ahead when attributes cross the bus


def make_one(writer: BatchWriter, workspace: Workspace, group: Group) -> Batch:
    sampled = ranged(SAMPLE, workspace.sample)(group)
    try:
        return ranged(GATHER, writer)(sampled.subgraph(group.start))
    finally:
        sampled.release()


def on_threads(writer: BatchWriter, wanted: Iterator[Group], ahead: int, threads: int) -> Batches:
    """The CPU's batches, from a pool of threads.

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

    def work(group: Group) -> Batch:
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
    wanted: Iterator[Group],
    ahead: bool,
    foresee: Callable[[], Group | None] | None = None,
) -> Batches:
    """A GPU's batches. The next group is sampled on a side stream while this one's are used.

    Each batch is finished just in time on the current stream, so that its large outputs belong to
    the stream that uses them and can be reused at once.

    With `ahead` and `foresee`, the workspace is left to the next epoch. If that function gives its
    first group, it is sampled behind this epoch's last.
    """
    own = carry.take(writer) or carry.Carry(writer.new_workspace())
    started: deque[tuple[Group, Sampled]] = deque()

    def finish(batch: int) -> Batch:
        group, sampled = started[0]
        made = ranged(GATHER, writer)(sampled.subgraph(batch))
        if batch + 1 == group.stop:
            started.popleft()[1].release()
        return made

    try:
        while True:
            for group in islice(wanted, 1 + ahead - len(started)):
                started.append((group, own.start(group)))
            if not started:
                return
            if foresee and ahead and len(started) == 1:
                carry.leave(writer, own.workspace, foresee())
            for batch in range(started[0][0].start, started[0][0].stop):
                yield finish(batch)
    finally:
        for _, sampled in started:
            sampled.release()


def across_bus(batches: Batches, stream: torch.cuda.Stream, depth: int, lead: int) -> Batches:
    """Finishes batches `depth` ahead on `stream`, so that reading the host overlaps the model.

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
