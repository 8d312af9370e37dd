// The second half of attention's backward pass. A block owns a tile of keys, and streams the queries of every head that
// reads them, so its tiles of scores are transposed. With p and grad_score as in backward_queries.cu,
//   grad_v = dropout(p)^T grad_out      grad_k = scale * grad_score^T q
#include "attention/matmuls.cuh"
#include "attention/scores.cuh"
#include "attention/visibility.cuh"

namespace {

// The queries of one stage. Past the last stage `count` is 0 or less.
struct QueryStage {
  int head, first, count;
};

template <class Tiling>
class KeyTile {
  using T = typename Tiling::T;

 public:
  // What it keeps in shared memory, as the sums leave no registers for it.
  struct State {
    Visibility<Tiling> visibility;
    int sequence, kv_head, first, count;
  };

  // The whole block calls it. The first keys come first: under a causal mask they have the most queries.
  INLINE KeyTile(const BackwardProblem &problem, const BlockOrder &order, State &state)
      : problem_(problem), state_(state) {
    BlockOrder::Place place = order.place();
    int first = place.tile * Tiling::kRows, count = lesser(Tiling::kRows, problem.keys - first);
    if (threadIdx.x == 0) {
      state.sequence = place.sequence, state.kv_head = place.kv_head;
      state.first = first, state.count = count;
    }
    queries_ =
        state.visibility.fill(count, [&](int row) { return seeing_queries(problem, place.sequence, first + row); });
  }

  template <class Tile>
  INLINE void fetch_rows(Tile &tile, const moe_heads &array, int dim) const {
    tile.gather([&](int row) { return address(array, row); }, state_.count, dim, problem_.is_aligned);
  }

  // Stores the warps' sums through a tile that is free.
  template <class Tile, class Slice>
  INLINE void store_rows(Tile &tile, Slice &sums, const moe_heads &array, int dim) const {
    tile.template store<Tiling>(
        sums, [&](int row) { return address(array, row); }, state_.count, dim);
  }

  INLINE QueryStage first_stage() const { return stage_at(state_.kv_head * problem_.group, queries_.start); }

  INLINE QueryStage next_stage(QueryStage stage) const {
    int first = stage.first + Tiling::kColumns;
    bool takes_next_head = first >= queries_.end && stage.head + 1 < (state_.kv_head + 1) * problem_.group;
    return stage_at(stage.head + takes_next_head, takes_next_head ? queries_.start : first);
  }

  // Starts to load a stage of q or grad_out, if there is one.
  template <class Tile>
  INLINE void fetch_stage(Tile &tile, const moe_heads &array, int dim, QueryStage stage) const {
    if (stage.count <= 0) return;
    const T *first = row_address<T>(array, state_.sequence, stage.head, stage.first);
    tile.fetch(first, array.position_stride, stage.count, dim, problem_.is_aligned);
  }

  INLINE void fetch_stats(Pack<QueryStats, 2> *pairs, QueryStage stage) const {
    int column = 2 * threadIdx.x, count = min_int(max_int(stage.count - column, 0), 2);
    const QueryStats *from = problem_.stats_of(state_.sequence, stage.head) + stage.first + column;
    if (column < Tiling::kColumns) cp_async_16(&pairs[threadIdx.x], from, count * sizeof(QueryStats));
  }

  INLINE bool warp_sees(QueryStage stage) const { return state_.visibility.warp_sees_any(stage.first); }

  // The `locate` of scores.cuh.
  INLINE auto locator(QueryStage stage) const {
    return [this, stage](int row, int column) {
      return Score{state_.sequence, stage.head, stage.first + min_int(column, stage.count - 1),
                   state_.first + min_int(Tiling::warp_row() + row, state_.count - 1)};
    };
  }

  // Turns the warp's products with a stage into scores.
  INLINE void mask(typename Tiling::Scores &scores, QueryStage stage) const {
    apply_scale_and_mask<Tiling>(problem_, scores, stage.count, locator(stage));
    if (!state_.visibility.warp_sees_all(stage.first)) state_.visibility.hide(scores, stage.first);
  }

 private:
  INLINE QueryStage stage_at(int head, int first) const {
    return {head, first, min_int(Tiling::kColumns, queries_.end - first)};
  }

  INLINE T *address(const moe_heads &array, int row) const {
    return row_address<T>(array, state_.sequence, state_.kv_head, state_.first + row);
  }

