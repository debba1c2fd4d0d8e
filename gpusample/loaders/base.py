"""What the node and link loaders share: everything but their arguments."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, get_worker_info

from gpusample.adapter.arguments import Arguments
from gpusample.adapter.attributes import read_attributes
from gpusample.adapter.batches import Assembler
from gpusample.adapter.fanouts import read_fanouts
from gpusample.adapter.inputs import Inputs
from gpusample.adapter.options import Options, read_options
from gpusample.adapter.sampler_output import transformed
from gpusample.adapter.stores import is_store_pair, read_stores
from gpusample.adapter.structure import Structure, data_device, read_structure, unwrapped
from gpusample.adapter.values import describe_value, whole_number
from gpusample.backends.select import Device, choose_device
from gpusample.core.reporting import warn_once
from gpusample.engine import report
from gpusample.engine.cursor import Cursor
from gpusample.engine.engine import Engine
from gpusample.engine.late import Rewrite
from gpusample.engine.schedule import Epoch, Schedule
from gpusample.loaders import state
from gpusample.loaders.iterator import BatchIterator
from gpusample.loaders.sampler import SamplerView
from gpusample.loaders.settings import read_schedule, read_settings

_SCHEDULE_OPTIONS = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "generator")
_IDLE_OPTIONS = (
    *("num_workers", "persistent_workers", "prefetch_factor", "worker_init_fn", "timeout"),
    *("multiprocessing_context", "pin_memory", "pin_memory_device", "in_order"),
    *("dataset", "collate_fn"),  # PyG discards these too
)
_RUNTIME = ("_source", "_settings", "_engine", "_signature", "_fingerprint", "_current", "_resumed")


class _EpochNote:
    """Serves as `loader.sampler.set_epoch`, which is how Lightning announces each epoch."""

    epoch: int | None = None

    def __call__(self, epoch: int) -> None:
        self.epoch = epoch


class _Current(NamedTuple):
    """The engine for the data as it is now, and what turns its batches into PyG's."""

    engine: Engine
    assemble: Assembler
    rewrite: Rewrite | None

    def cursor(self, epoch: Epoch) -> Cursor[object]:
        return Cursor(self.engine, epoch, self.assemble, self.rewrite)


