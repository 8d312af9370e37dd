// Which scores exist. The causal mask, the window and the key ranges leave each query one range of keys. Neither end
// falls from one query to the next, so each key is also seen by one range of queries. Both passes therefore give each
// row of a tile a range of columns, and skip or mask the other side's tiles by it.
#pragma once
#include "attention/tiling.cuh"

// The positions from `start` to `end` - 1.
struct alignas(8) Range {
  int start, end;

  INLINE bool is_empty() const { return start >= end; }
};

INLINE int min_int(int a, int b) { return a < b ? a : b; }
INLINE int max_int(int a, int b) { return a > b ? a : b; }

INLINE Range intersection(Range a, Range b) { return {max_int(a.start, b.start), min_int(a.end, b.end)}; }
INLINE Range hull(Range a, Range b) { return {min_int(a.start, b.start), max_int(a.end, b.end)}; }

// Empty, and changes no hull.
INLINE Range no_positions() { return {1 << 30, 0}; }

INLINE Range visible_keys(const Problem &problem, int sequence, int query) {
  Range keys = {0, int(problem.keys)};
  if (problem.causal) keys.end = greater(query + 1 + problem.keys - problem.queries, 0);
  if (problem.window) keys.start = greater(keys.end - problem.window, 0);
  if (!problem.key_starts) return keys;
  int64_t at = sequence * problem.queries + query;
  return intersection(keys, {problem.key_starts[at], problem.key_ends[at]});
}

// Whether a mask that only hides keys lets this one be seen.
INLINE bool is_unmasked(const Problem &problem, int sequence, int key) {
  return static_cast<const uint8_t *>(problem.mask)[sequence * problem.mask_strides[0] + key * problem.mask_strides[3]];
}

// The queries that see a key are those whose keys have started by then, less those whose keys have ended.
INLINE Range seeing_queries(const Problem &problem, int sequence, int key) {
  if (problem.has_key_mask && !is_unmasked(problem, sequence, key)) return no_positions();
  auto keys_of_nth = [&](int n) { return visible_keys(problem, sequence, n - 1); };
  return {last_at_most(problem.queries + 1, key, [&](int n) { return keys_of_nth(n).end; }),
          last_at_most(problem.queries + 1, key, [&](int n) { return keys_of_nth(n).start; })};
}

// A bit for each of the first `count` columns of a stage.
INLINE uint64_t first_bits(int count) { return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << max_int(count, 0)) - 1; }

// The ranges of a block's rows. It lives in shared memory, as the sums leave no registers for it.
template <class Tiling>
class Visibility {
  using Scores = typename Tiling::Scores;

 public:
  // The whole block calls it, and must pass another barrier before it asks anything else. Of the `rows` that exist,
  // row i sees range_of(i). Returns the columns that the block has to stream. They start at a whole stage, so that no
  // sum depends on the other rows of its tile.
  template <class RangeOf>
  INLINE Range fill(int rows, RangeOf range_of) {
    if (int row = threadIdx.x; row < Tiling::kRows) {
      Range range = row < rows ? range_of(row) : no_positions();
      store_whole(&of_row_[row], range.is_empty() ? no_positions() : range);
    }
    __syncthreads();  // The ranges are whole, and so is whatever else the block has just written about its rows.

    int row = Tiling::warp_row() + lane_index() % Tiling::kWarpRows;
    Range mine = load_whole(&of_row_[row]), any = {warp_min(mine.start), warp_max(mine.end)};
    if (row >= rows) mine = any;
    Range all = {warp_max(mine.start), warp_min(mine.end)};
    if (lane_index() == 0) of_warp_[warp_index()] = {any, all};

    for (row = lane_index(); row < rows; row += kWarp) any = hull(any, load_whole(&of_row_[row]));
    return {warp_min(any.start) & ~(Tiling::kColumns - 1), warp_max(any.end)};
  }

  // Whether any of the warp's rows sees anything of the stage that starts at this column.
  INLINE bool warp_sees_any(int first) const {
    Range any = of_warp_[warp_index()].any;
    // All lanes agree, but only after a vote does the compiler know it.
    return __any_sync(kAllLanes, first < any.end && first + Tiling::kColumns > any.start);
  }

  INLINE bool warp_sees_all(int first) const {
    Range all = of_warp_[warp_index()].all;
    return first >= all.start && first + Tiling::kColumns <= all.end;
  }

  // Sets the hidden scores of a stage to -inf. `unmasked` has a bit for each column that a key mask leaves.
  INLINE void hide(Scores &scores, int first, uint64_t unmasked = first_bits(64)) const {
    uint64_t seen[Scores::kLaneRows];
#pragma unroll
    for (int i = 0; i < Scores::kLaneRows; i++) {
      Range range = of_row_[Tiling::warp_row() + Scores::row_of(i)];
      seen[i] = (unmasked & first_bits(range.end - first) & ~first_bits(range.start - first)) >> 2 * Scores::pair();
    }
    scores.for_each([&](auto at, float &score) {
      if (!(seen[at.lane_row()] >> (at.column() - 2 * Scores::pair()) & 1)) score = -INFINITY;
    });
  }

 private:
  struct WarpRanges {
    Range any, all;  // What any of its rows sees, and what all of them do.
  };

  Range of_row_[Tiling::kRows];
  WarpRanges of_warp_[kTileWarps];
};
