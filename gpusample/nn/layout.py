"""What a batch says of its own shape: where its seeds and its hops end."""

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor

from gpusample.core.marks import is_as_sampled
from gpusample.nn.edges import Hops

Owner = str | tuple[str, str, str] | None  # a node type or an edge type; None in a `Data`
Stores = dict[Owner, dict[str, Any]]  # a batch's fields, with the deferred ones unread
LINK_FIELDS = ("edge_label_index", "src_index", "dst_pos_index", "dst_neg_index")


class Layout:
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
