"""After `refresh`, a loader is a new loader over the data as it is then."""

import copy
import gc
import threading
import weakref

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.sampler import NegativeSampling

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader
from gpusample.loader.base import engine_of
from gpusample.storage import relations
from support.compare import assert_same, assert_same_epochs
from support.graphs import CITES, WRITES, random_graph, random_hetero, ring
from support.growth import grow, numbers_in, unseen

OPTIONS = {
    "padded": {"pad": True},
    "node time": {"time_attr": "time"},
    "weights": {"weight_attr": "w", "edge_ids": False},
    "all": {"time_attr": "time", "weight_attr": "w", "subgraph_type": "induced"},
}


def nodes_of(data, device="cpu", **options):
    return GPUNeighborLoader(data, [3, 2], device=device, seed=1, batch_size=40, **options)


def assert_as_new(loader, make):
    """Against a loader on the CPU over a deep copy, which shares nothing."""
    loader.set_epoch(0)
    assert_same_epochs(loader, make(copy.deepcopy(loader.data)))


@pytest.fixture
def no_sorting(monkeypatch):
    """Call it with a loader, to refresh that while no CSR can be built."""

    def refresh(loader, *nodes):
        with monkeypatch.context() as patch:
            patch.delattr(relations, "_build")
            loader.refresh(*nodes)

    return refresh


def test_refresh_adds_a_node_to_a_ring(device):
    loader = GPUNeighborLoader(data := ring(), [-1], device=device)
    data.x = torch.cat([data.x, torch.tensor([[60.0]])])
    data.edge_index = torch.cat([data.edge_index, torch.tensor([[6, 2], [0, 6]])], 1)
    loader.refresh()
    assert len(loader) == 7
    assert (loader([0]).x.flatten().tolist(), loader([0]).e_id.tolist()) == (
        [0, 50, 10, 60],
        [0, 1, 12],
    )
    assert loader([6]).n_id.tolist() == [6, 2]


@pytest.mark.parametrize("mode", OPTIONS)
def test_refresh_merges_new_edges(no_sorting, mode, tune):
    tune(SCANNED_ROW=16)
    append_thrice("cpu", no_sorting, mode)


def test_refresh_merges_new_edges_on_a_gpu(cuda, no_sorting):
    append_thrice(cuda, no_sorting, "all")


def append_thrice(device, no_sorting, mode):
    loader = nodes_of(data := random_graph(), device, **OPTIONS[mode])
    for nodes, edges in ((0, 5), (3, 0), (30, 40)):
        grow(data, nodes, edges)
        no_sorting(loader)
    assert len(loader) == 3
    assert_as_new(loader, lambda data: nodes_of(data, **OPTIONS[mode]))


def test_refresh_reads_grown_and_new_types():
    options = {"input_nodes": "paper", "time_attr": "time", "weight_attr": "w"}
    loader = nodes_of(data := random_hetero(), **options)
    grow(data, 4, 9)
    data["field"].x = torch.ones(2, 3)
    data["field", "has", "paper"].edge_index = torch.tensor([[0, 1], [43, 0]])
    del data[CITES]
    loader.refresh()
    assert_as_new(loader, lambda data: nodes_of(data, **options))


def test_refresh_reads_times_of_edges_with_longer_inputs(no_sorting):
    data, times = random_graph(), torch.arange(62) % 20
    loader = nodes_of(data, time_attr="stamp", input_time=times[:60])
    grow(data, 2, 30)
    with pytest.raises(ValueError, match=r"input_time must have shape \[62\]"):
        loader.refresh()
    loader.input_time = times
    no_sorting(loader)
    assert_as_new(loader, lambda data: nodes_of(data, time_attr="stamp", input_time=times))


