// The experts' passes on a library's matmuls, which gather nothing and have no epilogue of ours. So rows are copied
// into Slots first, and what lies between two matmuls has a kernel of its own.
#pragma once
#include "experts/passes.cuh"

// For each expert, one of the three matmuls of a linear layer.
struct Matmul {
  enum Form {
    kForward,         // outputs = inputs weights^T
    kInputGradient,   // inputs = outputs weights
    kWeightGradient,  // weights (+)= outputs^T inputs, in float32, for the projections that have a matrix
  };

  struct Operands {
    StackedWeights weights;
    const void *inputs;   // [slots, weights.width]
    const void *outputs;  // [slots, weights.outputs()]
  };

  moe_routes routes;
  moe_dtype dtype;
  Slots slots;
  Form form;
  Operands of;
  bool accumulate;  // Only for kWeightGradient.

  Matmul(const moe_experts_args &args, Slots layout, Form which, const Operands &operands, bool adds = false)
      : routes(args.routes), dtype(args.dtype), slots(layout), form(which), of(operands), accumulate(adds) {}

  // One projection's matmul, as out [m, n] (+)= a [m, k] b [k, n] on row-major matrices.
  struct Matrix {
    char *data;
    int64_t ld;
    bool transposed = false;
  };
  struct Part {
    int64_t m, n, k;
    Matrix a, b, out;
  };

  // That of `rows` slots from `first` on, which are an expert's.
  PORTABLE Part part(int projection, int64_t expert, int64_t first, int64_t rows) const {
    const StackedWeights &w = of.weights;
    int64_t size = by_float_type(dtype, 4, 2), weight_size = form == kWeightGradient ? 4 : size;
    auto at = [](const void *base, int64_t bytes) {
      return const_cast<char *>(static_cast<const char *>(base)) + bytes;
    };
    char *inputs = at(of.inputs, first * w.width * size);
    char *outputs = at(of.outputs, (first * w.outputs() + projection * w.height) * size);
    char *weights = at(w.maps[projection].weight, expert * w.maps[projection].weight_stride * weight_size);
    if (form == kForward)
      return {rows, w.height, w.width, {inputs, w.width}, {weights, w.width, true}, {outputs, w.outputs()}};
    if (form == kInputGradient)
      return {rows, w.width, w.height, {outputs, w.outputs()}, {weights, w.width}, {inputs, w.width}};
    return {w.height, w.width, rows, {outputs, w.outputs(), true}, {inputs, w.width}, {weights, w.width}};
  }

  // Whether a projection's matmul adds to its result.
  bool adds(int projection) const { return form == kInputGradient ? projection > 0 : accumulate; }
};

using MultiplyByLibrary = void (*)(Call &, const Matmul &);

void multiply_by_cutlass(Call &, const Matmul &);  // On packed bfloat16.

void forward_unfused(Call &, const moe_experts_args &, Slots, MultiplyByLibrary);

// Without `all_forms`, the weights' gradients are left to the portable grouped GEMM.
void backward_unfused(Call &, const moe_experts_backward_args &, Slots, MultiplyByLibrary, bool all_forms);
