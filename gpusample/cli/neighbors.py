"""What a node's surroundings say about it: propagated labels, degrees, and its neighbors' columns.

No node's own label reaches its summary. The training nodes are cut into folds, and each fold gets
the labels of the others. With times, a node gets no edge or label that is later than itself.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gpusample.cli.timeline import Timeline
from gpusample.core.reporting import progress_bar
from gpusample.pyg.graph import GraphData, ends_of, storages_of

FOLDS = 10
ALPHAS, _STEPS = (0.9, 0.5), 30  # of label propagation
_MOST_VIEWS = 8  # columns of one edge type that weight the neighbors' labels
_MOST_AVERAGED = 64  # columns of the neighbors; wider features are left to GraphSAGE


class KnownLabels(NamedTuple):
    """The training nodes, with their labels and folds. A regression's labels have mean 0."""

    nodes: Tensor
    y: Tensor
    folds: Tensor
    prior: Tensor  # [outputs]: the guess for a node that no label reaches


class Summary(NamedTuple):
    """A row for each node of the labelled type. The first channels are one for each of `ALPHAS`."""

    labels: Tensor  # [nodes, channels, outputs]: each class's share, or the mean label
    columns: Tensor  # [nodes, columns]


@dataclass(frozen=True)
class _Edges:
    """Edges in order of their targets, among the nodes of all types."""

    sources: Tensor
    targets: Tensor
    offsets: Tensor
    values: Tensor  # [edges, columns]
    times: Tensor
    weights: Tensor

    @classmethod
    def of(cls, parts: Sequence[tuple[Tensor, ...]], count: int) -> "_Edges":
        """Join lists of sources, targets, values and times."""
        sources, targets, values, times = map(torch.cat, zip(*parts, strict=True))
        targets, order = targets.sort(stable=True)
        offsets = torch.searchsorted(targets, torch.arange(count))
        weights = torch.ones(len(order))
        return cls(sources[order], targets, offsets, values[order], times[order], weights)

    def weighted(self, column: int) -> "_Edges":
        return replace(self, weights=self.values[:, column].clamp(min=0))

    def until(self, times: Tensor) -> "_Edges":
        """Return the edges with a weight of 0 for each that is later than its target's time."""
        return replace(self, weights=self.weights * (self.times <= times[self.targets]))

    def sum(self, rows: Tensor, picks: Tensor | None = None) -> Tensor:
        """Return each target's weighted sum of its sources' `rows`, or of those at `picks`."""
        picks = self.sources if picks is None else picks
        return functional.embedding_bag(
            picks, rows, self.offsets, mode="sum", per_sample_weights=self.weights
        )

    def degrees(self) -> Tensor:
        return self.sum(torch.ones(len(self.offsets), 1))

    def mean(self, rows: Tensor, picks: Tensor | None = None) -> Tensor:
        return self.sum(rows, picks) / self.degrees().clamp(min=1)


def bytes_needed(nodes: int, edges: int, outputs: int) -> int:
    """Return about how much memory `summarize` takes."""
    return 64 * nodes * (outputs + 8) + 200 * edges


def summarize(
    graph: GraphData, target: str | None, timeline: Timeline, known: KnownLabels
) -> Summary:
    """Return the summary of each node of the type `target`."""
    around = _Surroundings(graph, target, timeline)
    own_times = around.times[around.targets]
    outputs = len(known.prior)
    fold_of, starts = _folds(own_times, known)
    if known.y.is_floating_point():  # a label's second column counts it
        given = torch.stack([known.y, torch.ones_like(known.y)], dim=1)
    else:
        given = functional.one_hot(known.y, outputs).float()

    sums, folds = torch.empty(0), fold_of.unique().tolist()
    with progress_bar(None, "Propagating labels", len(folds), "fold") as bar:
        for fold in folds:
            shown = (known.folds != fold) & (own_times[known.nodes] <= starts[fold])
            labels = torch.zeros(len(around.times), given.size(1))
            labels[around.targets.start + known.nodes[shown]] = given[shown]
            rows = (fold_of == fold).nonzero()[:, 0]
            channels = around.label_sums(labels, around.times.clamp(min=starts[fold]))
            found = torch.stack([own[around.targets][rows] for own in channels], dim=1)
            if not len(sums):
                sums = torch.empty(len(fold_of), *found.shape[1:])
            sums[rows] = found
            bar.update(1)

    mass = sums[..., 1:] if known.y.is_floating_point() else sums.sum(dim=2, keepdim=True)
    doubt = torch.ones(sums.size(1), 1)  # the prior counts as one more labelled neighbor
    doubt[: (len(ALPHAS) + 1) * len(around.wholes)] = 1e-20  # but propagated sums are no counts
    shares = (sums[..., :outputs] + doubt * known.prior) / (mass + doubt)
    return Summary(shares, torch.cat([mass[..., 0], *around.columns()], dim=1))


