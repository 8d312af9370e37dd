// The grouped linear layer, which chooses among the experts' kernels. Its rows are packed, so it never takes cuBLAS.
#include "experts/unfused.cuh"
#include "kernels.cuh"

namespace {

moe_experts_args pass_for(const moe_grouped_linear_args &linear) {
  moe_experts_args args = {};
  args.routes = linear.routes;
  args.dtype = linear.dtype;
  args.weight_format = linear.weight_format;
  return args;
}

bool has_aligned_rows(const moe_projection &map, int64_t chunk) {
  return is_aligned(map.weight, 16) && map.weight_stride % chunk == 0;
}

// Whether moe.set_expert_gemm allows a fast path, and it can be used. Asking may run its self-check.
bool may_take(Call &call, const moe_grouped_linear_args &args, FastPath &path, moe_expert_gemm name) {
  moe_expert_gemm setting = call.settings().expert_gemm;
  bool is_named =
      setting == MOE_EXPERT_GEMM_GROUPED || setting == MOE_EXPERT_GEMM_WGMMA || setting == MOE_EXPERT_GEMM_CUTLASS;
  return args.dtype == MOE_BFLOAT16 && args.routes.max_rows > 0 && (setting == name || !is_named) &&
         path.is_usable(call);
}

}  // namespace

moe_experts_args as_down_projection(const moe_grouped_linear_args &linear) {
  moe_experts_args args = pass_for(linear);
  args.d_model = linear.outputs, args.d_ff = linear.inputs, args.down = linear.projection;
  return args;
}

moe_experts_args as_up_projection(const moe_grouped_linear_args &linear) {
  moe_experts_args args = pass_for(linear);
  args.d_model = linear.inputs, args.d_ff = linear.outputs, args.projections = 1, args.up[0] = linear.projection;
  return args;
}

bool is_chunked(const moe_grouped_linear_args &args) {
  int64_t chunk = 16 / moe_dtype_size(args.dtype);
  return args.inputs % chunk == 0 && args.outputs % chunk == 0 && is_aligned(args.in, 16) && is_aligned(args.out, 16) &&
         has_aligned_rows(args.projection, chunk);
}

bool is_chunked(const moe_grouped_linear_backward_args &args) {
  return is_chunked(args.forward) && is_aligned(args.grad_out, 16) && is_aligned(args.grad_in, 16) &&
         has_aligned_rows(args.grad_projection, kChunk<float>);
}

void grouped_linear(Call &call, const moe_grouped_linear_args &args) {
  moe_experts_args pass = as_down_projection(args);
  if (!check_supported(call, pass) || args.routes.max_rows == 0) return;
  clear_unused_rows(call, args.routes, args.out, args.dtype, args.outputs);
  if (is_chunked(args) && call.settings().expert_gemm == MOE_EXPERT_GEMM_AUTO && suits_gemv(args.routes))
    return linear_gemv(call, args);
  if (args.weight_format.encoding != MOE_UNQUANTIZED) return linear_quantized(call, args);
  if (!is_chunked(args)) return linear_portable(call, args);
  if (!args.projection.bias && may_take(call, args, cutlass_experts, MOE_EXPERT_GEMM_CUTLASS))
    return multiply_by_cutlass(call, {pass, {}, Matmul::kForward, {StackedWeights::down(pass), args.in, args.out}});
  (may_take(call, args, wgmma_experts, MOE_EXPERT_GEMM_WGMMA) ? linear_hopper : linear_portable)(call, args);
}

void grouped_linear_backward(Call &call, const moe_grouped_linear_backward_args &args) {
  const moe_grouped_linear_args &forward = args.forward;
  moe_experts_args pass = as_up_projection(forward);
  if (!check_supported(call, pass)) return;
  if (args.grad_in) clear_unused_rows(call, forward.routes, args.grad_in, forward.dtype, forward.inputs);
  if (forward.weight_format.encoding != MOE_UNQUANTIZED) return linear_backward_quantized(call, args);
  if (!is_chunked(args)) return linear_backward_portable(call, args);

  moe_grouped_linear_backward_args rest = args;
  if (args.grad_in && may_take(call, forward, cutlass_experts, MOE_EXPERT_GEMM_CUTLASS)) {
    multiply_by_cutlass(call,
                        {pass, {}, Matmul::kInputGradient, {StackedWeights::up(pass), args.grad_in, args.grad_out}});
    rest.grad_in = nullptr;
  }
  (may_take(call, forward, wgmma_experts, MOE_EXPERT_GEMM_WGMMA) ? linear_backward_hopper : linear_backward_portable)(
      call, rest);
}
