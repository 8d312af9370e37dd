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

// ---- Routing. A route is one choice of an expert by a token; a row is a route that was kept, in expert order.

// Raises `fault` if a value is NaN or infinite.
typedef struct {
  int64_t count;
  const float *values;
  moe_fault_kind fault;
} moe_check_finite_args;

// chosen = the places of each row's `keep` largest logits, as moe_sort_args ranks them, and weights = the row's softmax
// at those places; with `normalize`, the softmax of the chosen logits alone. 1 <= keep <= size < 2^31.
typedef struct {
  int64_t rows, size, keep;
  bool normalize;
  const float *logits;   // [rows, size]
  moe_fault_kind fault;  // Raised by the forward kernel if a logit is NaN or infinite.
  int64_t *chosen;       // [rows, keep]; written forward, read backward.
  float *weights;        // The same.
} moe_softmax_topk_args;

typedef struct {
  moe_softmax_topk_args forward;  // With `normalize`, without `logits`.
  const float *grad_weights;
  float *grad_logits;
} moe_softmax_topk_backward_args;

// From b = 1, repeats these two steps until a round changes b by `tolerance` or less on average:
//   a[s] = 1 / (max(*row_count, 1) * (eps + the sum over e of b[e] * weights[s, e]))
//   b[e] = 1 / (columns * (eps + the sum over s of a[s] * weights[s, e]))
typedef struct {
  int64_t rows, columns;   // columns >= 1
  const float *weights;    // [rows, columns]
  const float *row_count;  // The rows that are not all zeros.
  float tolerance;
  int max_rounds;
  float *column_factors;  // b
} moe_sinkhorn_args;

#define MOE_SINKHORN_EPS 1e-8f

// A stable sort of the routes by expert, in which each expert keeps the first `capacity` of its queue.
// Place p of the queue holds route queue[p]; without `queue`, route p % (routes / columns) * columns +
// p / (routes / columns), which is p itself for one column. Expert -1 is no route, and any other bad id is treated
// the same but raises MOE_FAULT_EXPERT. routes < 2^31 and 1 <= experts <= MOE_MAX_EXPERTS.
typedef struct {
  int64_t routes, experts, capacity, columns;
  const int64_t *chosen;  // [routes]
  const int64_t *queue;   // [routes], or NULL.
  int64_t *kept;          // [routes]: the expert, or -1.
  int64_t *slots;         // [routes]: the number of kept routes ahead in the expert's queue, or -1.
  int64_t *demand;        // [experts]: routes before dropping.
  int64_t *counts;        // [experts]: routes kept.
  int32_t *offsets;       // [experts + 1]: expert e has rows offsets[e] to offsets[e + 1] - 1.
  int32_t *row_of_route;  // [routes]: -1 if dropped.
  int32_t *route_of_row;  // [routes]: only the first offsets[experts] are written.
} moe_plan_args;

enum { MOE_MAX_EXPERTS = 65536, MOE_MAX_PROJECTIONS = 3 };

// A finished plan. With `token_of_route` NULL, token t has routes t * top_k to t * top_k + top_k - 1. Otherwise it
// has routes token_routes[token_offsets[t]] to token_routes[token_offsets[t + 1] - 1].
typedef struct {
  int64_t tokens, experts, routes, top_k;
  int64_t max_rows;  // The host's bound on offsets[experts].
  int64_t capacity;  // Its bound on one expert's rows: `routes` if there is no other.
  const int32_t *offsets, *row_of_route, *route_of_row;
  const int32_t *token_of_route, *token_offsets, *token_routes;
  const float *weights;  // [routes]; a dropped route's may hold anything.
} moe_routes;

typedef enum {
  MOE_IDENTITY,
  MOE_RELU,
  MOE_GELU,
  MOE_SILU,
  MOE_RELU2,      // relu(x)^2
  MOE_GELU_TANH,  // x * sigmoid(MOE_GELU_TANH_SCALE * (x + MOE_GELU_TANH_CUBIC * x^3)), the usual approximation.
} moe_activation;

