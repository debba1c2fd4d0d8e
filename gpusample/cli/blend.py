"""The model of `train`: GraphSAGE, propagated labels and boosted trees, in one weighted sum."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusample.cli.boosting import Examples, Trees, boost
from gpusample.cli.metrics import loss
from gpusample.cli.neighbors import Summary
from gpusample.core.reporting import progress_bar

_MOST_VALUES = 2**26  # of the rows that trees are grown on, or validated on
_BLOCK_VALUES = 2**22
_FLOOR = 0.02  # under a class's share, so that its logarithm is finite
_PULL = 2.0  # of a weight towards its first value, in examples


class Weights(NamedTuple):
    """A weight for each of several lists of scores, and a bias for each output."""

    weights: Tensor
    bias: Tensor

    def sum(self, parts: Tensor) -> Tensor:
        """Return the weighted sum of scores of shape [nodes, parts, outputs]."""
        return (parts * self.weights[:, None]).sum(dim=1) + self.bias

    @classmethod
    def fit(cls, parts: Tensor, y: Tensor, first: list[float], bias_pull: float) -> "Weights":
        """Return the weights with the least loss. Few examples leave them near `first`, or 0."""
        start = torch.tensor([*first, *[0.0] * parts.size(1)][: parts.size(1)])
        found = cls(start.clone().requires_grad_(), torch.zeros(parts.size(2), requires_grad=True))
        optimizer = torch.optim.LBFGS(found, max_iter=60, line_search_fn="strong_wolfe")

        def closure() -> Tensor:
            optimizer.zero_grad()
            pull = _PULL * (found.weights - start).square().sum()
            total = loss(found.sum(parts), y) + (
                pull + bias_pull * found.bias.square().sum()
            ) / len(y)
            total.backward()
            return total

        optimizer.step(closure)
        return cls(*(tensor.detach() for tensor in found))


class Evidence(NamedTuple):
    """What is known of each node of the labelled type."""

    x: Tensor
    summary: Summary
    network: Tensor  # GraphSAGE's scores

    def columns(self, nodes: Tensor) -> Tensor:
        """Return the rows that the trees read."""
        labels, columns = (tensor[nodes] for tensor in self.summary)
        return torch.cat([self.x[nodes].float(), labels.flatten(1), columns], dim=1)

    def votes(self, nodes: Tensor) -> Tensor:
        """Return the scores that the neighbors' labels give, with label propagation's first."""
        shares = self.summary.labels[nodes]
        if shares.size(2) == 1:
            return shares
        return torch.stack([(shares + _FLOOR).log(), 4 * shares], dim=2).flatten(1, 2)

    def width(self) -> int:
        return max(1, self.columns(torch.arange(0)).size(1))


@dataclass(frozen=True)
class Blend:
    """The parts of the model that read `Evidence`, and their weights from the validation nodes."""

    votes: Weights
    trees: Trees  # which read all columns, and add to the votes
    own_trees: Trees  # which read `x` alone, and so lose nothing to a graph that is noise
    parts: Weights

    @classmethod
    def fit(cls, evidence: Evidence, y: Tensor, train: Tensor, val: Tensor, seed: int) -> "Blend":
        generator, most = torch.Generator().manual_seed(seed), _MOST_VALUES // evidence.width()
        train, val = (
            ids[torch.randperm(len(ids), generator=generator)[:most]] for ids in (train, val)
        )
        votes = Weights.fit(evidence.votes(train), y[train], [0.5], 0.1)
        examples = [
            Examples(evidence.columns(ids), y[ids], votes.sum(evidence.votes(ids)))
            for ids in (train, val)
        ]
        width = evidence.x.size(1)
        own = [Examples(x[:, :width], labels, 0 * scores) for x, labels, scores in examples]
        blend = cls(
            votes, boost(examples[0], examples[1], seed), boost(own[0], own[1], seed), votes
        )
        parts = Weights.fit(blend._parts(evidence, val), y[val], [0.4, 0.5, 0.1], _PULL)
        return replace(blend, parts=parts)

    def scores(self, evidence: Evidence, nodes: Tensor) -> Iterator[Tensor]:
        """Yield the scores of `nodes`, a block at a time."""
        with progress_bar(None, "Predicting", len(nodes), "node") as bar:
            for block in nodes.split(max(1, _BLOCK_VALUES // evidence.width())):
                yield self.parts.sum(self._parts(evidence, block))
                bar.update(len(block))

    def plain(self) -> dict[str, Any]:
        """Return the blend as lists of tensors, which load with `weights_only` on."""
        return {key: list(tensors) for key, tensors in vars(self).items()}

    @classmethod
    def of(cls, plain: dict[str, Any]) -> "Blend":
        trees, own_trees = Trees(*plain["trees"]), Trees(*plain["own_trees"])
        return cls(Weights(*plain["votes"]), trees, own_trees, Weights(*plain["parts"]))

    def _parts(self, evidence: Evidence, nodes: Tensor) -> Tensor:
        """Return the scores of GraphSAGE, both sets of trees, the votes and label propagation."""
        votes, columns = evidence.votes(nodes), evidence.columns(nodes)
        voted, own = self.votes.sum(votes), self.own_trees.scores(columns)
        parts = evidence.network[nodes], voted + self.trees.scores(columns), own, voted
        return torch.cat([torch.stack(parts, dim=1), votes[:, :2]], dim=1)
