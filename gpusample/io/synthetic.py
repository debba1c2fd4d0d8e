"""Seeded random graphs that look like real ones to a sampler and to a GNN.

The model is a degree-corrected block model. Each node has a weight and a community. An edge takes
one end in proportion to weight, and the other in the same way from that end's community or, now and
then, from the whole graph.
"""

import math
import numbers
from collections.abc import Iterator

import numpy as np
import torch
from torch_geometric.data import Data

from gpusample.io.dataset import Dataset

# The first four are fitted to ogbn-products: the share of the edges that the top 30% of the nodes
# hold, the largest degree, and the number of nodes in a [15, 10, 5] batch.
_DEGREE_SPREAD = 1.25  # sigma of the log-normal weights
_HUB_GROWTH = 0.4  # the largest hub has about num_nodes ** this times the mean degree
_COMMUNITY_SIZE = 5_000
_INSIDE_COMMUNITY = 0.9  # share of the edges
_OFF_LABEL = 0.1  # share of the nodes whose class is not drawn from their community
_CLASS_DISTANCE = 1.5  # of a class's mean feature vector from the origin, where noise is 1
_CHUNK = 1 << 18  # values made at a time, so that temporaries stay in cache


def synthetic(
    num_nodes: int = 20_000,
    num_edges: int = 400_000,
    num_features: int = 32,
    num_classes: int = 10,
    *,
    seed: int = 0,
) -> Dataset:
    """Generate a graph with heavy-tailed degrees, communities and learnable labels.

    A node's features hint at its class, and its neighbours mostly share that class, so a GNN beats
    a model that sees features alone. Node ids say nothing about degree or community, and edges are
    unsorted. There are no self-loops, but a pair of nodes may be joined more than once. Half of the
    nodes are for training, and a quarter each for validation and test.

    Args:
        num_nodes: At least 2.
        num_edges: Directed edges. Even, since each edge is followed by its reverse.
        num_features: The width of the float32 `x`.
        num_classes: At most `num_nodes`.
        seed: The same arguments give the same graph, for one version of NumPy.
    """
    num_nodes = _integer("num_nodes", num_nodes, 2)
    split = num_nodes // 2, num_nodes // 4
    return _generate("synthetic", num_nodes, num_edges, num_features, num_classes, split, seed)


def products_twin(scale: float = 1.0, *, seed: int = 0) -> Dataset:
    """Generate a stand-in for ogbn-products, with its sizes and much the same degrees.

    Args:
        scale: Multiplies the numbers of nodes and edges and the split. At 1 the graph takes 3 GB.
        seed: The same arguments give the same graph, for one version of NumPy.
    """
    if not isinstance(scale, numbers.Real) or not 0.0001 <= float(scale) < math.inf:
        raise ValueError(f"scale must be a number, 0.0001 or more, not {scale!r}")
    nodes, pairs, train, val = (round(n * scale) for n in (2_449_029, 61_859_140, 196_615, 39_323))
    name = "products-twin" if scale == 1 else f"products-twin:{scale:g}"
    return _generate(name, nodes, 2 * pairs, 100, 47, (train, val), seed)


def _integer(name: str, value: int, least: int) -> int:
    if not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name} must be an integer, {least} or more, not {value!r}")
    return int(value)


