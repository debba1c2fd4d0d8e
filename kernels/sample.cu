// Drawing one step's edges. Work follows the sample: no kernel here walks a row it does not take.
#include "rows.cuh"

INLINE bool takes_all(const Rule& rule, Offset size) {
  return rule.fanout < 0 || (!rule.replace && size <= rule.fanout);
}

INLINE Offset count_draws(const Rule& rule, Offset size) {
  return size == 0 || takes_all(rule, size) ? size : rule.fanout;
}

// One thread per row: narrows it by time, and counts its draws if rows are to be packed.
KERNEL measure_rows(Group group, Csr csr, Nodes frontier, Slots slots, Rule rule,
                    const i64* records, i64 num_seeds, i32 newest, i64* draws) {
  const u32 begin = count(group, slots.begin), size = count_rows(group, slots);
  FOR_EACH(row, (u32)slots.rows) {
    Range range = {0, 0};
    if (row < size) range = whole_row(csr, own(frontier.ids, frontier.width)[begin + row]);
    if (row < size && csr.times) {
      const i64* times = csr.times + range.first;
      const SeedRecord& record =
          *find_record(records, num_seeds, seed_index_of(frontier, begin + row));
      const i64 stop = count_up_to(times, range.size, record.latest);
      i64 start = record.earliest > OLDEST ? count_up_to(times, stop, record.earliest - 1) : 0;
      if (newest && rule.fanout >= 0 && stop - start > rule.fanout) start = stop - rule.fanout;
      range = {(Offset)(range.first + start), (Offset)(stop - start)};
    }
    Offset* out = own(rule.ranges, 2 * slots.rows) + 2 * (i64)row;
    out[0] = range.first;
    out[1] = range.size;
    if (draws) own(draws, slots.rows)[row] = count_draws(rule, range.size);
  }
}

// One thread per entry of each batch's `size` counts, given their running total over all batches.
// Writes the batch's own, cut off at `limit`, and in the column `need` what it would have reached.
KERNEL pack_rows(Group group, const i64* all_totals, i64 size, i64 limit, i32 need, i64* ends) {
  const i64* totals = own(all_totals, size);
  const i64 before = blockIdx.y ? totals[-1] : 0;
  FOR_EACH(i, (u32)size) {
    const i64 end = totals[i] - before;
    own(ends, size)[i] = min(end, limit);
    if (i == size - 1) count(group, need) = (i32)min(end, (i64)0x7fffffff);
  }
}

// Floyd's algorithm takes, at step j, a number t(j) up to spare + j, or spare + j itself if t(j)
// was taken before. The t(j) are independent, so every step can be decided by its own thread.
INLINE Offset floyd_draw(u64 key, Offset spare, u32 step) {
  return (Offset)draw_below(key, step, (u64)spare + step + 1);
}

// t(j) was taken if an earlier step drew it too, or if it is the fallback of an earlier step whose
// own draw was taken. Short rows find out by drawing the earlier numbers again, in registers.
INLINE bool taken_before(u64 key, Offset spare, u32 step, Offset value) {
  while (step--) {
    const Offset earlier = floyd_draw(key, spare, step);
    if (earlier == value) return true;
    if (value == spare + (Offset)step) value = earlier;
  }
  return false;
}

// Long rows ask a table for the first step that drew a number; the chain has O(log step) links.
INLINE bool taken_before(u64 key, Offset spare, u32 step, Offset value, const Table& firsts,
                         u32 row) {
  while (look_up(firsts, key_of(firsts, row, value)) == step) {
    if (value < spare || value - spare >= (Offset)step) return false;
    step = (u32)(value - spare);
    value = floyd_draw(key, spare, step);
  }
  return true;
}

