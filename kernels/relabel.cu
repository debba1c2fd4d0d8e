// From slots to compact edges with local ids. A new node's id is the rank of the slot that won it.
#include "group.cuh"
#include "table.cuh"

// One thread per slot: reads who won its source, and marks it as an edge and perhaps a new node.
// A closed step keeps only the edges whose source the batch already has.
KERNEL mark_slots(Group group, Nodes frontier, Slots slots, Table table, i32 known, i32 closed) {
  const u32 begin = count(group, slots.begin), size = count_rows(group, slots);
  const u32 total = first_slot(slots, size), first_claim = count(group, known);
  FOR_EACH_BY_WARP(slot, total) {
    const Id source = slot < total ? own(slots.sources, slots.width)[slot] : -1;
    bool is_edge = false, is_new = false;
    if (source >= 0) {
      const u32 owner =
          frontier.owners ? owner_of(frontier, begin + locate(slots, size, slot).row) : 0;
      const u32 winner = look_up(table, key_of(table, owner, source));
      own(slots.winners, slots.width)[slot] = winner;
      is_edge = !closed || winner < first_claim;
      is_new = !closed && winner == first_claim + slot;
    }
    write_marks(slots, slot, is_edge, is_new);
  }
}

// Both counts in one word, which cannot carry over because each is below 2^31.
INLINE u64 count_marks(const uint4& marks) { return (u64)__popc(marks.x) << 32 | __popc(marks.y); }

// One block per batch, each thread with a stretch of the words: writes how many marks precede each
// word, and the batch's new numbers of edges and nodes.
KERNEL scan_marks(Group group, Slots slots, i32 edges, i32 new_edges, i32 known, i32 new_known) {
  __shared__ u64 warp_totals[32];
  const u32 words = (first_slot(slots, count_rows(group, slots)) + 31) / 32;
  const u32 stretch = (words + blockDim.x - 1) / blockDim.x;
  const u32 start = min(threadIdx.x * stretch, words), stop = min(start + stretch, words);
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  uint4* marks = own(slots.marks, slots.width / 32);

  u64 mine = 0;
  for (u32 word = start; word < stop; ++word) mine += count_marks(marks[word]);
  u64 through = mine;
  for (u32 distance = 1; distance < 32; distance *= 2) {
    const u64 lower = __shfl_up_sync(ALL_LANES, through, distance);
    if (lane >= distance) through += lower;
  }
  if (lane == 31) warp_totals[warp] = through;
  __syncthreads();
  u64 before = through - mine;
  for (u32 other = 0; other < warp; ++other) before += warp_totals[other];

  for (u32 word = start; word < stop; ++word) {
    const uint4 bits = marks[word];
    marks[word] = make_uint4(bits.x, bits.y, (u32)(before >> 32), (u32)before);
    before += count_marks(bits);
  }
  if (threadIdx.x == blockDim.x - 1) {
    count(group, new_edges) = count(group, edges) + (u32)(before >> 32);
    count(group, new_known) = count(group, known) + (u32)before;
  }
}

// One thread per slot: appends its edge, and its source if it won that. With `table`, the new
// node's claim is replaced by its local id, for later steps to find.
KERNEL emit_edges(Group group, Nodes frontier, Slots slots, Nodes nodes, i32 known, Edges edges,
                  i32 edges_before, Table table) {
  const u32 begin = count(group, slots.begin), size = count_rows(group, slots);
  const u32 total = first_slot(slots, size);
  const u32 first_claim = count(group, known), first_edge = count(group, edges_before);
  FOR_EACH(slot, total) {
    const uint4 marks = marks_of(slots, slot);
    if (!is_set(marks.x, slot)) continue;
    u32 local = own(slots.winners, slots.width)[slot];
    if (local >= first_claim) {
      const uint4 winner = marks_of(slots, local - first_claim);
      local = first_claim + rank(winner.y, winner.w, local - first_claim);
    }
    const u32 target = begin + locate(slots, size, slot).row;
    const u32 edge = first_edge + rank(marks.x, marks.z, slot);
    own(edges.sources, edges.width)[edge] = local;
    own(edges.targets, edges.width)[edge] = target;
    if (slots.edge_ids) own(edges.ids, edges.width)[edge] = own(slots.edge_ids, slots.width)[slot];

    if (!is_set(marks.y, slot)) continue;
    const Id source = own(slots.sources, slots.width)[slot];
    const u32 owner = owner_of(frontier, target);
    own(nodes.ids, nodes.width)[local] = source;
    if (nodes.owners) own(nodes.owners, nodes.width)[local] = owner;
    if (table.words) *find(table, key_of(table, owner, source)) = table.base + local;
  }
}
