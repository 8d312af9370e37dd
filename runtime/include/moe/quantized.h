// Frozen weights that are quantized, or behind an expert cache, or both.
//
// Such a weight is a leaf with its usual shape and the type of the activations, but it has no elements to read. It may
// be the weight of moe_linear, moe_linear_cross_entropy, moe_embedding, moe_grouped_linear and the experts, and only of
// the last two if it is cached. Whatever else would read or write it fails.
//
// Its stored rows are a contiguous tensor: uint8 [..., bytes of a row] as quantized_kernels.h lays them out, or with
// MOE_UNQUANTIZED the elements themselves.
#pragma once
#include "moe/quantized_kernels.h"
#include "moe/tensor.h"

const char *moe_encoding_name(moe_weight_encoding encoding);
moe_weight_encoding moe_encoding_of(const moe_tensor *tensor);

// Fails for such a weight.
bool moe_check_readable(const moe_tensor *tensor);

// The stored rows of any tensor, wherever they are. They must not be changed.
moe_tensor *moe_stored_rows(moe_tensor *weight);

// Rows in MOE_INT8 or MOE_INT4 for values [..., inputs], on the CPU.
moe_tensor *moe_quantize_rows(moe_tensor *values, moe_weight_encoding encoding);

// The values [..., inputs] of quantized rows, on their device.
moe_tensor *moe_dequantize_rows(moe_tensor *rows, moe_weight_encoding encoding, int64_t inputs, moe_dtype dtype);

// Replaces a leaf's contents with rows, which are taken to its device. Quantized ones freeze it.
bool moe_set_stored_rows(moe_tensor *leaf, moe_weight_encoding encoding, moe_tensor *rows);

// ---- The expert cache

typedef struct moe_expert_cache moe_expert_cache;

// It counts matrices: a gated expert is three.
typedef struct {
  int64_t hits, misses, evictions;
  int64_t loaded_bytes, resident_bytes, peak_bytes, capacity_bytes, total_bytes;
} moe_expert_cache_stats;

moe_expert_cache *moe_expert_cache_new(moe_device *device, int64_t bytes);
moe_expert_cache *moe_expert_cache_of(const moe_tensor *weight);  // NULL if it has none.
moe_expert_cache_stats moe_expert_cache_report(const moe_expert_cache *cache);

// As moe_set_stored_rows for a leaf [experts, outputs, inputs], which it freezes, but the rows stay on the CPU. If the
// cache is a host's, they must be a mapped file (see moe/files.h).
bool moe_cache_stored_rows(moe_expert_cache *cache, moe_tensor *leaf, moe_weight_encoding encoding, moe_tensor *rows);
