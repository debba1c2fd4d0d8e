"""The loaders whose batches are recorded. Add cases freely, and never change one."""

import dataclasses
import itertools
from collections.abc import Callable
from functools import partial

import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SubsetRandomSampler
from torch_geometric.data import HeteroData
from torch_geometric.sampler import NegativeSampling

import gpusample
from released import graphs
from released.graphs import CITES, HOSTED, HOSTS, WRITES, WRITTEN, floats, integers

SEEDS = [7, 0, 19, 1, 3, 7, 12, 18, 5, 2, 11]  # both hubs, and a repeat
COUNT = len(SEEDS)


def epochs(count):
    return lambda loader: [batch for _ in range(count) for batch in loader]


def generator(seed=11):
    return torch.Generator().manual_seed(seed)


@dataclasses.dataclass
class Case:
    """An option that is a `partial` is called for each loader, since it has state of its own."""

    graph: Callable
    options: dict
    links: bool = False
    link_type: tuple | None = None
    use: Callable = list
    prepare: dict | None = None

    def loader(self, device, folder=None):
        data = self.graph()
        options = {"num_neighbors": [3, 2], "batch_size": 4, "seed": 5, "device": device}
        if self.links:
            store = data[self.link_type] if self.link_type else data
            pairs = store.edge_index[:, 2 : 2 + 3 * COUNT : 3].clone()
            options["edge_label_index"] = (self.link_type, pairs) if self.link_type else pairs
        else:
            nodes = torch.tensor(SEEDS)
            options["input_nodes"] = ("paper", nodes) if isinstance(data, HeteroData) else nodes
        for name, value in self.options.items():
            options[name] = value() if isinstance(value, partial) else value
        if "batch_sampler" in options:
            del options["batch_size"]
        if self.links and "time_attr" in options:
            options["edge_label_time"] = options.pop("input_time", TIMES)
        if self.prepare is not None:
            data = gpusample.prepare(data, folder, **self.prepare)
        kind = gpusample.GPULinkNeighborLoader if self.links else gpusample.GPUNeighborLoader
        return kind(data, **options)

    def batches(self, device, folder):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(3)
            return self.use(self.loader(device, folder))


TIMES = integers(50, 28, COUNT) + 2
NODE_TIME = {"time_attr": "time"}
EDGE_TIME = {"time_attr": "edge_time", "input_time": TIMES}
LAST = {"temporal_strategy": "last"}
WEIGHTS = {"weight_attr": "edge_weight"}
INDUCED = {"subgraph_type": "induced"}
BIDIRECTIONAL = {"subgraph_type": "bidirectional"}
DISJOINT = {"disjoint": True}
REPLACE = {"replace": True}
WIDE = {"num_neighbors": [70]}
PAD = {"pad": True}
NO_IDS = {"edge_ids": False}
SHUFFLE = {"shuffle": True}
BINARY = {"neg_sampling": "binary"}
TRIPLET = {"neg_sampling": NegativeSampling("triplet", 2)}
TARGET = {"exclude_edges": "target", "num_neighbors": [-1]}
REVERSE = {"exclude_edges": "target_and_reverse", "num_neighbors": [-1]}

SAMPLING = {
    "plain": {},
    "all neighbors": {"num_neighbors": [-1, 2]},
    "a hop of none": {"num_neighbors": [2, 0, 2]},
    "no hops": {"num_neighbors": []},
    "three hops": {"num_neighbors": [15, 10, 5]},
    "fanout 40": {"num_neighbors": [40]},
    "fanout 70": WIDE,
    "replace": REPLACE,
    "replace, fanouts 70 and -1": REPLACE | {"num_neighbors": [70, -1]},
    "disjoint": DISJOINT,
    "induced": INDUCED,
    "induced, disjoint": INDUCED | DISJOINT,
    "induced, edge time": INDUCED | EDGE_TIME,
    "bidirectional": BIDIRECTIONAL,
    "bidirectional, disjoint, replace": BIDIRECTIONAL | DISJOINT | REPLACE,
    "node time": NODE_TIME,
    "node time, given, last": NODE_TIME | LAST | {"input_time": TIMES},
    "node time, window, replace": NODE_TIME | REPLACE | {"time_window": 8},
    "edge time": EDGE_TIME,
    "edge time, fanout 70": EDGE_TIME | WIDE,
    "edge time, last, window": EDGE_TIME | LAST | {"time_window": 8},
    "weights": WEIGHTS,
    "weights, replace": WEIGHTS | REPLACE,
    "weights, fanout 70": WEIGHTS | WIDE,
    "weights, edge time": WEIGHTS | EDGE_TIME,
    "pad": PAD,
    "pad, disjoint, induced": PAD | DISJOINT | INDUCED,
    "pad, bidirectional": PAD | BIDIRECTIONAL,
    "no edge ids": NO_IDS,
    "shard": {"shard": (2, 3), "batch_size": 3} | SHUFFLE,
    "input_id": {"input_id": torch.arange(COUNT) * 3 + 100},
}

