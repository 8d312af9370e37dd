// What the kernels of layers that carry a state along a sequence compute. The rules at the top of kernels.h hold here
// too. `starts` may be NULL. It is bool [batch, positions], and true where a document begins: from there on, nothing
// earlier is seen. What is hidden may be read all the same, so it must be finite.
#pragma once
#include "moe/kernels.h"

// ---- The short convolution

enum { MOE_MAX_CONV_WIDTH = 16 };

// out[b, t, c] = activation(bias[c] + the sum over d < width of weight[c, width - 1 - d] * in[b, t - d, c]).
typedef struct {
  int64_t batch, positions, channels, width;  // The width is 1 to MOE_MAX_CONV_WIDTH.
  moe_dtype dtype;
  moe_heads in;        // [batch, 1, positions, channels]
  const void *weight;  // [channels, width]
  const void *bias;    // [channels], or NULL.
  const void *state;   // [batch, width - 1, channels]: the inputs before position 0. NULL stands for zeros.
  const uint8_t *starts;
  bool silu;        // The activation is SiLU, or else the identity.
  void *out;        // [batch, positions, channels]
  void *new_state;  // The state for the position after the last, with zeros for what that cannot see.
} moe_causal_conv_args;

typedef struct {
  moe_causal_conv_args forward;  // Without its results.
  const void *grad_out;
  void *grad_in;           // Both are [batch, positions, channels].
  float *grad_parameters;  // [width + 1, channels]: the weight's gradient, transposed, and then the bias's.
} moe_causal_conv_backward_args;

// ---- The gated delta rule

enum { MOE_MAX_DELTA_KEY_DIM = 256, MOE_MAX_DELTA_VALUE_DIM = 1024 };
#define MOE_DELTA_NORM_EPS 1e-6f

// Each head has a state S [key_dim, value_dim]. At each position, in this order:
//   S = exp(g) * S, or 0 at a start
//   S += k^T u, for the update u = beta * (v - k S)
//   out = scale * q S
// Head h reads key head h / (heads / key_heads). Where beta and g are 0, the state keeps its values exactly.
typedef struct {
  int64_t batch, positions, key_heads, heads, key_dim, value_dim;  // The last four are at least 1.
  moe_dtype dtype, beta_dtype;
  moe_heads q, k, v;
  const float *g;    // [batch, positions, heads]; at most 0, and may be -inf.
  const void *beta;  // The same shape.
  const uint8_t *starts;
  float scale;
  bool normalize;      // q and k are first divided by sqrt(their sum of squares + MOE_DELTA_NORM_EPS).
  const float *state;  // [batch, heads, key_dim, value_dim]. NULL stands for zeros.
  void *out;           // [batch, positions, heads, value_dim]
  float *final_state;
} moe_delta_rule_args;

// The states are computed again.
typedef struct {
  moe_delta_rule_args forward;  // Without its results.
  const void *grad_out;
  const float *grad_final_state;
  void *grad_q, *grad_k, *grad_v;  // [batch, positions, key_heads or heads, key_dim or value_dim]
  float *grad_g, *grad_beta, *grad_state;
} moe_delta_rule_backward_args;
