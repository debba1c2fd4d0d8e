// The start of a batch: its inputs' nodes, and negatives drawn on the spot.
#include "rows.cuh"

// The inputs of one seed list. Each batch has four numbers: where its positions start, how many
// they are, how many negatives follow them, and the first one's seed index.
struct Inputs {
  const i64* batches;
  const i64* positions;
  const i64* times;  // these four are by position, or null; see Seeds in core/seeds.py
  const i64* earliest;
  const i64* latest;
  const i64* newest_negative;
};

struct Pool {
  i64 size;  // 0 if this seed list has no negatives
  const i64* nodes;
  const i64* times;
  const u64* weights;
};

// Where one seed list's entries go.
struct Listing {
  i32 offset;  // column: how many entries its node type has already
  i32 total;   // column to write: how many it has afterwards
  i64* keys;   // if the list is to be merged: it goes here, and not to the nodes
  i32* places;
  i64 width;
  i64* seed_times;
  i32* seed_inputs;
  i64* records;   // a SeedRecord for each seed, or null without time
  i64 num_seeds;  // entries per batch in those three
};

// A node no newer than `time`, or the oldest if there is none or none has any weight.
INLINE i64 draw_negative(const Pool& pool, u64 key, u32 number, u32 attempt, i64 time) {
  const i64 size = pool.times ? count_up_to(pool.times, pool.size, time) : pool.size;
  const u64 total = pool.weights ? pool.weights[size] - pool.weights[0] : size;
  i64 pick = draw_below(key, (u64)attempt << 32 | number, total);
  if (pool.weights && total) pick = find_weighted(pool.weights, size, pick);
  return pool.nodes ? pool.nodes[pick] : pick;
}

// The loader's own links, as sorted keys target * range + source.
struct Positives {
  const i64* keys;
  i64 size;
  u64 range;
};

INLINE bool is_positive(const Positives& positives, i64 source, i64 target) {
  const i64 key = (i64)(target * positives.range + source);
  const i64 up_to = count_up_to(positives.keys, positives.size, key);
  return up_to && positives.keys[up_to - 1] == key;
}

// One thread per negative link: finds its first attempt that is neither a positive nor an edge of
// `csr`, which may be null. A triplet has no pool of `sources`, but its input's from `ids`. If a
// link runs out of attempts, the column `stuck` gets the number of links from the first such on.
KERNEL find_true_negatives(Group group, Csr csr, Positives positives, Inputs inputs,
                           const i64* ids, Pool sources, Pool targets, i32 merged, i32 most,
                           i32 stuck, i32* attempts, i64 width) {
  const i64* batch = own(inputs.batches, 4);
  const u32 size = (u32)batch[1], negatives = (u32)batch[2];
  const u64 source_key = step_key(group, 0), target_key = step_key(group, 1);
  FOR_EACH(i, negatives) {
    const u32 input = merged && !sources.size ? i / (negatives / size) : i % size;
    const i64 position = inputs.positions[batch[0] + input];
    const i64 time = inputs.times ? inputs.newest_negative[position] : 0;
    i32 attempt = 0;
    for (; attempt < most; ++attempt) {
      const i64 source =
          sources.size ? draw_negative(sources, source_key, i, attempt, time) : ids[position];
      const i64 target = draw_negative(targets, target_key, i, attempt, time);
      if (is_positive(positives, source, target)) continue;
      if (!csr.offsets || !has_edge(csr, (Id)source, (Id)target)) break;
    }
    own(attempts, width)[i] = attempt;
    if (attempt == most) atomicMax(&count(group, stuck), (i32)(negatives - i));
  }
}

// One thread per entry. If steps exclude the links from `sources` to `targets`, they go into the
// seeds' records, or without time into the table `links`.
KERNEL list_seeds(Group group, Inputs inputs, const i64* ids, Pool pool, i64 rng_stream,
                  i32 triplets, Nodes nodes, Listing listing, const i64* sources,
                  const i64* targets, Table links, const i32* attempts, i64 attempts_width) {
  const i64* batch = own(inputs.batches, 4);
  const u32 size = (u32)batch[1], negatives = (u32)batch[2], first_seed = (u32)batch[3];
  const u32 offset = count(group, listing.offset);
  if (blockIdx.x == 0 && threadIdx.x == 0) count(group, listing.total) = offset + size + negatives;

  FOR_EACH(i, size + negatives) {
    const u32 input = i % size, local = offset + i, seed_index = first_seed + i;
    const i64 position = inputs.positions[batch[0] + input];
    const u64 link = sources ? key_of(links, targets[position], sources[position]) : NO_KEY;
    i64 node = ids ? ids[position] : position;
    if (i >= size) {
      const u32 attempt = attempts ? own(attempts, attempts_width)[i - size] : 0;
      const i64 time = inputs.times ? inputs.newest_negative[position] : 0;
      node = draw_negative(pool, step_key(group, rng_stream), i - size, attempt, time);
    } else if (links.words && rng_stream) {
      claim(links, link, 0);
    }

    if (listing.keys) {
      own(listing.keys, listing.width)[local] = node;
      continue;
    }
    own(nodes.ids, nodes.width)[local] = (Id)node;
    if (!nodes.seed_indices) continue;
    own(nodes.seed_indices, nodes.width)[local] = seed_index;
    own(listing.seed_times, listing.num_seeds)[seed_index] =
        inputs.times ? inputs.times[position] : 0;
    if (listing.records) {
      const i64 earliest = inputs.earliest ? inputs.earliest[position] : OLDEST;
      own((SeedRecord*)listing.records, listing.num_seeds)[seed_index] = {
          earliest, inputs.latest[position], link};
    }
    own(listing.seed_inputs, listing.num_seeds)[seed_index] = input;
    const u32 place = triplets && i >= size ? size + input * (negatives / size) + i / size - 1 : i;
    own(listing.places, listing.width)[offset + place] = local;
  }
}

// Enters the first `known` nodes in a fresh table, with their local ids for claims, and marks
// those as won. A repeated seed keeps its first local id, or its last if the claims count
// `backwards`. The edges from seeds then get those claims for sources, which blocks.cu corrects.
KERNEL enroll_nodes(Group group, Nodes nodes, i32 known, Table table, Slots slots, i32 backwards) {
  const u32 size = count(group, known);
  FOR_EACH(local, size) {
    claim(table, key_of(table, seed_index_of(nodes, local), own(nodes.ids, nodes.width)[local]),
          backwards ? size - 1 - local : local);
    if (local % 32 == 0) marks_of(slots, local) = make_uint4(0, ALL_LANES, 0, local);
  }
}
