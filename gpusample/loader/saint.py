"""The loader of GraphSAINT's subgraphs, and the files that keep its norms."""

import dataclasses
import hashlib
import inspect
import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data

from gpusample.backends.select import Device
from gpusample.core import files
from gpusample.core.graph import Graph
from gpusample.core.limits import LARGEST_BATCH, check_limit
from gpusample.core.reporting import progress_bar
from gpusample.core.seeds import SeedList, WalkSeeds
from gpusample.engine import norms
from gpusample.engine.config import SamplerConfig, checksum
from gpusample.engine.engine import Engine
from gpusample.loader.base import Loader, LoaderPipeline
from gpusample.loader.neighbor import GPUNeighborLoader
from gpusample.loader.pipeline import Snapshot
from gpusample.pyg.config import Arguments, Transform
from gpusample.pyg.graph import GraphData, IndexedGraph, Structure
from gpusample.pyg.nodes import LoaderInputs
from gpusample.pyg.values import describe_value, whole_number
from gpusample.storage.attributes import Attribute
from gpusample.storage.sharing import derived
from gpusample.walks import check_one_type, read_outgoing

_NORMS = "node_norm", "edge_norm"
_MOST_STEPS = 2**31 - 1  # which is also as far as the counts go
# Assigning one of these would otherwise be ignored, or be read as the neighbor loader's.
_NEIGHBOR_OPTIONS = inspect.signature(GPUNeighborLoader).parameters.keys() - {
    *("sampler", "batch_sampler", "shuffle", "drop_last", "generator", "kwargs")
}


@dataclass(frozen=True, eq=False)
class _WalkInputs(LoaderInputs):
    """The steps of an epoch, with the options for estimating and saving the norms."""

    coverage: int = 0
    folder: Path | None = None
    log: bool = False


def _read_walk_inputs(given: Arguments, structure: Structure) -> _WalkInputs:
    roots = whole_number(given["batch_size"], "batch_size", 1)
    length = whole_number(given["walk_length"], "walk_length", 0)
    cause = f"batch_size={roots:,} with walk_length={length:,} lists"
    check_limit(roots * (length + 1), LARGEST_BATCH, cause, "nodes", "lower one of them")
    if not structure.shape.num_nodes[0]:
        raise ValueError("the graph has no nodes for walks to start from")
    if not isinstance(given["save_dir"], str | os.PathLike | None):
        raise TypeError(f"save_dir must be a path, not {describe_value(given['save_dir'])}")
    steps = whole_number(given["num_steps"], "num_steps", 1, _MOST_STEPS)
    return _WalkInputs(
        WalkSeeds(steps, (SeedList(0, None),), roots=roots, length=length),
        (),
        (),
        coverage=whole_number(given["sample_coverage"], "sample_coverage", 0, _MOST_STEPS),
        folder=None if given["save_dir"] is None else Path(given["save_dir"]).expanduser(),
        log=bool(given["log"]),
    )


def _find_norms(config: SamplerConfig, inputs: _WalkInputs) -> tuple[dict[str, Tensor], Graph]:
    """Return the norms by name, and the CSR that they were counted on, for an engine to share."""
    counting = Engine(norms.counting_config(config))
    return dict(zip(_NORMS, _norms(counting, config, inputs), strict=True)), counting.graph


def _norms(counting: Engine, config: SamplerConfig, inputs: _WalkInputs) -> list[Tensor]:
    """Return the norms that another loader has, or that were saved, or else new ones."""
    (rows,), seeds = counting.graph.relations, config.seeds
    assert rows.edge_ids is not None and isinstance(seeds, WalkSeeds)
    found = counting.fingerprint
    decisive = [
        found[name] for name in ("seed", "checksum of the graph, with its times and weights")
    ]
    decisive += checksum(rows.edge_ids[:: rows.stride]), seeds.roots, seeds.count
    digest = hashlib.sha256(repr(decisive).encode()).hexdigest()[:16]
    name = f"gpugraphsaintloader_{seeds.length}_{inputs.coverage}_{digest}.pt"
    path = inputs.folder / name if inputs.folder else None
    counts = (*config.shape.num_nodes, rows.num_edges)

    def make() -> Iterable[Tensor]:
        if path and path.exists():
            return _load(path, counts)
        if path:  # before the work, in case it cannot be made
            path.parent.mkdir(parents=True, exist_ok=True)
        label, total = "Compute GraphSAINT normalization", counts[0] * inputs.coverage
        with progress_bar(inputs.log, label, total, "") as bar:
            return norms.estimate(counting, seeds.count, inputs.coverage, bar.update)

    made = derived(name, [], make)
    if path and not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        files.save(tuple(made), path)
    return made


