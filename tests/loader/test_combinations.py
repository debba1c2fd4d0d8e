"""Seeded combinations of all options on odd graphs: `--combinations=5000`, or `=FIRST:END`.

A plain loader on the CPU is judged by the reference. From its batches follow those of a loader
with all of the case's options, which must also be PyG's, and the same on a GPU.
"""

import copy
import gc
import importlib.util
import inspect
import os
import pickle

import pytest
import torch
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader

from gpusample import GPULinkNeighborLoader, GPUNeighborLoader, prepare
from gpusample.core import tuning
from support.combinations import rules
from support.combinations.graphs import EDGE_KEYS, FORMS, ends, storages
from support.combinations.options import TUNINGS, draw
from support.compare import fields
from support.reference import check_batch
from support.requirements import pyg_extension

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
HAS_PYG = os.environ.get("GPUSAMPLE_TEST_PYG") or importlib.util.find_spec("pyg_lib")
LOADERS = {False: GPUNeighborLoader, True: GPULinkNeighborLoader}
SAMPLER_OPTIONS = (
    *("replace", "subgraph_type", "temporal_strategy", "weight_attr", "time_window", "strict_time"),
)


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        bounds = map(int, metafunc.config.getoption("combinations").split(":"))
        metafunc.parametrize("seed", range(*bounds))


def test_a_combination_of_options_gives_valid_batches(seed, plug_in_cuda, tune, tmp_path):
    gc.freeze()  # or the collection after each case would walk all that Numba has compiled
    case = draw(seed)
    print(f"Run it again with --combinations={seed}:{seed + 1}\n{case}")  # shown if it fails
    plain = plain_batches(case)

    tune(**case.tuning)
    data = FORMS[case.form](case.data) if case.form in FORMS else prepare(case.data, tmp_path)
    on_cpu = full_batches(case, data, device="cpu")
    for batch, before in zip(on_cpu, plain, strict=True):
        check_full_batch(case, batch, before)
    if case.certain and plain and HAS_PYG:
        compare_with_pyg(case, plain)

    expected = [*map(exactly, on_cpu)]
    on_gpu = gpu_batches(case, data, plug_in_cuda(seed=seed))
    assert [*map(exactly, on_gpu)] == expected
    check_places(case, on_gpu)


def test_the_cases_have_every_option():
    cases = [draw(seed) for seed in range(300)]
    for links, loader in LOADERS.items():
        used = {"data", "device", "memory_budget", "neighbor_sampler", "kwargs"}  # set below
        for case in (case for case in cases if case.links == links):
            used |= {*case.plain, *case.order, *case.full}
        assert set(inspect.signature(loader).parameters) <= used
    mixed = [case for case in cases if case.counts]
    used = {name for case in mixed for name in (*case.plain, *case.order, *case.full, case.route)}
    assert {"shuffle", "shard", "resumed", "input_time", "disjoint", "pad"} <= used
    assert {name for name in vars(tuning) if name.isupper()} == set(TUNINGS)


def run(case, make, route):
    """The batches of a case's epochs. Without `seed=`, they follow from torch's generators."""
    loader = make()
    loader = pickle.loads(pickle.dumps(loader)) if route == "pickled" else loader
    for generator in {torch.default_generator, loader.generator} - {None}:
        generator.manual_seed(case.seed)
    if route == "resumed" and len(loader) > 1:
        first, state, loader = next(iter(loader)), loader.state_dict(), make()
        loader.load_state_dict(state)
        return [first, *loader]
    return [batch for _ in range(1 + (case.route == "two epochs")) for batch in loader]


