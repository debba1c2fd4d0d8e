// Writes all outputs of one batch in one launch: ids, masks and gathered attributes. Rows that lie
// in host memory follow in a second, small one.
// Job and its operations are specified in backends/protocol.py.
#include "common.cuh"

constexpr int GATHER = 0, IDS = 1;
constexpr int IN_FLIGHT = 4;  // pieces that each thread loads before its first store

struct Job {
  char* out;  // this and the next four differ from batch to batch
  const char* index;
  const char* source;
  i32 rows;
  i32 index_width;
  const i32* cache_places;
  const char* cache;
  u64* cache_hits;
  i32 operation;
  i32 row_bytes;
  i32 unit;    // bytes that a thread loads at a time; they divide row_bytes and every address
  i32 piece;   // bytes that it stores at a time: a unit, or 16 if a row has at least that many
  i32 layout;  // where in Jobs::layouts: the number of hops, then the Layout; 0 for none
  i32 nodes;
  i32 shift;
};

struct Jobs {
  Job jobs[24];
  u32 tile_ends[24];
  i32 layouts[128];
};

// One hop of a layout.
struct Hop {
  i32 number;
  i32 real_begin;
  i32 real_size;
  i32 begin;
  i32 size;
};

enum class By { real_row, padded_row, number };

// The hop that holds a row, or has a number; else the last.
template <By by> INLINE Hop find_hop(const Jobs& all, int layout, i32 wanted) {
  Hop hop = {0, 0, 0, 0, 0};
#pragma unroll 1
  for (;; ++hop.number) {
    const i32 real_end = all.layouts[layout + 1 + 2 * hop.number];
    const i32 end = all.layouts[layout + 2 + 2 * hop.number];
    hop.real_size = real_end - hop.real_begin;
    hop.size = end - hop.begin;
    const i32 limit = by == By::real_row ? real_end : by == By::padded_row ? end : hop.number + 1;
    if (wanted < limit || hop.number + 1 == all.layouts[layout]) return hop;
    hop.real_begin = real_end;
    hop.begin = end;
  }
}

// The real row that an output row shows, or -1 for padding and beyond the end.
INLINE i32 real_row(const Jobs& all, const Job& job, u32 row) {
  if (row >= (u32)job.rows) return -1;
  if (!job.layout) return row;
  const Hop hop = find_hop<By::padded_row>(all, job.layout, row);
  const i32 within = row - hop.begin;
  return within < hop.real_size ? hop.real_begin + within : -1;
}

INLINE i64 read_index(const Job& job, i32 row) {
  if (row < 0) return -1;
  return job.index_width == 4 ? ((const i32*)job.index)[row] : ((const i64*)job.index)[row];
}

// Writes a piece of an output of `total` units, or as much of it as lies before the end.
template <class Unit, class Piece>
INLINE void store(char* out, u64 piece, u64 total, const Unit* values) {
  constexpr int UNITS = sizeof(Piece) / sizeof(Unit);
  if ((piece + 1) * UNITS <= total) {
    union {
      Piece whole;
      Unit units[UNITS];
    } packed;
#pragma unroll
    for (int u = 0; u < UNITS; ++u) packed.units[u] = values[u];
    ((Piece*)out)[piece] = packed.whole;
  } else {
#pragma unroll
    for (int u = 0; u < UNITS - 1; ++u)
      if (piece * UNITS + u < total) ((Unit*)out)[piece * UNITS + u] = values[u];
  }
}

// Which row of the device's copy an output row takes, or -1 for zeros. That is also what a row
// gets that the cache lacks, until fetch_rows writes it.
INLINE i64 stored_row(const Jobs& all, const Job& job, u32 row) {
  const i64 id = read_index(job, real_row(all, job, row));
  return job.cache && id >= 0 ? job.cache_places[id] : id;
}

