"""Fits the whole model of `train`, and applies it to a graph."""

import argparse
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpusample import inference
from gpusample.cli import inputs, metrics
from gpusample.cli.blend import Blend, Evidence
from gpusample.cli.model import Classifier
from gpusample.cli.neighbors import ALPHAS, FOLDS, Known, Summary, summarize
from gpusample.cli.options import show
from gpusample.cli.recipe import Training, loader_of, sampled_scores
from gpusample.cli.task import Task
from gpusample.cli.timeline import ranked
from gpusample.io.tables import schema


@dataclass(frozen=True)
class Predictor:
    """A fitted model. A regression works on labels less `center`, in units of `spread`."""

    options: dict[str, Any]  # of the network
    network: Classifier
    blend: Blend
    known: Known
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
        options[node_type] = own = inputs.input_options(storage, 0, args.embed)
        if own["features"]:
            rows = torch.arange(storage.num_nodes)
            if task.timeline is not None:
                end = task.timeline.nodes[task.target][task.split["train"]].max()
                rows = rows[task.timeline.nodes[node_type] <= end]
            scaling, *scalings[node_type] = inputs.scaling_of(storage.x, rows)
            own |= {"scaling": scaling, "soft": True, "categories": extra.get(node_type, 0)}
    training = Training(task, args, options)
    for node_type, encoder in zip(options, training.model.encoders, strict=True):
        if node_type in scalings:
            encoder.mean, encoder.scale = scalings[node_type]
    return training


def _known(task: Task, seed: int) -> Known:
    """Return the training nodes, in folds that follow their times and are otherwise random."""
    nodes = task.split["train"]
    nodes = nodes[torch.randperm(len(nodes), generator=torch.Generator().manual_seed(seed))]
    if task.timeline is not None:
        nodes = nodes[task.timeline.nodes[task.target][nodes].argsort(stable=True)]
    folds = torch.arange(len(nodes)) * FOLDS // len(nodes)
    y, classes = task.nodes[task.target].y[nodes], task.dataset.num_classes
    prior = y.bincount(minlength=classes) / len(y) if classes else torch.zeros(1)
    return Known(nodes, y, folds, prior)


def _summary(task: Task, known: Known) -> Summary:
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
