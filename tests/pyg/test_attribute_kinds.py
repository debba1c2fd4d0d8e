"""What each attribute belongs to is decided once, and never guessed in silence."""

import copy
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.transforms import ToSparseTensor

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader
from support.compare import assert_same_epochs
from support.graphs import CITES, random_graph, random_hetero, ring

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=["node", "link", "typed node", "typed link"])
def live(request):
    """A loader that has been used, with a node storage and an edge storage of its data."""
    typed, link = "typed" in request.param, "link" in request.param
    data = random_hetero() if typed else random_graph()
    inputs = (CITES if link else "paper") if typed else None
    loader = (GPULinkNeighborLoader if link else GPUNeighborLoader)(data, [2], inputs, device="cpu")
    loader([0])
    return loader, *((data["paper"], data[CITES]) if typed else (data, data))


@pytest.mark.parametrize("change", [2, -2])
@pytest.mark.parametrize("key", ["x", "time", "edge_attr"])
def test_an_attribute_whose_length_changes_is_refused_until_it_is_fixed(live, key, change):
    loader, nodes, edges = live
    storage = edges if key == "edge_attr" else nodes
    old = storage[key]
    storage[key] = torch.cat([old, old])[: len(old) + change]
    for use in (lambda: next(iter(loader)), lambda: loader([0])):
        with pytest.raises(ValueError, match=f"{key} had one entry for each of .* {len(old)} "):
            use()
    storage[key] = old
    assert loader([0]).num_edges


def test_a_node_attribute_cannot_become_an_edge_attribute():
    loader = GPUNeighborLoader(data := ring(), [2])
    data.x = torch.zeros(12, 1)
    with pytest.raises(ValueError, match="6 nodes, and now has 12"):
        loader([0])


@pytest.mark.parametrize("form", [torch.zeros, np.zeros, lambda count: [0] * count])
def test_a_long_attribute_that_fits_nothing_is_announced(live, form):
    loader, nodes, _ = live
    nodes.extra = form(len(nodes.x) + 2)
    with pytest.warns(UserWarning, match="extra has .* so each batch gets all of it"):
        loader([0])


def test_what_is_plainly_for_the_whole_graph_may_change(live):
    loader, nodes, _ = live
    for size in (3, 5, 1):
        nodes.class_weight, nodes.train_idx = torch.ones(size), torch.arange(size * 11)
        assert len(loader([0]).node_stores[0].class_weight) == size


def test_new_edges_with_their_attributes_are_refused(live):
    loader, _, edges = live
    edges.edge_index, edges.edge_attr = edges.edge_index.flip(1), edges.edge_attr.flip(0)
    refused = pytest.raises(ValueError, match="edge_attr has been set for edges that have changed")
    with pytest.warns(UserWarning, match="edge_index has changed since"), refused:
        loader([0])


def test_equal_copies_are_no_change():
    loader = GPUNeighborLoader(data := random_graph(), [2], weight_attr="w", time_attr="time")
    data.apply(torch.clone)
    assert loader([0]).num_edges == 2
    data.time = data.time + 1
    with pytest.warns(UserWarning, match="time has changed .* sampling by the old values"):
        loader([0])
    data.w.mul_(2)
    with pytest.warns(UserWarning, match="w has changed"):
        loader([0])


def test_assigning_the_data_reads_a_grown_graph(device):
    loader = GPUNeighborLoader(data := ring(), [-1], batch_size=7, device=device)
    data.x = torch.cat([data.x, torch.tensor([[60.0]])])
    data.edge_index = torch.cat([data.edge_index, torch.tensor([[0], [6]])], 1)
    loader.data = data
    assert_same_epochs(loader, GPUNeighborLoader(data, [-1], batch_size=7, device=device))


def test_data_without_edges_keeps_the_loaders_edges():
    loader = GPUNeighborLoader(data := ring(), [-1], device="cpu")
    other = copy.copy(data)
    other.x = -data.x
    del other.edge_index
    loader.data, loader.replace = other, True
    assert loader([1]).x.flatten().tolist() == [-10, 0, -20]


