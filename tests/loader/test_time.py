"""Time cannot leak: links and their own edges, floating times, dates, and a random future."""

import datetime
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import SAGEConv
from torch_geometric.sampler import EdgeSamplerInput

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader, GPUNeighborSampler, load, prepare
from support.compare import assert_same_epochs
from support.graphs import star


def two_edges(times=(1, 9)):
    """Edge 0 runs from node 0 to node 1, and edge 1 from node 2 to node 1."""
    return Data(edge_index=torch.tensor([[0, 2], [1, 1]]), t=torch.tensor(times), num_nodes=3)


def edges_by_input(loader):
    """For each input, the sorted ids of the edges in its subgraph."""
    found = {}
    for batch in loader:
        seed_indices, ids = batch.batch[batch.edge_index[1]].cpu(), batch.e_id.cpu()
        for number, position in enumerate(batch.input_id.tolist()):
            found[position] = sorted(set(ids[seed_indices == number].tolist()))
    return [found[position] for position in sorted(found)]


def of_links(data, times, device, **options):
    options = {"edge_label_index": data.edge_index, "batch_size": 2} | options
    return edges_by_input(
        GPULinkNeighborLoader(
            data, [-1], edge_label_time=times, time_attr="t", device=device, **options
        )
    )


def of_centre(data, times, device, **options):
    """The edges that node 0 sees at each time."""
    nodes = [0] * len(times)
    return edges_by_input(
        GPUNeighborLoader(
            data, [-1], nodes, times, time_attr="t", batch_size=4, device=device, **options
        )
    )


@pytest.mark.parametrize("times", [(1, 9), (0.25, 0.5)])
def test_a_link_that_is_an_edge_does_not_see_itself(device, times):
    data = two_edges(times)
    assert of_links(data, data.t, device) == [[], [0]]
    assert of_links(data, data.t, device, edge_label_index=None) == [[], [0]]
    assert of_links(data, data.t, device, edge_label_index=data.edge_index.flip(0)) == [[], [0]]
    assert of_links(data, data.t, device, strict_time=False) == [[0], [0, 1]]


def test_links_one_step_before_their_edges_see_that_step(device):
    data = two_edges((8, 9))
    assert of_links(data, data.t - 1, device) == [[], [0]]
    assert of_links(data, data.t - 1, device, strict_time=True) == [[], []]


def test_the_users_own_negatives_do_not_count_as_links():
    data, links = two_edges(), torch.tensor([[0, 2, 1], [1, 1, 1]])
    options = {"edge_label_index": links, "edge_label": torch.tensor([1, 1, 0])}
    assert of_links(data, [1, 9, 9], "cpu", **options) == [[], [0], [0]]


def test_a_link_does_not_see_itself_through_a_reverse_type():
    data, kind, reverse = HeteroData(), ("user", "buys", "item"), ("item", "rev_buys", "user")
    data["user"].num_nodes, data["item"].num_nodes = 3, 2
    data[reverse].edge_index, data[reverse].t = two_edges().edge_index.flip(0), torch.tensor([1, 9])
    links = kind, two_edges().edge_index
    loader = GPULinkNeighborLoader(data, [-1], links, None, [1, 9], time_attr="t", batch_size=2)
    assert next(iter(loader))[reverse].e_id.tolist() == []


def test_a_reverse_type_without_times_is_refused():
    data, kind = HeteroData(), ("user", "buys", "item")
    data["user"].num_nodes, data["item"].num_nodes = 3, 2
    data[kind].edge_index, data[kind].t = two_edges().edge_index, torch.tensor([1, 9])
    data["item", "rev_buys", "user"].edge_index = two_edges().edge_index.flip(0)
    with pytest.raises(ValueError, match="future edges"):
        GPUNeighborLoader(data, [-1], "user", 5, time_attr="t")