// Consecutive threads write consecutive pieces of the output, so loads and stores both coalesce.
// A piece of several units may run from one row into the next, which is how rows of odd width
// keep the wide stores and the bytes in flight of aligned ones.
template <class Unit, class Piece>
INLINE void gather_rows(const Jobs& all, const Job& job, u64 first) {
  constexpr int UNITS = sizeof(Piece) / sizeof(Unit);
  constexpr int AT_ONCE = UNITS > 4 ? 4 * IN_FLIGHT / UNITS : IN_FLIGHT;  // a unit takes a register
  const Unit* source = (const Unit*)(job.cache ? job.cache : job.source);
  const u32 units = job.row_bytes / sizeof(Unit);
  const u32 first_row = (u32)(first * UNITS / units), skipped = (u32)(first * UNITS % units);
#pragma unroll 1
  for (int done = 0; done < IN_FLIGHT; done += AT_ONCE) {
    i64 rows[AT_ONCE], nexts[AT_ONCE];
    u32 columns[AT_ONCE];
    Unit values[AT_ONCE][UNITS];
#pragma unroll
    for (int k = 0; k < AT_ONCE; ++k) {
      const u32 at = skipped + ((done + k) * blockDim.x + threadIdx.x) * UNITS;
      const u32 row = first_row + at / units;
      columns[k] = at % units;
      rows[k] = stored_row(all, job, row);
      nexts[k] = UNITS > 1 && columns[k] + UNITS > units ? stored_row(all, job, row + 1) : -1;
    }
#pragma unroll
    for (int k = 0; k < AT_ONCE; ++k) {
      const Unit* from = source + rows[k] * units + columns[k];
      const Unit* next = source + (nexts[k] - 1) * units + columns[k];
      const u32 left = UNITS > 1 ? units - columns[k] : 1;
#pragma unroll
      for (u32 u = 0; u < UNITS; ++u) {
        values[k][u] = Unit{};
        if (rows[k] >= 0 && u < left) values[k][u] = __ldg(from + u);
        if (nexts[k] >= 0 && u >= left) values[k][u] = __ldg(next + u);
      }
    }
#pragma unroll
    for (int k = 0; k < AT_ONCE; ++k) {
      const u64 piece = first + (done + k) * blockDim.x + threadIdx.x;
      store<Unit, Piece>(job.out, piece, (u64)job.rows * units, values[k]);
    }
  }
}

template <class Unit> INLINE void gather_units(const Jobs& all, const Job& job, u64 first) {
  if (job.piece == job.unit) gather_rows<Unit, Unit>(all, job, first);
  else gather_rows<Unit, uint4>(all, job, first);
}

// Where the end of an edge lies among padded nodes. `local` is -1 for a padding edge.
INLINE i32 padded_end(const Jobs& all, const Job& job, u32 row, i32 local) {
  if (local >= 0) {
    const Hop hop = find_hop<By::real_row>(all, job.nodes, local);
    return local - hop.real_begin + hop.begin;
  }
  const Hop edge_hop = find_hop<By::padded_row>(all, job.layout, row);
  const Hop hop = find_hop<By::number>(all, job.nodes, edge_hop.number + job.shift);
  const u64 number = row - edge_hop.begin - edge_hop.real_size;
  const u64 edges = edge_hop.size - edge_hop.real_size;
  return hop.begin + hop.real_size + (i32)(number * (hop.size - hop.real_size) / edges);
}

INLINE void write_values(const Jobs& all, const Job& job, u32 first) {
  i32 rows[IN_FLIGHT];
  i64 values[IN_FLIGHT];
#pragma unroll
  for (int k = 0; k < IN_FLIGHT; ++k) {
    rows[k] = real_row(all, job, first + k * blockDim.x + threadIdx.x);
    values[k] = job.operation == IDS ? read_index(job, rows[k]) : (i64)job.source;
  }
#pragma unroll
  for (int k = 0; k < IN_FLIGHT; ++k) {
    const u32 row = first + k * blockDim.x + threadIdx.x;
    if (row >= (u32)job.rows) break;
    i64 value = values[k];
    if (job.nodes) value = padded_end(all, job, row, (i32)value);
    else if (rows[k] < 0) value = 0;
    else if (job.operation == IDS && job.source) value = ((const i32*)job.source)[value];
    if (job.row_bytes == 8) ((i64*)job.out)[row] = value;
    else if (job.row_bytes == 4) ((i32*)job.out)[row] = (i32)value;
    else job.out[row] = (char)value;
  }
}

