"""Attributes of every kind, and graphs in every form."""

import gc
import weakref

import numpy as np
import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Data, HeteroData
from torch_geometric.testing import MyFeatureStore, MyGraphStore

from gpusample import GPUNeighborLoader
from gpusample.loader.base import engine_of
from support.compare import assert_same, assert_same_epochs, fields
from support.graphs import random_graph, random_hetero, ring

SEEDS = [3, 0, 8, 1]
DTYPES = [
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex128),
    *(torch.int8, torch.int16, torch.int64, torch.bool, torch.uint16, torch.float8_e4m3fn),
]


def sample(data, device, **options):
    nodes = ("paper", SEEDS) if isinstance(data, HeteroData) else SEEDS
    return next(
        iter(GPUNeighborLoader(data, [3, 2], nodes, batch_size=4, seed=0, device=device, **options))
    )


def bits(tensor):
    return tensor.cpu().contiguous().flatten().view(torch.uint8)


@pytest.mark.parametrize("tail", [(), (0,), (3,), (2, 4), (1433,)], ids=str)
def test_attributes_of_all_dtypes_and_shapes_are_gathered(device, tail):
    data = random_graph()
    for number, dtype in enumerate(DTYPES):
        data[f"node_{number}"] = (torch.rand(60, *tail) * 4).floor().to(dtype)
    data.edge_extra = torch.rand(500, *tail[:1]).half()
    batch = sample(data, device)
    for key in [*(f"node_{number}" for number in range(len(DTYPES))), "edge_extra"]:
        index = batch.e_id if key == "edge_extra" else batch.n_id
        expected = torch.stack([data[key][row] for row in index.tolist()])
        assert (batch[key].dtype, batch[key].shape, batch[key].device) == (
            expected.dtype,
            expected.shape,
            device,
        )
        assert torch.equal(bits(batch[key]), bits(expected))


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x: x.T.contiguous().T,
        lambda x: torch.stack([x, x], dim=2)[:, :, 1],
        lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
        lambda x: x.cpu().numpy(),
        lambda x: x.cpu().numpy()[::-1].copy()[::-1],
        lambda x: x.cpu().numpy().astype(x.cpu().numpy().dtype.newbyteorder()),
    ],
    ids=["column-major", "strided", "odd offset", "numpy", "reversed", "big-endian"],
)
@pytest.mark.parametrize("on_device", [False, True])
def test_attributes_in_all_memory_layouts_are_gathered(device, arrange, on_device):
    data = random_graph()
    expected = sample(data, "cpu")
    for key in ("x", "edge_attr", "edge_index"):
        data[key] = arrange(data[key].to(device) if on_device else data[key])
    assert_same(sample(data, device), expected)


def test_lazy_and_broadcast_views_are_gathered(device):
    data = random_graph()
    data.z, data.same = (
        torch.randn(60, dtype=torch.complex64).conj(),
        torch.ones(1, 3).expand(60, 3),
    )
    batch = sample(data, device)
    assert torch.equal(batch.z.cpu(), data.z[batch.n_id.cpu()])
    assert batch.same.tolist() == [[1, 1, 1]] * batch.num_nodes


def test_memory_mapped_attributes_are_gathered(device, tmp_path):
    data = random_graph()
    expected = sample(data, "cpu")
    np.save(tmp_path / "x.npy", data.x.numpy())
    data.x = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert_same(sample(data, device), expected)


def test_what_is_sliced_and_what_is_passed_on(device):
    data = random_graph()
    data.num_nodes, data.name, data.table, data.scale = 60, "g", {"a": 1}, torch.tensor(2.0)
    data.short, data.few, data._private = torch.rand(7), [1, 2], torch.rand(60)
    data.cell_index, data.face = torch.rand(2, 60), torch.rand(3, 500)
    data.batch, data.seed_time = torch.arange(60) // 30, torch.arange(60)
    before = fields(data)
    batch = sample(data, device)
    for key in ("name", "table", "scale", "short", "few", "_private"):
        assert getattr(batch, key) is getattr(data, key)
    n_id, e_id = batch.n_id.cpu(), batch.e_id.cpu()
    assert batch.to_dict()["num_nodes"] == len(n_id)
    assert torch.equal(batch.cell_index.cpu(), data.cell_index[:, n_id])
    assert torch.equal(batch.face.cpu(), data.face[:, e_id])
    assert torch.equal(batch.batch.cpu(), n_id // 30) and torch.equal(batch.seed_time.cpu(), n_id)
    assert fields(data).keys() == before.keys()
    assert all(fields(data)[name] is value for name, value in before.items())


def test_the_datas_own_ids_win(device):
    data = random_graph()
    plain = sample(data, device)
    data.n_id, data.e_id, data.names = (
        torch.arange(60) + 100,
        torch.arange(500) + 1000,
        list(range(60)),
    )
    batch = sample(data, device)
    assert torch.equal(batch.n_id, plain.n_id + 100) and torch.equal(batch.e_id, plain.e_id + 1000)
    assert batch.names == plain.n_id.tolist()


def test_attribute_kinds_with_as_many_edges_as_nodes(device):
    data = Data(x=torch.arange(3), edge_index=torch.tensor([[2, 0, 1], [0, 1, 2]]))
    data.edge_kind, data.score = torch.arange(3), torch.arange(3)
    with pytest.warns(UserWarning, match="data.score is taken to be per node"):
        batch = GPUNeighborLoader(data, [1], device=device)([0])
    assert (batch.edge_kind.tolist(), batch.score.tolist()) == ([0], [0, 2])


def test_lists_and_strings_are_sliced(device):
    data = random_graph()
    data.names, data.pairs = [f"n{i}" for i in range(60)], tuple((i,) for i in range(500))
    data.words = np.array(data.names)
    batch = sample(data, device)
    assert batch.names == batch.words.tolist() == [f"n{i}" for i in batch.n_id.tolist()]
    assert batch.pairs == tuple((i,) for i in batch.e_id.tolist())


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc], ids=str)
def test_sparse_attributes_are_sliced(device, layout):
    data = random_graph()
    dense = data.x.relu()
    data.x = dense.to_sparse(layout=layout)
    batch = sample(data, device)
    assert batch.x.layout == layout
    assert torch.equal(batch.x.cpu().to_dense(), dense[batch.n_id.cpu()])


