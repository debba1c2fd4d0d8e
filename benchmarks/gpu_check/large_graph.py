"""A graph of over 2^31 edges, whose ends are formulas, so that checking needs no second copy."""

import gc
import math
from dataclasses import dataclass
from typing import Any
from unittest import mock

import psutil
import torch
from torch import Tensor
from torch_geometric.data import Data

from benchmarks.harness import contenders, graphs
from benchmarks.harness.checks import WrongBatchError
from benchmarks.harness.options import Options
from benchmarks.harness.report import Report, Section
from benchmarks.harness.workload import Workload
from gpusample.backends import gpus
from gpusample.core import tuning
from gpusample.core.graph import CPU
from gpusample.nn.operators.activation import ActivationOptions, activate
from gpusample.nn.operators.sums import edge_dots, sum_rows

_BITS, _DEGREE = 31, 64
_COLUMNS = 32  # of x, whose last rows then lie beyond 2^32 bytes
_STRIDE, _MIXER = 1_000_003, 2_654_435_761  # primes; times an edge id, each fits 63 bits
_BATCHES, _CHUNK = 32, 2**25
_HEADS = {256: 4, 255: 5}  # by width. The odd one is read singly, so its indices pass 2^31 too.


@dataclass(frozen=True)
class Formula:
    """A graph with a sixteenth more edges than `boundary`, which is a power of two.

    Each run of `nodes` edges has each target once, in a scattered order. So all rows have the same
    length, and each holds edge ids from the whole range.
    """

    boundary: int

    @property
    def edges(self) -> int:
        return self.boundary // 16 * 17

    @property
    def nodes(self) -> int:
        return self.edges // _DEGREE

    def ends(self, ids: Tensor) -> Tensor:
        return torch.stack([ids * _MIXER >> 7, ids * _STRIDE]) % self.nodes

    def positions(self, ids: Tensor) -> Tensor:
        """Return the edges' positions in a CSR by target whose rows keep the input's order."""
        return self.ends(ids)[1] * _DEGREE + ids // self.nodes

    def rows(self, ids: Tensor) -> Tensor:
        return (ids[:, None] * _COLUMNS + torch.arange(_COLUMNS, device=ids.device)).int()

    def data(self, device: torch.device, edge_device: torch.device) -> Data:
        """Compute the graph on `device`, and keep its `edge_index` on `edge_device`."""
        edge_index = torch.empty((2, self.edges), dtype=torch.int32, device=edge_device)
        for first in range(0, self.edges, _CHUNK):
            ids = torch.arange(first, min(first + _CHUNK, self.edges), device=device)
            for row, ends in zip(edge_index, self.ends(ids).int(), strict=True):
                row[first : first + _CHUNK].copy_(ends)
        x = torch.arange(self.nodes * _COLUMNS, dtype=torch.int32, device=device)
        return Data(x=x.view(self.nodes, _COLUMNS), edge_index=edge_index, num_nodes=self.nodes)


