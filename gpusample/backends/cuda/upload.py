"""Takes a run to the device in one copy: its positions, and any seeds that it brings."""

import dataclasses
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusample.backends.cuda import structs
from gpusample.backends.protocol import Setup
from gpusample.core.seeds import Arrangement, Run, Seeds

_WORDS = 4  # of a batch in the Inputs of seeds.cu


class Upload(NamedTuple):
    """A run on the device."""

    run: Run
    setup: Setup  # with the run's seeds, if it brings any
    table: Tensor  # by side and batch
    positions: Tensor
    shown: Tensor  # what a subgraph has for its positions

    def inputs(self, first: int) -> list[structs.Inputs]:
        """By side, those of the batches from `first` on."""
        seeds, batches = self.setup.seeds, len(self.run)
        starts = (_WORDS * (side * batches + first) for side in range(len(seeds.sides)))
        arrays = self.positions, seeds.times, *seeds.period
        return [structs.Inputs(self.table[at:], *arrays) for at in starts]


def upload(run: Run, setup: Setup, device: torch.device) -> Upload:
    seeds = run.seeds or setup.seeds
    arranged = seeds.arrange(run.order, run.bounds)
    arrays = {"table": _table(seeds, arranged), "positions": arranged.positions}
    brought: dict[int, np.ndarray] = {}
    if run.seeds:
        brought = {id(tensor): tensor.numpy() for tensor in seeds.per_input()}
        if seeds.input_ids is not None:
            arrays["shown"] = seeds.input_ids.numpy()[arranged.positions]
    parts = [*arrays.values(), *brought.values()]
    sizes = [*map(len, parts)]
    staged = torch.empty(sum(sizes), dtype=torch.int64, device="cpu", pin_memory=True)
    np.concatenate(parts, out=staged.numpy())
    pieces = staged.to(device, non_blocking=True).split(sizes)
    there = dict(zip((*arrays, *brought), pieces, strict=True))
    if run.seeds:
        setup = dataclasses.replace(setup, seeds=seeds.with_inputs(lambda own: there[id(own)]))
    positions = there["positions"]
    return Upload(run, setup, there["table"], positions, there.get("shown", positions))


def _table(seeds: Seeds, arranged: Arrangement) -> np.ndarray:
    sizes = arranged.sizes
    negatives = np.zeros_like(sizes)
    for number, side in enumerate(seeds.sides):
        if side.pool:
            negatives[number] = [*map(seeds.negatives, sizes[number].tolist())]
    owners = (sizes + negatives).cumsum(0) - sizes - negatives
    return np.stack((arranged.starts, sizes, negatives, owners), axis=-1).ravel()
