// Attention's forward pass. k and v have one buffer each, and either loads while the other is multiplied.
#include "attention/matmuls.cuh"
#include "attention/query_tile.cuh"
#include "common/team.cuh"

namespace {

template <class Tiling>
struct Shared {
  using T = typename Tiling::T;

  HeadTile<T, Tiling::kRows, Tiling::kHeadDim> q;  // And at the end, `out`.
  HeadTile<T, Tiling::kColumns, Tiling::kHeadDim> k;
  HeadTile<T, Tiling::kColumns, Tiling::kValueDim> v;
  typename QueryTile<Tiling>::State tile;

  static_assert(Tiling::kValueDim <= Tiling::kHeadDim);
};

// The online softmax of a lane's rows, each of which four lanes share. When a stage raises a row's max, all that the
// row has summed so far is scaled down to match.
template <class Tiling>
class OnlineSoftmax {
  using Scores = typename Tiling::Scores;
  using Output = typename Tiling::template Slice<Tiling::kValueDim>;
  static constexpr int kRows = Scores::kLaneRows;

 public:
  // A sink is the first score of the first split.
  INLINE OnlineSoftmax(const Problem &problem, const QueryTile<Tiling> &tile) {
#pragma unroll
    for (int i = 0; i < kRows; i++) {
      bool has_sink = problem.sinks && tile.split() == 0;
      max_[i] = has_sink ? problem.sinks[tile.query(Tiling::warp_row() + Scores::row_of(i)).head] : -INFINITY;
      sum_[i] = Scores::pair() == 0 && max_[i] != -INFINITY;
    }
  }

  // Turns a stage's scores into exp(score - max), and brings `out` to the same max.
  INLINE void update(const Problem &problem, Scores &scores, Output &out) {
    float stage_max[kRows], offsets[kRows], factors[kRows];
    bool has_risen = false;
#pragma unroll
    for (int i = 0; i < kRows; i++) stage_max[i] = -INFINITY;
    scores.for_each([&](auto at, float score) { stage_max[at.lane_row()] = fmaxf(stage_max[at.lane_row()], score); });
#pragma unroll
    for (int i = 0; i < kRows; i++) {
      for (int bit = 1; bit < 4; bit *= 2)
        stage_max[i] = fmaxf(stage_max[i], __shfl_xor_sync(kAllLanes, stage_max[i], bit));
      float max = fmaxf(max_[i], stage_max[i] * folded_scale<Tiling>(problem));
      offsets[i] = finite_offset(max);
      factors[i] = fast_exp2((max_[i] - offsets[i]) * kLog2E);
      has_risen |= max != max_[i];
      max_[i] = max;
      sum_[i] *= factors[i];
    }
    exponentiate<Tiling>(problem, scores, [&](auto at) { return offsets[at.lane_row()]; });
    scores.for_each([&](auto at, float p) { sum_[at.lane_row()] += p; });
    // Late in a long row most stages raise no max. The branch also keeps ptxas from moving the sums above into the next
    // matmul, where they would spill.
    if (__any_sync(kAllLanes, has_risen)) out.for_each([&](auto at, float &sum) { sum *= factors[at.lane_row()]; });
  }

  // Normalizes `out`. One thread for each of the block's rows calls keep(row, max, log_sum).
  template <class Keep>
  INLINE void finish(Output &out, int rows, Keep keep) const {
    float factors[kRows];
#pragma unroll
    for (int i = 0; i < kRows; i++) {
      float sum = sum_lanes(sum_[i], 4);
      factors[i] = sum == 0 ? 0 : 1 / sum;
      int row = Tiling::warp_row() + Scores::row_of(i);
      if (row < rows && Scores::pair() == 0 && Tiling::slice() == 0) keep(row, finite_offset(max_[i]), logf(sum));
    }
    out.for_each([&](auto at, float &sum) { sum *= factors[at.lane_row()]; });
  }

