"""The sampler that serves single requests, and plugs into PyG's loaders."""

import copy
import dataclasses
import itertools
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any, Self, TypeVar

from torch.utils.data import get_worker_info
from torch_geometric.sampler import (
    BaseSampler,
    EdgeSamplerInput,
    NegativeSampling,
    NodeSamplerInput,
)
from torch_geometric.sampler.base import SubgraphType

from gpusample.adapter.fanouts import ShownFanouts
from gpusample.adapter.inputs import Given, Inputs, read_nodes
from gpusample.adapter.settings import read_seed
from gpusample.adapter.structure import unwrapped
from gpusample.backends.select import Device
from gpusample.core.ranges import BATCH, ranged
from gpusample.core.seeds import Run
from gpusample.engine import report
from gpusample.sampler import backward, contract
from gpusample.sampler.reading import BareReading, Held, Reading, SamplerArguments, read, read_again

T = TypeVar("T")
# The arguments that say how to sample, which a loader takes from its `neighbor_sampler`.
OPTIONS = (
    *("num_neighbors", "replace", "subgraph_type", "disjoint", "directed"),
    *("temporal_strategy", "time_attr", "time_window", "strict_time", "weight_attr", "strategy"),
)
_NO_INPUT_IDS = Given("input_id", None)


class GPUNeighborSampler(BaseSampler):
    """PyG's `NeighborSampler` on the device, which also gives finished batches on request.

    A batch is the one that `GPUNeighborLoader` gives for the same seeds. Any number of threads may
    ask at once. A request gets the current attributes, and the edges as of the last `refresh`.

        sampler = GPUNeighborSampler(data, [10, 10], time_attr="time")
        batch = sampler.sample([4, 8, 15], time=now, seed=0)
        out = model(batch.x, batch.edge_index)[: batch.batch_size]

    It takes PyG's arguments in PyG's order, of which `is_sorted` and `share_memory` do nothing.
    The others are as in the loaders, and so is the effect of assigning one.

    Args:
        seed: Makes the nth request that has no seed of its own draw the same in every run. With
            None, such requests draw from torch's generator.
        host_ids: For `sample`. The other two methods give all their ids on the host.
        exclude_edges, true_negatives: For `sample_from_edges`.
    """

    _given: SamplerArguments
    _reading: Reading | BareReading
    _shown: ShownFanouts
    _requests: Iterator[int]  # numbers those that have no seed
    _refreshing = False

    def __init__(
        self,
        data: Any,
        num_neighbors: Any,
        subgraph_type: SubgraphType | str = "directional",
        replace: bool = False,
        disjoint: bool = False,
        temporal_strategy: str = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        is_sorted: bool = False,
        share_memory: bool = False,
        directed: bool = True,
        sample_direction: str = "forward",
        *,
        device: Device = None,
        seed: int | None = None,
        edge_ids: bool = True,
        progress: bool | None = None,
        memory_budget: int | str | None = None,
        time_window: float | None = None,
        strict_time: bool | None = None,
        host_ids: bool | str | Collection[str] = False,
        exclude_edges: str | None = None,
        strategy: str = "uniform",
        true_negatives: bool = False,
        custom_cls: type | None = None,
    ) -> None:
        self._open({name: value for name, value in locals().items() if name != "self"})

    def _open(self, arguments: dict[str, Any], reading: Reading | None = None) -> None:
        self._given = SamplerArguments()
        vars(self._given).update(arguments, num_neighbors=copy.deepcopy(arguments["num_neighbors"]))
        self._reading = reading or read(self._given)
        self._shown, self._requests = ShownFanouts(), itertools.count()
        self._lock = threading.RLock()
        self._shown.show(self._given.num_neighbors)

    def sample(self, nodes: Any, time: Any = None, seed: int | None = None) -> Any:
        """A finished `Data` or `HeteroData` around some nodes, on the sampler's device.

        Args:
            nodes: Ids or a mask; for a heterogeneous graph `(type, ids)`, or a dict of ids by type.
            time: With `time_attr`, one time for all nodes or one for each, by type if `nodes` is a
                dict. None takes the nodes' own.
            seed: The same seed gives the same batch, whatever else has been asked for.
        """
        if nodes is None:
            raise TypeError("nodes must be node ids or a mask, not None")
        reading = self._follow()
        given = Given("nodes", nodes), Given("time", time), _NO_INPUT_IDS
        inputs = read_nodes(*given, reading.structure, reading.source.settings.options.on_host)
        engine, assemble, _ = reading.current
        rewrite = backward.turned_back if reading.backward else None
        return self._answer(
            reading, inputs, seed, lambda run: assemble(engine.batch(run, rewrite), inputs)
        )

    def sample_from_nodes(self, index: NodeSamplerInput) -> Any:  # type: ignore[override]
        """PyG's `SamplerOutput` or `HeteroSamplerOutput` around some nodes, on the host."""
        reading = self._follow()
        options = reading.source.settings.options.on_host
        return self._output(reading, index, contract.node_inputs(index, reading.structure, options))

    def sample_from_edges(
        self, index: EdgeSamplerInput, neg_sampling: NegativeSampling | None = None
    ) -> Any:
        """The same around some links, and the negatives that it draws for them."""
        reading = self._follow()
        options = reading.source.settings.options.on_host
        rules = neg_sampling, self.exclude_edges, self.true_negatives
        inputs = contract.link_inputs(index, *rules, reading.structure, options)
        return self._output(reading, index, inputs)

    def _output(
        self, reading: Reading, index: NodeSamplerInput | EdgeSamplerInput, inputs: Inputs
    ) -> Any:
        batch = self._answer(reading, inputs, None, reading.current.engine.ids)
        batch = backward.turned_back(batch) if reading.backward else batch
        return contract.output(batch, index, inputs, reading.structure)

    def _answer(
        self, reading: Reading, inputs: Inputs, seed: int | None, make: Callable[[Run], T]
    ) -> T:
        engine, worker = reading.current.engine, get_worker_info()
        if worker and engine.backend.device.type == "cuda":
            raise RuntimeError(
                "a GPU sampler cannot be called from a worker process, and needs none: give "
                "num_workers=0 to the loader around it"
            )
        schedule, path = engine.request.schedule, [0]
        if seed is not None:
            schedule = dataclasses.replace(schedule, seed=read_seed(seed))
        elif worker:  # its count of requests is lost when it ends, but it has a new seed each epoch
            path = [worker.seed, next(self._requests)]
        else:
            path = [next(self._requests)]
        run = schedule.bringing(inputs.seeds, *path)
        reading.source.check_size(engine.request, run)
        return engine.making_room(lambda: ranged(BATCH, make)(run), "for this request")

    def refresh(self, nodes: object = None) -> None:
        """Reads `data` again: new nodes, edges, times and weights, and every edit in place.

        Requests on other threads get the old graph until the new one is ready. If the data is
        refused, the sampler goes on with what it had.

        Args:
            nodes: The only nodes whose attributes have been edited in place, so that no others
                are uploaded: ids or a mask; by type, `(type, nodes)` or a dict.
        """

        def let_go() -> None:
            self._reading = BareReading.of(self._read())

        with self._lock:
            source = self._read().source
            self._refreshing = True
            try:
                self._reading = read_again(self._given, source, nodes, let_go)
            finally:
                self._refreshing = False

    def describe(self) -> str:
        """The back end and why it was chosen, and what lives where."""
        return report.describe(self._read().current.engine)

    def _read(self) -> Reading:
        """The reading for the arguments as they are now."""
        if self._shown.is_edited():
            with self._lock:
                if (edited := self._shown.take()) is not None:
                    self.num_neighbors = edited
        if isinstance(reading := self._reading, Reading):
            return reading
        with self._lock:  # which waits for `refresh`. If that has failed, the engine is made again.
            if isinstance(self._reading, BareReading):
                self._reading = self._reading.finish()
            return self._reading

    def _follow(self) -> Reading:
        """Return the reading for the attributes as they are now, as a loader's epoch has them."""
        # While `refresh` holds the lock, requests get the old graph without waiting for it.
        if self._read().is_outdated() and self._lock.acquire(blocking=not self._refreshing):
            try:
                self._catch_up()
            finally:
                self._lock.release()
        return self._read()

    def _catch_up(self) -> None:
        if (old := self._read()).is_outdated():
            held = Held(unwrapped(old.source.graph))
            readable = old.source.keep_up(old.current.engine)
            # The old engine goes first, so that its copies leave room for the new ones.
            self._reading = BareReading.of(old) if readable else old._replace(held=held)

    def _arguments(self) -> dict[str, Any]:
        """Those of a sampler like this one."""
        self._read()
        return vars(self._given)

    def __getattr__(self, name: str) -> Any:
        if name == "device":
            return self._read().current.engine.backend.device
        if name == "num_neighbors":
            self._read()
            return self._shown.show(self._given.num_neighbors)
        if name.startswith("_") or name not in vars(self._given):
            raise AttributeError(f"a gpusample sampler has no attribute {name!r}")
        return getattr(self._given, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """An argument takes effect at once. If it is refused, nothing changes."""
        if name.startswith("_") or (type(self) is not GPUNeighborSampler and not self._owns(name)):
            return super().__setattr__(name, value)
        if name not in vars(self._given):
            raise AttributeError(
                f"{name} cannot be assigned on a gpusample sampler, which takes only its arguments"
            )
        with self._lock:
            given = copy.copy(self._given)
            setattr(given, name, value)
            given.directed = given.directed or name == "subgraph_type"
            self._reading = read(given, None if name in ("data", "custom_cls") else self._reading)
            self._given = given
            self._shown.show(given.num_neighbors)
        return None

    def _owns(self, name: str) -> bool:
        """Whether an attribute is an argument, and not one that a subclass has added."""
        return "_given" in vars(self) and name in vars(self._given)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        reading = self._read()
        twin._open(self._arguments(), reading._replace(source=copy.copy(reading.source)))
        return twin

    def __getstate__(self) -> Any:
        """The arguments, and the attributes that a subclass has added."""
        runtime = "_given", "_reading", "_shown", "_requests", "_lock", "_refreshing"
        return self._arguments(), {k: v for k, v in vars(self).items() if k not in runtime}

    def __setstate__(self, saved: Any) -> None:
        self.__dict__.update(saved[1])
        self._open(saved[0])
