// Writes all outputs of one batch in one launch: ids, masks and gathered attributes.
// Job and its kinds are specified in backends/protocol.py.
#include "common.cuh"

constexpr int GATHER = 0, IDS = 1;
constexpr int IN_FLIGHT = 4;  // loads that each thread issues before its first store

struct Job {
  char* out;
  const char* index;
  const char* source;
  const i32* cache_places;
  const char* cache;
  u64* cache_hits;
  i32 kind;
  i32 rows;
  i32 row_bytes;
  i32 index_width;
  i32 unit;    // bytes that a thread moves at a time; they divide row_bytes and every address
  i32 layout;  // where in Jobs::layouts: the number of levels, then the Layout; 0 for none
  i32 nodes;
  i32 shift;
};

struct Jobs {
  Job jobs[24];
  u32 tile_ends[24];
  i32 layouts[128];
};

// One level of a layout.
struct Level {
  i32 number;
  i32 real_begin;
  i32 real_size;
  i32 begin;
  i32 size;
};

enum class By { real_row, padded_row, number };

// The level that holds a row, or has a number; else the last.
template <By by> INLINE Level find_level(const Jobs& all, int layout, i32 wanted) {
  Level level = {0, 0, 0, 0, 0};
#pragma unroll 1
  for (;; ++level.number) {
    const i32 real_end = all.layouts[layout + 1 + 2 * level.number];
    const i32 end = all.layouts[layout + 2 + 2 * level.number];
    level.real_size = real_end - level.real_begin;
    level.size = end - level.begin;
    const i32 limit = by == By::real_row ? real_end : by == By::padded_row ? end : level.number + 1;
    if (wanted < limit || level.number + 1 == all.layouts[layout]) return level;
    level.real_begin = real_end;
    level.begin = end;
  }
}

// The real row that an output row shows, or -1 for padding and beyond the end.
INLINE i32 real_row(const Jobs& all, const Job& job, u32 row) {
  if (row >= (u32)job.rows) return -1;
  if (!job.layout) return row;
  const Level level = find_level<By::padded_row>(all, job.layout, row);
  const i32 within = row - level.begin;
  return within < level.real_size ? level.real_begin + within : -1;
}

INLINE i64 read_index(const Job& job, i32 row) {
  if (row < 0) return -1;
  return job.index_width == 4 ? ((const i32*)job.index)[row] : ((const i64*)job.index)[row];
}

// Consecutive threads move consecutive units of the output, so loads and stores both coalesce.
template <class Unit> INLINE void gather_rows(const Jobs& all, const Job& job, u64 first) {
  const u32 units = job.row_bytes / sizeof(Unit);
  const u32 first_row = (u32)(first / units), skipped = (u32)(first % units) + threadIdx.x;
  i64 ids[IN_FLIGHT];
  Unit values[IN_FLIGHT];
#pragma unroll
  for (int k = 0; k < IN_FLIGHT; ++k)
    ids[k] = read_index(job, real_row(all, job, first_row + (skipped + k * blockDim.x) / units));
  u32 hits = 0;
#pragma unroll
  for (int k = 0; k < IN_FLIGHT; ++k) {
    const u32 column = (skipped + k * blockDim.x) % units;
    const char* row = job.source + ids[k] * job.row_bytes;
    if (job.cache) {
      const i64 place = ids[k] < 0 ? -1 : job.cache_places[ids[k]];
      if (place >= 0) row = job.cache + place * job.row_bytes;
      hits += __popc(__ballot_sync(ALL_LANES, place >= 0 && column == 0));
    }
    values[k] = Unit{};
    if (ids[k] >= 0) values[k] = __ldg((const Unit*)row + column);
  }
#pragma unroll
  for (int k = 0; k < IN_FLIGHT; ++k) {
    const u64 at = first + k * blockDim.x + threadIdx.x;
    if (at < (u64)job.rows * units) ((Unit*)job.out)[at] = values[k];
  }
  if (hits && threadIdx.x % 32 == 0) atomicAdd(job.cache_hits, (u64)hits);
}

// Where the end of an edge lies among padded nodes. `local` is -1 for a padding edge.
INLINE i32 padded_end(const Jobs& all, const Job& job, u32 row, i32 local) {
  if (local >= 0) {
    const Level level = find_level<By::real_row>(all, job.nodes, local);
    return local - level.real_begin + level.begin;
  }
  const Level hop = find_level<By::padded_row>(all, job.layout, row);
  const Level level = find_level<By::number>(all, job.nodes, hop.number + job.shift);
  const u64 number = row - hop.begin - hop.real_size, edges = hop.size - hop.real_size;
  return level.begin + level.real_size + (i32)(number * (level.size - level.real_size) / edges);
}

INLINE void write_values(const Jobs& all, const Job& job, u32 first) {
  i32 rows[IN_FLIGHT];
  i64 values[IN_FLIGHT];
#pragma unroll
  for (int k = 0; k < IN_FLIGHT; ++k) {
    rows[k] = real_row(all, job, first + k * blockDim.x + threadIdx.x);
    values[k] = job.kind == IDS ? read_index(job, rows[k]) : (i64)job.source;
  }
#pragma unroll
  for (int k = 0; k < IN_FLIGHT; ++k) {
    const u32 row = first + k * blockDim.x + threadIdx.x;
    if (row >= (u32)job.rows) break;
    i64 value = values[k];
    if (job.nodes) value = padded_end(all, job, row, (i32)value);
    else if (rows[k] < 0) value = 0;
    else if (job.kind == IDS && job.source) value = ((const i32*)job.source)[value];
    if (job.row_bytes == 8) ((i64*)job.out)[row] = value;
    else if (job.row_bytes == 4) ((i32*)job.out)[row] = (i32)value;
    else job.out[row] = (char)value;
  }
}

// A tile is IN_FLIGHT * blockDim.x units of one job. Usually each block has one.
KERNEL finish_batch(Jobs all, u32 tiles) {
  int number = 0;
#pragma unroll 1
  for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    while (tile >= all.tile_ends[number]) ++number;
    const Job& job = all.jobs[number];
    const u64 first =
        (u64)(tile - (number ? all.tile_ends[number - 1] : 0)) * IN_FLIGHT * blockDim.x;
    if (job.kind != GATHER) write_values(all, job, (u32)first);
    else if (job.unit == 16) gather_rows<uint4>(all, job, first);
    else if (job.unit == 8) gather_rows<u64>(all, job, first);
    else if (job.unit == 4) gather_rows<u32>(all, job, first);
    else if (job.unit == 2) gather_rows<unsigned short>(all, job, first);
    else gather_rows<unsigned char>(all, job, first);
  }
}
