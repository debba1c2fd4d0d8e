"""What release 0.2.0 gave and stored. Add to it freely, and never change an entry."""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE
from torch_geometric.sampler import EdgeSamplerInput, NegativeSampling, NodeSamplerInput

import gpusample
from released import cases, graphs, stored
from released.cases import BINARY, COUNT, EDGE_TIME, NODE_TIME, SEEDS, SHUFFLE, TIMES, Case
from released.graphs import CITES, WRITES, floats, integers

PREFIX = "0.2.0 "  # of the name of each record
FOLDER = stored.HERE / "0.2.0"
LABOR, TRUE = {"strategy": "labor"}, {"true_negatives": True}
SEVERAL = {"input_nodes": {"author": torch.tensor([3, 1, 3]), "paper": torch.tensor(SEEDS)}}


@dataclasses.dataclass
class Saint:
    options: dict
    graph: Callable = graphs.plain

    def loader(self, device, folder=None):
        options = {"num_steps": 4, "seed": 5, "log": False, "device": device} | self.options
        return gpusample.GPUGraphSAINTLoader(self.graph(), 6, 2, **options)

    def batches(self, device, folder):
        return cases.epochs(2)(self.loader(device))


@dataclasses.dataclass
class Sampler:
    graph: Callable
    options: dict
    use: Callable

    def loader(self, device):
        return gpusample.GPUNeighborSampler(
            self.graph(), [3, 2], seed=5, device=device, **self.options
        )

    def batches(self, device, folder):
        return self.use(self.loader(device))


@dataclasses.dataclass
class Walks:
    options: dict

    def batches(self, device, folder):
        walks = gpusample.random_walk(
            graphs.plain(), SEEDS, 7, seed=5, device=device, **self.options
        )
        return [Data(n_id=walks)]


def requests(sampler):
    """Two draw from the sampler's own seed, and one from the request's."""
    nodes = SEEDS if isinstance(sampler.data, Data) else ("paper", SEEDS)
    time = TIMES if sampler.time_attr else None
    return [
        sampler.sample(nodes, time),
        sampler.sample(nodes, time),
        sampler.sample(nodes, time, 9),
    ]


def _pygs_calls(sampler):
    links = sampler.data.edge_index[:, :COUNT]
    outputs = (
        sampler.sample_from_nodes(NodeSamplerInput(None, torch.tensor(SEEDS))),
        sampler.sample_from_edges(EdgeSamplerInput(None, *links), NegativeSampling("binary")),
    )
    fields = ({"n_id": o.node, "row": o.row, "col": o.col, "e_id": o.edge} for o in outputs)
    return [Data(**own).to(sampler.device) for own in fields]


def _after_growing(loader):
    first, data = list(loader), loader.data
    data.edge_index = torch.cat([data.edge_index, torch.tensor([[5, 6], [7, 7]])], 1)
    for key in ("edge_attr", "edge_weight", "edge_time"):
        data[key] = torch.cat([data[key], data[key][:2]])
    loader.refresh()
    return [*first, *loader]


def _cases():
    for title, graph, kind in (("", graphs.plain, None), ("typed ", graphs.typed, WRITES)):
        nodes, links = partial(Case, graph), partial(Case, graph, links=True, link_type=kind)
        yield f"{title}nodes: labor", nodes(LABOR)
        yield (
            f"{title}nodes: labor, fanout 40, pad",
            nodes(LABOR | cases.PAD | {"num_neighbors": [40]}),
        )
        yield f"{title}nodes: defer", nodes({"defer": "x"})
        yield f"{title}nodes: time order", nodes(EDGE_TIME, prepare={"time_attr": "edge_time"})
        yield f"{title}links: labor", links(LABOR | BINARY)
        yield f"{title}links: true negatives", links(BINARY | TRUE)
        yield f"{title}links: true triplets, node time", links(cases.TRIPLET | TRUE | NODE_TIME)
        for name, options in (
            ("plain", {}),
            ("time", {"time_attr": "edge_time"}),
            ("labor", LABOR),
        ):
            yield f"{title}sampler: {name}", Sampler(graph, options, requests)
    yield "nodes: refresh", Case(graphs.plain, EDGE_TIME, use=_after_growing)
    yield "typed nodes: several types", Case(graphs.typed, SEVERAL | SHUFFLE)
    yield (
        "typed nodes: several types, time, pad",
        Case(graphs.typed, SEVERAL | NODE_TIME | cases.PAD),
    )
    yield "links within a type: true negatives", Case(graphs.typed, BINARY | TRUE, True, CITES)
    yield "sampler: backward", Sampler(graphs.plain, {"sample_direction": "backward"}, requests)
    yield "sampler: PyG's calls", Sampler(graphs.plain, {"exclude_edges": "target"}, _pygs_calls)
    yield "walks: plain", Walks({})
    yield "walks: weights", Walks(cases.WEIGHTS)
    yield "walks: biased", Walks({"p": 4, "q": 0.25})
    yield "walks: biased, weights", Walks({"p": 0.5, "q": 2} | cases.WEIGHTS)
    for name, options in (("plain", {}), ("weights", cases.WEIGHTS), ("pad", cases.PAD)):
        yield f"graphsaint: {name}", Saint(options)
    yield "graphsaint: norms, shard", Saint({"sample_coverage": 3, "shard": (1, 2)})


