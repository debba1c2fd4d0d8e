"""Reads a batch for a model: where its hops end, its edges by target, and the model's arguments."""

import functools
import inspect
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusample.core.changes import is_as_sampled

Owner = str | tuple[str, str, str] | None  # a node type or an edge type; None in a `Data`
Stores = dict[Owner, dict[str, Any]]  # a batch's fields, with the deferred ones unread
LINK_FIELDS = ("edge_label_index", "src_index", "dst_pos_index", "dst_neg_index")
_USUAL = ("x", "edge_index")
WHOLE = ("data", "batch", "graph")


class Hops(NamedTuple):
    """Where a relation's hops end, by the batch's counts."""

    edges: list[int]
    sources: list[int]  # the seeds, then each hop
    targets: list[int]


class Cut(NamedTuple):
    """The edges into the first `rows` targets, sorted by target."""

    rows: int
    sources: int  # they come from so many leading rows
    edge_index: Tensor
    ids: Tensor | None = None  # their columns; None if they are the first

    def pick(self, attribute: Tensor) -> Tensor:
        """Their rows of an edge attribute."""
        count = self.edge_index.size(1)
        return attribute[:count] if self.ids is None else attribute[self.ids]


class BatchEdges:
    """An `edge_index` between so many sources and targets, as one forward pass sees it.

    Edges that come by hop and by target are cut by the batch's counts. Any others are sorted and
    measured, for which the host waits. With `fixed`, as under torch.compile, it cannot: the counts
    must hold, and the device asserts that they do.
    """

    def __init__(
        self, edge_index: Tensor, sizes: tuple[int, int], hops: Hops | None, fixed: bool
    ) -> None:
        self.edge_index, self.sizes, self._hops, self._fixed = edge_index, sizes, hops, fixed
        self.memo: dict[Hashable, tuple[Tensor, ...]] = {}  # for what layers have in common
        self._checked = False
        self._sorted: tuple[Tensor, Tensor] | None = None

    def cut(self, rows: int) -> Cut:
        """The edges into at least so many rows."""
        if rows == 0:
            return Cut(0, 0, self.edge_index[:, :0])
        if not self._checked:
            self._hops, self._checked = self._hops if self._is_by_hop() else None, True
        if self._hops is None:
            return self._measured(rows)
        edges, sources, targets = self._hops
        level = next(number for number, end in enumerate(targets) if end >= rows)
        hop = min(level, len(edges) - 1)
        count = edges[hop]
        return Cut(targets[level], sources[hop + 1] if count else 0, self.edge_index[:, :count])

    def _is_by_hop(self) -> bool:
        edge_index = self.edge_index
        if self._hops is None:
            return False
        if not edge_index.size(1):
            return True
        if not self._fixed and edge_index.is_cuda and is_as_sampled(edge_index):
            return True
        on_host = edge_index.is_cpu and not self._fixed  # where NumPy is several times as quick
        sources, targets = edge_index.numpy() if on_host else edge_index
        ends, source_ends, target_ends = self._hops
        holds = [(targets[1:] >= targets[:-1]).all()]
        for hop, (begin, end) in enumerate(zip([0, *ends], ends, strict=False)):
            if begin < end:
                holds.append(targets[begin] >= (target_ends[hop - 1] if hop else 0))
                holds.append(targets[end - 1] < target_ends[hop])
                holds.append(sources[begin:end].max() < source_ends[hop + 1])
        if not self._fixed:
            return all(holds) if on_host else bool(torch.stack(holds).all())
        torch._assert_async(
            torch.stack(holds).all(),
            "edge_index is no longer in the order of the batch's hops, which a compiled or "
            "captured trim needs: delete batch.num_sampled_edges, and it runs whole",
        )
        return True

    def _measured(self, rows: int) -> Cut:
        if self._sorted is None:
            order = self.edge_index[1].argsort(stable=True)
            self._sorted = self.edge_index[:, order], order
            if len(order):
                least, most = self.edge_index.aminmax(dim=1)
                lowest, source, target = torch.cat([least.min()[None], most]).tolist()
                if lowest < 0 or source >= self.sizes[0] or target >= self.sizes[1]:
                    raise IndexError(
                        f"a layer is given {self.sizes[0]} sources and {self.sizes[1]} targets, "
                        f"but its edge_index has sources up to {source}, targets up to {target} "
                        f"and ids down to {lowest}: give it a row for each node of its edges"
                    )
        edge_index, order = self._sorted
        count = int((edge_index[1] < rows).sum())
        sources = int(edge_index[0, :count].max()) + 1 if count else 0
        return Cut(rows, sources, edge_index[:, :count], order[:count])


