// From slots to compact edges with local ids. A new node's id is the rank of the slot that won it.
#include "group.cuh"
#include "table.cuh"

// Both counts in one word, which cannot carry over because each is below 2^31.
INLINE u64 count_marks(const uint4& marks) {
  return (u64)__popc(marks.x) << 32 | __popc(marks.y & ~marks.z);
}

// One block per batch, each thread with a stretch of the words: writes how many of the batch's
// edges and nodes precede each word, and how many it has now.
KERNEL scan_marks(Group group, Slots slots, i32 edges, i32 new_edges, i32 known, i32 new_known) {
  __shared__ u64 warp_totals[32];
  const u32 words = (first_slot(slots, count_rows(group, slots)) + 31) / 32;
  const u32 stretch = (words + blockDim.x - 1) / blockDim.x;
  const u32 start = min(threadIdx.x * stretch, words), stop = min(start + stretch, words);
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  uint4* marks = &marks_of(slots, slots.first_claim);
  const u64 earlier = (u64)count(group, edges) << 32 | count(group, known);

  u64 mine = 0;
  for (u32 word = start; word < stop; ++word) mine += count_marks(marks[word]);
  u64 through = mine;
  for (u32 distance = 1; distance < 32; distance *= 2) {
    const u64 lower = __shfl_up_sync(ALL_LANES, through, distance);
    if (lane >= distance) through += lower;
  }
  if (lane == 31) warp_totals[warp] = through;
  __syncthreads();
  u64 before = earlier + through - mine;
  for (u32 other = 0; other < warp; ++other) before += warp_totals[other];

  for (u32 word = start; word < stop; ++word) {
    const uint4 bits = marks[word];
    marks[word] = make_uint4(bits.x, bits.y & ~bits.z, (u32)(before >> 32), (u32)before);
    before += count_marks(bits);
  }
  if (threadIdx.x == blockDim.x - 1) {
    count(group, new_edges) = (u32)(before >> 32);
    count(group, new_known) = (u32)before;
  }
}

// The local id of a source that a slot has lost. The claim that it lost to has nearly always won.
// Only if that one was overtaken, or the slot itself was, does the table have to be read.
INLINE u32 lost_source(const Slots& slots, const Table& table, u32 seed_index, u32 claim,
                       Id source) {
  if (source < 0) claim = ~(u32)source;
  uint4 marks = marks_of(slots, claim);
  if (!is_set(marks.y, claim)) {
    source = own(slots.sources, slots.width)[claim - slots.first_claim];
    claim = look_up(table, key_of(table, seed_index, source));
    marks = marks_of(slots, claim);
  }
  return rank(marks.y, marks.w, claim);
}

// One thread per slot: appends its edge, and its source if it won that.
KERNEL emit_edges(Group group, Nodes frontier, Slots slots, Nodes nodes, Edges edges, Table table) {
  const u32 begin = count(group, slots.begin), size = count_rows(group, slots);
  const u32 total = first_slot(slots, size);
  FOR_EACH(slot, total) {
    const u32 claim = slots.first_claim + slot;
    const uint4 marks = marks_of(slots, claim);
    const Id source = own(slots.sources, slots.width)[slot];
    const Offset id = slots.edge_ids ? own(slots.edge_ids, slots.width)[slot] : 0;
    if (!is_set(marks.x, claim)) continue;
    const u32 target = begin + locate(slots, size, slot).row;
    const u32 seed_index = seed_index_of(frontier, target);
    u32 local = rank(marks.y, marks.w, claim);
    if (is_set(marks.y, claim)) {
      own(nodes.ids, nodes.width)[local] = source;
      if (nodes.seed_indices) own(nodes.seed_indices, nodes.width)[local] = seed_index;
    } else {
      local = lost_source(slots, table, seed_index, claim, source);
    }
    const u32 edge = rank(marks.x, marks.z, claim);
    own(edges.sources, edges.width)[edge] = local;
    own(edges.targets, edges.width)[edge] = target;
    if (slots.edge_ids) own(edges.ids, edges.width)[edge] = id;
  }
}
