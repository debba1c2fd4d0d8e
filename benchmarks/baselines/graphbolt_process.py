"""GraphBolt's loader and DGL's layers. This runs in their own environment, without gpusample."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dgl
import numpy as np
import scipy.sparse
import torch
from dgl import graphbolt
from dgl.nn import SAGEConv
from torch import Tensor, nn
from torch.nn import functional

_JOINED_BATCHES = 4096  # epochs are joined up to this length, so workers are not restarted
_INFERENCE_BATCH = 2**16  # large batches gather each source fewer times


class GraphSAGE(nn.Module):
    """The benchmark's model in DGL's layers, from the weights of PyG's `GraphSAGE`."""

    def __init__(self, weights: dict[str, Tensor], layers: int, dropout: float) -> None:
        super().__init__()
        self.convs, self.dropout = nn.ModuleList(), dropout
        for depth in range(layers):
            of_neighbors = weights[f"convs.{depth}.lin_l.weight"]
            conv = SAGEConv(of_neighbors.size(1), of_neighbors.size(0), "mean")
            state = {
                "fc_neigh.weight": of_neighbors,
                "fc_self.weight": weights[f"convs.{depth}.lin_r.weight"],
                "fc_self.bias": weights[f"convs.{depth}.lin_l.bias"],
            }
            conv.load_state_dict(state)
            self.convs.append(conv)

    def layer(self, depth: int, graph: Any, x: Tensor) -> Tensor:
        x = self.convs[depth](graph, x)
        if depth == len(self.convs) - 1:
            return x
        return functional.dropout(x.relu_(), self.dropout, self.training)

    def forward(self, graphs: list[Any], x: Tensor) -> Tensor:
        for depth, graph in enumerate(graphs):
            x = self.layer(depth, graph, x)
        return x