class BatchLayout:
    """The sizes of one batch. With `fixed`, nothing may be read from the device."""

    def __init__(self, stores: Stores, fixed: bool) -> None:
        self.stores, self.fixed = stores, fixed
        self.nodes: dict[Owner, int] = {
            owner: fields["n_id"].size(0)
            for owner, fields in stores.items()
            if not isinstance(owner, tuple) and isinstance(fields.get("n_id"), Tensor)
        }
        self._links: list[Tensor] = []
        self.seeds: dict[Owner, int] = {}
        for owner, fields in stores.items():
            if "input_id" not in fields and "batch_size" not in fields:
                continue
            if isinstance(owner, tuple):
                self._add_links({owner[0], owner[-1]}, [owner, owner[0], owner[-1]])
            elif "batch_size" in fields:
                real = fields.get("pad_input_mask")
                self.seeds[owner] = fields["batch_size"] if real is None else real.size(0)
            elif owner is None:
                self._add_links({None}, [None])
        if not self.seeds or not self.seeds.keys() <= self.nodes.keys():
            raise ValueError(
                "the batch does not say which nodes are its seeds: it needs the n_id, and the "
                "batch_size or edge_label_index, that a neighbor loader gives it. For a whole "
                "graph, call the model itself or gpusample.inference"
            )

    def _add_links(self, types: set[Owner], owners: list[Owner]) -> None:
        stores = [self.stores.get(owner, {}) for owner in owners]
        self._links = [fields[key] for fields in stores for key in LINK_FIELDS if key in fields]
        for owner in types & self.nodes.keys() if self._links else ():
            if (counts := self.stores[owner].get("num_sampled_nodes")) is not None:
                self.seeds[owner] = counts[0]
            elif self.fixed:
                self.seeds[owner] = self.nodes[owner]
            else:
                self.seeds[owner] = min(self._linked(owner, owners[0]), self.nodes[owner])

    def _linked(self, owner: Owner, edge_type: Owner) -> int:
        """How many rows of a type the links reach."""
        ids = [self.stores[owner][key] for key in LINK_FIELDS[1:] if key in self.stores[owner]]
        if not ids:
            ends = (edge_type[0], edge_type[-1]) if edge_type else (None, None)
            pairs = self.stores[edge_type]["edge_label_index"]
            ids = [row for row, end in zip(pairs, ends, strict=True) if end == owner]
        return max((int(part.max()) + 1 for part in ids if part.numel()), default=0)

    def hops(self, edge_index: Tensor, sizes: tuple[int, int]) -> Hops | None:
        """Where its hops end, if it is the batch's own and the counts add up."""
        for owner, fields in self.stores.items():
            if fields.get("edge_index") is edge_index:
                ends = (owner[0], owner[-1]) if isinstance(owner, tuple) else (None, None)
                counts = [fields.get("num_sampled_edges")]
                counts += [self.stores.get(end, {}).get("num_sampled_nodes") for end in ends]
                if not all(isinstance(own, list | tuple) and own for own in counts):
                    return None
                edges, sources, targets = ([*itertools.accumulate(own)] for own in counts)  # type: ignore[arg-type]
                fits = (edges[-1], sources[-1], targets[-1]) == (edge_index.size(1), *sizes)
                aligned = len(edges) + 1 == len(sources) == len(targets)
                return Hops(edges, sources, targets) if fits and aligned else None
        return None

    def bound(self, index: Tensor, rows: int) -> int | None:
        """How many of a tensor's `rows` an index reaches, if that is known without a wait."""
        if not (self.fixed or index.is_cuda):
            least, most = map(int, index.aminmax()) if index.numel() else (0, -1)
            return most + 1 if least >= 0 and most < rows else None
        whole = index if index._base is None else index._base
        own = [field for field in self._links if field is whole or field is index]
        if own and (self.fixed or is_as_sampled(own[0])):
            return min(max(self.seeds.values()), rows)
        return None

    def edge_and_link_counts(self) -> list[int]:
        """The number of edges in each relation, and each size that the links have."""
        lists = [
            fields.get(key) for fields in self.stores.values() for key in ("edge_index", "e_id")
        ]
        counts = [own.size(-1) for own in lists if isinstance(own, Tensor)]
        return counts + [size for own in self._links for size in (own.size(-1), own.numel())]

    def cut(self, out: Any, take: Callable[[Tensor, list[Owner] | None], Any]) -> Any:
        """The model's output, with `take(tensor, types)` for each tensor.

        A dict by node type loses the types without seeds, and `types` holds the key of each other.
        """

        def visit(item: Any, types: list[Owner] | None) -> Any:
            if isinstance(item, Tensor):
                return take(item, types)
            if type(item) in (dict, OrderedDict, defaultdict):
                if item and None not in self.nodes and item.keys() <= self.nodes.keys():
                    return {k: visit(v, [k]) for k, v in item.items() if k in self.seeds}
                return {key: visit(part, types) for key, part in item.items()}
            if isinstance(item, list | tuple):
                parts = [visit(part, types) for part in item]
                return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
            return item

        return visit(out, None)


