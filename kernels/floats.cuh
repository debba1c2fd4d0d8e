// Rows of float32, bfloat16 or float16, which kernels read in pieces and compute on in float32.
#pragma once
#include "common.cuh"

constexpr int FLOAT32 = 0, BFLOAT16 = 1, FLOAT16 = 2;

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

// Calls function<T, N>(job), for the job's type T and the N columns that a thread takes at a time.
#define BY_TYPE(function, job)                                 \
  if (job.columns == 4) {                                      \
    if (job.type == FLOAT32) function<float, 4>(job);          \
    else if (job.type == BFLOAT16) function<BFloat16, 4>(job); \
    else function<Float16, 4>(job);                            \
  } else {                                                     \
    if (job.type == FLOAT32) function<float, 1>(job);          \
    else if (job.type == BFLOAT16) function<BFloat16, 1>(job); \
    else function<Float16, 1>(job);                            \
  }

// The whole grid shares out [0, count), which may pass 2^32.
#define FOR_EACH_WIDE(i, count)                                         \
  for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < (count); \
       i += (u64)gridDim.x * blockDim.x)
