"""What the host knows about the values in tensors of ids, so that it need not wait to read them.

Facts belong to ranges of memory. Every view of an `edge_index` thus has them, however it was made,
and a write removes them.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusample.nn.tracing.rows import check_range
from gpusample.nn.tracing.tensors import (
    UNSEEN,
    find_nested,
    is_dense,
    is_on_host,
    is_same_size,
    storage_of,
)

ID_DTYPES = (torch.int32, torch.int64)
_COPIES = {"clone", "contiguous", "to", "long", "int", "cpu", "cuda"}
_ADDITIONS = {"add", "add_", "__add__", "__radd__", "__iadd__"}
_JOINS = {"cat", "concat", "concatenate", "hstack", "stack", "vstack"}
_FOLLOWED = {*_COPIES, *_ADDITIONS, *_JOINS, "arange", "flip", "repeat", "__setitem__"}
_WAITS = """item tolist numpy cpu __int__ __index__ __float__ __bool__ nonzero argwhere unique
    unique_consecutive masked_select bincount equal allclose""".split()  # noqa: SIM905


class Order(enum.IntEnum):
    """How the ids of a run follow each other."""

    ANY = 0
    ASCENDING = 1
    COUNTING = 2  # each value is one more than the last


class Run(NamedTuple):
    """So many consecutive ids, each of which is at least `low` and below `high`."""

    length: int
    low: int
    high: int
    order: Order


Runs = list[Run]
Lanes = list[Runs | None]  # for a vector, or for each row of a matrix


class Index:
    """A vector of row numbers. Calls that use the same vector share one, and so their plans."""

    def __init__(self, vector: Tensor, runs: Runs | None) -> None:
        self.vector, self.runs = vector, runs
        self.length: int = vector.size(0)
        self.memo: dict[Any, Any] = {}  # for what planners have worked out about it
        self._below: int | None = None

    def check_range(self, total: int) -> None:
        """Raise unless all ids name one of so many rows. The host waits the first time."""
        if self.length and (self._below is None or self._below > total):
            self._below = check_range(self.vector, total)[1] + 1


class _Range(NamedTuple):
    start: int
    stop: int
    runs: Runs
    tensor: Tensor  # keeps the memory from being reused


class Indexes:
    """The facts about the ids of one forward pass."""

    def __init__(self) -> None:
        self._ranges: dict[int, list[_Range]] = {}
        self._promised: dict[int, list[tuple[Tensor, Callable[[], Lanes]]]] = {}
        self._made: dict[int, list[Index]] = {}
        self._edge_lists: dict[int, tuple[Any, ...]] = {}
        self.has_waited = False  # the model has made the host wait for a GPU

    def promise(self, tensor: Tensor, lanes: Callable[[], Lanes]) -> None:
        """Note how to get a tensor's facts, should they be needed."""
        self._promised.setdefault(storage_of(tensor), []).append((tensor, lanes))

    def record(self, tensor: Tensor, lanes: Lanes) -> None:
        """Note the facts about a vector, or about each row of a matrix."""
        key = storage_of(tensor) if is_dense(tensor) and tensor.dtype in ID_DTYPES else UNSEEN
        if key == UNSEEN or not tensor.dim() or tensor.stride(-1) != 1:
            return
        for number, runs in enumerate(lanes):
            if runs is not None:
                start = tensor.storage_offset() + number * tensor.stride(0)
                own = _Range(start, start + tensor.size(-1), runs, tensor)  # type: ignore[operator,arg-type]
                self._ranges.setdefault(key, []).append(own)

    def forget(self, tensor: Tensor) -> None:
        """Drop the facts that a write into a tensor may make false."""
        key = storage_of(tensor)
        self._promised.pop(key, None)
        if self._made.pop(key, None) or key == UNSEEN:
            self._edge_lists.clear()
        if ranges := self._ranges.get(key):
            start, stop = _extent(tensor)
            ranges[:] = [
                own
                for own in ranges
                if own.tensor.dtype == tensor.dtype and (own.stop <= start or stop <= own.start)
            ]

    def index(self, vector: Tensor) -> Index:
        key, start = storage_of(vector), vector.storage_offset()
        made = self._made.setdefault(key, []) if key != UNSEEN else []
        for index in made:
            other = index.vector
            sizes = (other.storage_offset(), start), (index.length, vector.size(0))
            is_same = all(
                is_same_size(*pair) for pair in (*sizes, (other.stride(0), vector.stride(0)))
            )
            if is_same and other.dtype == vector.dtype:
                return index
        made.append(Index(vector, self._runs(vector)))
        return made[-1]

    def of_edges(self, edge_index: Tensor) -> tuple[Index, Index]:
        """Return the two rows of an edge list."""
        known = self._edge_lists.get(id(edge_index))
        if known is None:
            known = edge_index, *map(self.index, edge_index.unbind())
            self._edge_lists[id(edge_index)] = known
        return known[1], known[2]

    def wrapped(self, index: Index, rows: int) -> Index:
        """Return an index whose negative ids, which count from the end, are made positive."""
        vector = index.vector
        if index.runs is not None and all(run.low >= 0 for run in index.runs):
            return index
        if "is_positive" not in index.memo:
            index.memo["is_positive"] = is_on_host(vector) and bool(vector.min() >= 0)
        return (
            index
            if index.memo["is_positive"]
            else self.index(vector.where(vector >= 0, vector + rows))
        )

    def of_mask(self, mask: Tensor) -> Tensor:
        """Return the places of a mask, for which the plain model waits too."""
        self.has_waited |= mask.is_cuda
        ids = mask.nonzero()[:, 0]
        self.index(ids).memo["is_positive"] = True
        return ids

    def of_pointers(self, pointers: Tensor, length: int) -> Index:
        """Return the segment of each of `length` positions, given where the segments begin."""
        memo = self.index(pointers).memo
        if "segments" not in memo:
            numbers = torch.arange(pointers.size(0) - 1, device=pointers.device)
            memo["segments"] = Index(
                numbers.repeat_interleave(pointers.diff(), output_size=length), None
            )
        return memo["segments"]

    def before(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Lanes | None:
        """Return the facts about what a call is about to give or assign."""
        if not self.has_waited and args and isinstance(args[0], Tensor) and args[0].is_cuda:
            indices = find_nested(args[1], Tensor) if name in ("__getitem__", "__setitem__") else ()
            is_masked = any(part.dtype == torch.bool for part in indices)
            is_filled = name == "__setitem__" and not getattr(args[2], "ndim", 0)
            self.has_waited = name in _WAITS or (is_masked and not is_filled)
        return self._predict(name, args, kwargs) if name in _FOLLOWED else None

    def after(self, name: str, args: Sequence[Any], result: Any, lanes: Lanes | None) -> None:
        """Note the facts that `before` has returned, now that the call is made."""
        if lanes is not None:
            self.record(args[0][args[1]] if name == "__setitem__" else result, lanes)

    def _predict(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Lanes | None:
        if name == "arange":
            if not (1 <= len(args) <= 2 and all(isinstance(n, int | torch.SymInt) for n in args)):
                return None
            low, high = (0, *args)[-2:]
            return None if "step" in kwargs or "end" in kwargs else [counting(low, high)]
        if name in _JOINS:
            return self._joined(name, args, kwargs)
        if name == "__setitem__":
            lanes = self._lanes(args[2]) if type(args[1]) is int else None
            return lanes if lanes and args[0].shape[1:] == args[2].shape else None
        if not args or (lanes := self._lanes(args[0])) is None:
            return None
        if name in _COPIES:
            return lanes
        rest = args[1] if len(args) == 2 and isinstance(args[1], list | tuple) else args[1:]
        if kwargs or not all(isinstance(number, int | torch.SymInt) for number in rest):
            return None
        if name in _ADDITIONS:
            return [runs and [_shifted(run, rest[0]) for run in runs] for runs in lanes]
        if name == "repeat":
            return lanes * rest[0] if len(rest) == 2 and rest[1] == 1 else None
        return lanes[::-1] if args[0].dim() == 2 and [*rest] in ([0], [-2]) else None

    def _joined(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Lanes | None:
        parts: Any = [self._lanes(part) for part in args[0]] if args else [None]
        if not parts or None in parts:
            return None
        dim = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
        rank = args[0][0].dim()
        is_along = name == "hstack" or (not name.endswith("stack") and dim in (-1, rank - 1))
        if is_along:
            columns = zip(*parts, strict=False)
            return [
                None if None in own else [run for runs in own for run in runs] for own in columns
            ]
        is_across = dim == 0 and (name != "stack" or rank == 1)
        return [runs for lanes in parts for runs in lanes] if is_across else None

    def _lanes(self, tensor: Any) -> Lanes | None:
        if not (isinstance(tensor, Tensor) and tensor.dtype in ID_DTYPES and is_dense(tensor)):
            return None
        if tensor.dim() == 1:
            return [self._runs(tensor)]
        is_edge_list = tensor.dim() == 2 and any(is_same_size(tensor.size(0), n) for n in (1, 2))
        return [self._runs(row) for row in tensor.unbind()] if is_edge_list else None

    def _runs(self, vector: Tensor) -> Runs | None:
        if not vector.size(0):
            return []
        key = storage_of(vector)
        for tensor, lanes in self._promised.pop(key, ()):
            self.record(tensor, lanes())
        start, stop = _extent(vector)
        for own in self._ranges.get(key, ()):
            if own.start <= start and stop <= own.stop and own.tensor.dtype == vector.dtype:
                runs = cut_runs(own.runs, start - own.start, stop - own.start)
                if vector.stride(0) == 1:
                    return runs
                low, high = min(run.low for run in runs), max(run.high for run in runs)
                return [Run(vector.size(0), low, high, Order.ANY)]
        return None


def cut_runs(runs: Runs, start: int, stop: int) -> Runs:
    """Return the facts about the positions from `start` to `stop`."""
    cut, end = [], 0
    for run in runs:
        begin, end = end, end + run.length
        skipped = start - begin if start > begin else 0
        length = (stop if stop < end else end) - begin - skipped
        if length > 0 and run.order is Order.COUNTING:
            cut += counting(run.low + skipped, run.low + skipped + length)
        elif length > 0:
            cut.append(Run(length, *run[1:]))
    return cut


def counting(low: int, high: int) -> Runs:
    """Return the facts about `torch.arange(low, high)`."""
    return [Run(high - low, low, high, Order.COUNTING)] if high > low else []


def _shifted(run: Run, by: int) -> Run:
    return Run(run.length, run.low + by, run.high + by, run.order)


def _extent(tensor: Tensor) -> tuple[int, int]:
    """Return the first position in memory that a tensor has, and the one after its last."""
    start: Any = tensor.storage_offset()
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return start, start + 1 + sum((size - 1) * stride for size, stride in steps)
