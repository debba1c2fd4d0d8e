"""The one model that every loader feeds."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch_geometric.nn import GraphSAGE

from benchmarks import contenders
from benchmarks.hops import with_sizes
from benchmarks.options import Options
from benchmarks.report import Section
from benchmarks.timing import Contender
from benchmarks.workload import Workload

# The reference recipe's width. On a CPU it is halved, or an untrimmed step takes several seconds.
WIDTH = {"cuda": 256, "cpu": 128}
_CPU_ROUNDS = 3


class Trainer:
    """Calling it takes one optimizer step on a batch."""

    def __init__(
        self,
        workload: Workload,
        device: torch.device,
        trim: bool,
        width: int | None = None,
        rate: float = 0.003,
    ) -> None:
        data, self._trim = workload.data, trim
        sizes = data.num_features, width or WIDTH[device.type], len(workload.fanouts)
        self.model = GraphSAGE(*sizes, int(data.y.max()) + 1, dropout=0.5).to(device)
        self._forward = self.model
        self._optimizer = torch.optim.Adam(self.model.parameters(), lr=rate)

    def compile(self) -> None:
        self._forward = torch.compile(self.model, dynamic=False)

    def __call__(self, batch: Any) -> Tensor:
        hops = {}
        if self._trim:
            with_sizes(batch, self.model.num_layers)
            hops["num_sampled_nodes_per_hop"] = batch.num_sampled_nodes
            hops["num_sampled_edges_per_hop"] = batch.num_sampled_edges
        self._optimizer.zero_grad()
        scores = self._forward(batch.x, batch.edge_index, **hops)[: batch.batch_size]
        loss = functional.cross_entropy(scores, batch.y[: batch.batch_size])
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
