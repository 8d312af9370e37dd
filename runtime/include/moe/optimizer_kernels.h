// What the optimizers' kernels compute. The rules at the top of kernels.h hold here too.
#pragma once
#include "moe/kernels.h"

// One parameter. Gradient element i belongs to element i, or with `rows` to rows[i / width] * width + i % width.
// No row is listed twice, and row -1 is padding whose gradient is 0.
typedef struct {
  int64_t count;  // Elements of the gradient.
  const float *grad;
  const int64_t *rows;
  int64_t width;
  float *master;                // The parameter, or its float32 copy.
  uint16_t *rounded;            // NULL, or the bfloat16 parameter, which gets the new master.
  float *exp_avg, *exp_avg_sq;  // The moments, or SGD's momentum and Adagrad's sum. NULL where the rule has none.
} moe_update_item;

// *out = the sum of the squares of all the gradients. Only `count` and `grad` are read.
typedef struct {
  const moe_update_item *items;  // Host memory, valid during the call.
  int64_t item_count;
  float *out;
} moe_sum_squares_args;

// Decides a step: *norm = sqrt(*sum_squares). If the device holds a fault or the norm is not finite, *scale = -1 and
// ++*skipped, and the latter raises `fault`. Otherwise ++*step and *scale = min(1, max_norm / (*norm + 1e-6)).
typedef struct {
  const float *sum_squares;
  float max_norm;  // May be infinite.
  moe_fault_kind fault;
  float *norm, *scale;
  int64_t *step, *skipped;
} moe_begin_step_args;

// With g = *scale * grad, w = master, m = exp_avg, v = exp_avg_sq and t = *step:
typedef enum {
  // g += decay * w. With momentum: m = beta1 * m + g, and g = nesterov ? g + beta1 * m : m.
  // w -= lr * g.
  MOE_SGD,
  // m = beta1 * m + (1 - beta1) * g; v = beta2 * v + (1 - beta2) * g^2;
  // w = w * (1 - lr * decay) - lr * m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps).
  MOE_ADAMW,
  // g += decay * w; v += g^2; w -= lr * g / (sqrt(v) + eps).
  MOE_ADAGRAD,
} moe_update_rule;

typedef struct {
  moe_update_rule rule;
  double beta1, beta2;  // Doubles, as 1 - beta2 loses digits in float.
  float eps, decay;
  bool nesterov;
} moe_update_settings;

// Changes nothing when *scale is negative.
typedef struct {
  const moe_update_item *items;  // Host memory, valid during the call.
  int64_t item_count;
  moe_update_settings settings;
  const float *lr, *scale;
  const int64_t *step;
} moe_update_group;

typedef struct {
  const moe_update_group *groups;  // Host memory, valid during the call.
  int group_count;
} moe_update_args;
