"""The model of `train`: GraphSAGE, propagated labels and boosted trees, in one weighted sum."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusample import inference
from gpusample.cli import metrics
from gpusample.cli.boosting import Examples, Trees, boost
from gpusample.cli.model import Classifier
from gpusample.cli.neighbors import ALPHAS, FOLDS, KnownLabels, Summary, summarize
from gpusample.cli.options import show
from gpusample.cli.recipe import Training, input_options, loader_of, sampled_scores, scaling_of
from gpusample.cli.task import Task
from gpusample.cli.timeline import ranked
from gpusample.core.reporting import progress_bar
from gpusample.io.tables import schema

_MOST_VALUES = 2**26  # of the rows that trees are grown on, or validated on
_BLOCK_VALUES = 2**22
_FLOOR = 0.02  # under a class's share, so that its logarithm is finite
_PULL = 2.0  # of a weight towards its first value, in examples


class WeightedSum(NamedTuple):
    """A weight for each of several lists of scores, and a bias for each output."""

    weights: Tensor
    bias: Tensor

    def sum(self, parts: Tensor) -> Tensor:
        """Return the weighted sum of scores of shape [nodes, parts, outputs]."""
        return (parts * self.weights[:, None]).sum(dim=1) + self.bias

    @classmethod
    def fit(cls, parts: Tensor, y: Tensor, first: list[float], bias_pull: float) -> "WeightedSum":
        """Return the weights with the least loss. Few examples leave them near `first`, or 0."""
        start = torch.tensor([*first, *[0.0] * parts.size(1)][: parts.size(1)])
        found = cls(start.clone().requires_grad_(), torch.zeros(parts.size(2), requires_grad=True))
        optimizer = torch.optim.LBFGS(found, max_iter=60, line_search_fn="strong_wolfe")

        def closure() -> Tensor:
            optimizer.zero_grad()
            pull = _PULL * (found.weights - start).square().sum()
            total = metrics.loss(found.sum(parts), y) + (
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

    votes: WeightedSum
    trees: Trees  # which read all columns, and add to the votes
    own_trees: Trees  # which read `x` alone, and so lose nothing to a graph that is noise
    parts: WeightedSum

    @classmethod
    def fit(cls, evidence: Evidence, y: Tensor, train: Tensor, val: Tensor, seed: int) -> "Blend":
        generator, most = torch.Generator().manual_seed(seed), _MOST_VALUES // evidence.width()
        train, val = (
            ids[torch.randperm(len(ids), generator=generator)[:most]] for ids in (train, val)
        )
        votes = WeightedSum.fit(evidence.votes(train), y[train], [0.5], 0.1)
        examples = [
            Examples(evidence.columns(ids), y[ids], votes.sum(evidence.votes(ids)))
            for ids in (train, val)
        ]
        width = evidence.x.size(1)
        own = [Examples(x[:, :width], labels, 0 * scores) for x, labels, scores in examples]
        blend = cls(
            votes, boost(examples[0], examples[1], seed), boost(own[0], own[1], seed), votes
        )
        parts = WeightedSum.fit(blend._parts(evidence, val), y[val], [0.4, 0.5, 0.1], _PULL)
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
        return cls(WeightedSum(*plain["votes"]), trees, own_trees, WeightedSum(*plain["parts"]))

    def _parts(self, evidence: Evidence, nodes: Tensor) -> Tensor:
        """Return the scores of GraphSAGE, both sets of trees, the votes and label propagation."""
        votes, columns = evidence.votes(nodes), evidence.columns(nodes)
        voted, own = self.votes.sum(votes), self.own_trees.scores(columns)
        parts = evidence.network[nodes], voted + self.trees.scores(columns), own, voted
        return torch.cat([torch.stack(parts, dim=1), votes[:, :2]], dim=1)


@dataclass(frozen=True)
class Predictor:
    """A fitted model. A regression works on labels less `center`, in units of `spread`."""

    options: dict[str, Any]  # of the network
    network: Classifier
    blend: Blend
    known: KnownLabels
    center: float
    spread: float

    def evidence(self, task: Task, args: argparse.Namespace) -> Evidence:
        """Return what the blend reads of a graph whose nodes are numbered as `known` has them."""
        return _evidence(task, _summary(task, self.known), self.network, args, None)

    def scores(self, evidence: Evidence, nodes: Tensor | None = None) -> Tensor:
        """Return the nodes' class scores, or their predicted labels as one column."""
        nodes = torch.arange(len(evidence.x)) if nodes is None else nodes
        return torch.cat(list(self.blend.scores(evidence, nodes))) * self.spread + self.center

    def propagated(self, task: Task, evidence: Evidence) -> Tensor:
        """Return the test scores of label propagation, with the alpha that validates best."""
        val, test = (evidence.summary.labels[task.split[part]] for part in ("val", "test"))
        y = task.nodes[task.target].y[task.split["val"]]
        best = max(range(len(ALPHAS)), key=lambda at: metrics.stopping_score(val[:, at], y))
        return test[:, best] * self.spread + self.center