def _load(path: Path, counts: tuple[int, ...]) -> Iterable[Tensor]:
    damaged = ValueError(f"{path} is damaged: delete it, and the norms are computed again")
    try:
        found = torch.load(path, "cpu", weights_only=True)
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # an unpickler raises all kinds
        raise damaged from error
    shapes = [getattr(tensor, "shape", None) for tensor in found] if type(found) is tuple else None
    if shapes != [(count,) for count in counts]:
        raise damaged
    return found


class _WalkPipeline(LoaderPipeline):
    """A pipeline whose inputs are the steps of an epoch, and whose batches may have norms."""

    def __init__(self, arguments: dict[str, Any], names: Collection[str]) -> None:
        self._norms: tuple[LoaderInputs, dict[str, Tensor]] | None = None
        self._counted_graph: object = None  # keeps the CSR until the new engine has found it
        super().__init__(arguments, names)

    def update(
        self, changes: Mapping[str, Any] | None = None, refresh: bool = False, nodes: object = None
    ) -> Snapshot:
        if refresh or "data" in self.assigned:
            check_one_type(self.arguments["data"], "GPUGraphSAINTLoader")
        try:
            return super().update(changes, refresh, nodes)
        finally:
            self._counted_graph = None

    def read_config(self, given: Arguments, data: GraphData, structure: Structure) -> SamplerConfig:
        """Check the options. Walks and the induced step read the same CSR, which is by source."""
        options = given | {"subgraph_type": "induced", "weight_attr": None}
        (edges,) = read_outgoing(data, structure, given["weight_attr"])
        config = super().read_config(options, data, structure)
        return dataclasses.replace(config, edges=(edges,), edges_reversed=True)

    def read_inputs(
        self, given: Arguments, structure: Structure, config: SamplerConfig
    ) -> LoaderInputs:
        return _read_walk_inputs(given, structure)

    def add_attributes(
        self, config: SamplerConfig, inputs: LoaderInputs, data: GraphData
    ) -> SamplerConfig:
        assert isinstance(inputs, _WalkInputs)
        if not inputs.coverage:
            return config
        for key in _NORMS:
            if key in data:
                raise ValueError(f"data has a {key} already: delete it, or set sample_coverage=0")
        if not self._norms or self._norms[0] is not inputs:
            norms, self._counted_graph = _find_norms(config, inputs)
            self._norms = inputs, norms
        pairs = zip(config.attributes, self._norms[1].items(), strict=True)
        by_type = tuple(own | {key: Attribute.of(key, value)} for own, (key, value) in pairs)
        return dataclasses.replace(config, attributes=by_type)


