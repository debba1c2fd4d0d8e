"""The hop loop's operations as launches over a group. The host sees bounds, never sizes."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from gpusample.backends.cuda import structs
from gpusample.backends.cuda.arrays import Claims, DenseTables, GroupArrays, whole_words, with_front
from gpusample.backends.cuda.seeds import GroupSeeds
from gpusample.backends.protocol import Setup
from gpusample.core import tuning
from gpusample.core.capacity import Bound, Capacity
from gpusample.core.graph import Relation
from gpusample.core.plan import Draw, Mirror, Step
from gpusample.core.subgraph import HopCounts

_Rows = tuple[structs.Csr, structs.Nodes, structs.Slots, structs.Rule]  # a kernel's first arguments
_NO_TABLE = structs.Table()
_PICK_WORDS = 3  # of a Pick in sample.cu


def count_columns(setup: Setup) -> int:
    """Return how many sizes a batch records in the columns of `Group.counts`.

    They are for zero, the seeds, the merged seeds, the steps, the mirrors and failures.
    """
    mirrors = sum(isinstance(operation, Mirror) for operation in setup.plan.operations)
    return 2 + 3 * len(setup.seeds.seed_lists) + 3 * len(setup.capacity.steps) + 3 * mirrors


class CudaExpander:
    """The `Expander` of a GPU, for one group. It knows sizes only by their columns."""

    def __init__(
        self,
        setup: Setup,
        capacity: Capacity,
        arrays: GroupArrays,
        dense: dict[int, DenseTables],
        size: int,
        inputs: Sequence[structs.Inputs],
    ) -> None:
        """List the seeds, given the `inputs` of each seed list.

        `capacity` is for `size`, the most inputs that any batch of the group has.
        """
        self._setup, self._capacity, self._arrays, self._dense = setup, capacity, arrays, dense
        shape, disjoint = setup.graph.shape, setup.plan.disjoint
        self._columns = HopCounts(len(shape.num_nodes), len(shape.ends), setup.plan.blocks)
        self._bounds = {step.rng_stream: bound for step, bound in capacity.steps}
        self._edge_widths = Counter[tuple[int, bool]]()  # by relation, and whether it is induced
        self._claim_widths = [*map(whole_words, capacity.seeds)]
        for step, bound in capacity.steps:
            induced = step.draw is Draw.INDUCED
            self._edge_widths[step.relation, induced] += bound.slots
            if not (induced and disjoint):
                self._claim_widths[step.source] += whole_words(bound.slots)

        self._group_seeds = GroupSeeds(setup, capacity, arrays, self._columns.nodes, size, inputs)
        self._nodes, self._seed_columns = self._group_seeds.nodes, self._columns.nodes.copy()
        self._links = (
            self._group_seeds.links,
            self._group_seeds.records,
            self._group_seeds.num_seeds,
        )
        self._edges: dict[int, structs.Edges] = {}
        self._claims: dict[int, Claims] = {}
        self._members: dict[int, structs.Members] = {}

    def freeze(self) -> None:
        self._columns.freeze()

    def expand(self, step: Step) -> None:
        """Launch `sample_edges`, `scan_marks` and `emit_edges`, after what the draw needs first."""
        arrays, columns, bound = self._arrays, self._columns, self._bounds[step.rng_stream]
        induced = step.draw is Draw.INDUCED
        if not bound.rows or (induced and not self._nodes[step.source].width):
            return
        relation = self._setup.graph.relations[step.relation]
        csr = structs.Csr.of(relation)
        slots, rule, draws = self._measure_rows(step, bound, csr)
        if draws is not None and induced and self._setup.plan.disjoint:
            rows = csr, self._nodes[step.target], slots, rule
            return self._induce_by_seed(step, bound, rows, draws)
        if draws is not None:
            slots = slots._replace(row_ends=arrays.pack(step, draws, bound.rows, bound.slots))
        count = bound.slots
        if not count:
            return

        edges, claims = self._edges_of(step), self._claims_of(step.source)
        launcher, width = arrays.launcher, whole_words(count)
        sources = arrays.empty(width, launcher.id_dtype)
        edge_ids = arrays.empty(width, launcher.offset_dtype) if step.edge_ids else None
        slots = claims.take(slots._replace(sources=sources, edge_ids=edge_ids, width=width))
        frontier, packed = launcher.pack(self._nodes[step.target]), launcher.pack(slots)

        common, picks, firsts = (csr, frontier, packed, rule), None, _NO_TABLE
        long = not rule.replace and tuning.SHORT_ROW < step.fanout < relation.max_degree
        if step.draw is Draw.WEIGHTED:
            picks = arrays.empty(width, launcher.offset_dtype)
            trees = arrays.empty(_PICK_WORDS * width, torch.int64) if long else None
            arrays.launch_on_graph("draw_weighted", bound.rows, *common, picks, trees)
        elif step.draw is Draw.LABOR and step.fanout < relation.max_degree:
            picks, shared = arrays.empty(width, launcher.offset_dtype), step.shared_rng_stream
            _draw_shared(
                arrays, relation, bound, common[:3], rule._replace(rng_stream=shared), picks
            )
        elif long:
            firsts = arrays.hash_table(count, relation.max_degree)
            arrays.launch_on_graph("claim_draws", count, *common, firsts)
        drawing = picks, firsts, *self._links, step.exclude, claims.table, induced
        arrays.launch_on_graph("sample_edges", count, *common, *drawing)
        begin = columns.edges[step.relation]
        columns.edges[step.relation], columns.nodes[step.source] = arrays.scan(
            packed, width, begin, columns.nodes[step.source]
        )
        nodes = self._nodes[step.source]
        arrays.launch("emit_edges", count, frontier, packed, nodes, edges, claims.table)
        if self._setup.plan.blocks:
            self._sort_edges(step, begin, width, edge_ids)

    def _sort_edges(self, step: Step, begin: int, width: int, ids: Tensor | None) -> None:
        """Sort the rows of a step, whose edges begin at the count in the column `begin`.

        `ids` is a buffer for `width` edge ids, if the step keeps them.
        """
        arrays, degree = self._arrays, self._setup.graph.shape.max_degrees[step.relation]
        is_short = 0 <= step.fanout <= tuning.SHORT_ROW or degree <= tuning.SHORT_ROW
        hop = self._edges[step.relation], begin, self._columns.edges[step.relation]
        keys = arrays.empty(width, torch.int64) if is_short else arrays.keys(width)
        arrays.launch("list_edges", width, *hop, self._seed_columns[step.source], keys, ids, width)
        keys, order = (keys, None) if is_short else arrays.sort(keys, width)
        arrays.launch("sort_edges", width, *hop, keys, order, ids, width)

    def _measure_rows(
        self, step: Step, bound: Bound, csr: structs.Csr
    ) -> tuple[structs.Slots, structs.Rule, Tensor | None]:
        """Narrow the rows by time, and count each one's draws unless they have a stride."""
        arrays, plan = self._arrays, self._setup.plan
        slots = structs.Slots(*self._columns.rows(step), bound.stride, rows=bound.rows)
        rule = structs.Rule(step.rng_stream, step.fanout, plan.replace, None)
        if bound.stride and not step.timed:
            return slots, rule, None

        rule = rule._replace(ranges=arrays.empty(2 * bound.rows, arrays.launcher.offset_dtype))
        draws = None if bound.stride else arrays.empty(bound.rows, torch.int64)
        rows = csr, self._nodes[step.target], slots, rule
        timing = self._group_seeds.records, self._group_seeds.num_seeds, plan.newest
        arrays.launch_on_graph("measure_rows", bound.rows, *rows, *timing, draws)
        return slots, rule, draws

    def _induce_by_seed(self, step: Step, bound: Bound, rows: _Rows, draws: Tensor) -> None:
        arrays, shape, source = self._arrays, self._setup.graph.shape, step.source
        if source not in self._members:
            self._members[source] = _sort_members(
                arrays, self._nodes[source], self._columns.nodes[source], shape.num_nodes[source]
            )
        positions, edges = shape.num_edges[step.relation], self._edges_of(step)
        self._columns.edges[step.relation] = _induce(
            arrays, step, bound, rows, draws, self._members[source], self._links, positions, edges
        )

    def _edges_of(self, step: Step) -> structs.Edges:
        if step.relation not in self._edges:
            width = self._edge_widths[step.relation, step.draw is Draw.INDUCED]
            self._edges[step.relation] = self._arrays.edges(width, step.edge_ids)
        return self._edges[step.relation]

    def _claims_of(self, node_type: int) -> Claims:
        """Return a node type's claims, made at its first step, when it has only its seeds."""
        if claims := self._claims.get(node_type):
            return claims
        arrays, nodes, seeds = self._arrays, self._nodes[node_type], self._capacity.seeds[node_type]
        marked = arrays.marked(structs.Slots(0, 0, stride=0), self._claim_widths[node_type])
        if node_type in self._dense:
            table = self._dense[node_type].fresh(arrays, marked.width)
        else:
            table = arrays.hash_table(nodes.width, self._setup.graph.shape.num_nodes[node_type])
        num_seeds = self._group_seeds.num_seeds if self._setup.plan.disjoint else 1
        table = with_front(arrays, table, num_seeds, marked.width)
        claims = self._claims[node_type] = Claims(arrays, table, marked, whole_words(seeds))
        if known := self._columns.nodes[node_type]:
            backwards = self._setup.plan.blocks
            arrays.launch("enroll_nodes", seeds, nodes, known, claims.table, marked, backwards)
        return claims

    def drop_edges(self) -> None:
        self._columns.drop_edges()
        self._edges.clear()

    def mirror(self, mirror: Mirror) -> None:
        arrays, drawn = self._arrays, self._columns.edges
        edges, partner = (
            self._edges.get(relation) or arrays.edges(0, False)
            for relation in (mirror.relation, mirror.partner)
        )
        count = edges.width + partner.width
        if not count:
            return
        size, partner_size = drawn[mirror.relation], drawn[mirror.partner]
        slots = arrays.marked(structs.Slots(0, arrays.new_column(), stride=1), count)
        keys = arrays.keys(slots.width)
        arrays.launch("mirror_edges", count, edges, size, partner, partner_size, slots, keys)
        keys, order, total = arrays.merge(slots, keys)
        merged = arrays.edges(count, mirror.edge_ids)
        arrays.launch("emit_pairs", count, slots, keys, order, edges, size, merged)
        self._edges[mirror.relation], drawn[mirror.relation] = merged, total
        if mirror.mutual:
            reverse = merged._replace(sources=merged.targets, targets=merged.sources)
            self._edges[mirror.partner], drawn[mirror.partner] = reverse, total

    def results(self) -> tuple[list[Tensor | None], list[list[int]]]:
        """Return the arrays of a `Subgraph` after the positions, and the columns of its ends."""
        arrays = [self._group_seeds.seed_times, self._group_seeds.seed_inputs]
        for node_type, (ids, seed_indices, _) in enumerate(self._nodes):
            arrays += ids, seed_indices, self._group_seeds.places.get(node_type)
        for relation in range(len(self._columns.edges)):
            arrays += self._edges.get(relation, (None,) * 3)[:3]
        return arrays, self._columns.ends(self._setup.plan.keeps_hops)


