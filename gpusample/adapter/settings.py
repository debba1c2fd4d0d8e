"""Reads a loader's arguments into the request that its engines are made from."""

import copy
import dataclasses
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from gpusample.adapter.arguments import Arguments
from gpusample.adapter.attributes import Attributes, Reserved
from gpusample.adapter.capacities import read_pad
from gpusample.adapter.deferred import check_deferred, read_defer
from gpusample.adapter.host_ids import read_host_ids
from gpusample.adapter.inputs import Inputs
from gpusample.adapter.options import Options
from gpusample.adapter.structure import OwnerType, Structure
from gpusample.adapter.values import describe_value, whole_number
from gpusample.backends.select import Choice
from gpusample.core.seeds import LinkSeeds
from gpusample.engine.renewal import with_old_tensors
from gpusample.engine.request import Fanouts, Request, Resources
from gpusample.engine.schedule import Schedule
from gpusample.memory.placement import parse_budget


@dataclass(frozen=True, eq=False)
class Settings:
    """Everything about a loader that follows from its arguments, checked."""

    structure: Structure
    options: Options
    inputs: Inputs
    reserved: Reserved
    pad: object  # its capacities can be read only beside the fanouts
    base: Request  # but for what may change between epochs

    def with_inputs_of(self, old: "Settings") -> "Settings":
        """The same, but made of `old`'s tensors where the inputs are equal, to save an upload."""
        seeds = with_old_tensors(self.base.seeds, old.base.seeds)
        inputs = dataclasses.replace(self.inputs, seeds=seeds)
        base = dataclasses.replace(self.base, seeds=seeds)
        return dataclasses.replace(self, inputs=inputs, base=base)

    def request(self, fanouts: Fanouts, attributes: Attributes, rewritten: bool) -> Request:
        check_deferred(self.base.deferred, attributes.parts[: len(self.structure.node_types)])
        sampling = dataclasses.replace(self.base.sampling, fanouts=fanouts)
        pad = read_pad(self.pad, self.structure, sampling, self.base.schedule.usual_size)
        return dataclasses.replace(
            self.base, sampling=sampling, attributes=attributes.parts, pad=pad, rewritten=rewritten
        )


def read_settings(
    given: Arguments,
    structure: Structure,
    options: Options,
    inputs: Inputs,
    schedule: Schedule,
    choice: Choice,
) -> Settings:
    prefetch, budget = _read_prefetch(given.prefetch), parse_budget(given.memory_budget)
    host_ids = read_host_ids(given.host_ids, bool(given.edge_ids))
    base = Request(
        structure.shape,
        options.edges,
        inputs.seeds,
        schedule,
        options.sampling,
        Resources(choice, prefetch, budget, given.progress, host_ids=host_ids),
        id_dtype=structure.dtype,
        edge_ids=bool(given.edge_ids),
        deferred=read_defer(given.defer),
        avoided=_avoided(given, inputs, structure),
    )
    replaced = {(owner, key) for owner in inputs.owners for key in inputs.replaced}
    if options.sampling.disjoint:
        replaced |= {(node_type, "batch") for node_type in structure.node_types}
    stale = {(inputs.input_type, key) for key in inputs.stale}
    pad = False if given.pad is None else copy.deepcopy(given.pad)
    masks: set[tuple[OwnerType, str]] = {(owner, "pad_node_mask") for owner in structure.node_types}
    masks |= {(owner, "pad_edge_mask") for owner in structure.edge_types}
    (stale if pad is False else replaced).update(masks)
    return Settings(structure, options, inputs, Reserved(replaced, stale), pad, base)


def _avoided(given: Arguments, inputs: Inputs, structure: Structure) -> frozenset[int]:
    """A sampler's links, which come later, may be of any type."""
    if isinstance(inputs.seeds, LinkSeeds):
        return frozenset(() if inputs.seeds.avoided is None else [inputs.seeds.avoided])
    return frozenset(range(len(structure.edges)) if getattr(given, "true_negatives", 0) else ())


def _read_prefetch(value: object) -> int | None:
    if value is None or value is True:
        return None
    return 0 if value is False else whole_number(value, "prefetch", 0, 2**15)


def read_schedule(
    given: Arguments, loader: DataLoader[int], count: int, order: dict[str, Any]
) -> Schedule:
    """`order` holds the arguments that `loader` was made a DataLoader with."""
    batch_size, drop_last, shuffle = loader.batch_size, loader.drop_last, bool(order.get("shuffle"))
    sampler = order.get("sampler") if order.get("batch_sampler") is None else loader.batch_sampler
    shard = _read_shard(given.shard)
    if shard and sampler is not None:
        # Lightning's predict wraps the loader's own default sampler in a batch sampler.
        inner = getattr(sampler, "sampler", None)
        default = type(inner) in (SequentialSampler, RandomSampler) and len(inner) == count  # type: ignore[arg-type]
        redraws = getattr(inner, "replacement", False)
        sampler = getattr(sampler, "_batch_sampler", sampler)  # and that in a recorder
        if redraws or not (default and type(sampler) is BatchSampler):
            raise ValueError(
                "shard splits the inputs itself, so it cannot be used with a sampler. Under "
                "Lightning, leave shard off or set use_distributed_sampler=False."
            )
        batch_size, drop_last = sampler.batch_size, sampler.drop_last
        shuffle, sampler = type(inner) is RandomSampler, None
    seed = read_seed(given.seed)
    return Schedule(
        count, batch_size, shuffle, bool(drop_last), sampler, loader.generator, seed, shard
    )


def read_seed(value: object) -> int | None:
    return None if value is None else whole_number(value, "seed", -(2**63), 2**64 - 1)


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