#define MOE_GELU_TANH_SCALE 1.5957691216f  // sqrt(8 / pi)
#define MOE_GELU_TANH_CUBIC 0.044715f

// The clamped SwiGLU of gpt-oss, for two projections. A limit of 0 is no clamping. Otherwise
//   h = activation(alpha * min(p[0], limit)) / alpha * (clamp(p[1], -limit, limit) + 1)
// A value at the limit still gets its gradient.
typedef struct {
  float limit, alpha;
} moe_clamping;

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

// One linear map for each expert e: weight + e * weight_stride is [out, in] and bias + e * bias_stride is [out].
// As a gradient it is float32, and a NULL pointer means that that part is not wanted.
typedef struct {
  void *weight, *bias;                 // `bias` may be NULL.
  int64_t weight_stride, bias_stride;  // In elements of the format's `dtype`, even for quantized weights.
  // 0, unless the weights are behind an expert cache. A kernel then asks the stream's `next_experts` for them, which
  // alone reads these two. `weight` is NULL on any device but a host.
  int64_t cache_entry, cache_offset;
} moe_projection;

// For a row of token t and expert e, with p[f] = up[f](x[t]):
//   h = hidden_dropout(activation(p[0]) * p[1] * ...)         over the first `projections`
//   y[t] = the sum over t's kept routes, in their order, of weight * output_dropout(down(h))
// A gated expert has its gate projection first, then its up. A dropout index is (t * experts + e) * width + column.
typedef struct {
  moe_routes routes;
  int64_t d_model, d_ff;  // Both >= 1.
  moe_dtype dtype;        // Of x, y and what lies between them.
  moe_weight_format weight_format;
  moe_activation activation;
  moe_clamping clamping;
  int projections;                         // How many of `up` there are.
  moe_projection up[MOE_MAX_PROJECTIONS];  // [d_ff, d_model]
  moe_projection down;                     // [d_model, d_ff]
  moe_dropout_mask hidden_dropout, output_dropout;
  const void *x;  // [tokens, d_model]
  void *y;        // [tokens, d_model]; forward only.
  // Room for p, max_rows * projections * d_ff elements in a layout of the back end's choice: written forward, read
  // backward. NULL when no backward will follow.
  void *preactivation;
} moe_experts_args;

// Every gradient may be NULL. An idle expert's are zeros, or unchanged under `accumulate`.
typedef struct {
  moe_experts_args forward;
  const void *grad_y;
  void *grad_x;
  float *grad_weights;  // [routes], 0 for a dropped route.
  moe_projection grad_up[MOE_MAX_PROJECTIONS], grad_down;
  bool accumulate;  // Whether grad_up and grad_down are added to.
} moe_experts_backward_args;

// Whether the gradient of down's weights is the only one wanted. It takes no matmul but its own.
static inline bool moe_wants_only_down(const moe_experts_backward_args *args) {
  for (int f = 0; f < args->forward.projections; f++)
    if (args->grad_up[f].weight || args->grad_up[f].bias) return false;
  return args->grad_down.weight && !args->grad_x && !args->grad_weights;
}

// The experts' steps one by one. `rows` is [max_rows, width], in the plan's order. Where a kernel writes such a matrix,
// the rows from offsets[experts] on become zeros, and where it reads one they may hold anything.

// rows[r] = tokens[the token of r], times its routing weight if `weighted`.
typedef struct {
  moe_routes routes;
  int64_t width;  // >= 1
  moe_dtype dtype;
  bool weighted;
  const void *tokens;
  void *rows;  // May be NULL.
  // Both NULL, or dots[route] = that token . other_rows[r], and 0 for a dropped route. It is the routing weights'
  // gradient in the backward pass of `combine`.
  const void *other_rows;
  float *dots;
} moe_dispatch_args;

