"""Everything about a loader that is settled at construction, checked."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler

from gpusample.adapter.inputs import Inputs
from gpusample.adapter.options import Options
from gpusample.adapter.structure import Structure
from gpusample.adapter.values import describe_value, whole_number
from gpusample.backends.select import Choice
from gpusample.engine.schedule import Schedule

_UNKNOWN_BATCH_SIZE = 1024  # for a batch sampler that does not tell


@dataclass(frozen=True, eq=False)
class Settings:
    structure: Structure
    options: Options
    inputs: Inputs
    schedule: Schedule
    batch_size: int | None  # also a batch sampler's, if it tells
    choice: Choice
    prefetch: int | None
    budget: int | None
    pad: Any
    progress: bool | None

    @property
    def planned_size(self) -> int:
        """The batch size that memory is planned for. Larger batches still work."""
        return min(self.batch_size or _UNKNOWN_BATCH_SIZE, self.inputs.seeds.count)

    @property
    def replaced(self) -> set[tuple[Any, str]]:
        """The types and keys of the attributes that a batch does not inherit."""
        keys = {(self.inputs.kind, key) for key in self.inputs.replaced}
        if self.options.disjoint:
            keys |= {(kind, "batch") for kind in self.structure.node_types}
        return keys

    @property
    def bare(self) -> list[int]:
        """The relations whose edges have no attributes in a batch."""
        return [r for r in range(len(self.structure.edges)) if self.options.loses_edge_ids(r)]


def read_prefetch(value: Any) -> int | None:
    if value is None or value is True:
        return None
    return 0 if value is False else whole_number(value, "prefetch", 0, 2**15)


def read_schedule(loader: Any, order: dict[str, Any], shuffle: bool) -> Schedule:
    """`order` holds the arguments that `loader` was made a DataLoader with."""
    count, batch_size, drop_last = len(loader.dataset), loader.batch_size, loader.drop_last
    sampler = order.get("sampler") if order.get("batch_sampler") is None else loader.batch_sampler
    shard = _read_shard(loader.shard)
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
        batch_size, drop_last, shuffle = (
            sampler.batch_size,
            sampler.drop_last,
            type(inner) is RandomSampler,
        )
        sampler = None
    seed = None if loader.seed is None else whole_number(loader.seed, "seed", -(2**63), 2**64 - 1)
    return Schedule(
        count, batch_size, shuffle, bool(drop_last), sampler, loader.generator, seed, shard
    )


def _read_shard(value: Any) -> tuple[int, int] | None:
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


def data_device(data: Any) -> torch.device:
    """The first GPU that holds any of the data, else the CPU."""
    values = (value for store in data.stores for value in store.values())
    on_gpu = (value.device for value in values if isinstance(value, Tensor) and value.is_cuda)
    return next(on_gpu, torch.device("cpu"))
