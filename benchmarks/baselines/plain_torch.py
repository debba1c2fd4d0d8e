"""The baseline on a GPU: what a careful user would write with torch's own operators."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch_geometric.data import Data

from benchmarks.harness.contenders import TORCH
from benchmarks.harness.timing import Contender, epochs
from benchmarks.harness.workload import Workload


class TorchLoader:
    """Exact uniform sampling of a homogeneous graph, with everything on the device.

    A row costs O(fanout ** 2) whatever its degree, nodes are relabelled through a dense table with
    no sorting, and the host waits twice a hop.
    """

    def __init__(self, workload: Workload, device: torch.device) -> None:
        data, self._workload, self._device = workload.data, workload, device
        sources, targets = data.edge_index.to(device)
        targets, self._edge_ids = targets.int().sort(stable=True)
        self._sources = sources[self._edge_ids]
        bounds = torch.arange(data.num_nodes + 1, dtype=torch.int32, device=device)
        self._offsets = torch.searchsorted(targets, bounds)
        self._rows = {key: data[key].to(device) for key in ("x", "y") if key in data}
        self._seeds = workload.seeds.to(device)
        self._unseen = torch.iinfo(torch.int64).max
        self._table = torch.full((data.num_nodes,), self._unseen, device=device)

    def __iter__(self) -> Iterator[Data]:
        order = torch.randperm(len(self._seeds), device=self._device)
        for input_id in order.split(self._workload.batch_size)[: self._workload.epoch]:
            yield self._sample(input_id)

    def _sample(self, input_id: Tensor) -> Data:
        table, nodes, edges = self._table, [self._seeds[input_id]], []
        begin, end = 0, len(input_id)  # the frontier's local ids
        table[nodes[0]] = self._range(0, end)
        for fanout in self._workload.fanouts:
            rows, positions = self._draw(nodes[-1], fanout)
            found, claims = self._sources[positions], self._range(end, end + len(rows))
            table.scatter_reduce_(0, found, claims, "amin")  # known nodes keep their lower ids
            nodes.append(found[table[found] == claims])
            table[nodes[-1]] = self._range(end, end + len(nodes[-1]))
            edges.append(torch.stack([table[found], rows + begin, self._edge_ids[positions]]))
            begin, end = end, end + len(nodes[-1])
        n_id, columns = torch.cat(nodes), torch.cat(edges, dim=1)
        table.index_fill_(0, n_id, self._unseen)
        return Data(
            **{key: rows.index_select(0, n_id) for key, rows in self._rows.items()},
            edge_index=columns[:2],
            n_id=n_id,
            e_id=columns[2],
            input_id=input_id,
            batch_size=len(input_id),
            num_sampled_nodes=[len(hop) for hop in nodes],
            num_sampled_edges=[hop.size(1) for hop in edges],
        )

    def _draw(self, frontier: Tensor, fanout: int) -> tuple[Tensor, Tensor]:
        """Run Floyd's algorithm on all rows at once. Return each edge's row and CSR position."""
        starts = self._offsets[frontier]
        degrees = self._offsets[frontier + 1] - starts
        steps = self._range(0, fanout)[:, None]
        highest = (degrees - fanout).clamp(min=0) + steps
        picks = torch.randint(2**62, highest.shape, device=self._device) % (highest + 1)
        for step in range(1, fanout):
            taken = (picks[:step] == picks[step]).any(0)
            torch.where(taken, highest[step], picks[step], out=picks[step])
        rows, slots = (picks < degrees).t().nonzero(as_tuple=True)
        return rows, starts[rows] + picks[slots, rows]

    def _range(self, begin: int, end: int) -> Tensor:
        return torch.arange(begin, end, device=self._device)


def contender(workload: Workload, device: torch.device) -> Contender:
    """Return a `TorchLoader` over the workload as a contender."""
    loader = TorchLoader(workload, device)
    return Contender(TORCH, lambda: epochs(loader), device)
