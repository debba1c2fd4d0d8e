"""The graphs. Large ones are kept as .npy files, so that each process reads the same bytes."""

import hashlib
import inspect
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData

from benchmarks.options import SMALLEST_SCALE, Options
from benchmarks.workload import Workload
from gpusample import datasets
from gpusample.datasets._dataset import add_reverse_relations

FANOUTS, BATCH_SIZE = [15, 10, 5], 1024
ARRAYS = ("edge_index", "x", "y")
_MAG_NODES = {"paper": 736_389, "author": 1_134_649, "institution": 8_740, "field": 59_965}
_MAG_EDGES = {
    ("author", "affiliated_with", "institution"): 1_043_998,
    ("author", "writes", "paper"): 7_145_660,
    ("paper", "cites", "paper"): 5_416_271,
    ("paper", "has_topic", "field"): 7_505_078,
}
_MAG_SEEDS = 629_571


def products_folder(options: Options) -> Path:
    """ogbn-products if it is on disk or may be downloaded, else its twin."""
    if options.download or (options.scale == 1 and any(options.root.glob("ogbn_products*/raw"))):
        return _cached(
            options.root / "benchmarks" / "ogbn-products",
            lambda: datasets.ogb("ogbn-products", options.root, download=options.download),
        )
    return twin_folder(options)


def twin_folder(options: Options, share: float = 1.0) -> Path:
    scale = max(SMALLEST_SCALE, options.scale * share)
    recipe = inspect.getsource(inspect.getmodule(datasets.products_twin)) + np.__version__  # type: ignore[arg-type]
    name = f"twin-{scale:g}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"
    return _cached(options.root / "benchmarks" / name, lambda: datasets.products_twin(scale))


def _cached(folder: Path, make: Callable[[], datasets.Dataset]) -> Path:
    if folder.exists():
        return folder
    dataset = make()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        partial = Path(scratch, folder.name)
        partial.mkdir()
        for key in ARRAYS:
            np.save(partial / f"{key}.npy", dataset.data[key].contiguous().numpy())
        np.save(partial / "train_idx.npy", dataset.train_idx.numpy())
        name = dataset.name.replace("products-twin", "synthetic twin of ogbn-products")
        (partial / "name.json").write_text(json.dumps(name.replace(":", " at scale ")))
        try:
            partial.rename(folder)
        except OSError:
            if not folder.exists():  # else another run was quicker
                raise
    return folder


def products(folder: Path) -> Workload:
    """The main workload, read into RAM."""
    edge_index, x, y, seeds = (
        torch.from_numpy(np.load(folder / f"{key}.npy")) for key in (*ARRAYS, "train_idx")
    )
    name = json.loads((folder / "name.json").read_text())
    return Workload(name, Data(x=x, edge_index=edge_index, y=y), FANOUTS, seeds, BATCH_SIZE)


def small(options: Options) -> Workload:
    """Batches so small that Python's overhead decides."""
    nodes = options.scaled(3000)
    data = datasets.synthetic(nodes, 10 * nodes, 16).data
    return Workload("synthetic graph, 16 features", data, [10, 10], torch.arange(nodes), 32)


def mag(options: Options) -> Workload:
    """ogbn-mag's types and sizes, with reverse relations, and the fanouts of PyG's example."""
    data = hetero(
        {kind: options.scaled(count) for kind, count in _MAG_NODES.items()},
        {kind: options.scaled(count) for kind, count in _MAG_EDGES.items()},
    )
    papers, generator = data["paper"].num_nodes, torch.Generator().manual_seed(0)
    data["paper"].x = torch.randn(papers, 128, generator=generator)
    data["paper"].y = torch.randint(349, (papers,), generator=generator)
    seeds = torch.randperm(papers, generator=generator)[: options.scaled(_MAG_SEEDS)]
    name = "synthetic graph of ogbn-mag's shape"
    return Workload(name, data, [10, 10], seeds, BATCH_SIZE, "paper")


def hetero(nodes: dict[str, int], edges: dict[tuple[str, str, str], int]) -> HeteroData:
    """A graph with log-normal degrees, and the reverse of each relation."""
    rng, data = np.random.default_rng(0), HeteroData()

    def ends(kind: str, count: int) -> np.ndarray:
        weights = rng.lognormal(0, 1.25, nodes[kind])
        degrees = rng.multinomial(count, weights / weights.sum())
        return rng.permutation(np.repeat(np.arange(nodes[kind]), degrees))

    for kind, count in nodes.items():
        data[kind].num_nodes = count
    for (source, relation, target), count in edges.items():
        pairs = np.stack([ends(source, count), ends(target, count)])
        data[source, relation, target].edge_index = torch.from_numpy(pairs)
    add_reverse_relations(data)
    return data
