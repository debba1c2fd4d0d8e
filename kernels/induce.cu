// The last step of disjoint induced batches: for each node, the edges from its seed's other nodes.
//
// A hub may be in every seed's subgraph, so its row is not read for each. A row gets one probe for
// each of its edges, or one for each of its seed's nodes if that is fewer. The edges that the
// probes find are then sorted into the order of the rows.
#include "rows.cuh"

// A batch's nodes of the step's source type, as sorted keys `seed_index * key_range + node`.
struct Members {
  const i64* keys;
  const i64* locals;  // of each key
  i64 width;
  i64 key_range;
  i64* spans;  // by row: its seed's first key, and their number; negative to probe for each
};

// What each probe has found.
struct Finds {
  i64* ends;       // how many edges; later, how many up to and with its own
  Offset* firsts;  // the position of one edge; or ~index into `by_source` of the first of several
  i32* sources;    // local ids
};

constexpr i64 PROBE_COST = 2;  // of a search in a row, against one among a seed's nodes

// One thread per node: writes its key, yet to be sorted.
KERNEL list_members(Group group, Nodes nodes, i32 known, i64 key_range, i64* keys, i64 width) {
  FOR_EACH(local, (u32)count(group, known)) {
    own(keys, width)[local] =
        seed_index_of(nodes, local) * key_range + own(nodes.ids, nodes.width)[local];
  }
}

// One thread per row, after measure_rows: lowers its count of draws to that of its probes.
KERNEL count_probes(Group group, Csr csr, Nodes frontier, Slots slots, Rule rule, Members members,
                    i64* draws) {
  const i64* keys = own(members.keys, members.width);
  FOR_EACH(row, count_rows(group, slots)) {
    const i64 base = seed_index_of(frontier, row) * members.key_range;
    const i64 first = count_up_to(keys, members.width, base - 1);
    const i64 size = count_up_to(keys, members.width, base + members.key_range - 1) - first;
    const Range range = range_of(csr, rule, slots, row, 0);
    const bool by_member =
        csr.by_source && range.size > PROBE_COST * size && csr.by_source[range.first] >= 0;
    i64* span = own(members.spans, 2 * slots.rows) + 2 * (i64)row;
    span[0] = first;
    span[1] = by_member ? -size : size;
    if (by_member || !size) own(draws, slots.rows)[row] = size;
  }
}

// One thread per probe. `finds.ends` starts as zeros.
KERNEL probe_rows(Group group, Csr csr, Nodes frontier, Slots slots, Rule rule, Members members,
                  Table links, const i64* records, i64 num_seeds, i32 exclude, Finds finds) {
  const u32 size = count_rows(group, slots);
  FOR_EACH(slot, first_slot(slots, size)) {
    const Place at = locate(slots, size, slot);
    const Id node = own(frontier.ids, frontier.width)[at.row];
    const Range range = range_of(csr, rule, slots, at.row, node);
    const i64* span = own(members.spans, 2 * slots.rows) + 2 * (i64)at.row;
    const i64* keys = own(members.keys, members.width) + span[0];
    const i64 base = seed_index_of(frontier, at.row) * members.key_range;
    i64 member = at.draw, edges;
    Offset first;
    Id source;
    if (span[1] < 0) {
      source = (Id)(keys[member] - base);
      const Range row = whole_row(csr, node);
      const Offset begin = find_source(csr, row, source, range.first);
      edges = find_source(csr, row, source, range.first + range.size) - begin;
      first = ~begin;
    } else {
      first = range.first + (Offset)at.draw;
      source = csr.sources[(i64)first * csr.stride];
      member = count_up_to(keys, span[1], base + source) - 1;
      edges = member >= 0 && keys[member] == base + source;
    }
    const SeedRecord* record = find_record(records, num_seeds, seed_index_of(frontier, at.row));
    if (!edges || is_excluded(links, record, exclude, source, node)) continue;
    own(finds.ends, slots.width)[slot] = edges;
    own(finds.firsts, slots.width)[slot] = first;
    own(finds.sources, slots.width)[slot] =
        (i32)own(members.locals, members.width)[span[0] + member];
  }
}

// One thread per edge found: writes its key `row * positions + position`, and its source.
KERNEL list_finds(Group group, Csr csr, Slots slots, Finds finds, i64 positions, i64* keys,
                  i32* sources, i32 total) {
  const i64* ends = own(finds.ends, slots.width);
  const u32 size = count_rows(group, slots), edges = (u32)ends[slots.width - 1];
  if (blockIdx.x == 0 && threadIdx.x == 0) count(group, total) = edges;
  FOR_EACH(edge, edges) {
    const u32 slot = (u32)count_up_to(ends, slots.width, edge);
    const Offset first = own(finds.firsts, slots.width)[slot];
    const i64 position =
        first >= 0 ? first : csr.by_source[~first + (edge - (slot ? ends[slot - 1] : 0))];
    own(keys, slots.width)[edge] = locate(slots, size, slot).row * positions + position;
    own(sources, slots.width)[edge] = own(finds.sources, slots.width)[slot];
  }
}

// One thread per edge, once the keys are sorted. `order` says where each came from.
KERNEL emit_finds(Group group, Csr csr, i64 width, i64 positions, const i64* keys, const i64* order,
                  const i32* sources, i32 total, Edges edges) {
  FOR_EACH(edge, (u32)count(group, total)) {
    const i64 key = own(keys, width)[edge];
    own(edges.sources, edges.width)[edge] = own(sources, width)[own(order, width)[edge]];
    own(edges.targets, edges.width)[edge] = (i32)(key / positions);
    if (edges.ids) own(edges.ids, edges.width)[edge] = csr.edge_ids[key % positions * csr.stride];
  }
}