class GPUGraphSAINTLoader(Loader):
    """PyG's `GraphSAINTRandomWalkSampler`, on the device, with no workers and no torch-sparse.

    A batch is the subgraph on the nodes of `batch_size` walks from uniformly drawn roots. Its nodes
    come in order of id, and its edges by source and then target.

        loader = GPUGraphSAINTLoader(data, 6000, walk_length=2, num_steps=5, sample_coverage=100)
        for batch in loader:
            losses = F.cross_entropy(model(batch.x, batch.edge_index), batch.y, reduction="none")
            loss = (losses * batch.node_norm)[batch.train_mask].sum()

    A batch is a `Data` with its own rows of the graph's attributes, and:

        n_id: The graph's id of each node.
        edge_index: The edges between those nodes, as positions in `n_id`.
        e_id: The column of the graph's `edge_index` that each edge comes from.
        node_norm, edge_norm: With `sample_coverage`, the weights that remove the sampler's bias.

    Args:
        data: A `Data`, or a prepared graph of one.
        batch_size: The number of walks in a batch.
        walk_length: The number of steps in a walk.
        num_steps: The number of batches in an epoch, which `shard` divides among the ranks.
        sample_coverage: If positive, batches have `node_norm` and `edge_norm`, estimated from
            subgraphs that together have this many times the graph's nodes.
        save_dir: A folder that keeps the norms for later runs with the same graph and arguments.
        log: Show a bar while the norms are estimated.
        weight_attr: The name of the edges' weights, by which walks then choose.
        transform: A function that each finished batch goes through.
        generator: The generator that seeds each epoch if `seed` is None.
        device: Where sampling runs and batches land. None is the GPU that `data` is on, else the
            current GPU, else the CPU. "auto" is the GPU with most free memory.
        seed: Makes each batch a function of the seed, the epoch and the batch's number. With None,
            each epoch draws from `generator`, or else from torch's generator.
        prefetch: How many batches are made ahead. 0 turns that off, and None chooses.
        edge_ids: False leaves out `e_id`, which halves the graph's memory unless an edge attribute
            needs the ids.
        progress: Show a bar during set-up. None shows it on a terminal, after a second of work.
        memory_budget: The most device memory to use, in bytes or like "8GiB".
        pad: True, or a dict of sizes, gives every batch the same shapes.
        shard: True splits the batches over the ranks of `torch.distributed`. `(rank, world_size)`
            does so without a process group.
        defer: The names of node attributes that are gathered only if something reads them. `trim`
            can read them straight from the graph.
        host_ids: True puts `n_id` and `e_id` on the host, as PyG does, or name one of them.
        **kwargs: The options of torch's workers, such as `num_workers`, which have no effect.
    """

    _pipeline_type = _WalkPipeline

    def __init__(
        self,
        data: Data | IndexedGraph,
        batch_size: int,
        walk_length: int,
        num_steps: int = 1,
        sample_coverage: int = 0,
        save_dir: str | os.PathLike[str] | None = None,
        log: bool = True,
        *,
        weight_attr: str | None = None,
        transform: Transform | None = None,
        generator: torch.Generator | None = None,
        device: Device = None,
        seed: int | None = None,
        prefetch: int | None = None,
        edge_ids: bool = True,
        progress: bool | None = None,
        memory_budget: int | str | None = None,
        pad: bool | Mapping[str, object] = False,
        shard: bool | tuple[int, int] = False,
        defer: str | Collection[str] | None = None,
        host_ids: bool | str | Collection[str] = False,
        **kwargs: object,
    ) -> None:
        given = locals().items()
        arguments = {k: v for k, v in given if k not in ("self", "generator", "kwargs")}
        if kwargs.get("batch_sampler") is not None:
            raise TypeError(
                "GPUGraphSAINTLoader takes no batch_sampler, since it draws its own roots: set "
                "batch_size and num_steps"
            )
        self._open(arguments, kwargs | {"generator": generator})

    _constructor = __init__

    def __setattr__(self, name: str, value: Any) -> None:
        is_open = hasattr(self, "_pipeline")
        if is_open and name in _NEIGHBOR_OPTIONS and name not in self._pipeline.names:
            raise AttributeError(f"GPUGraphSAINTLoader has no argument {name!r}")
        super().__setattr__(name, value)

    @property
    def node_norm(self) -> Tensor:
        """The norm of each node of the graph, on the host."""
        return self._norm(0, "node_norm")

    @property
    def edge_norm(self) -> Tensor:
        """The norm of each edge of the graph, on the host."""
        return self._norm(1, "edge_norm")

    def _norm(self, type_index: int, key: str) -> Tensor:
        attributes = self._pipeline.current().engine.config.attributes[type_index]
        if not self._pipeline.arguments["sample_coverage"]:
            raise AttributeError(f"the loader has no {key}, since sample_coverage is 0")
        return attributes[key].value