def test_gradients_flow_and_values_are_current(device):
    data = ring()
    data.x = torch.nn.Parameter(torch.zeros(6, 1, device=device))
    seen = []
    for batch in GPUNeighborLoader(data, [2], [0, 1, 0], device=device):
        seen.append(batch.x.flatten().tolist())
        batch.x.sum().backward()
        with torch.no_grad():
            data.x += 1
    assert seen == [[0] * 3, [1] * 3, [2] * 3]
    assert data.x.grad.flatten().tolist() == [3, 3, 1, 0, 0, 2]


def test_changes_take_effect_from_the_next_epoch(device):
    data = ring()
    loader = GPUNeighborLoader(data, [2], [0], edge_ids=False, device=device)
    assert "e_id" not in next(iter(loader))
    data.x = data.x + 1
    assert next(iter(loader)).x.flatten().tolist() == [1, 51, 11]
    data.x[5] = -1
    data.edge_attr, data.note = torch.arange(12), "new"
    batch = next(iter(loader))
    assert (batch.x.flatten().tolist(), batch.edge_attr.tolist()) == ([1, -1, 11], [0, 1])
    assert batch.note == "new" and "e_id" not in batch
    del data.edge_attr
    data.edge_index.zero_()  # the structure is fixed
    batch = next(iter(loader))
    assert "edge_attr" not in batch and batch.n_id.tolist() == [0, 5, 1]


@pytest.mark.parametrize(
    "options", [{}, {"weight_attr": "w"}, {"time_attr": "stamp", "input_time": [9] * 4}], ids=str
)
def test_batches_without_edge_ids(device, options):
    data = random_graph()
    expected = sample(data, "cpu", **options)
    assert_same(sample(data, device, edge_ids=False, **options), expected, ignore=["e_id"])
    bare = Data(x=data.x, edge_index=data.edge_index)
    loader = GPUNeighborLoader(bare, [2], edge_ids=False, device=device)
    assert engine_of(loader).graph.relations[0].sources.nbytes == 4 * 500


def test_a_batch_owns_its_memory(device):
    data = random_graph()
    loader = GPUNeighborLoader(data, [3, 2], batch_size=2, seed=0, device=device)
    kept = list(loader)
    list(loader)
    assert_same_epochs(kept, GPUNeighborLoader(data, [3, 2], batch_size=2, seed=0, device="cpu"))
    for _, value in kept[0]:
        assert not torch.is_tensor(value) or value.untyped_storage().nbytes() == value.nbytes
    alive = [weakref.ref(value) for value in (loader, data.x, data.edge_index)]
    gc.disable()
    try:
        del loader, data
        assert [reference() for reference in alive] == [None] * 3
    finally:
        gc.enable()


def test_loaders_share_one_copy(virtual_gpu):
    gpu, data = virtual_gpu(), random_graph(600, 5000)
    data.x = data.x.T.contiguous().T
    first = GPUNeighborLoader(data, [3, 2], shuffle=True)
    used = torch.cuda.memory_allocated()
    gpu.stats.reset()
    others = [GPUNeighborLoader(data, [-1]), GPUNeighborLoader(data, [2], edge_ids=False)]
    assert torch.cuda.memory_allocated() == used and not gpu.stats.launches
    del first, others
    assert torch.cuda.memory_allocated() == 0


