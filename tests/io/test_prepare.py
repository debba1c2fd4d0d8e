"""What `prepare` stores and `load` gives back, judged by the graph that went in."""

import copy
import pickle
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GraphSAGE
from torch_geometric.transforms import ToUndirected

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader, load, prepare
from gpusample.core import tuning
from gpusample.io.prepared import npy, sorting
from gpusample.storage import relations
from support.compare import assert_same, assert_same_epochs
from support.graphs import CITES, HOSTS, WRITES, WRITTEN, random_graph, random_hetero, ring
from support.prepared_folders import as_data

SAMPLES = Path(__file__).parents[1] / "released" / "prepared_v1"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "graph"


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(tuning, "CHUNK_EDGES", 37)
    monkeypatch.setattr(tuning, "CHUNK_BYTES", 512)
    monkeypatch.setattr(sorting, "window_bytes", lambda: 1000)


def check_holds(graph, data):
    assert_same(as_data(graph), data, ignore=["num_nodes"])
    assert graph.num_nodes == data.num_nodes and graph.num_edges == data.num_edges


def check_same_batches(graph, data, loader=GPUNeighborLoader, **options):
    options = {"batch_size": 25, "shuffle": True, "seed": 1, "device": "cpu"} | options
    assert_same_epochs(*(loader(g, [3, 2], **options) for g in (graph, data)), ["num_nodes"])


@pytest.mark.parametrize("options", [{}, {"weight_attr": "w"}, {"time_attr": "time"}])
def test_prepared_batches_equal_those_of_the_source(path, device, options):
    data = random_graph()
    check_same_batches(prepare(data, path), data, device=device, **options)


def test_prepared_heterogeneous_and_link_batches_equal_those_of_the_source(path):
    data = random_hetero()
    graph = prepare(data, path)
    check_same_batches(graph, data, input_nodes="paper")
    check_same_batches(graph, data, GPULinkNeighborLoader, edge_label_index=WRITES)


def test_int32_edge_index_gives_int32_batches(path):
    data = random_graph()
    data.edge_index = data.edge_index.int()
    check_same_batches(prepare(data, path), data)


def test_loaders_neither_sort_nor_copy_a_prepared_graph(path, monkeypatch):
    graph = prepare(random_graph(), path)
    monkeypatch.setattr(relations, "build_csr", lambda *_: pytest.fail("sorted"))
    monkeypatch.setattr(relations, "_converted", lambda *_: pytest.fail("copied"))
    assert "copy" not in GPUNeighborLoader(graph, [2], device="cpu").describe()


@pytest.mark.parametrize("wide", ["WIDE_IDS_FROM", "WIDE_OFFSETS_FROM", None])
@pytest.mark.parametrize("make", [random_graph, random_hetero])
def test_chunks_passes_and_widths_change_nothing(path, small_chunks, monkeypatch, make, wide):
    if wide:
        monkeypatch.setattr(tuning, wide, 10)
    graph = prepare(make(), path)
    check_holds(graph, make())
    both = as_data(prepare(make(), path, undirected=True, limit_nodes=30))
    monkeypatch.undo()
    check_same_batches(graph, make(), input_nodes="paper" if make is random_hetero else None)
    assert_same(both, as_data(prepare(make(), path, undirected=True, limit_nodes=30)))


def test_prepare_stores_every_kind_of_attribute(path, small_chunks):
    data = random_graph()
    data.update({"columns": data.x.t().contiguous().t(), "brain": data.x.bfloat16()})
    data.update({"Wave/1": torch.complex(data.x, -data.x).conj(), "wave_1": data.x.half()})
    data.update({"none": torch.zeros(60, 0), "same": data.x, "broad": torch.ones(1).expand(60)})
    data.update({"offsets": torch.tensor(2.5), "title": "é", "notes": {"a": [1, None]}})
    data.update({"names": [f"n{i}" for i in range(60)], "kinds": list(range(500))})
    data.pair_index = torch.arange(1000).view(2, 500)
    data.tiny = torch.arange(500).to(torch.uint16)
    before = copy.deepcopy(data)
    graph = prepare(data, path)
    assert_same(data, before)
    check_holds(graph, data)
    check_same_batches(graph, data)

    more = prepare(data, path, undirected=True)
    origins = torch.tensor(more.kinds)
    assert len(origins) > 500 and more.tiny.tolist() == more.kinds
    assert torch.equal(more.pair_index, data.pair_index[:, origins])


@pytest.mark.parametrize(
    "value", [torch.eye(6).to_sparse(), np.array(list("abcdef")), object(), {1: 2}], ids=type
)
def test_what_would_need_pickle_is_refused(path, value):
    with pytest.raises(TypeError, match=r"data\.odd is .* or delete it"):
        prepare(ring().update({"odd": value}), path)
    assert not path.exists()


