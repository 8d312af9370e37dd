// The grouped linear layer's backward pass, for either kernel of the grouped GEMM.
#pragma once
#include "experts/fused_backward.cuh"
#include "experts/passes.cuh"
#include "experts/weight_gradients.cuh"

template <class Gemm, class T = typename Gemm::Element>
void multiply_linear_gradients(Call &call, const Gemm &gemm, const moe_grouped_linear_backward_args &wanted) {
  if (wanted.grad_in)
    multiply_input_gradient(call, gemm, as_up_projection(wanted.forward), static_cast<const T *>(wanted.grad_out),
                            static_cast<T *>(wanted.grad_in));
  WeightGradients<T> weights(wanted);
  multiply_weight_gradients(call, gemm, weights);
  sum_weight_gradients(call, weights);
}
