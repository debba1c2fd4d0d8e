"""The jobs of a model's layers that both back ends have kernels for, and those jobs in plain torch.

All tensors of a job are contiguous, and their memory holds their values. Sums and products are
taken in float32, or in float64 for float64 rows, and `weights` and the result of `edge_dots` have
that dtype.
"""

import enum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

HALF_AND_SINGLE = torch.float32, torch.bfloat16, torch.float16  # as floats.cuh numbers them
_MOST_PIECES = 16


class Own(enum.IntEnum):
    """What a sum does with the row of `x` that has its own number."""

    IGNORED = 0
    BESIDE = 1  # `out` is twice as wide as `x`, and gets that row in its right half
    ADDED = 2  # `x` is twice as wide as `out`: its left half is summed, and its right half added


class SumJob(NamedTuple):
    """`out[r]` is the sum of `weights[e] * x[ids[sources[e]]]` over the edges `e` of row `r`.

    Each head weighs an equal share of the columns. If a sum is wider than `x`, every head reads
    all of `x`.
    """

    x: Tensor
    sources: Tensor
    offsets: Tensor  # row r has the edges `order[offsets[r] : offsets[r + 1]]`
    out: Tensor
    order: Tensor | None = None
    ids: Tensor | None = None  # -1 stands for a row of zeros
    weights: Tensor | None = None  # by edge and head
    mean: bool = False
    counts: Tensor | None = None  # source s is divided by `counts[s + 1] - counts[s]`
    own: Own = Own.IGNORED
    gate: Tensor | None = None  # `out` is 0 where this is at most 0. It may be `out` itself.
    gate_scale: float = 1.0  # multiplies the rest of `out`

    @property
    def width(self) -> int:
        """The number of columns in a sum."""
        return self.out.size(1) // 2 if self.own == Own.BESIDE else self.out.size(1)

    @property
    def heads(self) -> int:
        return 1 if self.weights is None else self.weights.size(1)

    @property
    def num_sources(self) -> int:
        return (self.x if self.ids is None else self.ids).size(0)


class DotJob(NamedTuple):
    """`out[e, h]` is the product of head `h`'s columns in `x[ids[sources[e]]]` and `y[targets[e]]`.

    If `y` is wider than `x`, every head reads all of `x`.
    """

    x: Tensor
    sources: Tensor
    y: Tensor
    targets: Tensor
    out: Tensor
    ids: Tensor | None = None

    @property
    def num_sources(self) -> int:
        return (self.x if self.ids is None else self.ids).size(0)


class ActivationJob(NamedTuple):
    """`out` is `x * scale`, but 0 where an element is dropped, gated, or negative with `relu`."""

    x: Tensor
    out: Tensor  # it may be `x`
    relu: bool = False
    scale: float = 1.0
    threshold: int = 0  # the chance of being dropped, in units of 2**-32
    key: int = 0
    device_key: Tensor | None = None  # one int64 that is added to `key`
    gate: Tensor | None = None  # as in a `SumJob`


class Layers(Protocol):
    """The aggregations of one back end."""

    def group_edges(self, keys: Tensor, rows: int, is_sorted: bool) -> tuple[Tensor | None, Tensor]:
        """Return the stable order of the keys, or None if `is_sorted`, and each row's offset."""

    def sum_rows(self, job: SumJob) -> None: ...

    def edge_dots(self, job: DotJob) -> None: ...


class TorchLayers:
    """The aggregations for any device and dtype. They make a slice of the messages at a time."""

    def group_edges(self, keys: Tensor, rows: int, is_sorted: bool) -> tuple[Tensor | None, Tensor]:
        keys, order = (keys, None) if is_sorted else keys.sort(stable=True)
        numbers = torch.arange(rows + 1, dtype=keys.dtype, device=keys.device)
        return order, torch.searchsorted(keys, numbers)

    def sum_rows(self, job: SumJob) -> None:
        rows, width, edges = job.out.size(0), job.width, job.sources.size(0)
        degrees, dtype = job.offsets.diff(), summing_dtype(job.x.dtype)
        targets = torch.repeat_interleave(degrees, output_size=edges)
        total = job.x.new_zeros((rows, width), dtype=dtype)
        for span in edge_pieces(edges, rows):
            picked = span if job.order is None else job.order[span]
            sources = job.sources[picked]
            messages = source_rows(job.x, job.ids, sources, width).to(dtype)
            if job.counts is not None:
                messages /= (job.counts[sources + 1] - job.counts[sources])[:, None]
            if job.weights is not None:
                messages.view(-1, job.heads, width // job.heads).mul_(job.weights[picked, :, None])
            total.index_add_(0, targets[span], messages)
        if job.mean:
            total /= degrees.clamp(min=1)[:, None]
        if job.own == Own.ADDED:
            total[: job.num_sources] += job.x[:, width:]
        if job.gate is not None:
            total = total.mul_(job.gate_scale).masked_fill_(job.gate <= 0, 0)
        job.out[:, :width] = total
        if job.own == Own.BESIDE:
            own = torch.arange(rows, device=job.x.device)
            job.out[:, width:] = source_rows(job.x, job.ids, own, width)

    def edge_dots(self, job: DotJob) -> None:
        (edges, heads), width = job.out.shape, job.y.size(1)
        for span in edge_pieces(edges, job.y.size(0)):
            products = source_rows(job.x, job.ids, job.sources[span], width).to(job.out.dtype)
            products *= job.y.index_select(0, job.targets[span])
            job.out[span] = products.view(-1, heads, width // heads).sum(2)


def summing_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which rows of `dtype` are added up."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def edge_pieces(edges: int, rows: int) -> list[slice]:
    """Cut the edges into a few slices, so that one slice's messages take little memory."""
    step = max(rows, -(-edges // _MOST_PIECES), 1)
    return [slice(begin, begin + step) for begin in range(0, edges, step)]


def source_rows(x: Tensor, ids: Tensor | None, sources: Tensor, width: int) -> Tensor:
    """Return the sources' rows, cut or repeated to `width` columns."""
    if ids is None:
        rows = x.index_select(0, sources)
    else:
        places = ids.index_select(0, sources)
        rows = x.index_select(0, places.clamp(min=0)).masked_fill_(places[:, None] < 0, 0)
    return rows[:, :width].repeat(1, max(1, width // x.size(1)))
