"""The values that layers make: each knows which edges and sources its leading rows need."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.nn import GATConv, GATv2Conv, MessagePassing
from torch_geometric.utils import add_self_loops, scatter

from gpusample.nn.aggregate import aggregate, gcn_weights
from gpusample.nn.edges import Cut, Edges
from gpusample.nn.known import ON_PAIRS, LayerCall
from gpusample.nn.modules import frozen, tensors_of, twin
from gpusample.nn.origins import Other
from gpusample.nn.report import Note
from gpusample.nn.values import Plan, RowOp, Unread, Value, flattened, found


class _Passing(Value):
    """A value whose inputs are the sources, the targets, and then the edges' attributes."""

    def __init__(self, call: LayerCall, edges: Edges, note: Note) -> None:
        self._edges, self._note, self._keys = edges, note, tuple(call.attributes)
        super().__init__([call.sources, call.targets, *call.attributes.values()], edges.sizes[1], 2)
        self.origin = call.origin or Other.PICKED

    def plan(self, rows: int) -> Plan:
        cut = self._edges.cut(rows)
        self._count = cut.edge_index.size(1)
        sources, targets, attributes = self._needs(cut)
        return functools.partial(self._compute, cut), [
            sources,
            targets,
            *[attributes] * len(self._keys),
        ]

    def constants(self) -> Iterable[Tensor]:
        return [self._edges.edge_index]

    def keep(self, tensor: Tensor, why: str) -> None:
        super().keep(tensor, why)
        self._note.ran(tensor.size(0), self._count, why if self.whole else "")

    def _edge_rows(self, cut: Cut) -> int:
        return (cut if cut.ids is None else self._edges).edge_index.size(1)

    def _needs(self, cut: Cut) -> tuple[int | None, int | None, int]:
        raise NotImplementedError

    def _compute(self, cut: Cut, sources: Any, targets: Any, /, *attributes: Tensor) -> Tensor:
        raise NotImplementedError


class Aggregated(_Passing):
    """The sum, mean or extreme of each target's sources, after GCN's normalisation if any."""

    def __init__(
        self, call: LayerCall, edges: Edges, note: Note, how: str, loop_weight: float | None = None
    ) -> None:
        self._how, self._loop_weight = how, loop_weight
        super().__init__(call, edges, note)
        if not loop_weight:
            self.inputs = [call.sources, call.sources, *self.inputs[2:]]  # reads no target

    def _needs(self, cut: Cut) -> tuple[int | None, int | None, int]:
        source = self.inputs[0]
        in_place = isinstance(source, Unread) and source.deferred.rows is None
        normalised = self._loop_weight is not None and cut.rows > 0  # by all the edges
        return (
            None if in_place else cut.sources,
            cut.rows if self._loop_weight else None,
            self._edges.edge_index.size(1) if normalised else self._edge_rows(cut),
        )

    def _compute(self, cut: Cut, sources: Any, targets: Any, /, *attributes: Tensor) -> Tensor:
        weights, loops = attributes[0] if attributes else None, None
        if self._loop_weight is not None and cut.rows > 0:
            dtype = (sources.sample() if isinstance(sources, Unread) else sources).dtype
            weights, loops = gcn_weights(self._edges, weights, self._loop_weight, dtype)
        table: Any = sources.deferred.table if isinstance(sources, Unread) else sources
        if weights is None and not table.is_floating_point():  # which the kernels do not take
            rows = sources.deferred.leading(cut.sources) if table is not sources else sources
            starts, ends = cut.edge_index.long()
            return scatter(rows[starts], ends, 0, cut.rows, self._how)
        out = aggregate(sources, cut, self._how, None if weights is None else cut.pick(weights))
        if loops is None or not self._loop_weight:
            return out
        return torch.addcmul(out, loops[: cut.rows, None], targets)