class Loader(Arguments, DataLoader):
    """A DataLoader whose batches come from an engine. Its attributes' names are in pickles."""

    device: torch.device

    def _read_inputs(self, structure: Structure, options: Options) -> Inputs:
        raise NotImplementedError

    def _start(self, device: Device, others: dict[str, Any]) -> None:
        """Ends a subclass's constructor. `others` are the arguments of torch's DataLoader."""
        for name in others.keys() - {*_SCHEDULE_OPTIONS, *_IDLE_OPTIONS}:
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {name!r}")
        if self.neighbor_sampler is not None:
            for name, value in SamplerView.options_of(self.neighbor_sampler).items():
                setattr(self, name, value)
            self.neighbor_sampler = None
        self._device_asked = device
        self._order = {name: others[name] for name in _SCHEDULE_OPTIONS if name in others}
        self._epoch = self._calls = 0
        self._note = _EpochNote()
        self._live: set[str] = set()
        if type(self).collate_fn is not Loader.collate_fn:
            raise TypeError(
                f"{type(self).__name__} overrides collate_fn, which iterating would not call: "
                "batches are made ahead, several at a time. Override filter_fn or pass transform."
            )
        for name in ("transform", "transform_sampler_output"):
            if not ((function := getattr(self, name)) is None or callable(function)):
                raise TypeError(f"{name} must be a function, not {describe_value(function)}")
        self._set_up()

    def _set_up(self) -> None:
        """Checks the arguments, and then makes the first engine."""
        self._source = None
        if is_store_pair(self.data):
            self._source = read_stores(self.data[0], self.data[1], self.custom_cls)
        graph = self.data if self._source is None else self._source
        structure = read_structure(graph)
        options = read_options(self, unwrapped(graph), structure)
        inputs = self._read_inputs(structure, options)
        schedule = self._set_up_order(inputs.seeds.count)
        choice = choose_device(self._device_asked, data_device(unwrapped(graph)))
        self.device = choice.device
        self._settings = read_settings(self, structure, options, inputs, schedule, choice)
        self._engine: Engine | None = None
        self._signature: object = None
        self._fingerprint: state.Fingerprint | None = None
        self._current: Epoch | None = None
        self._resumed: Epoch | None = None
        self._refresh()

    def _set_up_order(self, count: int) -> Schedule:
        """Makes this a DataLoader over the positions of `count` inputs."""
        order = dict(self._order)
        if order.get("batch_sampler") is None:
            order["batch_size"] = whole_number(order.get("batch_size", 1), "batch_size", 1)
        shuffle = bool(order.get("shuffle"))
        order["shuffle"] = shuffle and count > 0  # torch refuses to shuffle nothing
        if "dataset" not in vars(self):  # as it is when unpickled
            DataLoader.__init__(self, range(count), **order)  # type: ignore[arg-type]
            del vars(self)["collate_fn"]  # it would hide the method
        schedule = read_schedule(self, self, len(self.dataset), order, shuffle)  # type: ignore[arg-type]
        if schedule.sampler is None:
            self.sampler.set_epoch = self._note  # type: ignore[attr-defined]
        return schedule

    @property
    def _schedule(self) -> Schedule:
        return self._settings.base.schedule

    def _refresh(self) -> _Current:
        """Takes in any change to the attributes or the fanouts, by making a new engine."""
        settings, transform = self._settings, self.transform_sampler_output
        structure = settings.structure
        if transform is not None and settings.pad is not False:
            raise ValueError("pad cannot fix shapes that transform_sampler_output may change")
        data = unwrapped(self.data if self._source is None else self._source)
        fanouts = read_fanouts(self.num_neighbors, structure)
        attributes = read_attributes(data, structure, settings.replaced, self._live)
        signature = fanouts, transform is None, attributes.signature()
        if self._engine is None or signature != self._signature:
            request = settings.request(fanouts, attributes, rewritten=transform is not None)
            # Stores of replaced attributes go first, so that their memory is free for the plan.
            old = self._engine.graph if self._engine else None
            kept = self._engine and self._engine.reusable(attributes.parts)
            self._engine = self._fingerprint = None
            self._engine, self._signature = Engine(request, old), signature
            del kept
            if self._engine.footprint.placement.stepped_down:
                warn_once(report.step_down_message(self._engine))
        rewrite = None
        if transform is not None:
            rewrite = functools.partial(transformed, transform, structure, settings.base.seeds)
        assemble = Assembler(structure, attributes.template, settings.input_type)
        return _Current(self._engine, assemble, rewrite)

    def _begin(self) -> Cursor[object]:
        size = getattr(self.batch_sampler, "batch_size", None)
        if self.batch_size and size != self.batch_size:
            raise ValueError(
                f"batch_sampler.batch_size has been set to {size}: make a new loader, which shares "
                "this one's graph, or pass a batch_sampler of your own"
            )
        current = self._refresh()
        if self._note.epoch is not None:
            self.set_epoch(self._note.epoch)
        epoch = self._resumed or current.engine.begin(self._epoch)
        self._current, self._resumed = epoch, None
        self._epoch, self._calls = epoch.number + 1, 0
        return current.cursor(epoch)

    def _follow(self, cursor: Cursor[object]) -> Cursor[object]:
        """The same place in an epoch whose attributes have been edited.

        No copy can keep up with such edits, so those attributes are from now on read as PyG does.
        """
        for attribute in cursor.engine.edited():
            self._live.add(attribute.name)
            if attribute.value.device != self.device:
                warn_once(
                    f"{attribute.name} is edited during an epoch, so each batch now fetches it "
                    f"from {attribute.value.device}, which is slow. Keep it on {self.device}."
                )
        return self._refresh().cursor(cursor.epoch)

    def __iter__(self) -> BatchIterator:  # type: ignore[override]
        return BatchIterator(self, self.filter_fn)

    _get_iterator = __iter__  # type: ignore[assignment]

    def __len__(self) -> int:
        return len(self._schedule)

    def __call__(self, index: object) -> Any:
        """One batch from the inputs at the given positions, outside any epoch."""
        return self.filter_fn(self._one(index))

    def collate_fn(self, index: object) -> Any:  # type: ignore[override]
        """PyG's ZipLoader calls this, and then `filter_fn` unless it set `filter_per_worker`."""
        return self(index) if self.filter_per_worker else self._one(index)

    def _one(self, index: object) -> Any:
        worker = get_worker_info()
        if worker and self.device.type == "cuda":
            raise RuntimeError(
                "a GPU loader cannot be called from a worker process, and needs none: give "
                "num_workers=0 to the loader around it"
            )
        engine, assemble, rewrite = self._refresh()
        # A worker's count of calls is lost when it ends, but it has a new seed in each epoch.
        epoch = worker.seed if worker else self._epoch
        run = self._schedule.call(index, epoch, self._calls)
        self._calls += 1
        return engine.making_room(lambda: assemble(engine.batch(run, rewrite)), "for this batch")

    def filter_fn(self, batch: Any) -> Any:
        return batch if self.transform is None else self.transform(batch)

    def set_epoch(self, epoch: int) -> None:
        """Numbers the next pass, and later ones count on from it. A sampler is told too."""
        self._epoch, self._calls = whole_number(epoch, "epoch", 0), 0
        self._current = self._note.epoch = None
        if self._resumed and self._resumed.number != self._epoch:
            self._resumed = None
        for sampler in self._schedule.samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def describe(self) -> str:
        """The back end and why it was chosen, and what lives where."""
        return report.describe(engine_of(self))

    def state_dict(self) -> dict[str, Any]:
        """Where the latest pass has got to, counting only the batches that it has yielded."""
        epoch = self._resumed or self._current
        return state.save(self._schedule, self._identity(), self._epoch, epoch)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Makes the next pass continue from a state of a loader with the same graph and options."""
        schedule = self._schedule
        self._epoch, self._resumed = state.restore(schedule, self._identity(), state_dict)
        self._current, self._calls = None, 0

    def _identity(self) -> state.Fingerprint:
        engine = engine_of(self)
        self._fingerprint = self._fingerprint or state.fingerprint(engine)
        return self._fingerprint

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: value for name, value in vars(self).items() if name not in _RUNTIME}
        return kept | {"_pending": self.state_dict() if self._resumed else None}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)
        pending = vars(self).pop("_pending")
        self._set_up()
        if pending:
            self.load_state_dict(pending)

    @contextlib.contextmanager
    def _without_workers(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        """Does nothing: there are no workers to configure."""
        yield

    enable_cpu_affinity = enable_multithreading = enable_memory_log = _without_workers


def engine_of(loader: Loader) -> Engine:
    """A loader's engine, for its data as it is now."""
    return loader._refresh().engine
