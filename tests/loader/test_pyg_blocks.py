"""Comparison with PyG's older sampler. It needs torch-sparse, as in .ci/oldest.

torch-sparse's draws are not uniform, so test_blocks.py checks ours against exact probabilities.
"""

import pytest
import torch
import torch_geometric.typing
from torch_geometric.loader import NeighborSampler

from gpusample import GPUBlockLoader
from support.graphs import random_graph
from support.requirements import pyg_extension

SparseTensor = pyg_extension("torch_sparse").SparseTensor
# PyG leaves the order of parallel edges open, so there are none.
EDGES = random_graph().edge_index.unique(dim=1)
EDGES = EDGES[:, torch.randperm(EDGES.size(1), generator=torch.Generator().manual_seed(0))]
GRAPHS = {
    "tensor": EDGES,
    "matrix": SparseTensor(row=EDGES[1], col=EDGES[0], sparse_sizes=(60, 60)),
    "matrix with values": SparseTensor(
        row=EDGES[1], col=EDGES[0], value=EDGES.t() / 7, sparse_sizes=(60, 60)
    ),
}


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, SparseTensor):
        assert_same((ours.coo(), ours.sparse_sizes()), (theirs.coo(), theirs.sparse_sizes()))
    elif isinstance(theirs, tuple | list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif isinstance(theirs, torch.Tensor):
        assert ours.dtype == theirs.dtype and torch.equal(ours.cpu(), theirs)
    else:
        assert ours == theirs


@pytest.mark.parametrize("return_e_id", [True, False])
@pytest.mark.parametrize("form", GRAPHS)
@pytest.mark.parametrize(
    ("sizes", "node_idx"),
    [
        ([-1], None),
        ([-1, -1], torch.arange(60) % 7 == 0),
        ([-1, 0, -1, -1], torch.tensor([3, 0, 3, 59, 0, 3, 1])),
        ([], torch.tensor([1])),
    ],
)
def test_all_neighbors_give_pygs_batches(device, form, return_e_id, sizes, node_idx):
    arguments = GRAPHS[form], sizes, node_idx, None, return_e_id
    ours = GPUBlockLoader(*arguments, batch_size=25, device=device)
    theirs = NeighborSampler(*arguments, batch_size=25)
    assert_same([*ours], [*theirs])
    assert_same(ours.sample([4, 2, 4]), theirs.sample([4, 2, 4]))
    assert_same((ours.adj_t, ours.is_sparse_tensor), (theirs.adj_t, theirs.is_sparse_tensor))


@pytest.mark.parametrize("return_e_id", [True, False])
@pytest.mark.parametrize("form", GRAPHS)
def test_a_subclass_with_a_copy_of_pygs_sample_finds_all_that_it_reads(form, return_e_id):
    class Copied(GPUBlockLoader):
        sample = NeighborSampler.sample

    arguments = GRAPHS[form], [-1, -1], None, None, return_e_id
    ours = Copied(*arguments, batch_size=25, device="cpu")
    assert_same([*ours], [*NeighborSampler(*arguments, batch_size=25)])


def test_a_matrix_that_is_not_square_has_a_seed_for_each_row():
    matrix = GRAPHS["matrix with values"][:20]
    ours = GPUBlockLoader(matrix, [-1], batch_size=8, device="cpu")
    assert_same([*ours], [*NeighborSampler(matrix, [-1], batch_size=8)])


def test_host_ids_leave_a_matrix_on_the_gpu(cuda):
    loader = GPUBlockLoader(GRAPHS["matrix"], [2], [0], device=cuda, host_ids=True)
    ((_, n_id, (adj_t, e_id, _)),) = loader
    assert n_id.is_cpu and e_id.is_cpu and all(tensor.is_cuda for tensor in adj_t.coo())


def test_adj_t_reads_the_same_without_torch_sparse(monkeypatch):
    theirs = NeighborSampler(EDGES, [1], num_nodes=70).adj_t
    monkeypatch.setattr(torch_geometric.typing, "WITH_TORCH_SPARSE", False)
    ours = GPUBlockLoader(EDGES, [1], num_nodes=70, device="cpu").adj_t
    assert not isinstance(ours, SparseTensor)
    assert_same(*((m.coo(), m.nnz(), m.size(1), m.sparse_size(0)) for m in (ours, theirs)))
