// Operations on tensors. Each checks its arguments, runs kernels and records its gradient. Names and meanings are
// PyTorch's. Index tensors may have any integer type.
#pragma once
#include "moe/kernels.h"
#include "moe/tensor.h"

// ---- Making and copying (copy.c)

bool moe_check_fits(double value, moe_dtype dtype);  // Integer types refuse what they cannot hold.
moe_tensor *moe_full(moe_shape shape, moe_tensor *number, moe_dtype dtype, moe_device *device);
moe_tensor *moe_zeros(moe_shape shape, moe_dtype dtype, moe_device *device);
moe_tensor *moe_arange(int64_t count, moe_device *device);  // int64
moe_tensor *moe_clone(moe_tensor *x);

// These three return `x` itself if it is already as asked.
moe_tensor *moe_contiguous(moe_tensor *x);
moe_tensor *moe_to_dtype(moe_tensor *x, moe_dtype dtype);
moe_tensor *moe_to_device(moe_tensor *x, moe_device *device);

// In place, and outside the tape: to = from, and to = op(to, from). `from` is broadcast and converted.
moe_tensor *moe_copy(moe_tensor *to, moe_tensor *from);
moe_tensor *moe_update(moe_map_op op, moe_tensor *to, moe_tensor *from);

// ---- Views (view.c) and joins (join.c)

moe_tensor *moe_reshape(moe_tensor *x, moe_shape shape);  // One size may be -1. Copies if it must.
moe_tensor *moe_view(moe_tensor *x, moe_shape shape);     // Fails instead.
moe_tensor *moe_expand(moe_tensor *x, moe_shape shape);   // -1 keeps a size.
moe_tensor *moe_permute(moe_tensor *x, const int *order);
moe_tensor *moe_transpose(moe_tensor *x, int a, int b);
moe_tensor *moe_narrow(moe_tensor *x, int dim, int64_t first, int64_t length);
moe_tensor *moe_select(moe_tensor *x, int dim, int64_t position);
moe_tensor *moe_unsqueeze(moe_tensor *x, int dim);

moe_tensor *moe_cat(moe_tensor *const *parts, int count, int dim);
moe_tensor **moe_split(moe_tensor *x, const int64_t *lengths, int count, int dim);

// ---- Elementwise, with broadcasting and type promotion (elementwise.c). Operands may be numbers.

moe_tensor *moe_unary(moe_map_op op, moe_tensor *x);
moe_tensor *moe_binary(moe_map_op op, moe_tensor *a, moe_tensor *b);
moe_tensor *moe_where(moe_tensor *condition, moe_tensor *a, moe_tensor *b);
moe_tensor *moe_relu(moe_tensor *x);

static inline moe_tensor *moe_add(moe_tensor *a, moe_tensor *b) { return moe_binary(MOE_MAP_ADD, a, b); }
static inline moe_tensor *moe_sub(moe_tensor *a, moe_tensor *b) { return moe_binary(MOE_MAP_SUB, a, b); }
static inline moe_tensor *moe_mul(moe_tensor *a, moe_tensor *b) { return moe_binary(MOE_MAP_MUL, a, b); }
static inline moe_tensor *moe_div(moe_tensor *a, moe_tensor *b) { return moe_binary(MOE_MAP_DIV, a, b); }

// ---- Along dimensions (reduce.c, softmax.c, sort.c). In `dims`, bit d stands for dimension d.

typedef struct {
  moe_tensor *values, *indices;
} moe_selection;

#define MOE_ALL_DIMS (~0u)

moe_tensor *moe_sum(moe_tensor *x, unsigned dims, bool keepdim);
moe_tensor *moe_mean(moe_tensor *x, unsigned dims, bool keepdim);
moe_tensor *moe_cumsum(moe_tensor *x, int dim);
moe_tensor *moe_softmax(moe_softmax_kind kind, moe_tensor *x, int dim);  // MOE_LOGSUMEXP keeps `dim`, as size 1.

// Ties go to the lower index, and NaN counts as the largest value. moe_extreme keeps `dim`, and NaN wins both ways.
moe_selection moe_extreme(moe_tensor *x, int dim, bool largest);
moe_selection moe_topk(moe_tensor *x, int64_t k, int dim, bool largest);

// ---- Indexing (index.c)

