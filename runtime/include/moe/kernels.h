// What each kernel computes, as the structure of its arguments. spec/backends/reference has a plain loop for each.
//
// Rules for every kernel:
// - The caller has checked shapes and types. Any size may be 0, and a pointer to no elements is still valid.
// - Pointers are device memory aligned to their element alone, unless a comment says host.
// - Arrays are row-major and contiguous unless they come with strides, which count elements and are never negative.
// - Outputs arrive holding garbage, and overlap no input unless a comment allows it.
// - bfloat16 is widened on load and rounded to nearest even on store; sums are float32. A kernel of several
//   matmuls may round what lies between them to bfloat16, as tensor cores need.
// - The same arguments give the same bits: the order of a sum depends on neither scheduling nor the thread count.
// - A bad id touches no memory. Its result is zeros, and the kernel raises a fault.
#pragma once
#include <stdint.h>

#include "moe/dtype.h"

// ---- Faults: errors that only the data can show.

typedef enum {
  MOE_FAULT_NONE,  // As a kernel's argument: skip bad ids in silence.
  MOE_FAULT_GATHER,
  MOE_FAULT_SCATTER,
  MOE_FAULT_INDEX_SELECT,
  MOE_FAULT_EMBEDDING,
  MOE_FAULT_ONE_HOT,
  MOE_FAULT_LABEL,
  MOE_FAULT_EXPERT,
  MOE_FAULT_TOKEN,
  MOE_FAULT_LOGITS,
  MOE_FAULT_DIVISION,
  MOE_FAULT_GRADIENT,
  MOE_FAULT_OFFSETS,
  MOE_FAULT_MAX_ROUTES,
} moe_fault_kind;

// A device keeps its first fault until the host takes it.
typedef struct {
  moe_fault_kind kind;
  int64_t id, limit;  // Where the kind has them: the id met, and the number of valid ones.
} moe_fault;

// ---- Elementwise

typedef enum {
  // out = a, between any two types. Float to integer truncates and saturates, with NaN as 0; integer to integer
  // wraps; anything to bool is a != 0.
  MOE_MAP_COPY,

  // Floats only.
  MOE_MAP_EXP,
  MOE_MAP_EXPM1,
  MOE_MAP_LOG,
  MOE_MAP_LOG1P,
  MOE_MAP_SQRT,
  MOE_MAP_RSQRT,
  MOE_MAP_SIN,
  MOE_MAP_COS,
  MOE_MAP_TANH,
  MOE_MAP_ERF,
  MOE_MAP_SIGMOID,
  MOE_MAP_SOFTPLUS,
  MOE_MAP_GELU,  // The exact form, with erf.
  MOE_MAP_SILU,
  MOE_MAP_FLOOR,
  MOE_MAP_CEIL,
  MOE_MAP_ROUND,  // Ties go to even.
  MOE_MAP_DIV,
  MOE_MAP_POW,
  MOE_MAP_GELU_BACKWARD,  // gelu'(a) * b
  MOE_MAP_SILU_BACKWARD,  // silu'(a) * b

  // Any type. Integers compute in 64 bits, wrap, and are stored as MOE_MAP_COPY stores them.
  MOE_MAP_NEG,
  MOE_MAP_ABS,
  MOE_MAP_SIGN,  // 0 for NaN.
  MOE_MAP_ADD,
  MOE_MAP_SUB,
  MOE_MAP_MUL,
  MOE_MAP_FLOOR_DIVIDE,  // floor(a / b). With integers, b = 0 gives 0 and MOE_FAULT_DIVISION.
  MOE_MAP_REMAINDER,     // Takes the sign of b. The same fault.
  MOE_MAP_MINIMUM,       // NaN if either is.
  MOE_MAP_MAXIMUM,

  // Any type in, bool out.
  MOE_MAP_EQ,
  MOE_MAP_NE,
  MOE_MAP_LT,
  MOE_MAP_LE,

  MOE_MAP_WHERE,  // c ? a : b, where c is bool.
} moe_map_op;

