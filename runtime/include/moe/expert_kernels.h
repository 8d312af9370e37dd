// What the experts' kernels compute. The rules at the top of kernels.h hold here too.
#pragma once
#include "moe/routing_kernels.h"

enum { MOE_MAX_PROJECTIONS = 3 };

typedef enum {
  MOE_IDENTITY,
  MOE_RELU,
  MOE_GELU,
  MOE_SILU,
  MOE_RELU2,      // relu(x)^2
  MOE_GELU_TANH,  // x * sigmoid(MOE_GELU_TANH_SCALE * (x + MOE_GELU_TANH_CUBIC * x^3)), the usual approximation.
} moe_activation;

#define MOE_GELU_TANH_SCALE 1.5957691216f  // sqrt(8 / pi)
#define MOE_GELU_TANH_CUBIC 0.044715f

// The clamped SwiGLU of gpt-oss, for two projections. A limit of 0 is no clamping. Otherwise
//   h = activation(alpha * min(p[0], limit)) / alpha * (clamp(p[1], -limit, limit) + 1)
// A value at the limit still gets its gradient.
typedef struct {
  float limit, alpha;
} moe_clamping;

// One linear map for each expert e: weight + e * weight_stride is [out, in] and bias + e * bias_stride is [out].
// As a gradient it is float32, and a NULL pointer means that that part is not wanted.
typedef struct {
  void *weight, *bias;                 // `bias` may be NULL.
  int64_t weight_stride, bias_stride;  // In elements of the format's `dtype`, even for quantized weights.
  // 0, unless the weights are behind an expert cache. A kernel then asks the stream's `next_experts` for them, which
  // alone reads these two. `weight` is NULL on any device but a host.
  int64_t cache_entry, cache_offset;
} moe_projection;

// For a row of token t and expert e, with p[f] = up[f](x[t]):
//   h = hidden_dropout(activation(p[0]) * p[1] * ...)         over the first `projections`
//   y[t] = the sum over t's kept routes, in their order, of weight * output_dropout(down(h))
// A gated expert has its gate projection first, then its up. A dropout index is (t * experts + e) * width + column.
typedef struct {
  moe_routes routes;
  int64_t d_model, d_ff;  // Both >= 1.
  moe_dtype dtype;        // Of x, y and what lies between them.
  moe_weight_format weight_format;
  moe_activation activation;
  moe_clamping clamping;
  int projections;                         // How many of `up` there are.
  moe_projection up[MOE_MAX_PROJECTIONS];  // [d_ff, d_model]
  moe_projection down;                     // [d_model, d_ff]
  moe_dropout_mask hidden_dropout, output_dropout;
  const void *x;  // [tokens, d_model]
  void *y;        // [tokens, d_model]; forward only.
  // Room for p, max_rows * projections * d_ff elements in a layout of the back end's choice: written forward, read
  // backward. NULL when no backward will follow.
  void *preactivation;
} moe_experts_args;

// Every gradient may be NULL. An idle expert's are zeros, or unchanged under `accumulate`.
typedef struct {
  moe_experts_args forward;
  const void *grad_y;
  void *grad_x;
  float *grad_weights;  // [routes], 0 for a dropped route.
  moe_projection grad_up[MOE_MAX_PROJECTIONS], grad_down;
  bool accumulate;  // Whether grad_up and grad_down are added to.
} moe_experts_backward_args;

// Whether the gradient of down's weights is the only one wanted. It takes no matmul but its own.
static inline bool moe_wants_only_down(const moe_experts_backward_args *args) {
  for (int f = 0; f < args->forward.projections; f++)
    if (args->grad_up[f].weight || args->grad_up[f].bias) return false;
  return args->grad_down.weight && !args->grad_x && !args->grad_weights;
}

// The experts' steps one by one. `rows` is [max_rows, width], in the plan's order. Where a kernel writes such a matrix,
// the rows from offsets[experts] on become zeros, and where it reads one they may hold anything.

// rows[r] = tokens[the token of r], times its routing weight if `weighted`.
typedef struct {
  moe_routes routes;
  int64_t width;  // >= 1
  moe_dtype dtype;
  bool weighted;
  const void *tokens;
  void *rows;  // May be NULL.
  // Both NULL, or dots[route] = that token . other_rows[r], and 0 for a dropped route. It is the routing weights'
  // gradient in the backward pass of `combine`.
  const void *other_rows;
  float *dots;
} moe_dispatch_args;

// tokens[t] = the sum over t's kept routes, in their order, of its row, times its routing weight if `weighted`.
typedef struct {
  moe_routes routes;
  int64_t width;  // >= 1
  moe_dtype dtype;
  bool weighted;
  const void *rows;
  void *tokens;
} moe_combine_args;

// out[r] = projection(in[r]), with the matrix of r's expert. The routing weights are not read.
typedef struct {
  moe_routes routes;
  int64_t inputs, outputs;  // Both >= 1.
  moe_dtype dtype;
  moe_weight_format weight_format;
  moe_projection projection;  // [outputs, inputs]
  const void *in;
  void *out;  // Forward only.
} moe_grouped_linear_args;

// Every gradient may be NULL. An idle expert's are zeros, or unchanged under `accumulate`.
typedef struct {
  moe_grouped_linear_args forward;
  const void *grad_out;
  void *grad_in;
  moe_projection grad_projection;
  bool accumulate;  // Whether grad_projection is added to.
} moe_grouped_linear_backward_args;
