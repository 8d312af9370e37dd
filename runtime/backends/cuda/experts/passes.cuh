// The ways to run the experts, and what they share. Between the passes the preactivation is [rows, projections, d_ff]
// in every way, so the two passes need not take the same one.
#pragma once
#include "experts/matrices.cuh"
#include "runtime/fast_path.cuh"

// Whether all the matrices of a pass are made of whole, aligned chunks.
bool is_chunked(const moe_experts_args &);
bool is_chunked(const moe_experts_backward_args &);

// linear.cu. A grouped linear layer runs as a part of a pass: forward as its down projection, and backward as its one
// up projection.
moe_experts_args as_down_projection(const moe_grouped_linear_args &);
moe_experts_args as_up_projection(const moe_grouped_linear_args &);
bool is_chunked(const moe_grouped_linear_args &);
bool is_chunked(const moe_grouped_linear_backward_args &);

// Fails the call unless the kernels can take these weights and sizes.
bool check_supported(Call &, const moe_experts_args &);

// portable.cu: the grouped GEMM by mma.sync, for any type and shape.
void forward_portable(Call &, const moe_experts_args &);
void backward_portable(Call &, const moe_experts_backward_args &);
void linear_portable(Call &, const moe_grouped_linear_args &);
void linear_backward_portable(Call &, const moe_grouped_linear_backward_args &);
template <class T>
void multiply_weight_gradients_portable(Call &, WeightGradients<T> &);  // For a chunked pass.

// hopper.cu: the grouped GEMM by wgmma, for chunked bfloat16. CUTLASS may make the matmuls that gather nothing.
extern FastPath wgmma_experts;
void forward_hopper(Call &, const moe_experts_args &);
void backward_hopper(Call &, const moe_experts_backward_args &);
void linear_hopper(Call &, const moe_grouped_linear_args &);
void linear_backward_hopper(Call &, const moe_grouped_linear_backward_args &);

// cutlass.cu, for chunked bfloat16.
extern FastPath cutlass_experts;
void forward_cutlass(Call &, const moe_experts_args &);
void backward_cutlass(Call &, const moe_experts_backward_args &);

// cublas.cu, for chunked passes.
Slots slots_for_cublas(const moe_routes &);
void forward_cublas(Call &, const moe_experts_args &);
void backward_cublas(Call &, const moe_experts_backward_args &);

// quantized.cu: the portable grouped GEMM with quantized weights, for any type and shape.
void forward_quantized(Call &, const moe_experts_args &);
void backward_quantized(Call &, const moe_experts_backward_args &);
void linear_quantized(Call &, const moe_grouped_linear_args &);
void linear_backward_quantized(Call &, const moe_grouped_linear_backward_args &);

// gemv.cu: a chunked forward pass with a few rows, in any encoding.
void forward_gemv(Call &, const moe_experts_args &);
void linear_gemv(Call &, const moe_grouped_linear_args &);
bool suits_gemv(const moe_routes &);

// sums.cu. Each is the last launch of its pass.
void sum_outputs(Call &, const moe_experts_args &, const void *outputs, const int32_t *slot_of_route);
template <class T>
void sum_gradients(Call &, const moe_experts_backward_args &, const RowGradients<T> &, const WeightGradients<T> &);
template <class T>
void sum_weight_gradients(Call &, const WeightGradients<T> &);  // The biases' gradients and the partials alone.

// rows.cu: zeros in the rows of a matrix [max_rows, width] that no route has.
void clear_unused_rows(Call &, const moe_routes &, void *rows, moe_dtype, int64_t width);

// self_check.cu: fails the call unless a way agrees with the portable one.
void check_against_portable(Call &, void (*forward)(Call &, const moe_experts_args &),
                            void (*backward)(Call &, const moe_experts_backward_args &));
