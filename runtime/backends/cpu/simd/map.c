// The common elementwise operations on floats. The rest go to ../map_general.c.
#include "../map.h"

#include "bundle.h"
#include "kernels.h"

CPU_INLINE vec apply(moe_map_op op, vec a, vec b) {
  switch (op) {
    case MOE_MAP_NEG: return -a;
    case MOE_MAP_ABS: return vec_abs(a);
    case MOE_MAP_ADD: return a + b;
    case MOE_MAP_SUB: return a - b;
    case MOE_MAP_MUL: return a * b;
    case MOE_MAP_DIV: return a / b;
    case MOE_MAP_MINIMUM: return vec_select(vec_is_nan(a), a, vec_min(a, b));
    case MOE_MAP_MAXIMUM: return vec_select(vec_is_nan(a), a, vec_max(a, b));
    case MOE_MAP_SQRT: return vec_sqrt(a);
    case MOE_MAP_RSQRT: return 1 / vec_sqrt(a);
    case MOE_MAP_EXP: return vec_exp(a);
    case MOE_MAP_LOG: return vec_log(a);
    case MOE_MAP_TANH: return vec_tanh(a);
    case MOE_MAP_ERF: return vec_erf(a);
    case MOE_MAP_SIGMOID: return vec_sigmoid(a);
    case MOE_MAP_GELU: return vec_gelu(a).value;
    case MOE_MAP_SILU: return vec_silu(a).value;
    case MOE_MAP_GELU_BACKWARD: return vec_gelu(a).derivative * b;
    case MOE_MAP_SILU_BACKWARD: return vec_silu(a).derivative * b;
    case MOE_MAP_COPY: return a;
    case CPU_ANY_GENERAL_OP: break;
  }
  __builtin_unreachable();
}

// The cost of an operation that `apply` has, as cpu_grain counts. The others' is 0.
static int64_t cost_of(moe_map_op op) {
  switch (op) {
    case MOE_MAP_COPY:
    case MOE_MAP_NEG:
    case MOE_MAP_ABS:
    case MOE_MAP_ADD:
    case MOE_MAP_SUB:
    case MOE_MAP_MUL:
    case MOE_MAP_MINIMUM:
    case MOE_MAP_MAXIMUM: return 1;
    case MOE_MAP_DIV:
    case MOE_MAP_SQRT:
    case MOE_MAP_EXP: return 2;
    case MOE_MAP_RSQRT:
    case MOE_MAP_LOG:
    case MOE_MAP_TANH:
    case MOE_MAP_ERF:
    case MOE_MAP_SIGMOID:
    case MOE_MAP_GELU:
    case MOE_MAP_SILU:
    case MOE_MAP_GELU_BACKWARD:
    case MOE_MAP_SILU_BACKWARD: return 4;
    case CPU_ANY_GENERAL_OP: break;
  }
  return 0;
}

CPU_INLINE vec read_operand(cpu_map_operand in, int64_t row, int64_t column, int64_t left) {
  int64_t at = row * in.row_stride + column * in.step;
  if (in.step == 1) return vec_read(in.data, in.dtype, at, left);
  if (in.step == 0) return vec_of(read_real(in.data, in.dtype, at));
  float lanes[LANES] = {0};
  for (int64_t i = 0; i < min64(left, LANES); i++) lanes[i] = read_real(in.data, in.dtype, at + i * in.step);
  return vec_load(lanes);
}

CPU_INLINE void write_operand(cpu_map_operand out, int64_t row, int64_t column, int64_t left, vec v) {
  int64_t at = row * out.row_stride + column * out.step;
  if (out.step == 1) {
    vec_write(out.data, out.dtype, at, left, v);
    return;
  }
  float lanes[LANES];
  vec_store(lanes, v);
  for (int64_t i = 0; i < min64(left, LANES); i++) write_real(out.data, out.dtype, at + i * out.step, lanes[i]);
}

// Any float types and steps, with every choice made again for each vector.
static bool map_strided(const cpu_map_plane *shared) {
  const cpu_map_plane plane = *shared;
  for (int64_t r = 0; r < plane.rows; r++)
    for (int64_t c = 0; c < plane.columns; c += LANES) {
      int64_t left = plane.columns - c;
      vec a = read_operand(plane.in[0], r, c, left), b = plane.inputs > 1 ? read_operand(plane.in[1], r, c, left) : a;
      write_operand(plane.out, r, c, left, apply(plane.op, a, b));
    }
  return true;
}

