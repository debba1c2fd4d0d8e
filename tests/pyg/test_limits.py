"""Input past a limit is refused before anything is indexed or sampled, and none below it is."""

import itertools
from pathlib import Path

import pytest
import torch
from torch_geometric.data import Data, HeteroData

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader
from gpusample.core import limits
from gpusample.loader import pipeline
from support.graphs import random_graph, ring

HUGE = {"num_neighbors": [10**5, 10**5], "replace": True, "batch_size": 512}


@pytest.fixture
def no_engine(monkeypatch):
    monkeypatch.setattr(pipeline, "Engine", lambda *given: pytest.fail("an engine was made"))


def test_the_docs_state_each_limit():
    text = (Path(__file__).parents[2] / "docs" / "api.md").read_text()
    figures = [value for name, value in vars(limits).items() if name.isupper()]
    assert len(figures) == 6 and all(f"| {figure:,} " in text for figure in figures)


@pytest.mark.filterwarnings("ignore:Unable to accurately infer")
def test_too_many_nodes_are_refused(no_engine):
    far, typed = torch.tensor([[0], [2**40]]), HeteroData()
    typed["a", "to", "b"].edge_index = far
    for data, seeds in [(Data(edge_index=far), [0]), (Data(num_nodes=2**40), None), (typed, "b")]:
        with pytest.raises(
            ValueError, match=r"num_nodes.* 1,099,511,627,77\d nodes, and the limit"
        ):
            GPUNeighborLoader(data, [1], seeds)
    with pytest.raises(MemoryError, match="num_nodes is 68,719,476,736 needs at least"):
        GPUNeighborLoader(Data(num_nodes=limits.MOST_NODES), [1], device="cpu")
    with pytest.raises(IndexError, match="input_nodes holds the id 999999999,"):
        GPUNeighborLoader(ring(), [1], range(10**9))


def test_hops_and_fanouts_past_the_limits_are_refused(no_engine):
    with pytest.raises(ValueError, match="num_neighbors has 1,000,000,000 hops, and the limit"):
        GPUNeighborLoader(ring(), range(10**9))
    with pytest.raises(ValueError, match="each fanout in num_neighbors must be from -1 to"):
        GPUNeighborLoader(ring(), [2**31])


@pytest.mark.parametrize("mode", ["binary", "triplet"])
@pytest.mark.parametrize(("amount", "size"), [(10**9, 1), (10**8, 10), (1e300, 2)])
def test_too_many_negatives_are_refused(no_engine, mode, amount, size):
    with pytest.raises(ValueError, match=r"neg_sampling's amount .* negatives, and the limit"):
        GPULinkNeighborLoader(ring(), [1], neg_sampling=(mode, amount), batch_size=size)


def test_a_batch_that_the_user_cuts_is_checked_when_it_comes():
    many, options = [0] * 1000, {"neg_sampling": ("binary", 10**6), "device": "cpu"}
    for cut in ([many], itertools.repeat(many)):
        loader = GPULinkNeighborLoader(ring(), [], batch_sampler=cut, **options)
        with pytest.raises(ValueError, match="a batch of 1,000 inputs"):
            next(iter(loader))
    with pytest.raises(ValueError, match="a batch of 1,000 inputs"):
        loader(many)


def test_draws_with_replacement_past_the_limit_are_refused_at_the_first_batch():
    loader = GPUNeighborLoader(ring(), [2**30], replace=True, batch_size=3, device="cpu")
    with pytest.raises(OverflowError, match="lower batch_size or num_neighbors"):
        next(iter(loader))


def test_a_loose_bound_refuses_nothing():
    batch = GPUNeighborLoader(ring(), [10**5, 10**5], replace=True, device="cpu")([0])
    assert batch.num_sampled_edges == [10**5, 2 * 10**5]
    options = {"input_time": [-1] * 60, "time_attr": "stamp", "device": "cpu"}
    assert next(iter(GPUNeighborLoader(random_graph(), **HUGE, **options))).num_edges == 0
    assert len(next(iter(GPUNeighborLoader(ring(), [-1] * 500, batch_size=2**60))).n_id) == 6