// One thread per slot: fills the table of the first step that drew each number of a long row.
KERNEL claim_draws(Group group, Csr csr, Nodes frontier, Slots slots, Rule rule, Table firsts) {
  const u32 begin = count(group, slots.begin), size = count_rows(group, slots);
  const u32 total = first_slot(slots, size);
  const u64 key = step_key(group, rule.rng_stream);
  FOR_EACH(slot, total) {
    const Place at = locate(slots, size, slot);
    const Id node = own(frontier.ids, frontier.width)[begin + at.row];
    const Offset spare = range_of(csr, rule, slots, at.row, node).size - rule.fanout;
    if (spare <= 0) continue;
    claim(firsts, key_of(firsts, at.row, floyd_draw(derive(key, at.row), spare, at.draw)), at.draw);
  }
}

// A weighted pick in a search tree of a row's picks. Each splits the weight around it at random, so
// the tree needs no balancing: its depth follows the logarithm of the row's total.
struct Pick {
  i64 position;
  u64 lower_weight;  // of the picks in its lower branch
  i32 lower;         // or 0 for none
  i32 higher;
};

// Draws the same picks as the sorted list of draw_weighted does, in O(log) steps each.
INLINE u32 draw_many(const u64* sums, Offset size, u64 key, u32 row_slots, Pick* tree,
                     Offset* picks) {
  u64 left = sums[size] - sums[0];
  u32 taken = 0;
  for (; left && taken < row_slots; ++taken) {
    u64 point = draw_below(key, taken, left);
    for (i32 at = taken ? 0 : -1; at >= 0;) {
      const Pick pick = tree[at];
      const bool past = sums[pick.position] - sums[0] <= point + pick.lower_weight;
      if (past) point += pick.lower_weight + (sums[pick.position + 1] - sums[pick.position]);
      at = past ? pick.higher : pick.lower;
      if (!at) break;
    }
    const i64 position = find_weighted(sums, size, point);
    const u64 weight = sums[position + 1] - sums[position];
    tree[taken] = {position, 0, 0, 0};
    for (i32 at = 0; at != (i32)taken;) {
      const bool past = tree[at].position < position;
      i32& branch = past ? tree[at].higher : tree[at].lower;
      if (!past) tree[at].lower_weight += weight;
      at = branch = branch ? branch : taken;
    }
    left -= weight;
  }
  // Rotations bring the lowest pick to the top, which lists them in order without a stack.
  i32 at = 0;
  for (u32 listed = 0; listed < taken;) {
    const i32 lower = tree[at].lower;
    if (lower) {
      tree[at].lower = tree[lower].higher;
      tree[lower].higher = at;
      at = lower;
    } else {
      picks[listed++] = (Offset)tree[at].position;
      at = tree[at].higher;
    }
  }
  return taken;
}

// One thread per row, because each draw depends on the ones before. Without replacement the picks
// are kept sorted, and a draw from the weight that is left skips their intervals. A large fanout
// gets `trees`, of one Pick for each slot.
KERNEL draw_weighted(Group group, Csr csr, Nodes frontier, Slots slots, Rule rule,
                     Offset* all_picks, i64* trees) {
  const u32 begin = count(group, slots.begin), size = count_rows(group, slots);
  FOR_EACH(row, size) {
    const Id node = own(frontier.ids, frontier.width)[begin + row];
    const Range range = range_of(csr, rule, slots, row, node);
    const u64 key = derive(step_key(group, rule.rng_stream), row);
    const u64* sums = csr.weights + range.first;
    const u32 first = first_slot(slots, row), row_slots = first_slot(slots, row + 1) - first;
    Offset* picks = own(all_picks, slots.width) + first;
    u64 left = sums[range.size] - sums[0];
    u32 taken = 0;
    if (takes_all(rule, range.size)) {
      for (Offset pick = 0; pick < range.size && taken < row_slots; ++pick)
        if (sums[pick + 1] != sums[pick]) picks[taken++] = pick;
      left = 0;
    } else if (trees) {
      taken = draw_many(sums, range.size, key, row_slots, own((Pick*)trees, slots.width) + first,
                        picks);
      left = 0;
    }
    for (; left && taken < row_slots; ++taken) {
      u64 point = draw_below(key, taken, left);
      u32 at = rule.replace ? taken : 0;
      for (; at < taken && sums[picks[at]] - sums[0] <= point; ++at)
        point += sums[picks[at] + 1] - sums[picks[at]];
      const Offset pick = (Offset)find_weighted(sums, range.size, point);
      for (u32 later = taken; later > at; --later) picks[later] = picks[later - 1];
      picks[at] = pick;
      if (!rule.replace) left -= sums[pick + 1] - sums[pick];
    }
    for (; taken < row_slots; ++taken) picks[taken] = -1;
  }
}