@pytest.mark.parametrize("typed", [False, True])
def test_a_reserved_name_stays_if_the_loader_does_not_write_it(device, typed):
    data = random_hetero() if typed else random_graph()
    edges = data[CITES] if typed else data
    edges.edge_label = edges.edge_label_time = edges.pad_edge_mask = torch.arange(len(edges.w))
    links = CITES if typed else None
    batch = GPULinkNeighborLoader(data, [3], links, neg_sampling="triplet", device=device)([0, 1])
    own = batch[CITES] if typed else batch
    for key in ("edge_label", "edge_label_time", "pad_edge_mask"):
        assert torch.equal(own[key], own.e_id)
    batch = GPULinkNeighborLoader(data, [3], links, neg_sampling="binary", pad=True)([0])
    own = batch[CITES] if typed else batch
    assert (own.edge_label.tolist(), own.pad_edge_mask.dtype) == ([1, 0], torch.bool)


def with_matrix(beside):
    """Distinct, unsorted edges, whose weights are also the values of `adj_t`."""
    data = random_graph()
    keys = (data.edge_index[0] * 60 + data.edge_index[1]).numpy()
    data = data.edge_subgraph(torch.tensor(np.sort(np.unique(keys, return_index=True)[1])))
    data.adj_t = torch.sparse_coo_tensor(
        data.edge_index.flip(0), data.w, (60, 60), check_invariants=True
    ).coalesce()
    return data if beside else type(data)(x=data.x, adj_t=data.adj_t)


@pytest.mark.parametrize("options", [{}, {"time_attr": "stamp", "input_time": [9] * 60}], ids=len)
def test_a_matrix_beside_an_unsorted_edge_list(device, options):
    data = with_matrix(beside=True)
    batch = GPUNeighborLoader(data, [-1 if options else 3], device=device, **options)(
        range(9)
    ).cpu()
    assert torch.equal(batch.n_id[batch.edge_index], data.edge_index[:, batch.e_id])
    assert torch.equal(batch.edge_attr, data.edge_attr[batch.e_id])
    assert torch.equal(batch.adj_t.to_dense()[(*batch.edge_index.flip(0),)], data.w[batch.e_id])
    assert not options or batch.stamp.max() == 9


def test_an_edge_list_does_not_change_what_is_drawn_from_a_matrix(device):
    loaders = [GPUNeighborLoader(with_matrix(b), [3], seed=0, device=device) for b in (True, False)]
    assert loaders[0].state_dict() == loaders[1].state_dict()
    assert torch.equal(*(loader(range(9)).n_id for loader in loaders))


@pytest.mark.parametrize("beside", [False, True])
def test_a_matrixs_new_values_take_effect(beside):
    loader = GPUNeighborLoader(data := with_matrix(beside), [-1], device="cpu")
    total = loader([0]).adj_t.sum()
    data.adj_t.values().mul_(2)
    assert loader([0]).adj_t.sum() == 2 * total
    data.adj_t = data.adj_t * 2
    assert loader([0]).adj_t.sum() == 4 * total


def test_a_matrix_of_other_edges_is_refused():
    data = with_matrix(beside=True)
    data.edge_index = data.edge_index.flip(0)
    with pytest.raises(ValueError, match=r"adj_t and data\.edge_index hold different edges"):
        GPUNeighborLoader(data, [3])


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("key", ["edge_attr", "edge_cost"])
def test_attributes_of_edges_that_a_matrix_has_merged_are_refused(layout, key):
    data = Data(edge_index=torch.tensor([[0, 0, 0, 1, 2], [1, 1, 1, 2, 0]]), num_nodes=4)
    data[key] = torch.arange(5.0)[:, None]
    with warnings.catch_warnings(action="ignore"):  # torch's, about its sparse layouts
        data = ToSparseTensor(layout=layout)(data)
    with pytest.raises(ValueError, match="merges repeated edges"):
        GPUNeighborLoader(data, [-1], device="cpu")


@pytest.mark.parametrize("key", ["y", "pos", "train_mask", "edge_attr", "edge_weight"])
def test_a_usual_attribute_of_another_length_is_refused(key):
    data = random_graph()
    data.num_nodes, data[key] = 60, torch.zeros(30)
    with pytest.raises(ValueError, match=f"data.{key} has 30 entries for 60 nodes and 500 edges"):
        GPUNeighborLoader(data, [2], device="cpu")


def test_labels_that_cannot_be_sliced_are_refused():
    data = random_graph()
    data.y = pd.Series(range(60))
    with pytest.raises(TypeError, match="y is a Series that cannot be sliced"):
        GPUNeighborLoader(data, [2], device="cpu")
