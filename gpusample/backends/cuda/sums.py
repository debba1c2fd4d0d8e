"""Launches the kernels of sums.cu."""

import torch
from torch import Tensor

from gpusample.backends.cuda import structs
from gpusample.backends.cuda.launcher import Launcher
from gpusample.backends.protocol import SUMMED_DTYPES, block_bits

_COLUMNS = 4  # that a thread sums, where the rows are aligned for that


def sum_rows(
    launcher: Launcher,
    x: Tensor,
    sources: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    mean: bool,
) -> Tensor:
    x, (count, width), rows = x.contiguous(), x.shape, offsets.size(0) - 1
    aligned = width % _COLUMNS == 0 and x.data_ptr() % (_COLUMNS * x.itemsize) == 0
    columns = _COLUMNS if aligned else 1
    bits, pieces = block_bits(sources.size(0)), width // columns
    blocks, out = sources.size(0) >> bits, x.new_empty((rows, width))
    job = structs.Sums(
        x,
        sources.contiguous(),
        None if weights is None else weights.float().contiguous(),
        offsets,
        x.new_empty((blocks, width), dtype=torch.float32),
        out,
        count,
        rows,
        blocks,
        bits,
        pieces,
        columns,
        SUMMED_DTYPES.index(x.dtype),
        mean,
    )
    packed = launcher.pack(job)
    if blocks:
        launcher.over("sum_blocks", blocks * pieces, 1, packed)
    launcher.over("sum_rows", rows * pieces, 1, packed)
    return out
