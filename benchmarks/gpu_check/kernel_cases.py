"""Small loaders, walks and layers that reach every kernel, for compute-sanitizer to watch.

Running this module runs them on a GPU. It needs no pytest.
"""

import argparse
import copy
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch_geometric.data import Data

from benchmarks.harness import graphs
from benchmarks.harness.checks import check_equal
from benchmarks.harness.gpu_metrics import counted_launches
from benchmarks.suites.blocks import Blocks
from gpusample import (
    GPUBlockLoader,
    GPUGraphSAINTLoader,
    GPULinkNeighborLoader,
    GPUNeighborLoader,
    datasets,
    random_walk,
)
from gpusample.backends.cuda import sources
from gpusample.core import tuning
from gpusample.core.graph import CPU
from gpusample.nn.operators.activation import ActivationOptions, activate
from gpusample.nn.operators.sums import SumOptions, edge_dots, sum_rows

_INPUTS, _BATCH_SIZE = 11, 4  # so the last batch is short


class KernelCase(NamedTuple):
    """One small job, and the tuning constants that it runs with."""

    name: str
    data: Any
    fanouts: list[int]
    options: dict[str, Any]
    constants: dict[str, int] | None = None

    def compare(self, batches: list[Any]) -> None:
        """Raise WrongBatchError unless the batches equal the CPU's."""
        for number, (batch, wanted) in enumerate(zip(batches, self.epoch(CPU), strict=True)):
            for stores in zip(batch.stores, wanted.stores, strict=True):
                check_equal(*stores, f"batch {number}")

    def epoch(self, device: torch.device) -> list[Any]:
        """Run the case on a device, and return its batches on the CPU."""
        kind = GPULinkNeighborLoader if "edge_label_index" in self.options else GPUNeighborLoader
        options: dict[str, Any] = {"batch_size": _BATCH_SIZE, "seed": 0, "progress": False}
        with mock.patch.dict(vars(tuning), self.constants or {}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "gpusample has too little memory")
            if "start" in self.options:
                walks = random_walk(self.data, seed=0, device=device, **self.options).cpu()
                return [Data(edge_index=walks.unfold(1, 2, 1).flatten(0, 1).t().contiguous())]
            if "dtype" in self.options:
                return [_layers(self.data, self.options["dtype"], device)]
            options |= self.options | {"device": device}
            if "node_idx" in options:
                blocks = GPUBlockLoader(self.data.edge_index, self.fanouts, **options)
                return [Blocks.of(*batch).as_data().cpu() for batch in blocks]
            if "walk_length" in options:
                return [batch.cpu() for batch in GPUGraphSAINTLoader(self.data, **options)]
            loader = kind(self.data, self.fanouts, **options)
            return [batch.cpu() for batch in loader]


def _layers(data: Data, dtype: torch.dtype, device: torch.device) -> Data:
    """Run both passes of each layer kernel on small whole numbers, which add up exactly."""
    x, size = data.x.to(device, dtype).requires_grad_(), data.num_nodes
    edges = data.edge_index[:, data.edge_index[1].argsort(stable=True)].to(device)
    (sources, targets), positions = edges, torch.arange(edges.size(1), device=device)
    weights = (torch.stack([positions, sources], 1) % 3).float().requires_grad_()
    ids = torch.arange(size, device=device).flip(0) - 1
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        dropped, hidden, gated = (
            activate(x, relu, 0.5, ActivationOptions(gated=is_gated))
            for relu, is_gated in ((False, False), (True, False), (True, True))
        )
    in_fours = sources, positions // 4, len(sources) // 4  # so that a mean is exact too
    by_ids = SumOptions(shared=True, ids=ids)
    outputs = {
        "dropout": dropped,
        "activation": hidden,
        "sum": sum_rows(x, sources, targets, size, None, False),
        "mean": sum_rows(gated, *in_fours, None, True, SumOptions(beside=True, gate_scale=2.0)),
        "heads": sum_rows(x, targets, sources, size, weights, False, SumOptions(is_sorted=False)),
        "shared": sum_rows(x, sources, targets, size, weights, False, by_ids),
        "dots": edge_dots(x, sources, x, targets, 2),
    }
    results = Data()
    for name, out in outputs.items():
        gradients = torch.autograd.grad(out, (x, weights), out.detach().sign(), allow_unused=True)
        for part, value in zip(("", "_by_x", "_by_weights"), (out, *gradients), strict=True):
            if value is not None:
                results[name + part] = value.detach().cpu()
    return results


