// Random walks. Here a row lists where a node's edges lead, in rising order, so parallel edges
// lie side by side. Each walk has one thread, and draws by its own number.
#include "rows.cuh"

constexpr u64 ONE = 1ull << 63;  // in fixed point
constexpr int SPARE_TRIES = 4;

// A second-order step goes back, to a node that is near the one before, or far. `a_b` is how much
// a is favoured against b, or ONE if it is favoured as much or more.
struct Bias {
  u64 back_near;
  u64 back_far;
  u64 near_back;
  u64 near_far;
  u64 far_back;
  u64 far_near;
};

enum Move { BACK, NEAR, FAR };

// The weight of the positions [begin, end). Without weights, each edge has 1.
INLINE u64 weight_of(const Csr& csr, Offset begin, Offset end) {
  return csr.weights ? csr.weights[end] - csr.weights[begin] : (u64)(end - begin);
}

INLINE Id node_at(const Csr& csr, Offset position) {
  return csr.sources[(i64)position * csr.stride];
}

// Where the edge leads whose share of the row's weight holds `point`.
INLINE Id node_by_weight(const Csr& csr, Range row, u64 point) {
  const i64 pick = csr.weights ? find_weighted(csr.weights + row.first, row.size, point) : point;
  return node_at(csr, row.first + (Offset)pick);
}

// The first of the positions [low, high) that leads to `node` or a later one.
INLINE Offset seek(const Csr& csr, Offset low, Offset high, Id node) {
  while (low < high) {
    const Offset middle = low + (high - low) / 2;
    if (node_at(csr, middle) < node) low = middle + 1;
    else high = middle;
  }
  return low;
}

// The position after the edges to `node` that begin at `low`. There is seldom more than one.
INLINE Offset pass(const Csr& csr, Offset low, Offset high, Id node) {
  if (low == high || node_at(csr, low) != node) return low;
  if (low + 1 == high || node_at(csr, low + 1) != node) return low + 1;
  return seek(csr, low + 2, high, node + 1);
}

// Draws a move by its weight times its bias. The most favoured that has any weight sets the scale,
// so a bias that is beyond 63 bits still tells the other two apart.
INLINE Move draw_move(const Bias& bias, u64 key, u64 counter, u64 unit, u64 back, u64 near,
                      u64 far) {
  const u64 to_back =
      __umul64hi(back * unit, min(near ? bias.back_near : ONE, far ? bias.back_far : ONE));
  const u64 to_near =
      __umul64hi(near * unit, min(back ? bias.near_back : ONE, far ? bias.near_far : ONE));
  const u64 to_far =
      __umul64hi(far * unit, min(back ? bias.far_back : ONE, near ? bias.far_near : ONE));
  const u64 point = draw_below(key, counter, to_back + to_near + to_far);
  return point < to_back ? BACK : point < to_back + to_near ? NEAR : FAR;
}

// Goes through the edges of `row` to the nodes of `before` but `previous`, by turns of searches in
// both, so the shorter row bounds the work. For BACK, returns their weight. Otherwise it turns a
// point in the weight of that move into one in the weight of both NEAR and FAR.
INLINE u64 cross_rows(const Csr& csr, Range row, Range before, Id previous, u64 back, Move move,
                      u64 point) {
  const Offset end = row.first + row.size, other_end = before.first + before.size;
  Offset at = row.first, other = before.first;
  u64 near = 0;
  while (at < end) {
    const Id node = node_at(csr, at);
    other = seek(csr, other, other_end, node);
    if (other == other_end) break;
    if (node_at(csr, other) != node) {
      at = seek(csr, at, end, node_at(csr, other));
      continue;
    }
    const Offset next = pass(csr, at, end, node);
    if (node != previous) {
      const u64 far = weight_of(csr, row.first, at) - (node > previous ? back : 0) - near;
      if (move == FAR && point < far) break;
      near += weight_of(csr, at, next);
      if (move == NEAR && point < near) return point + far;
    }
    at = next;
  }
  return point + near;
}

