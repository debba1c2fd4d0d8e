"""Objects for the tests to serve from another process. CI has no GraphBolt."""

import os
import random
from pathlib import Path

import numpy as np


class Counter:
    def __init__(self, start):
        self.total = start

    def add(self, amount):
        print("a library's noise", flush=True)
        self.total += amount
        return self.total

    def process_id(self):
        return os.getpid()

    def die(self):
        print("last words", flush=True)
        os._exit(3)


def sample_blocks(edge_index, x, y, seeds, fanouts):
    """Sample as GraphBolt does, drawing again for every known node, in plain Python."""
    batch, known = {"seeds": seeds, "y": y[seeds]}, seeds.tolist()
    for hop, fanout in enumerate(fanouts):
        rows = [edge_index[0, edge_index[1] == node].tolist() for node in known]
        rows = [random.sample(row, min(fanout, len(row))) for row in rows]
        sources = [source for row in rows for source in row]
        batch[f"targets{hop}"], batch[f"sources{hop}"] = np.array(known), np.array(sources)
        batch[f"offsets{hop}"] = np.cumsum([0, *map(len, rows)])
        known = list(dict.fromkeys(known + sources))
    return batch | {"n_id": np.array(known), "x": x[known]}


class Rival:
    """Answers the calls that `graphbolt_process.Rival` does, and refuses them out of order."""

    def __init__(self, folder, fanouts, batch_size):
        *self.graph, seeds = (
            np.load(Path(folder, f"{key}.npy")) for key in ("edge_index", "x", "y", "train_idx")
        )
        self.seeds, self.fanouts = seeds[:batch_size], fanouts
        self.running, self.weights = False, None

    def versions(self):
        return {"dgl": "none", "torch": "none"}

    def use_threads(self, count):
        assert count >= 1

    def start(self, gather, workers, ahead):
        assert not self.running
        self.running = True

    def advance(self):
        assert self.running

    def stop(self):
        self.running = False

    def save_batch(self, path):
        np.savez(path, **sample_blocks(*self.graph, self.seeds, self.fanouts))

    def load_model(self, path, dropout, rate):
        assert dropout == 0.5
        self.weights = dict(np.load(path))

    def step(self):
        assert self.running and self.weights

    def infer_whole(self):
        (sources, targets), x, _ = self.graph
        matrix = np.zeros((len(x), len(x)))
        np.add.at(matrix, (targets, sources), 1)
        matrix /= matrix.sum(1, keepdims=True).clip(1)
        for depth in range(len(self.fanouts)):
            keys = ("lin_l.weight", "lin_l.bias", "lin_r.weight")
            left, bias, right = (self.weights[f"convs.{depth}.{key}"] for key in keys)
            self.scores = matrix @ x @ left.T + bias + x @ right.T
            x = self.scores.clip(0)

    infer_in_batches = infer_whole

    def save_scores(self, path):
        np.save(path, self.scores)


class CheatingRival(Rival):
    """Draws too few neighbors, and gives other scores."""

    def __init__(self, folder, fanouts, batch_size):
        super().__init__(folder, [fanout - 1 for fanout in fanouts], batch_size)

    def infer_whole(self):
        super().infer_whole()
        self.scores *= 1.1