class Combined(Aggregated):
    """A linear map of the aggregate, plus one of the target's own row: SAGE or GraphConv.

    Recording the layer's own forward gives the same, but doubles the Python of a small batch.
    """

    def __init__(
        self, call: LayerCall, edges: Edges, note: Note, how: str, maps: tuple[Any, Any]
    ) -> None:
        super().__init__(call, edges, note, how)
        self.inputs = [call.sources, call.targets, *self.inputs[2:]]
        self._maps = [(own["weight"], own["bias"]) for own in (m._parameters for m in maps)]

    def constants(self) -> Iterable[Tensor]:
        return [*super().constants(), *found(self._maps, Tensor)]

    def _needs(self, cut: Cut) -> tuple[int | None, int | None, int]:
        sources, _, attributes = super()._needs(cut)
        return sources, cut.rows, attributes

    def _compute(self, cut: Cut, sources: Any, targets: Any, /, *attributes: Tensor) -> Tensor:
        out = F.linear(super()._compute(cut, sources, None, *attributes), *self._maps[0])
        # In place, which spares two tensors of its size. Autocast does not convert for that.
        weight, bias = self._maps[1]
        out = out.addmm_(targets.to(out.dtype), weight.to(out.dtype).T)
        return out if bias is None else out.add_(bias)


class Applied(_Passing):
    """A layer's own forward, on the leading rows and the edges into them."""

    def __init__(self, layer: MessagePassing, call: LayerCall, edges: Edges, note: Note) -> None:
        self._layer, self._on_pairs = frozen(layer), type(layer) in ON_PAIRS
        self._has_own_row = not call.paired or bool(vars(layer).get("add_self_loops"))
        super().__init__(call, edges, note)

    def constants(self) -> Iterable[Tensor]:
        return [*super().constants(), *tensors_of(self._layer)]

    def try_out(self) -> Tensor:
        layer, self._layer = self._layer, frozen(self._layer).eval()  # leaves statistics alone
        try:
            return super().try_out()
        finally:
            self._layer = layer

    def _needs(self, cut: Cut) -> tuple[int | None, int | None, int]:
        own = min(cut.rows, self._edges.sizes[0]) if self._has_own_row else 0
        return max(cut.sources, own), cut.rows, self._edge_rows(cut)

    def _compute(self, cut: Cut, sources: Any, targets: Any, /, *attributes: Tensor) -> Tensor:
        layer, edge_index = self._layer, cut.edge_index
        named = {key: cut.pick(rows) for key, rows in zip(self._keys, attributes, strict=True)}
        if isinstance(layer, GATConv | GATv2Conv) and layer.add_self_loops:
            return _attend(layer, sources, targets, edge_index, named.get("edge_attr"))
        if self._on_pairs:
            return layer.forward((sources, targets), edge_index, **named)
        return layer.forward(sources, edge_index, **named)[: cut.rows]


def _attend(
    layer: GATConv | GATv2Conv,
    sources: Tensor,
    targets: Tensor,
    edge_index: Tensor,
    edge_attr: Tensor | None,
) -> Tensor:
    """GAT with its self-loops. It would remove those among the edges, for which the host waits.

    They go to a spare target instead.
    """
    rows, count = targets.size(0), edge_index.size(1)
    starts, ends = edge_index
    edge_index = torch.stack([starts, ends.masked_fill(starts == ends, rows)])
    edge_index, edge_attr = add_self_loops(edge_index, edge_attr, layer.fill_value, rows + 1)
    count += min(rows, sources.size(0))
    targets = torch.cat([targets, targets.new_zeros(1, targets.size(1))])
    edge_attr = None if edge_attr is None else edge_attr[:count]
    plain = twin(layer, add_self_loops=False)
    return plain.forward((sources, targets), edge_index[:, :count], edge_attr)[:rows]


class Kept(RowOp):
    """A module that is given the rows that are kept, and returns as many of its input's width."""

    def __init__(
        self, module: nn.Module, args: Any, kwargs: dict[str, Any], rank: int, fewest: int
    ) -> None:
        self._module, self._fewest = frozen(module), fewest
        super().__init__(*flattened(self._module.forward, args, kwargs), rank)

    def plan(self, rows: int) -> Plan:
        if rows == 0:
            return lambda first, *rest: first, [0] * len(self.inputs)
        return super().plan(max(rows, min(self._fewest, self.rows)))

    def constants(self) -> Iterable[Tensor]:
        return [*super().constants(), *self._module.parameters()]


class Picked(Value):
    """`value[index]`, where all of the index is below `bound`."""

    def __init__(self, value: Value, index: Tensor, bound: int) -> None:
        self._index, self._bound = index, bound
        super().__init__([value], index.size(0), value.rank + index.dim() - 1)

    def plan(self, rows: int) -> Plan:
        return lambda tensor: tensor[self._index[:rows]], [self._bound if rows else 0]

    def constants(self) -> Iterable[Tensor]:
        return [self._index]
