"""The link loader."""

import itertools
import math

import pytest
import torch
from torch_geometric.data import HeteroData
from torch_geometric.sampler import NegativeSampling

from gpusample import GPULinkNeighborLoader
from support.compare import assert_same_epochs, fields
from support.graphs import CITES, WRITES, WRITTEN, random_graph, random_hetero, ring
from support.reference import check_batch

NEGATIVES = [None, ("binary", 1.5), "triplet", ("triplet", 3)]
MODES = [{}, {"disjoint": True}, {"time_attr": "stamp"}, {"time_attr": "time", "weight_attr": "w"}]


def test_link_batches_on_a_ring(device):
    links, labels = torch.tensor([[4, 1], [3, 3]]), torch.tensor([7, 9])
    (batch,) = GPULinkNeighborLoader(ring(), [2], links, labels, batch_size=2, device=device)
    assert batch.n_id.tolist() == [1, 3, 4, 0, 2, 5]
    assert batch.edge_label_index.tolist() == [[2, 0], [1, 1]]
    assert (batch.edge_label.tolist(), batch.input_id.tolist()) == ([7, 9], [0, 1])
    assert "batch_size" not in batch


@pytest.mark.parametrize("options", MODES, ids=str)
@pytest.mark.parametrize("negatives", NEGATIVES, ids=str)
@pytest.mark.parametrize("kind", [None, CITES, WRITES], ids=str)
def test_link_batches_are_valid(device, kind, negatives, options):
    data = random_hetero() if kind else random_graph()
    given, (source_type, _, target_type) = fields(data), kind or (None,) * 3
    links, times = given[kind, "edge_index"][:, :13], torch.arange(4, 17)
    timed, sampling = "time_attr" in options, NegativeSampling.cast(negatives)

    def load(device):
        return GPULinkNeighborLoader(
            data,
            [2, 2],
            (kind, links) if kind else links,
            None,
            times if timed else None,
            neg_sampling=negatives,
            batch_size=5,
            shuffle=True,
            seed=2,
            device=device,
            **options,
        )

    batches = list(load(device))
    assert_same_epochs(batches, load("cpu"))
    assert sorted(i for batch in batches for i in fields(batch)[kind, "input_id"].tolist()) == list(
        range(13)
    )
    for batch in batches:
        got = fields(batch)
        inputs = got[kind, "input_id"]
        size, count = len(inputs), math.ceil(len(inputs) * sampling.amount) if sampling else 0
        check_batch(batch, data, [2, 2], times[inputs].tolist(), **options)

        if sampling and sampling.is_triplet():
            drawn = got[target_type, "dst_neg_index"]
            assert drawn.shape == ((size,) if count == size else (size, 3))
            sources = got[source_type, "src_index"]
            targets = torch.cat(
                [got[target_type, "dst_pos_index"], drawn.view(size, -1).T.flatten()]
            )
            assert not timed or torch.equal(got[source_type, "seed_time"], times[inputs])
        else:
            sources, targets = got[kind, "edge_label_index"]
            if sampling:
                assert got[kind, "edge_label"].tolist() == [1.0] * size + [0.0] * count
            if timed:
                assert torch.equal(
                    got[kind, "edge_label_time"], times[inputs][torch.arange(size + count) % size]
                )
        assert len(targets) == size + count

        listed = {source_type: [], target_type: []}
        for node_type, local, ends in zip(
            (source_type, target_type), (sources, targets), links, strict=True
        ):
            nodes, seed_indices = got[node_type, "n_id"][local], torch.arange(len(local)) % size
            assert torch.equal(nodes[:size], ends[inputs])
            listed[node_type] += nodes.tolist()
            if options:
                assert torch.equal(got[node_type, "batch"][local], seed_indices)
            if options.get("time_attr") == "time":
                assert (given[node_type, "time"][nodes] <= times[inputs][seed_indices])[size:].all()
        for node_type, nodes in listed.items():
            seeds = got[node_type, "n_id"][: got[node_type, "num_sampled_nodes"][0]].tolist()
            assert seeds == (nodes if options else sorted(set(nodes)))


