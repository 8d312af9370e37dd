// The experts on Hopper, in the launches of portable.cu. Our wgmma kernel makes the matmuls that gather rows or have an
// epilogue. CUTLASS, whose loads by TMA are cheaper, makes the others if it can be used.
//
// This file is compiled for sm_90a alone.
#include "experts/fused_backward.cuh"
#include "experts/fused_forward.cuh"
#include "experts/gemm/wgmma.cuh"
#include "experts/linear.cuh"
#include "experts/unfused.cuh"
#include "experts/weight_gradients.cuh"

namespace {

template <bool kSimple>
void forward(Call &call, const moe_experts_args &args, bool with_cutlass) {
  wgmma::Gemm gemm;
  bf16 *hidden = call.scratch<bf16>(args.routes.max_rows * args.d_ff);
  bf16 *out = call.scratch<bf16>(args.routes.max_rows * args.d_model);
  multiply_up<kSimple>(call, gemm, args, hidden);
  if (with_cutlass && !args.down.bias && !args.output_dropout.key)
    multiply_by_cutlass(call, {args, {}, Matmul::kForward, {StackedWeights::down(args), hidden, out}});
  else
    multiply_down<kSimple>(call, gemm, args, hidden, out);
  sum_outputs(call, args, out, args.routes.row_of_route);
}

// With several projections, CUTLASS would read and write the input's gradient once for each.
template <bool kSimple>
void backward(Call &call, const moe_experts_backward_args &wanted, bool with_cutlass) {
  const moe_experts_args &args = wanted.forward;
  wgmma::Gemm gemm;
  RowGradients<bf16> rows = multiply_hidden_gradient<kSimple>(call, gemm, wanted);
  if (wanted.grad_x && with_cutlass && args.projections == 1)
    multiply_by_cutlass(call, {args, {}, Matmul::kInputGradient, {StackedWeights::up(args), rows.grad_x, rows.grad_p}});
  else if (wanted.grad_x)
    multiply_input_gradient(call, gemm, args, rows.grad_p, rows.grad_x);
  WeightGradients<bf16> weights(wanted, rows);
  multiply_weight_gradients(call, gemm, weights);
  sum_gradients(call, wanted, rows, weights);
}

const char *obstacle(Call &call) { return call.device().capability == 90 ? nullptr : "it is for Hopper GPUs"; }

void self_check(Call &call) {
  check_against_portable(
      call, [](Call &check, const moe_experts_args &args) { forward<true>(check, args, false); },
      [](Call &check, const moe_experts_backward_args &args) { backward<true>(check, args, false); });
}

}  // namespace

FastPath wgmma_experts("wgmma_experts", obstacle, self_check);

void forward_hopper(Call &call, const moe_experts_args &args) {
  wgmma_experts.count(call);
  (has_simple_epilogues(args) ? forward<true> : forward<false>)(call, args, cutlass_experts.is_usable(call));
}

void backward_hopper(Call &call, const moe_experts_backward_args &args) {
  wgmma_experts.count(call);
  (has_simple_epilogues(args.forward) ? backward<true> : backward<false>)(call, args, cutlass_experts.is_usable(call));
}

void linear_hopper(Call &call, const moe_grouped_linear_args &args) {
  wgmma_experts.count(call);
  multiply_down<true>(call, wgmma::Gemm{}, as_down_projection(args), static_cast<const bf16 *>(args.in),
                      static_cast<bf16 *>(args.out));
}

void linear_backward_hopper(Call &call, const moe_grouped_linear_backward_args &args) {
  wgmma_experts.count(call);
  multiply_linear_gradients(call, wgmma::Gemm{}, args);
}
