// Elementwise kernels: the walk over strided operands, which the vector and the general kernel share.
#pragma once
#include "cpu.h"

// Labels for a switch: the operations on floats that simd/map.c has, and those that it leaves to map_general.c.
// clang-format off
#define CPU_ANY_VECTOR_OP \
  MOE_MAP_NEG: case MOE_MAP_ABS: case MOE_MAP_ADD: case MOE_MAP_SUB: case MOE_MAP_MUL: case MOE_MAP_DIV: \
  case MOE_MAP_MINIMUM: case MOE_MAP_MAXIMUM: case MOE_MAP_SQRT: case MOE_MAP_RSQRT: case MOE_MAP_EXP: \
  case MOE_MAP_LOG: case MOE_MAP_TANH: case MOE_MAP_ERF: case MOE_MAP_SIGMOID: case MOE_MAP_GELU: case MOE_MAP_SILU: \
  case MOE_MAP_GELU_BACKWARD: case MOE_MAP_SILU_BACKWARD
#define CPU_ANY_GENERAL_OP \
  MOE_MAP_EXPM1: case MOE_MAP_LOG1P: case MOE_MAP_SIN: case MOE_MAP_COS: case MOE_MAP_SOFTPLUS: case MOE_MAP_FLOOR: \
  case MOE_MAP_CEIL: case MOE_MAP_ROUND: case MOE_MAP_POW: case MOE_MAP_SIGN: case MOE_MAP_FLOOR_DIVIDE: \
  case MOE_MAP_REMAINDER: case MOE_MAP_EQ: case MOE_MAP_NE: case MOE_MAP_LT: case MOE_MAP_LE: case MOE_MAP_WHERE
// clang-format on

// One operand's part of a plane: element (r, c) is data[r * row_stride + c * step].
typedef struct {
  void *data;
  moe_dtype dtype;
  int64_t row_stride, step;
} cpu_map_operand;

// A piece of the last two dimensions. A constant is a float32 or an int64 with strides of 0.
typedef struct {
  moe_map_op op;
  int inputs;
  int64_t rows, columns;
  cpu_map_operand out, in[3];
} cpu_map_plane;

// Returns false if it divided an integer by zero.
typedef bool cpu_map_kernel(const cpu_map_plane *plane);

// Runs `kernel` over all the planes, on the pool. `cost` is one element's, as cpu_grain counts.
moe_result cpu_map_planes(moe_stream *stream, const moe_map_args *args, cpu_map_kernel *kernel, int64_t cost);

// Any operation on any types (map_general.c).
bool cpu_map_general(const cpu_map_plane *plane);
