"""The side of a loader that reads its arguments, and again whenever one has been assigned."""

import threading
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.utils.data import DataLoader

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
from gpusample.adapter.values import describe_value
from gpusample.backends.select import Choice, Device, choose_device
from gpusample.core.changes import Watch
from gpusample.engine.schedule import Schedule
from gpusample.loaders import order
from gpusample.loaders.sampler import Shown, options_of

_TRANSFORMS = ("transform", "transform_sampler_output")
# The arguments that are read at each use, or never. Assigning any other sets the loader up again.
_UNSETTLED = (*_TRANSFORMS, "num_neighbors", "filter_per_worker", "is_sorted", "neighbor_sampler")
_ORDERING = {"data", "input_nodes", "edge_label_index", "shuffle", "generator"}


def as_it_stands(value: object) -> list[object]:
    """Return a record that equals an earlier one unless the value has been replaced or edited."""
    # The value only keeps its id valid. Lists compare in order, so no two tensors are compared.
    return [Watch(value).version, value]


class _Ordering:
    """An attribute of torch's DataLoader that follows the arguments which it is made from."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, loader: "Configurable | None", owner: type) -> Any:
        if loader is None or self._name not in vars(loader):
            raise AttributeError(self._name)
        if not _ORDERING.isdisjoint(vars(loader).get("_assigned", ())):
            loader._settled()
        return vars(loader)[self._name]

    def __set__(self, loader: "Configurable", value: object) -> None:
        vars(loader)[self._name] = value


class Configurable(Arguments, DataLoader):
    """A DataLoader that keeps a `Source` for its arguments. A subclass says how to read its inputs.

    Assigned arguments are noted, and read together at the next use, since one may need another.
    """

    device: torch.device
    dataset, sampler, batch_sampler = _Ordering(), _Ordering(), _Ordering()
    _source_type = Source
    _device_asked: Device
    _order: dict[str, Any]  # the arguments of torch's DataLoader
    _note: Callable[[int], None]  # stands in for the default sampler's `set_epoch`
    _live: set[str]  # the attributes that are never copied
    _source: Source
    _choice: Choice
    _assigned: set[str]
    _contents: list[object]  # what `_editable` gave at the set-up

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
        texts = map(repr, (self.pad, self.shard, self.host_ids))
        return [*texts, cuts, as_it_stands(getattr(self, "input_id", None))]

    def _before_change(self, old: Source) -> None:
        """Called before other arguments replace those of `old`."""

    def _configure(self) -> None:
        """Checks the arguments, and then makes the first engine."""
        for name in (*_TRANSFORMS, "filter_per_worker"):
            self._note_down(**self._implied(name, getattr(self, name)))
        self._lock, self._shown = threading.RLock(), Shown()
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
                self._before_change(old)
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
