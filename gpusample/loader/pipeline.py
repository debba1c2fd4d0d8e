"""The one owner of a loader's or a sampler's arguments, checked config, data and engine."""

import copy
import dataclasses
import functools
import itertools
import threading
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch_geometric.sampler import EdgeSamplerInput, NodeSamplerInput, NumNeighbors

from gpusample.backends.select import choose_device
from gpusample.core.changes import Watch
from gpusample.core.reporting import BATCH, ranged, warn_once
from gpusample.core.seeds import BatchList
from gpusample.engine import report
from gpusample.engine.config import Fanouts, SamplerConfig
from gpusample.engine.engine import Engine, EpochIterator
from gpusample.engine.fetcher import Rewrite
from gpusample.engine.schedule import Schedule
from gpusample.engine.update import GraphUpdate, Rows, with_old_tensors
from gpusample.pyg import sizes
from gpusample.pyg.attributes import AttributeKinds, Attributes, read_attributes
from gpusample.pyg.batches import Assembler, reserved_names, transformed
from gpusample.pyg.config import Arguments, complete_config, read_config
from gpusample.pyg.graph import (
    GraphData,
    IndexedGraph,
    Structure,
    data_device,
    read_structure,
    replaces_edges,
    unwrapped,
)
from gpusample.pyg.nodes import LoaderInputs, read_rows
from gpusample.pyg.stores import is_store_pair, read_stores
from gpusample.storage.attributes import Attribute, read_again

# These arguments are read at each use, or never, so assigning one needs no new config.
_READ_AT_EACH_USE = {
    "num_neighbors",
    "transform",
    "transform_sampler_output",
    "filter_per_worker",
    "is_sorted",
    "neighbor_sampler",
}


class Snapshot(NamedTuple):
    """The engine and converters for one version of the data. An epoch or a request holds one."""

    engine: Engine
    assemble: Assembler  # turns the engine's batch into PyG's
    rewrite: Rewrite | None  # applies `transform_sampler_output`

    def batch(self, batch_list: BatchList) -> Any:
        """Return the only batch of `batch_list`, in PyG's form."""
        sizes.check_batches(self.engine.config, batch_list)
        make = ranged(BATCH, lambda: self.assemble(self.engine.batch(batch_list, self.rewrite)))
        return self.engine.retry_on_oom(make, "for this batch")