def _draw_shared(
    arrays: GroupArrays,
    relation: Relation,
    bound: Bound,
    rows: tuple[structs.Csr, structs.Packed, structs.Packed],
    rule: structs.Rule,
    picks: Tensor,
) -> None:
    """Draw by LABOR into `picks`. `rows` are the CSR, the frontier and the slots."""
    piece, spare, totals = tuning.LABOR_PIECE, tuning.LABOR_SPARE, None
    later = (relation.max_degree - 1) // piece  # the longest row's pieces after its first
    if later:
        counts = arrays.empty(bound.rows, torch.int64)
        arrays.launch_on_graph("count_pieces", bound.rows, *rows, piece, counts)
        totals = arrays.running_total(counts, bound.rows)
    width = 2 * bound.slots + spare * bound.rows
    lists = structs.Shortlists(relation.repeats, arrays.full(width, torch.int64, -1), width, spare)
    lanes = 32 * (bound.rows + later)
    arrays.launch_on_graph("sift_rows", lanes, *rows, rule, lists, piece, totals)
    arrays.launch_on_graph("draw_shared", bound.rows, *rows, rule, lists, picks)


def _sort_members(
    arrays: GroupArrays, nodes: structs.Nodes, known: int, num_nodes: int
) -> structs.Members:
    """Sort one node type's nodes by seed index and id. Their count is in the column `known`."""
    keys = arrays.keys(nodes.width)
    arrays.launch("list_members", nodes.width, nodes, known, num_nodes, keys, nodes.width)
    return structs.Members(*arrays.sort(keys, nodes.width), nodes.width, num_nodes)


