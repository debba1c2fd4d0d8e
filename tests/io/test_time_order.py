"""A prepared graph's stored time order, and `to_data`."""

import pickle

import pytest
import torch
from torch_geometric.data import HeteroData

from gpusample import GPUNeighborLoader, load, prepare
from gpusample.cli import main
from gpusample.io.prepared import writer
from gpusample.storage import csr
from support.compare import assert_same, assert_same_epochs
from support.graphs import CITES, HOSTS, random_graph, random_hetero
from support.growth import grow, unseen


def timed(data, key, device="cpu", **options):
    typed = isinstance(getattr(data, "data", data), HeteroData)
    seeds = ("paper", range(30)) if typed else range(30)
    options |= {"time_attr": key, "input_time": torch.arange(30) % 20, "batch_size": 30}
    return GPUNeighborLoader(data, [3, 2], seeds, seed=0, device=device, **options)


@pytest.mark.parametrize(
    ("make", "key", "constants"),
    [
        (random_graph, "stamp", {"CHUNK_EDGES": 64}),
        (random_graph, "time", {"WIDE_OFFSETS_FROM": 0}),
        (random_hetero, "time", {}),
        (random_hetero, "stamp", {}),
    ],
)
def test_a_temporal_loader_starts_without_sorting(
    tmp_path, monkeypatch, tune, make, key, constants
):
    tune(**constants)
    data = make().apply(lambda times: times.short(), key)
    prepare(data, tmp_path, time_attr=key)
    options = [{}, {"weight_attr": "w", "edge_ids": False}]
    expected = [list(timed(data, key, **own)) for own in options]
    monkeypatch.delattr(csr, "sort_by_time")
    graph = pickle.loads(pickle.dumps(load(tmp_path)))
    for own, batches in zip(options, expected, strict=True):
        assert_same_epochs(timed(graph, key, **own), batches, ignore=["num_nodes"])


def test_a_stored_time_order_works_on_a_gpu_with_reverse_edges_and_without_time(tmp_path, cuda):
    data = random_graph()
    graph = prepare(data, tmp_path / "timed", undirected=True, time_attr="stamp")
    plain = prepare(graph.to_data(), tmp_path / "plain")
    assert_same_epochs(timed(graph, "stamp", cuda), timed(plain, "stamp"))
    assert_same(*(GPUNeighborLoader(g, [2], seed=0, device="cpu")([0]) for g in (graph, plain)))


def test_other_or_edited_times_are_sorted_again(tmp_path):
    data = random_graph(5000, 10_000)
    data.edge_index[1, 1], data.stamp[1] = 0, 19
    loader = timed(graph := prepare(data, tmp_path, time_attr="stamp"), "stamp")
    before = loader.state_dict()
    unseen(graph.stamp)[1] = data.stamp[1] = 0
    loader.refresh()
    assert before != loader.state_dict() == timed(data, "stamp").state_dict()
    assert timed(graph, "time").state_dict() == timed(data, "time").state_dict()


@pytest.mark.parametrize(
    ("key", "kind", "message"),
    [
        ("when", ValueError, r"time_attr='when' is no attribute .* \['edge_attr', 'stamp'"),
        ("seen", TypeError, r"\.seen must hold integers"),
        ("x", ValueError, r"\.x must be a tensor with one time for each node or edge"),
        ("time", ValueError, "on node types and on edge types"),
        (3, TypeError, "time_attr must be an attribute's name"),
    ],
)
def test_bad_times_leave_the_earlier_graph(tmp_path, key, kind, message):
    prepare(data := random_hetero(), tmp_path)
    data[CITES].time = data[CITES].stamp
    if key == "seen":
        data[CITES].seen = data[CITES].stamp > 9
    with pytest.raises(kind, match=message):
        prepare(data, tmp_path, time_attr=key)
    assert "time" not in load(tmp_path)[CITES]


def test_a_folder_whose_times_are_out_of_order_is_refused(tmp_path, monkeypatch):
    def spoiled(*arguments, sort=writer.sort_rows):
        times, files = sort(*arguments)
        times[1] = -1
        return times, files

    monkeypatch.setattr(writer, "sort_rows", spoiled)
    with pytest.raises(ValueError, match=r"damaged: .* is not in order of time"):
        prepare(random_graph(), tmp_path, time_attr="stamp")


def test_the_prepare_command_stores_the_time_order(tmp_path):
    torch.save(random_graph(), file := tmp_path / "graph.pt")
    assert not main(["prepare", str(file), str(tmp_path / "out"), "--time-attr", "stamp"])
    assert load(tmp_path / "out")._relations[None].time_order


@pytest.mark.parametrize("make", [random_graph, random_hetero])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_to_data_gives_the_source_back_to_be_extended(tmp_path, tune, make, dtype):
    tune(CHUNK_EDGES=64)
    source = make().apply(lambda pairs: pairs.to(dtype), "edge_index")
    graph = prepare(source, tmp_path)
    assert_same(data := graph.to_data(), source)
    loader = timed(data, "time")
    for own in (data, source):
        grow(own, 3, 7)
    loader.refresh()
    assert_same_epochs(loader, timed(source, "time"))
    assert_same(graph.to_data(), make().apply(lambda pairs: pairs.to(dtype), "edge_index"))


def test_to_data_keeps_a_type_without_edges(tmp_path):
    source = random_hetero()
    source[HOSTS].edge_index = source[HOSTS].edge_index[:, :0]
    del source[HOSTS].edge_attr
    assert_same(prepare(source, tmp_path, time_attr="time").to_data(), source)