def test_the_sampler_and_a_prepared_graph_hide_a_links_own_edge(device, tmp_path):
    data = two_edges()
    links = EdgeSamplerInput(None, *data.edge_index, time=data.t)
    for graph in data, prepare(data, tmp_path / "graph"):
        sampler = GPUNeighborSampler(graph, [-1], time_attr="t", device=device)
        assert sampler.sample_from_edges(links).edge.tolist() == [0]
        sampler.strict_time = False
        assert sampler.sample_from_edges(links).edge.tolist() == [0, 0, 1]


def test_links_whose_times_were_rounded_differently_are_refused():
    data = two_edges()
    data.t = torch.tensor([0.1, 0.7], dtype=torch.float64)
    with pytest.raises(ValueError, match="one dtype"):
        of_links(data, data.t.float(), "cpu")


@pytest.mark.parametrize("subgraph_type", ["directional", "induced"])
@pytest.mark.parametrize("batch_size", [1, 2])
def test_exclusion_leaves_a_link_the_history_that_shares_its_batch(
    device, batch_size, subgraph_type
):
    data = two_edges()
    options = {"exclude_edges": "target", "strict_time": False, "subgraph_type": subgraph_type}
    assert of_links(data, data.t, device, batch_size=batch_size, **options) == [[], [0]]


