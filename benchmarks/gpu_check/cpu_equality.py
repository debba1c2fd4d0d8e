"""Whether a GPU gives the CPU's batches at full size, where thousands of blocks run at once."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch_geometric.data import Data

from benchmarks.harness import contenders, gpu_metrics, graphs
from benchmarks.harness.checks import check, check_equal
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section
from benchmarks.harness.workload import Workload
from benchmarks.suites import blocks, metapath
from gpusample import GPUGraphSAINTLoader, random_walk
from gpusample.core import tuning
from gpusample.core.graph import CPU, reverse_of
from gpusample.storage import placement

_BATCHES = 32  # two groups, so the second finds the tables as the first has left them
_NEVER = 2**62
_HUBS, _HUBS_IN_A_BATCH = 1024, 128
_WALK_LENGTH, _ROOTS = 40, 20_000


class EqualityCase(NamedTuple):
    """A source of batches, which has to give the same on both back ends."""

    title: str
    make: Callable[[Workload, torch.device], Iterable[Any]]
    kernel: str  # which the GPU must launch, or the case proves nothing
    batches: int = _BATCHES
    setting: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    variant: tuple[str, int, int] | None = None  # that the setting must give


def _bare(workload: Workload, device: torch.device, **arguments: Any) -> Any:
    return workload.bare().loader(device, seed=0, **arguments)


def _with_features(workload: Workload, device: torch.device) -> Any:
    return workload.loader(device, seed=0)


def _table(kind: str, front: bool, offset_bits: int = 32, id_bits: int = 32) -> EqualityCase:
    """Return a case that forces one kind of node table, and the widths of offsets and ids.

    A front is the small table that a GPU tries before the node table, to stay in the L2 cache.
    """
    setting = functools.partial(
        mock.patch.multiple,
        tuning,
        DENSE_TABLE_NODES=_NEVER if kind == "dense" else 0,
        DENSE_TABLE_RATIO=0,
        FRONT_RATIO=0 if front else _NEVER,
        WIDE_OFFSETS_FROM=_NEVER if offset_bits == 32 else 0,
        WIDE_IDS_FROM=_NEVER if id_bits == 32 else 0,
    )
    title = f"A {kind} node table {'with' if front else 'without'} a front"
    title += f", {offset_bits}-bit offsets and {id_bits}-bit ids"
    return EqualityCase(
        title, _bare, "sample_edges", _BATCHES, setting, (kind, offset_bits, id_bits)
    )


@contextlib.contextmanager
def _features_on_the_host() -> Iterator[None]:
    """Place the largest attribute in pinned memory, with a quarter of it cached on the GPU."""
    with (
        mock.patch.multiple(
            placement,
            _evictions=lambda graph, others: [[max(others, key=lambda item: item.size)]],
            _share_cache=lambda hosted, *rest: {item: item.rows // 4 for item in hosted},
        ),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "gpusample has too little memory")
        yield


def _hubs(workload: Workload, device: torch.device, fanouts: list[int]) -> Any:
    (degrees,) = workload.degrees
    seeds = degrees.topk(min(_HUBS, len(workload.seeds))).indices
    hubs = dataclasses.replace(workload, seeds=seeds, largest_batch=_HUBS_IN_A_BATCH)
    return _bare(dataclasses.replace(hubs, fanouts=fanouts), device)


def _long_rows(workload: Workload, device: torch.device) -> Any:
    fanout = max(tuning.SHORT_ROW + 1, int(workload.degrees[0].max()) // 16)
    return _hubs(workload, device, [fanout, 2])


def _links(workload: Workload, device: torch.device) -> Any:
    links = workload.data.edge_index[:, :: workload.data.num_edges // len(workload.seeds)]
    negatives = {"neg_sampling": "binary", "exclude_edges": "target_and_reverse"}
    return _bare(dataclasses.replace(workload, seeds=links), device, **negatives)


def _walks(workload: Workload, device: torch.device, **bias: Any) -> list[Data]:
    walks = random_walk(workload.data, workload.seeds, _WALK_LENGTH, seed=0, device=device, **bias)
    return [Data(walks=walks)]


def _metapaths(workload: Workload, device: torch.device) -> list[Data]:
    """Walk there and back. A twentieth of the ways back is missing, which makes dead ends."""
    data, path = (
        metapath.in_two_types(workload.data),
        [metapath.ACROSS, reverse_of(metapath.ACROSS)],
    )
    back = data[path[1]]
    back.edge_index = back.edge_index[:, back.edge_index[0] % 20 > 0]
    starts = workload.seeds // 2
    return [
        Data(walks=random_walk(data, starts, _WALK_LENGTH, metapath=path, seed=0, device=device))
    ]


def _blocks(workload: Workload, device: torch.device, fanouts: list[int]) -> Iterator[Data]:
    """Yield batches of blocks. Each seed is listed twice, so that some batches repeat one."""
    seeds = workload.seeds.repeat(2)
    workload = dataclasses.replace(workload, fanouts=fanouts, seeds=seeds)
    for batch in blocks.loader(workload, device, seed=0):
        yield batch.as_data()


def _saint(workload: Workload, device: torch.device) -> Any:
    roots = min(_ROOTS, len(workload.seeds))
    arguments: dict[str, Any] = {"seed": 0, "device": device, "progress": False}
    return GPUGraphSAINTLoader(workload.data, roots, 2, num_steps=_BATCHES, **arguments)


def _option(title: str, kernel: str, batches: int = _BATCHES, **arguments: Any) -> EqualityCase:
    return EqualityCase(title, functools.partial(_bare, **arguments), kernel, batches)


TABLES = {
    "defaults": EqualityCase("The defaults, with features", _with_features, "finish_batch"),
    "pinned": EqualityCase("Features in pinned memory", _with_features, "fetch_rows", 8)._replace(
        setting=_features_on_the_host
    ),
    "dense": _table("dense", front=False),
    "hashed": _table("hashed", front=False),
    "dense_front_wide": _table("dense", front=True, offset_bits=64),
    "hashed_front": _table("hashed", front=True),
    "hashed_wide": _table("hashed", front=True, offset_bits=64, id_bits=64),
}
SAMPLERS = {
    "labor": _option("LABOR", "draw_shared", strategy="labor"),
    "bidirectional": _option("Bidirectional", "mirror_edges", 16, subgraph_type="bidirectional"),
    "induced": _option("Induced", "pack_rows", 3, subgraph_type="induced"),
    "disjoint": _option("Disjoint", "sample_edges", disjoint=True),
    "links": EqualityCase("Links, with negatives and excluded edges", _links, "list_seeds", 16),
    "hubs": EqualityCase(
        "All neighbors of hubs", functools.partial(_hubs, fanouts=[-1, 2]), "pack_rows", 8
    ),
    "long_rows": EqualityCase("A large fanout at hubs", _long_rows, "claim_draws", 8),
    "blocks": EqualityCase(
        "Blocks", functools.partial(_blocks, fanouts=graphs.FANOUTS), "sort_edges"
    ),
    "whole_blocks": EqualityCase(
        "Blocks of all neighbors", functools.partial(_blocks, fanouts=[2, -1]), "sort_edges", 8
    ),
}
WALKS = {
    "walks": EqualityCase("Random walks", _walks, "walk_plain", 1),
    "saint": EqualityCase("GraphSAINT", _saint, "pack_rows"),
    "biased_walks": EqualityCase(
        "Node2Vec's walks", functools.partial(_walks, p=4, q=0.25), "walk_biased", 1
    ),
    "metapaths": EqualityCase("Walks along a metapath", _metapaths, "walk_metapath", 1),
}


def tables(options: Options, report: Report) -> None:
    """Check that a GPU's batches equal the CPU's, with each node table and pinned features."""
    _run(TABLES, options, report)


def samplers(options: Options, report: Report) -> None:
    """Check GPU against CPU for LABOR, each type of subgraph, links, hubs and blocks."""
    _run(SAMPLERS, options, report)


def walks(options: Options, report: Report) -> None:
    """Check that a GPU's random walks and GraphSAINT batches equal the CPU's."""
    _run(WALKS, options, report)


def _run(cases: dict[str, EqualityCase], options: Options, report: Report) -> None:
    with report.section("reference", "The CPU's first batch, checked against the graph") as section:
        if not contenders.has_gpu(options, section):
            return
        workload = graphs.products(graphs.twin_folder(options))
        report.describe(workload)
        reference = workload.loader(CPU, seed=0)  # the cases share its graph, while it is alive
        batch = next(iter(reference))
        check(batch, workload)
        section.add("edges", [batch.num_edges], "in the batch")
    if section.error:
        return
    for key, case in cases.items():
        with report.section(key, case.title) as section:
            compare(section, case, workload, options)
        gc.collect()  # or the next case would share this one's graph on the GPU


def compare(section: Section, case: EqualityCase, workload: Workload, options: Options) -> None:
    """Raise unless the GPU's batches of a case equal the CPU's, bit for bit."""
    count = min(case.batches, options.scaled(case.batches, 2))
    with case.setting(), gpu_metrics.counted_launches() as launches:
        source = case.make(workload, options.device)
        if case.variant and (found := gpu_metrics.variant(source)) != case.variant:
            raise RuntimeError(f"the tuning constants were to force {case.variant}, not {found}")
        # All are made before any is read back, so that the GPU runs ahead as it does in training.
        batches = [*itertools.islice(source, count)]
    if not launches[case.kernel]:
        raise RuntimeError(f"the case proves nothing, since it did not launch {case.kernel}")
    expected = itertools.islice(case.make(workload, CPU), count)
    for number, (batch, wanted) in enumerate(zip(batches, expected, strict=True)):
        for stores in zip(batch.stores, wanted.stores, strict=True):
            check_equal(*stores, f"batch {number}")
    size = sum(batch.num_edges or batch.walks.numel() for batch in batches)
    section.add("equal to the CPU's, bit for bit", [len(batches)], "batches", f"{size:,} edges")
