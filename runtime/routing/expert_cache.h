// Launching a kernel whose weights may be behind an expert cache.
#pragma once
#include "core/tensor.h"

// What the stream's `next_experts` goes by during one launch.
typedef struct moe_expert_walk {
  moe_expert_cache *cache;  // NULL if the weights are not cached.
  const int32_t *offsets;   // The plan's, on the host.
  int64_t experts;
  struct moe_expert_walk *outer;
} moe_expert_walk;

// For a cached weight this waits for the device, since the host must know which experts have rows.
void moe_begin_walk(moe_expert_walk *walk, const moe_tensor *weight, moe_tensor *offsets);

// Always follows moe_begin_walk, even after a failure. Returns whether all is well.
bool moe_end_walk(const moe_expert_walk *walk);
