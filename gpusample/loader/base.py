"""What the loaders share: a DataLoader whose batches come from a pipeline, in a checked order."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    get_worker_info,
)

from gpusample import migrations
from gpusample.core.seeds import BatchList
from gpusample.engine import report
from gpusample.engine.engine import Engine, EpochIterator
from gpusample.engine.schedule import Schedule
from gpusample.loader.pipeline import Pipeline, Snapshot
from gpusample.loader.state import Epochs
from gpusample.pyg import sizes
from gpusample.pyg.config import Arguments
from gpusample.pyg.values import describe_value, read_seed, whole_number

SCHEDULE_OPTIONS = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "generator")
_SAMPLERS = ("dataset", "sampler", "batch_sampler")  # the attributes that a DataLoader makes
# Assigning one of these arguments changes those attributes.
_SAMPLERS_DEPEND_ON = {
    *("data", "input_nodes", "edge_label_index", "shuffle", "generator"),
    *("edge_index", "node_idx", "num_nodes"),
}
_PRIVATE_ARGUMENTS = ("_order", "_choice", "_device_asked")
_WORKER_OPTIONS = (
    *("num_workers", "persistent_workers", "prefetch_factor", "worker_init_fn", "timeout"),
    *("multiprocessing_context", "pin_memory", "pin_memory_device", "in_order"),
    *("dataset", "collate_fn"),  # PyG discards these too
)
_FUNCTIONS = ("transform", "transform_sampler_output")
_VIEWS = ("node_sampler", "link_sampler", "input_data")


def split_arguments(parameters: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Divide a constructor's `locals()` into the pipeline's arguments and torch's options."""
    arguments = {name: value for name, value in parameters.items() if name != "self"}
    ordering = {name: arguments.pop(name) for name in SCHEDULE_OPTIONS}
    others = arguments.pop("kwargs")
    return arguments, ordering | others


def _read_order(options: dict[str, Any], loader_name: str) -> dict[str, Any]:
    """Return the options of torch's DataLoader that order the inputs, and drop those of workers."""
    if unknown := options.keys() - {*SCHEDULE_OPTIONS, *_WORKER_OPTIONS}:
        raise TypeError(f"{loader_name}() got an unexpected keyword argument {min(unknown)!r}")
    order = {name: options[name] for name in SCHEDULE_OPTIONS if name in options}
    if order.get("batch_sampler") is None and "batch_size" in order:
        order["batch_size"] = whole_number(order["batch_size"], "batch_size", 1)
    return order


def _torch_samplers(order: dict[str, Any], count: int) -> dict[str, Any]:
    """Return the dataset and the samplers of a DataLoader over the positions of `count` inputs."""
    shuffle = bool(order.get("shuffle")) and count > 0  # torch refuses to shuffle nothing
    plain = DataLoader[int](range(count), **order | {"shuffle": shuffle})  # type: ignore[arg-type]
    return {name: getattr(plain, name) for name in _SAMPLERS}


def read_schedule(given: Arguments, count: int) -> Schedule:
    """Return the schedule of a loader's `count` inputs."""
    order, shard = given["_order"], _read_shard(given["shard"])
    batch_size, drop_last = order.get("batch_size", 1), order.get("drop_last")
    shuffle, sampler = bool(order.get("shuffle")), order.get("sampler")
    if order.get("batch_sampler") is not None:
        batch_size, sampler = None, order["batch_sampler"]
    if shard and sampler is not None:
        # Lightning's predict wraps the loader's own default sampler in a batch sampler.
        inner = getattr(sampler, "sampler", None)
        default = type(inner) in (SequentialSampler, RandomSampler) and len(inner) == count  # type: ignore[arg-type]
        redraws = getattr(inner, "replacement", False)
        sampler = getattr(sampler, "_batch_sampler", sampler)  # and wraps that in a recorder
        if redraws or not (default and type(sampler) is BatchSampler):
            raise ValueError(
                "shard splits the inputs itself, so it cannot be used with a sampler. Under "
                "Lightning, leave shard off or set use_distributed_sampler=False."
            )
        batch_size, drop_last = sampler.batch_size, sampler.drop_last
        shuffle, sampler = type(inner) is RandomSampler, None
    generator, seed = order.get("generator"), read_seed(given["seed"])
    return Schedule(count, batch_size, shuffle, bool(drop_last), sampler, generator, seed, shard)


