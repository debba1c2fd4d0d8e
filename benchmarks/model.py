"""The one model that every loader feeds."""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import GraphSAGE, to_hetero

from benchmarks import contenders
from benchmarks.options import Options
from benchmarks.report import Section
from benchmarks.timing import Contender
from benchmarks.ways import Way
from benchmarks.workload import Workload

# The reference recipe's width. On a CPU it is halved, or an untrimmed step takes several seconds.
WIDTH = {"cuda": 256, "cpu": 128}
_CPU_ROUNDS, _RATE = 3, 0.003


def network(workload: Workload, width: int, kind: type[nn.Module] = GraphSAGE) -> nn.Module:
    """With a layer for each hop. A graph with types gets it through `to_hetero`."""
    data, layers = workload.data, len(workload.fanouts)
    classes = int(workload.seed_store(data).y.max()) + 1
    if workload.seed_type is None:
        return kind(data.num_features, width, layers, classes, dropout=0.5)
    model = to_hetero(kind((-1, -1), width, layers, classes, dropout=0.5), data.metadata())
    no_edges = {key: edges[:, :0] for key, edges in data.edge_index_dict.items()}
    model({key: x[:1] for key, x in data.x_dict.items()}, no_edges)  # sizes the parameters
    return model


def optimizer(model: nn.Module, rate: float = _RATE) -> torch.optim.Optimizer:
    """Return Adam, which on a GPU is torch's fused one, for every contender alike."""
    weights = list(model.parameters())
    return torch.optim.Adam(weights, lr=rate, fused=weights[0].is_cuda or None)


class Trainer:
    """Calling it takes one optimizer step on a batch, by one of `benchmarks.ways`."""

    def __init__(
        self,
        workload: Workload,
        device: torch.device,
        way: Way,
        width: int | None = None,
        rate: float = _RATE,
        kind: type[nn.Module] = GraphSAGE,
    ) -> None:
        self._workload = workload
        self.model = network(workload, width or WIDTH[device.type], kind).to(device)
        self._forward = way(self.model, workload)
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


def training(contender: Contender, trainer: Trainer, suffix: str = "") -> Contender:
    """On a CPU the steps set the pace, so batches do not come in bursts."""
    unit = contender.unit if contender.device.type == "cuda" else 1
    return dataclasses.replace(contender, name=contender.name + suffix, step=trainer, unit=unit)


def compete(section: Section, field: list[Contender], workload: Workload, options: Options) -> None:
    if not options.on_gpu:
        options = dataclasses.replace(options, rounds=min(options.rounds, _CPU_ROUNDS))
        section.notes.append("On a CPU a few steps are timed, not whole epochs.")
    contenders.compete(section, field, workload, options)


def title(workload: Workload, device: torch.device) -> str:
    return f"{len(workload.fanouts)}-layer GraphSAGE of width {WIDTH[device.type]}"
