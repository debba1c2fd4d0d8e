"""`GPUBlockLoader`: its blocks, what it gets from the engine, its subclasses and its errors."""

import copy
import itertools
import math
import pickle
import weakref
from collections import Counter

import pytest
import torch
import torch_geometric.typing
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torch_geometric.nn import SAGEConv

from gpusample import GPUBlockLoader, GPUNeighborLoader
from support.blocks import assert_valid, epoch_of, hops_of, listed, whole_blocks
from support.chances import assert_fits, uniform
from support.graphs import random_graph, ring, star

EDGES = random_graph().edge_index  # unsorted, with parallel edges, loops, hubs and empty rows
SEEDED = {"batch_size": 7, "shuffle": True, "seed": 3}


class Forwarding(GPUBlockLoader):
    def sample(self, batch):
        assert type(batch) is list
        return super().sample(batch)


class Twice(GPUBlockLoader):
    def sample(self, batch):
        return super().sample(batch), super().sample(batch)


def test_two_hops_on_a_ring(device):
    loader = GPUBlockLoader(ring().edge_index, [-1, -1], [0], device=device)
    ((batch_size, n_id, (outer, inner)),) = loader
    assert (batch_size, n_id.tolist()) == (1, [0, 1, 5, 2, 4])
    assert inner.edge_index.tolist() == [[1, 2], [0, 0]]
    assert outer.edge_index.tolist() == [[1, 2, 0, 3, 0, 4], [0, 0, 1, 1, 2, 2]]
    assert (inner.e_id.tolist(), outer.e_id.tolist()) == ([1, 0], [1, 0, 2, 3, 11, 10])
    assert (inner.size, outer.size) == ((3, 1), (5, 3))
    for tensor in (n_id, *inner[:2], *outer[:2]):
        assert (tensor.device, tensor.dtype) == (device, torch.int64) and tensor.is_contiguous()
    assert outer.to("cpu").e_id.is_cpu and repr(loader) == "GPUBlockLoader(sizes=[-1, -1])"


def test_one_hop_comes_without_a_list_and_no_hop_with_an_empty_one(device):
    options = {"node_idx": [2], "return_e_id": False, "device": device}
    ((_, _, (edge_index, e_id, size)),) = GPUBlockLoader(ring().edge_index, [2], **options)
    assert (edge_index.tolist(), e_id, size) == ([[1, 2], [0, 0]], None, (3, 1))
    assert epoch_of(GPUBlockLoader(ring().edge_index, [], [2], device=device)) == [(1, [2], [])]


@pytest.mark.parametrize("degree", [3, 700], ids=["short rows", "long rows"])
def test_all_neighbors_give_the_blocks_of_the_definition(device, degree):
    hub = torch.stack([torch.randint(60, (degree,)), torch.full((degree,), 5)])
    edges = torch.cat([EDGES[:, :150], hub], 1)
    seeds = [5, 9, 5, 59, 0, 9, 31, 5]
    loader = GPUBlockLoader(edges, [-1] * 3, seeds, batch_size=6, device=device)
    assert epoch_of(loader) == [whole_blocks(edges, own, 3) for own in (seeds[:6], seeds[6:])]


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), max_size=60),
    st.lists(st.integers(0, 11), min_size=1, max_size=6),
    st.lists(st.integers(-1, 4), max_size=3),
)
def test_any_draw_is_valid(pairs, seeds, sizes):
    edges = torch.tensor(pairs, dtype=torch.int64).view(-1, 2).t()
    (batch,) = GPUBlockLoader(edges, sizes, seeds, batch_size=6, device="cpu")
    assert_valid(batch, edges, seeds, sizes)


def test_a_long_row_is_sorted_by_all_digits_of_its_local_ids():
    seeds = [0, *(torch.randperm(70_000) + 1).tolist()]
    (batch,) = GPUBlockLoader(star(70_000).edge_index, [-1], seeds, batch_size=10**5, device="cpu")
    assert batch[2].edge_index[0].tolist() == [*range(1, 70_001)]
    assert (batch[2].e_id + 1).tolist() == seeds[1:]


def test_a_repeated_seed_keeps_its_last_place_while_a_hash_table_grows(tune):
    tune(DENSE_TABLE_NODES=0, DENSE_TABLE_RATIO=0)
    edges = torch.cat([star(9000).edge_index, torch.tensor([[0], [9000]])], 1)
    (batch,) = GPUBlockLoader(edges, [-1, -1], [0, 0], batch_size=2, device="cpu")
    assert listed(batch) == whole_blocks(edges, [0, 0], 2)


