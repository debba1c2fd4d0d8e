"""A sampler's data as it was read under one set of arguments, with the engine made from it."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch

from gpusample.adapter import pyg_private
from gpusample.adapter.arguments import Arguments, LinkArguments
from gpusample.adapter.fanouts import read_fanouts
from gpusample.adapter.frames import is_plain_frame
from gpusample.adapter.inputs import Inputs
from gpusample.adapter.levels import Levels
from gpusample.adapter.links import check_exclusion
from gpusample.adapter.options import Options, read_options
from gpusample.adapter.settings import read_seed, read_settings
from gpusample.adapter.source import Current, Source
from gpusample.adapter.stores import is_store_pair, read_stores
from gpusample.adapter.structure import GraphData, Structure, data_device, read_structure, unwrapped
from gpusample.adapter.times import at_times
from gpusample.backends.select import Device, choose_device
from gpusample.core.seeds import MixedSeeds, Side
from gpusample.core.times import floats_of
from gpusample.engine.request import Fanouts
from gpusample.engine.schedule import Schedule
from gpusample.sampler import backward

_PLANNED_SEEDS = 1024  # the request that memory is planned for. Larger ones still work.


class SamplerArguments(LinkArguments):
    """The sampler's arguments as the user has given them. Those about epochs are switched off."""

    device: Device
    share_memory: bool
    sample_direction: str
    prefetch, pad = 0, False


class Held:
    """The objects that the data holds, noted so that a request can tell cheaply if they change."""

    def __init__(self, data: GraphData) -> None:
        self._dicts = [pyg_private.entries(storage) for storage in data.stores]
        frames = [v for own in self._dicts for v in own.values() if is_plain_frame(v)]
        self._dicts += [frame.feat_dict for frame in frames]
        self._kept = [[*own.values()] for own in self._dicts]  # so that their ids stay theirs
        self._ids = self._list()

    def has_changed(self) -> bool:
        return self._list() != self._ids

    def _list(self) -> list[tuple[object, ...]]:
        return [(*own, *map(id, own.values())) for own in self._dicts]


class Reading(NamedTuple):
    """All that a request needs. It never changes, so a request sees one version of the data."""

    source: Source
    current: Current
    structure: Structure  # with the edges in the direction that they are sampled against
    backward: bool = False
    held: "Held | None" = None  # None if a loader follows the data itself

    def is_outdated(self) -> bool:
        """Return whether an attribute has been replaced, added, deleted or edited."""
        return bool(
            self.held and (self.held.has_changed() or self.current.engine.edited_attributes())
        )


class BareReading(NamedTuple):
    """A reading without its engine: not made yet, or given up to make room for the next."""

    source: Source
    fanouts: Fanouts
    structure: Structure
    backward: bool

    @classmethod
    def of(cls, reading: Reading) -> "BareReading":
        source, current, structure, is_backward, _ = reading
        return cls(source, current.engine.request.sampling.fanouts, structure, is_backward)

    def finish(self, current: Current | None = None) -> Reading:
        held = Held(unwrapped(self.source.graph))
        current = current or self.source.refresh(self.fanouts, None)
        return Reading(self.source, current, self.structure, self.backward, held)


def read(given: SamplerArguments, earlier: Reading | BareReading | None = None) -> Reading:
    """Checks the arguments, and makes the engine. The edges of `earlier` are kept."""
    return _read_bare(given, earlier).finish()


def read_again(
    given: SamplerArguments, old: Source, nodes: object, let_go: Callable[[], None]
) -> Reading:
    """The reading that follows that of `old` in a `refresh`. See `Source.take_over`."""
    with old.standing_by():
        bare = _read_bare(given, None)
        bare.source.engine = old.engine
        return bare.finish(bare.source.take_over(old, bare.fanouts, None, nodes, let_go))


def _read_bare(given: SamplerArguments, earlier: Reading | BareReading | None) -> BareReading:
    check_exclusion(given.exclude_edges)
    is_backward = backward.is_asked_for(given)
    if earlier:
        graph, levels = earlier.source.graph, earlier.source.levels
    else:
        graph, stored = given.data, is_store_pair(given.data)
        graph = read_stores(graph[0], graph[1], given.custom_cls) if stored else graph
        levels = Levels(read_structure(graph), by_rows=stored)
    structure, data = levels.structure, unwrapped(graph)
    fanouts = read_fanouts(given.num_neighbors, structure)
    options = read_options(given, data, structure)
    inputs, schedule = _typical(given, structure, options.on_host)
    choice = choose_device(given.device, data_device(data))
    settings = read_settings(given, structure, options, inputs, schedule, choice)
    if is_backward:
        settings = dataclasses.replace(settings, base=backward.reversed_request(settings.base))
        structure = dataclasses.replace(structure, shape=settings.base.shape)
    levels.watch(given.time_attr, given.weight_attr)
    return BareReading(Source(graph, settings, levels, set()), fanouts, structure, is_backward)


def _typical(given: Arguments, structure: Structure, options: Options) -> tuple[Inputs, Schedule]:
    """A request to plan memory by: nodes from all over the graph, at its latest time."""
    counts = structure.shape.num_nodes
    share = max(_PLANNED_SEEDS // max(len(counts), 1), 1)
    lists = [torch.arange(n := min(share, c), device="cpu") * (c // max(n, 1)) for c in counts]
    ids = torch.cat(lists) if lists else torch.empty(0, dtype=torch.int64, device="cpu")
    times = None
    if options.temporal:
        known = [e.times for e in options.edges if e.times is not None and len(e.times)]
        times = torch.full_like(ids, max((int(own.max()) for own in known), default=0))
    ends = torch.tensor([*map(len, lists)], device="cpu").cumsum(0).tolist()
    sides = tuple(Side(node_type, ids) for node_type in range(len(counts)))
    seeds = MixedSeeds(len(ids), sides, ends=tuple(ends))
    if times is not None and options.time_rule.dtype.is_floating_point:
        times = floats_of(times)
    seeds = at_times(seeds, times, options.time_rule, False)
    schedule = Schedule(len(ids), None, sampler=[range(len(ids))], seed=read_seed(given.seed))
    first, *others = structure.node_types or (None,)
    return Inputs(seeds, first, (), other_types=tuple(others)), schedule
