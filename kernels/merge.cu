// Merging equal keys: the ends of links into seeds, and edges with their mirrors.
//
// Between the kernels here, the keys of each batch are stably sorted and their marks are scanned.
// `slots` has one slot per key, and `order` says where each sorted key came from.
#include "group.cuh"

// Lists a relation's edges and then its partner's, reversed, as keys (target, source).
KERNEL mirror_edges(Group group, Edges edges, i32 size, Edges partner, i32 partner_size,
                    Slots slots, i64* keys) {
  const u32 forward = count(group, size), total = forward + count(group, partner_size);
  if (blockIdx.x == 0 && threadIdx.x == 0) count(group, slots.end) = total;
  FOR_EACH(i, total) {
    const i64 at = i < forward ? blockIdx.y * edges.width + i
                               : blockIdx.y * partner.width + (i - forward);
    own(keys, slots.width)[i] = i < forward ? (i64)edges.targets[at] << 32 | edges.sources[at]
                                            : (i64)partner.sources[at] << 32 | partner.targets[at];
  }
}

// Marks the first of each run of equal keys.
KERNEL mark_changes(Group group, Slots slots, const i64* all_keys) {
  const u32 total = count(group, slots.end);
  const i64* keys = own(all_keys, slots.width);
  FOR_EACH_BY_WARP(i, total) {
    const bool first = i < total && (i == 0 || keys[i] != keys[i - 1]);
    write_marks(slots, i, first, first);
  }
}

// The distinct keys become the nodes, and each listed seed learns the local id of its own.
KERNEL emit_seeds(Group group, Slots slots, const i64* keys, const i64* order, Nodes nodes,
                  i32* places) {
  const u32 total = count(group, slots.end);
  FOR_EACH(i, total) {
    const uint4 marks = marks_of(slots, i);
    const u32 local = rank(marks.x, marks.z, i) + is_set(marks.x, i) - 1;
    own(places, slots.width)[own(order, slots.width)[i]] = local;
    if (is_set(marks.x, i)) own(nodes.ids, nodes.width)[local] = (Id)own(keys, slots.width)[i];
  }
}

// The distinct keys become the edges of `merged`. Each takes the id of the first edge listed with
// its key; ids are only kept where a relation is its own partner.
KERNEL emit_pairs(Group group, Slots slots, const i64* keys, const i64* order, Edges edges,
                  i32 size, Edges merged) {
  const u32 total = count(group, slots.end), forward = count(group, size);
  FOR_EACH(i, total) {
    const uint4 marks = marks_of(slots, i);
    if (!is_set(marks.x, i)) continue;
    const u32 edge = rank(marks.x, marks.z, i);
    const i64 key = own(keys, slots.width)[i], origin = own(order, slots.width)[i];
    own(merged.sources, merged.width)[edge] = (i32)(u32)key;
    own(merged.targets, merged.width)[edge] = (i32)(key >> 32);
    if (merged.ids)
      own(merged.ids, merged.width)[edge] =
          own(edges.ids, edges.width)[origin < forward ? origin : origin - forward];
  }
}
