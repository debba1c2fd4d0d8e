// Building the CSR, a chunk of edges at a time: count the rows, then place each edge in its row.
#include "common.cuh"

INLINE void increment(i32* counter) { atomicAdd(counter, 1); }
INLINE void increment(i64* counter) { atomicAdd((u64*)counter, 1ull); }

// counts[id] += 1 for each id, all of which are in range.
KERNEL count_ids(const i64* ids, i32 size, Offset* counts) {
  FOR_EACH(i, (u32)size) increment(counts + ids[i]);
}

// `targets` is the chunk's, stably sorted, and `order` says where each came from. An edge's rank
// among its equals gives its place behind the row's cursor, so rows keep the input order.
KERNEL place_edges(const i64* sources, const i64* targets, const i64* order, i32 size, i64 first,
                   const Offset* cursors, Id* row_sources, Offset* row_edge_ids, i32 stride) {
  FOR_EACH(i, (u32)size) {
    const i64 target = targets[i], edge = order[i];
    const i64 at = (cursors[target] + (i - count_up_to(targets, i, target - 1))) * stride;
    row_sources[at] = (Id)sources[edge];
    if (row_edge_ids) row_edge_ids[at] = (Offset)(first + edge);
  }
}
