"""Numbers in any usual container give the batches that tensors give."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.sampler import NegativeSampling

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader
from support.compare import assert_same_epochs
from support.graphs import CITES, random_graph, random_hetero, ring

FORMS = {
    "series": lambda values: pd.Series(values, index=range(len(values), 0, -1)),
    "nullable series": lambda values: pd.Series(values, dtype="Int64"),
    "index": pd.Index,
    "floats": lambda values: [*map(float, values)],
    "float array": lambda values: np.array(values, float),
    "float tensor": lambda values: torch.tensor(values, dtype=torch.float64),
    "objects": lambda values: np.array(values, object),
    "scalars": lambda values: [*torch.tensor(values)],
}
IDS, TIMES = [7, 0, 3], [5, 1_700_000_001, 9]


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_inputs_may_come_in_any_container(form, typed):
    data = random_hetero() if typed else random_graph()

    def loaders(make):
        options = {"time_attr": "time", "sampler": make([2, 0, 1]), "batch_size": 2, "seed": 0}
        nodes, links = make(IDS), [make(IDS), make(IDS[::-1])]
        nodes, links = (("paper", nodes), (CITES, links)) if typed else (nodes, links)
        yield GPUNeighborLoader(data, make([3, 2]), nodes, make(TIMES), **options)
        yield GPULinkNeighborLoader(data, [2], links, None, make(TIMES), **options)

    for actual, expected in zip(loaders(FORMS[form]), loaders(torch.tensor), strict=True):
        assert_same_epochs(actual, expected)


def test_a_series_as_a_mask_labels_and_weights():
    mask = pd.Series([False, True, False, True, False, False])
    assert GPUNeighborLoader(ring(), [], mask)([0, 1]).n_id.tolist() == [1, 3]
    negatives = NegativeSampling("binary", 1, pd.Series([0, 0, 0, 0, 0, 1.0]), torch.eye(6)[:, 4:5])
    links = pd.DataFrame({"source": [0], "target": [1]}).T
    batch = GPULinkNeighborLoader(ring(), [], links, pd.Series([7]), neg_sampling=negatives)([0])
    assert batch.n_id[batch.edge_label_index].tolist() == [[0, 5], [1, 4]]
    assert batch.edge_label.tolist() == [7, 0]


def test_a_column_of_times_stays_a_column(device):
    data, column, options = random_graph(), torch.tensor(TIMES)[:, None], {"time_attr": "time"}
    flat, tall = (
        GPUNeighborLoader(data, [-1], IDS, times, device=device, **options)([2, 0]).cpu()
        for times in (TIMES, column)
    )
    assert torch.equal(tall.n_id, flat.n_id) and tall.seed_time.tolist() == [[9], [5]]
    links = GPULinkNeighborLoader(data, [1], [IDS, IDS], None, column, device=device, **options)
    assert links([2, 0]).edge_label_time.tolist() == [[9], [5]]


@pytest.mark.parametrize(
    "values", [[1.5], [float("nan")], torch.tensor([2.0**25]), pd.Series([1, None]), ["1"]], ids=str
)
def test_what_is_no_exact_whole_number_is_refused(values):
    with pytest.raises(TypeError, match="input_nodes"):
        GPUNeighborLoader(ring(), [1], values)


@pytest.mark.parametrize("values", [torch.tensor([2.0**25]), pd.Series([1, None]), ["1"]], ids=str)
def test_what_is_no_exact_time_is_refused(values):
    with pytest.raises((TypeError, ValueError), match="input_time"):
        GPUNeighborLoader(random_graph(), [1], [0] * len(values), values, time_attr="time")
