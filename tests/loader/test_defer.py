"""A deferred attribute gives the same rows, wherever it lives, and only when it is read."""

import copy
import pickle

import pytest
import torch
from torch_geometric.nn import GCN, GIN, GraphSAGE, to_hetero

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader, trim
from gpusample.storage.stores import DenseStore
from support.compare import fields
from support.graphs import random_graph, random_hetero
from support.trimming import WIDTH as W
from support.trimming import one_batch, plain_call, shaken, sparse_graph, typed_graph


@pytest.fixture
def reads(monkeypatch):
    """The number of rows in each gather that is made after a batch."""
    counts, read = [], DenseStore.read
    monkeypatch.setattr(DenseStore, "read", lambda s, ids: counts.append(len(ids)) or read(s, ids))
    return counts


def assert_same(found, expected):
    found, expected = fields(found), fields(expected)
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert torch.equal(found[name], value) if torch.is_tensor(value) else found[name] == value


@pytest.mark.parametrize("kind", [GPUNeighborLoader, GPULinkNeighborLoader])
@pytest.mark.parametrize("pad", [False, True])
def test_defer_changes_no_batch(kind, pad, device):
    data = random_graph()
    data.names = [f"node {number}" for number in range(60)]
    options = {"batch_size": 7, "seed": 0, "device": device, "pad": pad}
    plain, deferred = (kind(data, [3, 2], **options, defer=d) for d in (None, ["x", "y", "names"]))
    assert_same(next(iter(deferred)), next(iter(plain)))
    assert deferred.state_dict() == plain.state_dict()


def test_a_deferred_attribute_is_gathered_once_and_only_by_a_read(reads):
    data = random_graph()
    batch = one_batch(data, seeds=(0, 1), defer="x")
    assert "x" in batch and "x" in batch.keys() and batch.num_nodes == len(batch.n_id)  # noqa: SIM118
    copied = copy.copy(batch)
    assert not reads
    assert type(batch.x) is torch.Tensor and batch.x is batch["x"] is copied.x
    assert torch.equal(batch.x, data.x[batch.n_id]) and reads == [batch.num_nodes]
    batch.x = batch.x + 1
    assert torch.equal(batch.x, copied.x + 1)


@pytest.mark.parametrize(
    "visit", [copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b)), lambda b: b.to("cpu")]
)
def test_copies_of_a_batch_hold_the_deferred_rows(visit):
    data, seeds = random_hetero(), ("paper", [0, 1])
    assert_same(visit(one_batch(data, seeds=seeds, defer="x")), one_batch(data, seeds=seeds))


def test_defer_with_features_on_the_host(virtual_gpu):
    gpu, data = virtual_gpu(), random_graph(4000, 8000)
    data.x = torch.randn(4000, 512)
    options = {"seeds": (0, 1, 2), "device": "cuda", "memory_budget": "4MiB", "defer": "x"}
    batch = one_batch(data, **options)
    assert not any(gpu.stats.pcie_bytes.values())
    model = GraphSAGE(512, 4, 2).cuda()
    torch.testing.assert_close(trim(model)(batch), plain_call(model, batch))
    assert batch.x.is_cuda and torch.equal(batch.x.cpu(), data.x[batch.n_id.cpu()])
    assert any(gpu.stats.pcie_bytes.values())


def test_an_edit_before_the_read_is_refused():
    data = random_graph()
    for edit in (lambda batch: data.x.add_(1), lambda batch: batch.n_id.zero_()):
        early, late = (one_batch(data, seeds=(0, 1), defer="x") for _ in range(2))
        rows = early.x.clone()
        edit(early), edit(late)
        assert torch.equal(early.x, rows)
        for read in (lambda batch: batch.x, trim(GraphSAGE(W, 4, 2))):
            with pytest.raises(RuntimeError, match=r"x is deferred, but .* edited in place"):
                read(late)


def test_an_attribute_with_a_gradient_is_read_at_once():
    data = random_graph()
    data.x.requires_grad_()
    batch = one_batch(data, seeds=(0, 1), defer="x")
    rows = data.x[batch.n_id].detach()
    with torch.no_grad():
        data.x += 1
    assert torch.equal(batch.x, rows) and batch.x.requires_grad


@pytest.mark.parametrize("pad", [False, True])
def test_trim_reads_a_deferred_attribute_in_place(pad, device, reads):
    data = sparse_graph()
    for model in (
        GraphSAGE(W, 6, 3, norm="batch_norm"),  # whose statistics see the padding's zeros
        GraphSAGE(W, 6, 3, aggr="max", norm="batch_norm"),
        GCN(W, 6, 3, norm="batch_norm"),
        GIN(W, 6, 3),
    ):
        model, batch = shaken(model).to(device), one_batch(data, defer="x", pad=pad, device=device)
        out = trim(model)(batch)
        assert len(reads) <= (model.norm is not None)  # then the targets are all the nodes
        expected = plain_call(model, batch)
        gradients = [
            torch.autograd.grad(t.square().sum(), model.parameters()) for t in (out, expected)
        ]
        torch.testing.assert_close((out, gradients[0]), (expected, gradients[1]))
        reads.clear()


def test_trim_reads_each_types_deferred_attribute_in_place(reads):
    data = typed_graph()
    model = shaken(to_hetero(GraphSAGE(W, 6, 2), data.metadata()))
    batch = one_batch(data, (2, 2, 2), ("paper", [0, 5]), defer="x")
    out = trim(model)(batch)["paper"]
    assert sum(reads) < batch["paper"].num_nodes
    torch.testing.assert_close(out, model(batch.x_dict, batch.edge_index_dict)["paper"][:2])


def test_a_model_that_edits_its_input_edits_the_batch_alone():
    class Doubling(GraphSAGE):
        def forward(self, x, edge_index):
            before = self.convs[0](x, edge_index)
            x *= 2
            return before + self.convs[0](x, edge_index)

    data, model = sparse_graph(), shaken(Doubling(W, W, 1))
    ours, theirs = one_batch(data, defer="x"), one_batch(data)
    with torch.no_grad():
        torch.testing.assert_close(trim(model)(ours), plain_call(model, theirs))
    assert torch.equal(ours.x, theirs.x) and torch.equal(data.x, sparse_graph().x)


def test_defer_refuses_bad_names():
    for error, message, defer in [
        (ValueError, r"defer names 'z', but .* are \['time', 'x', 'y'\]", "z"),
        (ValueError, "defer names 'edge_attr'", ["x", "edge_attr"]),
        (TypeError, "defer must be the name", True),
        (TypeError, "defer must be the name", [0]),
    ]:
        with pytest.raises(error, match=message):
            GPUNeighborLoader(random_graph(), [2], defer=defer)