// The move back is weighed exactly, and the others are tried as if all were the more favoured of
// NEAR and FAR. After as many rejections as the exact weights cost, those decide. Either gives
// the same distribution, so their mixture does too.
INLINE Id biased_step(const Csr& csr, const Bias& bias, u64 key, Range row, u64 total, Range before,
                      Id previous) {
  const Offset end = row.first + row.size, low = seek(csr, row.first, end, previous);
  const u64 back = weight_of(csr, low, pass(csr, low, end, previous)), rest = total - back;
  if (!rest) return previous;
  const u64 unit = ONE / total, skipped = weight_of(csr, row.first, low);
  const u64 as_near = bias.near_far == ONE ? rest : 0;
  const u64 last = 3 * ((u64)min(row.size, before.size) + SPARE_TRIES);
  for (u64 counter = 0; counter < last; counter += 3) {
    if (draw_move(bias, key, counter, unit, back, as_near, rest - as_near) == BACK) return previous;
    const u64 point = draw_below(key, counter + 1, rest), chance = derive(key, counter + 2) >> 1;
    const Id node = node_by_weight(csr, row, point < skipped ? point : point + back);
    if (chance < min(bias.near_far, bias.far_near)) return node;
    const Offset other_end = before.first + before.size;
    const Offset found = seek(csr, before.first, other_end, node);
    if ((found < other_end && node_at(csr, found) == node) == (as_near != 0)) return node;
  }
  const u64 near = cross_rows(csr, row, before, previous, back, BACK, 0);
  const Move move = draw_move(bias, key, last, unit, back, near, rest - near);
  if (move == BACK) return previous;
  u64 point = draw_below(key, last + 1, move == NEAR ? near : rest - near);
  point = cross_rows(csr, row, before, previous, back, move, point);
  return node_by_weight(csr, row, point < skipped ? point : point + back);
}

// Writes a walk's `length + 1` nodes. At a node with no weight to leave by, it stays.
template <bool BIASED>
INLINE void walk(const Csr& csr, const Bias& bias, u64 key, Id node, u32 length, i64* out) {
  Range before = {0, 0};
  Id previous = node;
  out[0] = node;
  for (u32 step = 1; step <= length; ++step) {
    const Range row = whole_row(csr, node);
    const u64 total = weight_of(csr, row.first, row.first + row.size);
    Id next = node;
    if (total && BIASED && step > 1)
      next = biased_step(csr, bias, derive(key, step), row, total, before, previous);
    else if (total) next = node_by_weight(csr, row, draw_below(key, step, total));
    before = row;
    previous = node;
    out[step] = node = next;
  }
}

// One thread per row of `out`.
KERNEL walk_plain(Csr csr, u64 key, const i64* starts, i32 walks, i32 length, i64* out) {
  FOR_EACH(i, (u32)walks)
    walk<false>(csr, {}, derive(key, i), (Id)starts[i], length, out + i * (length + 1ll));
}

// Like walk_plain, with a bias. That could take more registers than the largest block allows.
KERNEL __launch_bounds__(1024)
       walk_biased(Csr csr, u64 key, const i64* starts, i32 walks, i32 length, i64* out,
                   u64 back_near, u64 back_far, u64 near_back, u64 near_far, u64 far_back,
                   u64 far_near) {
  const Bias bias = {back_near, back_far, near_back, near_far, far_back, far_near};
  FOR_EACH(i, (u32)walks)
    walk<true>(csr, bias, derive(key, i), (Id)starts[i], length, out + i * (length + 1ll));
}

// One thread per row of `out`. Step s reads entry s - 1 of `path`, a cycle of `size` Csr. A walk
// cannot stay at a dead end, since the next node has another type, so its rest is -1.
KERNEL walk_metapath(const i64* path, i32 size, u64 key, const i64* starts, i32 walks, i32 length,
                     i64* all_out) {
  FOR_EACH(i, (u32)walks) {
    i64* out = all_out + i * (length + 1ll);
    Id node = (Id)(out[0] = starts[i]);
    for (u32 step = 1; step <= (u32)length; ++step) {
      const Csr& csr = ((const Csr*)path)[(step - 1) % size];
      const Range row = node < 0 ? Range{0, 0} : whole_row(csr, node);
      const u64 total = weight_of(csr, row.first, row.first + row.size);
      node = total ? node_by_weight(csr, row, draw_below(derive(key, i), step, total)) : -1;
      out[step] = node;
    }
  }
}

// GraphSAINT's seeds: the nodes of `roots` walks for each of a batch's inputs, from uniform roots,
// as keys to be merged. `batches` is that of the Inputs in seeds.cu.
KERNEL list_walks(Group group, Csr csr, const i64* batches, i32 roots, i32 length, i64 nodes,
                  i32 total, i64* keys, i64 width) {
  const u32 walks = (u32)own(batches, 4)[1] * roots;
  if (blockIdx.x == 0 && threadIdx.x == 0) count(group, total) = walks * (length + 1);
  FOR_EACH(i, walks) {
    const Id root = (Id)draw_below(step_key(group, 0), i, nodes);
    i64* out = own(keys, width) + i * (length + 1ll);
    walk<false>(csr, {}, derive(step_key(group, 1), i), root, length, out);
  }
}