def test_each_hop_draws_a_uniform_subset_of_its_own():
    loader = GPUBlockLoader(star(5).edge_index, [2, 3], [0] * 4000, batch_size=500, device="cpu")
    drawn = []
    for batch in loader:
        rows = (adj.e_id.view(500, -1).sort().values.tolist() for adj in hops_of(batch))
        drawn += [(tuple(first), tuple(second)) for first, second in zip(*rows, strict=True)]
    subsets = (itertools.combinations(range(5), size) for size in (2, 3))
    assert_fits(drawn, uniform(itertools.product(*subsets)))


def test_the_nodes_of_a_hop_draw_independently():
    """Of seven nodes that are all neighbors, a batch has three after one hop. All three draw."""
    edges, seeds = (1 - torch.eye(7)).nonzero().t(), torch.randint(7, (2000,))
    found = [len(n_id) - 3 for _, n_id, _ in GPUBlockLoader(edges, [2, 2], seeds, device="cpu")]
    draws = itertools.product(itertools.combinations(range(6), 2), repeat=3)
    counts = Counter(len({*itertools.chain(*own)} - {0, 1}) for own in draws)
    assert_fits(found, {new: count / math.comb(6, 2) ** 3 for new, count in counts.items()})


def test_layers_on_whole_blocks_equal_those_on_the_graph():
    data, convs = random_graph(), [SAGEConv(4, 4), SAGEConv(4, 4)]
    wanted = convs[1](convs[0](data.x, EDGES), EDGES)
    for batch_size, n_id, adjs in GPUBlockLoader(EDGES, [-1, -1], device="cpu", **SEEDED):
        h = data.x[n_id]
        for conv, (edge_index, _, size) in zip(convs, adjs, strict=True):
            h = conv((h, h[: size[1]]), edge_index)
        torch.testing.assert_close(h, wanted[n_id[:batch_size]])


@pytest.mark.parametrize(
    ("sizes", "options", "constants"),
    [
        ([4, 0, 3], {}, {"GROUP_SIZE": 2}),
        ([3, 2], {"return_e_id": False}, {"DENSE_TABLE_NODES": 0, "DENSE_TABLE_RATIO": 0}),
        ([9, -1], {}, {"SHORT_ROW": 4, "WIDE_IDS_FROM": 0}),
        ([-1, 2], {}, {"LONG_ROW_SLOTS": 0, "BUFFER_MARGIN": 0, "BUFFER_SPARE": 8}),
    ],
    ids=["groups", "hashed", "long and wide", "drawn again"],
)
def test_a_gpu_gives_the_cpus_blocks(plug_in_cuda, tune, sizes, options, constants):
    tune(**constants)
    arguments, options = (EDGES, sizes, torch.randint(12, (30,))), options | SEEDED
    wanted = epoch_of(GPUBlockLoader(*arguments, device="cpu", **options))
    assert epoch_of(GPUBlockLoader(*arguments, device=plug_in_cuda(), **options)) == wanted


def test_a_gpu_waits_once_for_a_group_and_keeps_to_its_budget(virtual_gpu):
    gpu, budget = virtual_gpu(check=False), 2**21
    edges = random_graph(2000, 40_000).edge_index
    loader = GPUBlockLoader(edges, [3, 2], range(256), batch_size=8)
    gpu.stats.reset()
    assert sum(1 for _ in loader) == gpu.stats.launches["finish_batch"] == 32
    assert gpu.stats.waits == {"Event.synchronize": 2} and gpu.stats.launches["sort_edges"] == 4
    assert not any("sort" in name for name in gpu.stats.ops)
    del loader
    gpu.stats.reset()
    with pytest.warns(match="too little memory"):
        tight = GPUBlockLoader(edges, [5, -1], range(256), batch_size=8, memory_budget=budget)
    assert sum(1 for _ in tight) == 32 and gpu.stats.peak_memory <= budget
    with pytest.raises(torch.OutOfMemoryError, match=r"or sizes.*return_e_id=False"):
        GPUBlockLoader(edges, [5, 5], batch_size=2000, memory_budget=2**14)


@pytest.mark.parametrize(("host_ids", "on_host"), [(True, [1, 0, 1]), ("n_id", [1, 0, 0])])
def test_host_ids(cuda, host_ids, on_host):
    loader = GPUBlockLoader(EDGES, [2], range(7), device=cuda, host_ids=host_ids, **SEEDED)
    for _, n_id, adj in (*loader, loader.sample([1])):
        assert [tensor.is_cpu for tensor in (n_id, *adj[:2])] == on_host


