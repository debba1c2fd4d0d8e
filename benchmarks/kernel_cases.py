"""Small loaders that reach every kernel, for compute-sanitizer to watch. Needs no pytest."""

import argparse
import copy
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch

from benchmarks import graphs, on_gpu
from benchmarks.options import CPU
from gpusample import GPULinkNeighborLoader, GPUNeighborLoader, datasets
from gpusample.backends.cuda import sources
from gpusample.core import tuning

_NODES, _INPUTS = 150, 11  # in batches of 4, so the last is short


class Case(NamedTuple):
    name: str
    data: Any
    fanouts: list[int]
    options: dict[str, Any]
    constants: dict[str, int] | None = None


def _cases() -> Iterator[Case]:
    generator = torch.Generator().manual_seed(0)
    data = datasets.synthetic(_NODES, 3000, 12, 3).data
    data.flags = data.x[:, :3] > 0  # rows that no wide load can move
    data.time = torch.randint(100, (data.num_edges,), generator=generator)
    data.weight = torch.rand(data.num_edges, generator=generator)
    hubs = torch.bincount(data.edge_index[1]).topk(_INPUTS).indices
    nodes, links = {"input_nodes": hubs}, {"edge_label_index": data.edge_index[:, :_INPUTS]}
    times = {"time_attr": "time", "input_time": torch.arange(_INPUTS) * 9}

    yield Case("plain", data, [5, 3], nodes)
    yield Case("with replacement, padded", data, [3, 2], nodes | {"replace": True, "pad": True})
    yield Case("long rows", data, [tuning.SHORT_ROW + 1], nodes)
    yield Case("all neighbors, no edge ids", data, [2, -1], nodes | {"edge_ids": False})
    yield Case("temporal", data, [3, 2], nodes | times | {"time_window": 50})
    yield Case(
        "weighted, disjoint", data, [3, 2], nodes | {"weight_attr": "weight", "disjoint": True}
    )
    for kind in ("induced", "bidirectional"):
        yield Case(kind, data, [2, 2], nodes | {"subgraph_type": kind})
    negatives = {"neg_sampling": "binary", "exclude_edges": "target_and_reverse"}
    yield Case("links", data, [3, 2], links | negatives)
    yield Case("triplets", data, [3], links | {"neg_sampling": "triplet", "disjoint": True})
    wide = dict.fromkeys(("WIDE_IDS_FROM", "DENSE_TABLE_NODES", "DENSE_TABLE_RATIO"), 0)
    yield Case("64-bit ids, hash table", data, [5, 3], nodes, wide)

    large = copy.copy(data)
    large.x = torch.rand(_NODES, 2048, generator=generator)
    yield Case("features on the host", large, [2], nodes | {"memory_budget": large.x.nbytes})

    hetero = graphs.hetero({"a": 40, "b": 30}, {("a", "to", "b"): 300, ("a", "to", "a"): 200})
    hetero["b"].x = torch.rand(30, 5, generator=generator)
    yield Case("heterogeneous", hetero, [3, 2], {"input_nodes": ("a", torch.arange(_INPUTS))})


def _epoch(case: Case, device: torch.device) -> list[Any]:
    kind = GPULinkNeighborLoader if "edge_label_index" in case.options else GPUNeighborLoader
    with mock.patch.dict(vars(tuning), case.constants or {}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "gpusample has too little memory")
        loader = kind(case.data, case.fanouts, batch_size=4, device=device, seed=0, **case.options)
        return [batch.cpu() for batch in loader]


def _compare(found: list[Any], expected: list[Any]) -> None:
    for batch, reference in zip(found, expected, strict=True):
        for store, wanted in zip(batch.stores, reference.stores, strict=True):
            torch.testing.assert_close(store.to_dict(), wanted.to_dict(), rtol=0, atol=0)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.kernel_cases", description=__doc__)
    parser.add_argument("--compare", action="store_true", help="with the CPU's batches")
    compare, failed = parser.parse_args(argv).compare, []
    with on_gpu.counted_launches() as launches:
        for case in _cases():
            try:
                batches = _epoch(case, torch.device("cuda"))
                if compare:
                    _compare(batches, _epoch(case, CPU))
            except Exception:
                traceback.print_exc()
                failed.append(case.name)
            print(f"{case.name}: {'FAILED' if case.name in failed else 'ok'}", flush=True)
    idle = sorted(sources.kernels().keys() - launches.keys())
    print(f"{len(launches)} kernels ran. Not reached: {idle}. Failed cases: {failed}.")
    return int(bool(failed or idle))


if __name__ == "__main__":
    sys.exit(main())
