"""What the speed of walks on a GPU depends on, counted on the virtual one."""

import pytest
import torch
from torch_geometric.data import Data

from gpusample import GPUGraphSAINTLoader, random_walk
from support.graphs import random_graph


def regular(nodes, degree):
    targets = torch.randint(nodes, (nodes * degree,), generator=torch.Generator().manual_seed(0))
    sources = torch.arange(nodes).repeat_interleave(degree)
    return Data(edge_index=torch.stack([sources, targets]), num_nodes=nodes)


def words_per_step(gpu, data, kernel, **options):
    """Return the 4-byte words that a step asks for, with the two that it writes."""
    random_walk(data, [], 0)
    gpu.stats.reset()
    random_walk(data, range(1, 65), 20, seed=0, **options)
    assert gpu.stats.launches == {kernel: 1}
    assert gpu.stats.bytes_to_device == 8 * 64 and not gpu.stats.bytes_to_host
    assert gpu.stats.waits.total() <= 1  # for the upload of the starts
    return gpu.stats.traffic[kernel].bytes_requested / 4 / 64 / 20


@pytest.mark.parametrize("degree", [4, 256])
def test_a_plain_step_reads_two_offsets_and_one_edge(virtual_gpu, degree):
    assert words_per_step(virtual_gpu(), regular(100, degree), "walk_plain") < 5.3


@pytest.mark.parametrize(("p", "q"), [(0.25, 4), (4, 0.25), (1e-9, 1), (1e9, 1e9)])
def test_a_biased_step_at_a_hub_costs_a_few_searches(virtual_gpu, p, q):
    leaves = torch.arange(1, 2**14)
    spokes = torch.stack([leaves, leaves * 0])
    star = Data(edge_index=torch.cat([spokes, spokes.flip(0)], 1), num_nodes=2**14)
    assert words_per_step(virtual_gpu(), star, "walk_biased", p=p, q=q) < 30


def test_graphsaint_waits_once_for_a_group(virtual_gpu):
    gpu = virtual_gpu(check=False)
    loader = GPUGraphSAINTLoader(random_graph(), 8, 2, 64, sample_coverage=1, log=False)
    gpu.stats.reset()
    assert sum(1 for _ in loader) == gpu.stats.launches["finish_batch"] == 64
    assert gpu.stats.waits == {"Event.synchronize": 4} and gpu.stats.launches["list_walks"] == 4
    assert gpu.stats.launches.total() + gpu.stats.ops.total() <= 3 * 64
    assert gpu.stats.bytes_to_device == (8 + 32) * 64  # the epoch's order, and no root