@pytest.mark.parametrize("timed", [False, True])
def test_refresh_updates_links_and_their_negatives(device, timed):
    shares = torch.rand(65, generator=torch.Generator().manual_seed(0))

    def make(data, device="cpu"):
        negatives = NegativeSampling("binary", 2, None, shares[: data.num_nodes])
        links = {"edge_label_index": [[0, 1] * 9, [2, 3] * 9], "edge_label_time": range(18)}
        options = links | {"time_attr": "time"} if timed else {}
        return GPULinkNeighborLoader(
            data, [2], neg_sampling=negatives, batch_size=300, seed=0, device=device, **options
        )

    loader = make(data := random_graph(), device)
    grow(data, 5, 20)
    loader.neg_sampling.dst_weight = shares
    loader.refresh()
    assert_as_new(loader, make)
    unseen(shares)[7], unseen(data.time)[:30], unseen(data.edge_index)[0, 5] = 99, 19, 64
    loader.refresh()
    shares = shares.clone()
    assert_as_new(loader, make)


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("key", ["edge_index", "time", "w", "x", "edge_attr"])
def test_refresh_finds_one_entry_that_is_edited_behind_torch(key, narrow):
    """The graph is large enough for a hash of sampled entries to pass over the entry."""
    data, options = random_graph(5000, 10_000), {"time_attr": "time", "weight_attr": "w"}
    data.time[1] = 19
    data.edge_index[:, 1] = torch.tensor([1, 0])
    if narrow:
        data.time, data.x, data.edge_attr = data.time.int(), data.x[:, :2], data.edge_attr[:, :1]
    loader = GPUNeighborLoader(data, [-1], device="cpu", **options)
    other = GPUNeighborLoader(data, [-1], device="cpu", **options)
    before = loader.state_dict(), loader([1]).x
    unseen(data[key])[(0,) * (key == "edge_index") + (1,)] = 2
    loader.refresh()
    expected = GPUNeighborLoader(copy.deepcopy(data), [-1], device="cpu", **options)
    assert expected.state_dict() != before[0] or key in ("x", "edge_attr")
    newer = GPUNeighborLoader(data, [-1], device="cpu", **options)
    other.refresh()
    for found in (loader, newer, other):
        assert found.state_dict() == expected.state_dict()
        assert_same(found(range(5000)), expected(range(5000)))
        assert engine_of(found).graph.relations == engine_of(loader).graph.relations


def test_refresh_reads_edges_that_are_removed_or_reweighted():
    loader = nodes_of(data := random_graph(), weight_attr="w")
    data.w = data.w.flip(0)
    grow(data, 0, 3)
    loader.refresh()
    assert_as_new(loader, lambda data: nodes_of(data, weight_attr="w"))
    loader.data = data.subgraph(torch.arange(45))
    loader.refresh()
    assert_as_new(loader, lambda data: nodes_of(data, weight_attr="w"))


def test_refresh_reads_views_of_a_buffer_and_a_sparse_attribute(no_sorting):
    whole = random_graph()
    data = Data(x=whole.x.to_sparse(), edge_index=whole.edge_index[:, :400])
    loader = nodes_of(data)
    data.edge_index, unseen(data.x.values())[:] = whole.edge_index[:, :450], 7
    no_sorting(loader)
    assert loader([0]).x.to_dense().unique().tolist() == [7]
    del data.x
    data.num_nodes = 60
    assert_as_new(loader, nodes_of)


def on_gpu(data):
    return data.to("cuda")


def as_matrix(data):
    pairs = data.pop("edge_index").flip(0)
    data.adj_t = torch.sparse_coo_tensor(pairs, data.w, (len(data.x),) * 2, check_invariants=True)
    return Data(x=data.x, time=data.time, adj_t=data.adj_t.coalesce())


@pytest.mark.filterwarnings("ignore:gpusample has too little memory")
@pytest.mark.parametrize("form", [on_gpu, as_matrix, "graph on the host", "inference"])
def test_refresh_with_other_placements_and_forms_of_data(cuda, form):
    data = random_graph(60, 40_000 if form == "graph on the host" else 500)
    options = {"input_nodes": [0, 1, 5, 9]}
    if form == "graph on the host":
        options = {"memory_budget": 200_000, "input_nodes": [0, 1], "prefetch": 0}
    convert = form if callable(form) else copy.copy
    with torch.inference_mode(form == "inference"):
        loader = nodes_of(convert(data.clone()), cuda, time_attr="time", **options)
        for nodes in (None, [1]):
            grow(data, 2, 9)
            data.x[1] += 1
            loader.data.update(convert(data.clone()))
            loader.refresh(nodes)
    assert engine_of(loader).memory_plan.graph_on_host == (form == "graph on the host")
    data = as_matrix(data) if form is as_matrix else data
    assert_same_epochs(loader, nodes_of(data, time_attr="time", **options), ignore=["adj_t"])


@pytest.mark.parametrize("nodes", [None, range(30)], ids=["all", "rows"])
def test_refresh_reads_tensor_frames(cuda, nodes):
    frames = pytest.importorskip("support.frames")
    loader = GPUNeighborLoader(data := frames.frame_graph(), [2], device=cuda)
    for block in data.tf.feat_dict.values():
        if not isinstance(block, dict):
            unseen(block if torch.is_tensor(block) else block.values).add_(1)
    loader.refresh(nodes)
    frames.check_frames(loader(range(9)).cpu(), data)


def stores_of(loader):
    return {a.name: store for a, store in engine_of(loader).stores.items()}


def wide_graph():
    data = random_graph(400, 900)
    data.x = torch.randn(400, 1024, generator=torch.Generator().manual_seed(0))
    return data


