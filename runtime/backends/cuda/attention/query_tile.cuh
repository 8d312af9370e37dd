// A block that owns a tile of queries and streams their keys, as the forward pass and the gradient of q do.
//
// The query heads of a KV group share the tile, and so one read of the keys: row r of a group is query r / group of its
// head r % group.
#pragma once
#include "attention/head_tile.cuh"
#include "attention/scores.cuh"
#include "attention/visibility.cuh"

struct alignas(8) Query {
  int head, position;
};

// The keys of one stage. Past the last stage `count` is 0 or less.
struct KeyStage {
  int first, count;
  bool has_masked_keys;  // Whether a key mask hides some.
};

template <class Tiling>
class QueryTile {
  using T = typename Tiling::T;

 public:
  // What it keeps in shared memory, as the sums leave no registers for it.
  struct State {
    Query queries[Tiling::kRows];  // Rows past the last repeat it.
    Visibility<Tiling> visibility;
    const T *k, *v;  // The KV head's first rows.
    int sequence, split, count;
  };

  // Each tile has a block for each of the `splits` shares of its keys.
  static BlockOrder block_order(const Problem &problem, int splits) {
    return {problem, ceil_div(problem.group * problem.queries, Tiling::kRows) * splits};
  }

  // The whole block calls it. The last queries come first: under a causal mask they have the most keys.
  INLINE QueryTile(const Problem &problem, const BlockOrder &order, int splits, State &state)
      : problem_(problem), state_(state) {
    BlockOrder::Place place = order.place();
    int first_row = (order.tiles() - 1 - place.tile) / splits * Tiling::kRows, split = place.tile % splits;
    int count = lesser(Tiling::kRows, problem.group * problem.queries - first_row);
    if (int row = threadIdx.x; row < Tiling::kRows) {
      unsigned of_group = first_row + min_int(row, count - 1), group = problem.group;
      store_whole(&state.queries[row], {int(place.kv_head * group + of_group % group), int(of_group / group)});
    }
    if (threadIdx.x == 0) {
      state.k = row_address<T>(problem.k, place.sequence, place.kv_head, 0);
      state.v = row_address<T>(problem.v, place.sequence, place.kv_head, 0);
      state.sequence = place.sequence, state.split = split, state.count = count;
    }
    auto keys_of = [&](int row) { return visible_keys(problem, place.sequence, query(row).position); };
    keys_ = share_of(state.visibility.fill(count, keys_of), split, splits);
  }

  INLINE int sequence() const { return state_.sequence; }
  INLINE int split() const { return state_.split; }
  INLINE int count() const { return state_.count; }
  INLINE Query query(int row) const { return load_whole(&state_.queries[row]); }
  INLINE int64_t query_index(int row) const {
    return problem_.query_index(sequence(), query(row).head, query(row).position);
  }

  // Starts to load `rows` of the tile's rows of an array such as q, from row `first` on.
  template <class Tile>
  INLINE void fetch_rows(Tile &tile, const moe_heads &array, int dim, int first, int rows) const {
    tile.gather([&](int row) { return address(array, first + row); }, rows, dim, is_aligned());
  }
  template <class Tile>
  INLINE void fetch_rows(Tile &tile, const moe_heads &array, int dim) const {
    fetch_rows(tile, array, dim, 0, count());
  }

  // Stores the warps' sums through a tile that is free.
  template <class Tile, class Slice>
  INLINE void store_rows(Tile &tile, Slice &sums, const moe_heads &array, int dim) const {
    tile.template store<Tiling>(
        sums, [&](int row) { return address(array, row); }, count(), dim);
  }

  INLINE KeyStage first_stage() const { return stage_from(keys_.start); }
  INLINE KeyStage next_stage(KeyStage stage) const { return stage_from(stage.first + Tiling::kColumns); }

  // Each starts to load a stage, if there is one.
  template <class Tile>
  INLINE void fetch_k(Tile &tile, KeyStage stage) const {
    fetch_stage(tile, state_.k, problem_.k.position_stride, problem_.head_dim, stage);
  }
  template <class Tile>
  INLINE void fetch_v(Tile &tile, KeyStage stage) const {
    fetch_stage(tile, state_.v, problem_.v.position_stride, problem_.value_dim, stage);
  }

  INLINE bool warp_sees(KeyStage stage) const { return state_.visibility.warp_sees_any(stage.first); }

  // The `locate` of scores.cuh.
  INLINE auto locator(KeyStage stage) const {
    return [this, stage](int row, int column) {
      Query own = query(Tiling::warp_row() + row);
      return Score{sequence(), own.head, own.position, stage.first + min_int(column, stage.count - 1)};
    };
  }

  // Turns the warp's products with a stage into scores.
  INLINE void mask(typename Tiling::Scores &scores, KeyStage stage) const {
    apply_scale_and_mask<Tiling>(problem_, scores, stage.count, locator(stage));
    if (stage.has_masked_keys || !state_.visibility.warp_sees_all(stage.first))
      state_.visibility.hide(scores, stage.first, stage.has_masked_keys ? unmasked_keys(stage) : first_bits(64));
  }

 private:
  INLINE bool is_aligned() const { return !Tiling::kIsGeneral || problem_.is_aligned; }

  INLINE T *address(const moe_heads &array, int row) const {
    return row_address<T>(array, sequence(), query(row).head, query(row).position);
  }

  template <class Tile>
  INLINE void fetch_stage(Tile &tile, const T *rows, int64_t stride, int dim, KeyStage stage) const {
    if (stage.count > 0) tile.fetch(rows + stage.first * stride, stride, stage.count, dim, is_aligned());
  }

  // Only the device knows which keys of a cache are live, so it is here that they are divided.
  static INLINE Range share_of(Range keys, int split, int splits) {
    if (splits == 1 || keys.is_empty()) return keys;
    int stages = (keys.end - keys.start + Tiling::kColumns - 1) / Tiling::kColumns;
    int length = (stages + splits - 1) / splits * Tiling::kColumns, start = keys.start + split * length;
    return {start, min_int(start + length, keys.end)};
  }

  // A bit for each key of the stage that the key mask leaves.
  INLINE uint64_t unmasked_keys(KeyStage stage) const {
    uint64_t bits = 0;
#pragma unroll
    for (int done = 0; done < Tiling::kColumns; done += kWarp) {
      int column = done + lane_index();
      bool is_seen = column < stage.count && is_unmasked(problem_, sequence(), stage.first + column);
      bits |= uint64_t{__ballot_sync(kAllLanes, is_seen)} << done;
    }
    return bits;
  }

  // Skips the stages that a key mask hides.
  INLINE KeyStage stage_from(int first) const {
    for (;; first += Tiling::kColumns) {
      KeyStage stage = {first, min_int(Tiling::kColumns, keys_.end - first), false};
      if (stage.count <= 0 || !problem_.has_key_mask) return stage;
      if (uint64_t bits = unmasked_keys(stage)) return {first, stage.count, bits != first_bits(Tiling::kColumns)};
    }
  }

  const Problem &problem_;
  State &state_;
  Range keys_;
};