def _read_shard(value: object) -> tuple[int, int] | None:
    if value is False or value is None:
        return None
    if value is True:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                "shard=True needs a process group: call torch.distributed.init_process_group "
                "first, or pass shard=(rank, world_size)"
            )
        return dist.get_rank(), dist.get_world_size()
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(
            f"shard must be True, False or (rank, world_size), not {describe_value(value)}"
        )
    world = whole_number(value[1], "shard's world size", 1)
    return whole_number(value[0], "shard's rank", 0, world - 1), world


class LoaderPipeline(Pipeline):
    """A pipeline with an order of inputs, and a count of epochs."""

    editable: ClassVar[tuple[str, ...]] = ("pad", "shard", "host_ids")
    iterator_type: ClassVar[type[EpochIterator[object]]] = EpochIterator

    def __init__(self, arguments: dict[str, Any], names: Collection[str]) -> None:
        self.epochs = Epochs()
        for name in (*_FUNCTIONS, "filter_per_worker", "neighbor_sampler"):
            if name in names:
                arguments.update(self.implied_by(name, arguments[name]))
        super().__init__(arguments, names)

    def implied_by(self, name: str, value: Any) -> dict[str, Any]:
        if name in _FUNCTIONS and not (value is None or callable(value)):
            raise TypeError(f"{name} must be a function, not {describe_value(value)}")
        if name == "filter_per_worker" and value is None:
            return {name: True}
        if name in ("shuffle", "generator"):
            return {name: value, "_order": self.arguments["_order"] | {name: value}}
        return super().implied_by(name, value)

    def read_schedule(self, given: Arguments, count: int, changed: Collection[str]) -> Schedule:
        is_reordered = "shuffle" in changed or "generator" in changed
        if is_reordered or len(given["dataset"]) != count:
            given.update(_torch_samplers(given["_order"], count))
        schedule = read_schedule(given, count)
        if schedule.sampler is None:
            given["sampler"].set_epoch = self.epochs.announced
        return schedule

    def before_change(self, assigned: bool) -> None:
        if self.snapshot:
            self.epochs.before_change(self.snapshot.engine, assigned)

    def editable_state(self) -> object:
        batches = self.arguments["_order"].get("batch_sampler")  # `shard` takes over its cuts
        cuts = [getattr(batches, name, None) for name in ("batch_size", "drop_last")]
        return super().editable_state(), cuts if self.arguments["shard"] else None


