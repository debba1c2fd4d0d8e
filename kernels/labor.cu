// Layer-neighbor sampling: each source has one random number, and a row takes its smallest.
//
// Every edge of a row is read, so rows are cut into pieces, and a hub is shared among many warps.
// An edge whose number is likely to be among the smallest enters the row's shortlist: a table with
// linear probing that is kept in order, and so does not depend on the order of the entries.
#include "rows.cuh"

struct Shortlists {
  const u64* repeats;  // a bit for each edge whose source came earlier in its row; null for none
  u64* cells;          // they start as NO_KEY. A row has two for each slot, and `spare` more.
  i64 width;
  i32 spare;
};

struct Shortlist {
  u64* cells;
  i64 size;
};

constexpr u64 OWN_NUMBERS = 1ull << 62;  // counters from here on are no node's

INLINE Shortlist shortlist_of(const Shortlists& lists, const Slots& slots, u32 row) {
  const i64 first = first_slot(slots, row), row_slots = first_slot(slots, row + 1) - first;
  return {own(lists.cells, lists.width) + 2 * first + (i64)lists.spare * row,
          2 * row_slots + lists.spare};
}

// The low bits of an entry, which hold the edge's place in its row.
INLINE u64 place_mask(Range range) { return ~0ull >> __clzll(range.size); }

// The edge's number in 63 bits, with its place in the low ones. A parallel edge has a number of its
// own, or it would always be drawn together with the first.
INLINE u64 entry_of(const Csr& csr, const u64* repeats, u64 key, Range range, i64 place) {
  const i64 position = range.first + place;
  const bool repeat = repeats && ((repeats[position >> 6] >> (position & 63)) & 1);
  const u64 counter = repeat ? OWN_NUMBERS + position : csr.sources[position * csr.stride];
  return ((derive(key, counter) >> 1) & ~place_mask(range)) | place;
}

// An entry starts at its expected rank less `slack`, and the larger of two moves on. Whatever does
// not fit is larger than all that stays.
INLINE void enter(Shortlist list, u64 entry, Range range, i64 slack) {
  const i64 rank = (i64)__umul64hi(entry << 1, range.size);
  for (i64 cell = max(rank - slack, (i64)0); cell < list.size && entry != NO_KEY; ++cell)
    entry = max(entry, atomicMin(list.cells + cell, entry));
}

INLINE Range row_of(const Group& group, const Csr& csr, const Nodes& frontier, const Slots& slots,
                    u32 row) {
  return whole_row(csr, own(frontier.ids, frontier.width)[count(group, slots.begin) + row]);
}

// One thread per row: counts its pieces after the first.
KERNEL count_pieces(Group group, Csr csr, Nodes frontier, Slots slots, i64 piece, i64* counts) {
  FOR_EACH(row, (u32)slots.rows) {
    const i64 size =
        row < count_rows(group, slots) ? row_of(group, csr, frontier, slots, row).size : 0;
    own(counts, slots.rows)[row] = size ? (size - 1) / piece : 0;
  }
}

// One warp per piece: first each row's first, then the others, whose running total over all batches
// is `all_totals`. That is null if no row has a second piece.
KERNEL sift_rows(Group group, Csr csr, Nodes frontier, Slots slots, Rule rule, Shortlists lists,
                 i64 piece, const i64* all_totals) {
  const i64* totals = all_totals ? own(all_totals, slots.rows) : nullptr;
  const i64 rows = count_rows(group, slots), before = totals && blockIdx.y ? totals[-1] : 0;
  const i64 pieces = rows + (totals ? totals[slots.rows - 1] - before : 0);
  const u32 warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  const u32 warps = gridDim.x * blockDim.x / 32;
  const u64 key = step_key(group, rule.rng_stream);
  for (i64 item = warp; item < pieces; item += warps) {
    const i64 later = before + item - rows;
    const u32 row = (u32)(item < rows ? item : count_up_to(totals, rows, later));
    const Range range = row_of(group, csr, frontier, slots, row);
    if (range.size <= rule.fanout) continue;
    const i64 begin = item < rows ? 0 : (totals[row] - later) * piece;
    const i64 end = min(begin + piece, (i64)range.size);
    // The longer the row, the surer its list is to fill, since one thread would read it again.
    const i64 slack = min((i64)range.size / 32, (i64)8 * lists.spare);
    const Shortlist list = shortlist_of(lists, slots, row);
    for (i64 place = begin + threadIdx.x % 32; place < end; place += 32)
      enter(list, entry_of(csr, lists.repeats, key, range, place), range, slack);
  }
}

// One thread per row: picks the first entries of its shortlist. The rare list that has too few is
// made again with more slack.
KERNEL draw_shared(Group group, Csr csr, Nodes frontier, Slots slots, Rule rule, Shortlists lists,
                   Offset* all_picks) {
  FOR_EACH(row, count_rows(group, slots)) {
    const Range range = row_of(group, csr, frontier, slots, row);
    const u32 first = first_slot(slots, row), row_slots = first_slot(slots, row + 1) - first;
    Offset* picks = own(all_picks, slots.width) + first;
    if (range.size <= rule.fanout) {
      for (u32 draw = 0; draw < row_slots; ++draw)
        picks[draw] = draw < range.size ? (Offset)draw : -1;
      continue;
    }
    const Shortlist list = shortlist_of(lists, slots, row);
    for (i64 slack = list.size + 8 * lists.spare;; slack *= 2) {
      u32 taken = 0;
      for (i64 cell = 0; cell < list.size && taken < row_slots; ++cell)
        if (list.cells[cell] != NO_KEY) picks[taken++] = list.cells[cell] & place_mask(range);
      if (taken == row_slots) break;
      const u64 key = step_key(group, rule.rng_stream);
      for (i64 cell = 0; cell < list.size; ++cell) list.cells[cell] = NO_KEY;
      for (i64 place = 0; place < range.size; ++place)
        enter(list, entry_of(csr, lists.repeats, key, range, place), range, slack);
    }
  }
}
