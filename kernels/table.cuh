// A map from keys to the smallest value claimed for them, one per batch of a group.
//
// A minimum does not depend on the order of the claims, which is what makes batches repeatable.
// A race leaves open only which cell a key lands in, and nothing depends on that.
//
// A table may have a front: one word for each key that gets in, so that the keys of a batch crowd
// into far fewer cache lines. A key tries two neighbouring words, chosen by its low bits, and keeps
// the first that is free. The word holds its other bits above the value. The rest go to the table.
// Sampling is bound by its random accesses to DRAM, so the front pays where the table would not
// stay in the L2 cache, and most of all before a hashed table.
#pragma once
#include "common.cuh"

struct Table {
  u32* words;      // dense: one per node; hashed: four per cell, {key, key, value, unused}
  i64 width;       // words per batch
  u64 key_range;   // keys are seed_index * key_range + node
  u32 mask;        // cells - 1, or 0 if dense
  u32 base;        // added to values; it falls from group to group, so stale ones always lose
  u32* front;      // or null. With one, keys are below 2^30.
  u32 front_mask;  // its words - 1, which no value exceeds
};

constexpr u64 NO_KEY = ~0ull;
constexpr u32 NO_VALUE = ~0u;

INLINE u64 key_of(const Table& table, u64 seed_index, u64 node) {
  return seed_index * table.key_range + node;
}

INLINE u32 first_cell(const Table& table, u64 key) {
  return (u32)((key * 0x9e3779b97f4a7c15ull) >> 32) & table.mask;
}

constexpr u32 WAYS = 2;

struct Way {
  u32* word;
  u32 tag;  // what the word holds, but for the value, if it is this key's
};

INLINE Way way_in_front(const Table& table, u32 key, u32 way) {
  const u32 size = table.front_mask + 1;
  return {table.front + (u64)blockIdx.y * size + ((key & table.front_mask) ^ way),
          (key & ~table.front_mask) * WAYS + way * size};
}

// Returns what `look_up` would have given just before. The table must have a free cell.
INLINE u32 claim(const Table& table, u64 key, u32 value) {
  for (u32 way = 0; table.front && way < WAYS; ++way) {
    const auto [word, tag] = way_in_front(table, (u32)key, way);
    const u32 found = atomicCAS(word, NO_VALUE, tag | value);
    if (found == NO_VALUE) return NO_VALUE;
    if ((found ^ tag) < value) return found ^ tag;
    if ((found ^ tag) <= table.front_mask) return atomicMin(word, tag | value) ^ tag;
  }
  u32* words = table.words + blockIdx.y * table.width;
  if (table.mask) {
    for (u32 cell = first_cell(table, key);; cell = (cell + 1) & table.mask) {
      const u64 found = atomicCAS((u64*)(words + 4 * (u64)cell), NO_KEY, key);
      if (found == NO_KEY || found == key) {
        key = 4 * (u64)cell + 2;
        break;
      }
    }
  }
  return atomicMin(words + key, table.base + value) - table.base;
}

// Where the value of `key` is behind the front, or null.
// Neither this nor `look_up` is to be called in a launch that also claims.
INLINE u32* find(const Table& table, u64 key) {
  u32* words = table.words + blockIdx.y * table.width;
  if (!table.mask) return words + key;
  for (u32 cell = first_cell(table, key);; cell = (cell + 1) & table.mask) {
    const u64 found = *(const u64*)(words + 4 * (u64)cell);
    if (found == key) return words + 4 * (u64)cell + 2;
    if (found == NO_KEY) return nullptr;
  }
}

// For a key that nobody claimed, this is larger than any claimed value.
INLINE u32 look_up(const Table& table, u64 key) {
  for (u32 way = 0; table.front && way < WAYS; ++way) {
    const auto [word, tag] = way_in_front(table, (u32)key, way);
    if ((*word ^ tag) <= table.front_mask) return *word ^ tag;
  }
  const u32* word = find(table, key);
  return word ? *word - table.base : NO_VALUE;
}
