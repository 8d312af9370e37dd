// From attention's arguments to the launches of our own kernels.
#include "attention/problem.cuh"

namespace {

// Kernels count positions in an int, and the query heads of a group share a tile.
bool check_size(Call &call, const moe_attention_args &args) {
  constexpr int64_t kMaxPositions = 1 << 30;
  if (greater(args.keys, args.heads / args.kv_heads * args.queries) > kMaxPositions)
    call.fail("attention on a GPU takes at most %lld keys, and as many queries in the heads that share them",
              static_cast<long long>(kMaxPositions));
  return !call.result();
}

}  // namespace

Problem::Problem(const moe_attention_args &args)
    : moe_attention_args(args), group(heads / kv_heads), dropout_scale(1 / (1 - dropout.rate)) {
  bool varies_by_query = (heads > 1 && mask_strides[1]) || (queries > 1 && mask_strides[2]);
  is_aligned = has_aligned_rows(q, head_dim) && has_aligned_rows(k, head_dim) && has_aligned_rows(v, value_dim);
  has_bias = mask && mask_dtype != MOE_BOOL;
  has_dense_mask = mask && !has_bias && varies_by_query;
  has_key_mask = mask && !has_bias && !varies_by_query;
  // Folding needs a scale that keeps the scores in order, and loses a few bits where they are large.
  scales_first = has_bias || !(scale > 0) || dtype == MOE_FLOAT32;
}

bool Problem::has_aligned_rows(const moe_heads &array, int64_t columns) const {
  int64_t steps = columns | array.batch_stride | array.head_stride | array.position_stride;
  return ::is_aligned(array.data, 16) && steps * moe_dtype_size(dtype) % 16 == 0;
}

BackwardProblem::BackwardProblem(Call &call, const moe_attention_backward_args &args)
    : Problem(args.forward),
      grad_out(scales_first ? correct_for_rounding(call, args) : args.grad_out),
      grad_q(args.grad_q),
      grad_k(args.grad_k),
      grad_v(args.grad_v),
      deltas(args.deltas),
      stats(call.scratch<QueryStats>(batch * heads * stats_pitch())) {
  is_aligned = is_aligned && has_aligned_rows(out, value_dim) && has_aligned_rows(grad_out, value_dim);
}

void portable_attention(Call &call, const moe_attention_args &args) {
  if (!check_size(call, args)) return;
  Problem problem(args);
  Partials partials = split_keys(call, problem);
  attend(call, problem, partials);
  if (partials.splits > 1) combine_splits(call, problem, partials);
}

void portable_attention_backward(Call &call, const moe_attention_backward_args &args) {
  if (!check_size(call, args.forward)) return;
  BackwardProblem problem(call, args);
  differentiate_queries(call, problem);
  differentiate_keys(call, problem);
}
