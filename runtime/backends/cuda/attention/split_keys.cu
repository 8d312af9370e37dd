// Split-K for decoding. A few queries make too few blocks to fill a GPU, so several blocks share each tile's keys, and
// a second launch combines their results in a fixed order.
#include "attention/problem.cuh"
#include "attention/scores.cuh"
#include "common/team.cuh"

namespace {

// It follows from the shapes alone, so that every GPU gives the same sums and a graph can replay it.
int count_splits(const Problem &problem) {
  constexpr int64_t kWantedBlocks = 512, kTileRows = 64, kMinSplitKeys = 128, kMinKeysPerQuery = 4;
  int64_t blocks = problem.batch * problem.kv_heads * ceil_div(problem.group * problem.queries, kTileRows);
  int64_t keys =
      problem.window ? lesser(problem.keys, lesser(problem.window, problem.keys) + problem.queries) : problem.keys;
  if (blocks == 0 || keys < kMinKeysPerQuery * problem.queries) return 1;
  return greater(lesser(lesser(kWantedBlocks / blocks, keys / kMinSplitKeys), Partials::kMaxSplits), 1);
}

// A warp has kColumnStep columns of one query. Four lanes read them from one split, so it reads eight splits at once.
template <class T>
__global__ void __launch_bounds__(kThreads)
    combine_kernel(const __grid_constant__ Problem problem, const Partials partials) {
  constexpr int kSplitLanes = Partials::kColumnStep / 4, kTurns = Partials::kMaxSplits * kSplitLanes / kWarp;
  unsigned warp = global_thread() / kWarp, steps = partials.pitch / Partials::kColumnStep;
  unsigned query = warp / steps, column = warp % steps * Partials::kColumnStep + lane_index() % kSplitLanes * 4;
  if (query >= problem.batch * problem.heads * problem.queries) return;

  float logsumexps[kTurns], errors[kTurns], max = -INFINITY;
  Pack<float, 4> parts[kTurns] = {};
#pragma unroll
  for (int i = 0; i < kTurns; i++) {
    int split = (i * kWarp + lane_index()) / kSplitLanes;
    int64_t at = int64_t{query} * partials.splits + split;
    logsumexps[i] = split < partials.splits ? partials.logsumexp[at] : -INFINITY;
    errors[i] = split < partials.splits ? partials.logsumexp_error[at] : 0;
    if (split < partials.splits)
      parts[i] = load_whole(reinterpret_cast<const Pack<float, 4> *>(partials.out + at * partials.pitch + column));
    max = fmaxf(max, logsumexps[i]);
  }
  for (int bit = kSplitLanes; bit < kWarp; bit *= 2) max = fmaxf(max, __shfl_xor_sync(kAllLanes, max, bit));

  float total = 0;
  Pack<float, 4> out = {};
#pragma unroll
  for (int i = 0; i < kTurns; i++) {
    float weight = fast_exp2((logsumexps[i] - finite_offset(max) + errors[i]) * kLog2E);
    total += weight;
    for (int e = 0; e < 4; e++) out[e] += weight * parts[i][e];
  }
  for (int bit = kSplitLanes; bit < kWarp; bit *= 2) {
    total += __shfl_xor_sync(kAllLanes, total, bit);
    for (int e = 0; e < 4; e++) out[e] += __shfl_xor_sync(kAllLanes, out[e], bit);
  }

  if (lane_index() >= kSplitLanes) return;
  float factor = total == 0 ? 0 : 1 / total;
  for (int e = 0; e < 4; e++) out[e] *= factor;
  unsigned queries = problem.queries, heads = problem.heads;
  T *row = row_address<T>(problem.out, query / queries / heads, query / queries % heads, query % queries);
  store_pack(row + column, problem.value_dim - column, out);
  if (column != 0) return;
  problem.logsumexp[query] = finite_offset(max) + logf(total);
  if (problem.scales_first) problem.logsumexp_error[query] = rounding_error(finite_offset(max), logf(total));
}

}  // namespace

Partials split_keys(Call &call, const Problem &problem) {
  Partials partials = {count_splits(problem), int(round_up(problem.value_dim, Partials::kColumnStep)), nullptr, nullptr,
                       nullptr};
  if (partials.splits == 1) return partials;
  int64_t count = problem.batch * problem.heads * problem.queries * partials.splits;
  partials.out = call.scratch<float>(count * partials.pitch);
  partials.logsumexp = call.scratch<float>(count);
  partials.logsumexp_error = call.scratch<float>(count);
  return partials;
}

void combine_splits(Call &call, const Problem &problem, const Partials &partials) {
  int64_t warps = problem.batch * problem.heads * problem.queries * (partials.pitch / Partials::kColumnStep);
  call.launch(FOR_FLOAT_TYPE(problem.dtype, combine_kernel), one_thread_each(warps * kWarp), problem, partials);
}
