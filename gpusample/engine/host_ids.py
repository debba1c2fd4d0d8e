"""Puts a batch's ids on the host, for code that indexes host tensors with them."""

import torch
from torch import Tensor

from gpusample.core.ranges import WAIT, ranged
from gpusample.core.seeds import Run
from gpusample.engine.request import SamplerConfig
from gpusample.engine.writer import Batch, Fields


class HostIds:
    """The step that replaces the ids which a config names by host tensors.

    The host knows a batch's inputs already. All other ids come back together, with one wait.
    """

    def __init__(self, config: SamplerConfig) -> None:
        names, own = config.host_ids, config.seeds.input_ids
        types, parts = len(config.shape.num_nodes), len(config.attributes)
        self._device = config.device
        self._inputs = "input_id" in names
        self._own = config.seeds, own.cpu() if self._inputs and own is not None else None
        keys = ["n_id"] * types + ["e_id"] * (parts - types)
        self._keys = [(part, key) for part, key in enumerate(keys) if key in names]

    def __call__(self, batch: Batch, run: Run, number: int, rewritten: bool) -> None:
        """`batch` is `number` of `run`. If it is `rewritten`, its inputs may be others."""
        wanted: list[tuple[Fields, str]] = [
            (batch.attributes[part] if key in batch.attributes[part] else batch.parts[part], key)
            for part, key in self._keys  # the user's own `n_id` or `e_id` is the one that is shown
        ]
        if self._inputs and rewritten:
            wanted += ((fields, "input_id") for fields in batch.sides or [batch.inputs])
        elif self._inputs:
            self._list_inputs(batch, run, number)

        copying = False
        for fields, key in wanted:
            if isinstance(ids := fields.get(key), Tensor) and ids.is_cuda:
                fields[key], copying = ids.to("cpu", non_blocking=True), True
        if copying:
            ranged(WAIT, torch.cuda.current_stream(self._device).synchronize)()

    def _list_inputs(self, batch: Batch, run: Run, number: int) -> None:
        seeds, known = (run.seeds, run.seeds.input_ids) if run.seeds else self._own
        positions = run.positions[run.bounds[number] : run.bounds[number + 1]]
        lists = [positions if known is None else known[positions]]
        if seeds.are_mixed:
            sides = torch.from_numpy(seeds.side_of(positions.numpy()))
            lists = [lists[0][sides == side] for side in range(len(seeds.sides))]
        for fields, ids in zip(batch.sides or [batch.inputs], lists, strict=True):
            fields["input_id"] = padded = ids.new_zeros(fields["input_id"].shape)
            padded[: len(ids)] = ids
