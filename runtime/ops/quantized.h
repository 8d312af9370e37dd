// What the operations need of quantized and cached weights.
#pragma once
#include "core/tensor.h"

// Fails unless `rows` could be a leaf's, in that encoding.
bool moe_check_stored_rows(const moe_tensor *leaf, moe_weight_encoding encoding, const moe_tensor *rows);

// Gives a leaf rows that have been checked, and freezes it. `cache` may be NULL.
moe_stored_weight *moe_store_weight(moe_tensor *leaf, moe_weight_encoding encoding, moe_tensor *rows,
                                    moe_expert_cache *cache);

// moe_move, for a weight that is quantized or cached.
bool moe_move_stored_weight(moe_tensor *leaf, moe_device *device, moe_dtype dtype);

// out [rows, outputs] = in [rows, inputs] weight^T + bias, or with `backward` the other way. `out` is contiguous.
moe_tensor *moe_multiply_quantized(moe_tensor *out, moe_tensor *in, moe_tensor *weight, moe_tensor *bias,
                                   bool backward);

// The values [n, width] of the rows `ids` [n] of a quantized table.
moe_tensor *moe_take_quantized_rows(moe_tensor *table, moe_tensor *ids);
