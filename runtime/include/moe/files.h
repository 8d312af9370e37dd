// Tensors from and to files. Multi-byte values in a file are little-endian unless its format says otherwise.
#pragma once
#include "moe/kernels.h"
#include "moe/tensor.h"

// Reads an IDX file (the format of MNIST), gzipped or not, into a CPU tensor. Signed bytes and shorts become int32,
// and doubles float32.
moe_tensor *moe_read_idx(const char *path);

// How elements may be stored: the names are those of safetensors. Types that we lack are converted on reading.
typedef struct {
  const char *name;
  size_t size;
  moe_dtype dtype;
  void (*convert)(const unsigned char *stored, void *element);  // NULL if stored as `dtype` is.
} moe_stored_type;

const moe_stored_type *moe_stored_type_named(const char *name);  // Fails for an unknown one.
const moe_stored_type *moe_stored_type_of(moe_dtype dtype);

moe_tensor *moe_decode(const void *bytes, size_t length, const moe_stored_type *type, moe_shape shape,
                       moe_device *device);

// Consecutive rows of a matrix whose blocks each have a scale. The last blocks may be cut short.
typedef struct {
  const void *bytes;
  size_t length;
  int bits;  // 8 is E4M3. 4 is E2M1, with the earlier element in a byte's low half.
  int64_t rows, columns, block_rows, block_columns;
  int64_t first_row;   // Its position in its block.
  moe_tensor *scales;  // float32, for the blocks that the rows touch.
} moe_quantized_rows;

// A CPU tensor [rows, columns]. Each product is taken in float32, and then rounded to `dtype`.
moe_tensor *moe_dequantize(moe_quantized_rows quantized, moe_dtype dtype);

// The same values as stored rows (see moe/quantized.h), on the CPU: FP4 in MOE_MXFP4, and FP8 in MOE_FP8 or MOE_FP8_32.
moe_tensor *moe_repack_rows(moe_quantized_rows quantized, moe_weight_encoding encoding);

// ---- Mapped files. These CPU tensors must not be changed.

// Elements of an open file from byte `offset` on. Nothing is read until it is used. `path` is for messages.
moe_tensor *moe_map_file(int file, const char *path, int64_t offset, moe_shape shape, moe_dtype dtype);

// A copy of a tensor in a file of that folder, which has no name and goes when the copy does.
moe_tensor *moe_map_copy(moe_tensor *tensor, const char *folder);

bool moe_is_mapped(const moe_tensor *tensor);

// Takes the pages of a contiguous view out of the process's resident memory, if it is mapped.
void moe_drop_pages(const moe_tensor *view);

// The CRC-32 of a contiguous CPU tensor's bytes. A mapped one is never resident as a whole.
uint32_t moe_checksum(moe_tensor *tensor);
