"""Plans the steps for a batch: which edges lead into some rows, and which rows they come from.

The batch's own counts answer that without a wait. Other ids are read if that costs no wait, or if
the model waits anyway. Failing both, all edges are used.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from gpusample.nn.operators.buffers import Buffers
from gpusample.nn.tracing.indexes import Index, Order, Run, cut_runs
from gpusample.nn.tracing.lines import format_line
from gpusample.nn.tracing.nodes import Edges, Linear, Mixed, Node, Scatter, Step
from gpusample.nn.tracing.planner import Gate, Planner
from gpusample.nn.tracing.rows import Rows, Span
from gpusample.nn.tracing.tensors import is_on_host, once, size_hint
from gpusample.nn.trim.report import Report

_MOVE = 24  # moving a number through memory takes about as long as so many multiplications
_UNCOUNTED = "its edges are not by hop, and counting them would make the host wait"


class BatchPlanner(Planner):
    """Plans one evaluation. `why` names what wants all rows, unless the evaluation is the last."""

    def __init__(
        self,
        kept_nodes: Iterable[Node],
        report: Report,
        exact: bool,
        may_read: Callable[[Tensor], bool],
        buffers: Buffers | None,
        why: str,
        is_last: bool,
    ) -> None:
        super().__init__(kept_nodes, buffers)
        self._report, self._exact, self._may_read = report, exact, may_read
        self._why, self.is_last = why, is_last
        self._gates: dict[float, Gate] = {}

    def charge(self, node: Node, count: int, work: int | None = None) -> None:
        self._report.add_done(node.site.line, count * node.row_work if work is None else work)

    def kept(self, node: Mixed, rows: Rows) -> Rows:
        if self._exact:
            return Rows.between(0, node.rows)
        # Statistics need two rows.
        return rows.union(Rows.between(0, min(2, node.rows))) if rows.count == 1 else rows

    def is_needed(self, node: Node) -> bool:
        return node.number in self.needs

    def offer_gate(self, node: Node) -> Gate | None:
        if not self.is_last or node.tensor is not None or node.number in self.pinned:
            return None
        return self._gates.setdefault(node.number, Gate())

    def take_gate(self, node: Node) -> Gate | None:
        return self._gates.get(node.number) if len(self.needs.get(node.number, ())) == 1 else None

    def maps_last(
        self, linear: Linear, heads: int, rows: int, index: Index, positions: Rows
    ) -> bool:
        if self.is_needed(linear):
            return False
        sources, edges = self.picked(index, positions, linear)[0].count, positions.count
        wide, narrow = linear.inputs[0].width * heads, linear.width
        first = sources * (linear.row_work + _MOVE * narrow) + edges * _MOVE * narrow // 2
        last = rows * (linear.row_work + _MOVE * wide) + edges * _MOVE * wide // 2
        return size_hint(last) < size_hint(first)

    def by_edges(self, node: Scatter, rows: Rows, build: Callable[[Edges], Step]) -> Step:
        index, why = node.index, self._why
        known = index.memo.setdefault("edges", [])
        for total, asked, edges in known:
            if total == node.rows and (rows.equals(asked) or rows.equals(edges.rows)):
                break
        else:
            edges = self._find_edges(index, rows, node.rows)
            known.append((node.rows, rows, edges))
        if edges.rows.count > rows.count and not _is_counted(index, node.rows):
            why = why or _UNCOUNTED
        if node.site.layer is not None and node.how != "assign":
            self._report.add_edges(node, edges, why)
        elif not self._why and type(node.rows) is int and node.rows == 1 and rows.count:
            self._why = f"a reduction over all rows needs them, at {format_line(node.site.line)}"
        return build(edges)

    def _find_edges(self, index: Index, rows: Rows, total: int) -> Edges:
        vector = index.vector
        if not rows.count:
            return Edges(rows, Rows(), lambda: vector[:0], True)
        if rows.listed is None and _is_counted(index, total):
            return _counted_edges(index, rows)
        if not self._may_read(vector):
            _assert_range(index, total)
            everything = Rows.between(0, total), Rows.between(0, index.length)
            return Edges(*everything, lambda: vector, False)
        index.check_range(total)
        if (span := rows.span) is None:
            marks = torch.zeros(total, dtype=torch.bool, device=vector.device)
            is_in = marks.index_fill_(0, rows.ids(vector.device), True).index_select(0, vector)
        else:
            is_in = (vector < span[1]) & (vector >= span[0]) if span[0] else vector < span[1]
        positions = Rows.of_ids(is_in.nonzero()[:, 0])
        targets = rows.locate(positions.take(vector))
        index.memo.setdefault("picks", []).append((total, positions, rows, targets))
        is_sorted = is_on_host(targets) and bool((targets[1:] >= targets[:-1]).all())
        return Edges(rows, positions, lambda: targets, is_sorted)

    def values(self, index: Index, positions: Rows, source: Node) -> Tensor:
        self._check(index, source.rows)
        return positions.take(index.vector).to(source.sample.device)

    def _check(self, index: Index, total: int) -> None:
        if not _is_within(index, total):
            check = Index.check_range if self._may_read(index.vector) else _assert_range
            check(index, total)

    def picked(self, index: Index, positions: Rows, source: Node) -> tuple[Rows, Tensor]:
        known = index.memo.setdefault("picks", [])
        is_counted = positions.listed is None and _is_within(index, source.rows)
        self._check(index, source.rows)
        for total, asked, rows, places in known:
            if positions.equals(asked) and total <= source.rows:
                return rows, places.to(source.sample.device)
        values = positions.take(index.vector)
        if is_counted:
            runs = [run for span in positions.spans for run in cut_runs(index.runs or [], *span)]
            rows = Rows.of_spans((run.low, run.high) for run in runs)
        elif self._may_read(values):
            rows = Rows.covering(values, source.rows)
        else:
            return Rows.between(0, source.rows if positions.count else 0), values
        known.append((source.rows, positions, rows, rows.locate(values)))
        return rows, known[-1][3].to(source.sample.device)


def _is_within(index: Index, total: int) -> bool:
    """Return whether the host knows that all ids are below `total`."""
    return index.runs is not None and all(run.low >= 0 and run.high <= total for run in index.runs)


def _is_counted(index: Index, total: int) -> bool:
    return _is_within(index, total) and all(run.order for run in index.runs or ())


def _assert_range(index: Index, total: int) -> None:
    """Have the device check the ids, as the model's own gather or scatter would."""
    if index.length and not _is_within(index, total) and index.memo.get("asserted") != total:
        index.memo["asserted"] = total
        is_inside = (index.vector >= 0) & (index.vector < total)
        torch._assert_async(is_inside.all(), "an index names a row that its tensor does not have")


def _counted_edges(index: Index, rows: Rows) -> Edges:
    """Return the edges into some rows, and into any others that share a run with them."""
    runs: list[Run] = index.runs or []
    whole = [run for run in runs if run.order is not Order.COUNTING]
    while True:
        touched = [(run.low, run.high) for run in whole if rows.window(run.low, run.high).count]
        if (wider := Rows.of_spans([*rows.spans, *touched])).count == rows.count:
            break
        rows = wider
    spans: list[Span] = []
    end, highest, is_sorted = 0, 0, True
    for run in runs:
        begin, end = end, end + run.length
        if (inside := rows.window(run.low, run.high)).count:
            is_counting = run.order is Order.COUNTING
            spans += inside.shifted(begin).spans if is_counting else [(begin, end)]
            is_sorted = is_sorted and run.low + 1 >= highest
            highest = run.high
    positions, vector = Rows.of_spans(spans), index.vector
    targets = once(lambda: rows.locate(positions.take(vector)))
    return Edges(rows, positions, targets, bool(is_sorted))
