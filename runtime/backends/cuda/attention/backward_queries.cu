// The first half of attention's backward pass. It makes the probabilities p again from the saved logsumexp, and then
//   delta = grad_out . out      grad_score = p * (dropout(grad_out . v) - delta)      grad_q = scale * grad_score k
#include "attention/matmuls.cuh"
#include "attention/query_tile.cuh"

namespace {

template <class Tiling>
struct Shared {
  using T = typename Tiling::T;

  HeadTile<T, Tiling::kRows, Tiling::kHeadDim> q;  // And at the end, grad_q.
  HeadTile<T, Tiling::kRows, Tiling::kValueDim> grad_out;
  HeadTile<T, Tiling::kColumns, Tiling::kHeadDim> k;
  HeadTile<T, Tiling::kColumns, Tiling::kValueDim> v;  // And at the start, `out`.
  typename QueryTile<Tiling>::State tile;
};

// The deltas of a lane's two rows. They are the diagonal of a matmul, so that they round as grad_out . v does, and the
// two cancel exactly where a query sees one key alone.
template <class Tiling>
INLINE void find_deltas(const Problem &problem, const QueryTile<Tiling> &tile, Shared<Tiling> &shared,
                        float (&deltas)[2]) {
  Sums<16, 16> products;
#pragma unroll 1
  for (int first = 0; first < tile.count(); first += Tiling::kColumns) {
    int count = min_int(Tiling::kColumns, tile.count() - first), own = Tiling::warp_row() - first;
    tile.fetch_rows(shared.v, problem.out, problem.value_dim, first, count);
    await_tiles();
#pragma unroll 1
    for (int depth = 0; own >= 0 && own < count && depth < problem.value_dim; depth += kMatmulDepth)
      warp_multiply<kDepthLast, kDepthLast>(products, shared.grad_out, Tiling::warp_row(), shared.v, own, depth);
    __syncthreads();  // v's buffer is free.
  }
  int group = products.group();
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const float *pair = &products.at[0][half][2 * half];
    deltas[half] = __shfl_sync(kAllLanes, group % 2 ? pair[1] : pair[0], 4 * group + group / 2);
  }
}

template <class Tiling>
__global__ void __launch_bounds__(kTileThreads, 2)
    grad_q_kernel(const __grid_constant__ BackwardProblem problem, const BlockOrder order) {
  using Scores = typename Tiling::Scores;
  static_assert(Tiling::kWarpRows == 16);
  auto &shared = shared_memory<Shared<Tiling>>();
  QueryTile<Tiling> tile(problem, order, 1, shared.tile);
  tile.fetch_rows(shared.q, problem.q, problem.head_dim);
  tile.fetch_rows(shared.grad_out, problem.grad_out, problem.value_dim);

  float deltas[2], offsets[2];
  find_deltas(problem, tile, shared, deltas);
  KeyStage stage = tile.first_stage();
  tile.fetch_v(shared.v, stage);
#pragma unroll
  for (int i = 0; i < 2; i++) {
    int row = Tiling::warp_row() + Scores::row_of(i);
    offsets[i] = finite_offset(problem.logsumexp[tile.query_index(row)]);
    if (row >= tile.count() || Scores::pair() != 0 || Tiling::slice() != 0) continue;
    problem.stats_of(tile.sequence(), tile.query(row).head)[tile.query(row).position] = {offsets[i], deltas[i]};
    if (problem.deltas) problem.deltas[tile.query_index(row)] = deltas[i];
  }

  typename Tiling::template Slice<Tiling::kHeadDim> grad_q;
  for (await_tiles(); stage.count > 0; await_tiles()) {
    tile.fetch_k(shared.k, stage);
    Scores grads;
    if (tile.warp_sees(stage))
      multiply_rows(grads, shared.grad_out, Tiling::warp_row(), shared.v, stage.count, problem.value_dim);
    KeyStage next = tile.next_stage(stage);
    await_tiles();

    tile.fetch_v(shared.v, next);
    if (tile.warp_sees(stage)) {
      Scores scores;
      multiply_rows(scores, shared.q, Tiling::warp_row(), shared.k, stage.count, problem.head_dim);
      tile.mask(scores, stage);
      exponentiate<Tiling>(problem, scores, [&](auto at) { return offsets[at.lane_row()]; });
      differentiate_softmax(problem, scores, grads, tile.locator(stage),
                            [&](auto at) { return deltas[at.lane_row()]; });
      accumulate_rows(grad_q, grads, shared.k, Tiling::slice(), stage.count, problem.head_dim);
    }
    stage = next;
  }

  grad_q.for_each([&](auto, float &sum) { sum *= problem.scale; });
  tile.store_rows(shared.q, grad_q, problem.grad_q, problem.head_dim);
}

}  // namespace

void differentiate_queries(Call &call, const BackwardProblem &problem) {
  auto launch = [&](auto tiling) {
    using Chosen = decltype(tiling);
    BlockOrder order = QueryTile<Chosen>::block_order(problem, 1);
    call.launch(grad_q_kernel<Chosen>, order.grid<Shared<Chosen>>(), problem, order);
  };
  with_first_tiling<Tiling<bf16, 64, 64, 64, 64>,     //
                    Tiling<bf16, 128, 128, 64, 64>,   //
                    Tiling<bf16, 192, 128, 64, 32>,   //
                    Tiling<bf16, 256, 256, 64, 16>,   //
                    Tiling<float, 64, 64, 64, 32>,    //
                    Tiling<float, 128, 128, 64, 16>,  //
                    Tiling<float, 256, 256, 32, 16>>(problem, launch);
  static_assert(MOE_MAX_BACKWARD_HEAD_DIM == 256);
}
