"""The GPU's node tables: fronts, claims that are overtaken, and tables that are begun anew."""

import pytest
import torch
from torch_geometric.data import Data, HeteroData

from gpusample import GPUNeighborLoader
from support.compare import assert_same_epochs
from support.graphs import random_graph

HASHED = {"DENSE_TABLE_NODES": 0, "DENSE_TABLE_RATIO": 0}


def spread(step, nodes=40, edges=900):
    """Return a dense little graph on every `step`th id, and its seeds."""
    generator = torch.Generator().manual_seed(step)
    edge_index = torch.randint(nodes, (2, edges), generator=generator) * step
    return Data(edge_index=edge_index, num_nodes=2**15), torch.arange(12) * step


def assert_as_on_the_cpu(device, data, fanouts, seeds, **options):
    loaders = [
        GPUNeighborLoader(data, fanouts, seeds, batch_size=4, seed=0, device=where, **options)
        for where in (device, "cpu")
    ]
    for _ in range(2):  # the second epoch finds the first one's claims in a dense table
        assert_same_epochs(*loaders)


@pytest.fixture
def fronts(monkeypatch):
    """Call it to get a list that notes, of each node table from then on, whether it has a front."""

    def watch():
        from gpusample.backends.cuda import sampling

        found, with_front = [], sampling.with_front

        def noting(*arguments):
            table = with_front(*arguments)
            found.append(table.front is not None)
            return table

        monkeypatch.setattr(sampling, "with_front", noting)
        return found

    return watch


@pytest.mark.parametrize("options", [{}, {"disjoint": True}, {"subgraph_type": "induced"}], ids=str)
@pytest.mark.parametrize("constants", [{}, HASHED], ids=["dense", "hashed"])
@pytest.mark.parametrize("step", [1, 64, 511, 512])  # with 512, all want the same two words
def test_nodes_that_crowd_a_tables_front_equal_the_cpu(
    cuda, tune, fronts, step, constants, options
):
    tune(**constants, FRONT_RATIO=1, GROUP_SIZE=2)
    (data, seeds), found = spread(step), fronts()
    assert_as_on_the_cpu(cuda, data, [5, 3], seeds, **options)
    assert any(found) or (constants and "subgraph_type" in options)


@pytest.mark.parametrize(("nodes", "front"), [(2**18, True), (2**18 + 1, False)])
def test_a_table_has_a_front_up_to_the_largest_keys(cuda, fronts, nodes, front):
    data, found = random_graph(8, 60), fronts()
    data = Data(edge_index=nodes - 1 - data.edge_index, num_nodes=nodes)
    seeds = nodes - 1 - torch.arange(2**12) % 8
    loaders = (
        GPUNeighborLoader(data, [2], seeds, batch_size=2**12, disjoint=True, seed=0, device=device)
        for device in (cuda, "cpu")
    )
    assert_same_epochs(*loaders)
    assert set(found) == {front}


@pytest.mark.parametrize("schedule", range(4))
def test_local_ids_hold_when_every_slot_claims_the_same_sources(virtual_gpu, tune, schedule):
    """In a random order of threads, most leaders are overtaken."""
    virtual_gpu(seed=schedule)
    tune(BLOCK_SIZE=32)
    targets = torch.arange(3, 203).repeat_interleave(3)
    data = Data(edge_index=torch.stack([torch.arange(600) % 3, targets]), num_nodes=203)
    (batch,) = GPUNeighborLoader(data, [3], range(3, 203), batch_size=200, device="cuda")
    assert batch.n_id.tolist() == [*range(3, 203), 0, 1, 2]
    assert batch.edge_index[0].tolist() == [200, 201, 202] * 200


@pytest.mark.parametrize("constants", [{}, HASHED], ids=["dense", "hashed"])
def test_claims_that_outgrow_their_table_equal_the_cpu(cuda, tune, fronts, constants):
    tune(**constants, SHORT_ROW=0, LONG_ROW_SLOTS=0)
    data, edges = HeteroData(), random_graph(300, 3000).edge_index
    data["a"].num_nodes = 300
    for number, count in enumerate((30, 3000, 300)):
        data["a", f"r{number}", "a"].edge_index = edges[:, :count]
    found = fronts()
    assert_as_on_the_cpu(cuda, data, [-1, -1], ("a", [0, 1, 2, 2]))
    assert len(found) > 3  # in three groups, of which the last is only prefetched