def test_strict_time_for_nodes(device):
    data = star(3, t=torch.tensor([-(2**63), 2, 3]))
    times = [-(2**63), 2, 3, 2**63 - 1]
    assert of_centre(data, times, device) == [[0], [0, 1], [0, 1, 2], [0, 1, 2]]
    assert of_centre(data, times, device, strict_time=True) == [[], [0], [0, 1], [0, 1, 2]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("strict", [False, True])
def test_floating_times_keep_their_exact_order(device, dtype, strict):
    one, tiny = torch.ones((), dtype=dtype), torch.finfo(dtype).smallest_normal
    above, below = (float(one.nextafter(one * end)) for end in (2, 0))
    listed = [0.9, above, -0.0, -math.inf, 0.2, 1, -tiny, below, 0.0, math.inf, -2.5, tiny]
    times = torch.tensor(listed, dtype=dtype)
    expected = [((times < now) if strict else (times <= now)).nonzero() for now in times]
    found = of_centre(star(len(times), t=times), times, device, strict_time=strict)
    assert found == [ids.view(-1).tolist() for ids in expected]


def test_a_batch_shows_floating_times_as_they_were_given(device):
    data, times = star(2, t=torch.tensor([0.2, 0.9])), torch.tensor([0.2, 0.5])
    loader = GPUNeighborLoader(
        data, [-1], [0, 0], times, time_attr="t", batch_size=2, device=device
    )
    batch = next(iter(pickle.loads(pickle.dumps(loader))))
    assert batch.seed_time.dtype == torch.float32 and torch.equal(batch.seed_time.cpu(), times)
    assert torch.equal(batch.t.cpu(), torch.tensor([0.2, 0.2]))


def test_integer_and_floating_times_compare_by_value():
    whole, halves = star(3, t=torch.tensor([1, 2, 3])), star(3, t=torch.tensor([0.5, 2, 2.5]))
    assert of_centre(whole, [1.5, 2.0, -0.5], "cpu") == [[0], [0, 1], []]
    assert of_centre(whole, [1.5, 2.0], "cpu", strict_time=True) == [[0], [0]]
    assert of_centre(halves, [0, 2, 3], "cpu") == [[], [0, 1], [0, 1, 2]]
    assert of_centre(halves, [2.5], "cpu", time_window=0.5) == [[1, 2]]
    large = star(1, t=torch.tensor([2.0**53 + 4], dtype=torch.float64))
    assert of_centre(large, [2**53 + 3, 2**53 + 4], "cpu") == [[], [0]]


def test_floating_times_in_a_prepared_graph_a_request_and_a_refresh(device, tmp_path):
    data = star(3, t=torch.tensor([0.9, 0.2, -0.4], dtype=torch.float64))
    prepare(data, tmp_path / "graph", time_attr="t")
    assert of_centre(load(tmp_path / "graph"), [0.2, -0.3], device) == [[1, 2], [2]]
    sampler = GPUNeighborSampler(data, [-1], time_attr="t", device=device)
    assert sampler.sample([0], time=0.2).e_id.tolist() == [2, 1]
    data.edge_index = torch.cat([data.edge_index, torch.tensor([[1, 2], [0, 0]])], 1)
    data.t = torch.cat([data.t, torch.tensor([0.1, 0.21], dtype=torch.float64)])
    sampler.refresh()
    assert sampler.sample([0], time=0.2).e_id.tolist() == [2, 3, 1]


def test_nan_is_no_time(tmp_path):
    good, bad = star(2, t=torch.tensor([0.5, 1])), star(2, t=torch.tensor([0.5, math.nan]))
    for refused in (
        lambda: of_centre(bad, [1.0], "cpu"),
        lambda: of_centre(good, [math.nan], "cpu"),
        lambda: of_links(good, bad.t, "cpu"),
        lambda: GPUNeighborSampler(good, [1], time_attr="t").sample([0], time=math.nan),
        lambda: prepare(bad, tmp_path / "graph", time_attr="t"),
    ):
        with pytest.raises(ValueError, match="NaN"):
            refused()


@pytest.mark.parametrize(
    "date",
    [
        np.datetime64("2021-01-01", "ns"),
        np.array(["2021-01-01", "2021-01-02"], "datetime64[D]"),
        [np.datetime64("2021-01-01", "s")] * 2,
        datetime.datetime(2021, 1, 1),
        np.timedelta64(3, "ns"),
    ],
    ids=repr,
)
def test_dates_are_refused_since_their_unit_is_unknown(date):
    data = two_edges()
    for refused in (
        lambda: GPUNeighborLoader(data, [1], [0, 1], date, time_attr="t"),
        lambda: GPUNeighborLoader(data, [1], [0, 1], 3, time_attr="t", time_window=date),
        lambda: of_links(data, date, "cpu"),
        lambda: GPUNeighborSampler(data, [1], time_attr="t").sample([0, 1], time=date),
    ):
        with pytest.raises(TypeError, match="dates or durations"):
            refused()


NOW, NODES = 10, 6
_NODE = st.integers(0, NODES - 1)
_OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "replace": st.booleans(),
        "strict_time": st.booleans(),
        "temporal_strategy": st.just("last"),
        "time_window": st.integers(0, 5),
        "weight_attr": st.just("edge_weight"),
        "subgraph_type": st.sampled_from(["induced", "bidirectional"]),
    },
)


def _edges(first, last):
    edge = st.tuples(_NODE, _NODE, st.integers(first, last), st.floats(0.1, 1000))
    return st.lists(edge, min_size=1, max_size=25)


