"""Whatever can be set on a loader or its sampler takes effect or raises.

The truth for an assignment is a new loader that was given the value as an argument.
"""

import copy
import inspect
import pickle
import weakref

import pytest
import torch
from torch.utils.data import DataLoader
from torch_geometric.data import Data
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader
from torch_geometric.sampler import NegativeSampling, NeighborSampler

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader
from gpusample.loader.base import engine_of
from support.compare import assert_same_epochs
from support.graphs import CITES, random_graph, random_hetero
from support.stores import as_stores

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|pyg-lib|taken to be per edge)")
NODE, LINK = GPUNeighborLoader, GPULinkNeighborLoader
both_loaders = pytest.mark.parametrize("kind", [NODE, LINK])
DATA, IDS = random_graph(), torch.arange(8)


def without_ids(out):
    out.edge = None
    return out


def temporal(kind):
    return {"time_attr": "stamp", "input_time" if kind is NODE else "edge_label_time": IDS + 9}


# For each name, its new value and the arguments of the loader before.
EITHER = {
    "data": (random_graph(seed=1), {}),
    "num_neighbors": ([1, 1], {}),
    "replace": (True, {}),
    "subgraph_type": ("bidirectional", {}),
    "directed": (False, {}),
    "disjoint": (True, {}),
    "weight_attr": ("w", {}),
    "strategy": ("labor", {}),
    "time_attr": ("time", temporal),
    "temporal_strategy": ("last", temporal),
    "time_window": (1, temporal),
    "strict_time": (True, temporal),
    "transform": (lambda batch: batch.update({"seen": 1}), {}),
    "transform_sampler_output": (without_ids, {}),
    "neighbor_sampler": (SHARED := object(), {}),
    "input_id": (IDS * 2, {}),
    "seed": (1, {}),
    "edge_ids": (False, {}),
    "pad": (True, {}),
    "shard": ((1, 2), {}),
    "shuffle": (True, {}),
}
OWN = {
    NODE: {"input_nodes": (torch.arange(20, 33), {}), "input_time": (IDS, temporal)},
    LINK: {
        "edge_label_index": (DATA.edge_index[:, 20:33], {}),
        "edge_label": (IDS, {}),
        "edge_label_time": (IDS, temporal),
        "neg_sampling": (("triplet", 2), {"neg_sampling": "binary"}),
        "neg_sampling_ratio": (2, {"neg_sampling_ratio": 1}),
        "true_negatives": (True, {"neg_sampling": ("binary", 20)}),
        "exclude_edges": ("target", {"num_neighbors": [-1]}),
    },
}
OF_SAMPLER = ["num_neighbors", "replace", "subgraph_type", "directed", "disjoint"]
OF_SAMPLER += ["weight_attr", "time_attr", "temporal_strategy", "time_window", "strategy"]
OF_SAMPLER += ["strict_time"]
REFUSED = ["batch_size", "sampler", "batch_sampler", "drop_last", "dataset", "persistent_workers"]
REFUSED += ["input_data", "multiprocessing_context"]
IDLE = {  # in PyG too, none of them changes a batch
    **{"num_workers": 2, "prefetch_factor": 4, "timeout": 1, "worker_init_fn": print},
    **{"pin_memory": True, "pin_memory_device": "cpu", "in_order": False, "is_sorted": True},
}
TESTED_ALONE = ["generator", "device", "prefetch", "memory_budget", "progress", "custom_cls"]
TESTED_ALONE += ["collate_fn", "filter_per_worker", "node_sampler", "link_sampler"]
TESTED_ALONE += ["host_ids", "defer"]


def load(kind, **options):
    inputs = {"input_nodes": IDS} if kind is NODE else {"edge_label_index": DATA.edge_index[:, :8]}
    usual = {"data": DATA, "num_neighbors": [3], "batch_size": 4, "seed": 0, "device": "cpu"}
    return kind(**usual | inputs | options)


def sampler_of(loader):
    return loader.node_sampler if isinstance(loader, NODE) else loader.link_sampler


