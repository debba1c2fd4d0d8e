// The graph's rows, and the part of each that a step may draw from.
#pragma once
#include "group.cuh"
#include "table.cuh"

struct Csr {
  const Offset* offsets;
  const Id* sources;
  const Offset* edge_ids;
  const i64* times;
  const u64* weights;
  const Offset* by_source;
  i32 stride;
};

// What a step draws from each row.
struct Rule {
  i64 rng_stream;
  i32 fanout;
  i32 replace;
  Offset* ranges;  // by row: its first eligible position and how many there are; or null for all
};

struct Range {
  Offset first;
  Offset size;
};

// What a timed batch records of each seed, as three words.
struct SeedRecord {
  i64 earliest;  // the first and last times that it may sample
  i64 latest;
  u64 link;  // the key of its input, if steps exclude that
};

INLINE const SeedRecord* find_record(const i64* records, i64 num_seeds, u32 seed_index) {
  return records ? own((const SeedRecord*)records, num_seeds) + seed_index : nullptr;
}

constexpr int EXCLUDE_TARGETS = 1, EXCLUDE_REVERSES = 2;

INLINE Range whole_row(const Csr& csr, Id node) {
  const Offset first = csr.offsets[node];
  return {first, csr.offsets[(i64)node + 1] - first};
}

INLINE Range range_of(const Csr& csr, const Rule& rule, const Slots& slots, u32 row, Id node) {
  if (!rule.ranges) return whole_row(csr, node);
  const Offset* range = own(rule.ranges, 2 * slots.rows) + 2 * (i64)row;
  return {range[0], range[1]};
}

// The first index of a row in `by_source` whose edge is not before (source, position).
INLINE Offset find_source(const Csr& csr, Range row, Id source, Offset position) {
  Offset low = row.first, high = row.first + row.size;
  while (low < high) {
    const Offset middle = low + (high - low) / 2, at = csr.by_source[middle];
    const Id found = csr.sources[(i64)at * csr.stride];
    if (found < source || (found == source && at < position)) low = middle + 1;
    else high = middle;
  }
  return low;
}

// Whether the graph has an edge from `source` to `target`. A row that has no index is read whole.
INLINE bool has_edge(const Csr& csr, Id source, Id target) {
  const Range row = whole_row(csr, target);
  const Offset end = row.first + row.size;
  if (row.size && csr.by_source && csr.by_source[row.first] >= 0) {
    const Offset at = find_source(csr, row, source, 0);
    return at < end && csr.sources[(i64)csr.by_source[at] * csr.stride] == source;
  }
  bool found = false;
  for (Offset at = row.first; at < end; ++at) found |= csr.sources[(i64)at * csr.stride] == source;
  return found;
}

// With time, a seed excludes only its own link, since the batch's others may be its history.
INLINE bool is_link(const Table& links, const SeedRecord* record, Id source, Id target) {
  const u64 key = key_of(links, target, source);
  return record ? record->link == key : find(links, key) != nullptr;
}

INLINE bool is_excluded(const Table& links, const SeedRecord* record, i32 exclude, Id source,
                        Id target) {
  return ((exclude & EXCLUDE_TARGETS) && is_link(links, record, source, target)) ||
         ((exclude & EXCLUDE_REVERSES) && is_link(links, record, target, source));
}