plain, typed = stored.plain, stored.typed
_RESUMED = {
    "seed": Case(plain, SHUFFLE),
    "sampler": Case(plain, cases.ORDERS["distributed sampler"]),
    "generator": Case(plain, cases.ORDERS["shuffle by generator"]),
    "labor": Case(plain, SHUFFLE | LABOR | {"defer": "x"}),
    "times": Case(plain, EDGE_TIME | cases.LAST | {"time_window": 9}),
    "several_types": Case(typed, SHUFFLE | SEVERAL),
    "true_negatives": Case(plain, SHUFFLE | BINARY | TRUE, True),
    "typed_links": Case(typed, SHUFFLE | cases.TRIPLET | NODE_TIME, True, WRITES),
    "graphsaint": Saint({"sample_coverage": 2}, plain),
}


def _pending(name):
    loader = _RESUMED[name].loader(None)
    loader.load_state_dict(stored.interrupted(_RESUMED[name], 1)[0].state_dict())
    return loader


def _trimmed():
    """Its weights are small multiples of 1/8, so that sums in any order are exact."""
    model = GraphSAGE(3, 4, 2, aggr="sum")
    for salt, weight in enumerate(model.parameters()):
        weight.data = floats(70 + salt, *weight.shape) - 0.5
    return gpusample.trim(model)


def following(thing, first=None):
    """What a stored thing must give next."""
    if isinstance(thing, gpusample.GPUNeighborSampler):
        return requests(thing)
    if isinstance(thing, torch.nn.Module):
        loader = _RESUMED["seed"].loader(None)
        return [Data(n_id=b.n_id, out=thing.to(loader.device)(b).detach() + 0.0) for b in loader]
    return stored.following(thing, first)


def _named(entries):
    return {PREFIX + name: entry for name, entry in entries}


CASES = _named(_cases())
STATES = _named((name, (case, 1)) for name, case in _RESUMED.items())
PICKLES = _named(
    {
        **{name: partial(case.loader, None) for name, case in _RESUMED.items()},
        **{f"pending_{name}": partial(_pending, name) for name in ("true_negatives", "graphsaint")},
        "neighbor_sampler": partial(Sampler(plain, {}, requests).loader, None),
        "timed_sampler": partial(Sampler(typed, {"time_attr": "edge_time"}, requests).loader, None),
        "sampler_of_a_loader": lambda: _RESUMED["labor"].loader(None).node_sampler,
        "trim": _trimmed,
    }.items()
)


def with_saved_norms(device, folder):
    return Saint({"sample_coverage": 3, "save_dir": folder}, plain).loader(device)


def framed():
    """A graph with each kind of a TensorFrame's block, which makes a folder of version 2."""
    import torch_frame
    from torch_frame.data import MultiEmbeddingTensor, MultiNestedTensor

    data, rows = plain(), 24
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), integers(80, 3, rows).cumsum(0)])
    tags = MultiNestedTensor(rows, 1, integers(81, 9, int(offsets[-1])), offsets)
    blocks = {
        torch_frame.numerical: floats(82, rows, 1),
        torch_frame.embedding: MultiEmbeddingTensor.from_tensor_list([floats(83, rows, 3)]),
        torch_frame.multicategorical: tags,
        torch_frame.text_tokenized: {"ids": tags},
    }
    data.tf = torch_frame.TensorFrame(blocks, {kind: [kind.value] for kind in blocks}, y=data.y)
    return data


def labelled(folder):
    """Writes a graph for `gpusample train`, and returns the file."""
    data = plain()
    np.savez(folder / "graph.npz", x=data.x, y=data.y, edge_index=data.edge_index)
    return folder / "graph.npz"


MODELS = {"features": [], "embeddings": ["--embed"]}  # with their options for `gpusample train`


def scores_of(name, device="cpu"):
    """Loads a saved model as the manual of 0.2.0 says, and scores the graph."""
    from gpusample.cli.model import Classifier

    saved = torch.load(FOLDER / f"model_{name}.pt")
    model = Classifier(**saved["options"])
    model.load_state_dict(saved["weights"])
    data = plain()
    data = Data(x=data.x, edge_index=data.edge_index)
    return gpusample.inference(model.to(device), data, progress=False).cpu()
