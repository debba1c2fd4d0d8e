"""The hop loop's operations as launches over a group. The host sees bounds, never sizes."""

import torch
from torch import Tensor

from gpusample.backends.cuda import structs
from gpusample.backends.cuda.arrays import Arrays, whole_words
from gpusample.backends.cuda.sampled import CudaSampled, Lender
from gpusample.backends.cuda.tables import Claims, DenseTables, with_front
from gpusample.backends.protocol import Task
from gpusample.core import tuning
from gpusample.core.capacity import LARGEST_BATCH, Bound, Capacity, check_batch_size
from gpusample.core.plan import Mirror, Step
from gpusample.core.seeds import Group

_NO_TABLE = structs.Table()


def count_columns(task: Task) -> int:
    """How many sizes a batch records: zero, seeds, merged seeds, steps and mirrors."""
    sides = len(task.seeds.sides)
    return 1 + 3 * sides + 2 * len(task.capacity.steps) + 3 * len(task.plan.mirrors or ())


class CudaSampling:
    def __init__(
        self,
        task: Task,
        arrays: Arrays,
        dense: dict[int, DenseTables],
        group: Group,
        inputs: structs.Inputs,
        lender: Lender,
    ) -> None:
        self._task, self._arrays, self._dense = task, arrays, dense
        self._group, self._inputs, self._lender = group, inputs, lender
        shape, plan, planned = task.graph.shape, task.plan, task.capacity
        types, relations = len(shape.num_nodes), len(shape.ends)
        self._size = group.largest()
        listed = task.seeds.by_type(self._size, types)
        self._bounds = Capacity(shape, plan, listed)

        widths = map(max, listed, planned.nodes) if planned.bounded else listed
        self._nodes = [arrays.nodes(width, plan.disjoint) for width in widths]
        self._edges: dict[int, structs.Edges] = {}
        self._claims: dict[int, Claims] = {}
        # Columns: the counts now, and at each call of `freeze`.
        self._known, self._drawn = [0] * types, [0] * relations
        self._node_levels: list[list[int]] = [[0] * types]
        self._edge_levels: list[list[int]] = []

        self._places: dict[int, Tensor] = {}
        self._owner_times = arrays.empty(sum(listed), torch.int64) if plan.disjoint else None
        self._owner_inputs = arrays.empty(sum(listed), torch.int32) if plan.disjoint else None
        self._owners = sum(listed)
        self._links = _NO_TABLE
        if self._size:
            self._list_seeds(listed)

    def _list_seeds(self, listed: list[int]) -> None:
        arrays, seeds = self._arrays, self._task.seeds
        types = dict.fromkeys(side.node_type for side in seeds.sides)
        widths = {kind: listed[kind] for kind in types}
        slots, keys = {}, {}
        if seeds.merged:
            slots = {kind: arrays.marked(structs.Slots(0, 0, 1), listed[kind]) for kind in types}
            widths = {kind: slots[kind].width for kind in types}
            keys = {kind: arrays.keys(slots[kind]) for kind in types}
        if seeds.merged or self._task.plan.disjoint:
            self._places = {kind: arrays.empty(widths[kind], torch.int32) for kind in types}
        if seeds.excluded:
            sources = self._task.graph.shape.num_nodes[seeds.sides[0].node_type]
            self._links = arrays.hash_table(self._size, sources)

        after = 0
        for number, (side, length) in enumerate(
            zip(seeds.sides, seeds.lengths(self._size), strict=True)
        ):
            kind, pool, total = side.node_type, side.pool, arrays.new_column()
            listing = structs.Listing(
                after,
                self._known[kind],
                total,
                keys.get(kind),
                self._places.get(kind),
                widths[kind],
                self._owner_times,
                self._owner_inputs,
                self._owners,
            )
            drawn = (
                structs.Pool(pool.size, pool.nodes, pool.times, pool.weights)
                if pool
                else structs.Pool()
            )
            partners = seeds.sides[0].ids if seeds.excluded and number else None
            arrays.over(
                "list_seeds",
                length,
                self._inputs,
                side.ids,
                drawn,
                number,
                seeds.triplets,
                self._nodes[kind],
                listing,
                partners,
                self._links,
            )
            self._known[kind] = after = total

        for kind, unsorted in keys.items():
            listing_slots = slots[kind]._replace(end=self._known[kind])
            ordered, order, self._known[kind] = arrays.merge(listing_slots, unsorted)
            outputs = self._nodes[kind], self._places[kind]
            arrays.over("emit_seeds", listed[kind], listing_slots, ordered, order, *outputs)

    def freeze(self) -> None:
        self._bounds.freeze()
        self._node_levels.append(list(self._known))
        self._edge_levels.append(list(self._drawn))

    def expand(self, step: Step) -> None:
        arrays, bounds = self._arrays, self._bounds
        bound = bounds.bound(step)
        if not bound.slots:
            return
        relation = self._task.graph.relations[step.relation]
        rows = structs.Rows(*(getattr(relation, name) for name in structs.Rows._fields))
        slots, rule, count = self._lay_out(step, bound, rows)
        if not count:
            return

        had, width = bounds.nodes[step.source], whole_words(count)
        check_batch_size(had + count)
        bounds.add(step, count)
        nodes = self._nodes[step.source] = arrays.nodes(
            bounds.nodes[step.source], self._task.plan.disjoint, self._nodes[step.source]
        )
        edges, frontier = self._room_for_edges(step), self._nodes[step.target]
        claims = self._room_for_claims(step.source, had, width)
        slots = claims.number(
            slots._replace(
                sources=arrays.empty(width, arrays.launcher.id_dtype),
                edge_ids=arrays.empty(width, arrays.launcher.offset_dtype)
                if step.edge_ids
                else None,
                width=width,
            )
        )
        common = rows, frontier, slots, rule
        picks, firsts = None, _NO_TABLE
        if step.weighted:
            picks = arrays.empty(slots.width, arrays.launcher.offset_dtype)
            arrays.over_rows("draw_weighted", bound.rows, *common, picks)
        elif not rule.replace and tuning.SHORT_ROW < step.fanout < relation.max_degree:
            firsts = arrays.hash_table(count, relation.max_degree)
            arrays.over_rows("claim_draws", count, *common, firsts)
        drawing = picks, firsts, self._links, step.exclude
        arrays.over_rows("sample_edges", count, *common, *drawing, claims.table, step.closed)
        self._drawn[step.relation], self._known[step.source] = arrays.scan(
            slots, self._drawn[step.relation], self._known[step.source]
        )
        arrays.over("emit_edges", count, frontier, slots, nodes, edges, claims.table)

    def _lay_out(
        self, step: Step, bound: Bound, rows: structs.Rows
    ) -> tuple[structs.Slots, structs.Rule, int]:
        """Numbers a step's slots. Also returns how many the largest batch can have."""
        arrays, plan = self._arrays, self._task.plan
        begin, end = (
            (level[step.target] for level in self._node_levels[-2:])
            if not step.closed
            else (0, self._known[step.target])
        )
        slots = structs.Slots(begin, end, bound.stride, rows=bound.rows)
        rule = structs.Rule(step.salt, step.fanout, plan.replace, None)
        if bound.stride and not step.ranged:
            return slots, rule, bound.slots

        rule = rule._replace(ranges=arrays.empty(2 * bound.rows, arrays.launcher.offset_dtype))
        draws = None if bound.stride else arrays.empty(bound.rows, torch.int64)
        arrays.over_rows(
            "measure_rows",
            bound.rows,
            rows,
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
        ends = draws.view(-1).cumsum(0).view_as(draws)  # along rows, torch gives each one block
        ends -= ends[:, :1] - draws[:, :1]
        count = int(ends[:, -1].max()) if bound.loose else bound.slots
        return slots._replace(row_ends=ends), rule, count

    def _room_for_edges(self, step: Step) -> structs.Edges:
        width, planned = self._bounds.edges[step.relation], self._task.capacity
        if planned.bounded and self._task.plan.keeps_hops:
            width = max(width, planned.edges[step.relation])
        edges = self._arrays.edges(width, step.edge_ids, self._edges.get(step.relation))
        self._edges[step.relation] = edges
        return edges

    def _room_for_claims(self, kind: int, had: int, width: int) -> Claims:
        """A node type's claims, begun anew from its `had` nodes if `width` more would not fit."""
        arrays, planned, keys = self._arrays, self._task.capacity, self._bounds.nodes[kind]
        if (claims := self._claims.get(kind)) and claims.has_room(width, keys):
            return claims
        known = whole_words(had)
        if planned.bounded and not claims:
            steps = (bound.slots for step, bound in planned.steps if step.source == kind)
            room = known + sum(map(whole_words, steps))
        else:
            room = tuning.CLAIMS_GROWTH * (known + width)
        marked = arrays.marked(structs.Slots(0, 0, 0), max(known + width, min(room, LARGEST_BATCH)))
        if kind in self._dense:
            table, most_keys = self._dense[kind].fresh(arrays, marked.width), 2**32
        else:
            most_keys = max(keys, planned.nodes[kind] * planned.bounded)
            table = arrays.hash_table(most_keys, self._task.graph.shape.num_nodes[kind])
        owners = self._owners if self._task.plan.disjoint else 1
        table = with_front(arrays, table, owners, marked.width)
        if self._known[kind]:
            arrays.over("enroll_nodes", had, self._nodes[kind], self._known[kind], table, marked)
        claims = self._claims[kind] = Claims(table, marked, most_keys, known)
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

    def close(self) -> CudaSampled:
        self.freeze()
        hops = self._edge_levels[1:] if self._task.plan.keeps_hops else self._edge_levels[-1:]
        nodes = [
            ([level[kind] for level in self._node_levels[1:]], ids, owners, self._places.get(kind))
            for kind, (ids, owners, _) in enumerate(self._nodes)
        ]
        edges = [
            ([level[relation] for level in hops], *self._edges.get(relation, (None,) * 3)[:3])
            for relation in range(len(self._drawn))
        ]
        seeds = self._inputs.positions, self._owner_times, self._owner_inputs
        return CudaSampled(
            self._group, self._arrays.group.counts, seeds, nodes, edges, self._lender
        )