@pytest.mark.parametrize(
    ("options", "seeds"),
    [
        ({}, range(6)),
        ({"num_nodes": 8}, range(8)),
        ({"node_idx": torch.tensor([[9, 2], [2, 0]])}, [9, 2, 2, 0]),
        ({"node_idx": torch.arange(9) % 4 == 0}, [0, 4, 8]),
        ({"node_idx": [4, 3, 2], "sampler": [2, 0]}, [2, 4]),
        ({"node_idx": []}, []),
    ],
)
@pytest.mark.parametrize("kind", [GPUBlockLoader, Forwarding])
def test_the_seeds_are_pygs(kind, options, seeds):
    loader = kind(ring().edge_index, [1], device="cpu", num_workers=12, **options)
    assert [int(n_id[0]) for _, n_id, _ in loader] == [*seeds] and len(loader) == len(seeds)


@pytest.mark.parametrize("kind", [GPUBlockLoader, Forwarding])
def test_transform_gets_three_arguments_once(kind):
    def transform(batch_size, n_id, adj):
        return n_id[:batch_size].tolist(), adj.size

    loader = kind(ring().edge_index, [2], [4], transform=transform, device="cpu")
    assert [*loader] == [([4], (3, 1))] and loader.sample([1, 2]) == ([1, 2], (4, 2))
    assert [*DataLoader([3], collate_fn=loader.collate_fn)] == [([3], (3, 1))]


@pytest.mark.parametrize("kind", [GPUBlockLoader, Forwarding])
def test_resuming_and_pickling_go_on_exactly(device, kind):
    loader = kind(EDGES, [3, 2], range(20), device=device, **SEEDED)
    first, rest = epoch_of(loader), iter(loader)
    next(rest)
    state, resumed = loader.state_dict(), kind(EDGES, [3, 2], range(20), device=device, **SEEDED)
    wanted = epoch_of(rest)
    resumed.load_state_dict(state)
    assert epoch_of(resumed) == wanted != first[1:]
    assert epoch_of(pickle.loads(pickle.dumps(loader))) == epoch_of(loader)


def test_a_neighbor_loaders_state_is_refused():
    data = random_graph()
    data.edge_index = EDGES[:, EDGES[0].argsort()]
    state = GPUNeighborLoader(data, [3], range(20), device="cpu").state_dict()
    with pytest.raises(ValueError, match="its use of blocks is False"):
        GPUBlockLoader(data.edge_index, [3], range(20), device="cpu").load_state_dict(state)


def test_shards_divide_the_seeds():
    ranks = [GPUBlockLoader(EDGES, [2], shard=(r, 3), device="cpu", **SEEDED) for r in range(3)]
    seeds = [n_id[:size] for loader in ranks for size, n_id, _ in loader]
    assert sorted(torch.cat(seeds).tolist()) == [*range(60)]


def test_threads_give_the_same_blocks(tune):
    tune(THREADED_BATCH_BYTES=0)
    loaders = [GPUBlockLoader(EDGES, [3, 2], prefetch=n, device="cpu", **SEEDED) for n in (0, 4)]
    assert epoch_of(loaders[0]) == epoch_of(loaders[1])


def test_assignments_and_refresh_take_effect(device):
    edges = ring().edge_index
    loader = GPUBlockLoader(edges, [-1], [0], device=device)
    loader.sizes.append(-1)
    assert epoch_of(loader) == [whole_blocks(edges, [0], 2)]
    loader.node_idx, loader.sizes = [7, 1], [-1]
    assert len(loader.dataset) == 2 and loader.adj_t.size(0) == 8
    edges[:, 0] = torch.tensor([4, 7])
    loader.refresh()
    assert epoch_of(loader) == [whole_blocks(edges, [seed], 1) for seed in (7, 1)]
    loader.edge_index = EDGES
    assert epoch_of(loader)[1] == whole_blocks(EDGES, [1], 1) and loader.adj_t.nnz() == 500
    with pytest.raises(AttributeError, match="assign edge_index"):
        loader.adj_t = None


def test_sample_draws_anew_at_each_call_and_follows_the_seed(device):
    loader = GPUBlockLoader(EDGES, [3, 2], [5], device=device, seed=0)
    seeds, twin = [0, 1, 0, 40], GPUBlockLoader(EDGES, [3, 2], [5], device="cpu", seed=0)
    first, second = loader.sample(seeds), loader.sample(torch.tensor(seeds, device=device))
    assert_valid(first, EDGES, seeds, [3, 2])
    assert listed(twin.sample(seeds)) == listed(first) != listed(second)
    assert listed(loader.sample([])) == (0, [], [([], [], (0, 0))] * 2)


