"""Turns the rows that are wanted into steps, and runs those."""

import functools
import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gpusample.nn.operators.sums import is_compiling
from gpusample.nn.tracing import fusion
from gpusample.nn.tracing.nodes import Node, Step
from gpusample.nn.tracing.planner import Planner
from gpusample.nn.tracing.rows import Rows
from gpusample.nn.tracing.tensors import current_modes, with_modes

Planned = list[tuple[Node, Step]]


class Region:
    """One call of `torch.utils.checkpoint`, whose steps are checkpointed when they run.

    `writes` are its edits of the model's buffers, which the plain model repeats in the backward
    pass, as batch norm does with its counter.
    """

    def __init__(self, preserve_rng_state: bool) -> None:
        self.preserve_rng_state = preserve_rng_state
        self.writes: list[Callable[[], object]] = []


def plan_steps(wanted: Iterable[tuple[Node, Rows]], planner: Planner) -> Planned:
    """Return the steps that give some rows of some nodes, in the order in which they must run."""
    needs = planner.needs
    needs.clear()
    waiting: list[tuple[float, Node]] = []

    def ask(node: Node, rows: Rows) -> None:
        if node.whole:
            return
        if node.number not in needs:
            heapq.heappush(waiting, (-node.number, node))
        needs.setdefault(node.number, []).append(rows)

    for need in wanted:
        ask(*need)
    steps = []
    while waiting:  # the newest comes first, so all of a node's readers have asked by then
        node = heapq.heappop(waiting)[1]
        rows = functools.reduce(Rows.union, needs[node.number])
        if node.tensor is not None:
            rows = node.have.union(rows)
            if rows.count == node.have.count:
                continue
        if not (rows.is_ordered or node.takes_any_order):
            rows = rows.ordered()
        planner.begin_step(node)
        step = fusion.plan(node, rows, planner)
        if node.is_random and node.tensor is not None:
            step = _keeping(node, step)
        steps.append((node, step))
        for need in step.needs:
            ask(*need)
    return steps[::-1]


def _keeping(node: Node, step: Step) -> Step:
    """Return a step that leaves a random node's old rows as they are, since they have been used."""
    old, axis, compute = node.tensor, node.axis, step.compute
    assert old is not None
    places = node.have.within(step.rows).ids(old.device)
    return step._replace(compute=lambda *given: compute(*given).index_copy(axis, places, old))


def run_steps(steps: Planned, kept: Collection[float] | None = None) -> None:
    """Run some steps. If `kept` is given, all other results are let go after their last use."""
    uses: Counter[float] = Counter()
    own = {node.number for node, _ in steps if kept is not None and node.number not in kept}
    for _, step in steps if own else ():
        for source, _ in step.needs:
            uses[source.number] += 1

    def read(source: Node, rows: Rows) -> Tensor:
        tensor = source.read(rows)
        uses[source.number] -= 1
        if not uses[source.number] and source.number in own:
            source.forget()
        return tensor

    now = current_modes()
    for region, group in itertools.groupby(steps, lambda pair: pair[0].site.region):
        part = [*group]
        if region is not None and not is_compiling(part[0][0].sample):
            _run_checkpointed(region, part, read)
            continue
        for node, step in part:
            if node.site.modes == now:
                node.keep(step.compute(*itertools.starmap(read, step.needs)), step.rows)
            else:
                with with_modes(node.site.modes):
                    node.keep(step.compute(*itertools.starmap(read, step.needs)), step.rows)


def _run_checkpointed(region: Region, steps: Planned, read: Callable[[Node, Rows], Tensor]) -> None:
    places = {node.number: place for place, (node, _) in enumerate(steps)}
    modes = max((node.site.modes for node, _ in steps), key=lambda modes: modes[0])
    outer: list[tuple[Node, Rows]] = []
    program = []  # it holds no node, since it lives until the backward pass
    for node, step in steps:
        reads: list[Any] = []
        for source, rows in step.needs:
            if (place := places.get(source.number)) is None:
                outer.append((source, rows))
                reads.append(None)
            else:
                reads.append((place, rows.within(steps[place][1].rows), source.axis))
        program.append((node.site.modes, step.compute, reads))
    runs = itertools.count()

    def run(_: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
        while next(runs) and region.writes:
            region.writes.pop(0)()
        given = iter(tensors)
        results: list[Tensor] = []
        for own_modes, compute, reads in program:
            with with_modes(own_modes):
                inputs = [r[1].take(results[r[0]], r[2]) if r else next(given) for r in reads]
                results.append(compute(*inputs))
        return results

    # torch saves the generators of the arguments' devices alone, and the steps may read no node.
    on_device = steps[0][0].sample.detach()
    with with_modes(modes):
        results = checkpoint(
            run,
            on_device,
            *itertools.starmap(read, outer),
            use_reentrant=False,
            preserve_rng_state=region.preserve_rng_state,
        )
    for (node, step), tensor in zip(steps, results, strict=True):
        node.keep(tensor, step.rows)