@pytest.mark.filterwarnings("ignore:gpusample has too little memory")
@pytest.mark.parametrize("how", ["torch", "unseen", "replaced", "grown"])
@pytest.mark.parametrize("budget", [None, 1_200_000])
def test_only_the_given_rows_are_uploaded(virtual_gpu, budget, how):
    gpu, data, ids = virtual_gpu(), wide_graph(), torch.tensor([5, 399, 5, 0])
    options = {"input_nodes": torch.arange(400) % 2 < 2, "batch_size": 4, "memory_budget": budget}
    loader = GPUNeighborLoader(data, [1], device="cuda", seed=0, **options)
    store = stores_of(loader)["x"]
    if budget:  # two in the cache, and the others not
        ids[:2] = (store.cache.places.cpu() >= 0).nonzero()[:2, 0]
    address, changed = (store.cache.rows if budget else store.tensor).data_ptr(), 4
    del store
    if how == "replaced":
        data.x, changed = data.x.clone(), 5
        data.x[77] = -1  # which is not among the ids
    (unseen(data.x) if how == "unseen" else data.x)[ids] = 3
    unseen(data.y)[ids] = 9
    if how == "grown":
        grow(data, 2, 0)
        loader.input_nodes, changed = torch.arange(402) < 400, 6
    gpu.stats.reset()
    loader.refresh(nodes=ids)
    assert gpu.stats.bytes_to_device < (changed * (1 + (how == "unseen")) + 1) * 4096
    store = stores_of(loader)["x"]
    assert bool(store.cache) == bool(budget)
    assert (store.cache.rows if budget else store.tensor).data_ptr() == address or how == "grown"
    for seeds in (ids, [77, 1, 2, 3]):
        batch = loader(seeds).cpu()
        assert torch.equal(batch.x, data.x[batch.n_id]) and torch.equal(batch.y, data.y[batch.n_id])


@pytest.mark.filterwarnings("ignore:gpusample has too little memory")
@pytest.mark.parametrize("budget", [None, 1_200_000])
@pytest.mark.parametrize("nodes", [None, range(400)], ids=["all", "rows"])
def test_a_shared_copy_is_replaced_once_and_never_written_to(cuda, budget, nodes):
    data = wide_graph()
    loader, other = (
        GPUNeighborLoader(data, [1], device=cuda, batch_size=4, memory_budget=budget) for _ in "ab"
    )
    old = stores_of(other)
    loader.refresh(nodes)
    assert stores_of(loader) == old
    rows = old["x"].cache.rows if budget else old["x"].tensor
    before, unseen(data.x)[:] = rows.cpu(), 4
    loader.refresh(nodes)
    assert torch.equal(rows.cpu(), before)
    other.refresh(nodes)
    assert stores_of(other) == stores_of(loader) and stores_of(other)["y"] is old["y"]
    assert old["x"].cache is None or stores_of(other)["x"].cache.rows.unique().tolist() == [4]
    assert other(range(4)).x.unique().tolist() == [4]


def test_refresh_updates_rows_by_type_with_their_times(device):
    options = {"input_nodes": ("paper", [0, 3, 9]), "time_attr": "time"}
    loader = nodes_of(data := random_hetero(), device, **options)
    unseen(data["paper"].x)[3], unseen(data["paper"].time)[3] = 5, 0
    unseen(data["author"].time)[1] = 19
    loader.refresh({"paper": torch.arange(40) == 3, "author": 1})
    data["author"].x[2] = 8
    grow(data, 0, 5)
    loader.refresh(("author", [2]))
    assert_as_new(loader, lambda data: nodes_of(data, **options))


def test_an_epoch_under_way_ends_on_its_graph_and_follows_rows(device):
    data = random_graph()
    loader = GPUNeighborLoader(data, [2], batch_size=20, seed=0, device=device)
    data.x[40:] = 1
    expected = list(
        GPUNeighborLoader(copy.deepcopy(data), [2], batch_size=20, seed=0, device="cpu")
    )
    data.x[40:] = 0
    next(batches := iter(loader))
    data.x[40:] = 1
    loader.refresh(range(40, 60))
    assert_same(next(batches), expected[1])
    assert loader.state_dict()["batch"] == 2 and "indexed by torch" not in loader.describe()
    grow(data, 30, 99)
    loader.refresh()
    assert (loader.state_dict()["epoch"], loader.state_dict()["batch"]) == (1, 0)
    assert_same_epochs(batches, expected[2:])
    assert len(list(loader)) == 5


BAD = {
    "id": (IndexError, "holds the id 99", lambda data: data.edge_index[1, -1:].fill_(99)),
    "early id": (IndexError, "holds the id -1", lambda data: data.edge_index[0, :1].fill_(-1)),
    "weight": (ValueError, "holds the weight -1", lambda data: data.w[-1:].fill_(-1)),
    "times": (ValueError, "time must have shape", lambda d: d.update({"time": d.time[:-1]})),
    "floats": (
        TypeError,
        "must hold integers",
        lambda d: d.update({"edge_index": d.edge_index / 1}),
    ),
    "short": (ValueError, "y had one entry for each", lambda d: d.update({"y": d.y[:60]})),
}


