"""Chi-square tests against exact probabilities. Seeds are fixed, so none of them is flaky.

A GPU's draws equal the CPU's bit for bit, so it takes part with fewer.
"""

import itertools
import math
from collections import Counter

import pytest
import torch

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader
from support.chances import assert_fits, subsets, uniform
from support.graphs import star


@pytest.fixture
def trials(device):
    return 60_000 if device.type == "cpu" else 3_000


def draws(data, fanout, trials, device, **options):
    """One row of edge ids per trial, over several batches."""
    seeds = torch.zeros(trials, dtype=torch.int64)
    loader = GPUNeighborLoader(
        data, [fanout], seeds, batch_size=-(-trials // 3), seed=0, device=device, **options
    )
    return torch.cat([batch.e_id.cpu() for batch in loader]).view(trials, -1)


@pytest.mark.parametrize(("degree", "fanout"), [(4, 2), (5, 1), (7, 3), (9, 8), (10, 5)])
@pytest.mark.parametrize("long_rows", [False, True])
def test_every_subset_is_equally_likely(device, tune, trials, degree, fanout, long_rows):
    if long_rows:
        tune(SHORT_ROW=0)
    rows = draws(star(degree), fanout, trials, device)
    assert_fits(subsets(rows), uniform(itertools.combinations(range(degree), fanout)))


def test_a_large_fanout_leaves_out_edges_uniformly(device, trials):
    rows = draws(star(72), 70, trials // 3, device)
    left_out = [tuple(sorted(set(range(72)) - set(row))) for row in rows.tolist()]
    assert {len(pair) for pair in left_out} == {2}
    cells = Counter((a // 12, b // 12) for a, b in itertools.combinations(range(72), 2))
    chances = {cell: count / math.comb(72, 2) for cell, count in cells.items()}
    assert_fits([(a // 12, b // 12) for a, b in left_out], chances)


def test_draws_with_replacement_are_uniform(device, trials):
    rows = draws(star(3), 4, trials, device, replace=True)
    assert_fits(map(tuple, rows.tolist()), uniform(itertools.product(range(3), repeat=4)))


def test_early_and_late_edges_of_a_long_row_are_equally_likely(device, trials):
    rows = draws(star(40_000), 5, trials, device)
    assert_fits((rows // 1000).flatten().tolist(), uniform(range(40)))
    assert_fits((rows % 16).flatten().tolist(), uniform(range(16)))


def test_rows_batches_and_epochs_are_independent():
    loader = GPUNeighborLoader(star(4), [1], [0] * 20_000, batch_size=10_000, seed=0, device="cpu")
    first, second, next_epoch, _ = (batch.e_id.tolist() for _ in range(2) for batch in loader)
    for one, other in ((first[::2], first[1::2]), (first, second), (first, next_epoch)):
        assert_fits(zip(one, other, strict=True), uniform(itertools.product(range(4), repeat=2)))


def test_hops_are_independent():
    data = star(4)
    data.edge_index = torch.tensor([[1, 1, 1, 1, 2, 2, 2, 2], [0, 0, 0, 0, 1, 1, 1, 1]])
    options = {"batch_size": 10_000, "disjoint": True, "seed": 0, "device": "cpu"}
    (batch,) = GPUNeighborLoader(data, [1, 1], [0] * 10_000, **options)
    outcomes = map(tuple, batch.e_id.view(2, -1).T.tolist())
    assert_fits(outcomes, uniform(itertools.product(range(4), range(4, 8))))


def test_temporal_draws_are_uniform_among_the_eligible_edges(device, trials):
    data = star(8, stamp=torch.tensor([9, 3, 1, 5, 4, 7, 2, 5]))
    options = {"time_attr": "stamp", "input_time": [5] * trials, "time_window": 3}
    rows = draws(data, 2, trials, device, **options)
    assert_fits(subsets(rows), uniform(itertools.combinations([1, 3, 4, 6, 7], 2)))


def successive(weights, fanout):
    """The chance of each subset when each draw is in proportion to the weights that are left."""
    chances = Counter()
    for order in itertools.permutations([i for i, w in enumerate(weights) if w], fanout):
        chance = 1.0
        for step, pick in enumerate(order):
            chance *= weights[pick] / math.fsum(
                w for i, w in enumerate(weights) if i not in order[:step]
            )
        chances[tuple(sorted(order))] += chance
    return chances


@pytest.mark.parametrize(
    ("weights", "fanout", "dtype"),
    [
        ([1, 2, 0, 3, 4], 2, torch.float32),
        ([0.5, 0, 0.25, 2, 1, 0.125], 3, torch.float16),
        ([1e4, 1e-4, 3e-4, 2e3, 2e-4, 0], 3, torch.float32),  # eight orders of magnitude
        ([3e-4, 1e4, 1e-4, 1, 2e-4], 4, torch.float64),
        ([1e-44, 3e-44, 0, 2e-44], 2, torch.float32),  # denormal
        ([1e308, 1.5e308, 5e307], 1, torch.float64),  # the sum overflows
    ],
)
def test_draws_without_replacement_follow_the_weights(device, trials, weights, fanout, dtype):
    weights = torch.tensor(weights, dtype=dtype)
    rows = draws(star(len(weights), w=weights), fanout, trials, device, weight_attr="w")
    exact = (weights.double() / weights.max().double()).tolist()
    assert_fits(subsets(rows), successive(exact, fanout))


@pytest.mark.parametrize("weights", [[1, 0, 2, 5], [1e4, 1e-4, 3e3, 1e2]])
def test_draws_with_replacement_follow_the_weights(device, trials, weights):
    data = star(4, w=torch.tensor(weights, dtype=torch.float32))
    rows = draws(data, 2, trials, device, weight_attr="w", replace=True)
    outcomes = itertools.product(range(4), repeat=2)
    chances = {(a, b): weights[a] * weights[b] / sum(weights) ** 2 for a, b in outcomes}
    assert_fits(map(tuple, rows.tolist()), chances)


def test_temporal_draws_are_weighted_among_the_eligible_edges(device, trials):
    data = star(5, w=torch.tensor([1.0, 1e4, 2, 3, 5]), stamp=torch.tensor([2, 9, 1, 3, 0]))
    options = {"time_attr": "stamp", "input_time": [3] * trials, "weight_attr": "w"}
    assert_fits(subsets(draws(data, 2, trials, device, **options)), successive([1, 0, 2, 3, 5], 2))


def test_a_tiny_weight_is_kept_and_warned_of(device):
    data = star(3, w=torch.tensor([1e30, 1e-30, 0]))
    with pytest.warns(UserWarning, match="more often than they should"):
        assert subsets(draws(data, 2, 3, device, weight_attr="w")) == [(0, 1)] * 3


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("timed", [False, True])
def test_negatives_follow_their_distribution(device, trials, weighted, timed):
    data = star(4, time=torch.tensor([3, 9, 1, 4, 2]))
    weights = torch.tensor([[1.0, 2, 0, 3, 4], [2, 5, 1, 0, 1]]) if weighted else torch.ones(2, 5)
    negatives = {"mode": "binary", "amount": trials / 10}
    negatives |= {"src_weight": weights[0], "dst_weight": weights[1]} if weighted else {}
    options = {"time_attr": "time", "edge_label_time": [4] * 10} if timed else {}
    links = torch.zeros(2, 10, dtype=torch.int64)
    (batch,) = GPULinkNeighborLoader(
        data, [], links, neg_sampling=negatives, batch_size=10, seed=0, device=device, **options
    )
    weights = (weights * (data.time <= 4) if timed else weights).double()
    chances = torch.outer(*(weights / weights.sum(1, keepdim=True)))
    ends = batch.n_id[batch.edge_label_index[:, 10:]].T.tolist()
    assert_fits(
        map(tuple, ends), {(a, b): float(chances[a, b]) for a in range(5) for b in range(5)}
    )
