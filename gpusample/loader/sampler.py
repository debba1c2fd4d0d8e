"""The sampler that serves single requests, and plugs into PyG's loaders."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, Self, TypeVar

import torch
from torch.utils.data import get_worker_info
from torch_geometric.sampler import (
    BaseSampler,
    EdgeSamplerInput,
    HeteroSamplerOutput,
    NegativeSampling,
    NodeSamplerInput,
    SamplerOutput,
)
from torch_geometric.sampler.base import SubgraphType

from gpusample import migrations
from gpusample.backends.select import Device
from gpusample.core.reporting import BATCH, ranged
from gpusample.core.seeds import BatchList, MixedSeeds, SeedList
from gpusample.core.times import floats_of
from gpusample.engine import report
from gpusample.engine.config import SamplerConfig
from gpusample.engine.engine import Engine
from gpusample.engine.schedule import Schedule
from gpusample.loader.pipeline import Pipeline, Snapshot
from gpusample.pyg import batches, sizes
from gpusample.pyg.attributes import HeldObjects
from gpusample.pyg.config import Arguments, Graph, Nodes, NumNeighborsLike, Times
from gpusample.pyg.graph import GraphData, Structure, unwrapped
from gpusample.pyg.links import check_exclusion
from gpusample.pyg.nodes import LoaderInputs, NamedArgument, read_nodes
from gpusample.pyg.times import at_times
from gpusample.pyg.values import read_seed

T = TypeVar("T")
# The arguments that say how to sample, which a loader takes from its `neighbor_sampler`.
OPTIONS = (
    *("num_neighbors", "replace", "subgraph_type", "disjoint", "directed"),
    *("temporal_strategy", "time_attr", "time_window", "strict_time", "weight_attr", "strategy"),
)
_PLANNED_SEEDS = 1024  # in the request that memory is planned for. Larger ones still work.
_OWN_ATTRIBUTES = ("_pipeline", "_loader")
_NO_INPUT_IDS = NamedArgument("input_id", None)


class _RequestPipeline(Pipeline):
    """The pipeline of a sampler that belongs to no loader. Requests read it without a lock."""

    checks_at_next_use = False
    editable = ("num_neighbors",)

    def __init__(self, arguments: dict[str, Any], names: Collection[str]) -> None:
        self._edited_before: set[str] = set()  # the attributes edited between two requests
        self._refreshing = False
        super().__init__(arguments, names)

    def read_config(self, given: Arguments, data: GraphData, structure: Structure) -> SamplerConfig:
        check_exclusion(given["exclude_edges"])
        direction = given["sample_direction"]
        if direction not in ("forward", "backward"):
            raise ValueError(f"sample_direction={direction!r} is not 'forward' or 'backward'")
        for name in ("time_attr", "exclude_edges", "true_negatives"):
            if direction == "backward" and given[name] not in (None, False):
                raise NotImplementedError(f"{name} needs sample_direction='forward'")
        config = super().read_config(given | {"prefetch": 0}, data, structure)
        return config.reversed() if direction == "backward" else config

    def read_inputs(
        self, given: Arguments, structure: Structure, config: SamplerConfig
    ) -> LoaderInputs:
        """Return a request to plan memory by: nodes from all over the graph, at its latest time."""
        counts = structure.shape.num_nodes
        share = max(_PLANNED_SEEDS // max(len(counts), 1), 1)
        lists = [torch.empty(0, dtype=torch.int64, device="cpu")]
        for count in counts:
            size = min(share, count)
            lists.append(torch.arange(size, device="cpu") * (count // max(size, 1)))
        ids, times = torch.cat(lists), None
        if config.is_temporal:
            known = [e.times for e in config.edges if e.times is not None and len(e.times)]
            times = torch.full_like(ids, max((int(own.max()) for own in known), default=0))
            times = floats_of(times) if config.time_rule.dtype.is_floating_point else times
        ends = torch.tensor([*map(len, lists[1:])], device="cpu").cumsum(0).tolist()
        seed_lists = tuple(SeedList(node_type, ids) for node_type in range(len(counts)))
        seeds = at_times(
            MixedSeeds(len(ids), seed_lists, ends=tuple(ends)), times, config.time_rule, False
        )
        return LoaderInputs(seeds, structure.node_types or (None,), ())

    def read_schedule(self, given: Arguments, count: int, changed: Collection[str]) -> Schedule:
        return Schedule(count, None, sampler=[range(count)], seed=read_seed(given["seed"]))

    def update(
        self, changes: Mapping[str, Any] | None = None, refresh: bool = False, nodes: object = None
    ) -> Snapshot:
        with self.lock:
            # This is noted first, so that a change during the update is seen by the next request.
            held = HeldObjects(unwrapped((changes or {}).get("data", self.arguments["data"])))
            self._refreshing = refresh
            try:
                snapshot = super().update(changes, refresh, nodes)
            finally:
                self._refreshing = False
            self._held = held
            return snapshot

    def current(self) -> Snapshot:
        """Return the snapshot at once, unless a cheap check finds that something has changed."""
        snapshot = self.snapshot
        if snapshot and (self._refreshing or not self._is_outdated(snapshot.engine)):
            return snapshot
        del snapshot  # so that the old engine's memory can be freed
        with self.lock:
            edited = self.snapshot.engine.edited_attributes() if self.snapshot else []
            for attribute in edited:
                if attribute.name in self._edited_before:
                    self.stop_copying(attribute)
                self._edited_before.add(attribute.name)
            return self.update()

    def _is_outdated(self, engine: Engine) -> bool:
        edited = bool(engine.edited_attributes())
        return edited or self._held.has_changed() or self.has_edited_arguments()


class GPUNeighborSampler(BaseSampler):
    """PyG's `NeighborSampler` on the device, which also gives finished batches on request.

    A batch is the one that `GPUNeighborLoader` gives for the same seeds. Any number of threads may
    ask at once. A request gets the current attributes, and the edges as of the last `refresh`.

        sampler = GPUNeighborSampler(data, [10, 10], time_attr="time")
        batch = sampler.sample([4, 8, 15], time=now, seed=0)
        out = model(batch.x, batch.edge_index)[: batch.batch_size]

    Assigning an argument takes effect at once, or raises an error and changes nothing.

    Args:
        data: The graph: a `Data`, a `HeteroData`, a `(FeatureStore, GraphStore)` pair, or the
            result of `gpusample.load`.
        num_neighbors: How many neighbors each node gets in each hop, as in `[15, 10]`. -1 takes
            all. With types, this may be a dict of such lists by edge type.
        replace: Sample with replacement.
        subgraph_type: "directional" keeps the sampled edges, "bidirectional" adds their reverses,
            and "induced" takes all edges between the sampled nodes.
        disjoint: Give each seed a subgraph of its own. `time_attr` implies it.
        temporal_strategy: "uniform" samples from all edges that are old enough, and "last" takes
            the newest of them.
        time_attr: The name of the nodes' or the edges' times, which are integers or floats. A seed
            samples nothing that is later than its own time.
        weight_attr: The name of the edges' weights, in proportion to which they are sampled.
        is_sorted: Ignored, since the edges are indexed either way.
        share_memory: Ignored, since there are no workers.
        directed: Deprecated. False means `subgraph_type="induced"`.
        sample_direction: "forward" samples the edges into a node, and "backward" those out of it.
        device: Where sampling runs and batches land. None is the GPU that `data` is on, else the
            current GPU, else the CPU. "auto" is the GPU with most free memory.
        seed: Makes the nth request that has no seed of its own draw the same in every run. With
            None, such requests draw from torch's generator.
        edge_ids: False leaves out `e_id`, which halves the graph's memory unless an edge attribute
            needs the ids.
        progress: Show a bar during set-up. None shows it on a terminal, after a second of work.
        memory_budget: The most device memory to use, in bytes or like "8GiB".
        time_window: With `time_attr`, sample only what is at most this much older than the seed.
        strict_time: True samples only what is earlier than the seed's time, and False that time
            too, as PyG does. None is True for links that are edges at their own times, else False.
        host_ids: True makes `sample` put `n_id`, `e_id` and `input_id` on the host, or name some of
            them. The other two methods give all their ids on the host.
        exclude_edges: For `sample_from_edges`. "target" drops the links from the sampled edges,
            and "target_and_reverse" drops their reverses too.
        strategy: "labor" makes a hop's nodes agree on their neighbors. Each one's sample is as
            uniform and as large, and a batch has far fewer nodes, but all their edges are read.
        true_negatives: For `sample_from_edges`. Draw a negative again while it is an edge or one of
            the links.
        custom_cls: The class of the batches, if `data` is a pair of stores.
    """

    _pipeline: Pipeline
    _loader: object = None  # the loader that this sampler belongs to, if any

    def __init__(
        self,
        data: Graph,
        num_neighbors: NumNeighborsLike,
        subgraph_type: SubgraphType | str = "directional",
        replace: bool = False,
        disjoint: bool = False,
        temporal_strategy: Literal["uniform", "last"] = "uniform",
        time_attr: str | None = None,
        weight_attr: str | None = None,
        is_sorted: bool = False,
        share_memory: bool = False,
        directed: bool = True,
        sample_direction: Literal["forward", "backward"] = "forward",
        *,
        device: Device = None,
        seed: int | None = None,
        edge_ids: bool = True,
        progress: bool | None = None,
        memory_budget: int | str | None = None,
        time_window: float | None = None,
        strict_time: bool | None = None,
        host_ids: bool | str | Collection[str] = False,
        exclude_edges: Literal["target", "target_and_reverse"] | None = None,
        strategy: Literal["uniform", "labor"] = "uniform",
        true_negatives: bool = False,
        custom_cls: type | None = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name != "self"}
        arguments["num_neighbors"] = copy.deepcopy(num_neighbors)
        self._pipeline = _RequestPipeline(arguments, list(arguments))

    @classmethod
    def _of(cls, loader: object, pipeline: Pipeline) -> Self:
        """Return a loader's sampler, which is on the loader's pipeline."""
        sampler = object.__new__(cls)
        sampler._loader, sampler._pipeline = loader, pipeline
        return sampler

    def sample(self, nodes: Nodes, time: Times | None = None, seed: int | None = None) -> GraphData:
        """Return a finished `Data` or `HeteroData` around some nodes, on the sampler's device.

        Args:
            nodes: Ids or a mask; for a heterogeneous graph `(type, ids)`, or a dict of ids by type.
            time: With `time_attr`, one time for all nodes or one for each, by type if `nodes` is a
                dict. None takes the nodes' own.
            seed: The same seed gives the same batch, whatever else has been asked for.
        """
        if nodes is None:
            raise TypeError("nodes must be node ids or a mask, not None")
        engine, assemble, _ = self._pipeline.current()
        given = NamedArgument("nodes", nodes), NamedArgument("time", time), _NO_INPUT_IDS
        inputs = read_nodes(*given, assemble.structure, engine.config)
        return self._answer(
            engine, inputs, seed, lambda batch_list: assemble(engine.batch(batch_list), inputs)
        )

    def sample_from_nodes(  # type: ignore[override]
        self, index: NodeSamplerInput
    ) -> SamplerOutput | HeteroSamplerOutput:
        """Return the ids of a subgraph around some nodes, on the host, for PyG's `NodeLoader`."""
        engine, assemble, _ = self._pipeline.current()
        inputs = batches.node_inputs(index, assemble.structure, engine.config)
        batch = self._answer(engine, inputs, None, engine.ids)
        return batches.output(batch, index, inputs, assemble.structure)

    def sample_from_edges(
        self, index: EdgeSamplerInput, neg_sampling: NegativeSampling | None = None
    ) -> SamplerOutput | HeteroSamplerOutput:
        """Return the ids of a subgraph around some links and their negatives, for `LinkLoader`."""
        engine, assemble, _ = self._pipeline.current()
        rules = neg_sampling, self.exclude_edges, self.true_negatives
        inputs = batches.link_inputs(index, *rules, assemble.structure, engine.config)
        batch = self._answer(engine, inputs, None, engine.ids)
        return batches.output(batch, index, inputs, assemble.structure)

    def _answer(
        self, engine: Engine, inputs: LoaderInputs, seed: int | None, make: Callable[[BatchList], T]
    ) -> T:
        worker = get_worker_info()
        if worker and engine.config.device.type == "cuda":
            raise RuntimeError(
                "a GPU sampler cannot be called from a worker process, and needs none: give "
                "num_workers=0 to the loader around it"
            )
        schedule, path = engine.config.schedule, [0]
        if seed is not None:
            schedule = dataclasses.replace(schedule, seed=read_seed(seed))
        elif worker:  # its count of requests is lost when it ends, but it has a new seed each epoch
            path = [worker.seed, next(self._pipeline.requests)]
        else:
            path = [next(self._pipeline.requests)]
        batch_list = schedule.for_request(inputs.seeds, *path)
        sizes.check_batches(engine.config, batch_list)
        return engine.retry_on_oom(lambda: ranged(BATCH, make)(batch_list), "for this request")

    def refresh(self, nodes: Nodes | None = None) -> None:
        """Read `data` again: new nodes, edges, times and weights, and every edit in place.

        Requests on other threads get the old graph until the new one is ready. If the data is
        refused, the sampler goes on with what it had.

        Args:
            nodes: The only nodes whose attributes have been edited in place, so that no others
                are uploaded: ids or a mask; by type, `(type, nodes)` or a dict.
        """
        self._pipeline.update(refresh=True, nodes=nodes)

    def describe(self) -> str:
        """Return a report on the back end, why it was chosen, and what lives where."""
        return report.describe(self._pipeline.current().engine)

    def __getattr__(self, name: str) -> Any:
        if name not in _PARAMETERS:
            raise AttributeError(f"a gpusample sampler has no attribute {name!r}")
        if name == "num_neighbors":
            return self._pipeline.show_fanouts()
        is_argument = name in self._pipeline.names  # a loader lacks some of the sampler's
        return self._pipeline.arguments[name] if is_argument else _PARAMETERS[name].default

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *_PARAMETERS]

    def __setattr__(self, name: str, value: Any) -> None:
        is_subclass = type(self) is not GPUNeighborSampler
        is_argument = name in _PARAMETERS and "_pipeline" in vars(self)
        if name in _OWN_ATTRIBUTES or (is_subclass and not is_argument):
            super().__setattr__(name, value)
        elif self._loader is None and is_argument:
            self._pipeline.assign(name, value)
        elif self._loader is None:
            raise AttributeError(
                f"{name} cannot be assigned on a gpusample sampler, which takes only its arguments"
            )
        elif name in OPTIONS:  # Lightning repeats a loader's assignments on those it rebuilds
            setattr(self._loader, name, value)
        else:
            raise AttributeError(
                f"{name} cannot be assigned on a gpusample loader's sampler, which takes only "
                f"{', '.join(OPTIONS)}. For another graph, assign loader.data."
            )

    def __getstate__(self) -> dict[str, Any]:
        given = self._pipeline.given()
        added = {name: value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES}
        return {
            "version": migrations.PICKLE_VERSION,
            "arguments": {name: given[name] for name in _PARAMETERS if name in given},
            "state": {"attributes": added},
        }

    def __setstate__(self, saved: object) -> None:
        current = migrations.sampler_pickle(saved)
        self.__dict__.update(current["state"]["attributes"])
        GPUNeighborSampler.__init__(self, **current["arguments"])


_PARAMETERS = inspect.signature(GPUNeighborSampler).parameters


def options_of(sampler: object) -> dict[str, object]:
    """Return the options of sampling that a loader takes from its `neighbor_sampler`."""
    methods = "sample_from_nodes", "sample_from_edges"
    own = (getattr(type(sampler), m, None) is getattr(GPUNeighborSampler, m) for m in methods)
    if not (isinstance(sampler, GPUNeighborSampler) and all(own)):
        raise TypeError(
            f"neighbor_sampler is a {type(sampler).__name__}, which cannot run on the device. "
            "Pass its options to the loader; loaders over the same data share one graph anyway."
        )
    if sampler.sample_direction != "forward":
        raise ValueError(
            "neighbor_sampler samples backward, which the GPU loaders do not: flip edge_index, or "
            "give the sampler to PyG's NodeLoader or LinkLoader"
        )
    given = sampler._pipeline.given()
    return {name: given[name] for name in OPTIONS}
