// Experts behind a cache. The kernels know nothing of it: each is launched once for each expert that has rows, with a
// plan in which only that expert has any, and with every expert's weights at the address of its copy.
#pragma once
#include "experts/matrices.cuh"

// to [experts + 1] = the offsets of a plan that has only that expert's rows, where they are in `routes` (rows.cu).
void isolate_expert(Call &, const moe_routes &routes, int expert, int32_t *to);

// Calls launch() once, or for cached weights once for each expert, with `routes` and `weights` set for it.
template <class Launch>
void launch_by_expert(Call &call, moe_routes &routes, StackedWeights &weights, Launch launch) {
  if (!weights.maps[0].cache_entry) return launch();
  const moe_routes all = routes;
  int32_t *offsets = call.scratch<int32_t>(all.experts + 1);
  routes.offsets = offsets;
  for (moe_expert_run run = {}; call.next_experts(weights.maps, weights.projections, run);) {
    for (int f = 0; f < weights.projections; f++)
      weights.maps[f].weight = run.weights[f], weights.maps[f].weight_stride = 0;
    isolate_expert(call, all, run.first, offsets);
    launch();
  }
}