class Rival:
    """One graph with its loaders and a model. `baselines/graphbolt.py` calls the methods."""

    def __init__(self, folder: str, fanouts: list[int], batch_size: int) -> None:
        edge_index, x, y, seeds = (
            np.load(Path(folder, f"{key}.npy")) for key in ("edge_index", "x", "y", "train_idx")
        )
        offsets, sources = _by_target(edge_index, len(x))
        # GraphBolt's own datasets have 32-bit ids, which are faster.
        self._graph = graphbolt.fused_csc_sampling_graph(offsets.int(), sources.int())
        self._x, self._y = torch.from_numpy(x), torch.from_numpy(y)
        self._fanouts = fanouts[::-1]  # GraphBolt lists the last hop first
        self._batch_size = batch_size
        epoch = len(seeds) // batch_size
        orders = [
            torch.randperm(len(seeds))[: epoch * batch_size]
            for _ in range(-(-_JOINED_BATCHES // epoch))
        ]
        self._seeds = torch.from_numpy(seeds)[torch.cat(orders)]
        self._loaders: dict[tuple[bool, int, bool], Any] = {}
        self._batches: Any = None
        self._batch: Any = None

    def versions(self) -> dict[str, str]:
        return {"dgl": dgl.__version__, "torch": str(torch.__version__)}

    def use_threads(self, count: int) -> None:
        torch.set_num_threads(count)
        dgl.utils.set_num_threads(count)

    def start(self, gather: bool, workers: int, ahead: bool) -> None:
        """Start a loader. With `ahead`, a thread makes its batches before they are asked for."""
        key = gather, workers, ahead
        if key not in self._loaders:
            self._loaders[key] = self._loader(*key)
        self._batches = _endless(self._loaders[key])

    def advance(self) -> None:
        self._batch = next(self._batches)

    def stop(self) -> None:
        """End the loader's workers and threads."""
        self._batches.close()

    def save_batch(self, path: str) -> None:
        """Save the latest batch for the check, with a block for each hop from the seeds."""
        batch = self._batch
        arrays = {"seeds": batch.seeds, "n_id": batch.input_nodes}
        if batch.node_features:
            arrays |= {"x": batch.node_features["x"], "y": batch.labels}
        for hop, block in enumerate(reversed(batch.sampled_subgraphs)):
            arrays[f"offsets{hop}"] = block.sampled_csc.indptr
            arrays[f"sources{hop}"] = block.original_row_node_ids[block.sampled_csc.indices]
            arrays[f"targets{hop}"] = block.original_column_node_ids
        np.savez(path, **{key: value.numpy() for key, value in arrays.items()})

    def load_model(self, path: str, dropout: float, rate: float) -> None:
        weights = {key: torch.from_numpy(value) for key, value in np.load(path).items()}
        self._model = GraphSAGE(weights, len(self._fanouts), dropout)
        self._optimizer = torch.optim.Adam(self._model.parameters(), lr=rate)

    def step(self) -> float:
        """Take a training step on the latest batch, and return its loss."""
        batch = self._batch
        self._optimizer.zero_grad()
        scores = self._model.train()(batch.blocks, batch.node_features["x"])
        loss = functional.cross_entropy(scores, batch.labels)
        loss.backward()
        self._optimizer.step()
        return loss.item()

    @torch.no_grad()
    def infer_whole(self) -> None:
        """Run each layer on the whole graph at once."""
        self._scores = self._model.eval()([self._whole] * len(self._fanouts), self._x)

    @torch.no_grad()
    def infer_in_batches(self) -> None:
        """Run one layer at a time on GraphBolt's batches of all neighbors, as its manual does."""
        x, nodes = self._x, torch.arange(len(self._x), dtype=torch.int32)
        batches = graphbolt.ItemSampler(graphbolt.ItemSet(nodes, "seeds"), _INFERENCE_BATCH)
        loader = graphbolt.DataLoader(batches.sample_neighbor(self._graph, [-1]))
        for depth, conv in enumerate(self._model.eval().convs):
            out, begin = x.new_empty(len(x), conv.fc_self.out_features), 0
            for batch in loader:
                sources = x.index_select(0, batch.input_nodes)
                rows = self._model.layer(depth, batch.blocks[0], sources)
                out[begin : begin + len(rows)] = rows
                begin += len(rows)
            x = out
        self._scores = x

    def save_scores(self, path: str) -> None:
        np.save(path, self._scores.numpy())

    @functools.cached_property
    def _whole(self) -> Any:
        offsets, sources = self._graph.csc_indptr, self._graph.indices
        return dgl.graph(("csc", (offsets, sources, sources[:0])), num_nodes=len(self._x))

    def _loader(self, gather: bool, workers: int, ahead: bool) -> Any:
        if gather:
            fields = self._seeds.int(), self._y[self._seeds]
            items = graphbolt.ItemSet(fields, ("seeds", "labels"))
        else:
            items = graphbolt.ItemSet(self._seeds.int(), "seeds")
        stages = graphbolt.ItemSampler(items, self._batch_size)
        stages = stages.sample_neighbor(self._graph, self._fanouts)
        if gather:
            features = {("node", None, "x"): graphbolt.TorchBasedFeature(self._x)}
            stages = stages.fetch_feature(graphbolt.BasicFeatureStore(features), ["x"])
        if ahead:
            stages = stages.copy_to("cpu")  # the loader runs all before a copy in a thread
        return graphbolt.DataLoader(stages, num_workers=workers, persistent_workers=False)


def _by_target(edge_index: np.ndarray, nodes: int) -> tuple[Tensor, Tensor]:
    """Return the offsets of each target's edges, and their sources. Repeated edges are kept."""
    count = edge_index.shape[1]
    # With a column for each edge, SciPy's counting sort finds nothing to merge.
    entries = edge_index[0], (edge_index[1], np.arange(count))
    matrix = scipy.sparse.coo_matrix(entries, shape=(nodes, count)).tocsr()
    return torch.from_numpy(matrix.indptr), torch.from_numpy(matrix.data)


def _endless(loader: Any) -> Iterator[Any]:
    while True:
        yield from loader