@pytest.mark.parametrize(
    ("labels", "negatives", "expected"),
    [
        ([0, 1], None, [0, 1]),
        ([0, 1], "binary", [1, 2, 0, 0]),
        ([2.5, 1], "binary", [2.5, 1, 0, 0]),
        ([False, True], "binary", [1, 2, 0, 0]),
        ([[1, 2], [3, 4]], ("binary", 0.5), [[1, 2], [3, 4], [0, 0]]),
    ],
)
def test_link_batches_have_their_labels(device, labels, negatives, expected):
    links = torch.tensor([[0, 1], [1, 2]])
    loader = GPULinkNeighborLoader(
        ring(), [1], links, torch.tensor(labels), neg_sampling=negatives, device=device
    )
    torch.testing.assert_close(loader([0, 1]).edge_label.cpu(), torch.tensor(expected))


def test_links_are_all_edges_by_default_and_inherit_no_labels(device):
    data = ring()
    data.edge_label_index, data.edge_label = torch.zeros(2, 3).long(), torch.ones(3)
    loader = GPULinkNeighborLoader(data, [1], batch_size=12, device=device)
    (batch,) = loader
    assert torch.equal(batch.n_id[batch.edge_label_index].cpu(), data.edge_index)
    assert "edge_label" not in batch
    assert loader([]).edge_label_index.shape == (2, 0)
    triplets = GPULinkNeighborLoader(data, [1], neg_sampling="triplet", device=device)([0])
    assert not {"edge_label", "edge_label_index"} & set(triplets.keys())


def test_neg_sampling_ratio_overrides_neg_sampling():
    loader = GPULinkNeighborLoader(
        ring(), [1], neg_sampling="triplet", neg_sampling_ratio=2, device="cpu"
    )
    assert loader([0]).edge_label.tolist() == [1, 0, 0]


def test_the_oldest_node_stands_in_when_none_is_old_enough(device):
    data = ring()
    data.time = torch.tensor([5, 6, 3, 7, 8, 9])
    options = {"time_attr": "time", "edge_label_time": [0] * 12, "neg_sampling": ("triplet", 4)}
    batch = GPULinkNeighborLoader(data, [1], device=device, **options)([0])
    assert batch.n_id[batch.dst_neg_index].tolist() == [[2, 2, 2, 2]]


@pytest.mark.parametrize("strict", [False, True])
def test_a_negative_may_be_as_new_as_its_link_even_with_strict_time(device, strict):
    data = ring()
    data.time = torch.tensor([5, 6, 3, 7, 4, 9])
    options = {"time_attr": "time", "edge_label_time": [5] * 12, "neg_sampling": ("triplet", 100)}
    loader = GPULinkNeighborLoader(data, [1], strict_time=strict, seed=0, device=device, **options)
    batch = loader([0])
    assert batch.n_id[batch.dst_neg_index].unique().tolist() == [0, 2, 4]


@pytest.mark.parametrize("name", [WRITES, "writes", ("author", "paper"), (WRITES, None)], ids=str)
def test_ways_to_name_an_edge_type(name):
    assert len(GPULinkNeighborLoader(random_hetero(), [1], name, device="cpu")) == 120


def test_links_of_a_type_that_the_graph_lacks(device):
    data, kind = random_hetero(), ("author", "visits", "venue")
    batch = GPULinkNeighborLoader(data, [1], (kind, torch.tensor([[9], [4]])), device=device)([0])
    assert batch[kind].edge_label_index.tolist() == [[0], [0]]
    assert (batch["author"].n_id[0].item(), batch["venue"].n_id.tolist()) == (9, [4])
    assert kind not in data.edge_types


def test_exclusion_on_a_ring(device):
    def edges(mode):
        options = {"exclude_edges": mode, "device": device}
        return GPULinkNeighborLoader(ring(), [-1], torch.tensor([[1], [2]]), **options)(
            [0]
        ).e_id.tolist()

    assert edges(None) == [2, 3, 4, 5]
    assert edges("target") == [2, 3, 5]
    assert edges("target_and_reverse") == [2, 5]


@pytest.mark.parametrize("options", [{}, {"disjoint": True}, {"replace": True}], ids=str)
@pytest.mark.parametrize("fanouts", [[3, 3], [-1, 2]], ids=str)
@pytest.mark.parametrize("mode", ["target", "target_and_reverse"])
@pytest.mark.parametrize(
    ("kind", "reverse"),
    [(None, None), (CITES, CITES), (WRITES, WRITTEN), (WRITTEN, WRITES)],
    ids=str,
)
def test_exclude_edges_drops_the_targets(device, kind, reverse, mode, fanouts, options):
    data = random_hetero() if kind else random_graph()
    links = fields(data)[kind, "edge_index"][:, :12]
    store = data[reverse] if kind else data
    store.edge_index = torch.cat([store.edge_index[:, :-12], links.flip(0)], dim=1)

    def load(device):
        return GPULinkNeighborLoader(
            data,
            fanouts,
            (kind, links) if kind else links,
            exclude_edges=mode,
            neg_sampling="binary",
            batch_size=6,
            seed=0,
            device=device,
            **options,
        )

    batches = list(load(device))
    assert_same_epochs(batches, load("cpu"))
    for batch, targets in zip(batches, links.T.split(6), strict=True):
        excluded = {(kind, source, target) for source, target in targets.tolist()}
        if mode == "target_and_reverse":
            excluded |= {(reverse, target, source) for source, target in targets.tolist()}
        check_batch(batch, data, fanouts, excluded=excluded, **options)