def _induce(
    arrays: GroupArrays,
    step: Step,
    bound: Bound,
    rows: _Rows,
    draws: Tensor,
    members: structs.Members,
    links: tuple[structs.Table, Tensor | None, int],
    positions: int,
    edges: structs.Edges,
) -> int:
    """Fill `edges` with a disjoint batch's induced edges, and return the column of their count.

    `rows` and `draws` are what `measure_rows` took, and `positions` counts the relation's edges.
    """
    (csr, frontier, slots, rule), width = rows, bound.slots
    members = members._replace(spans=arrays.empty(2 * bound.rows, torch.int64))
    arrays.launch_on_graph("count_probes", bound.rows, *rows, members, draws)
    slots = slots._replace(row_ends=arrays.pack(step, draws, bound.rows, width), width=width)
    if not width:
        return 0

    ends = arrays.full(width, torch.int64, 0)
    firsts, sources = (arrays.empty(width, t) for t in (arrays.launcher.offset_dtype, torch.int32))
    finds = structs.Finds(ends, firsts, sources)
    arrays.launch_on_graph(
        "probe_rows", width, csr, frontier, slots, rule, members, *links, step.exclude, finds
    )
    arrays.pack(step, ends, width, width)

    keys, sources, total = arrays.keys(width), arrays.empty(width, torch.int32), arrays.new_column()
    arrays.launch_on_graph("list_finds", width, csr, slots, finds, positions, keys, sources, total)
    keys, order = arrays.sort(keys, width)
    arrays.launch_on_graph(
        "emit_finds", width, csr, width, positions, keys, order, sources, total, edges
    )
    return total
