// Dispatch: from the tokens to their rows in expert order. A warp for each row.
#include "common/team.cuh"
#include "experts/cached.cuh"
#include "experts/passes.cuh"
#include "kernels.cuh"

namespace {

// Without `tokens` it only clears the rows that no route has.
template <class T>
__global__ void dispatch_kernel(const __grid_constant__ moe_dispatch_args args) {
  const moe_routes &routes = args.routes;
  if (args.dots)
    for (int64_t route = global_thread(); route < routes.routes; route += int64_t{gridDim.x} * kThreads)
      if (routes.row_of_route[route] < 0) args.dots[route] = 0;

  int64_t row = global_thread() / kWarp, width = args.width;
  bool is_used = row < routes.offsets[routes.experts];
  if (row >= routes.max_rows || (is_used && !args.tokens)) return;
  const T *token = is_used ? static_cast<const T *>(args.tokens) + token_of_row(routes, row) * width : nullptr;
  float weight = is_used && args.weighted ? weight_of_row(routes, row) : 1, dot = 0;
  for (int64_t column = lane_index() * kChunk<T>; column < width; column += kWarp * kChunk<T>) {
    int64_t at = row * width + column, left = width - column;
    Chunk<T> values = is_used ? load_chunk(token + column, left) : Chunk<T>{};
    if (is_used && args.dots) {
      Chunk<T> other = load_chunk(static_cast<const T *>(args.other_rows) + at, left);
      for (int i = 0; i < kChunk<T>; i++) dot += values[i] * other[i];
    }
    for (int i = 0; i < kChunk<T>; i++) values[i] *= weight;
    if (args.rows) store_pack(static_cast<T *>(args.rows) + at, left, values);
  }
  if (!is_used || !args.dots) return;
  dot = sum_lanes(dot);
  if (lane_index() == 0) args.dots[routes.route_of_row[row]] = dot;
}

__global__ void isolate_expert_kernel(const int32_t *offsets, int experts, int expert, int32_t *to) {
  if (global_thread() <= experts) to[global_thread()] = offsets[expert + (global_thread() > expert)];
}

}  // namespace

void isolate_expert(Call &call, const moe_routes &routes, int expert, int32_t *to) {
  call.launch(isolate_expert_kernel, one_thread_each(routes.experts + 1), routes.offsets, int(routes.experts), expert,
              to);
}

// With no rows, one warp still clears the dropped routes' dots.
void dispatch(Call &call, const moe_dispatch_args &args) {
  call.launch(FOR_FLOAT_TYPE(args.dtype, dispatch_kernel), one_thread_each(greater(args.routes.max_rows, 1) * kWarp),
              args);
}

void clear_unused_rows(Call &call, const moe_routes &routes, void *rows, moe_dtype dtype, int64_t width) {
  dispatch(call, {routes, width, dtype, false, nullptr, rows, nullptr, nullptr});
}
