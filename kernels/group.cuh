// The arrays of a group of batches. Each has one row per batch, and blockIdx.y is the batch.
// Blocks start in the order of x and then y, so few batches' tables compete for the L2 cache.
#pragma once
#include "common.cuh"

// Sizes stay on the device, in columns of `counts`. Each column is written once, by one launch,
// and the host only keeps track of which column means what. Column 0 is zero.
struct Group {
  u64 key;
  i64 first;  // the number of batch 0 within its epoch
  i32* counts;
  i32 columns;
};

struct Nodes {
  Id* ids;
  i32* seed_indices;  // which seed each node belongs to; null unless disjoint
  i64 width;
};

struct Edges {
  i32* sources;
  i32* targets;
  Offset* ids;  // null if nothing reads them
  i64 width;
};

// The places of the edges that one step may draw, numbered in output order.
//
// A slot claims its source with the number `first_claim + slot`. Claims count on from step to step
// of a node type, and so do their marks, from which any claim that has won gives its local id.
struct Slots {
  i32 begin;  // columns: the step's rows are the local nodes [begin, end)
  i32 end;
  i32 stride;           // slots per row, or 0 if rows are packed
  const i64* row_ends;  // packed only: the slots up to the end of each row
  i64 rows;             // entries per batch in arrays by row
  Id* sources;          // or ~claim, in a slot that found a smaller claim on its source
  Offset* edge_ids;
  i64 width;        // a multiple of 32
  uint4* marks;     // per 32 claims: bits of edges, bits of new nodes, and how many of each precede
  i64 mark_width;
  u32 first_claim;  // a multiple of 32
};

struct Place {
  u32 row;
  u32 draw;
};

INLINE i32& count(const Group& group, int column) {
  return group.counts[blockIdx.y * group.columns + column];
}

INLINE u64 step_key(const Group& group, i64 rng_stream) {
  return derive(derive(group.key, group.first + blockIdx.y), rng_stream);
}

template <class T> INLINE T* own(T* array, i64 width) { return array + blockIdx.y * width; }

INLINE u32 seed_index_of(const Nodes& nodes, u32 local) {
  return nodes.seed_indices ? own(nodes.seed_indices, nodes.width)[local] : 0;
}

INLINE u32 count_rows(const Group& group, const Slots& slots) {
  return count(group, slots.end) - count(group, slots.begin);
}

INLINE u32 first_slot(const Slots& slots, u32 row) {
  if (slots.stride) return row * slots.stride;
  return row ? (u32)own(slots.row_ends, slots.rows)[row - 1] : 0;
}

INLINE Place locate(const Slots& slots, u32 rows, u32 slot) {
  const u32 row = slots.stride ? slot / slots.stride
                               : (u32)count_up_to(own(slots.row_ends, slots.rows), rows, slot);
  return {row, slot - first_slot(slots, row)};
}

INLINE uint4& marks_of(const Slots& slots, u32 claim) {
  return own(slots.marks, slots.mark_width)[claim / 32];
}

// Marks start as zeros. This is called by whole warps, with claims that fill one word.
INLINE void write_marks(const Slots& slots, u32 claim, bool is_edge, bool is_new) {
  const u32 edges = __ballot_sync(ALL_LANES, is_edge), nodes = __ballot_sync(ALL_LANES, is_new);
  if (claim % 32 == 0) (uint2&)marks_of(slots, claim) = make_uint2(edges, nodes);
}

// Takes back the mark of a new node, whether it has been written yet or not. Until scan_marks
// applies them, these bits lie in the place of the count of edges.
INLINE void unmark_node(const Slots& slots, u32 claim) {
  atomicOr(&marks_of(slots, claim).z, 1u << (claim % 32));
}

INLINE bool is_set(u32 bits, u32 claim) { return (bits >> (claim % 32)) & 1; }

// How many marked claims precede this one, once scan_marks has run.
INLINE u32 rank(u32 bits, u32 before, u32 claim) {
  return before + __popc(bits & ((1u << (claim % 32)) - 1));
}