def test_a_subclass_that_only_forwards_gets_the_same_batches(device):
    plain, own = (
        kind(EDGES, [3, 2], device=device, **SEEDED) for kind in (GPUBlockLoader, Forwarding)
    )
    assert epoch_of(own) == epoch_of(plain)
    gone = weakref.ref(own)
    del own
    assert gone() is None


def test_a_sample_that_is_patched_into_the_class_is_called(monkeypatch):
    plain = GPUBlockLoader.sample
    monkeypatch.setattr(GPUBlockLoader, "sample", lambda self, ids: plain(self, [*ids, 5]))
    ((batch_size, n_id, _),) = GPUBlockLoader(EDGES, [2], [9], device="cpu")
    assert n_id[:batch_size].tolist() == [9, 5]


def test_adj_t_names_torch_sparse_for_what_it_lacks(monkeypatch):
    monkeypatch.setattr(torch_geometric.typing, "WITH_TORCH_SPARSE", False)
    adj_t = GPUBlockLoader(EDGES, [2], device="cpu").adj_t
    with pytest.raises(AttributeError, match="not 'sample_adj': install torch-sparse"):
        adj_t.sample_adj(torch.tensor([0]), 2)


def test_two_calls_for_one_batch_draw_apart_and_repeat():
    loader = Twice(EDGES, [3], [0, 1], device="cpu", **SEEDED)
    ((first, second),), (again,) = copy.deepcopy(loader), loader
    assert listed(first) != listed(second) == listed(again[1])


def test_a_subclass_may_iterate_over_edges_and_keep_attributes_of_its_own(device):
    class Links(GPUBlockLoader):
        def __init__(self, edge_index, sizes, **options):
            self.data = self.replace = "its own"
            super().__init__(edge_index, sizes, torch.arange(12), 6, **options)

        def sample(self, edges):
            row, col, _ = self.adj_t.coo()
            return super().sample(torch.cat([row[edges], col[edges]]))

    edges = ring().edge_index
    batches = epoch_of(Links(edges, [2], batch_size=8, device=device))
    seeds = [0, 0, 1, 1, 2, 2, 3, 3, 1, 5, 0, 2, 1, 3, 2, 4], [4, 4, 5, 5, 3, 5, 0, 4]
    assert batches == [whole_blocks(edges, own, 1) for own in seeds]


def test_a_subclass_reads_a_sampler_without_a_length_and_skips_a_batch_that_fails():
    class Picky(GPUBlockLoader):
        def sample(self, batch):
            return 6 // (batch[0] - 1)

    batches = iter(Picky(EDGES, [1], sampler=(n for n in range(100) if n < 3), device="cpu"))
    assert next(batches) == -6
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert [*iter(batches.__next__, None)] == [6]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"edge_index": ring()}, TypeError, "not a Data: pass data.edge_index"),
        ({"edge_index": EDGES.t()}, ValueError, r"^edge_index must have shape \[2, num_edges\]"),
        ({"edge_index": EDGES.float()}, TypeError, "^edge_index must hold integers"),
        ({"edge_index": EDGES - 1}, IndexError, "edge_index holds the id -1"),
        ({"edge_index": torch.eye(2).to_sparse()}, TypeError, "edge_index must be a dense tensor"),
        ({"sizes": 5}, TypeError, "sizes must list one fanout per hop"),
        ({"sizes": [-2]}, ValueError, "each fanout in sizes must be from -1"),
        ({"num_nodes": 59}, IndexError, "edge_index holds the id 59"),
        ({"num_nodes": 2.5}, TypeError, "num_nodes must be an integer"),
        ({"node_idx": [-1]}, IndexError, "node_idx holds the id -1"),
        ({"node_idx": [60], "num_nodes": 60}, IndexError, "node_idx holds the id 60"),
        ({"node_idx": [True], "num_nodes": 60}, ValueError, "node_idx, being a mask, must have"),
        ({"node_idx": [0.5]}, TypeError, "node_idx must be a list of node ids"),
        ({"transform": 1}, TypeError, "transform must be a function"),
        ({"host_ids": "input_id"}, ValueError, "one or more of 'n_id', 'e_id'$"),
        ({"host_ids": "e_id", "return_e_id": False}, ValueError, "return_e_id=False leaves out"),
        ({"replace": True}, TypeError, "unexpected keyword argument 'replace'"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        GPUBlockLoader(**{"edge_index": EDGES, "sizes": [2], "device": "cpu"} | change)


def test_sample_refuses_an_id_that_is_no_node():
    with pytest.raises(IndexError, match="batch holds the id 60"):
        next(iter(Forwarding(EDGES, [2], [60], 60, device="cpu")))
