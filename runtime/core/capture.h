// What a capture notes while it runs: the storage that is used, and the leaves whose gradient is. See moe/graph.h.
#pragma once
#include "core/pool.h"
#include "moe/graph.h"

typedef struct {
  moe_storage *storage;  // Retained unless a GPU's `is_new`; then NULL once it has died, and its block may serve again.
  uint64_t version;      // When first seen.
  bool is_new;
} moe_captured_storage;

typedef struct {
  moe_tensor *leaf, *grad, *grad_ids;  // When first seen. All are retained.
} moe_captured_leaf;

typedef struct {
  moe_device *device;
  moe_captured_storage *storages;
  moe_captured_leaf *leaves;
  size_t storage_count, leaf_count;
} moe_capture;

extern moe_capture *moe_running_capture;  // NULL if there is none, and then the functions below do nothing.

void moe_capture_storage(moe_storage *storage, bool is_new);
void moe_capture_death(const moe_storage *storage);

// Lists a leaf in the capture, which must be running. Returns whether it has. See moe_capture_leaf.
bool moe_capture_add_leaf(moe_tensor *leaf);

// Fails if a capture is running on another device.
bool moe_check_captured_device(const moe_device *device);
