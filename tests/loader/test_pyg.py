"""Field-for-field comparison with PyG's own loaders. It needs pyg-lib, as in .ci/oldest.

Fanouts are deterministic: -1, 0, larger than any degree, or the newest edges. PyG sorts small
graphs unstably, so the edges are sorted beforehand.
"""

import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from torch.utils.data import DataLoader
from torch_geometric.data import HeteroData
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader
from torch_geometric.sampler import NegativeSampling

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader
from support.compare import assert_same, assert_same_epochs, fields
from support.graphs import CITES, HOSTS, WRITES, WRITTEN, random_graph, random_hetero
from support.requirements import pyg_extension
from support.stores import as_stores, namesakes

pyg_extension("pyg_lib")

SEEDS = torch.tensor([3, 0, 8, 1, 20, 2, 39, 5, 11])
MODES = {
    "plain": ([-1, 500], {}),
    "zero": ([-1, 0, -1], {}),
    "no hops": ([], {}),
    "replace": ([-1, -1], {"replace": True}),
    "disjoint": ([-1, -1], {"disjoint": True}),
    "weights": ([-1, -1], {"weight_attr": "w"}),
    "node time": ([-1, 500], {"time_attr": "time"}),
    "node time, last": ([3, 2], {"time_attr": "time", "temporal_strategy": "last"}),
    "edge time": ([-1, -1], {"time_attr": "stamp"}),
    "edge time, last": ([3, 2], {"time_attr": "stamp", "temporal_strategy": "last"}),
    "bidirectional": ([-1, -1], {"subgraph_type": "bidirectional"}),
    "bidirectional, disjoint": ([-1], {"subgraph_type": "bidirectional", "disjoint": True}),
}


def presorted(hetero, seed, time_attr=None):
    data = random_hetero(seed) if hetero else random_graph(seed=seed)
    given = fields(data)
    for kind in data.edge_types if hetero else [None]:
        sources, targets = given[kind, "edge_index"]
        times = given.get((kind, "stamp")) if time_attr == "stamp" else None
        if time_attr == "time" and (kind and kind[0], "time") in given:
            times = given[kind and kind[0], "time"][sources]
        order = (targets * 100 + (0 if times is None else times)).argsort(stable=True)
        store = data[kind] if hetero else data
        for key in ("edge_index", "w", "stamp", "edge_attr"):
            if key in store:
                store[key] = store[key][:, order] if key == "edge_index" else store[key][order]
    return data


def of_mode(mode, data):
    """Venues have no time, so "last" would leave their edges to chance."""
    fanouts, options = MODES[mode]
    if "temporal_strategy" in options and isinstance(data, HeteroData):
        fanouts = dict.fromkeys(data.edge_types, fanouts) | {HOSTS: [-1, -1]}
    return fanouts, options


def merged_keys(options):
    """Of edges that a bidirectional batch merges, PyG keeps any one."""
    return ["e_id", "w", "stamp", "edge_attr"] if "subgraph_type" in options else []


