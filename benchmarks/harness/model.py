"""The model that every loader feeds: how it is built, run on a batch, trained and scored."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import GraphSAGE, to_hetero
from torch_geometric.utils import trim_to_layer

from benchmarks.harness import contenders
from benchmarks.harness.hop_sizes import with_sizes
from benchmarks.harness.options import Options
from benchmarks.harness.report import Section
from benchmarks.harness.timing import Contender, turn
from benchmarks.harness.workload import Workload
from examples.common import roc_auc
from gpusample import trim

Forward = Callable[[Any], Tensor]
MakeForward = Callable[[Any, Workload], Forward]
# The reference recipe's width. On a CPU it is halved, or an untrimmed step takes several seconds.
REFERENCE_WIDTH = 256
WIDTH = {"cuda": REFERENCE_WIDTH, "cpu": REFERENCE_WIDTH // 2}
DROPOUT, RATE = 0.5, 0.003
_CPU_ROUNDS = 3


def on_all_nodes(model: nn.Module, graph: Any, workload: Workload) -> Tensor:
    """Return the model's output for all nodes of the seeds' type in a graph or a batch."""
    if workload.seed_type is None:
        return model(graph.x, graph.edge_index)
    return model(graph.x_dict, graph.edge_index_dict)[workload.seed_type]


def plain_forward(model: nn.Module, workload: Workload) -> Forward:
    """Return a forward pass that runs the model on the whole batch, as the usual loop does."""
    seeds = workload.seed_store
    return lambda batch: on_all_nodes(model, batch, workload)[: seeds(batch).batch_size]


def trim_forward(model: nn.Module, workload: Workload) -> Forward:
    """Return a forward pass through `gpusample.trim`."""
    fast = trim(model)
    return (lambda batch: fast(batch)[workload.seed_type]) if workload.seed_type else fast


def trim_to_layer_forward(model: Any, workload: Workload) -> Forward:
    """Return a forward pass through PyG's `trim_to_layer`."""

    def untyped(batch: Any) -> Tensor:
        with_sizes(batch, len(workload.fanouts))
        nodes, edges = batch.num_sampled_nodes, batch.num_sampled_edges
        hops = {"num_sampled_nodes_per_hop": nodes, "num_sampled_edges_per_hop": edges}
        return model(batch.x, batch.edge_index, **hops)[: batch.batch_size]

    def typed(batch: Any) -> Tensor:
        """Run `to_hetero`'s GraphSAGE as a loop, since `trim_to_layer` goes inside a model."""
        x, edges = batch.x_dict, batch.edge_index_dict
        sizes = batch.num_sampled_nodes_dict, batch.num_sampled_edges_dict
        for depth, convs in enumerate(model.convs):
            if depth:
                x = {
                    key: functional.dropout(h.relu(), DROPOUT, model.training)
                    for key, h in x.items()
                }
            x, edges, _ = trim_to_layer(depth, *sizes, x, edges)
            sums: dict[str, Tensor] = {}
            for (source, name, target), edge_index in edges.items():
                out = convs[f"{source}__{name}__{target}"]((x[source], x[target]), edge_index)
                sums[target] = sums[target] + out if target in sums else out
            x = sums
        return x[workload.seed_type][: workload.seed_store(batch).batch_size]

    return typed if workload.seed_type else untyped


def handwritten_forward(model: Any, workload: Workload) -> Forward:
    """Return a forward pass that does by hand what `trim` does for GraphSAGE."""
    features = workload.data.x.to(next(model.parameters()).device)

    def forward(batch: Any) -> Tensor:
        x = features
        for depth, conv in enumerate(model.convs):
            hops = model.num_layers - depth
            rows, count = sum(batch.num_sampled_nodes[:hops]), sum(batch.num_sampled_edges[:hops])
            sources, targets = batch.edge_index[:, :count]
            offsets = torch.searchsorted(targets, torch.arange(rows, device=x.device))
            own = x[:rows] if depth else x.index_select(0, batch.n_id[:rows])
            x = functional.embedding_bag(sources if depth else batch.n_id[sources], x, offsets)
            x = conv.lin_l(x) + conv.lin_r(own)
            if hops > 1:
                x = model.dropout(x.relu())
        return x

    return forward


