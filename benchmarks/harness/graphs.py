"""The graphs that benchmarks run on.

Large ones are kept as .npy files, so that each process reads the same bytes.
"""

import hashlib
import inspect
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import filelock
import numpy as np
import torch
from torch_geometric.data import Data, HeteroData

from benchmarks.harness.options import SMALLEST_SCALE, Options
from benchmarks.harness.workload import Workload
from gpusample import datasets
from gpusample.io.reverses import add_reverse_edges

PRODUCTS = "ogbn-products"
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


def has_products(options: Options) -> bool:
    """Return whether the real ogbn-products is on disk or may be downloaded. It cannot shrink."""
    return options.download or (options.scale == 1 and any(options.root.glob("ogbn_products*/raw")))


def read_products(options: Options) -> datasets.Dataset:
    return datasets.ogb(PRODUCTS, options.root, download=options.download)


def products_folder(options: Options) -> Path:
    """Return the folder of ogbn-products' arrays if they can be had, and else of its twin's."""
    if has_products(options):
        return _cached(options.root / "benchmarks" / PRODUCTS, lambda: read_products(options))
    return twin_folder(options)


def twin_folder(options: Options, share: float = 1.0) -> Path:
    """Return the folder of the products twin's arrays, at `share` of the run's scale."""
    scale = max(SMALLEST_SCALE, options.scale * share)
    recipe = inspect.getsource(inspect.getmodule(datasets.products_twin)) + np.__version__  # type: ignore[arg-type]
    name = f"twin-{scale:g}-{hashlib.sha256(recipe.encode()).hexdigest()[:8]}"
    return _cached(options.root / "benchmarks" / name, lambda: datasets.products_twin(scale))


def _cached(folder: Path, make: Callable[[], datasets.Dataset]) -> Path:
    """Return `folder`, after saving the dataset from `make` there if it does not exist.

    Of several processes that want the same graph, one makes it while the others wait.
    """
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_name(f".{folder.name}.lock")):
            if not folder.exists():
                _save(make(), folder)
    return folder


def _save(dataset: datasets.Dataset, folder: Path) -> None:
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        partial = Path(scratch, folder.name)
        partial.mkdir()
        for key in ARRAYS:
            np.save(partial / f"{key}.npy", dataset.data[key].contiguous().numpy())
        np.save(partial / "train_idx.npy", dataset.train_idx.numpy())
        name = dataset.name.replace("products-twin", "synthetic twin of ogbn-products")
        (partial / "name.json").write_text(json.dumps(name.replace(":", " at scale ")))
        partial.rename(folder)


def products(folder: Path) -> Workload:
    """Read the main workload, ogbn-products or its twin, from a folder into RAM."""
    edge_index, x, y, seeds = (
        torch.from_numpy(np.load(folder / f"{key}.npy")) for key in (*ARRAYS, "train_idx")
    )
    name = json.loads((folder / "name.json").read_text())
    return Workload(name, Data(x=x, edge_index=edge_index, y=y), FANOUTS, seeds, BATCH_SIZE)


def small(options: Options) -> Workload:
    """Return a workload whose batches are so small that Python's overhead decides."""
    nodes = options.scaled(3000)
    data = datasets.synthetic(nodes, 10 * nodes, 16).data
    return Workload("synthetic graph, 16 features", data, [10, 10], torch.arange(nodes), 32)


def mag(options: Options) -> Workload:
    """Return a workload of ogbn-mag's shape, with reverse edges and PyG's example's fanouts."""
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


def mag_with_features(options: Options) -> Workload:
    """Return the ogbn-mag workload with features for every node type, as a model needs."""
    workload = mag(options)
    for nodes in workload.data.node_stores:
        if "x" not in nodes:
            nodes.x = torch.randn(nodes.num_nodes, workload.data["paper"].x.size(1))
    return workload


def hetero(nodes: dict[str, int], edges: dict[tuple[str, str, str], int]) -> HeteroData:
    """Return a heterogeneous graph with log-normal degrees and the reverse of each edge type."""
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
    add_reverse_edges(data)
    return data


def read_npz(path: Path) -> datasets.Dataset:
    """Read a real graph from an .npz file. A heterogeneous one gets reverse edge types."""
    dataset = datasets.npz(path)
    return datasets.npz(path, reverse_relations=True) if dataset.target_type else dataset


def labelled_workload(dataset: datasets.Dataset, fanouts: list[int], batch_size: int) -> Workload:
    """Return a workload over a dataset's training nodes, with only what the model reads.

    A node type without features gets a constant one.
    """
    graph, target = dataset.data, dataset.target_type
    seeds = graph[target] if target else graph
    splits = dataset.train_idx, dataset.val_idx, dataset.test_idx
    if not ("x" in seeds and "y" in seeds and all(map(len, splits))):
        raise ValueError(f"{dataset.name} must have features, labels and a split")
    if target is None:
        data = Data(x=graph.x.float(), edge_index=graph.edge_index, y=graph.y)
    else:
        data = HeteroData({kind: {"edge_index": e} for kind, e in graph.edge_index_dict.items()})
        for kind, nodes in graph.node_items():
            data[kind].x = nodes.x.float() if "x" in nodes else torch.ones(nodes.num_nodes, 1)
        data[target].y = seeds.y
    return Workload(dataset.name, data, fanouts, dataset.train_idx, batch_size, target)
