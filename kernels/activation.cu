// ReLU and dropout in one pass, and their gradient.
//
// Whether an element is dropped depends only on a key and its position, so no mask is stored, and
// the CPU drops the same ones. `ActivationJob` in backends/layers.py says what a job computes.
#include "floats.cuh"

constexpr int STRETCH_BITS = 16;  // so many elements share a key, which keeps their hash in 32 bits

struct Activation {
  const void* x;
  const void* gate;       // like x, or null
  const u64* device_key;  // added to `key` if not null, so that each replay of a graph draws anew
  void* out;              // it may be x
  u64 key;
  u64 pieces;
  u32 threshold;  // an element whose hash is below it is dropped
  u32 scale;      // the bits of a float
  i32 relu;
  i32 columns;  // in a piece: 4 if the size and the addresses allow it, and else 1
  i32 type;
};

INLINE u32 hash_position(u64 key, u32 position) {
  u32 bits = position * 0x9e3779b9u + (u32)key;
  bits = ((bits ^ (bits >> 16)) * 0x21f0aaadu) ^ (u32)(key >> 32);
  bits = (bits ^ (bits >> 15)) * 0x735a2d97u;
  return bits ^ (bits >> 15);
}

template <class T, int N> INLINE void activate_each(const Activation& job) {
  const u64 key = job.key + (job.device_key ? *job.device_key : 0);
  const float scale = __uint_as_float(job.scale);
  FOR_EACH_WIDE(item, job.pieces) {
    const u64 own_key = derive(key, (item * N) >> STRETCH_BITS);
    const u32 first = (item * N) & ((1 << STRETCH_BITS) - 1);
    Piece<T, N> piece = ((const Piece<T, N>*)job.x)[item], gate = {};
    if (job.gate) gate = ((const Piece<T, N>*)job.gate)[item];
#pragma unroll
    for (int n = 0; n < N; ++n) {
      float value = widen(piece.values[n]);
      if ((job.relu && value < 0) || (job.gate && widen(gate.values[n]) <= 0)) value = 0;
      const bool dropped = hash_position(own_key, first + n) < job.threshold;
      narrow(value * (dropped ? 0 : scale), piece.values[n]);
    }
    ((Piece<T, N>*)job.out)[item] = piece;
  }
}

// One thread per piece.
KERNEL activate(Activation job) { BY_TYPE(activate_each, job) }
