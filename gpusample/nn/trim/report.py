"""What one call has computed, by layer and by line of the model, as `describe` shows it.

Work is counted in multiplications and additions, and a gather or a scatter as one for each number.
"""

from collections import Counter
from dataclasses import dataclass

from torch import nn

from gpusample.nn.tracing.lines import Line, format_line, module_label
from gpusample.nn.tracing.nodes import Edges, Scatter


@dataclass(eq=False)
class LayerCall:
    """What became of one call of a message-passing layer."""

    layer: nn.Module
    all_rows: int | None = None  # None if no aggregation of it was put off
    all_edges: int = 0
    rows: int = 0
    edges: int = 0
    why: str = ""  # it ran whole


class Report:
    """The work of one call. With `counts` off, as for a compiler's symbols, it stays empty."""

    def __init__(self, counts: bool = True) -> None:
        self.notes: list[LayerCall] = []
        self.plain = 0
        self.at_once = 0  # the part of both that no rule has put off
        self.done: Counter[Line] = Counter()
        self.whole_layers = 0  # how many aggregations have run on all edges for another call's sake
        self._counts = counts

    @property
    def share(self) -> float:
        """The work that was done, as a share of the plain model's."""
        return min(self.done.total() / self.plain, 1.0) if self.plain else 1.0

    def add_plain(self, work: int) -> None:
        if self._counts:
            self.plain += work

    def add_done(self, line: Line, work: int) -> None:
        if self._counts:
            self.done[line] += work

    def add_edges(self, node: Scatter, edges: Edges, why: str) -> None:
        """Note the rows and edges of a layer's largest aggregation."""
        note: LayerCall = node.site.layer
        if self._counts:
            if note.all_rows is None or edges.rows.count > note.rows:
                note.rows, note.all_rows = edges.rows.count, node.rows
            if edges.positions.count >= note.edges:
                note.edges, note.all_edges = edges.positions.count, node.index.length
            if why and edges.rows.count and edges.positions.count == node.index.length:
                note.why, self.whole_layers = note.why or why, self.whole_layers + 1

    def text(self, names: dict[int, str], inexact_share: float | None) -> str:
        if not self._counts:
            return "The last batch was compiled with dynamic shapes, so its work is not known."
        lines = self._table(names) if self.notes else []
        lines.append(f"trim did {percent(self.share)} of the plain model's work.")
        if self.done.total():
            line, work = self.done.most_common(1)[0]
            part = percent(work / self.done.total())
            lines.append(f"The line that cost the most, {part} of that, is {format_line(line)}.")
        if inexact_share is not None and inexact_share < 0.9 * self.share:
            lines.append(f"With exact=False it would do about {percent(inexact_share)}.")
        return "\n".join(lines)

    def _table(self, names: dict[int, str]) -> list[str]:
        lines = [("Layer", "Rows", "Edges", "")]
        for note in self.notes:
            counts = (
                f"{note.rows:,} of {note.all_rows or 0:,}",
                f"{note.edges:,} of {note.all_edges:,}",
            )
            remark = f"whole: {note.why}" if note.why else "" if note.rows else "skipped"
            if note.all_rows is None and note.why:
                counts = "all", "all"
            lines.append((module_label(note.layer, names), *counts, remark))
        name, rows, edges = (max(len(line[column]) for line in lines) for column in range(3))
        return [
            f"{a:<{name}}  {b:>{rows}}  {c:>{edges}}  {remark}".rstrip()
            for a, b, c, remark in lines
        ]


def percent(share: float) -> str:
    """Return a share as a percentage, with a decimal if it is below a tenth."""
    return f"{share:.1%}" if share < 0.1 else f"{share:.0%}"