  const BackwardProblem &problem_;
  const State &state_;
  Range queries_;
};

template <class Tiling>
struct Shared {
  using T = typename Tiling::T;

  HeadTile<T, Tiling::kRows, Tiling::kHeadDim> k;   // And at the end, grad_k.
  HeadTile<T, Tiling::kRows, Tiling::kValueDim> v;  // And at the end, grad_v.
  HeadTile<T, Tiling::kColumns, Tiling::kHeadDim> q;
  HeadTile<T, Tiling::kColumns, Tiling::kValueDim> grad_out;
  Pack<QueryStats, 2> stats[Tiling::kColumns / 2];
  typename KeyTile<Tiling>::State tile;
};

// The four matmuls of a stage take grad_out and q in turn, so each can load while a matmul uses the other.
template <class Tiling>
__global__ void __launch_bounds__(kTileThreads, 2)
    grad_kv_kernel(const __grid_constant__ BackwardProblem problem, const BlockOrder order) {
  using Scores = typename Tiling::Scores;
  auto &shared = shared_memory<Shared<Tiling>>();
  KeyTile<Tiling> tile(problem, order, shared.tile);
  QueryStage stage = tile.first_stage();
  tile.fetch_rows(shared.k, problem.k, problem.head_dim);
  tile.fetch_rows(shared.v, problem.v, problem.value_dim);
  tile.fetch_stage(shared.grad_out, problem.grad_out, problem.value_dim, stage);

  auto stats = [&](auto at) { return shared.stats[at.column() / 2][at.number % 2]; };
  typename Tiling::template Slice<Tiling::kHeadDim> grad_k;
  typename Tiling::template Slice<Tiling::kValueDim> grad_v;
  for (await_tiles(); stage.count > 0; await_tiles()) {
    tile.fetch_stage(shared.q, problem.q, problem.head_dim, stage);
    tile.fetch_stats(shared.stats, stage);
    Scores grads;
    if (tile.warp_sees(stage))
      multiply_rows(grads, shared.v, Tiling::warp_row(), shared.grad_out, stage.count, problem.value_dim);
    await_tiles();

    if (tile.warp_sees(stage)) {
      Scores scores;
      multiply_rows(scores, shared.k, Tiling::warp_row(), shared.q, stage.count, problem.head_dim);
      tile.mask(scores, stage);
      exponentiate<Tiling>(problem, scores, [&](auto at) { return stats(at).offset; });
      differentiate_softmax(problem, scores, grads, tile.locator(stage), [&](auto at) { return stats(at).delta; });
      accumulate_rows(grad_v, scores, shared.grad_out, Tiling::slice(), stage.count, problem.value_dim);
    }
    __syncthreads();  // grad_out's buffer is free.

    QueryStage next = tile.next_stage(stage);
    tile.fetch_stage(shared.grad_out, problem.grad_out, problem.value_dim, next);
    if (tile.warp_sees(stage)) accumulate_rows(grad_k, grads, shared.q, Tiling::slice(), stage.count, problem.head_dim);
    stage = next;
  }

  grad_k.for_each([&](auto, float &sum) { sum *= problem.scale; });
  tile.store_rows(shared.k, grad_k, problem.grad_k, problem.head_dim);
  tile.store_rows(shared.v, grad_v, problem.grad_v, problem.value_dim);
}

}  // namespace

void differentiate_keys(Call &call, const BackwardProblem &problem) {
  auto launch = [&](auto tiling) {
    using Chosen = decltype(tiling);
    BlockOrder order(problem, ceil_div(problem.keys, Chosen::kRows));
    call.launch(grad_kv_kernel<Chosen>, order.grid<Shared<Chosen>>(), problem, order);
  };
  with_first_tiling<Tiling<bf16, 64, 64, 64, 64>,     //
                    Tiling<bf16, 128, 128, 64, 64>,   //
                    Tiling<bf16, 192, 128, 64, 32>,   //
                    Tiling<bf16, 256, 256, 32, 32>,   //
                    Tiling<float, 64, 64, 64, 32>,    //
                    Tiling<float, 128, 128, 64, 16>,  //
                    Tiling<float, 256, 256, 32, 16>>(problem, launch);
  static_assert(MOE_MAX_BACKWARD_HEAD_DIM == 256);
}