// One float type, where each input's rows are contiguous or one value.
CPU_INLINE void map_rows(const cpu_map_plane *plane, moe_map_op op, moe_dtype dtype) {
  const cpu_map_operand first = plane->in[0], second = plane->in[plane->inputs - 1], result = plane->out;
  const int64_t rows = plane->rows, columns = plane->columns;
  for (int64_t r = 0; r < rows; r++) {
    const void *a = element_at(first.data, dtype, r * first.row_stride);
    const void *b = element_at(second.data, dtype, r * second.row_stride);
    void *out = element_at(result.data, dtype, r * result.row_stride);
    const vec a_value = vec_of(read_real(a, first.dtype, 0)), b_value = vec_of(read_real(b, second.dtype, 0));
    int64_t c = 0;
    for (; c + LANES <= columns; c += LANES) {
      prefetch_stream(element_at(a, dtype, c));
      prefetch_stream(element_at(b, dtype, c));
      prefetch_stream(element_at(out, dtype, c));
      vec_write(out, dtype, c, LANES,
                apply(op, first.step ? vec_read(a, dtype, c, LANES) : a_value,
                      second.step ? vec_read(b, dtype, c, LANES) : b_value));
    }
    int64_t left = columns - c;
    if (!left) continue;
    vec last = apply(op, first.step ? vec_read(a, dtype, c, left) : a_value,
                     second.step ? vec_read(b, dtype, c, left) : b_value);
    vec_write(out, dtype, c, left, last);
  }
}

// The operations that fill a training step get a loop of their own.
CPU_INLINE void map_typed(const cpu_map_plane *plane, moe_dtype dtype) {
  switch (plane->op) {
    case MOE_MAP_COPY: map_rows(plane, MOE_MAP_COPY, dtype); break;
    case MOE_MAP_ADD: map_rows(plane, MOE_MAP_ADD, dtype); break;
    case MOE_MAP_MUL: map_rows(plane, MOE_MAP_MUL, dtype); break;
    default: map_rows(plane, plane->op, dtype);
  }
}

static bool map_dense(const cpu_map_plane *plane) {
  WITH_FLOAT_TYPE(plane->out.dtype, map_typed(plane, FLOAT_TYPE));
  return true;
}

// GELU, SiLU and their gradients, on contiguous rows of either float type.
static bool map_activation(const cpu_map_plane *shared) {
  const cpu_map_plane plane = *shared;
  const moe_activation activation = plane.op == MOE_MAP_GELU || plane.op == MOE_MAP_GELU_BACKWARD ? MOE_GELU : MOE_SILU;
  for (int64_t r = 0; r < plane.rows; r++)
    for (int64_t c = 0; c < plane.columns; c += BUNDLE) {
      int64_t left = plane.columns - c;
      bundle x = bundle_read(plane.in[0].data, plane.in[0].dtype, r * plane.in[0].row_stride + c, left);
      if (plane.inputs == 1) {
        x = bundle_activate(activation, x).value;
      } else {
        x = bundle_activate(activation, x).derivative;
        x = bundle_times(x, bundle_read(plane.in[1].data, plane.in[1].dtype, r * plane.in[1].row_stride + c, left));
      }
      bundle_write(plane.out.data, plane.out.dtype, r * plane.out.row_stride + c, left, x);
    }
  return true;
}

static bool is_activation(moe_map_op op) {
  return op == MOE_MAP_GELU || op == MOE_MAP_SILU || op == MOE_MAP_GELU_BACKWARD || op == MOE_MAP_SILU_BACKWARD;
}

moe_result cpu_map(moe_stream *stream, const moe_map_args *args) {
  enum { GENERAL_COST = 8, STRIDED_COST = 2 };
  const int64_t cost = cost_of(args->op), last = args->ndim - 1;
  if (!cost || !moe_dtype_is_float(args->in[0].dtype) || !moe_dtype_is_float(args->out.dtype))
    return cpu_map_planes(stream, args, cpu_map_general, GENERAL_COST);

  bool contiguous = args->out.strides[last] == 1, dense = contiguous;
  for (const moe_operand *in = args->in; in < args->in + args->inputs; in++) {
    contiguous &= in->data && in->strides[last] == 1;
    dense &= !in->data || (in->dtype == args->out.dtype && in->strides[last] <= 1);
  }
  if (contiguous && is_activation(args->op)) return cpu_map_planes(stream, args, map_activation, cost);
  if (dense) return cpu_map_planes(stream, args, map_dense, cost);
  return cpu_map_planes(stream, args, map_strided, cost + STRIDED_COST);
}