LINKS = {
    "plain": {},
    "labels": {"edge_label": floats(51, COUNT, 2)},
    "binary": BINARY,
    "binary, labels from 0": BINARY | {"edge_label": torch.arange(COUNT) % 3},
    "binary, fractional, disjoint": DISJOINT | {"neg_sampling_ratio": 1.3},
    "binary, node time": BINARY | NODE_TIME,
    "binary, edge time, last": BINARY | EDGE_TIME | LAST,
    "binary, weights, replace": BINARY | WEIGHTS | REPLACE,
    "binary, induced": BINARY | INDUCED,
    "binary, pad": BINARY | PAD,
    "binary, shard": BINARY | SHUFFLE | {"shard": (1, 2)},
    "triplet": {"neg_sampling": "triplet"},
    "triplet, disjoint": TRIPLET | DISJOINT,
    "triplet, node time": TRIPLET | NODE_TIME,
    "triplet, pad": TRIPLET | PAD,
    "exclude target": TARGET,
    "exclude reverse, binary": REVERSE | BINARY,
    "exclude target, bidirectional": TARGET | BIDIRECTIONAL,
    "exclude reverse, induced, no edge ids": REVERSE | INDUCED | NO_IDS,
    "exclude reverse, disjoint, drawn": REVERSE | DISJOINT | {"num_neighbors": [4, 2]},
}

UNEVEN = [[4, 2], [9], [0, 1, 3, 10, 8, 8]]
ORDERS = {
    "in order": {},
    "shuffle by seed": SHUFFLE,
    "shuffle by a negative seed": SHUFFLE | {"seed": -(2**40)},
    "shuffle by generator": SHUFFLE | {"seed": None, "generator": partial(generator)},
    "shuffle by generator, with a seed": SHUFFLE | {"generator": partial(generator)},
    "shuffle by torch's seed": SHUFFLE | {"seed": None},
    "draws by torch's seed": {"seed": None},
    "drop_last": SHUFFLE | {"drop_last": True},
    "no prefetch": SHUFFLE | {"prefetch": 0},
    "shard in order": {"shard": (0, 2)},
    "shard, drop_last, no seed": SHUFFLE | {"shard": (1, 2), "drop_last": True, "seed": None},
    "list as sampler": {"sampler": [9, 3, 3, 0, 10, 1]},
    "random sampler": {
        "sampler": partial(lambda: RandomSampler(range(COUNT), generator=generator()))
    },
    "subset sampler": {"sampler": partial(SubsetRandomSampler, [1, 2, 3, 5, 8])},
    "distributed sampler": {"sampler": partial(DistributedSampler, range(COUNT), 2, 1, seed=4)},
    "batch sampler": {"batch_sampler": partial(BatchSampler, range(COUNT), 5, True)},
    "uneven batch sampler": {"batch_sampler": UNEVEN},
}


def _calls(loader):
    return [loader([3, 1]), loader([3, 1]), *loader, loader(torch.tensor([10, 0, 4, 5, 6]))]


def _numbered_epochs(loader):
    loader.set_epoch(7)
    return epochs(2)(loader)


def _abandoned_epoch(loader):
    return [next(iter(loader)), *loader]


def _new_fanouts(loader):
    first = list(loader)
    loader.num_neighbors = [1, 4]
    return [*first, *loader]


def _new_attribute(loader):
    first = list(loader)
    loader.data.x = loader.data.x + 1
    return [*first, *loader]


def _first_three(loader):
    return list(itertools.islice(loader, 3))


def _reverse_edges(out):
    def flipped(value):
        return {k: v.flip(0) for k, v in value.items()} if type(value) is dict else value.flip(0)

    out.row, out.col, out.edge = flipped(out.row), flipped(out.col), flipped(out.edge)
    return out


def _double_x(batch):
    batch.x = batch.x * 2
    return batch


def _capacities(nodes, edges):
    return {"pad": {"num_sampled_nodes": nodes, "num_sampled_edges": edges}}


