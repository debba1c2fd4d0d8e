"""Launches the kernels of sums.cu and activation.cu."""

import math
import struct
from collections.abc import Callable

import torch
from torch import Tensor

from gpusample.backends.cuda import structs
from gpusample.backends.cuda.launcher import Launcher
from gpusample.backends.layers import HALF_AND_SINGLE, ActivationJob, DotJob, SumJob

_COLUMNS = 4  # that a thread takes at a time, where the rows are aligned for that
_DOT_LANES = 8  # as in sums.cu
_LEAST_BLOCK_BITS = 6


class CudaLayers:
    """The aggregations and activations of one GPU."""

    def __init__(self, launcher: Callable[[torch.dtype, torch.dtype], Launcher]) -> None:
        self._launcher = lambda ids: launcher(ids, torch.int64)

    def group_edges(self, keys: Tensor, rows: int, is_sorted: bool) -> tuple[Tensor | None, Tensor]:
        order = None
        if not is_sorted:  # a radix sort takes half as many passes over 32-bit keys
            keys, order = (keys.int() if rows < 2**31 else keys).sort(stable=True)
        offsets = keys.new_empty(rows + 1, dtype=torch.int64)
        self._launcher(keys.dtype).over("find_offsets", rows + 1, 1, keys, len(keys), rows, offsets)
        return order, offsets

    def sum_rows(self, job: SumJob) -> None:
        x, rows, width, edges = job.x, job.out.size(0), job.width, job.sources.size(0)
        columns = _columns(math.gcd(width // job.heads, x.size(1)), x, job.gate, job.out)
        # With blocks of about the root of the edges, a hub's blocks and their sums are as many.
        bits = max(_LEAST_BLOCK_BITS, edges.bit_length() // 2 - 2)
        blocks, pieces = edges >> bits, width // columns
        sources, ids = _of_one_dtype(job.sources, job.ids)
        laid_out = structs.Sums(
            x=x,
            ids=ids,
            sources=sources,
            order=job.order,
            weights=job.weights,
            counts=job.counts,
            offsets=job.offsets,
            gate=job.gate,
            block_sums=x.new_empty((blocks, width), dtype=torch.float32),
            out=job.out,
            num_sources=job.num_sources,
            rows=rows,
            blocks=blocks,
            block_bits=bits,
            pieces=pieces,
            x_pieces=x.size(1) // columns,
            heads=job.heads,
            columns=columns,
            type=HALF_AND_SINGLE.index(x.dtype),
            mean=job.mean,
            own=int(job.own),
            gate_scale=_float_bits(job.gate_scale),
        )
        launcher = self._launcher(sources.dtype)
        packed = launcher.pack(laid_out)
        if blocks:
            launcher.over("sum_blocks", blocks * pieces, 1, packed)
        launcher.over("sum_rows", rows * pieces, 1, packed)

    def edge_dots(self, job: DotJob) -> None:
        edges, heads = job.out.shape
        head_width = job.y.size(1) // heads
        columns = _columns(head_width, job.x, job.y)
        sources, targets, ids = _of_one_dtype(job.sources, job.targets, job.ids)
        laid_out = structs.Dots(
            x=job.x,
            ids=ids,
            sources=sources,
            y=job.y,
            targets=targets,
            out=job.out,
            num_sources=job.num_sources,
            num_targets=job.y.size(0),
            edges=edges,
            heads=heads,
            head_pieces=head_width // columns,
            x_pieces=job.x.size(1) // columns,
            columns=columns,
            type=HALF_AND_SINGLE.index(job.x.dtype),
        )
        self._launcher(sources.dtype).over("edge_dots", edges * heads * _DOT_LANES, 1, laid_out)

    def activate(self, job: ActivationJob) -> None:
        columns = _columns(job.x.numel(), job.x, job.gate, job.out)
        laid_out = structs.Activation(
            x=job.x,
            gate=job.gate,
            device_key=job.device_key,
            out=job.out,
            key=job.key,
            pieces=job.x.numel() // columns,
            threshold=job.threshold,
            scale=_float_bits(job.scale),
            relu=job.relu,
            columns=columns,
            type=HALF_AND_SINGLE.index(job.x.dtype),
        )
        self._launcher(torch.int64).over("activate", laid_out.pieces, 1, laid_out)


def _columns(width: int, *tensors: Tensor | None) -> int:
    """Return how many columns a thread can load at once."""
    given = [tensor for tensor in tensors if tensor is not None]
    aligned = all(tensor.data_ptr() % (_COLUMNS * tensor.itemsize) == 0 for tensor in given)
    return _COLUMNS if aligned and width % _COLUMNS == 0 else 1


def _of_one_dtype(*vectors: Tensor | None) -> list[Tensor]:
    """Return vectors of ids in the widest of their dtypes. None stays as it is."""
    if len({vector.dtype for vector in vectors if vector is not None}) > 1:
        vectors = tuple(None if vector is None else vector.long() for vector in vectors)
    return list(vectors)  # type: ignore[arg-type]


def _float_bits(value: float) -> int:
    return struct.unpack("I", struct.pack("f", value))[0]