def test_one_contiguous_copy_on_the_cpu():
    data = random_graph()
    data.x = data.x.T.contiguous().T
    one, other = (GPUNeighborLoader(data, [fanout], device="cpu") for fanout in (2, -1))
    assert engine_of(one).graph.relations == engine_of(other).graph.relations
    assert set(engine_of(one).stores.values()) == set(engine_of(other).stores.values())
    lines = [line.split() for line in one.describe().splitlines()]
    assert ["x", "cpu,", "contiguous", "copy", "960", "B"] in lines
    assert ["y", "cpu,", "in", "place", "480", "B"] in lines


def test_subclasses_of_data_are_kept(device):
    class Molecule(Data):
        def __cat_dim__(self, key, value, *args, **kwargs):
            return 1 if key == "frames" else super().__cat_dim__(key, value, *args, **kwargs)

    data = Molecule(**ring().to_dict(), frames=torch.rand(4, 6, 3))
    batch = GPUNeighborLoader(data, [2], device=device)([0])
    assert type(batch) is Molecule
    assert torch.equal(batch.frames.cpu(), data.frames[:, [0, 5, 1]])


@pytest.mark.parametrize(
    "data",
    [
        Data(x=torch.ones(9, 1)),
        Data(x=torch.ones(9, 1), edge_index=torch.empty(2, 0).long()),
        Data(x=torch.ones(9, 1), edge_index=torch.tensor([[1], [0]])),
    ],
    ids=["no edge_index", "no edges", "isolated last nodes"],
)
def test_batches_of_nodes_without_edges(device, data):
    batch = GPUNeighborLoader(data, [2, -1], device=device)([8, 7])
    assert (batch.n_id.tolist(), batch.num_sampled_edges) == ([8, 7], [0, 0])
    assert ("edge_index" in batch) == ("edge_index" in data)


def test_edge_index_may_have_other_index_types(device):
    data = random_graph()
    expected = sample(data, "cpu", disjoint=True)
    data.edge_index = EdgeIndex(data.edge_index, sparse_size=(60, 60))
    batch = sample(data, device, disjoint=True)
    assert_same(batch, expected)
    assert type(batch.edge_index) is torch.Tensor
    data.edge_index = data.edge_index.as_tensor().int()
    for key in ("edge_index", "n_id", "batch"):
        expected[key] = expected[key].int()
    assert_same(sample(data, device, disjoint=True), expected)


def test_node_counts_that_only_the_edges_tell(device, recwarn):
    data = HeteroData()
    data["user", "buys", "item"].edge_index = torch.tensor([[4, 1], [0, 2]])
    loader = GPUNeighborLoader(data, [2], "item", batch_size=3, device=device)
    (batch,) = loader
    assert (batch["item"].n_id.tolist(), batch["user"].n_id.tolist()) == ([0, 1, 2], [4, 1])
    assert data.node_types == [] and not recwarn


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("key", ["adj_t", "adj"])
@pytest.mark.parametrize(
    "layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, "torch_sparse"], ids=str
)
def test_a_graph_may_be_a_sparse_adjacency_matrix(device, key, layout):
    dense = (torch.rand(9, 9, generator=torch.Generator().manual_seed(0)) - 0.6).relu()
    matrix = dense if key == "adj_t" else dense.T.contiguous()
    if layout == "torch_sparse":
        matrix = pytest.importorskip("torch_sparse").SparseTensor.from_dense(matrix)
    else:
        matrix = matrix.to_sparse(layout=layout)
    batch = GPUNeighborLoader(Data(**{key: matrix}), [-1], device=device)([4, 2])
    n_id = batch.n_id.cpu()
    expected = dense[n_id][:, n_id]
    expected[2:] = 0
    assert set(n_id.tolist()) == {4, 2, *dense[[4, 2]].nonzero()[:, 1].tolist()}
    assert type(batch[key]) is type(matrix) and "edge_index" not in batch
    assert torch.equal(batch[key].cpu().to_dense(), expected if key == "adj_t" else expected.T)


@pytest.mark.parametrize("hetero", [False, True])
def test_a_graph_may_be_a_pair_of_feature_and_graph_stores(device, hetero):
    data = random_hetero() if hetero else random_graph()
    features, graph = MyFeatureStore(), MyGraphStore()
    given = fields(data)
    for (kind, key), value in given.items():
        if key == "edge_index":
            size = (data[kind[0]].num_nodes, data[kind[2]].num_nodes) if hetero else (60, 60)
            graph.put_edge_index(tuple(value), edge_type=kind, layout="coo", size=size)
        elif key in ("x", "time"):
            longer = torch.cat([value, value]) if key == "x" else value
            features.put_tensor(longer, group_name=kind, attr_name=key, index=None)
    nodes = ("paper", SEEDS) if hetero else SEEDS
    options = {"batch_size": 4, "seed": 0, "time_attr": "time"}
    batch = next(
        iter(GPUNeighborLoader((features, graph), [3, 2], nodes, device=device, **options))
    )
    expected = sample(data, "cpu", time_attr="time")
    assert_same(batch, expected, ignore=["y", "w", "stamp", "edge_attr", "num_nodes"])
    assert all("num_nodes" in store for store in batch.node_stores)