// tokens[t] = the sum over t's kept routes, in their order, of its row, times its routing weight if `weighted`.
typedef struct {
  moe_routes routes;
  int64_t width;  // >= 1
  moe_dtype dtype;
  bool weighted;
  const void *rows;
  void *tokens;
} moe_combine_args;

// out[r] = projection(in[r]), with the matrix of r's expert. The routing weights are not read.
typedef struct {
  moe_routes routes;
  int64_t inputs, outputs;  // Both >= 1.
  moe_dtype dtype;
  moe_weight_format weight_format;
  moe_projection projection;  // [outputs, inputs]
  const void *in;
  void *out;  // Forward only.
} moe_grouped_linear_args;

// Every gradient may be NULL. An idle expert's are zeros, or unchanged under `accumulate`.
typedef struct {
  moe_grouped_linear_args forward;
  const void *grad_out;
  void *grad_in;
  moe_projection grad_projection;
  bool accumulate;  // Whether grad_projection is added to.
} moe_grouped_linear_backward_args;

// ---- Optimizers

// One parameter. Gradient element i belongs to element i, or with `rows` to rows[i / width] * width + i % width.
// No row is listed twice, and row -1 is padding whose gradient is 0.
typedef struct {
  int64_t count;  // Elements of the gradient.
  const float *grad;
  const int64_t *rows;
  int64_t width;
  float *master;                // The parameter, or its float32 copy.
  uint16_t *rounded;            // NULL, or the bfloat16 parameter, which gets the new master.
  float *exp_avg, *exp_avg_sq;  // The moments, or SGD's momentum and Adagrad's sum. NULL where the rule has none.
} moe_update_item;

// *out = the sum of the squares of all the gradients. Only `count` and `grad` are read.
typedef struct {
  const moe_update_item *items;  // Host memory, valid during the call.
  int64_t item_count;
  float *out;
} moe_sum_squares_args;

// Decides a step: *norm = sqrt(*sum_squares). If the device holds a fault or the norm is not finite, *scale = -1 and
// ++*skipped, and the latter raises `fault`. Otherwise ++*step and *scale = min(1, max_norm / (*norm + 1e-6)).
typedef struct {
  const float *sum_squares;
  float max_norm;  // May be infinite.
  moe_fault_kind fault;
  float *norm, *scale;
  int64_t *step, *skipped;
} moe_begin_step_args;

// With g = *scale * grad, w = master, m = exp_avg, v = exp_avg_sq and t = *step:
typedef enum {
  // g += decay * w. With momentum: m = beta1 * m + g, and g = nesterov ? g + beta1 * m : m.
  // w -= lr * g.
  MOE_SGD,
  // m = beta1 * m + (1 - beta1) * g; v = beta2 * v + (1 - beta2) * g^2;
  // w = w * (1 - lr * decay) - lr * m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps).
  MOE_ADAMW,
  // g += decay * w; v += g^2; w -= lr * g / (sqrt(v) + eps).
  MOE_ADAGRAD,
} moe_update_rule;

typedef struct {
  moe_update_rule rule;
  double beta1, beta2;  // Doubles, as 1 - beta2 loses digits in float.
  float eps, decay;
  bool nesterov;
} moe_update_settings;

// Changes nothing when *scale is negative.
typedef struct {
  const moe_update_item *items;  // Host memory, valid during the call.
  int64_t item_count;
  moe_update_settings settings;
  const float *lr, *scale;
  const int64_t *step;
} moe_update_group;

typedef struct {
  const moe_update_group *groups;  // Host memory, valid during the call.
  int group_count;
} moe_update_args;

// ---- The list. Each back end's declarations and table are made from it, so one that lacks a kernel does not link.

// Raised whenever this file or backend.h changes a layout or a meaning.
enum { MOE_BACKEND_VERSION = 14 };

// X(name, arguments) for each kernel. The other NAME_kernels.h have some of the structures.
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
