"""What the loaders share: everything but their arguments."""

import contextlib
import functools
import itertools
import threading
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from gpusample.adapter.arguments import Arguments
from gpusample.adapter.fanouts import read_fanouts
from gpusample.adapter.indexed import IndexedGraph
from gpusample.adapter.inputs import Inputs
from gpusample.adapter.levels import Levels
from gpusample.adapter.options import Options, read_options
from gpusample.adapter.settings import Settings, read_schedule, read_settings
from gpusample.adapter.source import Current, Source
from gpusample.adapter.stores import is_store_pair, read_stores
from gpusample.adapter.structure import (
    GraphData,
    Structure,
    brings_edges,
    data_device,
    read_structure,
    unwrapped,
)
from gpusample.adapter.values import describe_value, whole_number
from gpusample.backends.select import Choice, Device, choose_device
from gpusample.core.ranges import BATCH, ranged
from gpusample.engine import report
from gpusample.engine.engine import Engine
from gpusample.engine.schedule import Epoch, Schedule
from gpusample.loaders import order, state
from gpusample.loaders.iterator import BatchIterator, Pass
from gpusample.loaders.sampler import Shown, options_of

_RUNTIME = (
    *("_source", "_choice", "_assigned", "_contents", "_shown", "_filtered", "_lock"),
    *("_current", "_resumed", "_begun_as"),
)
_TRANSFORMS = ("transform", "transform_sampler_output")
# The arguments that are read at each use, or never. Assigning any other sets the loader up again.
_UNSETTLED = (*_TRANSFORMS, "num_neighbors", "filter_per_worker", "is_sorted", "neighbor_sampler")
_ORDERING = {"data", "input_nodes", "edge_label_index", "shuffle", "generator"}


class _EpochNote:
    """Serves as `loader.sampler.set_epoch`, which is how Lightning announces each epoch."""

    epoch: int | None = None

    def __call__(self, epoch: int) -> None:
        self.epoch = epoch


