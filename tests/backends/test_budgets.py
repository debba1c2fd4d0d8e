"""What speed on a GPU depends on, counted on the virtual one. Run with -s to see the counts."""

import pytest
import torch
from torch_geometric.data import Data, HeteroData

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader
from support.graphs import WRITES, random_graph, random_hetero

SAMPLING = ("sample_edges", "scan_marks", "emit_edges")


def regular(nodes, degree, features=0):
    generator = torch.Generator().manual_seed(0)
    sources = torch.randint(nodes, (nodes * degree,), generator=generator)
    edge_index = torch.stack([sources, torch.arange(nodes).repeat_interleave(degree)])
    return Data(x=torch.zeros(nodes, features), y=torch.zeros(nodes).long(), edge_index=edge_index)


def per_batch(gpu, loader, label):
    """Return an epoch's launches, torch's operations included, and host waits per batch."""
    gpu.stats.reset()
    batches, stats = sum(1 for _ in loader), gpu.stats
    assert batches >= 64
    launches, waits = (
        (stats.launches.total() + stats.ops.total()) / batches,
        stats.waits.total() / batches,
    )
    print(f"\n{label}: {launches:.2f} launches and {waits:.3f} waits a batch")
    return launches, waits


@pytest.mark.parametrize("pad", [False, True])
def test_a_batch_takes_few_launches_and_waits_and_no_upload(virtual_gpu, pad):
    gpu = virtual_gpu(check=False)
    loader = GPUNeighborLoader(
        regular(256, 16, 4), [15, 10, 5], batch_size=4, shuffle=True, pad=pad
    )
    launches, waits = per_batch(gpu, loader, f"[15, 10, 5], pad={pad}")
    assert launches <= 4 and waits <= 0.25
    assert gpu.stats.launches["finish_batch"] == 64
    assert gpu.stats.ops["_to_copy"] == 1  # the epoch's order, and nothing per batch
    assert gpu.stats.bytes_to_device == 8 * 256 + 32 * 64


