// The elementwise operations that simd/map.c leaves: integers, conversions, comparisons and the rarer functions.
// A batch of elements is widened to float or int64, computed and stored, so each choice is made once for the batch.
#include "map.h"

enum { BATCH = 128 };

typedef union {
  float reals[BATCH];
  int64_t integers[BATCH];
} batch;

static void load(batch *to, const cpu_map_operand *from, int64_t at, int count) {
  const void *data = from->data;
  int64_t step = from->step;
  switch (from->dtype) {
    case MOE_FLOAT32:
      for (int i = 0; i < count; i++) to->reals[i] = read_real(data, MOE_FLOAT32, at + i * step);
      break;
    case MOE_BFLOAT16:
      for (int i = 0; i < count; i++) to->reals[i] = read_real(data, MOE_BFLOAT16, at + i * step);
      break;
    case MOE_INT64:
      for (int i = 0; i < count; i++) to->integers[i] = read_integer(data, MOE_INT64, at + i * step);
      break;
    case MOE_INT32:
      for (int i = 0; i < count; i++) to->integers[i] = read_integer(data, MOE_INT32, at + i * step);
      break;
    case MOE_UINT8:
    case MOE_BOOL:
      for (int i = 0; i < count; i++) to->integers[i] = read_integer(data, MOE_UINT8, at + i * step);
  }
}

static void store_integers(const cpu_map_operand *to, int64_t at, const int64_t *values, int count) {
  void *data = to->data;
  int64_t step = to->step;
  switch (to->dtype) {
    case MOE_FLOAT32:
      for (int i = 0; i < count; i++) write_real(data, MOE_FLOAT32, at + i * step, (float)values[i]);
      break;
    case MOE_BFLOAT16:
      for (int i = 0; i < count; i++) write_real(data, MOE_BFLOAT16, at + i * step, (float)values[i]);
      break;
    case MOE_INT64:
      for (int i = 0; i < count; i++) ((int64_t *)data)[at + i * step] = values[i];
      break;
    case MOE_INT32:
      for (int i = 0; i < count; i++) ((int32_t *)data)[at + i * step] = (int32_t)values[i];
      break;
    case MOE_UINT8:
      for (int i = 0; i < count; i++) ((uint8_t *)data)[at + i * step] = (uint8_t)values[i];
      break;
    case MOE_BOOL:
      for (int i = 0; i < count; i++) ((uint8_t *)data)[at + i * step] = values[i] != 0;
  }
}

static int64_t saturate(float value, int64_t low, int64_t high) {
  if (isnan(value)) return 0;
  if (value <= (float)low) return low;
  return value >= (float)high ? high : (int64_t)value;
}

static int64_t to_integer(float value, moe_dtype dtype) {
  switch (dtype) {
    case MOE_BOOL: return value != 0;
    case MOE_UINT8: return saturate(value, 0, UINT8_MAX);
    case MOE_INT32: return saturate(value, INT32_MIN, INT32_MAX);
    case MOE_INT64: return saturate(value, INT64_MIN, INT64_MAX);
    case MOE_ANY_FLOAT: break;
  }
  __builtin_unreachable();
}

static void store_reals(const cpu_map_operand *to, int64_t at, const float *values, int count) {
  const cpu_map_operand out = *to;
  if (moe_dtype_is_float(out.dtype)) {
    for (int i = 0; i < count; i++) write_real(out.data, out.dtype, at + i * out.step, values[i]);
    return;
  }
  int64_t integers[BATCH] = {0};
  for (int i = 0; i < count; i++) integers[i] = to_integer(values[i], out.dtype);
  store_integers(to, at, integers, count);
}