class _Ordering:
    """An attribute of torch's DataLoader that follows the arguments which it is made from."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, loader: "Loader | None", owner: type) -> Any:
        if loader is None or self._name not in vars(loader):
            raise AttributeError(self._name)
        if not _ORDERING.isdisjoint(vars(loader).get("_assigned", ())):
            loader._settled()
        return vars(loader)[self._name]

    def __set__(self, loader: "Loader", value: object) -> None:
        vars(loader)[self._name] = value


class Loader(Arguments, DataLoader):
    """A DataLoader whose batches come from an engine. Its attributes' names are in pickles.

    Assigned arguments are noted, and read together at the next use, since one may need another.
    """

    device: torch.device
    dataset, sampler, batch_sampler = _Ordering(), _Ordering(), _Ordering()
    _source_type = Source
    _source: Source
    _choice: Choice
    _assigned: set[str]
    _contents: list[object]  # what `_editable` gave at the set-up
    _begun_as: tuple[Schedule, state.Fingerprint] | None  # if an epoch has outlived its arguments

    def _read_options(self, data: GraphData, structure: Structure) -> Options:
        return read_options(self, data, structure)

    def _read_schedule(self, count: int, assigned: Collection[str]) -> Schedule:
        order.lay_out(self, self._order, count, assigned)
        return read_schedule(self, self, count, self._order)

    def _read_inputs(self, structure: Structure, options: Options) -> Inputs:
        raise NotImplementedError

    def _editable(self) -> list[object]:
        """A record of the arguments that can be changed without being assigned."""
        batches = self._order.get("batch_sampler") if self.shard else None
        cuts = [getattr(batches, name, None) for name in ("batch_size", "drop_last")]
        return [repr(self.pad), repr(self.shard), repr(self.host_ids), cuts]

    def _start(self, device: Device, others: dict[str, Any]) -> None:
        """Ends a subclass's constructor. `others` are the arguments of torch's DataLoader."""
        for name in others.keys() - {*order.SCHEDULE_OPTIONS, *order.IDLE_OPTIONS}:
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {name!r}")
        self._note_down(**self._implied("neighbor_sampler", self.neighbor_sampler))
        self._device_asked = device
        self._order = {name: others[name] for name in order.SCHEDULE_OPTIONS if name in others}
        self._epoch = self._calls = 0
        self._note = _EpochNote()
        self._live: set[str] = set()
        self._check_collate_fn(type(self).collate_fn is not Loader.collate_fn)
        self._open()

    def _open(self) -> None:
        """Checks the arguments, and then makes the first engine."""
        for name in (*_TRANSFORMS, "filter_per_worker"):
            self._note_down(**self._implied(name, getattr(self, name)))
        self._current: Epoch | None = None
        self._resumed: Epoch | None = None
        self._filtered = weakref.WeakValueDictionary[int, object]()
        self._lock, self._shown, self._begun_as = threading.RLock(), Shown(), None
        self._set_up(None, ())
        self._assigned = set()
        self._refresh()

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or "_assigned" not in vars(self):
            return super().__setattr__(name, value)
        implied = self._implied(name, value)
        super().__setattr__(name, value)
        self._note_down(**implied)
        names = {name, *implied} & {*self._arguments, "device", "shuffle", "generator"}
        self._assigned.update(names.difference(_UNSETTLED))
        if "num_neighbors" in names:
            self._shown.forget_fanouts()
        return None

    def _note_down(self, **attributes: object) -> None:
        """Sets attributes unseen. Lightning repeats assignments on the loaders that it rebuilds."""
        vars(self).update(attributes)

    def _implied(self, name: str, value: Any) -> dict[str, Any]:
        """The attributes that change when one is assigned. It checks what can be checked alone."""
        if name in _TRANSFORMS and not (value is None or callable(value)):
            raise TypeError(f"{name} must be a function, not {describe_value(value)}")
        if name == "filter_per_worker" and value is None:
            return {name: True}
        if name == "neighbor_sampler" and value is not None:
            return options_of(value) | {name: None}
        if name in ("node_sampler", "link_sampler", "input_data") and hasattr(type(self), name):
            raise AttributeError(
                f"{name} cannot be assigned, since it only shows the loader's arguments: assign "
                "those, such as num_neighbors or input_nodes"
            )
        if name == "subgraph_type":
            return {"directed": True}
        if name in ("shuffle", "generator"):
            return {"_order": self._order | {name: value}}
        if name == "device":
            choice = choose_device(value, data_device(unwrapped(self._source.graph)))
            return {"_device_asked": value, "_choice": choice, name: choice.device}
        return {}

    def _settled(self) -> Source:
        """The source for the arguments as they are now. If they are refused, nothing changes."""
        with self._lock:
            self._shown.take_edits(self)
            if self._assigned or self._contents != self._editable():
                assigned, old = set(self._assigned), self._source
                if self._unfinished() and not self._begun_as:
                    self._note_down(_begun_as=(old.settings.base.schedule, old.fingerprint()))
                try:
                    self._assigned.clear()
                    self._set_up(old, assigned)
                except BaseException:
                    self._assigned.update(assigned)
                    raise
            return self._source

    def _set_up(self, old: Source | None, assigned: Collection[str]) -> None:
        graph, levels = self._read_data(old, assigned)
        structure = levels.structure
        options = self._read_options(unwrapped(graph), structure)
        inputs = self._read_inputs(structure, options)
        schedule = self._read_schedule(inputs.seeds.count, assigned)
        if schedule.sampler is None:
            self.sampler.set_epoch = self._note
        choice = self._choice if old else None
        choice = choice or choose_device(self._device_asked, data_device(unwrapped(graph)))
        settings = read_settings(self, structure, options, inputs, schedule, choice)
        levels.watch(self.time_attr, self.weight_attr)
        moves = "device" in assigned or "memory_budget" in assigned
        source = self._source_type(
            graph, settings, levels, self._live, None if moves or not old else old.engine
        )
        self._shown.forget_inputs()
        self._note_down(
            _source=source, _choice=choice, _contents=self._editable(), device=choice.device
        )

    def _read_data(
        self, old: Source | None, assigned: Collection[str]
    ) -> tuple[GraphData | IndexedGraph, Levels]:
        """The graph, with what is known of it. Its edges stay until `data` brings others."""
        graph, stored = self.data, is_store_pair(self.data)
        if old and "data" not in assigned and not (stored and "custom_cls" in assigned):
            return old.graph, old.levels
        if stored:
            graph = read_stores(graph[0], graph[1], self.custom_cls)
        elif old and not brings_edges(graph, old.levels.structure):
            return graph, old.levels
        return graph, Levels(read_structure(graph), by_rows=stored)

    @property
    def _settings(self) -> Settings:
        return self._settled().settings

    @property
    def _schedule(self) -> Schedule:
        return self._settings.base.schedule

    def _refresh(self) -> Current:
        """Takes in any change to the arguments or the attributes."""
        source = self._settled()
        fanouts = read_fanouts(self.num_neighbors, source.settings.structure)
        return source.refresh(fanouts, self.transform_sampler_output)

    def refresh(self, nodes: object = None) -> None:
        """Reads `data` again: new nodes, edges, times and weights, and edits that torch cannot see.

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
            if (self._resumed or (assigned and self._unfinished())) and not self._begun_as:
                self._note_down(_begun_as=(old.settings.base.schedule, old.fingerprint()))
            before, sampled = dict(vars(self)), old.sampled_from()
            try:
                with old.standing_by(nodes):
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