def _cases():
    plain, typed = graphs.plain, graphs.typed
    for title, graph, kind in (("", plain, None), ("typed ", typed, WRITES)):
        nodes, links = partial(Case, graph), partial(Case, graph, links=True, link_type=kind)
        for name, options in SAMPLING.items():
            yield f"{title}nodes: {name}", nodes(options)
        for name, options in LINKS.items():
            yield f"{title}links: {name}", links(options)
        sizes = (graphs.AUTHORS, graphs.PAPERS) if kind else (graphs.NODES,) * 2
        weights = floats(52, sizes[0]), floats(53, sizes[1])
        for mode in ("binary", "triplet"):
            weighted = {"neg_sampling": NegativeSampling(mode, 2, *weights)}
            yield f"{title}links: weighted {mode}", links(weighted)
            yield f"{title}links: weighted {mode}, node time", links(weighted | NODE_TIME)
        for task, case, extra in (("nodes", nodes, {}), ("links", links, BINARY)):
            name = f"{title}{task}"
            yield f"{name}: calls", case(extra, use=_calls)
            yield f"{name}: rewritten", case(extra | {"transform_sampler_output": _reverse_edges})
            yield f"{name}: prepared", case(extra | SHUFFLE, prepare={})
            narrow = dataclasses.replace(case(extra), graph=lambda g=graph: graphs.int32(g()))
            yield f"{name}: int32", narrow
        yield f"{title}nodes: prepared, weights, time", nodes(WEIGHTS | EDGE_TIME, prepare={})
        yield f"{title}nodes: prepared, undirected", nodes({}, prepare={"undirected": True})
        yield f"{title}nodes: prepared, limited", nodes(NO_IDS, prepare={"limit_nodes": 30})
        bare = partial(Case, lambda g=graph: graphs.without_edge_attributes(g()))
        yield f"{title}nodes: no edge attributes", bare({})
        yield f"{title}nodes: no edge attributes or ids", bare(NO_IDS)
        yield f"{title}nodes: no edge attributes or ids, pad", bare(NO_IDS | PAD)
        inputs = {"input_nodes": ("paper", torch.tensor(SEEDS))} if kind else {}
        yield f"{title}nodes: stores", Case(lambda g=graph: graphs.store_pair(g()), inputs)

    for name, options in ORDERS.items():
        yield f"order: {name}", Case(plain, options, use=epochs(2))
    for name in ("shuffle by generator", "shuffle by torch's seed", "uneven batch sampler"):
        yield f"order of links: {name}", Case(plain, ORDERS[name] | BINARY, True, use=epochs(2))
    yield "order: set_epoch", Case(plain, SHUFFLE, use=_numbered_epochs)
    distributed = ORDERS["distributed sampler"]
    yield "order: set_epoch, distributed", Case(plain, distributed, use=_numbered_epochs)
    yield "order: abandoned epoch", Case(plain, SHUFFLE, use=_abandoned_epoch)
    yield "order: calls by torch's seed", Case(plain, {"seed": None}, use=_calls)
    unsized = {"sampler": partial(iter, range(COUNT))}
    yield "order: sampler without a length", Case(plain, unsized, use=_first_three)
    many = {"input_nodes": None, "batch_size": 3, "num_neighbors": [2]}
    yield "order: forty batches", Case(plain, many | SHUFFLE)

    yield "nodes: new fanouts", Case(plain, {}, use=_new_fanouts)
    yield "nodes: new attribute", Case(plain, {}, use=_new_attribute)
    yield "nodes: transform", Case(plain, {"transform": _double_x})
    yield "nodes: mask", Case(plain, {"input_nodes": torch.arange(graphs.NODES) % 17 == 0})
    yield "nodes: all at once", Case(plain, {"input_nodes": None, "batch_size": 200})
    yield "nodes: capacities", Case(plain, _capacities([6, 16, 30], [12, 24]))
    yield "nodes: capacities outgrown", Case(plain, _capacities([5, 6, 8], [6, 8]))
    yield "nodes: int32, pad, time", Case(lambda: graphs.int32(plain()), PAD | NODE_TIME)
    yield "links: all edges", Case(plain, {"edge_label_index": None, "batch_size": 400}, True)

    by_type = {CITES: [2, -1], WRITES: [70, 0], WRITTEN: [0, 3], HOSTS: [1, 1], HOSTED: [0, 2]}
    yield "typed nodes: fanouts by type", Case(typed, {"num_neighbors": by_type})
    yield "typed nodes: a whole type", Case(typed, {"input_nodes": "venue"})
    nodes = {name: [8, 16, 40] for name in ("paper", "author", "venue")}
    yield "typed nodes: capacities", Case(typed, _capacities(nodes, {k: [12, 40] for k in by_type}))
    for name in ("binary", "triplet, disjoint", "exclude reverse, binary"):
        yield f"links within a type: {name}", Case(typed, LINKS[name], True, CITES)
    yield "links without a twin: exclude reverse", Case(typed, REVERSE, True, HOSTS)

    layouts = {"coo": torch.sparse_coo, "csr": torch.sparse_csr, "csc": torch.sparse_csc}
    for name, layout in layouts.items():
        yield f"data: adj_t as {name}", Case(partial(graphs.adjacency, layout), {})
    yield "data: adj", Case(partial(graphs.adjacency, torch.sparse_coo, "adj"), {})
    for name in ("coo", "csr"):
        yield f"data: {name} attribute", Case(partial(graphs.sparse_attribute, layouts[name]), {})
    yield "data: EdgeIndex", Case(graphs.edge_index_class, {})
    yield "data: lists", Case(graphs.lists, {})
    for name, graph in (("dense", graphs.dense_attributes), ("moved axes", graphs.moved_axes)):
        yield f"data: {name}", Case(graph, {})
        yield f"data: {name}, pad", Case(graph, PAD)
        yield f"data: {name}, prepared", Case(graph, {}, prepare={})


CASES = dict(_cases())