// A label for a switch over integers, as in `case MOE_ANY_FLOAT_OP:`.
// clang-format off
#define MOE_ANY_FLOAT_OP \
  MOE_MAP_EXP: case MOE_MAP_EXPM1: case MOE_MAP_LOG: case MOE_MAP_LOG1P: case MOE_MAP_SQRT: case MOE_MAP_RSQRT: \
  case MOE_MAP_SIN: case MOE_MAP_COS: case MOE_MAP_TANH: case MOE_MAP_ERF: case MOE_MAP_SIGMOID: \
  case MOE_MAP_SOFTPLUS: case MOE_MAP_GELU: case MOE_MAP_SILU: case MOE_MAP_FLOOR: case MOE_MAP_CEIL: \
  case MOE_MAP_ROUND: case MOE_MAP_DIV: case MOE_MAP_POW: case MOE_MAP_GELU_BACKWARD: case MOE_MAP_SILU_BACKWARD
// clang-format on

typedef struct {
  void *data;  // NULL: every element is `real` (float types, not rounded to bfloat16) or `integer` (the others).
  moe_dtype dtype;
  int64_t strides[MOE_MAX_DIMS];
  float real;
  int64_t integer;
} moe_operand;

// out = op(a, b, c), where in = {a, b, c}. a and b share a type, which is out's unless the op says otherwise.
// Dimensions that could be merged have been, and ndim >= 1. `out` may be an input itself, strides and all.
typedef struct {
  moe_map_op op;
  int inputs, ndim;
  int64_t shape[MOE_MAX_DIMS];
  moe_operand out, in[3];
} moe_map_args;

// ---- Along one dimension

// An array seen from one of its dimensions: [outer, size, inner].
typedef struct {
  int64_t outer, size, inner;
} moe_axis;

// out [outer, inner] = the sum along the axis. Floats are then multiplied by `scale`, and out_dtype is `dtype` or
// float32. Other types sum to int64.
typedef struct {
  moe_axis axis;
  moe_dtype dtype, out_dtype;
  const void *in;
  void *out;
  float scale;
} moe_sum_args;

// The largest or smallest value along the axis, and the first place that has it. NaN wins both ways. size >= 1.
typedef struct {
  moe_axis axis;
  moe_dtype dtype;
  bool largest;
  const void *in;
  void *values;      // [outer, inner]
  int64_t *indices;  // [outer, inner]
} moe_min_max_args;

// Inclusive running sums. dtype is a float type or int64.
typedef struct {
  moe_axis axis;
  moe_dtype dtype;
  const void *in;
  void *out;
} moe_cumsum_args;

// The first `keep` elements of each row in a stable sort. NaN is above every number; -0 equals 0. Any type.
typedef struct {
  int64_t rows, size, keep;
  moe_dtype dtype;
  bool descending;
  const void *in;    // [rows, size]
  void *values;      // [rows, keep]
  int64_t *indices;  // [rows, keep]
} moe_sort_args;

typedef enum { MOE_SOFTMAX, MOE_LOG_SOFTMAX, MOE_LOGSUMEXP } moe_softmax_kind;

// out is [rows, size], or [rows] for MOE_LOGSUMEXP. A row of -inf alone has logsumexp -inf and softmax NaN; a row
// with +inf has logsumexp +inf.
typedef struct {
  moe_softmax_kind kind;
  int64_t rows, size;
  moe_dtype dtype;
  const void *in;
  void *out;
} moe_softmax_args;

// For MOE_SOFTMAX and MOE_LOG_SOFTMAX. All three arrays are [rows, size].
typedef struct {
  moe_softmax_kind kind;
  int64_t rows, size;
  moe_dtype dtype;
  const void *out, *grad_out;
  void *grad_in;
} moe_softmax_backward_args;

// Moves elements of any type between table[o, id(o, j, i), i] and picked[o, j, i].
// gather writes `picked`. scatter changes `table` in place, as if j rose in a loop: sums are taken in that order or
// another fixed one, and without `add` the last j wins. With `add` the type is float32, int32 or int64.
typedef struct {
  moe_axis axis;  // The table's shape.
  int64_t count;  // picked is [outer, count, inner].
  moe_dtype dtype;
  void *table, *picked;
  const int64_t *ids;
  int64_t id_strides[3];  // {0, 1, 0} picks whole rows.
  bool add;
  moe_fault_kind fault;
} moe_index_args;

// ---- Dense layers

// Element (r, c) of matrix b is data[b * batch_stride + (transposed ? c * ld + r : r * ld + c)].
// ld >= max(1, the length of a stored row). batch_stride may be 0.
typedef struct {
  const void *data;
  int64_t batch_stride, ld;
  bool transposed;
} moe_matrix;