def test_labor_reads_each_edge_of_a_row_once(virtual_gpu):
    gpu, data = virtual_gpu(), regular(256, 400)
    loader = GPUNeighborLoader(data, [5], batch_size=4, strategy="labor", edge_ids=False)
    launches, waits = per_batch(gpu, loader, "labor")
    read = sum(gpu.stats.traffic[name].bytes_read for name in ("sift_rows", "draw_shared"))
    print(f"{read / data.num_edges:.1f} bytes an edge")
    assert launches <= 4 and waits <= 0.25
    assert read / data.num_edges < 1.75 * (4 + 8)  # its source, and the word that marks repeats


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"time_attr": "time"},
        {"weight_attr": "w"},
        {"strategy": "labor"},
        {"edge_label_index": WRITES, "neg_sampling": "triplet", "true_negatives": True},
        {"subgraph_type": "bidirectional"},
        {
            "edge_label_index": WRITES,
            "neg_sampling": "binary",
            "exclude_edges": "target_and_reverse",
        },
    ],
    ids=str,
)
def test_no_mode_waits_per_hop(virtual_gpu, options):
    gpu, data = virtual_gpu(check=False), random_hetero()
    del data["venue", "hosts", "paper"]
    if "edge_label_index" in options:
        loader = GPULinkNeighborLoader(data, [3, 70], **options)
    else:
        loader = GPUNeighborLoader(data, [3, 70], ("paper", torch.arange(64) % 40), **options)
    per_batch(gpu, loader, str(options))
    assert set(gpu.stats.waits) == {"Event.synchronize"}
    assert gpu.stats.waits.total() == -(-len(loader) // 16)


def test_twenty_relations_take_few_launches(virtual_gpu):
    gpu, data, graph = virtual_gpu(check=False), HeteroData(), random_graph(64, 300)
    for target in "abcd":
        data[target].x = graph.x
        for number, source in enumerate("abcda"):
            data[source, f"r{number}", target].edge_index = graph.edge_index
    launches, waits = per_batch(gpu, GPUNeighborLoader(data, [2, 2], "a"), "20 relations, 2 hops")
    assert launches <= 12 and waits <= 0.25


@pytest.mark.parametrize(
    ("fanout", "options"), [(10, {}), (70, {}), (10, {"replace": True})], ids=str
)
def test_traffic_does_not_grow_with_the_degree(virtual_gpu, fanout, options):
    gpu, costs = virtual_gpu(), []
    for degree in (100, 10_000):
        loader = GPUNeighborLoader(
            regular(16, degree), [fanout], [*range(16)] * 128, batch_size=32, seed=0, **options
        )
        gpu.stats.reset()
        edges = sum(batch.num_edges for batch in loader)
        kernels = [name for name in gpu.stats.traffic if name != "finish_batch"]
        assert set(SAMPLING) <= set(kernels) and len(loader) == 64
        costs.append(sum(gpu.stats.traffic[name].bytes_requested for name in kernels) / edges)
    print(f"\nfanout {fanout} {options}: bytes per edge at degree 100 and 10,000: {costs}")
    assert max(costs) <= 1.5 * min(costs)


@pytest.mark.parametrize("attribute", ["time_attr", "weight_attr"])
def test_time_and_weights_cost_a_search(virtual_gpu, attribute):
    gpu, costs = virtual_gpu(), []
    for degree in (100, 10_000):
        data = regular(4, degree)
        data.value = torch.arange(4 * degree) % degree + (1.0 if attribute == "weight_attr" else 0)
        times = {"input_time": [degree // 2] * 64} if attribute == "time_attr" else {}
        loader = GPUNeighborLoader(
            data, [10], [0, 1, 2, 3] * 16, batch_size=64, **{attribute: "value"}, **times
        )
        gpu.stats.reset()
        assert next(iter(loader)).num_edges == 640
        costs.append(sum(traffic.bytes_requested for traffic in gpu.stats.traffic.values()))
    assert costs[1] <= 1.5 * costs[0]


def test_the_node_table_is_touched_once_for_an_edge(virtual_gpu, tune):
    """Here no two edges share a sector of the table, and all else takes under one sector each."""
    gpu = virtual_gpu()
    tune(FRONT_RATIO=2**30)
    loader = GPUNeighborLoader(regular(2**17, 4), [4, 4], range(32), batch_size=32, prefetch=0)
    gpu.stats.reset()
    edges = next(iter(loader)).num_edges
    sectors = {name: gpu.stats.traffic[name].sectors / edges for name in SAMPLING}
    print(f"\nsectors for an edge: {sectors}")
    assert 1 < sectors["sample_edges"] < 2 and sectors["emit_edges"] < 1
    assert gpu.stats.launches.keys() == {*SAMPLING, "list_seeds", "enroll_nodes", "finish_batch"}


def test_a_node_tables_front_keeps_a_batch_in_few_sectors(virtual_gpu, tune):
    gpu, data, sectors = virtual_gpu(), regular(2**17, 4), []
    for ratio in (2, 2**30):
        tune(FRONT_RATIO=ratio)
        loader = GPUNeighborLoader(data, [4], range(400), batch_size=400, prefetch=0)
        gpu.stats.reset()
        edges = next(iter(loader)).num_edges
        sectors.append(gpu.stats.traffic["sample_edges"].sectors / edges)
    assert sectors[0] < sectors[1] - 0.25


def test_the_gather_touches_little_more_than_it_moves(virtual_gpu):
    gpu, sectors = virtual_gpu(), []
    for features in (100, 0):
        loader = GPUNeighborLoader(
            regular(4096, 4, features), [3, 2], range(256), batch_size=4, seed=0
        )
        gpu.stats.reset()
        rows = sum(batch.num_nodes for batch in loader)
        sectors.append(gpu.stats.traffic["finish_batch"].sectors)
    ratio = 32 * (sectors[0] - sectors[1]) / (2 * 400 * rows)
    print(f"\nsector bytes per byte moved: {ratio:.3f}")
    assert 1 <= ratio <= 1.1


@pytest.mark.parametrize(("edge_ids", "limit"), [(True, 8.2), (False, 4.2)])
def test_the_graph_takes_four_or_eight_bytes_an_edge(virtual_gpu, edge_ids, limit):
    virtual_gpu(check=False)
    loader = GPUNeighborLoader(
        Data(edge_index=regular(2000, 50).edge_index), [2], edge_ids=edge_ids
    )
    assert len(loader) and torch.cuda.memory_allocated() <= limit * 100_000
