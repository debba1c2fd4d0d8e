// A layer's aggregation and its gradients: sums of rows by run of edges, and products by edge.
//
// A thread adds up a few columns of one sum, in float32 and in the order of the edges, so results
// repeat. The edges are also cut into blocks of 2^block_bits. A first launch sums each block that
// lies inside one run, and the run then takes that sum in place of the block's edges. So a hub is
// shared out among many threads. `SumJob` in backends/layers.py says what a job computes.
#include "floats.cuh"

constexpr int OWN_BESIDE = 1, OWN_ADDED = 2;
constexpr int IN_FLIGHT = 4;  // rows that a thread loads before it adds the first
constexpr int DOT_LANES = 8;  // threads for one product: with four floats each, a cache line

struct Sums {
  const void* x;
  const Id* ids;         // by source: its row of x, or -1 for zeros. Null if that is the source.
  const Id* sources;     // by edge
  const i64* order;      // by position: its edge. Null if the edges are in order.
  const float* weights;  // by edge and head, or null for ones
  const i64* counts;     // if not null, source s is divided by counts[s + 1] - counts[s]
  const i64* offsets;    // sum r is over the positions from offsets[r] to offsets[r + 1]
  const void* gate;      // like out, and it may be out; or null
  float* block_sums;
  void* out;
  i64 num_sources;
  i64 rows;
  i64 blocks;
  i32 block_bits;
  i32 pieces;    // threads for each sum
  i32 x_pieces;  // in a row of x, which repeats if a sum is wider
  i32 heads;
  i32 columns;  // in a piece: 4 if the widths and the addresses allow it, and else 1
  i32 type;     // of x, gate and out
  i32 mean;
  i32 own;
  u32 gate_scale;  // the bits of a float
};

struct Dots {
  const void* x;
  const Id* ids;  // as in Sums
  const Id* sources;
  const void* y;
  const Id* targets;
  float* out;  // by edge and head
  i64 num_sources;
  i64 num_targets;
  i64 edges;
  i32 heads;
  i32 head_pieces;
  i32 x_pieces;  // in a row of x: those of one head, if all heads share it
  i32 columns;
  i32 type;
};

template <class T, int N>
INLINE void add_piece(Piece<float, N>& total, float factor, const Piece<T, N> piece) {
#pragma unroll
  for (int n = 0; n < N; ++n) total.values[n] += factor * widen(piece.values[n]);
}

// Adds this thread's piece of the rows of the positions [begin, end). A source outside the rows
// stops the kernel, as it does in torch.
template <class T, int N>
INLINE void add_edges(Piece<float, N>& total, const Sums& job, u32 piece, i64 begin, i64 end) {
  const Piece<T, N>* rows = (const Piece<T, N>*)job.x + piece % job.x_pieces;
  const u32 head = piece / (job.pieces / job.heads);
#pragma unroll 1
  for (; begin < end; begin += IN_FLIGHT) {
    Id places[IN_FLIGHT];
    float factors[IN_FLIGHT];
    Piece<T, N> loaded[IN_FLIGHT];
    bool outside = false;
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k) {
      const i64 position = min(begin + k, end - 1);
      const i64 edge = job.order ? job.order[position] : position;
      places[k] = job.sources[edge];
      factors[k] = job.weights ? job.weights[edge * job.heads + head] : 1;
      outside |= (u64)(i64)places[k] >= (u64)job.num_sources;
    }
    if (outside) __trap();
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k) {
      const i64* count = job.counts;
      if (count) factors[k] /= count[places[k] + 1] - count[places[k]];
      if (job.ids) places[k] = job.ids[places[k]];
    }
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k) {
      loaded[k] = {};
      if (begin + k >= end) factors[k] = 0;
      else if (places[k] >= 0) loaded[k] = rows[(i64)places[k] * job.x_pieces];
    }
#pragma unroll
    for (int k = 0; k < IN_FLIGHT; ++k) add_piece(total, factors[k], loaded[k]);
  }
}

template <class T, int N> INLINE void sum_each_block(const Sums& job) {
  FOR_EACH_WIDE(item, (u64)job.blocks * job.pieces) {
    const i64 begin = (item / job.pieces) << job.block_bits, end = begin + (1 << job.block_bits);
    if (job.offsets[count_up_to(job.offsets, job.rows, begin)] < end) continue;
    Piece<float, N> total = {};
    add_edges<T>(total, job, item % job.pieces, begin, end);
    ((Piece<float, N>*)job.block_sums)[item] = total;
  }
}

