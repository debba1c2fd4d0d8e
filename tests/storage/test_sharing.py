"""A second loader finds the first one's index, unless what it was made from has changed."""

import gc
import itertools
import weakref
from unittest import mock

import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.sampler import NegativeSampling
from torch_geometric.testing import MyFeatureStore, MyGraphStore

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader, prepare
from gpusample.loader.base import engine_of
from gpusample.storage import sharing
from support.compare import assert_same
from support.graphs import WRITES, random_graph, random_hetero

NODES, EDGES = 17_000, 20_000
OPTIONS = {
    "edge time": {"time_attr": "stamp", "input_time": [9, 15]},
    "node time": {"time_attr": "time"},
    "weights": {"weight_attr": "w"},
    "both": {"time_attr": "time", "weight_attr": "w", "edge_ids": False},
}
FORMS = {
    "tensor": lambda value: value,
    "narrow": lambda value: value.half() if value.is_floating_point() else value.int(),
    "column": lambda value: torch.stack([value, value], 1)[:, 0],
    "numpy": lambda value: value.numpy().copy(),
    "narrow numpy": lambda value: FORMS["narrow"](value).numpy(),
    "inference": torch.inference_mode()(torch.clone),
    "parameter": lambda value: torch.nn.Parameter(value, value.is_floating_point()),
}


def graph(form="tensor", nodes=NODES, edges=EDGES):
    data = random_graph(nodes, edges)
    for key in ("time", "stamp", "w"):
        data[key] = FORMS[form](data[key])
    return data


def relations(loader):
    return engine_of(loader).graph.relations


def second(make):
    """Checks that another loader shares the first one's index, and builds none."""
    first = make()
    with mock.patch("gpusample.storage.relations._build", side_effect=AssertionError):
        other = make()
    assert relations(other) == relations(first)
    return first, other


@pytest.mark.parametrize(
    ("mode", "form"),
    [*((mode, "tensor") for mode in OPTIONS), *(("both", form) for form in [*FORMS][1:])],
)
def test_a_second_loader_shares_the_index(mode, form):
    data = graph(form)
    second(lambda: GPUNeighborLoader(data, [2], [0, 1], **OPTIONS[mode]))


def test_loaders_over_all_nodes_or_a_prepared_graph_share_the_index(tmp_path):
    data = graph()
    second(lambda: GPUNeighborLoader(data, [2], time_attr="time"))
    stored = prepare(data, tmp_path / "graph")
    for options in OPTIONS.values():
        second(lambda: GPUNeighborLoader(stored, [2], [0, 1], **options))  # noqa: B023
    second(lambda: GPULinkNeighborLoader(stored, [2], weight_attr="w"))


@pytest.mark.parametrize("layout", ["coo", "csc"])
def test_loaders_over_stores_share_an_index_until_it_changes(layout):
    data, features, edges = random_graph(), MyFeatureStore(), MyGraphStore()
    sources, targets = data.edge_index[:, data.edge_index[1].argsort()]
    targets = targets if layout == "coo" else torch.searchsorted(targets, torch.arange(61))
    edges.put_edge_index((sources, targets), edge_type=None, layout=layout, size=(60, 60))
    features.put_tensor(data.time, group_name=None, attr_name="time", index=None)

    def make():
        return GPUNeighborLoader((features, edges), [-1], time_attr="time")

    first = make()
    assert relations(make()) == relations(first)
    sources.fill_(0)
    assert make()([0]).n_id.tolist() == [0] != first([0]).n_id.tolist()


def test_views_of_one_tensor_are_one_value():
    data = graph()
    edges, weights = data.edge_index, data.w

    def make():
        early = type(data)(edge_index=edges[:, :-9], w=weights[:-9], num_nodes=NODES)
        return GPUNeighborLoader(early, [2], weight_attr="w")

    second(make)
    data.edge_index = EdgeIndex(edges, sparse_size=(NODES, NODES))
    second(lambda: GPUNeighborLoader(data, [2], weight_attr="w"))


def link_loaders(data, **options):
    shares = torch.rand(data.num_nodes)
    negatives = NegativeSampling("binary", 1, shares, shares)
    options |= {"neg_sampling": negatives, "weight_attr": "w"}
    timed = {"edge_label_index": [[0], [1]], "edge_label_time": [9], "time_attr": "time"}
    return [
        lambda own=own: GPULinkNeighborLoader(data, [2], **options, **own) for own in ({}, timed)
    ]


def test_link_loaders_share_their_links_and_pools():
    for make in link_loaders(graph("narrow")):
        one, other = (engine_of(loader).setup.seeds for loader in second(make))
        assert one.seed_lists[1].pool.weights is other.seed_lists[1].pool.weights
        assert one.count == 1 or one.seed_lists[0].ids is other.seed_lists[0].ids