def plain_batches(case):
    def make():
        return LOADERS[case.links](case.data, **case.plain, **case.order, device="cpu", prefetch=0)

    batches, found = run(case, make, "one epoch"), []
    for batch in batches:
        found.append(got := fields(batch))
        places = rules.positions(case, got)
        times = None if case.times is None else case.times[places].tolist()
        fanouts = case.plain["num_neighbors"]
        options = case.plain | {"strict_time": rules.is_strict(case)}
        check_batch(batch, case.data, fanouts, times, rules.banned_edges(case, places), **options)
        rules.check_seeds(case, got)
        rules.check_rows(case, got)
    rules.check_order(case, found[: len(found) // (1 + (case.route == "two epochs"))])
    return found


def full_batches(case, data, **more):
    def make():
        kind, given = LOADERS[case.links], case.plain | case.order | case.full | more
        if case.route != "borrowed sampler":
            return kind(data, **given)
        lender = kind(data, **given)
        sampler = lender.link_sampler if case.links else lender.node_sampler
        given = {key: value for key, value in given.items() if key not in SAMPLER_OPTIONS}
        return kind(data, **given | {"num_neighbors": [0]}, neighbor_sampler=sampler)

    return run(case, make, case.route)


def gpu_batches(case, data, device):
    if case.on_gpu == "device data":
        data = copy.copy(data).to(device)
    if case.on_gpu != "least memory":
        return full_batches(case, data, device=device)
    budget = 2**14 + case.seed % 64 * 2**8
    while True:
        try:
            return full_batches(case, data, device=device, memory_budget=budget)
        except torch.OutOfMemoryError:
            budget = 2 * budget
            assert budget < 2**28


def check_places(case, batches):
    """The ids that `host_ids` names are on the host, and the others are not."""
    wanted, names = case.full.get("host_ids", ()), ("n_id", "e_id", "input_id")
    for store in (store for batch in batches for store in batch.stores):
        for name in filter(store.__contains__, names):
            assert store[name].is_cpu == (wanted is True or name in wanted), name


def check_full_batch(case, batch, plain):
    assert isinstance(batch, case.full.get("custom_cls", type(case.data)))
    if "transform_sampler_output" not in case.full:
        check_order_for_trim(batch)
    found = rules.without_padding(fields(batch)) if "pad" in case.full else fields(batch)
    matrices = {kind: found.pop((kind, "adj_t")) for kind in case.fanouts if case.form == "adj_t"}
    for kind, matrix in matrices.items():  # which adds up repeated edges, and sorts them
        counts = matrix.values().long()
        found[kind, "edge_index"] = matrix.indices().flip(0).repeat_interleave(counts, dim=1)
    rules.check_no_leak(case, found, rules.positions(case, plain))
    rules.check_rows(case, found)

    expected = rules.with_subgraph_type(case, plain)
    for kind in matrices:
        listed = sorted(rules.pairs(expected[kind, "edge_index"].flip(0)))
        expected[kind, "edge_index"] = torch.tensor(listed).view(-1, 2).T.flip(0)
    for effect in case.effects:
        effect(expected)
    if case.banned and case.subgraph_type == "bidirectional":  # which excludes more edges
        found, expected = (
            {name: value for name, value in own.items() if name[1] in ("input_id", "edge_label")}
            for own in (found, expected)
        )
    assert listed_fields(found) == listed_fields(expected)


def check_order_for_trim(batch):
    """On a GPU, `trim` takes the sampler's word that edges come by hop and then by target."""
    nodes, edges = storages(batch)
    for kind, storage in edges.items():
        if "edge_index" in storage and storage.get("num_sampled_edges"):
            sources, targets = torch.as_tensor(storage.edge_index.tolist()).view(2, -1)
            hops = torch.repeat_interleave(torch.tensor(storage.num_sampled_edges))
            source_hops, target_hops = (
                torch.repeat_interleave(torch.tensor(nodes[end].num_sampled_nodes))
                for end in ends(kind)
            )
            assert (targets.diff() >= 0).all() and torch.equal(target_hops[targets.long()], hops)
            assert (source_hops[sources.long()] <= hops + 1).all()


def exactly(batch):
    """Plain values, which are far quicker to compare than tensors under the virtual GPU."""
    return {
        name: (value.dtype, value.shape, value.to_dense().tolist())
        if torch.is_tensor(value)
        else value
        for name, value in fields(batch).items()
    }


def listed_fields(batch, ignore=()):
    """Plain values, whatever the width of the ids. Only some forms of data store `num_nodes`."""
    return {
        name: (value.tolist(), value.shape) if torch.is_tensor(value) else value
        for name, value in batch.items()
        if name[1] not in ("num_nodes", *ignore)
    }


def is_sound(batch, data, kind):
    """Whether PyG's edges have the sources that the graph gives them."""
    ids = dict(enumerate(batch[ends(kind)[0], "n_id"].tolist()))
    sources = storages(data)[1][kind].edge_index[0, batch[kind, "e_id"]]
    return [*map(ids.get, batch[kind, "edge_index"][0].tolist())] == sources.tolist()


def compare_with_pyg(case, plain):
    pyg_extension("pyg_lib")
    data, key = copy.copy(case.data), case.plain.get("time_attr")
    nodes, edges = storages(data)
    for kind, storage in edges.items():  # PyG's own sort is not stable
        sources, targets = storage.edge_index
        times = nodes[ends(kind)[0]].get(key) if key == "node_time" else storage.get(key)
        times = targets if times is None else times[sources] if key == "node_time" else times
        order = times.argsort(stable=True)
        storage.edge_number = order = order[targets[order].argsort(stable=True)]
        storage.edge_index = storage.edge_index[:, order]
        storage.update({name: storage[name][order] for name in EDGE_KEYS if name in storage})
    options = {name: value for name, value in case.plain.items() if name != "strict_time"}
    loader = (LinkNeighborLoader if case.links else NeighborLoader)(
        data, **options, subgraph_type=case.subgraph_type, is_sorted=True
    )
    ignore = ["num_own_inputs"]
    if case.subgraph_type == "bidirectional":  # of merged edges, PyG keeps any one
        ignore += "e_id", *EDGE_KEYS
    if not edges:  # PyG then counts no hops
        ignore.append("num_sampled_nodes")
    for batch in plain:
        theirs = fields(loader(rules.positions(case, batch)))
        if case.subgraph_type == "directional" and not all(
            is_sound(theirs, data, k) for k in edges
        ):
            continue  # pyg-lib gives garbage in about one case of 5,000
        for kind in (kind for kind in edges if (kind, "e_id") in theirs):
            theirs[kind, "e_id"] = theirs.pop((kind, "edge_number"))
        ours = rules.with_subgraph_type(case, batch)
        if case.hetero and case.subgraph_type == "induced":  # torch-sparse has its own order
            ours, theirs = (
                {name: ids.sort()[0] for name, ids in own.items() if name[1] in ("n_id", "e_id")}
                for own in (ours, theirs)
            )
        assert listed_fields(ours, ignore) == listed_fields(theirs, ignore)
