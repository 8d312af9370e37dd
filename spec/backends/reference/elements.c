// Reading and writing one element of any type.
#include <string.h>

#include "moe/bfloat16.h"
#include "reference.h"

int64_t load_integer(const void *array, moe_dtype dtype, int64_t index) {
  switch (dtype) {
    case MOE_BOOL:
    case MOE_UINT8: return ((const uint8_t *)array)[index];
    case MOE_INT32: return ((const int32_t *)array)[index];
    case MOE_INT64: return ((const int64_t *)array)[index];
    case MOE_ANY_FLOAT: break;
  }
  __builtin_trap();
}

double load(const void *array, moe_dtype dtype, int64_t index) {
  switch (dtype) {
    case MOE_BFLOAT16: return moe_bfloat16_to_float(((const uint16_t *)array)[index]);
    case MOE_FLOAT32: return ((const float *)array)[index];
    case MOE_ANY_NON_FLOAT: break;
  }
  return (double)load_integer(array, dtype, index);
}

void store_integer(void *array, moe_dtype dtype, int64_t index, int64_t value) {
  switch (dtype) {
    case MOE_BOOL: ((uint8_t *)array)[index] = value != 0; break;
    case MOE_UINT8: ((uint8_t *)array)[index] = (uint8_t)value; break;
    case MOE_INT32: ((int32_t *)array)[index] = (int32_t)value; break;
    case MOE_INT64: ((int64_t *)array)[index] = value; break;
    case MOE_BFLOAT16: ((uint16_t *)array)[index] = moe_bfloat16_from_float((float)value); break;
    case MOE_FLOAT32: ((float *)array)[index] = (float)value; break;
  }
}

static int64_t saturate(double value, int64_t low, int64_t high) {
  return isnan(value) ? 0 : value <= (double)low ? low : value >= (double)high ? high : (int64_t)value;
}

void store(void *array, moe_dtype dtype, int64_t index, double value) {
  switch (dtype) {
    case MOE_BOOL: store_integer(array, dtype, index, value != 0); break;
    case MOE_UINT8: store_integer(array, dtype, index, saturate(value, 0, UINT8_MAX)); break;
    case MOE_INT32: store_integer(array, dtype, index, saturate(value, INT32_MIN, INT32_MAX)); break;
    case MOE_INT64: store_integer(array, dtype, index, saturate(value, INT64_MIN, INT64_MAX)); break;
    case MOE_BFLOAT16: ((uint16_t *)array)[index] = moe_bfloat16_from_float((float)value); break;
    case MOE_FLOAT32: ((float *)array)[index] = (float)value; break;
  }
}

void copy_element(void *to, int64_t to_index, const void *from, int64_t from_index, moe_dtype dtype) {
  int64_t size = (int64_t)moe_dtype_size(dtype);
  memcpy((char *)to + to_index * size, (const char *)from + from_index * size, (size_t)size);
}