// out [batch, m, n] = a [batch, m, k] * b [batch, k, n] + bias [n] + out. out_dtype is `dtype` or float32.
typedef struct {
  int64_t batch, m, n, k;
  moe_dtype dtype, out_dtype;
  moe_matrix a, b;
  const void *bias;  // May be NULL. Has type `dtype`.
  void *out;
  bool accumulate;  // Whether the old `out` is added.
} moe_gemm_args;

// The same for one pair of matrices, where one of a, b and out is bfloat16 and the other two are float32. No float32
// operand is rounded for a float32 result, and the bfloat16 matrix, which may be large, is never copied as float32.
typedef struct {
  moe_gemm_args gemm;  // `batch` is 1 and `dtype` float32. There is a bias only if `a` is the bfloat16 one.
  moe_dtype a_dtype, b_dtype;
} moe_mixed_gemm_args;

// How weights are stored, apart from the type of the activations that they multiply. quantized_kernels.h lays out the
// quantized ones, which never get a gradient.
typedef enum {
  MOE_UNQUANTIZED,  // Each weight is one element of `dtype`. There are no scales.
  MOE_INT8,
  MOE_INT4,
  MOE_MXFP4,
  MOE_FP8,
  MOE_FP8_32,
} moe_weight_encoding;

typedef struct {
  moe_weight_encoding encoding;
  moe_dtype dtype;  // Of the biases too.
} moe_weight_format;

// LayerNorm, or RMSNorm when `mean` is NULL: out = (in - mean) * rstd * gain + bias. size >= 1.
typedef struct {
  int64_t rows, size;
  moe_dtype dtype;
  float eps;
  const void *in;           // [rows, size]
  const void *gain, *bias;  // [size]; either may be NULL.
  void *out;                // [rows, size]; forward only.
  float *mean, *rstd;       // [rows]; written forward, read backward.
} moe_norm_args;

typedef struct {
  moe_norm_args forward;  // Without `bias` and `out`.
  const void *grad_out;
  void *grad_in;
  float *grad_gain, *grad_bias;  // [size]; either may be NULL.
} moe_norm_backward_args;

// Element i is kept, and multiplied by 1 / (1 - rate), where moe_random_keeps(*key, i, rate). 0 <= rate < 1.
// A dropped element is exactly 0. There is no dropout when `key` is NULL.
typedef struct {
  const uint64_t *key;
  float rate;
} moe_dropout_mask;

// [batch, heads, positions, head_dim], with a stride of 1 along the last. attention_kernels.h has more of its users.
typedef struct {
  void *data;
  int64_t batch_stride, head_stride, position_stride;
} moe_heads;

// Turns pairs of each head's elements by an angle: (a, b) becomes (a cos - b sin, b cos + a sin). Elements from
// 2 * pairs on are copied.
typedef struct {
  int64_t batch, heads, positions, head_dim, pairs;
  moe_dtype dtype;
  moe_heads in, out;
  const float *cosines, *sines;  // [batch, positions, pairs]
  int64_t angle_batch_stride;    // Of those two: positions * pairs, or 0.
  bool interleaved;              // Pair j is elements 2j and 2j + 1. Otherwise it is j and j + pairs.
  bool inverse;                  // Turns the other way, which is also the gradient.
} moe_rotary_args;

// logsumexp = max + log_sum, where `max` is near the row's largest value. The parts stay apart, as adding them loses
// log_sum for a row that is far from 0.
typedef struct {
  float max, log_sum;
} moe_logsumexp_parts;

// losses[r] = logsumexp[r] - (1 - smoothing) * logits[r, label] - smoothing * mean(logits[r]); the last term is left
// out when smoothing is 0. A row labelled `ignored` has loss and gradient 0. So has one with a bad label, for which
// the forward kernel raises MOE_FAULT_LABEL. classes >= 1.
typedef struct {
  int64_t rows, classes;
  moe_dtype dtype;
  const void *logits;     // [rows, classes]
  const int64_t *labels;  // [rows]
  int64_t ignored;
  float smoothing;
  float *losses;                   // [rows]; forward only.
  moe_logsumexp_parts *logsumexp;  // [rows]; written forward, read backward.
} moe_cross_entropy_args;

