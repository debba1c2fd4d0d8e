"""Seeds of several node types in one loader. test_combinations.py has them with every option."""

import pytest
import torch
from torch_geometric.data import HeteroData

from gpusample import GPUNeighborLoader
from support.compare import assert_same_epochs
from support.graphs import WRITES, WRITTEN, random_hetero

pytestmark = pytest.mark.filterwarnings("ignore:no edge type points")
NODES = {"author": [4, 2, 9], "venue": [1], "paper": [7, 0, 3, 5, 30]}


def load(nodes=NODES, **options):
    usual = {"batch_size": 4, "seed": 0, "device": "cpu"}
    return GPUNeighborLoader(random_hetero(), [2], nodes, **usual | options)


def test_seeds_of_several_types_on_a_small_graph(device):
    """Author i has written papers i and i + 1."""
    data = HeteroData(paper={"num_nodes": 3}, author={"num_nodes": 2})
    data[WRITES].edge_index = torch.tensor([[0, 0, 1, 1], [0, 1, 1, 2]])
    data[WRITTEN].edge_index = data[WRITES].edge_index.flip(0)
    nodes = {"author": [1, 0], "paper": [2, 1]}
    batch = GPUNeighborLoader(data, [-1], nodes, disjoint=True, device=device)([3, 0, 2])
    author, paper = batch["author"], batch["paper"]
    assert (author.batch_size, author.input_id.tolist()) == (1, [0])
    assert (paper.batch_size, paper.input_id.tolist()) == (2, [1, 0])
    assert (author.n_id.tolist(), author.batch.tolist()) == ([1, 0, 1, 1], [0, 1, 1, 2])
    assert (paper.n_id.tolist(), paper.batch.tolist()) == ([1, 2, 1, 2], [1, 2, 0, 0])


def test_a_dict_of_one_type_is_that_type():
    times = {"time_attr": "time", "shuffle": True}
    found = load({"paper": [7, 0]}, input_time={"paper": [3, 9]}, **times)
    assert_same_epochs(found, load(("paper", [7, 0]), input_time=[3, 9], **times))


@pytest.mark.parametrize("given", ["author", "paper"])
def test_times_for_one_type_show_those_of_all(given):
    nodes, data = {"author": [4, 2], "paper": [7, 0]}, random_hetero()
    (batch,) = load(nodes, time_attr="time", input_time={given: [3, 9]})
    for kind, ids in nodes.items():
        times = [3, 9] if kind == given else data[kind].time[ids].tolist()
        assert batch[kind].seed_time.tolist() == times


def test_shuffled_shards_with_times_and_padding(device):
    options = {"time_attr": "time", "input_time": 9, "shuffle": True, "pad": True}
    seen, shapes = [], set()
    for rank in range(2):
        for batch in load(shard=(rank, 2), device=device if rank else "cpu", **options):
            shapes.add(tuple(storage.num_nodes for storage in batch.node_stores))
            for kind, own in ((kind, batch[kind]) for kind in NODES):
                size = own.batch_size
                assert own.pad_input_mask.tolist() == [i < size for i in range(4)]
                assert own.seed_time.tolist() == [9 * (i < size) for i in range(4)]
                seen += [(kind, node) for node in own.n_id[: own.num_own_inputs].tolist()]
    assert sorted(seen) == sorted((kind, node) for kind in NODES for node in NODES[kind])
    assert len(shapes) == 1


def test_a_state_resumes_only_with_the_same_division_into_types():
    next(rest := iter(loader := load(shuffle=True)))
    (resumed := load(shuffle=True)).load_state_dict(state := loader.state_dict())
    assert_same_epochs(resumed, rest)
    other = load(NODES | {"author": [4, 2, 9, 1], "venue": []}, shuffle=True)
    with pytest.raises(ValueError, match="checksum of the inputs"):
        other.load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"nodes": {}}, "input_nodes is an empty dict"),
        ({"nodes": NODES | {"book": [0]}}, "names the node type 'book'"),
        ({"nodes": NODES | {"venue": [5]}}, r"input_nodes\['venue'\] holds the id 5"),
        ({"time_attr": "time"}, "type 'venue' have no 'time' of their own"),
        ({"time_attr": "time", "input_time": [1] * 9}, "input_time must be a dict by node type"),
        ({"time_attr": "time", "input_time": {"venue": [1, 2]}}, r"\['venue'\] must have shape"),
        ({"input_id": {"book": [1]}}, "input_id names 'book', which is no type of input_nodes"),
        ({"transform_sampler_output": print}, "holds seeds of one node type"),
    ],
)
def test_bad_arguments_with_several_seed_types_are_refused(options, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        load(**options)


def test_input_data_is_refused_with_several_seed_types():
    with pytest.raises(AttributeError, match="holds seeds of one node type"):
        _ = load().input_data