def _generate(
    name: str,
    num_nodes: int,
    num_edges: int,
    num_features: int,
    num_classes: int,
    split: tuple[int, int],
    seed: int,
) -> Dataset:
    num_edges = _integer("num_edges", num_edges, 0)
    num_features = _integer("num_features", num_features, 0)
    num_classes = _integer("num_classes", num_classes, 1)
    if num_edges % 2:
        raise ValueError(f"num_edges counts both directions, so it must be even, not {num_edges}")
    if num_classes > num_nodes:
        raise ValueError(f"num_classes must be at most num_nodes ({num_nodes}), not {num_classes}")
    rng = np.random.default_rng(_integer("seed", seed, 0))

    # Community c is members[bounds[c]:bounds[c + 1]], and its class is c % num_classes.
    members = rng.permutation(num_nodes).astype(np.int32 if num_nodes < 2**31 else np.int64)
    num_communities = num_classes * max(1, round(num_nodes / num_classes / _COMMUNITY_SIZE))
    bounds = np.arange(num_communities + 1) * num_nodes // num_communities

    edge_index = _edges(rng, members, bounds, num_edges)
    y = _labels(rng, members, bounds, num_classes)
    train, val, test = np.split(rng.permutation(num_nodes), np.cumsum(split))
    x = _features(rng, y, num_features, num_classes)

    data = Data(
        x=torch.from_numpy(x),
        edge_index=torch.from_numpy(edge_index),
        y=torch.from_numpy(y),
        num_nodes=num_nodes,
    )
    train_idx, val_idx, test_idx = (torch.from_numpy(np.sort(ids)) for ids in (train, val, test))
    return Dataset(name, data, train_idx, val_idx, test_idx, num_classes)


def _chunks(length: int, step: int = _CHUNK) -> Iterator[slice]:
    return (slice(start, start + step) for start in range(0, length, step))


def _weights(rng: np.random.Generator, num_nodes: int) -> np.ndarray:
    """Draw expected degrees with mean 1: a log-normal body under a power-law tail of hubs."""
    weights = rng.lognormal(-(_DEGREE_SPREAD**2) / 2, _DEGREE_SPREAD, num_nodes)
    hubs = rng.choice(num_nodes, max(1, num_nodes // 100), replace=False)
    weights[hubs] += num_nodes**_HUB_GROWTH / np.arange(1, len(hubs) + 1) ** 0.75
    weights /= weights.mean()
    return weights


def _edges(
    rng: np.random.Generator, members: np.ndarray, bounds: np.ndarray, num_edges: int
) -> np.ndarray:
    num_nodes = len(members)
    # A weighted draw is one look-up in a table that lists each node in proportion to its weight,
    # community by community. Its length is a small fraction of the result's.
    entries_per_node = np.clip(num_edges / num_nodes / 3, 2, 16)
    copies = (_weights(rng, num_nodes) * entries_per_node + rng.random(num_nodes)).astype(np.int64)
    table = np.repeat(members, copies)
    lengths = np.add.reduceat(copies, bounds[:-1])
    ends = np.cumsum(lengths)
    del copies

    edge_index = np.empty((2, num_edges), np.int64)
    for chunk in _chunks(num_edges):
        sources, targets = edge_index[:, chunk]
        count = len(sources) // 2
        first = rng.integers(len(table), size=count)
        community = np.searchsorted(ends, first, side="right")
        inside = rng.random(count) < _INSIDE_COMMUNITY
        end = np.where(inside, ends[community], len(table))
        length = np.where(inside, lengths[community], len(table))
        u, v = table[first], table[end - 1 - (rng.random(count) * length).astype(np.int64)]
        loops = np.flatnonzero(u == v)
        v[loops] = (u[loops] + rng.integers(1, num_nodes, len(loops))) % num_nodes
        sources[0::2], targets[0::2] = u, v
        sources[1::2], targets[1::2] = v, u
    return edge_index


def _labels(
    rng: np.random.Generator, members: np.ndarray, bounds: np.ndarray, num_classes: int
) -> np.ndarray:
    y = np.empty(len(members), np.int64)
    y[members] = np.repeat(np.arange(len(bounds) - 1) % num_classes, np.diff(bounds))
    off = np.flatnonzero(rng.random(len(y)) < _OFF_LABEL)
    y[off] = rng.integers(num_classes, size=len(off))
    return y


def _features(
    rng: np.random.Generator, y: np.ndarray, num_features: int, num_classes: int
) -> np.ndarray:
    means = rng.standard_normal((num_classes, num_features), np.float32)
    means *= _CLASS_DISTANCE / np.linalg.norm(means, axis=1, keepdims=True).clip(1e-6)
    x = np.empty((len(y), num_features), np.float32)
    for rows in _chunks(len(y), _CHUNK // (num_features + 1) + 1):
        rng.standard_normal(dtype=np.float32, out=x[rows])
        x[rows] += means[y[rows]]
    return x
