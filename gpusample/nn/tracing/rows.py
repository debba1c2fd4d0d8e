"""A choice among the rows of a tensor, which is what one step of a plan asks of another."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

Span = tuple[int, int]  # a start and a stop
_DENSE = 0.75  # ids that fill this share of a span are rounded up to it


class Rows:
    """Some row numbers, as spans that the host knows, or else as a tensor of ids.

    Spans cost no work on the device, and a single span is a view. Rows ascend and do not repeat,
    unless `is_ordered` is false. Only `take` accepts rows that are not ordered.
    """

    __slots__ = ("count", "is_ordered", "listed", "spans")

    def __init__(
        self, spans: Sequence[Span] = (), listed: Tensor | None = None, is_ordered: bool = True
    ) -> None:
        self.spans, self.listed, self.is_ordered = spans, listed, is_ordered
        self.count: int = 0 if listed is None else listed.size(0)
        for start, stop in spans:
            self.count += stop - start

    @staticmethod
    def between(start: int, stop: int) -> "Rows":
        return Rows(((start, stop),) if stop > start else ())

    @staticmethod
    def of_spans(spans: Iterable[Span]) -> "Rows":
        """Return the rows of spans that may overlap, in any order."""
        merged: list[Span] = []
        for start, stop in sorted(span for span in spans if span[1] > span[0]):
            if not merged or start > merged[-1][1]:
                merged.append((start, stop))
            elif stop > merged[-1][1]:
                merged[-1] = merged[-1][0], stop
        return Rows(merged)

    @staticmethod
    def of_ids(ids: Tensor) -> "Rows":
        """Return the rows of ascending ids, as a span if they are one. The host waits."""
        if not ids.size(0):
            return Rows()
        first, last = ids[[0, -1]].tolist()
        return Rows.between(first, last + 1) if last - first < len(ids) else Rows(listed=ids)

    @staticmethod
    def covering(values: Tensor, total: int) -> "Rows":
        """Return rows that include all of some row numbers. The host waits."""
        if not values.size(0):
            return Rows()
        lowest, highest = check_range(values, total)
        is_used = torch.zeros(highest + 1, dtype=torch.bool, device=values.device)
        ids = is_used.index_fill_(0, values.long(), True).nonzero()[:, 0]
        for start in (0, lowest):
            if len(ids) >= _DENSE * (highest + 1 - start):
                return Rows.between(start, highest + 1)
        return Rows(listed=ids)

    @property
    def span(self) -> Span | None:
        """The start and the stop, if the rows are a single span or none."""
        if self.listed is not None or len(self.spans) > 1:
            return None
        return self.spans[0] if self.spans else (0, 0)

    @property
    def is_prefix(self) -> bool:
        return (span := self.span) is not None and bool(span[0] == 0)

    def equals(self, other: "Rows") -> bool:
        """Return whether both are known to be the same, without reading any ids."""
        if self.listed is not None or other.listed is not None:
            return self.listed is other.listed
        return [*self.spans] == [*other.spans]

    def ids(self, device: torch.device) -> Tensor:
        if self.listed is not None:
            return self.listed.to(device)
        parts = [torch.arange(*span, device=device) for span in self.spans or [(0, 0)]]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def union(self, other: "Rows") -> "Rows":
        if not other.count or self.equals(other):
            return self
        if not self.count:
            return other
        listed = self.listed if self.listed is not None else other.listed
        if listed is None:
            return Rows.of_spans([*self.spans, *other.spans])
        both = torch.cat([self.ids(listed.device), other.ids(listed.device)]).unique()
        same = (own for own in (self, other) if own.count == len(both) and own.is_ordered)
        return next(same, None) or Rows.of_ids(both)

    def ordered(self) -> "Rows":
        assert self.listed is not None
        return Rows.of_ids(self.listed.sort().values)

    def take(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """Return these rows of a tensor that has all of them."""
        if self.listed is not None:
            return tensor.index_select(axis, self.listed.to(tensor.device))
        if len(self.spans) > 1:
            return torch.cat([tensor.narrow(axis, a, b - a) for a, b in self.spans], axis)
        if self.count == tensor.shape[axis]:
            return tensor
        return tensor.narrow(axis, self.spans[0][0] if self.spans else 0, self.count)

    def within(self, outer: "Rows") -> "Rows":
        """Return the positions of these rows among others, which include them."""
        if outer.is_prefix or not self.count:
            return self
        if self.count == outer.count and (self.is_ordered or self.equals(outer)):
            return Rows.between(0, self.count)
        listed = self.listed if self.listed is not None else outer.listed
        if listed is not None:
            return Rows(listed=outer.locate(self.ids(listed.device)))
        positions: list[Span] = []
        before = 0
        for start, stop in outer.spans:
            positions += self.window(start, stop).shifted(before).spans
            before += stop - start
        return Rows.of_spans(positions)

    def locate(self, values: Tensor) -> Tensor:
        """Return the position among these rows of each of some row numbers."""
        if (span := self.span) is not None:
            return values - span[0] if span[0] else values
        return torch.searchsorted(self.ids(values.device), values.contiguous())

    def window(self, start: int, stop: int) -> "Rows":
        """Return those from `start` to `stop`, counted from `start`."""
        if self.listed is not None:
            return Rows.of_ids(self.listed[(self.listed >= start) & (self.listed < stop)] - start)
        cut = ((start if a < start else a, stop if b > stop else b) for a, b in self.spans)
        return Rows([(a - start, b - start) for a, b in cut if b > a])

    def shifted(self, by: int) -> "Rows":
        if not by:
            return self
        if self.listed is not None:
            return Rows(listed=self.listed + by)
        return Rows([(start + by, stop + by) for start, stop in self.spans])

    def spread(self, outer: int, total: int, inner: int) -> "Rows":
        """Return their rows once dimensions of sizes `(outer, total, inner)` are flattened."""
        if self.listed is None:
            starts = [copy * total for copy in range(outer)]
            return Rows.of_spans(
                ((start + a) * inner, (start + b) * inner)
                for start in starts
                for a, b in self.spans
            )
        copies, parts = (torch.arange(size, device=self.listed.device) for size in (outer, inner))
        ids = (copies[:, None, None] * total + self.listed[:, None]) * inner + parts
        return Rows(listed=ids.flatten())

    def folded(self, outer: int, total: int, inner: int) -> "Rows":
        """Return the fewest rows whose `spread` includes these."""
        if self.listed is not None:
            return Rows.covering(self.listed // inner % total, total)
        size = total * inner
        spans = (
            s for copy in range(outer) for s in self.window(copy * size, (copy + 1) * size).spans
        )
        return Rows.of_spans((start // inner, (stop + inner - 1) // inner) for start, stop in spans)


def check_range(values: Tensor, total: int) -> tuple[int, int]:
    """Return the lowest and the highest of some row numbers, which must be below `total`."""
    lowest, highest = torch.stack(values.aminmax()).tolist()
    if lowest < 0 or highest >= total:
        raise IndexError(
            f"an index has values from {lowest} to {highest}, but its tensor has {total} rows: "
            "give each layer a row for each node of its edges"
        )
    return lowest, highest
