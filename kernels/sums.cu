// Weighted sums of rows, one for each run of edges: the aggregation of a layer, and its gradient.
//
// A thread adds up a few columns of one sum, in float32 and in the order of the edges, so results
// repeat. The edges are also cut into blocks of 2^block_bits. A first launch sums each block that
// lies inside one run, and the run then takes that sum in place of the block's edges. So a hub is
// shared out among many threads.
#include "common.cuh"

constexpr int FLOAT32 = 0, BFLOAT16 = 1, FLOAT16 = 2;
constexpr int IN_FLIGHT = 4;  // rows that a thread loads before it adds the first

struct Sums {
  const void* x;
  const Id* sources;     // by edge: its row of x
  const float* weights;  // by edge, or null for ones
  const i64* offsets;    // sum r is over the edges from offsets[r] to offsets[r + 1]
  float* block_sums;
  void* out;
  i64 x_rows;
  i64 rows;
  i64 blocks;
  i32 block_bits;
  i32 pieces;   // threads for each row
  i32 columns;  // for each thread: 4 if the width and the address of x allow it, and else 1
  i32 type;     // of x and out
  i32 mean;
};

enum class BFloat16 : unsigned short {};
enum class Float16 : unsigned short {};
template <class T, int N> struct alignas(N * sizeof(T)) Piece { T values[N]; };

INLINE float widen(float value) { return value; }
INLINE float widen(BFloat16 value) { return __uint_as_float((u32)value << 16); }
INLINE float widen(Float16 value) {
  const u32 sign = ((u32)value & 0x8000) << 16, rest = (u32)value & 0x7fff;
  const u32 normal = (rest << 13) + (rest < 0x7c00 ? 112 << 23 : 224 << 23);
  return __uint_as_float(sign | (rest < 0x400 ? __float_as_uint(rest * 0x1p-24f) : normal));
}

// Drops the low bits of a number, and rounds to the nearest, with ties to even.
INLINE u32 round_off(u32 bits, u32 dropped) {
  return (bits + (1u << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped;
}

INLINE void narrow(float value, float& out) { out = value; }
INLINE void narrow(float value, BFloat16& out) {
  out = (BFloat16)(value != value ? 0x7fc0 : round_off(__float_as_uint(value), 16));
}
INLINE void narrow(float value, Float16& out) {
  const u32 bits = __float_as_uint(value), rest = bits & 0x7fffffff;
  // Floats next to 0.5 are as far apart as subnormal halves, so adding 0.5 rounds to those.
  const u32 subnormal = __float_as_uint(__uint_as_float(rest) + 0.5f) - __float_as_uint(0.5f);
  const u32 size = rest < 113u << 23 ? subnormal : min(round_off(rest - (112 << 23), 13), 0x7c00u);
  out = (Float16)((bits >> 16 & 0x8000) | (value != value ? 0x7e00 : size));
}

// Adds this thread's piece of the rows of the edges [begin, end). Without `sources`, an edge's row
// has the edge's own number. A source outside the rows stops the kernel, as it does in torch.
template <class T, int N>
INLINE void add_rows(Piece<float, N>& total, const Piece<T, N>* rows, i64 count, u32 pieces,
                     const Id* sources, const float* weights, i64 begin, i64 end) {
#pragma unroll 1
  for (; begin < end; begin += IN_FLIGHT) {
    i64 places[IN_FLIGHT];
    float factors[IN_FLIGHT];
    Piece<T, N> loaded[IN_FLIGHT];
    bool outside = false;
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k) {
      const i64 edge = min(begin + k, end - 1);
      places[k] = sources ? sources[edge] : edge;
      factors[k] = weights ? weights[edge] : 1;
      outside |= (u64)places[k] >= (u64)count;
    }
    if (outside) __trap();
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k) {
      loaded[k] = {};
      if (begin + k < end) loaded[k] = rows[places[k] * pieces];
      else factors[k] = 0;
    }
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k) {
#pragma unroll
      for (int n = 0; n < N; ++n) total.values[n] += factors[k] * widen(loaded[k].values[n]);
    }
  }
}

template <class T, int N>
INLINE void add_edges(Piece<float, N>& total, const Sums& job, u32 piece, i64 begin, i64 end) {
  const Piece<T, N>* rows = (const Piece<T, N>*)job.x + piece;
  add_rows(total, rows, job.x_rows, job.pieces, job.sources, job.weights, begin, end);
}

template <class T, int N> INLINE void sum_block(const Sums& job, i64 block, u32 piece) {
  const i64 begin = block << job.block_bits, end = (block + 1) << job.block_bits;
  if (job.offsets[count_up_to(job.offsets, job.rows, begin)] < end) return;
  Piece<float, N> total = {};
  add_edges<T>(total, job, piece, begin, end);
  ((Piece<float, N>*)job.block_sums)[block * job.pieces + piece] = total;
}

template <class T, int N> INLINE void sum_run(const Sums& job, i64 row, u32 piece) {
  i64 begin = job.offsets[row];
  const i64 end = job.offsets[row + 1];
  const float scale = job.mean && begin < end ? 1 / (float)(end - begin) : 1;
  const i64 first = (begin + (1 << job.block_bits) - 1) >> job.block_bits;
  const i64 last = end >> job.block_bits;
  Piece<float, N> total = {};
  if (first < last) {
    add_edges<T>(total, job, piece, begin, first << job.block_bits);
    const Piece<float, N>* sums = (const Piece<float, N>*)job.block_sums + piece;
    add_rows(total, sums, job.blocks, job.pieces, nullptr, nullptr, first, last);
    begin = last << job.block_bits;
  }
  add_edges<T>(total, job, piece, begin, end);
  Piece<T, N> result;
#pragma unroll
  for (int n = 0; n < N; ++n) narrow(total.values[n] * scale, result.values[n]);
  ((Piece<T, N>*)job.out)[row * job.pieces + piece] = result;
}

template <bool of_blocks, class T, int N> INLINE void sum_all(const Sums& job) {
  const u64 items = (of_blocks ? job.blocks : job.rows) * job.pieces;
  const u64 threads = (u64)gridDim.x * blockDim.x;
  for (u64 item = (u64)blockIdx.x * blockDim.x + threadIdx.x; item < items; item += threads) {
    if (of_blocks) sum_block<T, N>(job, item / job.pieces, item % job.pieces);
    else sum_run<T, N>(job, item / job.pieces, item % job.pieces);
  }
}

template <bool of_blocks, int N> INLINE void sum_by_type(const Sums& job) {
  if (job.type == FLOAT32) sum_all<of_blocks, float, N>(job);
  else if (job.type == BFLOAT16) sum_all<of_blocks, BFloat16, N>(job);
  else if (job.type == FLOAT16) sum_all<of_blocks, Float16, N>(job);
}

// One thread per block of edges and piece of a row. Blocks that span several runs stay unwritten.
KERNEL sum_blocks(Sums job) {
  if (job.columns == 4) sum_by_type<true, 4>(job);
  else sum_by_type<true, 1>(job);
}

// One thread per run and piece of a row, so that a warp's loads and stores coalesce.
KERNEL sum_rows(Sums job) {
  if (job.columns == 4) sum_by_type<false, 4>(job);
  else sum_by_type<false, 1>(job);
}
