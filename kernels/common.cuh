// Types, random numbers and loops that all kernels share. No system header is needed.
//
// The launcher reads kernel parameters and struct fields from this text, to check its arguments:
// declare each as `type name`, one per declaration.
#pragma once

typedef int i32;
typedef long long i64;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef ID Id;          // a node of the graph: i32 or i64
typedef OFFSET Offset;  // a position in the CSR, or an edge id

#define KERNEL extern "C" __global__ void
#define INLINE __device__ __forceinline__

constexpr u32 ALL_LANES = 0xffffffffu;
constexpr i64 OLDEST = -0x7fffffffffffffffll - 1;  // of all times

// The blocks of one grid row share out [0, count), which is below 2^31.
#define FOR_EACH(i, count) \
  for (u32 i = blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += gridDim.x * blockDim.x)

// Like FOR_EACH, but every lane of a warp takes part as long as one of them is in range.
#define FOR_EACH_BY_WARP(i, count)                                          \
  for (u32 i = blockIdx.x * blockDim.x + threadIdx.x; (i & ~31u) < (count); \
       i += gridDim.x * blockDim.x)

// SplitMix64. The result depends on the two arguments only, never on the thread.
INLINE u64 derive(u64 key, u64 counter) {
  key += (counter + 1) * 0x9e3779b97f4a7c15ull;
  key = (key ^ (key >> 30)) * 0xbf58476d1ce4e5b9ull;
  key = (key ^ (key >> 27)) * 0x94d049bb133111ebull;
  return key ^ (key >> 31);
}

// Uniform on [0, bound), to within bound / 2^64.
INLINE u64 draw_below(u64 key, u64 counter, u64 bound) {
  return __umul64hi(derive(key, counter), bound);
}

// How many of the ascending `values` are at most `limit`.
INLINE i64 count_up_to(const i64* values, i64 size, i64 limit) {
  i64 low = 0;
  while (low < size) {
    const i64 middle = low + (size - low) / 2;
    if (values[middle] <= limit) low = middle + 1;
    else size = middle;
  }
  return low;
}

// The entry whose interval of the prefix sums holds `point`, which counts from sums[0] and is
// below their total. An entry of weight zero has no interval.
INLINE i64 find_weighted(const u64* sums, i64 size, u64 point) {
  const u64 origin = sums[0];
  i64 low = 0;
  while (low < size) {
    const i64 middle = low + (size - low) / 2;
    if (sums[middle + 1] - origin <= point) low = middle + 1;
    else size = middle;
  }
  return low;
}
