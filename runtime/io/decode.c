// Stored elements to tensors.
#include <string.h>

#include "core/tensor.h"
#include "io/float8.h"
#include "moe/files.h"

static void from_bool(const unsigned char *stored, void *element) { *(uint8_t *)element = *stored != 0; }

static void from_int8(const unsigned char *stored, void *element) {
  *(int32_t *)element = *stored < 128 ? *stored : *stored - 256;
}

static void from_int16(const unsigned char *stored, void *element) {
  *(int32_t *)element = (int16_t)(stored[0] | stored[1] << 8);
}

static void from_uint16(const unsigned char *stored, void *element) {
  *(int32_t *)element = stored[0] | stored[1] << 8;
}

static void from_uint32(const unsigned char *stored, void *element) {
  *(int64_t *)element = stored[0] | stored[1] << 8 | stored[2] << 16 | (int64_t)stored[3] << 24;
}

static void from_float16(const unsigned char *stored, void *element) {
  int bits = stored[0] | stored[1] << 8, exponent = bits >> 10 & 31, fraction = bits & 1023;
  uint32_t wide = (uint32_t)(exponent == 31 ? 255 : exponent + 127 - 15) << 23 | (uint32_t)fraction << 13;
  float size = (float)fraction * 0x1p-24f;  // If it is subnormal.
  if (exponent) memcpy(&size, &wide, sizeof size);
  *(float *)element = bits >> 15 ? -size : size;
}

static void from_float64(const unsigned char *stored, void *element) {
  double value;
  memcpy(&value, stored, sizeof value);
  *(float *)element = (float)value;
}

static void from_e4m3(const unsigned char *stored, void *element) { *(float *)element = moe_e4m3_to_float(*stored); }

static void from_e8m0(const unsigned char *stored, void *element) { *(float *)element = moe_e8m0_to_float(*stored); }

// The types that tensors have come first, in the order of moe_dtype.
static const moe_stored_type types[] = {
    {"BOOL", 1, MOE_BOOL, from_bool},
    {"U8", 1, MOE_UINT8, NULL},
    {"I32", 4, MOE_INT32, NULL},
    {"I64", 8, MOE_INT64, NULL},
    {"BF16", 2, MOE_BFLOAT16, NULL},
    {"F32", 4, MOE_FLOAT32, NULL},
    {"I8", 1, MOE_INT32, from_int8},
    {"I16", 2, MOE_INT32, from_int16},
    {"F16", 2, MOE_FLOAT32, from_float16},
    {"F64", 8, MOE_FLOAT32, from_float64},
    {"U16", 2, MOE_INT32, from_uint16},
    {"U32", 4, MOE_INT64, from_uint32},
    {"F8_E4M3", 1, MOE_FLOAT32, from_e4m3},
    {"F8_E8M0", 1, MOE_FLOAT32, from_e8m0},
};

static_assert(MOE_DTYPES == 6, "a new type needs its place in the table");

const moe_stored_type *moe_stored_type_of(moe_dtype dtype) { return &types[dtype]; }

const moe_stored_type *moe_stored_type_named(const char *name) {
  for (size_t i = 0; !moe_failed() && i < sizeof types / sizeof *types; i++)
    if (strcmp(types[i].name, name) == 0) return &types[i];
  moe_fail(
      MOE_INVALID,
      "type '%s' cannot be read; F64, F32, F16, BF16, F8_E4M3, F8_E8M0, I64, I32, I16, I8, U32, U16, U8 and BOOL can",
      name);
  return NULL;
}

moe_tensor *moe_decode(const void *bytes, size_t length, const moe_stored_type *type, moe_shape shape,
                       moe_device *device) {
  if (!moe_check_shape(shape)) return NULL;
  size_t count = (size_t)moe_shape_count(shape), size = moe_dtype_size(type->dtype);
  if (!MOE_CHECK(length == count * type->size, "shape %s of %s takes %zu bytes, not %zu", moe_shape_text(shape),
                 type->name, count * type->size, length))
    return NULL;
  if (!type->convert) return moe_from_host(bytes, shape, type->dtype, device);
  char *elements = moe_temporary(count, size);
  for (size_t i = 0; elements && i < count; i++)
    type->convert((const unsigned char *)bytes + i * type->size, elements + i * size);
  return moe_from_host(elements, shape, type->dtype, device);
}