def check_assignment(kind, name, holder=lambda loader: loader, **options):
    value, before = (EITHER | OWN[kind])[name]
    value = sampler_of(load(kind, replace=True)) if value is SHARED else value
    before = options | (before(kind) if callable(before) else before)
    loader = load(kind, **before)
    old = list(loader)
    setattr(holder(loader), name, value)
    loader.set_epoch(0)
    expected = load(kind, **before | {name: value})
    assert (len(loader), loader.dataset) == (len(expected), expected.dataset)
    assert_same_epochs(new := list(loader), expected)
    with pytest.raises(AssertionError):
        assert_same_epochs(new, old)


@pytest.mark.parametrize(("kind", "pyg"), [(NODE, NeighborLoader), (LINK, LinkNeighborLoader)])
def test_no_attribute_or_argument_is_left_out(kind, pyg):
    names = {*vars(pyg(DATA, [1])), *vars(load(kind))}
    names |= {
        name for made in (kind, pyg, DataLoader) for name in inspect.signature(made).parameters
    }
    public = {name for name in names if not name.startswith("_")} - {"kwargs"}
    assert public <= {*EITHER, *OWN[kind], *REFUSED, *IDLE, *TESTED_ALONE}


@pytest.mark.parametrize(("kind", "name"), [(k, name) for k in OWN for name in EITHER | OWN[k]])
def test_an_assigned_argument_takes_effect(kind, name):
    check_assignment(kind, name)


@pytest.mark.parametrize("name", ["data", "time_attr", "neg_sampling", "edge_label_index"])
def test_an_assigned_argument_takes_effect_on_a_gpu(cuda, name):
    check_assignment(LINK, name, device=cuda)


@both_loaders
def test_assigning_defer_takes_effect(kind):
    loader = load(kind)
    expected = list(loader)
    loader.defer = "x"
    loader.set_epoch(0)
    assert engine_of(loader).config.deferred == {"x"}
    assert_same_epochs(loader, expected)
    loader.defer = "missing"
    with pytest.raises(ValueError, match="missing"):
        next(iter(loader))


@both_loaders
@pytest.mark.parametrize("name", OF_SAMPLER)
def test_an_option_of_the_sampler_takes_effect(kind, name):
    check_assignment(kind, name, sampler_of)


@both_loaders
def test_other_assignments_on_a_loaders_sampler_are_refused(kind):
    samplers = [NeighborSampler(data, [1]) for data in (DATA, random_hetero())]
    names = {name for sampler in samplers for name in dir(sampler) if not name.startswith("_")}
    assert {"colptr", "row_dict", "edge_time", "keep_orig_edges"} < names
    sampler = sampler_of(load(kind))
    for name in names - {*OF_SAMPLER}:
        with pytest.raises(AttributeError, match=f"{name} cannot be assigned"):
            setattr(sampler, name, None)


@both_loaders
def test_assigning_what_cannot_change_is_refused(kind):
    loader = load(kind)
    for name in (*REFUSED, "node_sampler" if kind is NODE else "link_sampler"):
        with pytest.raises((ValueError, AttributeError), match=name):
            setattr(loader, name, "spawn")
    for name, value in [("transform", 3), ("neighbor_sampler", NeighborSampler(DATA, [1]))]:
        with pytest.raises(TypeError, match=name):
            setattr(loader, name, value)
    assert_same_epochs(loader, load(kind))
    loader.collate_fn = list
    for use in (list, lambda loader: loader([0])):
        with pytest.raises(TypeError, match="overrides collate_fn"):
            use(loader)


@both_loaders
def test_options_of_workers_change_no_batch(kind):
    loader = load(kind)
    for name, value in IDLE.items():
        setattr(loader, name, value)
    assert_same_epochs(loader, load(kind))


@both_loaders
def test_an_edit_of_input_data_is_refused(kind):
    loader = load(kind)
    getattr(loader.input_data, "node" if kind is NODE else "row")[0] = 9
    with pytest.raises(ValueError, match="is a copy, and has been edited"):
        list(loader)
    assert_same_epochs(loader, load(kind))