def parameters(model: Any) -> Mapping[str, inspect.Parameter]:
    forward = getattr(model, "forward", model)
    return _parameters(forward.__func__, 1) if inspect.ismethod(forward) else _read(forward, 0)


def _read(function: Callable[..., Any], skipped: int) -> Mapping[str, inspect.Parameter]:
    try:
        return dict([*inspect.signature(function).parameters.items()][skipped:])
    except (TypeError, ValueError):  # built-ins, such as torch.relu
        return {}


_parameters = functools.lru_cache(64)(_read)


def wanted_fields(model: Any, stores: Stores, named: Collection[str]) -> dict[str, str | None]:
    """For each parameter that needs an argument and is not `named`, the field that it gets.

    That is the field of its own name, less any `_dict`. Failing that, the first two get `x` and
    `edge_index`, and a lone one gets the whole batch, which is None here.
    """
    declared = [*parameters(model).values()]
    required = [p.name for p in declared if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    if not required and (not declared or declared[0].kind is declared[0].VAR_POSITIONAL):
        return {} if named else {key: key for key in _USUAL}
    required = required or [p.name for p in declared if p.name in _USUAL]
    present = {key for fields in stores.values() for key in fields}
    wanted: dict[str, str | None] = {}
    for place, name in enumerate(required):
        if name in named:
            continue
        key = name.removesuffix("_dict")
        if len(required) == 1 and (key in WHOLE or key not in present):
            wanted[name] = None
        elif key in present:
            wanted[name] = key
        elif place < len(_USUAL) and _USUAL[place] in present:
            wanted[name] = _USUAL[place]
        else:
            raise TypeError(
                f"{type(model).__name__}.forward takes {name!r}, but the graph has no such field. "
                f"Its fields are {', '.join(sorted(present))}"
            )
    return wanted


def default_arguments(
    model: Any, stores: Stores, whole: object, kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments by `wanted_fields`, with `kwargs`. They go by position where they can."""
    wanted = wanted_fields(model, stores, kwargs)
    filled = {name: whole if key is None else field(stores, key) for name, key in wanted.items()}
    if kwargs.keys().isdisjoint([*parameters(model)][: len(filled)]):
        return tuple(filled.values()), kwargs
    return (), filled | kwargs


def field(stores: Stores, key: str) -> Any:
    """A field, in a dict by type if there are types."""
    if len(stores) == 1 and None in stores:
        return stores[None].get(key)
    by_type = {owner: fields[key] for owner, fields in stores.items() if owner and key in fields}
    return by_type or stores.get(None, {}).get(key, by_type)
