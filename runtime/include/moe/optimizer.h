// One optimizer step over any number of parameters, decided and applied on the device.
#pragma once
#include "moe/group.h"
#include "moe/optimizer_kernels.h"
#include "moe/tensor.h"

// The state is float32 and shaped like the parameter. Only a bfloat16 parameter has a `master`; which moments there
// are depends on the rule (see moe_update_rule).
typedef struct {
  moe_tensor *parameter, *master;
  moe_tensor *first, *second;  // The moments: exp_avg and exp_avg_sq of moe_update_item.
  moe_tensor *bounds;          // NULL, or as in moe_sharded_leaf. The state is then shaped like moe_own_shard.
} moe_optimized;

typedef struct {
  const moe_optimized *members;
  int count;
  moe_update_settings settings;
  moe_tensor *lr;  // A float32 scalar.
  int64_t missed;  // Steps in which these parameters had no gradient, and which bias correction leaves out.
  // Row-wise Adagrad, for matrices under MOE_SGD. `second` is [rows, 1] and adds up the mean square of each row of the
  // gradient, which is then divided by sqrt(second) + eps.
  bool rowwise;
  bool is_updated_by_caller;  // Its gradients only count towards the norm.
} moe_parameter_group;

typedef struct {
  const moe_parameter_group *groups;
  int group_count;
  moe_tensor *step, *skipped;  // int64 scalars that count the steps taken and skipped.
  float max_norm;              // May be infinite.
  bool tolerate_nonfinite;     // Whether a step that is skipped for its gradient is only counted, and not an error.
} moe_step_request;

typedef struct {
  moe_tensor *norm;   // Of all the gradients, before clipping.
  moe_tensor *scale;  // What clipping multiplied them by, or -1 if the step was skipped.
} moe_step_result;

// Parameters without a gradient are left alone, and so are the rows that a list of rows leaves out. All the ranks of a
// job call it, with reduced gradients, and all take the step or all skip it.
moe_step_result moe_optimizer_step(moe_step_request request);

// The norm of the leaves' gradients, taken together and over all ranks. Each part of a parameter counts once.
moe_tensor *moe_grad_norm(moe_tensor *const *leaves, int count);

// Multiplies a leaf's gradient in place, dense or not.
bool moe_scale_grad(moe_tensor *leaf, moe_tensor *factor);

// ---- Between ranks

moe_group *moe_replicas(const moe_tensor *leaf);

// A contiguous leaf whose replicas share out its updates. Replica r has the elements from bounds[r] to before
// bounds[r + 1], which for a matrix are whole rows.
typedef struct {
  moe_tensor *leaf;
  moe_tensor *bounds;  // int64 [replicas + 1] on the CPU, or NULL for a leaf that is not sharded.
} moe_sharded_leaf;

// A view of this rank's shard, as rows of a matrix or else as a vector. It holds its part of the reduced gradient.
moe_tensor *moe_own_shard(moe_sharded_leaf sharded);

typedef struct {
  const moe_sharded_leaf *leaves;
  int count;
  size_t bucket_bytes;
  bool after_step;  // Of a leaf with a sparse gradient, only those rows have changed.
} moe_gather_request;

// Gives each leaf the values of the other replicas' shards.
bool moe_gather_shards(moe_gather_request request);

// For a gradient of `leaf` that is about to be shown to the user. If it is this rank's own and other ranks hold the
// parameter too, the parameter then refuses to be changed by what elementwise operations and matmuls make of that
// gradient.
void moe_mark_unreduced(moe_tensor *leaf, moe_tensor *grad);

typedef struct {
  moe_tensor *const *leaves;
  int count;
  moe_tensor *scale;  // A number or a scalar.
  size_t bucket_bytes;
  // With `overlap`, moe_backward_weighted(loss, weight) runs first, unless `loss` is NULL, and buckets leave as they
  // fill.
  bool overlap;
  moe_tensor *loss, *weight;
  // NULL, or each leaf's bounds as in moe_sharded_leaf. A leaf that has some keeps only its shard of a dense gradient.
  moe_tensor *const *bounds;
  bool as_bfloat16;  // Whether dense gradients are rounded for the journey. They are still added in float32.
} moe_reduction_request;

// Makes each gradient `scale` times its sum over the leaf's replicas, unless that has been done since it last grew. A
// leaf is left without a gradient only if no replica has one.
bool moe_reduce_gradients(moe_reduction_request request);