@settings(max_examples=100)
@given(
    past=_edges(0, NOW),
    futures=st.tuples(_edges(NOW + 1, 20), _edges(NOW + 1, 20)),
    others=st.lists(st.tuples(_NODE, _NODE, st.integers(0, 20)), max_size=4),
    options=_OPTIONS,
    exclude=st.sampled_from([None, "target", "target_and_reverse"]),
    links=st.booleans(),
    scale=st.sampled_from([1, 0.1]),
    random=st.randoms(),
)
@pytest.mark.filterwarnings("ignore:most links")
def test_the_future_never_changes_what_a_seed_samples(
    past, futures, others, options, exclude, links, scale, random
):
    """The first seed is at NOW. Its subgraph is compared across two futures and batch sizes."""

    def subgraph(future, seeds, fanouts):
        edges = list(past)
        for edge in future:  # in between, so that the past's ids change too
            edges.insert(random.randint(0, len(edges)), edge)
        sources, targets, times, weights = map(torch.tensor, zip(*edges, strict=True))
        data = Data(edge_index=torch.stack([sources, targets]), num_nodes=NODES)
        data.edge_time = times if scale == 1 else times.double() * scale
        data.edge_weight = weights
        *ends, seed_times = map(torch.tensor, zip(*seeds, strict=True))
        seed_times = seed_times if scale == 1 else seed_times.double() * scale
        common = options | {"time_attr": "edge_time", "batch_size": len(seeds), "seed": 0}
        if links:
            common = {"strict_time": False, "exclude_edges": exclude} | common
            loader = GPULinkNeighborLoader(
                data, fanouts, torch.stack(ends), None, seed_times, **common
            )
        else:
            loader = GPUNeighborLoader(data, fanouts, ends[0], seed_times, **common)
        batch = next(iter(loader))
        own = batch.batch[batch.edge_index[1]] == 0
        assert (batch.edge_time[own] <= seed_times[0]).all()
        pairs = batch.n_id[batch.edge_index[:, own]].T.tolist()
        return sorted(zip(pairs, batch.edge_time[own].tolist(), strict=True))

    seed = (*past[0][:2], NOW)
    assert subgraph(futures[0], [seed], [2, 2]) == subgraph(futures[1], [seed], [2, 2])
    assert subgraph(futures[0], [seed], [-1, -1]) == subgraph(futures[1], [seed, *others], [-1, -1])


def test_later_edges_leave_whole_epochs_the_same(device):
    generator = torch.Generator().manual_seed(0)
    edges, times = torch.randint(30, (2, 600), generator=generator), torch.arange(600) / 8

    def epoch(count):
        data = Data(edge_index=edges[:, :count], t=times[:count], num_nodes=30)
        options = {"time_attr": "t", "neg_sampling": "binary", "batch_size": 25, "seed": 0}
        links = edges[:, 200:300], None, times[200:300]
        return GPULinkNeighborLoader(data, [3, 2], *links, **options, device=device)

    assert_same_epochs(epoch(600), epoch(300))


def _auc_on_random_links(**options):
    """Trains on 2,000 of 3,000 random timed edges, and scores the rest against random pairs."""
    torch.manual_seed(0)
    nodes, count = 300, 3000
    edges, times = torch.randint(nodes, (2, count)), torch.arange(count)
    data = Data(edge_index=torch.cat([edges, edges.flip(0)], 1), t=times.repeat(2), num_nodes=nodes)
    conv, head = SAGEConv(2, 8, aggr="max"), torch.nn.Linear(8, 1)
    optimizer = torch.optim.Adam([*conv.parameters(), *head.parameters()], lr=0.05)

    def scored(span):
        links = edges[:, span], None, times[span]
        common = {"time_attr": "t", "neg_sampling": "binary", "batch_size": 100, "seed": 0}
        for batch in GPULinkNeighborLoader(data, [-1], *links, **common, **options, device="cpu"):
            sources, targets = batch.edge_index
            age = batch.edge_label_time[batch.batch[targets]] - batch.t
            x = torch.zeros(batch.num_nodes, 2)
            x[sources] = torch.stack([1 / (1 + age), age / count], 1)
            h = conv(x, batch.edge_index)
            yield head(h[batch.edge_label_index].sum(0)).view(-1), batch.edge_label

    for scores, labels in scored(slice(2000)):
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(scores, labels).backward()
        optimizer.step()
    scores, labels = map(torch.cat, zip(*scored(slice(2000, None)), strict=True))
    differences = scores[labels == 1][:, None] - scores[labels == 0]
    return float((differences.detach().sign() + 1).mean() / 2)


def test_a_link_predictor_scores_at_chance_if_the_future_is_random():
    assert abs(_auc_on_random_links() - 0.5) < 0.04  # three standard errors
    assert _auc_on_random_links(strict_time=False) > 0.95  # so the model would find a leak
