// The best few of each row, as a router picks them. A team finds them one at a time, each the best that comes after
// the last, so it keeps nothing but that one while the row stays in L1.
#include "common/exponentials.cuh"
#include "kernels.cuh"

namespace {

// Calls take(j, place) in all of the team for the first `keep` places of a stable sort. The row is shorter than 2^32.
template <class T, class Take>
INLINE void select(const Team &team, const T *row, int64_t keep, bool descending, Take take) {
  uint64_t last = 0;
  for (int64_t j = 0; j < keep; j++) {
    uint64_t best = 0;  // No entry is as low.
    team.for_chunks<T>([&](int64_t at, int64_t left) {
      Chunk<T> x = load_chunk(row + at, left);
      for (int i = 0; i < kChunk<T>; i++) {
        uint64_t entry = uint64_t{descending ? float_key(x[i]) : ~float_key(x[i])} << 32 | ~uint32_t(at + i);
        if (i < left && (j == 0 || entry < last) && entry > best) best = entry;
      }
    });
    last = team.max(best);
    take(j, ~uint32_t(last));
  }
}

template <class T>
__global__ void topk_kernel(moe_sort_args args, Teams teams) {
  Team team(teams);
  const T *in = team.row_of<const T>(args.in);
  select(team, in, args.keep, args.descending, [&](int64_t j, int64_t place) {
    if (!team.leads()) return;
    static_cast<T *>(args.values)[team.row * args.keep + j] = in[place];
    args.indices[team.row * args.keep + j] = place;
  });
}

// For a router that picks by other means than the next kernel.
__global__ void check_finite_kernel(moe_check_finite_args args, Faults faults) {
  int64_t at = global_thread() * kChunk<float>;
  if (at >= args.count) return;
  Chunk<float> values = load_chunk(args.values + at, args.count - at);
  for (int i = 0; i < kChunk<float>; i++)
    if (!isfinite(values[i])) faults.raise(args.fault);
}

__global__ void softmax_topk_kernel(moe_softmax_topk_args args, Teams teams, Faults faults) {
  Team team(teams);
  const float *logits = team.row_of<const float>(args.logits);
  if (args.fault != MOE_FAULT_NONE)
    team.for_chunks<float>([&](int64_t at, int64_t left) {
      Chunk<float> x = load_chunk(logits + at, left);
      for (int i = 0; i < kChunk<float>; i++)
        if (!isfinite(x[i])) faults.raise(args.fault);
    });

  Exponentials sum = args.normalize ? Exponentials{} : sum_exponentials(team, logits);
  int64_t *chosen = args.chosen + team.row * args.keep;
  select(team, logits, args.keep, true, [&](int64_t j, int64_t place) {
    if (team.leads()) chosen[j] = place;
  });
  if (!team.leads()) return;

  if (args.normalize) {
    sum.shift = logits[chosen[0]];
    for (int64_t j = 0; j < args.keep; j++) sum.total += expf(logits[chosen[j]] - sum.shift);
  }
  float share = 1 / sum.divisor();
  for (int64_t j = 0; j < args.keep; j++)
    args.weights[team.row * args.keep + j] = expf(logits[chosen[j]] - sum.shift) * share;
}

// The probability of a column that was not chosen follows from that of the best.
__global__ void softmax_topk_backward_kernel(moe_softmax_topk_backward_args backward, Teams teams) {
  const moe_softmax_topk_args &args = backward.forward;
  Team team(teams);
  const float *logits = team.row_of<const float>(args.logits);
  const float *weights = args.weights + team.row * args.keep, *grads = backward.grad_weights + team.row * args.keep;
  const int64_t *chosen = args.chosen + team.row * args.keep;
  float mean = 0;
  for (int64_t j = 0; j < args.keep; j++) mean += weights[j] * grads[j];

  team.for_chunks<float>([&](int64_t at, int64_t left) {
    Chunk<float> grad = {};
    if (!args.normalize) {
      Chunk<float> x = load_chunk(logits + at, left);
      for (int i = 0; i < kChunk<float>; i++) grad[i] = -mean * weights[0] * expf(x[i] - logits[chosen[0]]);
    }
    for (int64_t j = 0; j < args.keep; j++)
      for (int i = 0; i < kChunk<float>; i++)
        if (chosen[j] == at + i) grad[i] = weights[j] * (grads[j] - mean);
    store_pack(team.row_of<float>(backward.grad_logits) + at, left, grad);
  });
}

}  // namespace

void select_few(Call &call, const moe_sort_args &args) {
  Teams teams(args.rows, args.size, args.dtype);
  call.launch(FOR_FLOAT_TYPE(args.dtype, topk_kernel), teams.grid(), args, teams);
}

void check_finite(Call &call, const moe_check_finite_args &args) {
  call.launch(check_finite_kernel, one_thread_each(chunks_in(args.count, MOE_FLOAT32)), args, call.faults());
}

void softmax_topk(Call &call, const moe_softmax_topk_args &args) {
  Teams teams(args.rows, args.size, MOE_FLOAT32);
  call.launch(softmax_topk_kernel, teams.grid(), args, teams, call.faults());
}

void softmax_topk_backward(Call &call, const moe_softmax_topk_backward_args &args) {
  Teams teams(args.forward.rows, args.forward.size, MOE_FLOAT32);
  call.launch(softmax_topk_backward_kernel, teams.grid(), args, teams);
}
