"""What the planners of `trim` and `inference` have in common, and what fusions ask of them."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from gpusample.nn.operators.buffers import Buffers
from gpusample.nn.tracing.indexes import Index
from gpusample.nn.tracing.nodes import (
    Edges,
    Gather,
    Linear,
    Mixed,
    Node,
    Scatter,
    Step,
    ancestry,
    base_of,
)
from gpusample.nn.tracing.rows import Rows


class Gate:
    """A sum's offer to do the backward pass of the ReLU and the dropout that it reads."""

    scale: float | None = None  # the dropout's, once the offer is taken


class Planner:
    """Plans one evaluation. `kept_nodes` are those that the model holds or returns."""

    is_last = False  # no later evaluation will ask for more rows
    narrows_first = False  # a linear map that narrows the rows goes before the sum that feeds it

    def __init__(self, kept_nodes: Iterable[Node], pool: Buffers | None) -> None:
        kept_nodes = list(kept_nodes)
        self._pool = self.buffers = pool  # the latter is for the step that is being planned
        self._exposed = {base_of(node).number for node in kept_nodes}
        self.pinned = {node.number for node in kept_nodes}
        self.needs: dict[float, list[Rows]] = {}  # what has been asked of each node so far
        self._readers: Counter[float] = Counter()
        self._gathers: Counter[float] = Counter()
        for node in ancestry(kept_nodes):
            for source in node.inputs:
                self._readers[source.number] += 1
            if type(node) is Gather:
                source = node.inputs[0]
                while source.kind == "reshape" and source.inputs:
                    source = source.inputs[0]
                self._gathers[source.number] += 1

    def may_bypass(self, node: Node, reader: Node) -> bool:
        """Return whether a reader may get its result from a node's inputs, and not from the node.

        A node that the model holds must be on the gradient's way, since hooks may be put on it.
        """
        if node.tensor is not None or node.number in self.pinned:
            return False
        return node.site.modes == reader.site.modes and node.site.region is reader.site.region

    def may_absorb(self, node: Node, reader: Node) -> bool:
        """Return whether a node can become a part of its reader's step, which is its only one."""
        return self._readers[node.number] == 1 and self.may_bypass(node, reader)

    def is_gathered_once(self, node: Node) -> bool:
        return self._gathers[node.number] <= 1

    def begin_step(self, node: Node) -> None:
        """Start to plan a node. What the model gets to see has memory of its own."""
        self.buffers = None if node.number in self._exposed else self._pool

    def by_edges(self, node: Scatter, rows: Rows, build: Callable[[Edges], Step]) -> Step:
        raise NotImplementedError

    def values(self, index: Index, positions: Rows, source: Node) -> Tensor:
        """Return the rows of `source` that some positions of an index name, one for each."""
        raise NotImplementedError

    def picked(self, index: Index, positions: Rows, source: Node) -> tuple[Rows, Tensor]:
        raise NotImplementedError

    def kept(self, node: Mixed, rows: Rows) -> Rows:
        raise NotImplementedError

    def charge(self, node: Node, count: int, work: int | None = None) -> None:
        raise NotImplementedError

    def maps_last(
        self, linear: Linear, heads: int, rows: int, index: Index, positions: Rows
    ) -> bool:
        """Return whether a linear map should follow a sum into `rows` rows, or precede it."""
        raise NotImplementedError

    def is_needed(self, node: Node) -> bool:
        """Return whether a node is going to be computed in any case."""
        return True

    def offer_gate(self, node: Node) -> Gate | None:
        """Return a gate that the node may take, if it turns out to have no other reader."""
        return None

    def take_gate(self, node: Node) -> Gate | None:
        return None


def join_steps(steps: Sequence[Step], function: Callable[..., Tensor], rows: Rows) -> Step:
    """Return a step that gives the results of some others to a function."""
    parts = [(step.compute, len(step.needs)) for step in steps]

    def compute(*tensors: Tensor) -> Tensor:
        given = iter(tensors)
        return function(*[own(*itertools.islice(given, count)) for own, count in parts])

    return Step(compute, [need for step in steps for need in step.needs], rows)


def cut_step(step: Step, rows: Rows) -> Step:
    """Return a step that gives only the rows that were asked for."""
    if step.rows.count == rows.count:
        return step
    return join_steps([step], rows.within(step.rows).take, rows)
