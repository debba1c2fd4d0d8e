"""The hop loop's operations as launches over a group. The host sees bounds, never sizes."""

import operator

import torch
from torch import Tensor

from gpusample.backends.cuda import structs
from gpusample.backends.cuda.arrays import Arrays, whole_words
from gpusample.backends.cuda.tables import Claims, DenseTables, with_front
from gpusample.backends.protocol import Setup
from gpusample.core import tuning
from gpusample.core.capacity import LARGEST_BATCH, Bound, Capacity, check_batch_size
from gpusample.core.plan import Draw, Mirror, Step
from gpusample.core.seeds import LinkSeeds

_NO_TABLE = structs.Table()
_CSR_FIELDS = operator.attrgetter(*structs.Csr._fields)


def count_columns(setup: Setup) -> int:
    """How many sizes a batch records: zero, seeds, merged seeds, steps and mirrors."""
    mirrors = sum(isinstance(operation, Mirror) for operation in setup.plan.operations)
    return 1 + 3 * len(setup.seeds.sides) + 2 * len(setup.capacity.steps) + 3 * mirrors


class CudaSampling:
    """One group while it is being sampled."""

    def __init__(
        self,
        setup: Setup,
        arrays: Arrays,
        dense: dict[int, DenseTables],
        size: int,
        inputs: structs.Inputs,
    ) -> None:
        """Lists the seeds. `size` is the most inputs in any batch."""
        self._setup, self._arrays, self._dense = setup, arrays, dense
        self._size, self._inputs = size, inputs
        shape, plan, planned = setup.graph.shape, setup.plan, setup.capacity
        types, relations = len(shape.num_nodes), len(shape.ends)
        listed = setup.seeds.by_type(self._size, types)
        self._bounds = Capacity(shape, plan, listed)

        widths = map(max, listed, planned.nodes) if planned.bounded else listed
        self._nodes = [arrays.nodes(width, plan.disjoint) for width in widths]
        self._edges: dict[int, structs.Edges] = {}
        self._claims: dict[int, Claims] = {}
        # Columns: the counts now, and at each call of `freeze`.
        self._known, self._drawn = [0] * types, [0] * relations
        self._node_ends: list[list[int]] = [[0] * types]
        self._edge_ends: list[list[int]] = []

        self._places: dict[int, Tensor] = {}
        self._owner_times = arrays.empty(sum(listed), torch.int64) if plan.disjoint else None
        self._owner_inputs = arrays.empty(sum(listed), torch.int32) if plan.disjoint else None
        self._owners = sum(listed)
        self._links = _NO_TABLE
        if self._size:
            self._list_seeds(listed)

    def _list_seeds(self, listed: list[int]) -> None:
        arrays, seeds = self._arrays, self._setup.seeds
        types = dict.fromkeys(side.node_type for side in seeds.sides)
        widths = {node_type: listed[node_type] for node_type in types}
        slots, keys = {}, {}
        merged = excluded = triplets = False
        if isinstance(seeds, LinkSeeds):
            merged, excluded, triplets = seeds.merged, any(seeds.exclude), seeds.triplets
        if merged:
            slots = {
                node_type: arrays.marked(structs.Slots(0, 0, 1), listed[node_type])
                for node_type in types
            }
            widths = {node_type: slots[node_type].width for node_type in types}
            keys = {node_type: arrays.keys(slots[node_type]) for node_type in types}
        if merged or self._setup.plan.disjoint:
            self._places = {
                node_type: arrays.empty(widths[node_type], torch.int32) for node_type in types
            }
        if excluded:
            sources = self._setup.graph.shape.num_nodes[seeds.sides[0].node_type]
            self._links = arrays.hash_table(self._size, sources)

        after = 0
        for number, (side, length) in enumerate(
            zip(seeds.sides, seeds.lengths(self._size), strict=True)
        ):
            node_type, pool, total = side.node_type, side.pool, arrays.new_column()
            listing = structs.Listing(
                after,
                self._known[node_type],
                total,
                keys.get(node_type),
                self._places.get(node_type),
                widths[node_type],
                self._owner_times,
                self._owner_inputs,
                self._owners,
            )
            drawn = (
                structs.Pool(pool.size, pool.nodes, pool.times, pool.weights)
                if pool
                else structs.Pool()
            )
            partners = seeds.sides[0].ids if excluded and number else None
            arrays.over(
                "list_seeds",
                length,
                self._inputs,
                side.ids,
                drawn,
                number,
                triplets,
                self._nodes[node_type],
                listing,
                partners,
                self._links,
            )
            self._known[node_type] = after = total

        for node_type, unsorted in keys.items():
            listing_slots = slots[node_type]._replace(end=self._known[node_type])
            ordered, order, self._known[node_type] = arrays.merge(listing_slots, unsorted)
            outputs = self._nodes[node_type], self._places[node_type]
            arrays.over("emit_seeds", listed[node_type], listing_slots, ordered, order, *outputs)

    def freeze(self) -> None:
        self._bounds.freeze()
        self._node_ends.append(list(self._known))
        self._edge_ends.append(list(self._drawn))

    def expand(self, step: Step) -> None:
        arrays, bounds = self._arrays, self._bounds
        bound = bounds.bound(step)
        if not bound.slots:
            return
        relation = self._setup.graph.relations[step.relation]
        csr = structs.Csr(*_CSR_FIELDS(relation))
        slots, rule, count = self._lay_out(step, bound, csr)
        if not count:
            return

        had, width = bounds.nodes[step.source], whole_words(count)
        check_batch_size(had + count)
        bounds.add(step, count)
        nodes = self._nodes[step.source] = arrays.nodes(
            bounds.nodes[step.source], self._setup.plan.disjoint, self._nodes[step.source]
        )
        edges, claims = self._room_for_edges(step), self._room_for_claims(step.source, had, width)
        launcher = arrays.launcher
        sources = arrays.empty(width, launcher.id_dtype)
        edge_ids = arrays.empty(width, launcher.offset_dtype) if step.edge_ids else None
        numbered = structs.Slots(*slots[:5], sources, edge_ids, width, *claims.take(width))
        frontier, packed = launcher.pack(self._nodes[step.target]), launcher.pack(numbered)

        common, picks, firsts = (csr, frontier, packed, rule), None, _NO_TABLE
        if step.draw is Draw.WEIGHTED:
            picks = arrays.empty(width, launcher.offset_dtype)
            arrays.over_graph("draw_weighted", bound.rows, *common, picks)
        elif not rule.replace and tuning.SHORT_ROW < step.fanout < relation.max_degree:
            firsts = arrays.hash_table(count, relation.max_degree)
            arrays.over_graph("claim_draws", count, *common, firsts)
        drawing, closed = (picks, firsts, self._links, step.exclude), step.draw is Draw.CLOSED
        arrays.over_graph("sample_edges", count, *common, *drawing, claims.table, closed)
        self._drawn[step.relation], self._known[step.source] = arrays.scan(
            packed, width, self._drawn[step.relation], self._known[step.source]
        )
        arrays.over("emit_edges", count, frontier, packed, nodes, edges, claims.table)

    def _lay_out(
        self, step: Step, bound: Bound, csr: structs.Csr
    ) -> tuple[structs.Slots, structs.Rule, int]:
        """Numbers a step's slots. Also returns how many the largest batch can have."""
        arrays, plan = self._arrays, self._setup.plan
        begin, end = (
            (ends[step.target] for ends in self._node_ends[-2:])
            if step.draw is not Draw.CLOSED
            else (0, self._known[step.target])
        )
        slots = structs.Slots(begin, end, bound.stride, rows=bound.rows)
        rule = structs.Rule(step.salt, step.fanout, plan.replace, None)
        if bound.stride and not step.timed:
            return slots, rule, bound.slots

        rule = rule._replace(ranges=arrays.empty(2 * bound.rows, arrays.launcher.offset_dtype))
        draws = None if bound.stride else arrays.empty(bound.rows, torch.int64)
        arrays.over_graph(
            "measure_rows",
            bound.rows,
            csr,
            self._nodes[step.target],
            slots,
            rule,
            self._owner_times,
            self._owners,
            plan.window,
            plan.newest,
            draws,
        )
        if draws is None:
            return slots, rule, bound.slots
        row_ends = arrays.row_ends(draws, bound.rows)
        count = arrays.read_slots(step, row_ends) if bound.loose else bound.slots
        return slots._replace(row_ends=row_ends), rule, count

    def _room_for_edges(self, step: Step) -> structs.Edges:
        width, planned = self._bounds.edges[step.relation], self._setup.capacity
        if planned.bounded and self._setup.plan.keeps_hops:
            width = max(width, planned.edges[step.relation])
        edges = self._arrays.edges(width, step.edge_ids, self._edges.get(step.relation))
        self._edges[step.relation] = edges
        return edges

    def _room_for_claims(self, node_type: int, had: int, width: int) -> Claims:
        """A node type's claims, begun anew from its `had` nodes if `width` more would not fit."""
        arrays, planned, keys = self._arrays, self._setup.capacity, self._bounds.nodes[node_type]
        if (claims := self._claims.get(node_type)) and claims.has_room(width, keys):
            return claims
        known = whole_words(had)
        if planned.bounded and not claims:
            steps = (bound.slots for step, bound in planned.steps if step.source == node_type)
            room = known + sum(map(whole_words, steps))
        else:
            room = tuning.CLAIMS_GROWTH * (known + width)
        marked = arrays.marked(structs.Slots(0, 0, 0), max(known + width, min(room, LARGEST_BATCH)))
        if node_type in self._dense:
            table, most_keys = self._dense[node_type].fresh(arrays, marked.width), 2**32
        else:
            most_keys = max(keys, planned.nodes[node_type] * planned.bounded)
            table = arrays.hash_table(most_keys, self._setup.graph.shape.num_nodes[node_type])
        owners = self._owners if self._setup.plan.disjoint else 1
        table = with_front(arrays, table, owners, marked.width)
        claims = self._claims[node_type] = Claims(arrays, table, marked, most_keys, known)
        if self._known[node_type]:
            arrays.over(
                "enroll_nodes",
                had,
                self._nodes[node_type],
                self._known[node_type],
                claims.table,
                marked,
            )
        return claims

    def drop_edges(self) -> None:
        self._bounds.drop_edges()
        self._edges.clear()
        self._drawn = [0] * len(self._drawn)

    def mirror(self, mirror: Mirror) -> None:
        arrays = self._arrays
        self._bounds.mirror(mirror)
        if not (count := self._bounds.edges[mirror.relation]):
            return
        check_batch_size(count)
        edges, partner = (
            self._edges.get(relation) or arrays.edges(0, False)
            for relation in (mirror.relation, mirror.partner)
        )
        size, partner_size = self._drawn[mirror.relation], self._drawn[mirror.partner]
        slots = arrays.marked(structs.Slots(0, arrays.new_column(), 1), count)
        keys = arrays.keys(slots)
        arrays.over("mirror_edges", count, edges, size, partner, partner_size, slots, keys)
        keys, order, total = arrays.merge(slots, keys)
        merged = arrays.edges(count, mirror.edge_ids)
        arrays.over("emit_pairs", count, slots, keys, order, edges, size, merged)
        self._edges[mirror.relation], self._drawn[mirror.relation] = merged, total
        if mirror.mutual:
            reverse = merged._replace(sources=merged.targets, targets=merged.sources)
            self._edges[mirror.partner], self._drawn[mirror.partner] = reverse, total

    def results(self) -> tuple[list[Tensor | None], list[list[int]]]:
        """The arrays of a `Subgraph` after the positions, and the columns that hold its ends."""
        self.freeze()
        arrays = [self._owner_times, self._owner_inputs]
        for node_type, (ids, owners, _) in enumerate(self._nodes):
            arrays += ids, owners, self._places.get(node_type)
        for relation in range(len(self._drawn)):
            arrays += self._edges.get(relation, (None,) * 3)[:3]
        hops = self._edge_ends[1:] if self._setup.plan.keeps_hops else self._edge_ends[-1:]
        ends = [[after[n] for after in self._node_ends[1:]] for n in range(len(self._nodes))]
        return arrays, ends + [[after[n] for after in hops] for n in range(len(self._drawn))]
