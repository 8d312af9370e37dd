#include "routing/saved_plan.h"

enum { OFFSETS = MOE_PLAN_OFFSETS, ROW_OF_ROUTE, ROUTE_OF_ROW, TOKEN_OF_ROUTE, TOKEN_OFFSETS, TOKEN_ROUTES };

moe_plan_sizes moe_unpack_plan(const moe_plan *plan, moe_tensor *tensors[MOE_PLAN_TENSORS]) {
  tensors[OFFSETS] = plan->offsets;
  tensors[ROW_OF_ROUTE] = plan->row_of_route;
  tensors[ROUTE_OF_ROW] = plan->route_of_row;
  tensors[TOKEN_OF_ROUTE] = plan->token_of_route;
  tensors[TOKEN_OFFSETS] = plan->token_offsets;
  tensors[TOKEN_ROUTES] = plan->token_routes;
  bool is_capped = plan->capacity != MOE_DROPLESS && plan->capacity < plan->max_rows;
  return (moe_plan_sizes){
      .tokens = plan->tokens,
      .experts = plan->experts,
      .routes = moe_count(plan->kept),
      .top_k = plan->token_of_route ? 0 : moe_last_size(plan->kept),
      .max_rows = plan->max_rows,
      .capacity = is_capped ? plan->capacity : plan->max_rows,
  };
}

moe_routes moe_routes_of(moe_plan_sizes sizes, moe_tensor *const tensors[MOE_PLAN_TENSORS], moe_tensor *weights) {
  return (moe_routes){
      .tokens = sizes.tokens,
      .experts = sizes.experts,
      .routes = sizes.routes,
      .top_k = sizes.top_k,
      .max_rows = sizes.max_rows,
      .capacity = sizes.capacity,
      .offsets = moe_data(tensors[OFFSETS]),
      .row_of_route = moe_data(tensors[ROW_OF_ROUTE]),
      .route_of_row = moe_data(tensors[ROUTE_OF_ROW]),
      .token_of_route = moe_data(tensors[TOKEN_OF_ROUTE]),
      .token_offsets = moe_data(tensors[TOKEN_OFFSETS]),
      .token_routes = moe_data(tensors[TOKEN_ROUTES]),
      .weights = moe_data(moe_plain(weights, MOE_FLOAT32)),
  };
}

// A part of each expert's elements, from row `first` on. `stride` counts elements of `unit`.
static char *rows_from(const moe_tensor *stack, int64_t first, moe_dtype unit, int64_t *stride, int64_t *offset) {
  moe_axis axis = moe_axis_of(stack->shape, 1);
  int64_t row_bytes = axis.inner * (int64_t)moe_dtype_size(stack->dtype);
  *stride = axis.size * row_bytes / (int64_t)moe_dtype_size(unit);
  *offset = first * row_bytes;
  return (char *)moe_data(stack) + *offset;
}

moe_projection moe_projection_of(moe_tensor *const pair[2], int64_t first) {
  moe_projection map = {0};
  if (moe_failed()) return map;
  const moe_stored_weight *stored = moe_stored_weight_of(pair[0]);
  int64_t offset = 0;
  if (pair[1]) map.bias = rows_from(pair[1], first, pair[1]->dtype, &map.bias_stride, &offset);
  if (pair[0])
    map.weight = rows_from(stored ? stored->rows : pair[0], first, pair[0]->dtype, &map.weight_stride, &offset);
  if (!stored || !stored->cache) return map;
  map.cache_entry = stored->first_entry + 1;
  map.cache_offset = offset;
  if (!pair[0]->device->backend->is_host) map.weight = NULL;
  return map;
}