def test_edits_in_place_take_effect():
    loader = load(LINK, neg_sampling_ratio=1)
    loader.neg_sampling.amount = 2
    loader.link_sampler.num_neighbors.values[0] = 1
    expected = load(LINK, neg_sampling=NegativeSampling("binary", 2), num_neighbors=[1])
    assert_same_epochs(loader, expected)
    loader.neg_sampling.mode, loader.neg_sampling.dst_weight = "triplet", torch.eye(60)[7]
    assert (batch := loader([0])).n_id[batch.dst_neg_index].tolist() == [[7, 7]]
    loader.neg_sampling.amount = -1
    with pytest.raises(ValueError, match="neg_sampling"):
        loader([0])

    typed = NODE(data := random_hetero(), {kind: [0] for kind in data.edge_types}, "paper")
    typed.node_sampler.num_neighbors.values["__".join(CITES)] = [2]
    assert typed([0]).num_edges == 2

    padded = load(NODE, pad={"num_sampled_nodes": [5, 20], "num_sampled_edges": [20]})
    padded.pad["num_sampled_edges"][0] = 30
    assert padded([0]).num_edges == 30


def test_the_later_of_two_names_for_one_option_wins():
    loader = load(LINK, neg_sampling_ratio=3, directed=False)
    loader.neg_sampling, loader.subgraph_type = "triplet", "directional"
    assert_same_epochs(pickle.loads(pickle.dumps(loader)), load(LINK, neg_sampling="triplet"))


def test_generator_custom_cls_and_filter_per_worker_can_be_assigned():
    class Own(Data):
        pass

    loader = load(NODE, data=as_stores(DATA), shuffle=True, seed=None, transform=lambda batch: 0)
    loader.generator = torch.Generator().manual_seed(5)
    loader.custom_cls, loader.filter_per_worker = Own, False
    assert type(copy.copy(loader).collate_fn([0])) is Own
    loader.generator.manual_seed(5)
    loader.transform = None
    expected = load(NODE, shuffle=True, seed=None, generator=torch.Generator().manual_seed(5))
    assert_same_epochs(loader, expected, ignore=["num_nodes"])


def test_resources_can_be_assigned(cuda):
    loader = load(NODE)
    loader.device, loader.prefetch, loader.progress = "cuda", 0, False
    assert loader.device == next(iter(loader)).x.device == cuda
    resources = engine_of(loader).config
    assert (resources.prefetch, resources.progress) == (0, False)
    loader.memory_budget = 100
    with pytest.raises(torch.OutOfMemoryError, match="gpusample needs about"):
        list(loader)
    loader.memory_budget = None
    assert len(list(loader)) == 2


def test_arguments_that_need_each_other_are_read_together():
    loader = load(NODE)
    loader.input_time = IDS + 9
    with pytest.raises(ValueError, match="'time_attr' is not set"):
        list(loader)
    loader.time_attr = "stamp"
    assert_same_epochs(loader, load(NODE, **temporal(NODE)))


def test_an_assignment_keeps_the_index():
    loader = load(LINK, data=random_graph(), weight_attr="w")
    index = weakref.ref(engine_of(loader).graph.relations[0])
    loader.neg_sampling = "binary"
    assert engine_of(loader).graph.relations[0] is index()


def test_an_epoch_keeps_the_arguments_that_it_began_with():
    data = random_graph()
    loader = load(NODE, data=data, batch_size=2)
    next(rest := iter(loader))
    loader.input_nodes, loader.num_neighbors = [50], [1]
    state = loader.state_dict()
    data.x += 0  # which has the epoch go on with a new engine
    (resumed := load(NODE, batch_size=2)).load_state_dict(state)
    assert_same_epochs(rest, resumed)
    assert [batch.n_id[0] for batch in loader] == [50]


def test_a_loaded_state_refuses_other_batches_and_takes_other_resources():
    next(rest := iter(original := load(NODE)))
    (loader := load(NODE)).load_state_dict(original.state_dict())
    loader.replace = True
    with pytest.raises(ValueError, match="its replace is False"):
        list(loader)
    loader.replace, loader.prefetch = False, 0
    assert_same_epochs(loader, rest)