typedef struct {
  moe_cross_entropy_args forward;
  const float *grad_losses;  // [rows]
  void *grad_logits;         // May be the logits.
} moe_cross_entropy_backward_args;

// ---- Random numbers (see moe/philox.h)

typedef enum {
  MOE_RANDOM_UNIFORM,  // shift + scale * moe_random_uniform. bfloat16 is truncated, so [0, 1) stays below 1.
  MOE_RANDOM_NORMAL,   // shift + scale * moe_random_normal
  MOE_RANDOM_INTEGER,  // moe_random_below(limit), as int64.
} moe_random_kind;

// out[i] is draw number first + i / run * run_stride + i % run, so a slice of a tensor gets the whole one's values.
typedef struct {
  moe_random_kind kind;
  moe_dtype dtype;
  const uint64_t *key;
  int64_t count, first, run, run_stride;  // run >= 1
  float shift, scale;
  int64_t limit;
  void *out;
} moe_random_args;

typedef struct {
  int64_t count;
  moe_dtype dtype;
  moe_dropout_mask mask;
  const void *in;
  void *out;
} moe_dropout_args;

// ---- The list. Each back end's declarations and table are made from it, so one that lacks a kernel does not link.

// Raised whenever a kernels header or backend.h changes a layout or a meaning.
enum { MOE_BACKEND_VERSION = 14 };

// X(name, arguments) for each kernel. The other NAME_kernels.h have the structures that are not above.
#define MOE_KERNELS(X) MOE_VECTOR_KERNELS(X) MOE_SCALAR_KERNELS(X)

// Those that a CPU computes with wide vectors.
#define MOE_VECTOR_KERNELS(X)                                  \
  X(map, moe_map_args)                                         \
  X(sum, moe_sum_args)                                         \
  X(sort, moe_sort_args)                                       \
  X(softmax, moe_softmax_args)                                 \
  X(softmax_backward, moe_softmax_backward_args)               \
  X(distinct, moe_distinct_args)                               \
  X(bag, moe_bag_args)                                         \
  X(bag_backward, moe_bag_backward_args)                       \
  X(move_rows, moe_move_rows_args)                             \
  X(gemm, moe_gemm_args)                                       \
  X(mixed_gemm, moe_mixed_gemm_args)                           \
  X(quantized_linear, moe_quantized_linear_args)               \
  X(dequantize, moe_dequantize_args)                           \
  X(norm, moe_norm_args)                                       \
  X(norm_backward, moe_norm_backward_args)                     \
  X(attention, moe_attention_args)                             \
  X(attention_backward, moe_attention_backward_args)           \
  X(rotary, moe_rotary_args)                                   \
  X(causal_conv, moe_causal_conv_args)                         \
  X(causal_conv_backward, moe_causal_conv_backward_args)       \
  X(delta_rule, moe_delta_rule_args)                           \
  X(delta_rule_backward, moe_delta_rule_backward_args)         \
  X(cross_entropy, moe_cross_entropy_args)                     \
  X(cross_entropy_backward, moe_cross_entropy_backward_args)   \
  X(random, moe_random_args)                                   \
  X(dropout, moe_dropout_args)                                 \
  X(experts, moe_experts_args)                                 \
  X(experts_backward, moe_experts_backward_args)               \
  X(dispatch, moe_dispatch_args)                               \
  X(combine, moe_combine_args)                                 \
  X(grouped_linear, moe_grouped_linear_args)                   \
  X(grouped_linear_backward, moe_grouped_linear_backward_args) \
  X(sum_squares, moe_sum_squares_args)                         \
  X(begin_step, moe_begin_step_args)                           \
  X(update, moe_update_args)

// Those that mostly compare and index.
#define MOE_SCALAR_KERNELS(X)                              \
  X(min_max, moe_min_max_args)                             \
  X(cumsum, moe_cumsum_args)                               \
  X(gather, moe_index_args)                                \
  X(scatter, moe_index_args)                               \
  X(bag_bounds, moe_bag_bounds_args)                       \
  X(check_finite, moe_check_finite_args)                   \
  X(softmax_topk, moe_softmax_topk_args)                   \
  X(softmax_topk_backward, moe_softmax_topk_backward_args) \
  X(sinkhorn, moe_sinkhorn_args)                           \
  X(plan, moe_plan_args)