def all_cases() -> Iterator[KernelCase]:
    """Yield cases that together launch every kernel."""
    generator = torch.Generator().manual_seed(0)
    data = datasets.synthetic(150, 3000, 12, 3).data
    size = data.num_nodes
    data.time = torch.randint(100, (data.num_edges,), generator=generator)
    data.weight = torch.rand(data.num_edges, generator=generator)
    hubs = torch.bincount(data.edge_index[1]).topk(_INPUTS).indices
    nodes, links = {"input_nodes": hubs}, {"edge_label_index": data.edge_index[:, :_INPUTS]}
    times = {"time_attr": "time", "input_time": torch.arange(_INPUTS) * 9}

    some = {"input_nodes": torch.randperm(size, generator=generator)[: size // 30]}
    yield KernelCase("plain", data, graphs.FANOUTS, some | {"batch_size": 64, "shuffle": True})
    yield KernelCase("two-groups", data, [5, 3], nodes, {"GROUP_SIZE": 2})
    yield KernelCase("replace-padded", data, [3, 2], nodes | {"replace": True, "pad": True})
    yield KernelCase("long-rows", data, [tuning.SHORT_ROW + 1], nodes)
    yield KernelCase("all-neighbors", data, [2, -1], nodes | {"edge_ids": False})
    yield KernelCase("temporal", data, [3, 2], nodes | times | {"time_window": 50})
    yield KernelCase("weighted", data, [3, 2], nodes | {"weight_attr": "weight", "disjoint": True})
    for kind in ("induced", "bidirectional"):
        yield KernelCase(kind, data, [2, 2], nodes | {"subgraph_type": kind})
    disjoint = {"subgraph_type": "induced", "disjoint": True}
    yield KernelCase("induced-disjoint", data, [2, 1], nodes | disjoint, {"SCANNED_ROW": 16})
    yield KernelCase(
        "weighted-long", data, [9], nodes | {"weight_attr": "weight"}, {"SHORT_ROW": 2}
    )
    yield KernelCase("labor", data, [5, 3], nodes | {"strategy": "labor"}, {"LABOR_PIECE": 16})
    yield KernelCase("labor-again", data, [1, 2], nodes | {"strategy": "labor"}, {"LABOR_SPARE": 0})
    cramped = {"LONG_ROW_SLOTS": 0, "BUFFER_MARGIN": 0, "BUFFER_SPARE": 40}
    yield KernelCase("drawn-again", data, [-1], nodes, cramped)
    negatives = {"neg_sampling": "binary", "exclude_edges": "target_and_reverse"}
    yield KernelCase("links", data, [3, 2], links | negatives)
    yield KernelCase("triplets", data, [3], links | {"neg_sampling": "triplet", "disjoint": True})
    true = {"edge_label_index": hubs.repeat(2, 1), "true_negatives": True}
    true |= {"neg_sampling": ("triplet", 8)}
    yield KernelCase("true-negatives", data, [1], true, {"SCANNED_ROW": 16})
    walks = {"start": torch.arange(70) % size, "length": 5}
    yield KernelCase("walks", data, [], walks)
    yield KernelCase("biased-walks", data, [], walks | {"p": 4, "q": 0.25, "weight_attr": "weight"})
    yield KernelCase("extreme-walks", data, [], walks | {"p": 1e9, "q": 1e9}, {"WIDE_IDS_FROM": 0})
    yield KernelCase("graphsaint", data, [], {"walk_length": 2, "num_steps": 3})
    repeated = {"node_idx": hubs[torch.arange(_INPUTS) % 3]}
    yield KernelCase("blocks", data, [3, 2], repeated)
    yield KernelCase("whole-blocks", data, [1, -1], repeated, {"SHORT_ROW": 2})
    sparse = Data(edge_index=torch.randint(40, (2, 900), generator=generator) << 9, num_nodes=2**15)
    crowding = {"input_nodes": torch.arange(_INPUTS) << 9}  # these collide in a table's front
    yield KernelCase("crowded-front", sparse, [5, 3], crowding)
    wide = dict.fromkeys(("WIDE_IDS_FROM", "DENSE_TABLE_NODES", "DENSE_TABLE_RATIO"), 0)
    yield KernelCase("wide-hashed", data, [5, 3], nodes, wide)
    yield KernelCase("wide-offsets", data, [5, 3], nodes, {"WIDE_OFFSETS_FROM": 0})

    odd = copy.copy(data)
    for width in (3, 6, 12, 8, 19, 18, 20, 24, 32):  # every unit, under and over a 16-byte piece
        odd[f"bytes{width}"] = torch.randint(99, (size, width), generator=generator).byte()
    yield KernelCase("odd-rows", odd, [3, 2], nodes)
    for width in (2048, 2047):
        large = copy.copy(odd)
        large.x = torch.rand(size, width, generator=generator)
        budget = {"memory_budget": large.x.nbytes, "pad": width % 2 == 1}
        yield KernelCase(f"host-{width}", large, [2], nodes | budget)

    star = torch.randint(200, (2, 400), generator=generator)
    star[0, :150], star[1, 250:] = 0, 1  # a hub in each direction
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for count, width in ((200, 8), (201, 6)):  # read four columns at a time, and singly
            rows = Data(x=torch.randint(-1, 2, (count, width), generator=generator))
            rows.edge_index = star.int() if dtype == torch.bfloat16 else star
            yield KernelCase(f"layers-{dtype}-{width}", rows, [], {"dtype": dtype})

    hetero = graphs.hetero({"a": 40, "b": 30}, {("a", "to", "b"): 300, ("a", "to", "a"): 200})
    hetero["b"].x = torch.rand(30, 5, generator=generator)
    yield KernelCase("heterogeneous", hetero, [3, 2], {"input_nodes": ("a", torch.arange(_INPUTS))})
    both = {"input_nodes": {"b": [3, 1], "a": torch.arange(_INPUTS)}, "shuffle": True}
    yield KernelCase("several-types", hetero, [2], both | {"disjoint": True})
    path = [("a", "to", "a"), ("a", "to", "b"), ("b", "rev_to", "a")]
    yield KernelCase("metapath", hetero, [], {"start": range(40), "length": 7, "metapath": path})


def main(argv: Sequence[str] | None = None) -> int:
    """Run all cases on a GPU. Return 1 if one fails, or if a kernel is never launched."""
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu_check.kernel_cases", description=main.__doc__
    )
    parser.add_argument("--compare", action="store_true", help="with the CPU's batches")
    compare, failed = parser.parse_args(argv).compare, []
    with counted_launches() as launches:
        for case in all_cases():
            try:
                batches = case.epoch(torch.device("cuda"))
                if compare:
                    case.compare(batches)
            except Exception:
                traceback.print_exc()
                failed.append(case.name)
            print(f"{case.name}: {'FAILED' if case.name in failed else 'ok'}", flush=True)
    idle = sorted(sources.kernels().keys() - launches.keys())
    print(f"{len(launches)} kernels ran. Not reached: {idle}. Failed cases: {failed}.")
    return 1 if failed or idle else 0


if __name__ == "__main__":
    sys.exit(main())
