"""Reads the layout of a batch: its seeds, its links, and where its hops end."""

import functools
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch_geometric import EdgeIndex

from gpusample.core.changes import is_as_sampled
from gpusample.nn.arguments import Stores
from gpusample.nn.tracing.indexes import Indexes, Lanes, Order, Run, Runs
from gpusample.nn.tracing.tensors import is_dense, is_on_host, like_sequence, storage_of
from gpusample.pyg.graph import TypeName

CutTensor = Callable[[Tensor, list[TypeName] | None], Any]
LINK_FIELDS = ("edge_label_index", "src_index", "dst_pos_index", "dst_neg_index")
_MATRICES = ("adj_t", "adj")


class BatchLayout:
    """The sizes of one batch. With `fixed`, nothing may be read from the device."""

    def __init__(self, stores: Stores, fixed: bool) -> None:
        self.stores, self.fixed = stores, fixed
        self.nodes: dict[TypeName, int] = {
            owner: fields["n_id"].size(0)
            for owner, fields in stores.items()
            if not isinstance(owner, tuple) and isinstance(fields.get("n_id"), Tensor)
        }
        self._links: list[tuple[Tensor, list[TypeName]]] = []  # each with the type of each row
        # Its edges are not in the sampler's order, so counting them is worth a wait.
        self.has_other_edges = any(key in own for own in stores.values() for key in _MATRICES)
        self.seeds: dict[TypeName, int] = {}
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

    def _add_links(self, types: set[TypeName], owners: list[TypeName]) -> None:
        for owner in dict.fromkeys(owners):
            fields = self.stores.get(owner, {})
            ends: list[TypeName] = [owner[0], owner[-1]] if isinstance(owner, tuple) else [owner]
            self._links += [(fields[key], ends) for key in LINK_FIELDS if key in fields]
        for owner in types & self.nodes.keys() if self._links else ():
            if (counts := self.stores[owner].get("num_sampled_nodes")) is not None:
                self.seeds[owner] = counts[0]
            elif self.fixed:
                self.seeds[owner] = self.nodes[owner]
            else:
                self.seeds[owner] = min(self._linked(owner, owners[0]), self.nodes[owner])

    def _linked(self, owner: TypeName, edge_type: TypeName) -> int:
        """Return how many leading rows of a node type the links reach."""
        ids = [self.stores[owner][key] for key in LINK_FIELDS[1:] if key in self.stores[owner]]
        if not ids:
            ends = (edge_type[0], edge_type[-1]) if edge_type else (None, None)
            pairs = self.stores[edge_type]["edge_label_index"]
            ids = [row for row, end in zip(pairs, ends, strict=True) if end == owner]
        return max((int(part.max()) + 1 for part in ids if part.numel()), default=0)

    def counts(self) -> Iterator[int]:
        """Yield the numbers of nodes, edges and links, and those up to each hop."""
        yield from (*self.nodes.values(), *self.edge_and_link_counts())
        for fields in self.stores.values():
            for key in ("num_sampled_nodes", "num_sampled_edges"):
                if isinstance(own := fields.get(key), list | tuple):
                    yield from itertools.accumulate(own)

    def promise_facts(self, indexes: Indexes) -> None:
        """Say what the batch's counts tell about its edges and links, should that be needed."""
        for owner, fields in self.stores.items():
            if isinstance(given := fields.get("edge_index"), Tensor):
                edges = given.as_tensor() if isinstance(given, EdgeIndex) else given
                is_sampled = not self.fixed and is_as_sampled(given)
                self.has_other_edges |= not is_sampled
                indexes.promise(edges, functools.partial(self._by_hop, owner, edges, is_sampled))
        for ids, types in self._links:
            if ids.is_contiguous() and (self.fixed or (ids.is_cuda and is_as_sampled(ids))):
                lanes = ids.view(len(types), -1)
                indexes.promise(lanes, functools.partial(self._of_links, lanes, types))

    def _of_links(self, ids: Tensor, types: list[TypeName]) -> Lanes:
        bounds = [self.seeds.get(owner, 0) for owner in types]
        for lane, bound in zip(ids, bounds, strict=True) if self.fixed else ():
            torch._assert_async(((lane >= 0) & (lane < bound)).all(), "a link is not between seeds")
        return [[Run(ids.size(1), 0, bound, Order.ANY)] for bound in bounds]

    def _by_hop(self, owner: TypeName, edges: Tensor, is_sampled: bool) -> Lanes:
        """Return the runs of both rows of an `edge_index`, if it is in the order of its hops."""
        ends = (owner[0], owner[-1]) if isinstance(owner, tuple) else (None, None)
        counts: Any = [self.stores[owner].get("num_sampled_edges")]
        counts += [self.stores.get(end, {}).get("num_sampled_nodes") for end in ends]
        sources: Runs = []
        targets: Runs = []
        has_counts = all(isinstance(own, list | tuple) and own for own in counts)
        if has_counts and edges.shape[:-1] == (2,):
            starts, stops = ([0, *itertools.accumulate(own)] for own in counts[1:])
            if len(counts[0]) + 2 == len(starts) == len(stops) and sum(counts[0]) == edges.size(1):
                hops = [(hop, count) for hop, count in enumerate(counts[0]) if count]
                sources = [Run(count, 0, starts[hop + 2], Order.ANY) for hop, count in hops]
                targets = [
                    Run(count, stops[hop], stops[hop + 1], Order.ASCENDING) for hop, count in hops
                ]
        if targets and ((is_sampled and edges.is_cuda) or self._holds(edges, sources, targets)):
            return [sources, targets]
        self.has_other_edges |= bool(edges.numel())
        return [None, None]

    def _holds(self, edges: Tensor, source_runs: Runs, target_runs: Runs) -> bool:
        """Check the runs. With `fixed` they have to hold, and the device asserts that they do."""
        on_host = is_on_host(edges)  # where NumPy is several times as quick
        sources, targets = edges.numpy() if on_host else edges
        holds, end = [(targets[1:] >= targets[:-1]).all(), sources.min() >= 0], 0
        for source, target in zip(source_runs, target_runs, strict=True):
            begin, end = end, end + source.length
            own = targets[begin:end]  # a single element would fix a compiler's symbol
            holds += [own[:1].min() >= target.low, own[-1:].max() < target.high]
            holds.append(sources[begin:end].max() < source.high)
        if on_host or not self.fixed:
            return all(holds) if on_host else bool(torch.stack(holds).all())
        torch._assert_async(
            torch.stack(holds).all(),
            "edge_index is no longer in the order of the batch's hops, which a compiled or "
            "captured trim needs: delete batch.num_sampled_edges, and it runs whole",
        )
        return True

    def type_of_ids(self, ids: Tensor) -> TypeName:
        """Return the node type of ids that are part of a row of a relation's `edge_index`."""
        for owner, fields in self.stores.items():
            edges: Any = fields.get("edge_index")
            if (
                isinstance(owner, tuple)
                and is_dense(edges)
                and storage_of(edges) == storage_of(ids)
            ):
                place = ids.storage_offset() - edges.storage_offset()
                if 0 <= place < edges.stride(0) + edges.size(1):
                    return owner[0] if place < edges.stride(0) else owner[-1]
        return None

    def edge_and_link_counts(self) -> list[int]:
        """Return the number of edges in each relation, and each size that the links have."""
        lists = [
            fields.get(key) for fields in self.stores.values() for key in ("edge_index", "e_id")
        ]
        counts = [own.size(-1) for own in lists if isinstance(own, Tensor)]
        return counts + [size for own, _ in self._links for size in (own.size(-1), own.numel())]

    def cut(self, item: Any, take: CutTensor, types: list[TypeName] | None = None) -> Any:
        """Return the model's output, with `take(tensor, types)` for each tensor.

        A dict by node type loses the types without seeds, and `types` holds the key of each other.
        """
        if isinstance(item, Tensor):
            return take(item, types)
        if type(item) in (dict, OrderedDict, defaultdict):
            if item and None not in self.nodes and item.keys() <= self.nodes.keys():
                return {k: self.cut(v, take, [k]) for k, v in item.items() if k in self.seeds}
            return {key: self.cut(part, take, types) for key, part in item.items()}
        if isinstance(item, list | tuple):
            return like_sequence(item, [self.cut(part, take, types) for part in item])
        return item
