// Putting a hop of blocks in order: by target, as it is drawn, and then by the source's local id.
//
// The hop's edges lie between the counts in the columns `begin` and `end`. Parallel edges keep the
// order in which they were drawn.
#include "group.cuh"

// One thread per edge: lists it as a key (target, source), and sets its id aside. The seeds were
// enrolled backwards, so their numbers are turned round here.
KERNEL list_edges(Group group, Edges edges, i32 begin, i32 end, i32 seeds, i64* keys, Offset* ids,
                  i64 width) {
  const u32 first = count(group, begin), size = count(group, end) - first;
  const i32 num_seeds = count(group, seeds);
  FOR_EACH(i, size) {
    const i32 source = own(edges.sources, edges.width)[first + i];
    own(keys, width)[i] = (i64)own(edges.targets, edges.width)[first + i] << 32 |
                          (source < num_seeds ? num_seeds - 1 - source : source);
    if (ids) own(ids, width)[i] = own(edges.ids, edges.width)[first + i];
  }
}

// One thread per key: writes its edge back, in its place. With `order`, the keys have been stably
// sorted. Without it all rows are short, and a key finds its place by comparing with its row's.
KERNEL sort_edges(Group group, Edges edges, i32 begin, i32 end, const i64* all_keys,
                  const i64* order, const Offset* ids, i64 width) {
  const u32 first = count(group, begin), size = count(group, end) - first;
  const i64* keys = own(all_keys, width);
  FOR_EACH(i, size) {
    const i64 key = keys[i];
    u32 place = first + i;
    if (!order) {
      for (u32 j = i; j > 0 && keys[j - 1] >> 32 == key >> 32; --j) place -= keys[j - 1] > key;
      for (u32 j = i + 1; j < size && keys[j] >> 32 == key >> 32; ++j) place += keys[j] < key;
    }
    own(edges.sources, edges.width)[place] = (i32)(u32)key;
    if (ids) own(edges.ids, edges.width)[place] = own(ids, width)[order ? own(order, width)[i] : i];
  }
}
