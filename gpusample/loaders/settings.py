"""Everything about a loader that is settled at construction, checked."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gpusample.adapter.inputs import Inputs
from gpusample.adapter.options import Options
from gpusample.adapter.structure import Structure
from gpusample.adapter.values import describe_value, whole_number
from gpusample.backends.select import Choice
from gpusample.pipeline.schedule import Schedule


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
    def replaced(self) -> set[tuple[Any, str]]:
        """The types and keys of the attributes that a batch does not inherit."""
        keys = {(self.inputs.kind, key) for key in self.inputs.replaced}
        if self.options.disjoint:
            keys |= {(kind, "batch") for kind in self.structure.node_types}
        return keys


def read_prefetch(value: Any) -> int | None:
    if value is None or value is True:
        return None
    return 0 if value is False else whole_number(value, "prefetch", 0, 2**15)


def read_shard(value: Any) -> tuple[int, int] | None:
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