moe_tensor *moe_gather(moe_tensor *x, int dim, moe_tensor *index);
moe_tensor *moe_scatter(moe_tensor *x, int dim, moe_tensor *index, moe_tensor *source, bool add);
moe_tensor *moe_index_select(moe_tensor *x, int dim, moe_tensor *index);
moe_tensor *moe_index_add(moe_tensor *x, int dim, moe_tensor *index, moe_tensor *source);
moe_tensor *moe_index_copy(moe_tensor *to, int dim, moe_tensor *index, moe_tensor *source);  // In place.
moe_tensor *moe_embedding(moe_tensor *ids, moe_tensor *table, bool sparse);  // sparse: the gradient is a list of rows.
moe_tensor *moe_one_hot(moe_tensor *ids, int64_t classes);
moe_tensor *moe_count_ids(moe_tensor *ids, int64_t limit);  // [limit]; skips ids outside that range.
moe_tensor *moe_nonzero(moe_tensor *x);                     // Waits for the device, to learn its own size.

// ---- Layers (matmul.c, norm.c, attention.c, rotary.c, loss.c, linear_cross_entropy.c). Gains, biases and masks
// may be NULL.

moe_tensor *moe_matmul(moe_tensor *a, moe_tensor *b);
moe_tensor *moe_linear(moe_tensor *x, moe_tensor *weight, moe_tensor *bias);

// Over the last dimension.
moe_tensor *moe_layer_norm(moe_tensor *x, moe_tensor *gain, moe_tensor *bias, float eps);
moe_tensor *moe_rms_norm(moe_tensor *x, moe_tensor *gain, float eps);

typedef struct {
  moe_tensor *mask;
  bool causal;
  float scale;  // NaN means 1 / sqrt(head_dim).
  double dropout;
  int64_t sliding_window;  // 0 for none. Needs `causal`.
  // Both NULL, or integers that broadcast to [batch, queries]. They stay on the device, so their values are not
  // checked: the caller keeps them in [0, keys], and from falling along the queries.
  moe_tensor *key_starts, *key_ends;
  moe_tensor *sinks;  // [heads], of either float type.
} moe_attention_options;

// q is [batch, heads, queries, head_dim], k is [batch, kv_heads, keys, head_dim], and v is as k but for its last size,
// which the result takes. See moe_attention_args.
moe_tensor *moe_attention(moe_tensor *q, moe_tensor *k, moe_tensor *v, moe_attention_options options);

// x is [batch, heads, positions, head_dim], and the other two are [positions, pairs] or [batch or 1, positions,
// pairs], with at most head_dim / 2 pairs. See moe_rotary_args.
moe_tensor *moe_rotary(moe_tensor *x, moe_tensor *cosines, moe_tensor *sines);
moe_tensor *moe_rotary_interleaved(moe_tensor *x, moe_tensor *cosines, moe_tensor *sines);

// The float32 loss of each label, for logits [..., classes] and labels [...].
moe_tensor *moe_cross_entropy(moe_tensor *logits, moe_tensor *labels, float smoothing, int64_t ignored);

typedef struct {
  float label_smoothing;
  int64_t ignore_index;
  bool sum;  // Gives the sum of the losses. Their gradients are then made at once, which saves a matmul in backward.
} moe_linear_cross_entropy_options;

// moe_cross_entropy of moe_linear, which holds the logits of only a chunk of the tokens at a time.
moe_tensor *moe_linear_cross_entropy(moe_tensor *x, moe_tensor *weight, moe_tensor *bias, moe_tensor *labels,
                                     moe_linear_cross_entropy_options options);

// ---- Layers that carry a state along a sequence (causal_conv.c, delta_rule.c). The tensors among the options may be
// NULL. `state` is not changed, and `starts` is bool [batch, positions]. See recurrent_kernels.h.

typedef struct {
  moe_tensor *output, *state;
} moe_output_and_state;

typedef struct {
  moe_tensor *bias, *state, *starts;
  bool silu;
} moe_causal_conv_options;

// x is [batch, positions, channels], and the weight [channels, width]. Neither state has a gradient.
moe_output_and_state moe_causal_conv1d(moe_tensor *x, moe_tensor *weight, moe_causal_conv_options options);

typedef struct {
  moe_tensor *state, *starts;
  float scale;  // NaN means 1 / sqrt(key_dim).
  bool normalize;
} moe_delta_rule_options;

// q and k are [batch, positions, key_heads, key_dim], and v is [batch, positions, heads, value_dim]. g and beta are
// [batch, positions, heads], of either float type.
moe_output_and_state moe_gated_delta_rule(moe_tensor *q, moe_tensor *k, moe_tensor *v, moe_tensor *g, moe_tensor *beta,
                                          moe_delta_rule_options options);