@pytest.mark.filterwarnings("ignore:.*has changed")
@pytest.mark.parametrize("fault", BAD)
def test_bad_data_is_refused_and_the_old_graph_goes_on(fault):
    refuse(fault, "cpu", None)


@pytest.mark.filterwarnings("ignore:.*has changed")
def test_bad_data_is_refused_before_rows_are_written(cuda):
    refuse("early id", cuda, [0])


def refuse(fault, device, nodes):
    loader = nodes_of(data := random_graph(), device, **OPTIONS["all"])
    before, (kind, message, spoil) = nodes_of(copy.deepcopy(data), **OPTIONS["all"]), BAD[fault]
    grow(data, 25, 9)
    good = copy.deepcopy(data)
    spoil(data)
    with pytest.raises(kind, match=message):
        loader.refresh(nodes)
    assert (len(loader), len(loader.dataset)) == (2, 60)
    assert_same(loader([0, 1]), before([0, 1]))
    data.update(good)
    loader.refresh(nodes)
    assert loader.state_dict() == nodes_of(good, **OPTIONS["all"]).state_dict()


@pytest.mark.parametrize(
    ("typed", "nodes", "kind", "message"),
    [
        (False, [60], IndexError, "nodes holds the id 60, but the graph has 60"),
        (False, [0.5], TypeError, "nodes must be a list of node ids"),
        (False, "paper", TypeError, "nodes must be a dense tensor"),
        (False, [True], ValueError, r"being a mask, must have shape \[60\]"),
        (False, {"paper": [0]}, ValueError, "the graph has no types"),
        (True, [0], ValueError, "because the graph is heterogeneous"),
        (True, {"book": [0]}, ValueError, "nodes names the node type 'book'"),
    ],
)
def test_bad_nodes_are_refused(typed, nodes, kind, message):
    data = random_hetero() if typed else random_graph()
    loader = GPULinkNeighborLoader(data, [2], WRITES if typed else None, device="cpu")
    with pytest.raises(kind, match=message):
        loader.refresh(nodes)
    assert loader([0]).num_nodes > 0


def test_errors_about_changed_data_name_refresh():
    loader = nodes_of(data := random_graph())
    grow(data, 1, 1)
    refused = pytest.raises(ValueError, match=r"had one entry for each .* call refresh\(\)")
    with pytest.warns(UserWarning, match=r"edge_index has changed .* call refresh\(\)"), refused:
        loader([0])


def test_the_old_graph_is_freed():
    loader = nodes_of(data := random_graph(), weight_attr="w")
    old = [weakref.ref(v) for v in (data.edge_index, data.x, engine_of(loader).graph.relations[0])]
    grow(data, 1, 1)
    gc.disable()
    try:
        loader.refresh()
        assert [reference() for reference in old] == [None] * 3
    finally:
        gc.enable()


def test_features_that_fit_only_once_stay_on_the_gpu(virtual_gpu):
    virtual_gpu(memory=3_000_000, check=False)
    loader = GPUNeighborLoader(data := wide_graph(), [1], device="cuda")
    grow(data, 1, 1)
    loader.refresh()
    data.x[3] = 2
    loader.refresh([3])
    assert stores_of(loader)["x"].tensor.is_cuda and loader([3]).x[0, 0] == 2


def test_other_threads_see_one_graph_or_the_next(device):
    def version(number):
        """Node 0 has so many edges, and every attribute holds that number."""
        edges = torch.stack([torch.arange(1, number + 1), torch.zeros(number, dtype=torch.int64)])
        x = torch.full((number + 1, 2), number)
        return Data(edge_index=edges, x=x, y=x[:, 0].clone(), edge_attr=x[1:].clone())

    loader, done, seen = GPUNeighborLoader(version(4), [-1], device=device), threading.Event(), []

    def serve():
        stream = torch.cuda.Stream() if device.type == "cuda" else None
        try:
            while not done.is_set():
                with torch.cuda.stream(stream) if stream else torch.no_grad():
                    seen.append(numbers_in(loader([0])))
                served.release()
        except Exception as error:
            seen.append({error, None})
            served.release(99)

    served, threads = threading.Semaphore(0), [threading.Thread(target=serve) for _ in "ab"]
    for thread in threads:
        thread.start()
    try:
        for number in range(5, 8):
            served.acquire()
            loader.data = version(number)
            loader.refresh([0] if number % 2 else None)
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert [numbers for numbers in seen if len(numbers) != 1] == []
    assert loader([0]).num_edges == 7