class Pipeline:
    """Keeps an engine that matches some arguments and their data. All changes go through `update`.

    A subclass says what batches start from, in `read_inputs` and `read_schedule`.
    """

    # A loader checks assigned arguments together at its next use, since one may need another. A
    # sampler checks each at once.
    checks_at_next_use: ClassVar[bool] = True
    editable: ClassVar[tuple[str, ...]] = ()  # the arguments whose edits in place take effect
    assembler_type: ClassVar[type[Assembler]] = Assembler

    graph: GraphData | IndexedGraph
    kinds: AttributeKinds
    inputs: LoaderInputs
    config: SamplerConfig
    attributes: Attributes

    def __init__(self, arguments: dict[str, Any], names: Collection[str]) -> None:
        """Check the `arguments` that `names` lists, and make the first engine.

        The pipeline keeps that dict up to date. Its "device" becomes the one that was chosen.
        """
        self.arguments, self.names = arguments, frozenset(names)
        self.lock = threading.RLock()
        self.requests = itertools.count()  # numbers the requests that have no seed of their own
        self.snapshot: Snapshot | None = None  # None while an engine is being replaced
        self.assigned = {"data"}  # since the last update. The first one thus reads everything.
        self._shown: dict[str, tuple[Any, object]] = {}  # copies in PyG's forms, with their state
        self._editable_state: object = None
        self._uncopied: set[str] = set()  # the attributes that each batch reads from the data
        self._refresh_failed = False
        arguments["_device_asked"], arguments["_choice"] = arguments["device"], None
        self.update()

    def read_config(self, given: Arguments, data: GraphData, structure: Structure) -> SamplerConfig:
        """Check the options of sampling."""
        return read_config(given, data, structure)

    def read_inputs(
        self, given: Arguments, structure: Structure, config: SamplerConfig
    ) -> LoaderInputs:
        """Check what batches start from."""
        raise NotImplementedError

    def read_fanouts(self, given: Arguments, structure: Structure) -> Fanouts:
        """Check the fanouts, which are read again for each epoch."""
        return sizes.read_fanouts(given.get("num_neighbors", ()), structure)

    def read_schedule(self, given: Arguments, count: int, changed: Collection[str]) -> Schedule:
        """Check the order of `count` inputs. `changed` names the arguments that are new."""
        raise NotImplementedError

    def before_change(self, assigned: bool) -> None:
        """React to an assignment, or else a refresh, before it replaces the config."""

    def assign(self, name: str, value: Any) -> None:
        """Set an argument, and the others that it implies."""
        with self.lock:
            changes = self.implied_by(name, value)
            if "num_neighbors" in changes:
                self._shown.pop("num_neighbors", None)
            if self.checks_at_next_use:
                self.arguments.update(changes)
                self.assigned |= self._needing_config(changes)
            else:
                self.update(changes)

    def implied_by(self, name: str, value: Any) -> dict[str, Any]:
        """Return all the arguments that change if `name` is set to `value`."""
        if name == "subgraph_type":
            return {name: value, "directed": True}
        if name == "device":
            choice = choose_device(value, data_device(unwrapped(self.graph)))
            return {"device": choice.device, "_device_asked": value, "_choice": choice}
        return {name: value}

    def given(self) -> dict[str, Any]:
        """Return the arguments of a constructor that would make a pipeline like this one."""
        with self.lock:
            self._take_edits()
            given = {name: self.arguments[name] for name in self.names}
            return given | {"device": self.arguments["_device_asked"]}

    def current(self) -> Snapshot:
        """Return the snapshot for the arguments and the attributes as they are now."""
        return self.update()

    def check_arguments(self) -> None:
        """Take in any changed argument. If there is none, leave the data unread."""
        with self.lock:
            self._take_edits()
            if self.assigned:
                self.update()

    def update(
        self, changes: Mapping[str, Any] | None = None, refresh: bool = False, nodes: object = None
    ) -> Snapshot:
        """Take in `changes`, earlier assignments and the data's attributes, or refuse them all.

        With `refresh`, the edges are read again too, and `nodes` is that of the public `refresh`.
        """
        with self.lock:
            self._take_edits()
            changes = changes or {}
            changed = self.assigned | self._needing_config(changes)
            try:
                return self._update(self.arguments | dict(changes), changed, refresh, nodes)
            except BaseException:
                if refresh:
                    self._refresh_failed = True
                raise

    def _update(
        self, arguments: dict[str, Any], changed: set[str], refresh: bool, nodes: object
    ) -> Snapshot:
        is_new = bool(changed) or refresh
        if is_new:
            self.before_change(bool(changed))
            graph, kinds = self.read_data(arguments, changed, refresh)
            config, inputs = self._read_arguments(arguments, changed, graph, kinds)
        else:
            graph, kinds, inputs, config = self.graph, self.kinds, self.inputs, self.config
        structure = kinds.structure
        rows = None if nodes is None else read_rows(nodes, structure)
        if rows is not None:
            seeds = with_old_tensors(config.seeds, self.config.seeds)
            config = dataclasses.replace(config, seeds=seeds)
            inputs = dataclasses.replace(inputs, seeds=seeds)
        attributes = self._read_attributes(graph, kinds, inputs, config, is_new)
        fanouts = self.read_fanouts(arguments, structure)
        transform = arguments.get("transform_sampler_output")

        if not is_new and self._engine_fits(fanouts, transform is not None, attributes):
            assert self.snapshot
            engine = self.snapshot.engine
        else:
            config = complete_config(config, arguments, structure, fanouts, attributes.by_type)
            sizes.check_job(config, structure)
            config = self.add_attributes(config, inputs, unwrapped(graph))
            moves = not changed.isdisjoint(("device", "memory_budget"))
            engine = self._replace_engine(config, moves, refresh, rows)

        rewrite = transform and functools.partial(transformed, transform, structure, inputs.seeds)
        assemble = self.assembler_type(structure, attributes.template, inputs, config.deferred)
        self.graph, self.kinds, self.inputs = graph, kinds, inputs
        self.config, self.attributes = engine.config, attributes
        self.arguments.update(arguments)
        self.assigned, self._editable_state = set(), self.editable_state()
        if is_new:
            self._shown.pop("input_data", None)
        self.snapshot = Snapshot(engine, assemble, rewrite)
        return self.snapshot

    def add_attributes(
        self, config: SamplerConfig, inputs: LoaderInputs, data: GraphData
    ) -> SamplerConfig:
        """Return the config with any attributes that batches have and the data does not."""
        return config

    def _needing_config(self, names: Collection[str]) -> set[str]:
        return set(names) - _READ_AT_EACH_USE

    def read_data(
        self, arguments: Arguments, changed: set[str], refresh: bool
    ) -> tuple[GraphData | IndexedGraph, AttributeKinds]:
        """Return the graph, and the kinds of its attributes. Data without edges keeps the old."""
        graph, is_first = arguments["data"], not hasattr(self, "graph")
        if is_store_pair(graph):
            if not refresh and changed.isdisjoint(("data", "custom_cls")):
                return self.graph, self.kinds
            graph = read_stores(graph[0], graph[1], arguments.get("custom_cls"))
            return graph, AttributeKinds(read_structure(graph), by_rows=True)
        if not is_first:
            is_read_again = refresh or "data" in changed
            if not (is_read_again and replaces_edges(graph, self.kinds.structure)):
                return graph, self.kinds
        kinds = AttributeKinds(read_structure(graph))
        if refresh and graph is self.graph:
            kinds.expect(self.kinds)
        return graph, kinds

    def _read_arguments(
        self, arguments: dict[str, Any], changed: set[str], graph: GraphData, kinds: AttributeKinds
    ) -> tuple[SamplerConfig, LoaderInputs]:
        """Check the arguments, and add to them what a loader shows that follows from them."""
        data, structure = unwrapped(graph), kinds.structure
        if arguments["_choice"] is None:
            choice = choose_device(arguments["device"], data_device(data))
            arguments.update(_choice=choice, device=choice.device)
        config = self.read_config(arguments, data, structure)
        inputs = self.read_inputs(arguments, structure, config)
        schedule = self.read_schedule(arguments, inputs.seeds.count, changed)
        kinds.watch(arguments.get("time_attr"), arguments.get("weight_attr"))
        return dataclasses.replace(config, seeds=inputs.seeds, schedule=schedule), inputs

    def _read_attributes(
        self,
        graph: GraphData,
        kinds: AttributeKinds,
        inputs: LoaderInputs,
        config: SamplerConfig,
        is_new: bool,
    ) -> Attributes:
        """Read the data's attributes. A sampler, or a failed refresh, may keep the last ones."""
        reserved = reserved_names(kinds.structure, inputs, config)
        try:
            found = read_attributes(
                unwrapped(graph), kinds.structure, reserved, self._uncopied, kinds
            )
        except (ValueError, TypeError) as error:
            if is_new or (self.checks_at_next_use and not self._refresh_failed):
                raise
            if not self._refresh_failed:  # another thread may be growing the graph
                warn_once(f"the sampler goes on with the data as it was. {error}")
            return self.attributes.read_again(self._uncopied)
        self._refresh_failed = False
        return found

    def _engine_fits(self, fanouts: object, rewritten: bool, attributes: Attributes) -> bool:
        return (
            self.snapshot is not None
            and (fanouts, rewritten) == (self.config.fanouts, self.config.rewritten)
            and attributes.signature() == self.attributes.signature()
            and not self.snapshot.engine.edited_attributes()
        )

    def _replace_engine(
        self, config: SamplerConfig, moves: bool, refresh: bool, rows: Rows | None
    ) -> Engine:
        """Make an engine from what the old one has, unless it `moves` to other memory.

        Bad edges are refused while the old engine is whole. It then goes first, to free its memory,
        unless this is a refresh and the device has memory for both.
        """
        old = self.snapshot.engine if self.snapshot and not moves else None
        reused = GraphUpdate(old, config, refresh, rows)
        del old
        if not reused.fits_beside:
            if self.snapshot:
                reused.check_edges()
            self.snapshot = None
            reused.upload_rows()
        engine = Engine(config, reused.graph, reused.kept)
        if engine.memory_plan.placement.stepped_down:
            warn_once(report.step_down_message(engine))
        return engine

    def follow_edits(self, iterator: EpochIterator[object]) -> EpochIterator[object]:
        """Return the same place in an epoch whose attributes have been edited in place."""
        old = iterator.engine
        with self.lock:
            was_refreshed = old.config.shape is not self.config.shape
            for attribute in old.edited_attributes():
                # No copy could keep up with such edits, unless `refresh` has just made one.
                if not (was_refreshed and attribute.read_again(False).is_placed(old.config.device)):
                    self.stop_copying(attribute)
            by_type = read_again(old.config.attributes, self._uncopied)
            config = dataclasses.replace(old.config, attributes=by_type)
            engine = Engine(config, old.graph, old.reusable_stores(by_type))
            if self.snapshot and self.snapshot.engine is old:
                self.config, self.attributes = config, self.attributes.read_again(self._uncopied)
                self.snapshot = self.snapshot._replace(engine=engine)
        return iterator.on_engine(engine)

    def stop_copying(self, attribute: Attribute) -> None:
        """Make each later batch read an attribute from the user's own tensor."""
        self._uncopied.add(attribute.name)
        if attribute.rows is not None and attribute.rows.device != self.config.device:
            warn_once(
                f"{attribute.name} is edited between batches, so each batch now fetches it from "
                f"{attribute.rows.device}, which is slow. Keep it on {self.config.device}."
            )

    def show_fanouts(self) -> NumNeighbors:
        """Return the fanouts in PyG's form. An edit of the result takes effect."""
        with self.lock:
            self._take_edits()
            value = self.arguments["num_neighbors"]
            if isinstance(value, NumNeighbors):
                return value
            lists = copy.deepcopy(value) if isinstance(value, dict) else [*map(int, value)]
            fresh = NumNeighbors(lists)
            if self._shown.get("num_neighbors", (None, None))[1] != _state_of(fresh):
                self._shown["num_neighbors"] = fresh, _state_of(fresh)
            return self._shown["num_neighbors"][0]

    def show_inputs(self) -> NodeSamplerInput | EdgeSamplerInput:
        """Return a copy of the inputs in PyG's form. An edit of it raises at the next use."""
        with self.lock:
            self.check_arguments()
            if "input_data" not in self._shown:
                with torch.inference_mode(False):  # so that torch counts edits
                    shown = copy.deepcopy(self.inputs.for_pyg())
                self._shown["input_data"] = shown, _state_of(shown)
            return self._shown["input_data"][0]

    def editable_state(self) -> object:
        """Return a record that changes if one of the `editable` arguments is edited in place."""
        return [_state_of(self.arguments[name]) for name in self.editable]

    def has_edited_arguments(self) -> bool:
        """Return whether an argument, or a copy that shows one, has been edited in place."""
        copies = list(self._shown.values())
        return self.editable_state() != self._editable_state or any(
            _state_of(value) != state for value, state in copies
        )

    def _take_edits(self) -> None:
        """Count edits in place as assignments. An edit of `input_data` is refused, and undone."""
        for name, (value, state) in list(self._shown.items()):
            if _state_of(value) == state:
                continue
            del self._shown[name]
            if name == "input_data":
                raise ValueError(
                    "input_data is a copy, and has been edited: assign the loader's own argument, "
                    "such as input_nodes or edge_label_index"
                )
            self.arguments[name] = value
        if self.editable_state() != self._editable_state:
            self.assigned |= self._needing_config(self.editable)


def _state_of(value: Any) -> object:
    """Return a record that equals an earlier one unless the value has been edited or replaced."""
    if isinstance(value, list | set):
        return list(value)
    if isinstance(value, dict):
        return [(key, _state_of(item)) for key, item in value.items()]
    if isinstance(value, Tensor | np.ndarray):
        # The value only keeps its id valid. Lists compare in order, so no two arrays are compared.
        return [Watch(value).version, value]
    if dataclasses.is_dataclass(value):
        return [_state_of(getattr(value, field.name)) for field in dataclasses.fields(value)]
    return [id(value), value]
