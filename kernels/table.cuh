// A map from keys to the smallest value claimed for them, one per batch of a group.
//
// A minimum does not depend on the order of the claims, which is what makes batches repeatable.
// A race leaves open only which hash cell a key lands in, and nothing reads that.
#pragma once
#include "common.cuh"

struct Table {
  u32* words;     // dense: one per node; hashed: four per cell, {key, key, value, unused}
  i64 width;      // words per batch
  u64 key_range;  // keys are owner * key_range + node
  u32 mask;       // cells - 1, or 0 if dense
  u32 base;       // added to values; it falls from group to group, so stale ones always lose
};

constexpr u64 NO_KEY = ~0ull;
constexpr u32 NO_VALUE = ~0u;

INLINE u64 key_of(const Table& table, u64 owner, u64 node) {
  return owner * table.key_range + node;
}

INLINE u32 first_cell(const Table& table, u64 key) {
  return (u32)((key * 0x9e3779b97f4a7c15ull) >> 32) & table.mask;
}

// Returns what `look_up` would have given just before. The table must have a free cell.
INLINE u32 claim(const Table& table, u64 key, u32 value) {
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

// Where the value of `key` is, or null. Not to be called in a launch that also claims.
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
  const u32* word = find(table, key);
  return word ? *word - table.base : NO_VALUE;
}