def _folds(times: Tensor, known: KnownLabels) -> tuple[Tensor, Tensor]:
    """Return each node's fold, and the time up to which each fold gets labels.

    A node that is not trained on joins the latest fold that begins no later than it, or one of two
    more: fold `FOLDS` follows all training nodes, and the last precedes them.
    """
    known_times = times[known.nodes]
    starts = torch.full((FOLDS + 2,), torch.iinfo(torch.int64).max)
    starts.scatter_reduce_(0, known.folds, known_times, "amin")
    starts[FOLDS], starts[-1] = known_times.max() if len(known_times) else 0, -1
    ordered, order = starts.sort(stable=True)
    fold_of = order[torch.searchsorted(ordered, times.contiguous(), right=True) - 1]
    return fold_of.index_put_((known.nodes,), known.folds), starts


class _Surroundings:
    """A graph's edges in both directions: all together, and those of each type at the targets."""

    def __init__(self, graph: GraphData, target: str | None, timeline: Timeline) -> None:
        self._nodes, edges = storages_of(graph)
        self._spans, count = {}, 0
        for node_type in sorted(self._nodes, key=str):
            self._spans[node_type] = slice(count, count := count + len(timeline.nodes[node_type]))
        self.targets = self._spans[target]
        self.times = torch.cat([timeline.nodes[node_type] for node_type in self._spans])

        everything = []
        self._sides: list[tuple[_Edges, bool]] = []  # with whether the sources may have labels
        self._relations: list[tuple[_Edges, Any]] = []  # with the sources' type
        for edge_type in sorted(edges, key=str):
            storage, times = edges[edge_type], timeline.edges[edge_type]
            types = ends_of(edge_type)
            ends = [storage.edge_index[at].long() + self._spans[types[at]].start for at in (0, 1)]
            values, weights = _edge_values(storage, len(times))
            everything += [(ends[at], ends[1 - at], weights[:, None], times) for at in (0, 1)]
            sides = [
                (ends[1 - at], ends[at], values, times) for at in (0, 1) if types[at] == target
            ]
            other = types[1] if types[0] == target else types[0]
            own = [_Edges.of([side], count) for side in sides]
            self._sides += [(side, other == target) for side in own]
            if sides:
                self._relations.append((_Edges.of(sides, count) if own[1:] else own[0], other))
        whole = _Edges.of(everything, count)
        has_weights = any("edge_weight" in storage for storage in edges.values())
        self.wholes = [whole, whole.weighted(0)] if has_weights else [whole]

    def label_sums(self, labels: Tensor, times: Tensor) -> Iterator[Tensor]:
        """Yield each channel's sums of `labels`, over the edges that each node has at its time."""
        for whole in self.wholes:
            edges = whole.until(times)
            degrees = edges.degrees()[:, 0]
            scales = degrees.where(degrees > 0, 1).rsqrt()
            weights = edges.weights * scales[edges.sources] * scales[edges.targets]
            edges, spread = replace(edges, weights=weights), labels
            totals = [torch.zeros_like(labels) for _ in ALPHAS]
            for step in range(_STEPS):
                spread = edges.sum(spread)
                for total, alpha in zip(totals, ALPHAS, strict=True):
                    total.add_(spread, alpha=alpha**step)
            yield from totals
            yield edges.sum(edges.sum(labels))
        nearby = self.wholes[0].until(times).mean(labels)
        for edges, has_labels in self._sides:
            yield edges.until(times).sum(labels if has_labels else nearby)
        for edges, other in self._relations:
            has_labels = self._spans[other] == self.targets
            for column in range(min(_MOST_VIEWS, edges.values.size(1))):
                yield edges.weighted(column).until(times).sum(labels if has_labels else nearby)

    def columns(self) -> Iterator[Tensor]:
        """Yield the targets' degrees, and the means of their edges' and neighbors' columns."""
        whole = self.wholes[0].until(self.times)
        degrees = whole.degrees()
        nearby = whole.mean(degrees.log1p())
        yield torch.cat([degrees, nearby, whole.mean(nearby)], dim=1)[self.targets]
        for side, _ in self._sides:
            edges = side.until(self.times)
            yield edges.degrees()[self.targets]
            if edges.values.size(1):
                yield edges.mean(edges.values, torch.arange(len(edges.values)))[self.targets]
        for edges, other in self._relations:
            x = self._nodes[other].get("x")
            if x is not None and 0 < x.size(1) <= _MOST_AVERAGED:
                picks = edges.sources - self._spans[other].start
                yield edges.until(self.times).mean(x.float().asinh(), picks)[self.targets]


def _edge_values(storage: Any, count: int) -> tuple[Tensor, Tensor]:
    """Return the edges' weights, types and features as columns, and their weights alone."""
    parts, weights = [torch.empty(count, 0)], torch.ones(count)
    for key in "edge_weight", "edge_type", "edge_attr":
        value = storage.get(key)
        if not isinstance(value, Tensor) or value.shape[:1] != (count,):
            continue
        value = value.flatten(1) if value.dim() > 1 else value[:, None]
        if key == "edge_type":
            value = value[:, :1] == torch.arange(_MOST_VIEWS)
        value = value.float().nan_to_num(0, 0, 0)
        if key == "edge_weight":
            weights = value[:, 0]
        parts.append(value.asinh())
    return torch.cat(parts, dim=1), weights
