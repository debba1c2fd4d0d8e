"""The side of a loader that is torch's DataLoader: its dataset and its samplers."""

from collections.abc import Collection
from typing import Any

from torch.utils.data import DataLoader, RandomSampler

from gpusample.adapter.values import whole_number

SCHEDULE_OPTIONS = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last", "generator")
IDLE_OPTIONS = (
    *("num_workers", "persistent_workers", "prefetch_factor", "worker_init_fn", "timeout"),
    *("multiprocessing_context", "pin_memory", "pin_memory_device", "in_order"),
    *("dataset", "collate_fn"),  # PyG discards these too
)


def lay_out(
    loader: DataLoader[int], order: dict[str, Any], count: int, assigned: Collection[str]
) -> None:
    """Makes `loader` a DataLoader over the positions of `count` inputs, unless it is one."""
    order = dict(order)
    if order.get("batch_sampler") is None:
        order["batch_size"] = whole_number(order.get("batch_size", 1), "batch_size", 1)
    order["shuffle"] = bool(order.get("shuffle")) and count > 0  # torch refuses to shuffle nothing
    own = vars(loader)
    if "dataset" not in own:
        DataLoader.__init__(loader, range(count), **order)  # type: ignore[arg-type]
        del own["collate_fn"]  # it would hide the method
    elif len(own["dataset"]) != count or "shuffle" in assigned or "generator" in assigned:
        plain = DataLoader[int](range(count), **order)  # type: ignore[arg-type]
        own.update({name: vars(plain)[name] for name in ("dataset", "sampler", "batch_sampler")})


def check_samplers(loader: DataLoader[int], order: dict[str, Any]) -> None:
    """Refuses edits of the samplers that torch has made, which are never iterated."""
    if order.get("batch_sampler") is not None:
        return
    sampler = loader.sampler
    made: dict[str, dict[str, object]] = {
        "batch_sampler": {"batch_size": order.get("batch_size", 1), "drop_last": loader.drop_last},
        "sampler": {"data_source": loader.dataset} if order.get("sampler") is None else {},
    }
    made["batch_sampler"]["sampler"] = sampler
    if made["sampler"] and isinstance(sampler, RandomSampler):
        drawing = {"replacement": False, "num_samples": len(loader.dataset)}  # type: ignore[arg-type]
        made["sampler"] |= drawing | {"generator": order.get("generator")}
    for owner, fields in made.items():
        for name, value in fields.items():
            now = getattr(getattr(loader, owner), name)
            if now is not value and not (isinstance(now, int | range) and now == value):
                raise ValueError(
                    f"{owner}.{name} has been set to {now}: make a new loader, which shares this "
                    f"one's graph, or pass a {owner} of your own"
                )