def fit(task: Task, args: argparse.Namespace, for_all: bool) -> tuple[Predictor, Evidence]:
    """Fit a model on the task's training nodes. Its evidence covers all nodes if `for_all`."""
    storage, train, val = task.nodes[task.target], task.split["train"], task.split["val"]
    center, spread = 0.0, 1.0
    if storage.y.is_floating_point():
        deviation, center = map(float, torch.std_mean(storage.y[train].double(), correction=0))
        spread = deviation or 1.0
        storage.y = (storage.y - center) / spread
    y, training = storage.y, _training(task, args)
    known = _known(task, args.seed)
    summary = _summary(task, known)

    network, loader = training.model, training.loader("val")
    _, when = training.fit(
        args.epochs,
        lambda: metrics.stopping_score(sampled_scores(network, loader, "Validating"), y[val]),
    )
    show("GraphSAGE", when)
    # A graph that does not fit in memory has too many nodes to score them all for nothing.
    needed = None if for_all or task.edges is not None else torch.cat([val, task.split["test"]])
    evidence = _evidence(task, summary, network, args, needed)
    blend = Blend.fit(evidence, y, train, val, args.seed)
    show("Boosted trees", f"{len(blend.trees.values) + len(blend.own_trees.values):,}")
    return Predictor(training.options, network, blend, known, center, spread), evidence


def _training(task: Task, args: argparse.Namespace) -> Training:
    """Set GraphSAGE up, with a scaling that owes nothing to nodes later than the training nodes."""
    options, scalings = {}, {}
    extra = schema.extra_features(task.dataset.table_schema or [])
    for node_type, storage in task.nodes.items():
        options[node_type] = own = input_options(storage, 0, args.embed)
        if own["features"]:
            rows = torch.arange(storage.num_nodes)
            if task.timeline is not None:
                end = task.timeline.nodes[task.target][task.split["train"]].max()
                rows = rows[task.timeline.nodes[node_type] <= end]
            scaling, *scalings[node_type] = scaling_of(storage.x, rows)
            own |= {"scaling": scaling, "soft": True, "categories": extra.get(node_type, 0)}
    training = Training(task, args, options)
    for node_type, encoder in zip(options, training.model.encoders, strict=True):
        if node_type in scalings:
            encoder.mean, encoder.scale = scalings[node_type]
    return training


def _known(task: Task, seed: int) -> KnownLabels:
    """Return the training nodes, in folds that follow their times and are otherwise random."""
    nodes = task.split["train"]
    nodes = nodes[torch.randperm(len(nodes), generator=torch.Generator().manual_seed(seed))]
    if task.timeline is not None:
        nodes = nodes[task.timeline.nodes[task.target][nodes].argsort(stable=True)]
    folds = torch.arange(len(nodes)) * FOLDS // len(nodes)
    y, classes = task.nodes[task.target].y[nodes], task.dataset.num_classes
    prior = y.bincount(minlength=classes) / len(y) if classes else torch.zeros(1)
    return KnownLabels(nodes, y, folds, prior)


def _summary(task: Task, known: KnownLabels) -> Summary:
    if task.edges is None:
        count = task.nodes[task.target].num_nodes
        return Summary(known.prior.expand(count, 1, -1), torch.empty(count, 0))
    return summarize(task.edges, task.target, task.timeline or ranked(task.edges), known)


def _evidence(
    task: Task, summary: Summary, model: Classifier, args: argparse.Namespace, nodes: Tensor | None
) -> Evidence:
    """Run GraphSAGE: exactly, or on samples if there are times or only some `nodes` are needed."""
    storage = task.nodes[task.target]
    if nodes is None and task.timeline is None:
        scores = inference(model, task.graph).cpu()
    else:
        nodes = torch.arange(storage.num_nodes) if nodes is None else nodes
        found = sampled_scores(model, loader_of(task, nodes, args), "Scoring")
        scores = torch.empty(storage.num_nodes, found.size(1)).index_copy_(0, nodes, found)
    return Evidence(storage.get("x", torch.empty(storage.num_nodes, 0)), summary, scores)
