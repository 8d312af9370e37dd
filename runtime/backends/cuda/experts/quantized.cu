// Quantized weights: the experts and the grouped linear layer in the launches of portable.cu, and a dense layer as a
// grouped one with one expert.
#include "experts/gemm/quantized.cuh"

#include "experts/fused_backward.cuh"
#include "experts/fused_forward.cuh"
#include "experts/passes.cuh"
#include "kernels.cuh"

namespace {

template <class T>
QuantizedGemm<T> gemm_for(const Call &call, bool chunked) {
  return {{{chunked, call.settings().allow_tf32}}};
}

template <class T>
void forward(Call &call, const moe_experts_args &args) {
  QuantizedGemm<T> gemm = gemm_for<T>(call, is_chunked(args));
  T *hidden = call.scratch<T>(args.routes.max_rows * args.d_ff);
  T *out = call.scratch<T>(args.routes.max_rows * args.d_model);
  multiply_up<false>(call, gemm, args, hidden);
  multiply_down<false>(call, gemm, args, hidden, out);
  sum_outputs(call, args, out, args.routes.row_of_route);
}

// Of the projections, only the biases can want a gradient.
template <class T>
void backward(Call &call, const moe_experts_backward_args &wanted) {
  QuantizedGemm<T> gemm = gemm_for<T>(call, is_chunked(wanted));
  RowGradients<T> rows = multiply_hidden_gradient<false>(call, gemm, wanted);
  if (wanted.grad_x) multiply_input_gradient(call, gemm, wanted.forward, rows.grad_p, rows.grad_x);
  sum_gradients(call, wanted, rows, WeightGradients<T>(wanted, rows));
}

template <class T>
void linear(Call &call, const moe_grouped_linear_args &args) {
  multiply_down<false>(call, gemm_for<T>(call, is_chunked(args)), as_down_projection(args),
                       static_cast<const T *>(args.in), static_cast<T *>(args.out));
}

template <class T>
void linear_backward(Call &call, const moe_grouped_linear_backward_args &wanted) {
  if (wanted.grad_in)
    multiply_input_gradient(call, gemm_for<T>(call, is_chunked(wanted)), as_up_projection(wanted.forward),
                            static_cast<const T *>(wanted.grad_out), static_cast<T *>(wanted.grad_in));
  if (wanted.grad_projection.bias) sum_weight_gradients(call, WeightGradients<T>(wanted));
}

__global__ void one_expert_kernel(int32_t *offsets, int rows) { offsets[threadIdx.x] = threadIdx.x * rows; }

// A thread for each chunk.
template <class T>
__global__ void dequantize_kernel(QuantizedLayout layout, int64_t rows, const uint8_t *weight, T *values) {
  int64_t chunks = ceil_div(layout.inputs, kChunk<T>), row = global_thread() / chunks;
  int column = global_thread() % chunks * kChunk<T>;
  if (row >= rows) return;
  store_pack(values + row * layout.inputs + column, layout.inputs - column,
             layout.read<kChunk<T>>(weight + row * layout.bytes, column));
}

template <class T>
void dequantize_as(Call &call, const moe_dequantize_args &args) {
  call.launch(dequantize_kernel<T>, one_thread_each(args.rows * ceil_div(args.inputs, kChunk<T>)),
              QuantizedLayout::of(args.format.encoding, args.inputs), args.rows,
              static_cast<const uint8_t *>(args.weight), static_cast<T *>(args.values));
}

}  // namespace

void forward_quantized(Call &call, const moe_experts_args &args) { FOR_FLOAT_TYPE(args.dtype, forward)(call, args); }

void backward_quantized(Call &call, const moe_experts_backward_args &args) {
  FOR_FLOAT_TYPE(args.forward.dtype, backward)(call, args);
}

void linear_quantized(Call &call, const moe_grouped_linear_args &args) {
  FOR_FLOAT_TYPE(args.dtype, linear)(call, args);
}

void linear_backward_quantized(Call &call, const moe_grouped_linear_backward_args &args) {
  FOR_FLOAT_TYPE(args.forward.dtype, linear_backward)(call, args);
}

// The threshold is an estimate.
void quantized_linear(Call &call, const moe_quantized_linear_args &args) {
  constexpr int64_t kMaxGemvRows = 8;
  moe_grouped_linear_backward_args pass = {};
  moe_grouped_linear_args &layer = pass.forward;
  layer.inputs = args.inputs, layer.outputs = args.outputs;
  layer.dtype = args.format.dtype, layer.weight_format = args.format;
  layer.projection.weight = const_cast<void *>(args.weight), layer.projection.bias = const_cast<void *>(args.bias);
  if (!check_supported(call, as_down_projection(layer)) || args.rows == 0) return;
  int32_t *offsets = call.scratch<int32_t>(2);
  call.launch(one_expert_kernel, {1, 0, 2}, offsets, int(args.rows));
  layer.routes.experts = 1, layer.routes.max_rows = args.rows, layer.routes.offsets = offsets;
  if (args.backward) {
    pass.grad_out = args.in, pass.grad_in = args.out;
    return linear_backward_quantized(call, pass);
  }
  layer.in = args.in, layer.out = args.out;
  (args.rows <= kMaxGemvRows && is_chunked(layer) ? linear_gemv : linear_quantized)(call, layer);
}

void dequantize(Call &call, const moe_dequantize_args &args) {
  constexpr int64_t kMaxInputs = INT32_MAX / 8;
  if (args.inputs > kMaxInputs)
    return call.fail("a quantized row may have at most %lld weights", static_cast<long long>(kMaxInputs));
  FOR_FLOAT_TYPE(args.format.dtype, dequantize_as)(call, args);
}
