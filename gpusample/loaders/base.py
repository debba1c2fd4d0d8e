"""What the node and link loaders share: everything but their arguments."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from gpusample.adapter.batches import Assembler
from gpusample.adapter.fanouts import read_fanouts
from gpusample.adapter.inputs import Inputs
from gpusample.adapter.levels import read_levels
from gpusample.adapter.options import Options, read_options
from gpusample.adapter.stores import is_store_pair, read_stores
from gpusample.adapter.structure import Structure, read_structure, unwrapped
from gpusample.adapter.values import describe_value, whole_number
from gpusample.backends.select import choose_device
from gpusample.core.reporting import warn_once
from gpusample.engine import carry, report
from gpusample.engine.engine import Engine
from gpusample.engine.schedule import Epoch
from gpusample.loaders import state
from gpusample.loaders.iterator import BatchIterator, Pass
from gpusample.loaders.sampler import SamplerView
from gpusample.loaders.settings import Settings, data_device, read_prefetch, read_schedule
from gpusample.memory.placement import parse_budget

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


class Loader(DataLoader):
    """Each argument is stored under its own name, which is how Lightning rebuilds a loader."""

    data: Any
    num_neighbors: Any
    transform: Any
    filter_per_worker: bool | None
    transform_sampler_output: Any
    device: torch.device

    def _read_inputs(self, structure: Structure, options: Options) -> Inputs:
        raise NotImplementedError

    def _construct(self, arguments: dict[str, Any]) -> None:
        """Takes the `locals()` of a subclass's constructor."""
        given = arguments["kwargs"]
        for name in given.keys() - {*_SCHEDULE_OPTIONS, *_IDLE_OPTIONS}:
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {name!r}")
        vars(self).update({k: v for k, v in arguments.items() if k not in ("self", "kwargs")})
        if arguments["neighbor_sampler"] is not None:
            vars(self).update(
                SamplerView.options_of(arguments["neighbor_sampler"]), neighbor_sampler=None
            )
        self._device_asked = arguments["device"]
        self._order = {name: given[name] for name in _SCHEDULE_OPTIONS if name in given}
        self._epoch = self._calls = 0
        self._note = _EpochNote()
        self._live: set[str] = set()
        if type(self).collate_fn is not Loader.collate_fn:
            raise TypeError(
                f"{type(self).__name__} overrides collate_fn, which iterating would not call: "
                "batches are made ahead, several at a time. Override filter_fn or pass transform."
            )
        for name in ("transform", "transform_sampler_output"):
            if not (arguments[name] is None or callable(arguments[name])):
                raise TypeError(f"{name} must be a function, not {describe_value(arguments[name])}")
        self._set_up()

    def _set_up(self) -> None:
        arguments, order = vars(self), dict(self._order)
        self._source = None
        if is_store_pair(self.data):
            self._source = read_stores(self.data[0], self.data[1], arguments["custom_cls"])
        graph = self.data if self._source is None else self._source
        structure = read_structure(graph)
        options = read_options(self, unwrapped(graph), structure)
        inputs = self._read_inputs(structure, options)

        if order.get("batch_sampler") is None:
            order["batch_size"] = whole_number(order.get("batch_size", 1), "batch_size", 1)
        shuffle = bool(order.get("shuffle"))
        order["shuffle"] = shuffle and inputs.seeds.count > 0  # torch refuses to shuffle nothing
        if "dataset" not in arguments:
            DataLoader.__init__(self, range(inputs.seeds.count), **order)  # type: ignore[arg-type]
            del arguments["collate_fn"]  # it would hide the method
        schedule = read_schedule(self, order, shuffle)
        if schedule.sampler is None:
            self.sampler.set_epoch = self._note  # type: ignore[attr-defined]
        batch_size = schedule.batch_size or getattr(schedule.sampler, "batch_size", None)
        pad = False if arguments["pad"] is None else arguments["pad"]
        if pad is not False:
            _check_can_pad(structure, batch_size)

        choice = choose_device(self._device_asked, data_device(unwrapped(graph)))
        self.device = choice.device
        self._settings = Settings(
            structure,
            options,
            inputs,
            schedule,
            batch_size,
            choice,
            prefetch=read_prefetch(arguments["prefetch"]),
            budget=parse_budget(arguments["memory_budget"]),
            pad=pad,
            progress=arguments["progress"],
        )
        self._engine: Engine | None = None
        self._signature: object = None
        self._fingerprint: dict[str, Any] | None = None
        self._current: Epoch | None = None
        self._resumed: Epoch | None = None
        self._refresh()

    def _refresh(self) -> tuple[Engine, Assembler]:
        """Takes in any change to the attributes or the fanouts."""
        settings, rewrite = self._settings, self.transform_sampler_output
        if rewrite is not None and settings.pad is not False:
            raise ValueError("pad cannot fix shapes that transform_sampler_output may change")
        data = unwrapped(self.data if self._source is None else self._source)
        fanouts = read_fanouts(self.num_neighbors, settings.structure)
        levels = read_levels(data, settings.structure, settings.replaced, settings.bare, self._live)
        signature = fanouts, rewrite is None, levels.signature()
        if self._engine is None or signature != self._signature:
            # Stores of replaced attributes go first, so that their memory is free for the plan.
            graph, kept = self._engine.reusable(levels) if self._engine else (None, [])
            self._engine = self._fingerprint = None
            self._engine = Engine(settings, fanouts, levels, rewrite is not None, graph)
            self._signature = signature
            del kept
        return self._engine, self._engine.assembler(levels, rewrite)

    def _begin(self) -> Pass:
        size = getattr(self.batch_sampler, "batch_size", None)
        if self.batch_size and size != self.batch_size:
            raise ValueError(
                f"batch_sampler.batch_size has been set to {size}: make a new loader, which shares "
                "this one's graph, or pass a batch_sampler of your own"
            )
        engine, assembler = self._refresh()
        if self._note.epoch is not None:
            self.set_epoch(self._note.epoch)
        epoch = self._resumed or engine.begin(self._epoch)
        self._current, self._resumed = epoch, None
        self._epoch, self._calls = epoch.number + 1, 0
        return Pass(engine, assembler, epoch)

    def _follow(self, current: Pass) -> Pass:
        """No copy can keep up with edits in mid-epoch, so such attributes are read as PyG does."""
        for attribute in current.engine.edited():
            self._live.add(attribute.name)
            if attribute.value.device != self.device:
                warn_once(
                    f"{attribute.name} is edited during an epoch, so each batch now fetches it "
                    f"from {attribute.value.device}, which is slow. Keep it on {self.device}."
                )
        return Pass(*self._refresh(), current.epoch)

    def __iter__(self) -> BatchIterator:  # type: ignore[override]
        return BatchIterator(self._begin, self._follow, self.filter_fn, self.__len__)

    _get_iterator = __iter__  # type: ignore[assignment]

    def __len__(self) -> int:
        return len(self._settings.schedule)

    def __call__(self, index: Any) -> Any:
        """One batch from the inputs at the given positions, outside any epoch."""
        return self.filter_fn(self._one(index))

    def collate_fn(self, index: Any) -> Any:  # type: ignore[override]
        """PyG's ZipLoader calls this, and then `filter_fn` unless it set `filter_per_worker`."""
        return self(index) if self.filter_per_worker else self._one(index)

    def _one(self, index: Any) -> Any:
        worker = get_worker_info()
        if worker and self.device.type == "cuda":
            raise RuntimeError(
                "a GPU loader cannot be called from a worker process, and needs none: give "
                "num_workers=0 to the loader around it"
            )
        engine, assemble = self._refresh()
        # A worker's count of calls is lost when it ends, but it has a new seed in each epoch.
        epoch = worker.seed if worker else self._epoch
        run = self._settings.schedule.call(index, epoch, self._calls)
        self._calls += 1
        with engine.explaining("for this batch"):
            return carry.making_room(lambda: assemble(engine.draft(run)))

    def filter_fn(self, batch: Any) -> Any:
        return batch if self.transform is None else self.transform(batch)

    def set_epoch(self, epoch: int) -> None:
        """Numbers the next pass, and later ones count on from it. A sampler is told too."""
        self._epoch, self._calls = whole_number(epoch, "epoch", 0), 0
        self._current = self._note.epoch = None
        if self._resumed and self._resumed.number != self._epoch:
            self._resumed = None
        for sampler in self._settings.schedule.samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def describe(self) -> str:
        """The back end and why it was chosen, and what lives where."""
        return report.describe(self._refresh()[0])

    def state_dict(self) -> dict[str, Any]:
        """Where the latest pass has got to, counting only the batches that it has yielded."""
        epoch = self._resumed or self._current
        return state.save(self._settings.schedule, self._identity(), self._epoch, epoch)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Makes the next pass continue from a state of a loader with the same graph and options."""
        schedule = self._settings.schedule
        self._epoch, self._resumed = state.restore(schedule, self._identity(), state_dict)
        self._current, self._calls = None, 0

    def _identity(self) -> dict[str, Any]:
        engine, _ = self._refresh()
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


def _check_can_pad(structure: Structure, batch_size: int | None) -> None:
    if not batch_size:
        raise ValueError("pad needs the batch size: give the batch sampler a batch_size attribute")
    if any(structure.adjacencies):
        raise ValueError("pad needs edge_index: a sparse adjacency matrix has no fixed shape")