@pytest.mark.parametrize("options", [{}, {"undirected": True}, {"limit_nodes": 2}])
@pytest.mark.parametrize("node", [-1, 6])
def test_ids_out_of_range_are_refused(path, node, options):
    data = ring()
    data.edge_index[0, 11] = node
    with pytest.raises(IndexError, match=f"edge_index holds the id {node}"):
        prepare(data, path, **options)


@pytest.mark.parametrize("data", [Data(num_nodes=0), Data(num_nodes=3), HeteroData()], ids=repr)
def test_prepare_takes_empty_graphs(path, data):
    graph = prepare(data, path, undirected=True, limit_nodes=5)
    assert (graph.num_nodes, graph.num_edges, len(graph.train_idx)) == (data.num_nodes, 0, 0)


def test_an_adjacency_matrix_becomes_weighted_edges(path):
    adj_t = torch.tensor([[0.0, 2, 3], [0, 0, 0], [4, 0, 0]]).to_sparse()
    stored = as_data(prepare(Data(adj_t=adj_t, num_nodes=3), path))
    assert stored.edge_index.tolist() == [[1, 2, 0], [0, 0, 2]]
    assert stored.edge_weight.tolist() == [2, 3, 4]


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), max_size=20))
def test_undirected_appends_the_missing_reverses(path, edges):
    one_way = [number for number, (u, v) in enumerate(edges) if (v, u) not in edges]
    edge_index = torch.tensor(edges, dtype=torch.int64).view(-1, 2).t()
    data = Data(edge_index=edge_index, edge_tag=torch.arange(len(edges)), num_nodes=50)
    stored = as_data(prepare(data, path, undirected=True))
    expected = edges + [edges[number][::-1] for number in one_way]
    assert list(map(tuple, stored.edge_index.t().tolist())) == expected
    assert stored.edge_tag.tolist() == [*range(len(edges)), *one_way]


def test_undirected_has_the_types_and_edges_that_pyg_gives(path):
    data = random_hetero()
    stored = as_data(prepare(data, path, undirected=True))
    assert stored.edge_types == [*data.edge_types, ("paper", "rev_hosts", "venue")]
    assert torch.equal(stored[WRITTEN].edge_index[:, :130], data[WRITTEN].edge_index)
    assert (
        stored[WRITES]
        .edge_index.flip(0)
        .unique(dim=1)
        .equal(stored[WRITTEN].edge_index.unique(dim=1))
    )

    del data[WRITTEN]
    stored, expected = as_data(prepare(data, path, undirected=True)), ToUndirected()(data)
    assert stored.edge_types == expected.edge_types
    assert torch.equal(stored[CITES].edge_index.unique(dim=1), expected[CITES].edge_index)
    del stored[CITES], expected[CITES]
    assert_same(stored, expected, ignore=["num_nodes"])


def test_limit_nodes_is_the_subgraph_of_the_first_nodes(path, small_chunks):
    data = random_graph()
    data.val_mask = torch.arange(60) % 7 == 0
    expected = data.subgraph(torch.arange(20))
    data.train_idx, expected.train_idx = torch.tensor([50, 3, 20, 19]), torch.tensor([3, 19])
    graph = prepare(data, path, limit_nodes=20)
    check_holds(graph, expected)
    assert (graph.train_idx.tolist(), graph.val_idx.tolist()) == ([3, 19], [0, 7, 14])

    data = random_hetero()
    part = data.subgraph({"paper": torch.arange(9), "author": torch.arange(9)})
    check_holds(prepare(data, path, limit_nodes=9), part)
    check_holds(prepare(data, path, limit_nodes=10**6), data)


def test_the_task_is_found_among_the_attributes(path):
    data = random_hetero()
    data["author"].test_mask = torch.arange(25) > 22
    graph = prepare(data, path)
    assert (graph.target_type, graph.num_classes, graph.test_idx.tolist()) == (
        "author",
        3,
        [23, 24],
    )
    data["author"].val_idx = [25]
    with pytest.raises(IndexError, match="val_idx holds the id 25"):
        prepare(data, path)


def test_a_prepared_graph_has_the_attributes_of_its_data(path):
    data = random_hetero()
    graph = prepare(data, path)
    assert graph.metadata() == data.metadata() and graph.x_dict.keys() == data.x_dict.keys()
    assert torch.equal(graph["hosts"].edge_attr, data[HOSTS].edge_attr)
    assert "x" in graph and not hasattr(graph, "to") and not hasattr(graph, "z_dict")
    with pytest.raises(KeyError, match="papr"):
        graph["papr"]
    assert graph.node_types == data.node_types

    data, model = random_graph(), GraphSAGE(4, 8, 2).eval()
    graph = prepare(data, path)
    with pytest.raises(AttributeError, match="sorted for sampling"):
        _ = graph.edge_index
    result = model.inference(GPUNeighborLoader(graph, [-1], batch_size=16, device="cpu"))
    torch.testing.assert_close(result, model(data.x, data.edge_index))