class _FollowsInputs:
    """An attribute of torch's DataLoader that depends on the inputs, which may be assigned."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, loader: "Loader | None", owner: type) -> Any:
        if loader is None:
            raise AttributeError(self._name)
        if hasattr(loader, "_pipeline") and loader._pipeline.assigned & _SAMPLERS_DEPEND_ON:
            loader._pipeline.check_arguments()
        return vars(loader)[self._name]

    def __set__(self, loader: "Loader", value: object) -> None:
        vars(loader)[self._name] = value


class Loader(DataLoader):
    """A DataLoader whose batches come from a pipeline.

    The loader's attributes are the pipeline's arguments. They share one dict, because Lightning
    rebuilds a loader from `vars(loader)`. The pipeline lies in a slot outside that dict, so there
    is no reference cycle, and dropping the loader frees its GPU memory at once.
    """

    __slots__ = ("_filtered", "_pipeline")
    _pipeline_type: ClassVar[type[LoaderPipeline]]
    _constructor: ClassVar[Callable[..., None]]  # the public class's `__init__`

    device: torch.device
    transform: Callable[..., Any] | None
    filter_per_worker: bool | None = True
    dataset, sampler, batch_sampler = _FollowsInputs(), _FollowsInputs(), _FollowsInputs()

    def _open(self, arguments: dict[str, Any], torch_options: dict[str, Any]) -> None:
        """Finish a subclass's constructor. `torch_options` are those of torch's DataLoader."""
        if type(self).collate_fn is not Loader.collate_fn:
            raise self._collate_fn_error()
        ordering = _read_order(torch_options, type(self).__name__)
        DataLoader.__init__(self, range(1), **ordering)  # type: ignore[arg-type]
        attributes = vars(self)
        del attributes["collate_fn"]  # it would hide the method
        attributes.update(arguments, _order=ordering)
        self._filtered = weakref.WeakValueDictionary[int, object]()
        self._pipeline = self._pipeline_type(attributes, arguments)

    def __setattr__(self, name: str, value: Any) -> None:
        if not hasattr(self, "_pipeline"):
            super().__setattr__(name, value)
        elif name in _VIEWS and hasattr(type(self), name):
            raise AttributeError(
                f"{name} cannot be assigned, since it only shows the loader's arguments: assign "
                "those, such as num_neighbors or input_nodes"
            )
        elif name in {*self._pipeline.names, "shuffle", "generator"} - {"batch_size"}:
            self._pipeline.assign(name, value)
        else:
            super().__setattr__(name, value)

    def refresh(self, nodes: object = None) -> None:
        """Read `data` again: new nodes, edges, times and weights, and every edit in place.

        Later epochs and calls give what a new loader would. An epoch under way ends on the graph
        that it began with. If the data is refused, the loader goes on with what it had.

            data.edge_index = torch.cat([data.edge_index, new_edges], dim=1)
            loader.refresh()

        Args:
            nodes: The only nodes whose attributes have been edited in place, so that no others
                are uploaded: ids or a mask; by type, `(type, nodes)` or a dict.
        """
        self._pipeline.update(refresh=True, nodes=nodes)

    def __iter__(self) -> "BatchIterator":  # type: ignore[override]
        return BatchIterator(self)

    _get_iterator = __iter__  # type: ignore[assignment]

    def _begin_epoch(self) -> EpochIterator[object]:
        pipeline = self._pipeline
        with pipeline.lock:
            self._check_collate_fn()
            engine, assemble, rewrite = pipeline.current()
            if pipeline.epochs.announced.epoch is not None:
                self.set_epoch(pipeline.epochs.announced.epoch)
            epoch = pipeline.epochs.upcoming(engine)
            if engine.config.schedule.sampler is not None:  # or the constructor has checked them
                for batch_list, _ in itertools.islice(epoch.remaining(), 1):
                    sizes.check_batches(engine.config, batch_list)
            pipeline.epochs.begin(epoch, engine)
        return pipeline.iterator_type(engine, epoch, assemble, rewrite)

    def __len__(self) -> int:
        self._pipeline.check_arguments()
        return len(self._pipeline.config.schedule)

    def __call__(self, index: object) -> Any:
        """Return one batch from the inputs at the given positions, outside any epoch."""
        self._check_collate_fn()
        return self.filter_fn(self._one_batch(index))

    def collate_fn(self, index: object) -> Any:  # type: ignore[override]
        """Make a batch for a loader around this one, with `transform` if `filter_per_worker`."""
        if not self.filter_per_worker:
            return self._one_batch(index)
        batch = self.filter_fn(self._one_batch(index))
        with contextlib.suppress(TypeError):  # such as a tuple, which has no weak references
            self._filtered[id(batch)] = batch
        return batch

    def filter_fn(self, batch: Any) -> Any:
        """Apply `transform` to a finished batch, unless `collate_fn` has just done so."""
        done = self._filtered.pop(id(batch), None) is not None
        return batch if done or self.transform is None else self.transform(batch)

    def _one_batch(self, index: object) -> object:
        snapshot, batch_list = self._next_call(index)
        return snapshot.batch(batch_list)

    def _next_call(self, index: object) -> tuple[Snapshot, BatchList]:
        """Count a call outside any epoch, and return what it samples from and its positions."""
        worker, pipeline = get_worker_info(), self._pipeline
        if worker and self.device.type == "cuda":
            raise RuntimeError(
                "a GPU loader cannot be called from a worker process, and needs none: give "
                "num_workers=0 to the loader around it"
            )
        with pipeline.lock:
            snapshot = pipeline.current()
            # A worker's count of calls is lost when it ends, but it has a new seed in each epoch.
            epoch = worker.seed if worker else pipeline.epochs.next_number
            batch_list = snapshot.engine.config.schedule.call(index, epoch, pipeline.epochs.calls)
            pipeline.epochs.calls += 1
        return snapshot, batch_list

    def _check_collate_fn(self) -> None:
        if getattr(self.collate_fn, "__func__", None) is not Loader.collate_fn:
            raise self._collate_fn_error()

    def _collate_fn_error(self) -> TypeError:
        return TypeError(
            f"{type(self).__name__} overrides collate_fn, which iterating would not call: batches "
            "are made ahead, several at a time. Override filter_fn or pass transform."
        )

    def set_epoch(self, epoch: int) -> None:
        """Set the number of the next epoch, from which later ones count on, and tell a sampler."""
        self._pipeline.epochs.set_next(whole_number(epoch, "epoch", 0))
        for sampler in self._pipeline.config.schedule.samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def describe(self) -> str:
        """Return a report on the back end, why it was chosen, and what lives where."""
        return report.describe(engine_of(self))

    def state_dict(self) -> dict[str, Any]:
        """Return how far the latest epoch has got, counting only the batches it has yielded."""
        with self._pipeline.lock:
            return self._pipeline.epochs.save(engine_of(self))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next epoch continue from a state of a loader with the same graph and options."""
        with self._pipeline.lock:
            self._pipeline.epochs.restore(engine_of(self), state_dict)

    def __getstate__(self) -> dict[str, Any]:
        pipeline, epochs = self._pipeline, self._pipeline.epochs
        pipeline.check_arguments()
        derived = {*pipeline.names, *_SAMPLERS, *SCHEDULE_OPTIONS, *_PRIVATE_ARGUMENTS}
        return {
            "version": migrations.PICKLE_VERSION,
            "arguments": pipeline.arguments["_order"] | pipeline.given(),
            "state": {
                "epoch": epochs.next_number,
                "calls": epochs.calls,
                "announced": epochs.announced.epoch,
                "resumed": self.state_dict() if epochs.resumed else None,
                "attributes": {k: v for k, v in vars(self).items() if k not in derived},
            },
        }

    def __setstate__(self, saved: dict[str, Any]) -> None:
        saved = migrations.loader_pickle(saved, type(self)._constructor)
        type(self)._constructor(self, **saved["arguments"])
        state, epochs = saved["state"], self._pipeline.epochs
        vars(self).update(state["attributes"])
        epochs.next_number, epochs.calls = state["epoch"], state["calls"]
        epochs.announced.epoch = state["announced"]
        if state["resumed"]:
            self.load_state_dict(state["resumed"])

    @contextlib.contextmanager
    def _without_workers(self, *args: object, **kwargs: object) -> Iterator[None]:
        """Do nothing, since there are no workers to configure."""
        yield

    enable_cpu_affinity = enable_multithreading = enable_memory_log = _without_workers