static float real_remainder(float a, float b) {
  float rest = fmodf(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

CPU_INLINE float apply_real(moe_map_op op, const batch *in, int i) {
  float a = in[0].reals[i];
  const float *b = &in[1].reals[i];
  switch (op) {
    case MOE_MAP_EXPM1: return expm1f(a);
    case MOE_MAP_LOG1P: return log1pf(a);
    case MOE_MAP_SIN: return sinf(a);
    case MOE_MAP_COS: return cosf(a);
    case MOE_MAP_SOFTPLUS: return (a > 0 ? a : 0) + log1pf(expf(-fabsf(a)));
    case MOE_MAP_FLOOR: return floorf(a);
    case MOE_MAP_CEIL: return ceilf(a);
    case MOE_MAP_ROUND: return rintf(a);
    case MOE_MAP_POW: return *b == 2 ? a * a : powf(a, *b);
    case MOE_MAP_SIGN: return (float)((a > 0) - (a < 0));
    case MOE_MAP_FLOOR_DIVIDE: return floorf(a / *b);
    case MOE_MAP_REMAINDER: return real_remainder(a, *b);
    case MOE_MAP_EQ: return (float)(a == *b);
    case MOE_MAP_NE: return (float)(a != *b);
    case MOE_MAP_LT: return (float)(a < *b);
    case MOE_MAP_LE: return (float)(a <= *b);
    case MOE_MAP_WHERE: return in[in[2].integers[i] ? 0 : 1].reals[i];
    case MOE_MAP_COPY: return a;
    case CPU_ANY_VECTOR_OP: break;
  }
  __builtin_unreachable();
}

static int64_t negate(int64_t a) { return (int64_t)(0 - (uint64_t)a); }

static int64_t floor_divide(int64_t a, int64_t b) {
  if (b == 0) return 0;
  if (b == -1) return negate(a);  // INT64_MIN / -1 would trap.
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

CPU_INLINE int64_t apply_integer(moe_map_op op, const batch *in, int i) {
  int64_t a = in[0].integers[i];
  const int64_t *b = &in[1].integers[i];
  switch (op) {
    case MOE_MAP_NEG: return negate(a);
    case MOE_MAP_ABS: return a < 0 ? negate(a) : a;
    case MOE_MAP_SIGN: return (a > 0) - (a < 0);
    case MOE_MAP_ADD: return (int64_t)((uint64_t)a + (uint64_t)*b);
    case MOE_MAP_SUB: return (int64_t)((uint64_t)a - (uint64_t)*b);
    case MOE_MAP_MUL: return (int64_t)((uint64_t)a * (uint64_t)*b);
    case MOE_MAP_FLOOR_DIVIDE: return floor_divide(a, *b);
    case MOE_MAP_REMAINDER: return *b ? (int64_t)((uint64_t)a - (uint64_t)floor_divide(a, *b) * (uint64_t)*b) : 0;
    case MOE_MAP_MINIMUM: return min64(a, *b);
    case MOE_MAP_MAXIMUM: return max64(a, *b);
    case MOE_MAP_EQ: return a == *b;
    case MOE_MAP_NE: return a != *b;
    case MOE_MAP_LT: return a < *b;
    case MOE_MAP_LE: return a <= *b;
    case MOE_MAP_WHERE: return in[in[2].integers[i] ? 0 : 1].integers[i];
    case MOE_MAP_COPY: return a;
    case MOE_ANY_FLOAT_OP: break;
  }
  __builtin_unreachable();
}

// Leaves the results in in[0].
static bool apply(moe_map_op op, bool real, batch *in, int count) {
  if (op == MOE_MAP_COPY) return true;
  if (real) {
    for (int i = 0; i < count; i++) in[0].reals[i] = apply_real(op, in, i);
    return true;
  }
  for (int i = 0; i < count; i++) in[0].integers[i] = apply_integer(op, in, i);
  bool divides = op == MOE_MAP_FLOOR_DIVIDE || op == MOE_MAP_REMAINDER;
  for (int i = 0; divides && i < count; i++)
    if (in[1].integers[i] == 0) return false;
  return true;
}

bool cpu_map_general(const cpu_map_plane *plane) {
  bool real = moe_dtype_is_float(plane->in[0].dtype), sound = true;
  batch in[3] = {0};
  for (int64_t r = 0; r < plane->rows; r++)
    for (int64_t c = 0; c < plane->columns; c += BATCH) {
      int count = (int)min64(BATCH, plane->columns - c);
      for (int i = 0; i < plane->inputs; i++)
        load(&in[i], &plane->in[i], r * plane->in[i].row_stride + c * plane->in[i].step, count);
      sound &= apply(plane->op, real, in, count);
      int64_t at = r * plane->out.row_stride + c * plane->out.step;
      if (real)
        store_reals(&plane->out, at, in[0].reals, count);
      else
        store_integers(&plane->out, at, in[0].integers, count);
    }
  return sound;
}