def test_edits_reach_batches_and_pickles_but_not_the_files(path):
    data = random_graph(nodes=5000)
    graph = prepare(data, path)
    assert len(pickle.dumps(graph)) < 3000
    original = copy.deepcopy(data)
    for each in (graph, data):
        each.y.add_(1)
        each.flag = torch.arange(5000) % 2
        del each.time
    graph.train_idx = torch.tensor([4])
    for version in (
        graph,
        pickle.loads(pickle.dumps(graph)),
        copy.deepcopy(graph),
        copy.copy(graph),
    ):
        check_same_batches(version, data, batch_size=2500)
        assert version.train_idx.tolist() == [4]
    check_holds(load(path, verify=True), original)


def test_a_pickle_does_not_become_another_graph(path):
    pickled = pickle.dumps(prepare(ring(), path))
    prepare(ring(), path)
    check_holds(pickle.loads(pickled), ring())
    prepare(random_graph(), path)
    with pytest.raises(ValueError, match="another graph"):
        pickle.loads(pickled)


@pytest.mark.skipif(not psutil.LINUX, reason="reads /proc")
def test_pages_belong_to_the_page_cache(path):
    graph = prepare(random_graph(nodes=5000, edges=20000), path)
    list(GPUNeighborLoader(graph, [5], batch_size=1000, device="cpu"))
    maps = [m for m in psutil.Process().memory_maps() if m.path.startswith(str(path))]
    assert sum(m.rss for m in maps) > 400_000 and not any(m.anonymous for m in maps)


@pytest.mark.skipif(not psutil.LINUX, reason="needs sparse files and overcommit")
def test_a_file_larger_than_ram_can_be_mapped(tmp_path):
    if Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2":
        pytest.skip("overcommit is off")
    size = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    with (tmp_path / "holes").open("xb+") as file:
        (tmp_path / "holes").unlink()
        file.truncate(npy.file_size(torch.uint8, [size]))
        assert npy.mapped(file, torch.uint8, [size], "private")[-1].add_(1) == 1


def test_an_aligned_npy_header_gets_no_padding_and_numpy_reads_it(tmp_path):
    """NumPy would write 192 bytes here, and `load` would then refuse folders that users have."""
    shape = (*[1] * 13, 100)
    header = npy.header(torch.float32, shape)
    assert len(header) == 128
    (tmp_path / "x.npy").write_bytes(header + bytes(400))
    assert np.load(tmp_path / "x.npy").shape == shape


def test_progress_shows_the_time_left(path, capsys):
    prepare(ring(), path)
    assert capsys.readouterr() == ("", "")
    prepare(ring(), path, progress=True)
    assert "Sorting edges: 100%" in (shown := capsys.readouterr().err) and "<00:00" in shown


def test_the_stored_samples_still_open():
    """Never write these folders again: they stand for what users have on their disks."""
    graph = load(SAMPLES / "homogeneous", verify=True)
    expected = Data(
        edge_index=torch.tensor([[0, 1, 2, 2, 3, 1], [1, 0, 2, 1, 0, 3]]),
        x=torch.arange(8.0).view(4, 2).bfloat16(),
        y=torch.tensor([2, 0, 1, 0]),
        train_mask=torch.tensor([True, False, True, False]),
        pair_index=torch.arange(12).view(2, 6),
        words=["a", "b", "c", "d"],
    )
    check_holds(graph, expected)
    check_same_batches(graph, expected)
    assert (graph.train_idx.tolist(), graph.num_classes, graph.target_type) == ([0, 2], 3, None)

    graph = load(SAMPLES / "heterogeneous", verify=True)  # with 64-bit offsets
    expected = HeteroData(year=2024)
    expected["paper"].y = torch.tensor([1, 0])
    expected["author"].num_nodes = 3
    expected[WRITES].edge_index = torch.tensor([[2, 0, 1, 0], [1, 0, 1, 1]])
    expected[WRITES].order = torch.tensor([1.0, 2, 3, 4])
    expected["paper"].num_nodes = 2
    expected = ToUndirected()(expected)
    check_holds(graph, expected)
    check_same_batches(graph, expected, input_nodes="paper")
    assert (graph.test_idx.tolist(), graph.num_classes, graph.target_type) == ([1], 5, "paper")


def test_masks_with_several_splits_are_kept_but_not_chosen_from(path):
    data = ring()
    data.train_mask = torch.ones(6, 10, dtype=torch.bool)
    with pytest.warns(UserWarning, match=r"train_idx is empty.*\[6, 10\]"):
        graph = prepare(data, path)
    assert graph.train_mask.shape == (6, 10)
