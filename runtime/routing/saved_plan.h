// What a kernel and its backward pass need of a plan, as tensors that a node can save.
#pragma once
#include "moe/routing.h"
#include "ops/internal.h"

enum { MOE_PLAN_TENSORS = 6, MOE_PLAN_OFFSETS = 0 };

typedef struct {
  int64_t tokens, experts, routes, top_k, max_rows, capacity;
} moe_plan_sizes;

// Fills in `tensors`, some with NULL.
moe_plan_sizes moe_unpack_plan(const moe_plan *plan, moe_tensor *tensors[MOE_PLAN_TENSORS]);

// `weights` may be NULL for a kernel that does not read them.
moe_routes moe_routes_of(moe_plan_sizes sizes, moe_tensor *const tensors[MOE_PLAN_TENSORS], moe_tensor *weights);

// Each expert's rows from `first` on, of a contiguous matrix and its bias. Either may be NULL, and the
// matrix may be quantized or cached.
moe_projection moe_projection_of(moe_tensor *const pair[2], int64_t first);

// Whether `rows` is a float matrix with a row for each of the plan's.
bool moe_check_rows(moe_tensor *rows, const moe_plan *plan);