 private:
  float max_[kRows];
  float sum_[kRows];  // This lane's part of the sum of exp(score - max).
};

template <class Tiling, class Output>
INLINE void store_partial(const Partials &partials, const QueryTile<Tiling> &tile, Output &out) {
  float *rows[Output::kLaneRows];
#pragma unroll
  for (int i = 0; i < Output::kLaneRows; i++) {
    int64_t query = tile.query_index(Tiling::warp_row() + Output::row_of(i));
    rows[i] = partials.out + (query * partials.splits + tile.split()) * partials.pitch;
  }
  out.for_each([&](auto at, float sum) {
    int column = Tiling::slice() * 8 * Output::kAcross + at.column();
    if (at.number % 2 == 0 && Tiling::warp_row() + at.row() < tile.count() && column < partials.pitch)
      store_whole(reinterpret_cast<Pack<float, 2> *>(rows[at.lane_row()] + column), {{sum, out[{at.number + 1}]}});
  });
}

template <class Tiling>
__global__ void __launch_bounds__(kTileThreads, 2)
    forward_kernel(const __grid_constant__ Problem problem, const BlockOrder order, const Partials partials) {
  using Scores = typename Tiling::Scores;
  auto &shared = shared_memory<Shared<Tiling>>();
  int splits = Tiling::kIsGeneral ? partials.splits : 1;
  QueryTile<Tiling> tile(problem, order, splits, shared.tile);
  KeyStage stage = tile.first_stage();
  tile.fetch_rows(shared.q, problem.q, problem.head_dim);
  tile.fetch_k(shared.k, stage);

  OnlineSoftmax<Tiling> softmax(problem, tile);
  typename Tiling::template Slice<Tiling::kValueDim> out;
  for (await_tiles(); stage.count > 0; await_tiles()) {
    tile.fetch_v(shared.v, stage);
    Scores scores;
    if (tile.warp_sees(stage))
      multiply_rows(scores, shared.q, Tiling::warp_row(), shared.k, stage.count, problem.head_dim);
    KeyStage next = tile.next_stage(stage);
    await_tiles();

    tile.fetch_k(shared.k, next);
    if (tile.warp_sees(stage)) {
      tile.mask(scores, stage);
      softmax.update(problem, scores, out);
      if constexpr (Tiling::kIsGeneral)
        if (problem.dropout.key) apply_dropout(problem, scores, draw_dropout<Scores>(problem, tile.locator(stage)));
      accumulate_rows(out, scores, shared.v, Tiling::slice(), stage.count, problem.value_dim);
    }
    stage = next;
  }

  float *logsumexps = splits > 1 ? partials.logsumexp + tile.split() : problem.logsumexp;
  float *errors = splits > 1 ? partials.logsumexp_error + tile.split() : problem.logsumexp_error;
  softmax.finish(out, tile.count(), [&](int row, float max, float log_sum) {
    int64_t at = tile.query_index(row) * splits;
    logsumexps[at] = max + log_sum;
    if (splits > 1 || scales_first<Tiling>(problem)) errors[at] = rounding_error(max, log_sum);
  });
  if (splits > 1)
    store_partial(partials, tile, out);
  else
    tile.store_rows(shared.q, out, problem.out, problem.value_dim);
}

}  // namespace

void attend(Call &call, const Problem &problem, const Partials &partials) {
  auto launch = [&](auto tiling) {
    using Chosen = decltype(tiling);
    BlockOrder order = QueryTile<Chosen>::block_order(problem, partials.splits);
    call.launch(forward_kernel<Chosen>, order.grid<Shared<Chosen>>(), problem, order, partials);
  };
  bool suits_tall_tiles =
      problem.group * problem.queries > 64 && partials.splits == 1 && !problem.needs_general_kernel();
  if (suits_tall_tiles && with_first_tiling<Tiling<bf16, 64, 64, 128, 64>,    //
                                            Tiling<bf16, 128, 128, 128, 64>,  //
                                            Tiling<bf16, 192, 128, 128, 64>>(problem, launch))
    return;
  with_first_tiling<Tiling<bf16, 64, 64, 64, 64>,     //
                    Tiling<bf16, 128, 128, 64, 64>,   //
                    Tiling<bf16, 256, 256, 64, 32>,   //
                    Tiling<bf16, 576, 576, 32, 16>,   //
                    Tiling<float, 64, 64, 64, 32>,    //
                    Tiling<float, 128, 128, 64, 32>,  //
                    Tiling<float, 256, 256, 64, 8>,   //
                    Tiling<float, 576, 576, 16, 8>>(problem, launch);
  static_assert(MOE_MAX_HEAD_DIM == 576);
}
