"""`true_negatives=True`: no negative link is an edge, and the others keep their chances."""

import itertools

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.sampler import EdgeSamplerInput, NegativeSampling

from gpusample import GPULinkNeighborLoader, GPUNeighborSampler
from support.chances import assert_fits, uniform
from support.compare import assert_same_epochs
from support.crowding import KIB, table
from support.graphs import WRITES, random_graph, random_hetero, ring, star

TRUE = {"true_negatives": True, "seed": 0}


def negatives(batch):
    """As pairs of the graph's ids."""
    if "dst_neg_index" in batch:
        targets = batch.n_id[batch.dst_neg_index].view(len(batch.src_index), -1).tolist()
        sources = batch.n_id[batch.src_index].tolist()
        return [(source, end) for source, row in zip(sources, targets, strict=True) for end in row]
    return [*map(tuple, batch.n_id[batch.edge_label_index[:, batch.edge_label == 0]].T.tolist())]


def non_edges(data):
    everything = itertools.product(range(data.num_nodes), repeat=2)
    return set(everything) - set(map(tuple, data.edge_index.T.tolist()))


@pytest.mark.parametrize("disjoint", [False, True])
@pytest.mark.parametrize("mode", ["binary", "triplet"])
@pytest.mark.parametrize("scanned", [0, 256])
def test_all_pairs_that_are_no_edges_are_equally_likely(device, tune, mode, disjoint, scanned):
    tune(SCANNED_ROW=scanned)
    options = {"neg_sampling": (mode, 80), "disjoint": disjoint, "batch_size": 5, **TRUE}
    batches = list(GPULinkNeighborLoader(ring(), [], device=device, **options))
    assert_fits(
        [pair for batch in batches for pair in negatives(batch)], uniform(non_edges(ring()))
    )
    assert_same_epochs(batches, GPULinkNeighborLoader(ring(), [], device="cpu", **options))


def test_true_negatives_follow_weights_and_times(device):
    data = star(4, time=torch.tensor([3, 9, 1, 4, 2]))
    weights = torch.tensor([[1.0, 2, 0, 3, 4], [2, 5, 1, 0, 1]])
    options = {"time_attr": "time", "edge_label_time": [4] * 4, "batch_size": 4, **TRUE}
    sampling = NegativeSampling("binary", 500, *weights)
    (batch,) = GPULinkNeighborLoader(data, [], neg_sampling=sampling, device=device, **options)
    chances = torch.outer(*(weights * (data.time <= 4)).double())
    chances[1:, 0] = 0
    pairs = itertools.product(range(5), repeat=2)
    assert_fits(negatives(batch), {pair: float(chances[pair] / chances.sum()) for pair in pairs})


@pytest.mark.parametrize("constants", [{}, {"SCANNED_ROW": 4, "WIDE_IDS_FROM": 0}], ids=str)
def test_only_false_negatives_are_drawn_again(device, tune, constants):
    tune(**constants)
    data, options = random_graph(), {"neg_sampling": ("binary", 3), "batch_size": 500, "seed": 0}
    (plain,) = GPULinkNeighborLoader(data, [], device="cpu", **options)
    (true,) = GPULinkNeighborLoader(data, [], device=device, **options | TRUE)
    allowed, pairs = non_edges(data), list(zip(negatives(plain), negatives(true), strict=True))
    assert all(new in allowed and (new == old) == (old in allowed) for old, new in pairs)
    assert 100 < sum(old != new for old, new in pairs) < 300


def test_only_edges_of_the_links_type_count(device):
    data, options = random_hetero(), {"neg_sampling": ("binary", 20), "batch_size": 120, **TRUE}
    (batch,) = GPULinkNeighborLoader(data, [1], WRITES, device=device, **options)
    sources, targets = batch[WRITES].edge_label_index[:, 120:]
    drawn = torch.stack([batch["author"].n_id[sources], batch["paper"].n_id[targets]])
    drawn, edges = (set(map(tuple, e.T.tolist())) for e in (drawn, data[WRITES].edge_index))
    assert not drawn & edges and len(drawn) > 0.9 * (25 * 40 - len(edges))
    new = ("author", "reads", "paper"), data[WRITES].edge_index[:, :1]
    options |= {"neg_sampling": ("binary", 2000)}
    (batch,) = GPULinkNeighborLoader(data, [1], new, device=device, **options)
    sources, targets = batch[new[0]].edge_label_index[:, 1:]
    drawn = torch.stack([batch["author"].n_id[sources], batch["paper"].n_id[targets]])
    assert len(set(map(tuple, drawn.T.tolist())) & edges) > len(edges) / 2


