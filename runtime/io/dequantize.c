// Rows of FP8 or FP4 elements with the scales of their blocks: widened, or laid out for the kernels.
#include <string.h>

#include "core/tensor.h"
#include "io/float8.h"
#include "moe/bfloat16.h"
#include "moe/files.h"

static const float E2M1[16] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};

static const float *e4m3_values(void) {
  static float values[256];
  if (values[1] == 0)
    for (int bits = 0; bits < 256; bits++) values[bits] = moe_e4m3_to_float((unsigned char)bits);
  return values;
}

static void widen_row(const unsigned char *stored, int bits, int64_t columns, float *row) {
  const float *e4m3 = e4m3_values();
  if (bits == 8)
    for (int64_t i = 0; i < columns; i++) row[i] = e4m3[stored[i]];
  else
    for (int64_t i = 0; i < columns / 2; i++) {
      row[2 * i] = E2M1[stored[i] & 15];
      row[2 * i + 1] = E2M1[stored[i] >> 4];
    }
}

static void scale_row(float *row, int64_t columns, const float *scales, int64_t block) {
  for (int64_t first = 0; first < columns; first += block) {
    float scale = *scales++;
    for (int64_t i = first, end = first + block < columns ? first + block : columns; i < end; i++) row[i] *= scale;
  }
}

static bool check_rows(const moe_quantized_rows *q) {
  if (!moe_check_shape(MOE_SHAPE(q->rows, q->columns))) return false;
  if (!MOE_CHECK(q->bits == 8 || (q->bits == 4 && q->columns % 2 == 0), "a row must be whole bytes of FP8 or FP4") ||
      !MOE_CHECK(q->length == (size_t)(q->rows * q->columns * q->bits / 8), "the bytes do not fit the rows") ||
      !MOE_CHECK(q->block_rows > 0 && q->block_rows <= MOE_MAX_ELEMENTS && q->block_columns > 0 &&
                     q->block_columns <= MOE_MAX_ELEMENTS && q->first_row >= 0 && q->first_row < q->block_rows,
                 "the blocks do not fit the rows"))
    return false;
  moe_shape grid = MOE_SHAPE((q->first_row + q->rows + q->block_rows - 1) / q->block_rows,
                             (q->columns + q->block_columns - 1) / q->block_columns);
  return moe_check_dtype(q->scales, MOE_FLOAT32, "the scales") && moe_check_shape_is(q->scales, grid, "the scales");
}

moe_tensor *moe_dequantize(moe_quantized_rows q, moe_dtype dtype) {
  if (moe_failed() || !check_rows(&q) ||
      !MOE_CHECK(dtype == MOE_FLOAT32 || dtype == MOE_BFLOAT16, "the result must be float32 or bfloat16"))
    return NULL;
  float *scales = moe_temporary((size_t)moe_count(q.scales), sizeof *scales);
  float *spare_row = moe_temporary((size_t)q.columns, sizeof *spare_row);
  moe_tensor *result = moe_empty(MOE_SHAPE(q.rows, q.columns), dtype, moe_device_named("cpu"));
  void *elements = moe_data(result);
  if (moe_failed() || !moe_to_host(q.scales, scales)) return NULL;
  for (int64_t r = 0; r < q.rows; r++) {
    float *row = dtype == MOE_FLOAT32 ? (float *)elements + r * q.columns : spare_row;
    widen_row((const unsigned char *)q.bytes + r * q.columns * q.bits / 8, q.bits, q.columns, row);
    scale_row(row, q.columns, scales + (q.first_row + r) / q.block_rows * q.scales->shape.size[1], q.block_columns);
    if (dtype == MOE_FLOAT32) continue;
    uint16_t *rounded = (uint16_t *)elements + r * q.columns;
    for (int64_t i = 0; i < q.columns; i++) rounded[i] = moe_bfloat16_from_float(row[i]);
  }
  return result;
}

// The stored codes are in pairs of neighbours. A block's scale is a power of two, or NaN.
static bool repack_mxfp4(const unsigned char *stored, const float *scales, int64_t blocks, unsigned char *row) {
  enum { HALF = MOE_WEIGHT_BLOCK / 2 };
  for (int64_t at = 0; at < blocks * HALF; at += HALF)
    for (int j = 0; j < HALF; j += 2) {
      unsigned low = stored[at + j / 2], high = stored[at + HALF / 2 + j / 2];
      row[at + j] = (unsigned char)((low & 15) | high << 4);
      row[at + j + 1] = (unsigned char)(low >> 4 | (high & 240));
    }
  for (int64_t block = 0; block < blocks; block++) {
    uint32_t bits;
    memcpy(&bits, scales + block, sizeof bits);
    unsigned char exponent = row[blocks * HALF + block] = (unsigned char)(bits >> 23);
    if (!isnan(scales[block]) && moe_e8m0_to_float(exponent) != scales[block]) return false;
  }
  return true;
}

static int64_t columns_per_scale(moe_weight_encoding encoding) {
  return encoding == MOE_FP8 ? 4 * MOE_WEIGHT_BLOCK : MOE_WEIGHT_BLOCK;
}

static bool suits(const moe_quantized_rows *q, moe_weight_encoding encoding) {
  if (q->bits == 4)
    return encoding == MOE_MXFP4 && q->block_columns == MOE_WEIGHT_BLOCK && q->columns % MOE_WEIGHT_BLOCK == 0;
  return (encoding == MOE_FP8 || encoding == MOE_FP8_32) &&
         (q->block_columns >= q->columns || q->block_columns % columns_per_scale(encoding) == 0);
}

moe_tensor *moe_repack_rows(moe_quantized_rows q, moe_weight_encoding encoding) {
  if (moe_failed() || !check_rows(&q) ||
      !MOE_CHECK(suits(&q, encoding), "blocks of %lld columns cannot be kept as %s", (long long)q.block_columns,
                 moe_encoding_name(encoding)))
    return NULL;
  const moe_row_layout layout = moe_layout_of_row(encoding, q.columns);
  const int64_t step = columns_per_scale(encoding), across = q.scales->shape.size[1];
  float *all_scales = moe_temporary((size_t)moe_count(q.scales), sizeof *all_scales);
  moe_tensor *result = moe_empty(MOE_SHAPE(q.rows, layout.bytes), MOE_UINT8, moe_device_named("cpu"));
  unsigned char *row = moe_data(result);
  if (moe_failed() || !moe_to_host(q.scales, all_scales)) return NULL;
  memset(row, 0, (size_t)moe_count(result));
  for (int64_t r = 0; r < q.rows; r++, row += layout.bytes) {
    const unsigned char *stored = (const unsigned char *)q.bytes + r * q.columns * q.bits / 8;
    const float *scales = all_scales + (q.first_row + r) / q.block_rows * across;
    if (encoding == MOE_MXFP4) {
      if (!MOE_CHECK(repack_mxfp4(stored, scales, across, row), "the scales of MXFP4 must be powers of two"))
        return NULL;
      continue;
    }
    memcpy(row, stored, (size_t)q.columns);
    for (int64_t i = 0; i * step < q.columns; i++)
      memcpy(row + layout.scales + i * (int64_t)sizeof(float), scales + i * step / q.block_columns, sizeof(float));
  }
  return result;
}
