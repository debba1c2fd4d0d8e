"""What the loaders share: their epochs, calls, saved states and pickles."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

from torch.utils.data import get_worker_info

from gpusample.adapter.fanouts import read_fanouts
from gpusample.adapter.source import Source
from gpusample.adapter.structure import GraphData
from gpusample.adapter.values import whole_number
from gpusample.backends.select import Device
from gpusample.core.ranges import BATCH, ranged
from gpusample.engine import report
from gpusample.engine.engine import Engine
from gpusample.engine.schedule import Epoch, Schedule
from gpusample.loaders import order, state
from gpusample.loaders.configurable import Configurable
from gpusample.loaders.iterator import BatchIterator, Pass

_RUNTIME = (
    *("_source", "_choice", "_assigned", "_contents", "_shown", "_filtered", "_lock"),
    *("_current", "_resumed", "_begun_as"),
)


class _EpochNote:
    """Serves as `loader.sampler.set_epoch`, which is how Lightning announces each epoch."""

    epoch: int | None = None

    def __call__(self, epoch: int) -> None:
        self.epoch = epoch


class Loader(Configurable):
    """A DataLoader whose batches come from an engine. Its attributes' names are in pickles."""

    _note: _EpochNote
    _begun_as: tuple[Schedule, state.Fingerprint] | None  # if an epoch has outlived its arguments

    def _start(self, device: Device, others: dict[str, Any]) -> None:
        """Ends a subclass's constructor. `others` are the arguments of torch's DataLoader."""
        for name in others.keys() - {*order.SCHEDULE_OPTIONS, *order.IDLE_OPTIONS}:
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {name!r}")
        self._note_down(**self._implied("neighbor_sampler", self.neighbor_sampler))
        self._device_asked = device
        self._order = {name: others[name] for name in order.SCHEDULE_OPTIONS if name in others}
        self._epoch = self._calls = 0
        self._note = _EpochNote()
        self._live = set()
        self._check_collate_fn(type(self).collate_fn is not Loader.collate_fn)
        self._open()

    def _open(self) -> None:
        """Makes all that a pickle leaves out."""
        self._current: Epoch | None = None
        self._resumed: Epoch | None = None
        self._filtered = weakref.WeakValueDictionary[int, object]()
        self._begun_as = None
        self._configure()

    def _before_change(self, old: Source) -> None:
        if self._unfinished() and not self._begun_as:
            self._note_down(_begun_as=(old.settings.base.schedule, old.fingerprint()))

    def refresh(self, nodes: object = None) -> None:
        """Reads `data` again: new nodes, edges, times and weights, and every edit in place.

        Later epochs and calls give what a new loader would. An epoch under way ends on the graph
        that it began with. If the data is refused, the loader goes on with what it had.

            data.edge_index = torch.cat([data.edge_index, new_edges], dim=1)
            loader.refresh()

        Args:
            nodes: The only nodes whose attributes have been edited in place, so that no others
                are uploaded: ids or a mask; by type, `(type, nodes)` or a dict.
        """
        with self._lock:
            self._shown.take_edits(self)
            old, assigned = self._source, self._assigned
            if self._resumed or assigned:
                self._before_change(old)
            before, sampled = dict(vars(self)), old.sampled_from()
            try:
                with old.standing_by():
                    self._note_down(_assigned=set())
                    self._set_up(old, {"data", *assigned})
                    fanouts = read_fanouts(self.num_neighbors, self._source.settings.structure)
                    self._source.take_over(old, fanouts, self.transform_sampler_output, nodes)
            except BaseException:
                self._note_down(**before)
                raise
            if not self._begun_as and self._source.sampled_from() != sampled:
                self._current = None  # no state could resume it, since its graph is gone

    def _check_collate_fn(self, overridden: bool) -> None:
        if overridden:
            raise TypeError(
                f"{type(self).__name__} overrides collate_fn, which iterating would not call: "
                "batches are made ahead, several at a time. Override filter_fn or pass transform."
            )

    def _check_own_collate_fn(self) -> None:
        """One that has been assigned is called only by a loader around this one."""
        own = Loader.collate_fn
        self._check_collate_fn(getattr(self.collate_fn, "__func__", None) is not own)

    def _begin(self) -> Pass:
        with self._lock:
            self._check_own_collate_fn()
            current, source = self._refresh(), self._source
            order.check_samplers(self, self._order)
            if self._note.epoch is not None:
                self.set_epoch(self._note.epoch)
            if self._resumed and self._begun_as:  # refused if the batches would be others
                self.load_state_dict(self.state_dict())
            epoch = self._resumed or current.engine.begin(self._epoch)
            if self._schedule.sampler is not None:  # or its batches were checked with the job
                for run, _ in itertools.islice(epoch.remaining(), 1):
                    source.check_size(current.engine.request, run)
            self._current, self._resumed, self._begun_as = epoch, None, None
            self._epoch, self._calls = epoch.number + 1, 0
        follow = functools.partial(source.follow, self.transform_sampler_output)
        return Pass(current.cursor(epoch), follow)

    def __iter__(self) -> BatchIterator:  # type: ignore[override]
        return BatchIterator(self, self.filter_fn)

    _get_iterator = __iter__  # type: ignore[assignment]

    def __len__(self) -> int:
        return len(self._schedule)

    def __call__(self, index: object) -> Any:
        """One batch from the inputs at the given positions, outside any epoch."""
        self._check_own_collate_fn()
        return self.filter_fn(self._one_batch(index))

    def collate_fn(self, index: object) -> Any:  # type: ignore[override]
        """What loaders around this one call, and then `filter_fn` unless `filter_per_worker`."""
        if not self.filter_per_worker:
            return self._one_batch(index)
        batch = self.filter_fn(self._one_batch(index))
        with contextlib.suppress(TypeError):  # such as a tuple, which has no weak references
            self._filtered[id(batch)] = batch
        return batch

    def _one_batch(self, index: object) -> GraphData:
        worker = get_worker_info()
        if worker and self.device.type == "cuda":
            raise RuntimeError(
                "a GPU loader cannot be called from a worker process, and needs none: give "
                "num_workers=0 to the loader around it"
            )
        with self._lock:
            engine, assemble, rewrite = self._refresh()
            # A worker's count of calls is lost when it ends, but it has a new seed in each epoch.
            epoch = worker.seed if worker else self._epoch
            run = engine.request.schedule.call(index, epoch, self._calls)
            self._source.check_size(engine.request, run)
            self._calls += 1
        make = ranged(BATCH, lambda: assemble(engine.batch(run, rewrite)))
        return engine.making_room(make, "for this batch")

    def filter_fn(self, batch: Any) -> Any:
        """Applies `transform`, unless `collate_fn` has just done so."""
        done = self._filtered.pop(id(batch), None) is not None
        return batch if done or self.transform is None else self.transform(batch)

    def set_epoch(self, epoch: int) -> None:
        """Numbers the next pass, and later ones count on from it. A sampler is told too."""
        self._epoch, self._calls = whole_number(epoch, "epoch", 0), 0
        self._current = self._note.epoch = None
        if self._resumed and self._resumed.number != self._epoch:
            self._resumed = None
        for sampler in self._source.settings.base.schedule.samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def describe(self) -> str:
        """The back end and why it was chosen, and what lives where."""
        return report.describe(engine_of(self))

    def _unfinished(self) -> Epoch | None:
        epoch = self._resumed or self._current
        return epoch if epoch and epoch.batch != epoch.length else None

    def state_dict(self) -> dict[str, Any]:
        """Where the latest pass has got to, counting only the batches that it has yielded."""
        with self._lock:
            identity, epoch = self._identity(), self._unfinished()
            return state.save(*(epoch and self._begun_as) or identity, self._epoch, epoch)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Makes the next pass continue from a state of a loader with the same graph and options."""
        with self._lock:
            self._epoch, self._resumed = state.restore(*self._identity(), state_dict)
            self._current, self._calls, self._begun_as = None, 0, None

    def _identity(self) -> tuple[Schedule, state.Fingerprint]:
        return engine_of(self).request.schedule, self._source.fingerprint()

    def __getstate__(self) -> dict[str, Any]:
        self._settled()
        kept = {name: value for name, value in vars(self).items() if name not in _RUNTIME}
        return kept | {"_pending": self.state_dict() if self._resumed else None}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)
        pending = vars(self).pop("_pending")
        self._open()
        if pending:
            self.load_state_dict(pending)

    @contextlib.contextmanager
    def _without_workers(self, *args: object, **kwargs: object) -> Iterator[None]:
        """Does nothing: there are no workers to configure."""
        yield

    enable_cpu_affinity = enable_multithreading = enable_memory_log = _without_workers


def engine_of(loader: Loader) -> Engine:
    """A loader's engine, for its data as it is now."""
    return loader._refresh().engine