@pytest.mark.parametrize("disjoint", [False, True])
def test_a_node_without_non_neighbors_is_named(device, disjoint):
    data = Data(edge_index=torch.tensor([[0, 0, 1, 2, 2, 2], [1, 2, 0, 0, 1, 2]]), num_nodes=3)
    links = torch.tensor([[0, 1, 0, 1, 2, 0], [1, 0, 1, 0, 1, 2]])
    options = {"neg_sampling": ("triplet", 2), "batch_size": 3, "disjoint": disjoint, **TRUE}
    batches = iter(GPULinkNeighborLoader(data, [1], links, device=device, **options))
    assert {pair for pair in negatives(next(batches)) if pair[0] == 0} == {(0, 0)}
    with pytest.raises(ValueError, match=r"16,384 edges .* node 2 has too few non-neighbors"):
        next(batches)


def test_a_complete_graph_is_refused(device):
    data = Data(edge_index=torch.tensor([[0, 0, 1, 1], [0, 1, 0, 1]]), num_nodes=2)
    with pytest.raises(ValueError, match="too few pairs of nodes that are not joined"):
        next(iter(GPULinkNeighborLoader(data, [1], neg_sampling="binary", device=device, **TRUE)))


def test_a_hub_is_searched_and_not_read(virtual_gpu):
    gpu, costs = virtual_gpu(), []
    for degree in (500, 50_000):
        data, weights = star(degree), torch.ones(degree + 1)
        weights[0] = degree
        sampling = NegativeSampling("triplet", 8, dst_weight=weights)
        loader = GPULinkNeighborLoader(data, [], [[7], [0]], neg_sampling=sampling, **TRUE)
        gpu.stats.reset()
        assert (7, 0) not in negatives(next(iter(loader)))
        costs.append(gpu.stats.traffic["find_true_negatives"].bytes_requested)
    assert costs[1] < 5 * costs[0]


@pytest.mark.filterwarnings("ignore:gpusample has too little memory")
def test_true_negatives_with_a_graph_on_the_host(cuda):
    data = Data(edge_index=random_graph(500, 60_000).edge_index, num_nodes=500)
    options = {"edge_label_index": data.edge_index[:, :4], "neg_sampling": ("binary", 9), **TRUE}
    loader = GPULinkNeighborLoader(data, [1], device=cuda, memory_budget=300 * KIB, **options)
    assert table(loader)["graph (CSR)"] == "host, pinned"
    assert_same_epochs(loader, GPULinkNeighborLoader(data, [1], device="cpu", **options))


def test_true_negatives_through_a_sampler(device):
    index = EdgeSamplerInput(None, torch.tensor([0, 3]), torch.tensor([1, 4]))
    loader = GPULinkNeighborLoader(ring(), [], neg_sampling="binary", device=device, **TRUE)
    for sampler in (GPUNeighborSampler(ring(), [], device=device, **TRUE), loader.link_sampler):
        out = sampler.sample_from_edges(index, NegativeSampling("binary", 200))
        assert set(map(tuple, out.node[out.metadata[1][:, 2:]].T.tolist())) == non_edges(ring())


def test_true_negatives_refuses_what_it_cannot_honour():
    with pytest.raises(ValueError, match="true_negatives needs neg_sampling"):
        GPULinkNeighborLoader(ring(), [1], **TRUE)
    with pytest.raises(NotImplementedError, match="true_negatives needs sample_direction"):
        GPUNeighborSampler(ring(), [1], sample_direction="backward", **TRUE)
    plain, true = (
        GPULinkNeighborLoader(ring(), [1], neg_sampling="binary", true_negatives=on, seed=0)
        for on in (False, True)
    )
    with pytest.raises(ValueError, match="its true_negatives is False"):
        true.load_state_dict(plain.state_dict())


@pytest.mark.parametrize("mode", ["binary", "triplet"])
@pytest.mark.parametrize("typed", [False, True])
def test_no_negative_is_a_link_that_is_held_out_of_the_graph(device, mode, typed):
    pairs = torch.cartesian_prod(torch.arange(6), torch.arange(6)).T
    kinds = (pairs[0] + pairs[1]) % 3  # a third are edges, a third links, and a third free
    data, links = Data(edge_index=pairs[:, kinds == 0], num_nodes=6), pairs[:, kinds == 1]
    if typed:  # the links' type has no edges at all
        data = data.to_heterogeneous(node_type_names=["a"], edge_type_names=[("a", "to", "a")])
        links = ("a", "new", "a"), links
    options = {"neg_sampling": (mode, 9), "true_negatives": True, "batch_size": 5, "seed": 0}
    found = set()
    for batch in GPULinkNeighborLoader(data, [1], links, device=device, **options):
        nodes = batch["a"] if typed else batch
        if mode == "binary":
            own = batch["a", "new", "a"] if typed else batch
            drawn = nodes.n_id[own.edge_label_index[:, own.edge_label == 0]].sum(0)
        else:
            drawn = nodes.n_id[nodes.src_index, None] + nodes.n_id[nodes.dst_neg_index]
        found |= set((drawn % 3).view(-1).tolist())
    assert found == ({0, 2} if typed else {2})