@pytest.mark.parametrize("subgraph_type", ["induced", "bidirectional"])
def test_exclusion_holds_for_other_subgraph_types(device, subgraph_type):
    options = {"exclude_edges": "target_and_reverse", "subgraph_type": subgraph_type}
    batch = GPULinkNeighborLoader(ring(), [-1], torch.tensor([[1], [2]]), device=device, **options)(
        [0]
    )
    assert sorted(batch.n_id[batch.edge_index].T.tolist()) == [[0, 1], [1, 0], [2, 3], [3, 2]]


@pytest.mark.filterwarnings("ignore:.*reverse")
@pytest.mark.parametrize("name", ["rev_writes", "written_by"])
@pytest.mark.parametrize(
    "options",
    [
        {"exclude_edges": "target_and_reverse"},
        {"exclude_edges": "target", "subgraph_type": "bidirectional"},
    ],
    ids=str,
)
def test_no_reverse_gives_a_target_away(device, options, name):
    data, back = HeteroData(), ("paper", name, "author")
    data["author"].num_nodes = data["paper"].num_nodes = 2
    data[WRITES].edge_index = torch.tensor([[0, 0, 1], [0, 1, 1]])
    data[back].edge_index = data[WRITES].edge_index.flip(0)
    batch = GPULinkNeighborLoader(data, [-1, -1], WRITES, device=device, **options)([1])
    for kind, rows in ((WRITES, [0, 1]), (back, [1, 0])):
        authors, papers = batch[kind].edge_index[rows]
        pairs = torch.stack([batch["author"].n_id[authors], batch["paper"].n_id[papers]], dim=1)
        assert sorted(pairs.tolist()) == [[0, 0], [1, 1]]


def test_exclusion_with_an_ambiguous_reverse_type():
    data = random_hetero()
    data["paper", "by", "author"].edge_index = data[WRITTEN].edge_index
    data["paper", "thanks", "author"].edge_index = data[WRITTEN].edge_index
    del data[WRITTEN]
    with pytest.raises(ValueError, match="name that one 'rev_writes'"):
        GPULinkNeighborLoader(data, [1], WRITES, exclude_edges="target_and_reverse")


def test_a_negative_when_no_node_old_enough_has_any_weight(device):
    data = ring()
    data.time = torch.tensor([3, 1, 2, 9, 9, 9])
    negatives = NegativeSampling("triplet", dst_weight=torch.tensor([0.0, 0, 0, 1, 1, 1]))
    options = {"edge_label_time": [5], "time_attr": "time", "neg_sampling": negatives}
    batch = GPULinkNeighborLoader(data, [], [[0], [2]], device=device, **options)([0])
    assert batch.n_id[batch.dst_neg_index].tolist() == [1]


@pytest.mark.filterwarnings("ignore:.*no reverse type")
@pytest.mark.parametrize("mode", ["target", "target_and_reverse"])
def test_no_chain_of_mirrors_restores_an_excluded_target(mode):
    """Two nodes, joined by each three relations, in each order, with each link as the target."""
    forward = [("user", name, "item") for name in ("rates", "buys")]
    back = [("item", name, "user") for name in ("rev_rates", "sold_to")]
    for kinds in itertools.permutations(forward + back, 3):
        data = HeteroData(user={"num_nodes": 1}, item={"num_nodes": 1})
        for kind in kinds:
            data[kind].edge_index = torch.zeros(2, 1).long()
        for kind in kinds:
            options = {"subgraph_type": "bidirectional", "exclude_edges": mode, "device": "cpu"}
            try:
                batch = GPULinkNeighborLoader(data, [-1], kind, **options)([0])
            except ValueError as error:
                assert mode != "target" and "cannot tell which" in str(error)
            else:
                assert batch[kind].num_edges == 0, (kinds, kind)
