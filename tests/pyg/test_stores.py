"""A (FeatureStore, GraphStore) pair gives the batches of the graph that was put into it."""

import pytest
import torch
from torch_geometric.data import Data

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader
from support.compare import assert_same_epochs
from support.graphs import CITES, random_graph, random_hetero
from support.stores import as_stores, namesakes

pytestmark = pytest.mark.filterwarnings("ignore:.*taken to be per edge")


def refuse(rows):
    raise TypeError("this store needs ids")


WITHOUT_IDS = {"none": lambda rows: None, "new axis": lambda rows: rows[None], "error": refuse}


def check(data, stores, loader=GPUNeighborLoader, *inputs, **options):
    options |= {"batch_size": 50, "seed": 0}
    actual, expected = (loader(graph, [3, 2], *inputs, **options) for graph in (stores, data))
    assert_same_epochs(actual, expected, ignore=["num_nodes"])


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("typed", [False, True])
def test_rows_are_those_that_the_store_gives_for_their_ids(tune, typed, shuffled):
    tune(CHUNK_BYTES=256)
    data = random_hetero() if typed else random_graph(edges=90)
    stores, options = as_stores(data, shuffled), {"device": "cpu", "weight_attr": "w"}
    check(data, stores, GPUNeighborLoader, "paper" if typed else None, time_attr="time", **options)
    check(data, stores, GPULinkNeighborLoader, CITES if typed else None, **options)


@pytest.mark.parametrize("answer", WITHOUT_IDS)
def test_a_store_that_gives_rows_only_by_id(answer):
    data = random_graph()
    del data.w, data.stamp
    check(data, as_stores(data, True, without_ids=WITHOUT_IDS[answer]))


@pytest.mark.parametrize("edges", [7, 10, 30])
def test_edge_times_in_a_store_without_types(device, edges):
    ends = torch.arange(edges)
    data = Data(x=torch.arange(10.0), edge_index=torch.stack([ends * 7 % 10, ends * 3 % 10]))
    data.edge_time = ends
    options = {"input_time": [5] * 10, "time_attr": "edge_time", "device": device}
    batch = GPUNeighborLoader(as_stores(data), [-1], **options)(range(10)).cpu()
    assert sorted(batch.e_id.tolist()) == sorted(batch.edge_time.tolist()) == [*range(6)]


@pytest.mark.parametrize("name", ["v", "editor"])
def test_a_relation_with_the_name_of_a_node_type(name):
    data = namesakes()[name]
    check(data, as_stores(data), GPUNeighborLoader, name)
    check(data, as_stores(data), GPULinkNeighborLoader, data.edge_types[0], neg_sampling="triplet")


def test_a_name_does_not_choose_the_axis_of_a_stores_rows():
    data = Data(edge_index=random_graph().edge_index, num_nodes=60)
    features, edges = as_stores(data)
    table = torch.arange(180).view(60, 3)
    features.put_tensor(table, group_name=None, attr_name="token_index", index=None)
    batch = GPUNeighborLoader((features, edges), [2], device="cpu")([4, 1])
    assert torch.equal(batch.token_index, table[batch.n_id])


def test_doubtful_and_impossible_lengths_in_a_feature_store():
    data = Data(edge_index=random_graph().edge_index, num_nodes=60, x=torch.arange(500))
    batch = GPUNeighborLoader(as_stores(data), [2], device="cpu")([4, 1])
    assert torch.equal(batch.x, batch.n_id)  # a table may have spare rows
    data.score = torch.arange(500)
    with pytest.warns(UserWarning, match="'score' is taken to be per edge"):
        GPUNeighborLoader(as_stores(data), [2])
    for key, rows, message in [("edge_time", 499, "500 edges"), ("y", 59, "60 nodes")]:
        with pytest.raises(ValueError, match=f"'{key}' has {rows} rows, but there are {message}"):
            GPUNeighborLoader(as_stores(data.clone().update({key: torch.arange(rows)})), [2])