// The position within its range that a slot takes, or -1.
INLINE Offset pick_uniform(const Rule& rule, u64 step, Place at, Offset size, const Table& firsts) {
  if (size == 0 || takes_all(rule, size)) return (i64)at.draw < size ? (Offset)at.draw : -1;
  const u64 key = derive(step, at.row);
  if (rule.replace) return (Offset)draw_below(key, at.draw, size);
  const Offset spare = size - rule.fanout, value = floyd_draw(key, spare, at.draw);
  const bool taken = firsts.words ? taken_before(key, spare, at.draw, value, firsts, at.row)
                                  : taken_before(key, spare, at.draw, value);
  return taken ? spare + (Offset)at.draw : value;
}

// One thread per slot, so a hub is no straggler and a row's loads and stores coalesce.
//
// The smallest claim on a source wins it: that of an earlier step, or else of the slot where it
// first appears. The atomic tells a slot which claim led before it, and the slot decides which of
// the two has lost, so no second pass reads the table. A race leaves open only to whom a slot has
// lost. An induced step claims nothing, and keeps the edges whose source the batch already has.
KERNEL sample_edges(Group group, Csr csr, Nodes frontier, Slots slots, Rule rule,
                    const Offset* picks, Table firsts, Table links, const i64* records,
                    i64 num_seeds, i32 exclude, Table table, i32 induced) {
  const u32 begin = count(group, slots.begin), size = count_rows(group, slots);
  const u32 total = first_slot(slots, size);
  const u64 key = step_key(group, rule.rng_stream);
  FOR_EACH_BY_WARP(slot, total) {
    Id source = -1;
    Offset id = 0;
    u32 seed_index = 0;
    if (slot < total) {
      const Place at = locate(slots, size, slot);
      const Id node = own(frontier.ids, frontier.width)[begin + at.row];
      const Range range = range_of(csr, rule, slots, at.row, node);
      const Offset pick =
          picks ? own(picks, slots.width)[slot] : pick_uniform(rule, key, at, range.size, firsts);
      seed_index = seed_index_of(frontier, begin + at.row);
      if (pick >= 0) {
        const i64 position = (i64)(range.first + pick) * csr.stride;
        source = csr.sources[position];
        if (slots.edge_ids) id = csr.edge_ids[position];
        if (is_excluded(links, find_record(records, num_seeds, seed_index), exclude, source, node))
          source = -1;
      }
    }
    const u32 mine = slots.first_claim + slot;
    bool is_edge = false, leads = false;
    if (source >= 0) {
      const u64 wanted = key_of(table, seed_index, source);
      const u32 other = induced ? look_up(table, wanted) : claim(table, wanted, mine);
      is_edge = !induced || other < mine;
      leads = !induced && other > mine;
      if (other < mine) source = ~(Id)other;
      else if (other - slots.first_claim < total) unmark_node(slots, other);
    }
    // Slots without an edge write too: a sector that is written in part must be read from DRAM.
    own(slots.sources, slots.width)[slot] = source;
    if (slots.edge_ids) own(slots.edge_ids, slots.width)[slot] = id;
    write_marks(slots, mine, is_edge, leads);
  }
}
