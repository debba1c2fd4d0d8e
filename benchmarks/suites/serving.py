"""The latency of single requests, beside that of PyG's sampler and its `filter_fn`."""

import itertools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch_geometric.typing
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader import NodeLoader
from torch_geometric.sampler import NeighborSampler, NodeSamplerInput

from benchmarks.harness import contenders
from benchmarks.harness.contenders import PYG
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report
from benchmarks.harness.timing import now
from gpusample import GPUNeighborSampler

Serve = Callable[[Tensor, Tensor], Any]
_NODES, _EDGES, _FEATURES, _TIMES = 500_000, 5_000_000, 128, 10**6
_SEEDS, _FANOUTS, _REQUESTS, _WARM_UP = 20, [10, 10], 5_000, 5


def run(options: Options, report: Report) -> None:
    """Time one request of 20 seeds at a time, on 5M timed edges."""
    generator = torch.Generator().manual_seed(0)
    nodes, edges = options.scaled(_NODES), options.scaled(_EDGES)
    data = Data(
        x=torch.rand(nodes, _FEATURES, generator=generator),
        edge_index=torch.randint(nodes, (2, edges), generator=generator),
        edge_time=torch.randint(_TIMES, (edges,), generator=generator),
    )
    shape = _WARM_UP + options.scaled(_REQUESTS, 10), _SEEDS
    seeds = torch.randint(nodes, shape, generator=generator)
    times = torch.randint(_TIMES // 2, _TIMES, shape, generator=generator)
    report.describe(
        f"{nodes:,} nodes with {_FEATURES} features, {edges:,} timed edges; "
        f"{len(seeds) - _WARM_UP:,} requests of {_SEEDS} seeds with fanouts {_FANOUTS}"
    )

    latencies, sizes = _time_requests(_servers(data, options), seeds, times, options.device)
    for key, title, percent in ("median", "Median", 50), ("tail", "99th percentile", 99):
        with report.section(key, f"{title} of the time for a request") as section:
            for name, own in latencies.items():
                detail = f"{sizes[name]:,.0f} edges a batch"
                section.add(name, [float(np.percentile(own, percent))], "ms", detail)
            contenders.has_gpu(options, section)
            if PYG in latencies:
                section.baseline = PYG
            else:
                section.missing[PYG] = "Its sampler needs pyg-lib to sample by time."
            if share := section.ratio(contenders.OURS["cpu"], PYG):
                section.notes.append(f"On the CPU, a request takes {share:.2f} of PyG's time.")


def _servers(data: Data, options: Options) -> dict[str, Serve]:
    servers: dict[str, Serve] = {
        contenders.OURS[device.type]: GPUNeighborSampler(
            data, _FANOUTS, time_attr="edge_time", device=device, progress=False
        ).sample
        for device in options.back_ends
    }
    if torch_geometric.typing.WITH_PYG_LIB:
        sampler = NeighborSampler(data, _FANOUTS, time_attr="edge_time")
        finish, input_id = NodeLoader(data, sampler).filter_fn, torch.arange(_SEEDS)

        def serve(seeds: Tensor, times: Tensor) -> Any:
            batch = finish(sampler.sample_from_nodes(NodeSamplerInput(input_id, seeds, times)))
            return batch.to(options.device) if options.on_gpu else batch

        servers[PYG] = serve
    return servers


def _time_requests(
    servers: dict[str, Serve], seeds: Tensor, times: Tensor, device: torch.device
) -> tuple[dict[str, list[float]], dict[str, float]]:
    """Return each server's milliseconds by request, and its mean edges a batch.

    The servers take turns of 50 requests.
    """
    latencies: dict[str, list[float]] = {name: [] for name in servers}
    edges = dict.fromkeys(servers, 0.0)
    for first, (name, serve) in itertools.product(range(0, len(seeds), 50), servers.items()):
        for request in zip(seeds[first : first + 50], times[first : first + 50], strict=True):
            start = time.perf_counter()
            batch = serve(*request)
            latencies[name].append(1e3 * (now(device) - start))
            edges[name] += batch.num_edges / len(seeds)
    return {name: own[_WARM_UP:] for name, own in latencies.items()}, edges