@pytest.mark.filterwarnings("ignore:.*reverse")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("hetero", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_node_batches_equal_pygs(device, mode, hetero, seed):
    data = presorted(hetero, seed, MODES[mode][1].get("time_attr"))
    fanouts, options = of_mode(mode, data)
    nodes = SEEDS if seed else torch.arange(40 if hetero else 60) % 9 == 0
    options = options | {"input_nodes": ("paper", nodes) if hetero else nodes, "batch_size": 4}
    if options.get("time_attr") == "stamp":
        options["input_time"] = torch.arange(len(nodes) if seed else int(nodes.sum())) + 6
    assert_same_epochs(
        GPUNeighborLoader(data, fanouts, device=device, **options),
        NeighborLoader(data, fanouts, is_sorted=True, **options),
        merged_keys(options),
    )


@pytest.mark.filterwarnings("ignore:.*reverse")
@pytest.mark.parametrize(
    "negatives", [None, ("binary", 2), ("triplet", 1), ("triplet", 2)], ids=str
)
@pytest.mark.parametrize("kind", [None, CITES, WRITES], ids=str)
@pytest.mark.parametrize("mode", MODES)
def test_link_batches_equal_pygs(device, mode, kind, negatives):
    data = presorted(kind is not None, 0, MODES[mode][1].get("time_attr"))
    fanouts, options = of_mode(mode, data)
    links = fields(data)[kind, "edge_index"][:, ::17]
    options = options | {"edge_label_index": (kind, links) if kind else links, "batch_size": 4}
    if "time_attr" in options:
        options["edge_label_time"] = torch.arange(links.size(1)) % 9 + 11
    if not (negatives and negatives[0] == "triplet"):
        options["edge_label"] = torch.arange(links.size(1)) % 3
    if negatives:  # only the oldest node has any weight, so these are deterministic too
        times = (fields(data)[end, "time"] for end in (kind[::2] if kind else (None, None)))
        weights = [(torch.arange(len(time)) == time.argmin()).float() for time in times]
        options["neg_sampling"] = NegativeSampling(*negatives, *weights)
    assert_same_epochs(
        GPULinkNeighborLoader(data, fanouts, device=device, **options),
        LinkNeighborLoader(data, fanouts, is_sorted=True, **options),
        merged_keys(options),
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("hetero", [False, True])
def test_induced_batches_equal_pygs(device, hetero, seed):
    pyg_extension("torch_sparse")
    data = presorted(hetero, seed)
    options = {"input_nodes": ("paper", SEEDS) if hetero else SEEDS, "subgraph_type": "induced"}
    ours = GPUNeighborLoader(data, [-1], device=device, **options)([0, 4, 6])
    theirs = NeighborLoader(data, [-1], is_sorted=True, **options)([0, 4, 6])
    if not hetero:
        return assert_same(ours, theirs)
    for name, ids in fields(theirs).items():  # torch-sparse visits edge types in its own order
        if name[1] in ("n_id", "e_id"):
            assert sorted(fields(ours)[name].tolist()) == sorted(ids.tolist())


def test_fanouts_by_edge_type_match_pyg(device):
    data = presorted(True, 0)
    fanouts = {HOSTS: [0, -1], WRITTEN: [-1, -1], WRITES: [-1, 0], CITES: [0, -1]}
    expected = NeighborLoader(data, fanouts, "paper", batch_size=16, is_sorted=True)
    assert_same_epochs(
        GPUNeighborLoader(data, fanouts, "paper", batch_size=16, device=device), expected
    )


@pytest.mark.parametrize("graph", ["plain", "v", "editor"])
def test_batches_from_stores_equal_pygs(device, graph):
    """PyG slices all of a store's tensors by node, and sorts its edges unstably."""
    options = {"input_nodes": graph, "batch_size": 2}
    if graph == "plain":
        data = presorted(False, 0)
        data = type(data)(x=data.x, edge_index=data.edge_index, edge_time=torch.arange(500))
        stores = as_stores(data, layout="csc")
        options = {"input_time": torch.arange(10) * 20 + 9, "time_attr": "edge_time"}
        options["input_nodes"] = torch.arange(10)
    else:
        stores = as_stores(namesakes()[graph], shuffled=True)
    ours = GPUNeighborLoader(stores, [-1], device=device, **options)
    for batches in zip(ours, NeighborLoader(stores, [-1], **options), strict=True):
        actual, expected = map(fields, batches)
        for name in (name for name in expected if name[1] in ("n_id", "e_id", "x")):
            assert sorted(actual[name].tolist()) == sorted(expected[name].tolist())


@pytest.mark.parametrize("nodes", [SEEDS.double(), SEEDS.numpy().astype(np.float32), [3.0, 0.0]])
def test_whole_floats_and_a_column_of_times_match_pyg(device, nodes):
    data, times = presorted(False, 0, "time"), torch.arange(len(nodes))[:, None] + 6
    options = {"input_nodes": nodes, "input_time": times, "time_attr": "time", "batch_size": 4}
    assert_same_epochs(
        GPUNeighborLoader(data, [-1], device=device, **options),
        NeighborLoader(data, [-1], is_sorted=True, **options),
    )


def test_assignments_and_a_rebuilt_data_loader_match_pyg(device):
    data = presorted(False, 0)
    data.edge_label, only = torch.arange(500), torch.eye(60)[7]
    options = {"edge_label_index": data.edge_index[:, ::50], "batch_size": 4, "is_sorted": True}
    options["transform"] = lambda batch: batch.update({"runs": batch.get("runs", 0) + 1})
    ours = GPULinkNeighborLoader(data, [0], neg_sampling="binary", device=device, **options)
    theirs = LinkNeighborLoader(data, [0], neg_sampling="binary", **options)
    for loader in (ours, theirs):
        loader.neg_sampling = NegativeSampling("triplet", 1, None, only)
        loader.neg_sampling.amount = 2
        loader.link_sampler.num_neighbors, loader.link_sampler.disjoint = [-1], True
    assert_same_epochs(ours, theirs)
    assert_same_epochs(
        *(
            DataLoader(own.dataset, batch_sampler=own.batch_sampler, collate_fn=own.collate_fn)
            for own in (ours, theirs)
        )
    )


def test_batches_from_adj_t_equal_pygs(device):
    sparse_tensor = pyg_extension("torch_sparse").SparseTensor
    data = random_graph()
    matrix = sparse_tensor.from_edge_index(data.edge_index.flip(0), data.w, (60, 60)).coalesce()
    data = type(data)(x=data.x, adj_t=matrix)
    ours, theirs = (
        GPUNeighborLoader(data, [-1], device=device)(SEEDS),
        NeighborLoader(data, [-1])(SEEDS),
    )
    assert_same(ours, theirs, ignore=["adj_t"])
    assert torch.equal(ours.adj_t.to_dense().cpu(), theirs.adj_t.to_dense())


@pytest.mark.parametrize(
    "options",
    [{}, {"replace": True}, {"time_attr": "time"}, {"weight_attr": "edge_weight"}],
    ids=str,
)
@pytest.mark.parametrize("hetero", [False, True])
def test_random_batches_have_the_same_sizes(hetero, options):
    data = presorted(hetero, 0)
    for store in data.edge_stores:
        store.edge_weight = torch.linspace(0.1, 3, store.num_edges)
    options = options | {"input_nodes": ("paper", SEEDS) if isinstance(data, HeteroData) else SEEDS}

    def sizes(make, **more):
        torch.manual_seed(0)
        load = make(data, [3, 2], **options, **more)
        batches = (load([0, 1, 2]) for _ in range(400))
        return torch.tensor([(batch.num_nodes, batch.num_edges) for batch in batches]).t()

    ours, theirs = sizes(GPUNeighborLoader, device="cpu"), sizes(NeighborLoader)
    assert torch.equal(theirs, sizes(NeighborLoader)), "the seed does not determine PyG's batches"
    for pair in zip(ours, theirs, strict=True):
        assert ks_2samp(*pair, method="asymp").pvalue > 1e-3