// Adds this thread's piece of a run: its edges up to the first whole block, the blocks' sums, and
// the edges after them.
template <class T, int N>
INLINE void add_run(Piece<float, N>& total, const Sums& job, u32 piece, i64 begin, i64 end) {
  const i64 size = 1ll << job.block_bits;
#pragma unroll 1
  while (begin < end) {
    const i64 next = (begin | (size - 1)) + 1;
    if (next - begin == size && next <= end) {
      const i64 place = (begin >> job.block_bits) * job.pieces + piece;
      add_piece(total, 1, ((const Piece<float, N>*)job.block_sums)[place]);
    } else {
      add_edges<T>(total, job, piece, begin, min(next, end));
    }
    begin = next;
  }
}

template <class T, int N> INLINE void sum_each_run(const Sums& job) {
  const Piece<T, N>* x = (const Piece<T, N>*)job.x;
  FOR_EACH_WIDE(item, (u64)job.rows * job.pieces) {
    const i64 row = item / job.pieces;
    const u32 piece = item % job.pieces;
    Piece<float, N> total = {};
    add_run<T>(total, job, piece, job.offsets[row], job.offsets[row + 1]);
    const i64 degree = job.offsets[row + 1] - job.offsets[row];
    float scale = job.mean && degree ? 1 / (float)degree : 1;
    if (job.own == OWN_ADDED && row < job.num_sources) {
      add_piece(total, 1, x[row * job.x_pieces + job.pieces + piece]);
    }
    if (job.gate) {
      const Piece<T, N> gate = ((const Piece<T, N>*)job.gate)[item];
      scale *= __uint_as_float(job.gate_scale);
#pragma unroll
      for (int n = 0; n < N; ++n) {
        if (widen(gate.values[n]) <= 0) total.values[n] = 0;
      }
    }
    Piece<T, N> result;
#pragma unroll
    for (int n = 0; n < N; ++n) narrow(total.values[n] * scale, result.values[n]);
    Piece<T, N>* out = (Piece<T, N>*)job.out + item;
    if (job.own == OWN_BESIDE) {
      const i64 place = job.ids ? job.ids[row] : row;
      Piece<T, N> own = {};
      if (place >= 0) own = x[place * job.x_pieces + piece];
      out += row * job.pieces;
      out[job.pieces] = own;
    }
    *out = result;
  }
}

template <class T, int N> INLINE void dot_each_edge(const Dots& job) {
  const u64 items = (u64)job.edges * job.heads * DOT_LANES;
  FOR_EACH_WIDE(item, (items + 31) / 32 * 32) {  // a whole warp has to reach the shuffles
    float total = 0;
    if (item < items) {
      const i64 edge = item / DOT_LANES / job.heads;
      const u32 first = item / DOT_LANES % job.heads * job.head_pieces;
      const i64 source = job.sources[edge], target = job.targets[edge];
      if ((u64)source >= (u64)job.num_sources || (u64)target >= (u64)job.num_targets) __trap();
      const i64 place = job.ids ? job.ids[source] : source;
      const i64 x = place * job.x_pieces + first % job.x_pieces;
      const i64 y = target * job.heads * job.head_pieces + first;
      for (u32 k = item % DOT_LANES; place >= 0 && k < (u32)job.head_pieces; k += DOT_LANES) {
        const Piece<T, N> a = ((const Piece<T, N>*)job.x)[x + k];
        const Piece<T, N> b = ((const Piece<T, N>*)job.y)[y + k];
#pragma unroll
        for (int n = 0; n < N; ++n) total += widen(a.values[n]) * widen(b.values[n]);
      }
    }
#pragma unroll
    for (int flip = DOT_LANES / 2; flip; flip /= 2) {
      total += __shfl_xor_sync(ALL_LANES, total, flip);
    }
    if (item < items && item % DOT_LANES == 0) job.out[item / DOT_LANES] = total;
  }
}

// One thread per block of edges and piece of a row. Blocks that span several runs stay unwritten.
KERNEL sum_blocks(Sums job) { BY_TYPE(sum_each_block, job) }

// One thread per run and piece of a row, so that a warp's loads and stores coalesce.
KERNEL sum_rows(Sums job) { BY_TYPE(sum_each_run, job) }

// Eight threads per edge and head, which take turns along the head's pieces.
KERNEL edge_dots(Dots job) { BY_TYPE(dot_each_edge, job) }

// One thread per row, which finds where its run begins among the ascending keys. A key outside the
// rows stops the kernel.
KERNEL find_offsets(const Id* keys, i64 edges, i64 rows, i64* offsets) {
  FOR_EACH_WIDE(row, (u64)rows + 1) {
    i64 low = 0, high = edges;
    while (low < high) {
      const i64 middle = low + (high - low) / 2;
      if (keys[middle] < (i64)row) low = middle + 1;
      else high = middle;
    }
    if ((row == 0 && low > 0) || (row == (u64)rows && low < edges)) __trap();
    offsets[row] = low;
  }
}
