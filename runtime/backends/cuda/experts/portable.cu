// The experts by the portable grouped GEMM. Forward is three launches: up, down, and each token's sum. Backward is
// four: the hidden units' gradient, the input's, the weights', and the sums.
#include "experts/fused_backward.cuh"
#include "experts/fused_forward.cuh"
#include "experts/gemm/mma_sync.cuh"
#include "experts/linear.cuh"
#include "experts/passes.cuh"
#include "experts/weight_gradients.cuh"

namespace {

mma_sync::Options options(const Call &call, bool aligned) { return {aligned, call.settings().allow_tf32}; }

// With kSimple, the pass is chunked and has simple epilogues.
template <class T, bool kSimple>
void forward(Call &call, const moe_experts_args &args) {
  mma_sync::Gemm<T, kSimple> gemm = {options(call, is_chunked(args))};
  T *hidden = call.scratch<T>(args.routes.max_rows * args.d_ff);
  T *out = call.scratch<T>(args.routes.max_rows * args.d_model);
  multiply_up<kSimple>(call, gemm, args, hidden);
  multiply_down<kSimple>(call, gemm, args, hidden, out);
  sum_outputs(call, args, out, args.routes.row_of_route);
}

template <class T, bool kSimple>
void backward(Call &call, const moe_experts_backward_args &wanted) {
  mma_sync::Gemm<T, kSimple> gemm = {options(call, is_chunked(wanted))};
  RowGradients<T> rows = multiply_hidden_gradient<kSimple>(call, gemm, wanted);
  if (wanted.grad_x) multiply_input_gradient(call, gemm, wanted.forward, rows.grad_p, rows.grad_x);
  WeightGradients<T> weights(wanted, rows);
  multiply_weight_gradients(call, gemm, weights);
  sum_gradients(call, wanted, rows, weights);
}

template <class T, bool kSimple>
void linear(Call &call, const moe_grouped_linear_args &args) {
  mma_sync::Gemm<T, kSimple> gemm = {options(call, is_chunked(args))};
  multiply_down<kSimple>(call, gemm, as_down_projection(args), static_cast<const T *>(args.in),
                         static_cast<T *>(args.out));
}

template <class T, bool kSimple>
void linear_backward(Call &call, const moe_grouped_linear_backward_args &wanted) {
  multiply_linear_gradients(call, mma_sync::Gemm<T, kSimple>{options(call, is_chunked(wanted))}, wanted);
}

// float32 has no such kernels: beside its main loops, the epilogues take little time.
bool is_simple(const moe_experts_args &args, bool chunked) {
  return args.dtype == MOE_BFLOAT16 && chunked && has_simple_epilogues(args);
}

}  // namespace

void forward_portable(Call &call, const moe_experts_args &args) {
  if (is_simple(args, is_chunked(args))) return forward<bf16, true>(call, args);
  by_float_type(args.dtype, &forward<float, false>, &forward<bf16, false>)(call, args);
}

void backward_portable(Call &call, const moe_experts_backward_args &args) {
  if (is_simple(args.forward, is_chunked(args))) return backward<bf16, true>(call, args);
  by_float_type(args.forward.dtype, &backward<float, false>, &backward<bf16, false>)(call, args);
}

void linear_portable(Call &call, const moe_grouped_linear_args &args) {
  if (is_simple(as_down_projection(args), is_chunked(args))) return linear<bf16, true>(call, args);
  by_float_type(args.dtype, &linear<float, false>, &linear<bf16, false>)(call, args);
}

void linear_backward_portable(Call &call, const moe_grouped_linear_backward_args &args) {
  if (is_simple(as_up_projection(args.forward), is_chunked(args))) return linear_backward<bf16, true>(call, args);
  by_float_type(args.forward.dtype, &linear_backward<float, false>, &linear_backward<bf16, false>)(call, args);
}

template <class T>
void multiply_weight_gradients_portable(Call &call, WeightGradients<T> &all) {
  multiply_weight_gradients(call, mma_sync::Gemm<T, std::is_same_v<T, bf16>>{options(call, true)}, all);
}
template void multiply_weight_gradients_portable(Call &, WeightGradients<float> &);
template void multiply_weight_gradients_portable(Call &, WeightGradients<bf16> &);
