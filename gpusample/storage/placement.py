"""Decides from sizes alone what lives on the GPU."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from gpusample.backends import gpus
from gpusample.core import tuning
from gpusample.core.reporting import format_bytes

_HEADROOM_SHARE, _MOST_HEADROOM = 0.25, 8 * 2**30  # of free memory, left to the model
_GROUP_BESIDE_CACHE = 4  # PCIe is the limit then, so memory does more good as cache
_SMALLEST_CACHED_ROW = 32  # bytes; a cache costs 4 per row for its map
_CACHE_ROUNDING = 3 * gpus.ROUNDING
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def parse_budget(budget: object) -> int | None:
    """Return `memory_budget` in bytes, or None if there is none."""
    if budget is None:
        return None
    size = 0.0
    if isinstance(budget, str):
        if match := re.fullmatch(r"\s*(\d+\.?\d*)\s*([kmgt]i?|)b\s*", budget.lower()):
            size = float(match[1]) * _UNITS[match[2]]
    elif isinstance(budget, int | float) and not isinstance(budget, bool):
        size = budget
    if not 1 <= size < 2**63:
        raise ValueError(f"memory_budget={budget!r} is not a number of bytes or a size like '8GiB'")
    return int(size)


@dataclass(frozen=True, eq=False)
class Item:
    """Something that can live on the GPU."""

    size: int
    ready: bool = False  # it is there already, for another loader
    movable: bool = True
    rows: int = 0  # if some of its rows can be cached
    cached: int | None = None  # rows that another loader has cached already


class Demand(NamedTuple):
    """What a loader needs besides its items."""

    group_size: int  # the largest useful
    workspace: Callable[[int], int]  # bytes, by group size
    batches: Callable[[bool], int]  # bytes, by whether any attribute is on the host
    scratch: int  # bytes to build the graph on the device


@dataclass(frozen=True)
class Placement:
    """What goes to the host, how many batches are sampled together, and the bytes for that."""

    group_size: int
    hosted: dict[Item, int] = field(default_factory=dict)  # with the number of cached rows
    via_host: bool = False  # the graph is built on the host and then uploaded
    workspace: int = 0
    batches: int = 0
    spare: int = 0  # what the workspace may grow by
    limit: int = 0
    stepped_down: bool = False


class _Allowance(NamedTuple):
    """The bytes that a plan may take."""

    budget: float  # for all that the loader uses
    free: int  # for what it does not share

    def left(self, items: Sequence[Item], extra: int) -> int:
        used = sum(item.size for item in items)
        new = sum(item.size for item in items if not item.ready)
        return int(min(self.budget - used, self.free - new)) - extra


def place(
    free: int, budget: int | None, graph: Item, others: Sequence[Item], demand: Demand
) -> Placement | None:
    """Return the fastest placement that fits, with headroom for the model if there is no budget."""
    headroom = int(min(free * _HEADROOM_SHARE, _MOST_HEADROOM))
    unlimited = [_Allowance(float("inf"), free - headroom), _Allowance(float("inf"), free)]
    halves = (demand.group_size >> shift for shift in range(demand.group_size.bit_length()))
    sizes = [size for size in halves if size == 1 or demand.workspace(size) <= tuning.GROUP_BYTES]
    for allowed in unlimited if budget is None else [_Allowance(budget, free)]:
        for hosted in _evictions(graph, others):
            kept = [item for item in (graph, *others) if item not in hosted]
            uva = [item for item in hosted if item is not graph]
            batches = demand.batches(bool(uva))
            for size in sizes:
                if size > _GROUP_BESIDE_CACHE and any(map(_is_cacheable, uva)):
                    continue
                workspace = demand.workspace(size)
                left = allowed.left(kept, workspace + batches)
                if left < 0:
                    continue
                cached = _share_cache(hosted, allowed, kept, workspace + batches)
                return Placement(
                    size,
                    cached,
                    via_host=allowed.left([graph], demand.scratch) < 0,
                    workspace=workspace,
                    batches=batches,
                    spare=max(left - sum(map(cache_bytes, cached, cached.values())), 0),
                    limit=int(min(allowed)),
                    stepped_down=bool(hosted) or size != sizes[0],
                )
    return None


def least(others: Sequence[Item], demand: Demand) -> int:
    """Return the bytes that the smallest placement takes on the GPU."""
    fixed = sum(item.size for item in others if not item.movable)
    movable = sum(item.size for item in others if item.movable)
    return fixed + demand.workspace(1) + min(demand.batches(True), demand.batches(False) + movable)


def _evictions(graph: Item, others: Sequence[Item]) -> Iterator[list[Item]]:
    """Yield ever longer lists of items for the host: the largest attributes, then the graph."""
    movable = [item for item in others if item.movable and item.size]
    movable.sort(key=lambda item: (item.ready, -item.size))
    for first in ([], [graph]):
        for count in range(len(movable) + 1):
            yield first + movable[:count]


def _is_cacheable(item: Item) -> bool:
    return item.size >= _SMALLEST_CACHED_ROW * item.rows > 0


def cache_bytes(item: Item, cached: int) -> int:
    """Return the device memory that a cache of so many of an item's rows takes."""
    if not cached:
        return 0
    return cached * (item.size // item.rows) + 4 * item.rows + _CACHE_ROUNDING


def _share_cache(
    hosted: list[Item], allowed: _Allowance, kept: list[Item], extra: int
) -> dict[Item, int]:
    """Spend what is left on caches, each in proportion to its attribute."""
    cached = dict.fromkeys(hosted, 0)
    for item in hosted:
        if item.cached:  # it can be shared as it is, or not at all
            existing = Item(cache_bytes(item, item.cached), ready=True)
            if allowed.left([*kept, existing], extra) >= 0:
                cached[item], kept = item.cached, [*kept, existing]
    wanting = [item for item in hosted if _is_cacheable(item) and not item.cached]
    left = allowed.left(kept, extra) - sum(cache_bytes(item, 1) for item in wanting)
    total = sum(item.size for item in wanting)
    for item in wanting:
        cached[item] = min(max(0, left * item.rows // total), item.rows, 2**31 - 1)
    return cached


def out_of_memory(
    device: torch.device, budget: int | None, needed: int, situation: str, hints: list[str]
) -> torch.OutOfMemoryError:
    """Return an error that says how much memory is needed, and what the user can do.

    `hints` are the changes that would make the need smaller.
    """
    free = gpus.free_bytes(device)
    amount = f"about {format_bytes(needed)} ({needed:,} bytes)"
    if budget is None and needed <= free:  # as for an outsize batch
        amount, needed = f"more than the {format_bytes(needed)} that it planned for", free + 1
    lines = [
        f"gpusample needs {amount} on {device} ({torch.cuda.get_device_name(device)}) "
        f"{situation}, and {format_bytes(free)} ({free:,} bytes) are free."
    ]
    hints = [*hints, "use device='cpu'"]
    fraction = gpus.memory_fraction(device.index)
    if fraction < 1:
        lines.append(f"torch's per_process_memory_fraction allows {fraction:.1%} of the GPU.")
    if budget is not None and budget < needed:
        lines.append(f"memory_budget allows {format_bytes(budget)}.")
        hints.insert(0, "raise memory_budget")
    elif torch.cuda.device_count() > 1 and (survey := gpus.survey()):
        others = [i for i, size in enumerate(survey) if i != device.index and size >= needed]
        listed = ", ".join(f"cuda:{i} ({format_bytes(survey[i])} free)" for i in others)
        if others:
            lines.append(f"GPUs with enough free memory: {listed}.")
            hints.insert(0, "use device='auto'")
        else:
            lines.append("No other GPU has enough free memory.")
    lines.append(f"You can {', '.join(hints[:-1])}, or {hints[-1]}.")
    return torch.OutOfMemoryError(" ".join(lines))