def run(options: Options, report: Report) -> None:
    """Check batches and layers on a GPU against the formulas of a graph of over 2^31 edges."""
    bits = _BITS + min(0, round(math.log2(options.scale)))
    _sample(Formula(2**bits), bits, options, report)
    checks = {"sums": _check_sums, "activation": _check_activation, "dots": _check_dots}
    for key, check in checks.items():
        with report.section(key, f"The {key} of rows of over 2^{bits} elements in all") as section:
            if not contenders.has_gpu(options, section):
                continue
            elements = Formula(2**bits).edges
            for width in _HEADS:
                gc.collect()  # for the memory of the graph
                free, needed = gpus.free_bytes(options.device), 7 * elements
                if free < needed:
                    sizes = f"{needed / 2**30:.3g} GiB on the GPU, and {free / 2**30:.3g} GiB"
                    section.missing["The layers"] = f"They need {sizes} are free."
                    break
                rows = -(-elements // width) | 1  # so an odd width gives an odd size
                check(_Rows(rows, width, options.device))
                section.add(f"exact at width {width}", [rows * width], "elements")


class _Rows:
    """Rows of small whole numbers, on which bfloat16 is exact. Each is a value plus the columns."""

    def __init__(self, count: int, width: int, device: torch.device) -> None:
        self.ids = torch.arange(count, device=device)
        self.values, self.columns = self.ids % 61, torch.arange(width, device=device) % 5 * 16 - 32
        self.mirrored, self.shifted = self.ids.flip(0), self.ids.roll(-1)
        self.x = self.values.bfloat16()[:, None] + self.columns.bfloat16()


def _require_zeros(differences: Tensor, name: str) -> None:
    if wrong := int(differences.any(1).sum()):
        raise RuntimeError(f"{wrong:,} of the {len(differences):,} rows of the {name} are wrong")


def _check_sums(rows: _Rows) -> None:
    """Check sums of two rows each, and their gradient."""
    x, ids, values = rows.x.requires_grad_(), rows.ids, rows.values
    sources = torch.stack([rows.mirrored, rows.shifted], 1).view(-1)
    out = sum_rows(x, sources, ids.repeat_interleave(2), len(ids), None, False)
    (gradient,) = torch.autograd.grad(out, x, x.detach())
    others = {"sum": (out.detach(), rows.shifted), "gradient": (gradient, ids.roll(1))}
    for name, (found, other) in others.items():
        found.sub_((values[rows.mirrored] + values[other]).bfloat16()[:, None])
        _require_zeros(found.sub_(2 * rows.columns), name)


def _check_dots(rows: _Rows) -> None:
    """Check products of two rows each. Their gradients are sums."""
    heads = _HEADS[rows.x.size(1)]
    out = edge_dots(rows.x, rows.mirrored, rows.x, rows.shifted, heads)
    a, b = rows.values[rows.mirrored, None], rows.values[rows.shifted, None]
    columns = rows.columns.view(heads, -1)
    exact = a * b * columns.size(1) + (a + b) * columns.sum(1) + columns.square().sum(1)
    _require_zeros(out - exact, "products")


def _check_activation(rows: _Rows) -> None:
    """Check a ReLU and a dropout of a half, and their gradient, a part of the rows at a time."""
    x = rows.x.requires_grad_()
    out = activate(x, True, 0.5, ActivationOptions())
    (gradient,) = torch.autograd.grad(out, x, x.detach())
    x, out = x.detach(), out.detach()
    for given, found, passed in zip(*(own.chunk(32) for own in (x, out, gradient)), strict=True):
        kept = found > 0
        _require_zeros(found - 2 * given * kept, "activation")
        _require_zeros(passed - found, "gradient")
        _require_half(kept, given > 0, "are kept")
    # A position that wrapped around would repeat the start of the mask.
    x, out, boundary = x.view(-1), out.view(-1), 2 ** (x.numel().bit_length() - 1)
    first, beyond = slice(boundary // 32), slice(boundary, boundary + boundary // 32)
    alike, positive = (out[first] > 0) == (out[beyond] > 0), (x[first] > 0) & (x[beyond] > 0)
    _require_half(alike & positive, positive, f"share their mask with the one {boundary:,} later")


def _require_half(chosen: Tensor, among: Tensor, what: str) -> None:
    count, total = int(chosen.count_nonzero()), int(among.count_nonzero())
    if abs(count - total / 2) >= 3.5 * math.sqrt(total):  # seven standard deviations
        raise RuntimeError(f"{count:,} of {total:,} elements {what}, and not about half")


def _sample(formula: Formula, bits: int, options: Options, report: Report) -> None:
    with report.section("large", f"A graph of over 2^{bits} edges") as section:
        if not contenders.has_gpu(options, section):
            return
        edge_device = _choose_edge_device(section, formula, options.device)
        if edge_device is None:
            return
        data, size = (
            formula.data(options.device, edge_device),
            options.scaled(graphs.BATCH_SIZE, 16),
        )
        count = min(size * options.scaled(_BATCHES, 1), formula.nodes)
        seeds = formula.nodes - 1 - torch.arange(count) * (formula.nodes // count)
        loaders = []  # the second shares the graph of the first
        # At scale 1 the graph's own size selects wide offsets.
        wide_from = formula.boundary if bits < _BITS else tuning.WIDE_OFFSETS_FROM
        with mock.patch.object(tuning, "WIDE_OFFSETS_FROM", wide_from):
            for fanouts in (graphs.FANOUTS, [-1]):
                workload = Workload("graph of formulas", data, fanouts, seeds, size)
                section.notes.append(f"{workload}.")
                loaders.append(workload.loader(options.device, seed=0))
                _check_epoch(section, loaders[-1], workload, formula)


def _choose_edge_device(
    section: Section, formula: Formula, device: torch.device
) -> torch.device | None:
    """Return the device that has enough free memory for `edge_index`.

    If the graph does not fit, return None and say so in the section.
    """
    listed = 8 * formula.edges
    sampled = 16 * formula.edges  # 12 for the CSR and 2 for x; the rest is for the work
    free, available = gpus.free_bytes(device), psutil.virtual_memory().available
    # With less, the loader might put the graph on the host, to leave memory for a model.
    if free >= sampled + 2 * listed:
        return device
    if free >= sampled and available >= 1.1 * listed:
        return CPU
    section.missing["The graph"] = (
        f"It needs {sampled / 2**30:.3g} GiB on the GPU and {1.1 * listed / 2**30:.3g} GiB on the "
        f"host, and {free / 2**30:.3g} and {available / 2**30:.3g} GiB are free."
    )
    return None


def _check_epoch(section: Section, loader: Any, workload: Workload, formula: Formula) -> None:
    total, beyond = 0, {"ids": 0, "positions": 0}
    for number, batch in enumerate(loader):
        batch = batch.cpu()
        if problem := _problem(batch, workload, formula):
            raise WrongBatchError(f"batch {number} with fanouts {workload.fanouts}: {problem}")
        total += batch.num_edges
        beyond["ids"] += int((batch.e_id >= formula.boundary).sum())
        beyond["positions"] += int((formula.positions(batch.e_id) >= formula.boundary).sum())
    if not all(beyond.values()):
        raise RuntimeError(f"the sample proves nothing: of its edges, {beyond} are large enough")
    detail = "{ids:,} ids and {positions:,} positions".format(**beyond)
    detail += f" are {formula.boundary:,} or more"
    section.add(f"correct with fanouts {workload.fanouts}", [total], "edges", detail)


def _problem(batch: Any, workload: Workload, formula: Formula) -> str | None:
    """Return what is wrong with a batch, or None."""
    n_id, e_id, edge_index = batch.n_id.long(), batch.e_id.long(), batch.edge_index.long()
    fanouts = torch.tensor([_DEGREE if f < 0 else min(f, _DEGREE) for f in (*workload.fanouts, 0)])
    wanted = fanouts.repeat_interleave(torch.tensor(batch.num_sampled_nodes))
    if not torch.equal(n_id[: workload.batch_size], workload.seeds[batch.input_id]):
        return "the seeds are not first"
    if not torch.equal(torch.bincount(edge_index[1], minlength=len(n_id)), wanted):
        return "a node has not min(fanout, degree) neighbors"
    if e_id.min() < 0 or e_id.max() >= formula.edges:
        return f"e_id runs from {e_id.min()} to {e_id.max()}, which is outside the graph"
    if len(n_id.unique()) < len(n_id) or len(e_id.unique()) < len(e_id):
        return "a node or an edge is listed twice"
    if not torch.equal(n_id[edge_index], formula.ends(e_id)):
        return "an edge is not the graph's edge e_id"
    if not torch.equal(batch.x, formula.rows(n_id)):
        return "x is not the graph's x[n_id]"
    return None
