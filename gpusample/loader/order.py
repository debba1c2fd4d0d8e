"""Reads the arguments that order a loader's inputs: those of torch's DataLoader, and `shard`."""

from typing import Any

import torch.distributed as dist
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from gpusample.adapter.options import Arguments
from gpusample.adapter.values import describe_value, read_seed, whole_number
from gpusample.engine.schedule import Schedule

SCHEDULE_OPTIONS = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "generator")
SAMPLERS = ("dataset", "sampler", "batch_sampler")  # the attributes that a DataLoader makes
DEPENDS_ON = {"data", "input_nodes", "edge_label_index", "shuffle", "generator"}  # what they follow
PRIVATE = ("_order", "_choice", "_device_asked")
_WORKER_OPTIONS = (
    *("num_workers", "persistent_workers", "prefetch_factor", "worker_init_fn", "timeout"),
    *("multiprocessing_context", "pin_memory", "pin_memory_device", "in_order"),
    *("dataset", "collate_fn"),  # PyG discards these too
)


def read_order(options: dict[str, Any], loader_name: str) -> dict[str, Any]:
    """Return the options of torch's DataLoader that order the inputs, and drop those of workers."""
    if unknown := options.keys() - {*SCHEDULE_OPTIONS, *_WORKER_OPTIONS}:
        raise TypeError(f"{loader_name}() got an unexpected keyword argument {min(unknown)!r}")
    order = {name: options[name] for name in SCHEDULE_OPTIONS if name in options}
    if order.get("batch_sampler") is None and "batch_size" in order:
        order["batch_size"] = whole_number(order["batch_size"], "batch_size", 1)
    return order


def torch_samplers(order: dict[str, Any], count: int) -> dict[str, Any]:
    """Return the dataset and the samplers of a DataLoader over the positions of `count` inputs."""
    shuffle = bool(order.get("shuffle")) and count > 0  # torch refuses to shuffle nothing
    plain = DataLoader[int](range(count), **order | {"shuffle": shuffle})  # type: ignore[arg-type]
    return {name: getattr(plain, name) for name in SAMPLERS}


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