def test_a_second_loader_takes_no_device_memory(virtual_gpu):
    gpu, data, typed = virtual_gpu(check=False), graph("narrow", 600, 5000), random_hetero()
    makers = [
        *link_loaders(data),
        lambda: GPUNeighborLoader(data, [2], time_attr="time", weight_attr="w"),
        lambda: GPUNeighborLoader(typed, [2], "paper", time_attr="time", weight_attr="w"),
        lambda: GPULinkNeighborLoader(typed, [2], WRITES, weight_attr="w"),
    ]
    for make in makers:
        first, before = make(), torch.cuda.memory_allocated()
        gpu.stats.reset()
        other = make()
        assert relations(other) == relations(first) and not gpu.stats.launches
        assert torch.cuda.memory_allocated() - before <= 3 * 512  # one link and its time
        del first, other
    assert torch.cuda.memory_allocated() == 0


def test_weights_are_added_to_the_rows_that_another_loader_has_sorted():
    data = graph(nodes=60, edges=500)
    timed = GPUNeighborLoader(data, [2], time_attr="time")
    both = GPUNeighborLoader(data, [2], time_attr="time", weight_attr="w")
    assert relations(both)[0].times is relations(timed)[0].times


def test_sorting_by_time_leaves_another_loaders_rows_alone(device):
    data = random_graph()
    plain = GPUNeighborLoader(data, [-1], device=device)
    before = plain(range(60))
    GPUNeighborLoader(data, [-1], time_attr="time", device=device)
    assert_same(plain(range(60)), before)


def swap(value):
    """Of two unequal entries, which a sample of the bytes would miss."""
    first, other = 1, next(at for at in range(14, 99, 13) if value[at] != value[1])
    value[[first, other]] = value[[other, first]]


@pytest.mark.parametrize(
    ("key", "form", "how"),
    [
        *((key, form, "swap") for key in ("stamp", "w") for form in FORMS),
        *((key, form, "swap") for key in ("time", "edge_index") for form in ("tensor", "numpy")),
        *itertools.product(("stamp", "w", "edge_index"), ["narrow"], ("replace", "round torch")),
    ],
)
def test_an_edit_is_never_missed(key, form, how):
    data = graph(form, 5000, 10_000)
    if key == "edge_index":
        data.edge_index = FORMS[form](data.edge_index)
    options = {"input_nodes": [0], "input_time": [9], "weight_attr": "w"}
    options["time_attr"] = "time" if key == "time" else "stamp"
    old, value = GPUNeighborLoader(data, [2], **options), data[key]
    array = value.detach().numpy() if torch.is_tensor(value) else value
    row = (0,) * (key == "edge_index")
    if how == "swap":
        with torch.inference_mode(form == "inference"):
            swap((value.data if form == "parameter" and key == "w" else value)[row])
    elif how == "replace":
        swap(array[row])
        data[key] = torch.from_numpy(array)  # the same memory, and as few edits
    else:
        array[row] = array[row][::-1].copy()
    (found,) = relations(GPUNeighborLoader(data, [2], **options))
    data = data.clone().apply(torch.Tensor.detach).apply(torch.clone)
    data[key] = torch.tensor(array)
    (expected,) = relations(GPUNeighborLoader(data, [2], **options))
    assert found is not relations(old)[0]
    for name in ("sources", "times", "weights"):
        assert torch.equal(getattr(found, name), getattr(expected, name))


def test_edited_weights_are_checked_and_pooled_again():
    data, shares = random_graph(), torch.eye(60)[7].clone()
    options = {"neg_sampling": NegativeSampling("triplet", 1, None, shares), "weight_attr": "w"}
    batches = [(old := GPULinkNeighborLoader(data, [], **options))([0])]
    shares.copy_(shares.roll(1))
    batches += GPULinkNeighborLoader(data, [], **options)([0]), old([0])
    assert [int(b.n_id[b.dst_neg_index]) for b in batches] == [7, 8, 8]
    data.w[3] = -1
    with pytest.raises(ValueError, match="holds the weight -1"):
        GPULinkNeighborLoader(data, [], **options)


def test_nothing_outlives_the_last_loader():
    gc.collect()
    data, before = graph("narrow", 60, 500), len(sharing._derived)
    gc.disable()
    try:
        loaders = [make() for make in link_loaders(data)]
        alive = [weakref.ref(v) for v in (data.w, data.time, data.edge_index)]
        del loaders, data
        assert [reference() for reference in alive] == [None] * 3
        assert len(sharing._derived) == before
    finally:
        gc.enable()