def engine_of(loader: Loader) -> Engine:
    """Return a loader's engine, for its arguments and data as they are now."""
    return loader._pipeline.current().engine


class BatchIterator:
    """One epoch of a loader. It follows edits of the data, and threads may share it.

    The epoch begins at the first `next`, so making an iterator, as Lightning does, skips none.
    A batch is counted when it is delivered. One whose transform has raised is counted when the
    caller asks for another, and is thus skipped, as by a DataLoader.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._iterator: EpochIterator[object] | None = None
        self._over = self._uncounted = False
        self._lock = threading.RLock()

    def __iter__(self) -> "BatchIterator":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        with self._lock:
            self._count()
            batch = self._make()
            try:
                self._uncounted = True
                batch = self._loader.filter_fn(batch)
            except BaseException as error:
                if not isinstance(error, Exception):  # Ctrl-C is not the batch's fault
                    self._uncounted = False
                raise
            self._count()
            return batch

    def _make(self) -> object:
        if self._over:
            raise StopIteration
        self._iterator = self._iterator or self._loader._begin_epoch()
        if self._iterator.engine.edited_attributes():
            self._iterator.close()  # what was made ahead has the old values
            self._iterator = self._loader._pipeline.follow_edits(self._iterator)
        try:
            return self._iterator.make()
        except StopIteration:
            self._count()
            raise

    def _count(self) -> None:
        """Count the batch that has been made, if there is one, and notice the epoch's end."""
        if self._iterator:
            if self._uncounted:
                self._iterator.epoch.batch += 1
            self._uncounted = False
            if self._iterator.is_over:  # let go of the engine, which the loader may replace
                self._over, self._iterator = True, None