// A tile is IN_FLIGHT * blockDim.x pieces of one job, and each block has one.
KERNEL finish_batch(Jobs all) {
  int number = 0;
  while (blockIdx.x >= all.tile_ends[number]) ++number;
  const Job& job = all.jobs[number];
  const u32 tile = blockIdx.x - (number ? all.tile_ends[number - 1] : 0);
  const u64 first = (u64)tile * IN_FLIGHT * blockDim.x;
  if (job.operation != GATHER) write_values(all, job, (u32)first);
  else if (job.unit == 16) gather_rows<uint4, uint4>(all, job, first);
  else if (job.unit == 8) gather_units<u64>(all, job, first);
  else if (job.unit == 4) gather_units<u32>(all, job, first);
  else if (job.unit == 2) gather_units<unsigned short>(all, job, first);
  else gather_units<unsigned char>(all, job, first);
}

// A warp copies the rows of its lanes in `wanted`, as if they lay end to end. So all lanes have
// loads in flight over PCIe, however few rows the cache has left over.
template <class Unit> INLINE void copy_wanted(const Job& job, u32 wanted, u32 first_row, i64 id) {
  const u32 lane = threadIdx.x % 32, units = job.row_bytes / sizeof(Unit);
  const u32 total = __popc(wanted) * units;
  u32 holder = 0;  // lane n finds the lane of the nth wanted row
  for (u32 step = 16; step; step /= 2)
    if (__popc(wanted & ((1u << (holder + step)) - 1)) <= (int)lane) holder += step;
  id = __shfl_sync(ALL_LANES, id, holder);
  for (u32 done = 0; done < total; done += 32 * IN_FLIGHT) {
    Unit values[IN_FLIGHT];
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k) {
      const u32 at = done + 32 * k + lane;
      const i64 from = __shfl_sync(ALL_LANES, id, at / units % 32);
      values[k] = Unit{};
      if (at < total && from >= 0)
        values[k] = __ldg((const Unit*)job.source + from * units + at % units);
    }
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k) {
      const u32 at = done + 32 * k + lane;
      const i64 to = first_row + __shfl_sync(ALL_LANES, holder, at / units % 32);
      if (at < total) ((Unit*)job.out)[to * units + at % units] = values[k];
    }
  }
}

// Gathers the rows that no cache holds, with a grid that is just large enough to fill PCIe.
// A warp looks at up to 32 rows at a time: fewer if other warps would have none, or if their bytes
// would not count in 31 bits.
KERNEL fetch_rows(Jobs all, i32 jobs) {
  const u32 lane = threadIdx.x % 32, warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  const u32 warps = gridDim.x * blockDim.x / 32;
#pragma unroll 1
  for (int number = 0; number < jobs; ++number) {
    const Job& job = all.jobs[number];
    const u32 rows = job.rows, most = min(32u, 0x7fffffffu / job.row_bytes);
    const u32 span = min((rows + warps - 1) / warps, most);
    u32 hits = 0;
    for (u32 first = warp * span; first < rows; first += warps * span) {
      const bool inside = lane < span && first + lane < rows;
      const i64 id = inside ? read_index(job, real_row(all, job, first + lane)) : -1;
      const bool cached = job.cache && id >= 0 && job.cache_places[id] >= 0;
      hits += __popc(__ballot_sync(ALL_LANES, cached));
      const u32 wanted = __ballot_sync(ALL_LANES, inside && !cached);
      if (job.unit == 16) copy_wanted<uint4>(job, wanted, first, id);
      else if (job.unit == 8) copy_wanted<u64>(job, wanted, first, id);
      else if (job.unit == 4) copy_wanted<u32>(job, wanted, first, id);
      else if (job.unit == 2) copy_wanted<unsigned short>(job, wanted, first, id);
      else copy_wanted<unsigned char>(job, wanted, first, id);
    }
    if (hits && lane == 0) atomicAdd(job.cache_hits, (u64)hits);
  }
}