def network(workload: Workload, width: int, kind: type[nn.Module] = GraphSAGE) -> nn.Module:
    """Return a model with a layer for each hop, through `to_hetero` if the graph has types."""
    data, layers = workload.data, len(workload.fanouts)
    classes = int(workload.seed_store(data).y.max()) + 1
    if workload.seed_type is None:
        return kind(data.num_features, width, layers, classes, dropout=DROPOUT)
    model = to_hetero(kind((-1, -1), width, layers, classes, dropout=DROPOUT), data.metadata())
    no_edges = {key: edges[:, :0] for key, edges in data.edge_index_dict.items()}
    model({key: x[:1] for key, x in data.x_dict.items()}, no_edges)  # sizes the parameters
    return model


def optimizer(model: nn.Module, rate: float = RATE) -> torch.optim.Optimizer:
    """Return Adam, which on a GPU is torch's fused one, for every contender alike."""
    weights = list(model.parameters())
    return torch.optim.Adam(weights, lr=rate, fused=weights[0].is_cuda or None)


class Trainer:
    """A model and its optimizer. Calling it takes one training step on a batch."""

    def __init__(
        self,
        workload: Workload,
        device: torch.device,
        make_forward: MakeForward,
        width: int | None = None,
        rate: float = RATE,
        kind: type[nn.Module] = GraphSAGE,
    ) -> None:
        self._workload = workload
        self.model = network(workload, width or WIDTH[device.type], kind).to(device)
        self._forward = make_forward(self.model, workload)
        self._optimizer = optimizer(self.model, rate)

    def compile(self) -> None:
        self._forward = torch.compile(self._forward, fullgraph=True, dynamic=False)

    def __call__(self, batch: Any) -> Tensor:
        self._optimizer.zero_grad()
        scores = self._forward(batch)
        labels = self._workload.seed_store(batch).y[: len(scores)]
        loss = functional.cross_entropy(scores, labels)
        loss.backward()
        self._optimizer.step()
        return loss


def training(contender: Contender, trainer: Callable[[Any], object], suffix: str = "") -> Contender:
    """Return the contender with a training step on each batch.

    On a CPU the steps set the pace, so batches do not come in bursts.
    """
    burst = contender.burst if contender.device.type == "cuda" else 1
    return dataclasses.replace(contender, name=contender.name + suffix, step=trainer, burst=burst)


def compare(
    section: Section, compared: list[Contender], workload: Workload, options: Options
) -> None:
    """Time contenders that train, and add them to the section. A CPU takes fewer rounds."""
    if not options.on_gpu:
        options = dataclasses.replace(options, rounds=min(options.rounds, _CPU_ROUNDS))
        section.notes.append("On a CPU a few steps are timed, not whole epochs.")
    contenders.compare(section, compared, workload, options)


def add_whole_epochs(section: Section, compared: list[Contender], workload: Workload) -> None:
    """Time one whole epoch of each contender, which must be warm, and add it to the section."""
    for contender in compared:
        seconds = workload.epoch * turn(contender, workload.epoch)
        section.add(contender.name, [seconds], "s", f"{workload.epoch:,} steps")


def title(workload: Workload, device: torch.device) -> str:
    return f"{len(workload.fanouts)}-layer GraphSAGE of width {WIDTH[device.type]}"


def metrics(out: Tensor, labels: Tensor) -> dict[str, float]:
    """Return the accuracy in percent, and for two classes also the ROC AUC."""
    found = {"accuracy": 100 * float((out.argmax(1) == labels).double().mean())}
    if out.size(1) == 2:
        margins = out[:, 1] - out[:, 0]
        found["ROC AUC"] = 100 * roc_auc(margins[labels == 1], margins[labels != 1])
    return found
