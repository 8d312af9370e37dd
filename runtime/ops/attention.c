// Scaled dot-product attention.
#include <float.h>
#include <math.h>
#include <string.h>

#include "ops/internal.h"

// What a node saves. The first INPUTS of them get gradients.
enum { Q, K, V, SINKS, OUT, LOGSUMEXP, LOGSUMEXP_ERROR, MASK, KEY_STARTS, KEY_ENDS, DROPOUT_KEY, SAVED, INPUTS = OUT };

moe_heads moe_heads_of(moe_tensor *x) {
  if (!moe_failed() && x->strides[3] != 1 && moe_last_size(x) != 1) x = moe_copy_as(x, x->dtype);
  return moe_failed() ? (moe_heads){0} : (moe_heads){moe_data(x), x->strides[0], x->strides[1], x->strides[2]};
}

static moe_tensor *empty_heads(const moe_tensor *like, int64_t head_dim) {
  const int64_t *size = like->shape.size;
  return moe_transpose(moe_empty(MOE_SHAPE(size[0], size[2], size[1], head_dim), like->dtype, like->device), 1, 2);
}

moe_tensor *moe_empty_heads(const moe_tensor *like) {
  return moe_failed() ? NULL : empty_heads(like, moe_last_size(like));
}

static moe_attention_args attention_args(moe_tensor *const t[SAVED], moe_attention_options options) {
  if (moe_failed()) return (moe_attention_args){0};
  moe_attention_args args = {
      .batch = t[Q]->shape.size[0],
      .heads = t[Q]->shape.size[1],
      .kv_heads = t[K]->shape.size[1],
      .queries = t[Q]->shape.size[2],
      .keys = t[K]->shape.size[2],
      .head_dim = t[Q]->shape.size[3],
      .value_dim = t[V]->shape.size[3],
      .dtype = t[Q]->dtype,
      .q = moe_heads_of(t[Q]),
      .k = moe_heads_of(t[K]),
      .v = moe_heads_of(t[V]),
      .out = moe_heads_of(t[OUT]),
      .logsumexp = moe_data(t[LOGSUMEXP]),
      .logsumexp_error = moe_data(t[LOGSUMEXP_ERROR]),
      .scale = options.scale,
      .causal = options.causal,
      .window = options.sliding_window < t[K]->shape.size[2] ? options.sliding_window : 0,
      .key_starts = moe_data(t[KEY_STARTS]),
      .key_ends = moe_data(t[KEY_ENDS]),
      .mask = moe_data(t[MASK]),
      .sinks = moe_data(moe_plain(t[SINKS], MOE_FLOAT32)),
      .dropout = moe_mask_of(t[DROPOUT_KEY], options.dropout),
  };
  if (t[MASK]) {
    args.mask_dtype = t[MASK]->dtype;
    memcpy(args.mask_strides, t[MASK]->strides, sizeof args.mask_strides);
  }
  return args;
}

// A sink is a score whose value is zeros, so its gradient is -probability * delta, summed over the batch and the
// queries.
static moe_tensor *sinks_gradient(moe_tensor *sinks, moe_tensor *logsumexp, moe_tensor *deltas) {
  logsumexp = moe_binary(MOE_MAP_MAXIMUM, logsumexp, moe_number(-FLT_MAX));  // Or a sink of -inf could give NaN.
  moe_tensor *probabilities = moe_unary(MOE_MAP_EXP, moe_sub(moe_unsqueeze(sinks, 1), logsumexp));
  return moe_unary(MOE_MAP_NEG, moe_sum(moe_mul(probabilities, deltas), 1u << 0 | 1u << 2, false));
}

static void attention_backward(moe_node *node, moe_tensor *grad) {
  moe_tensor *t[SAVED];
  for (int i = 0; i < SAVED; i++) t[i] = moe_saved(node, i);
  moe_tensor *grads[] = {moe_empty_heads(t[Q]), moe_empty_heads(t[K]), moe_empty_heads(t[V])};
  moe_tensor *deltas = moe_wants(node, SINKS) ? moe_empty_like(t[LOGSUMEXP]) : NULL;
  moe_attention_backward_args args = {
      .forward = attention_args(t, *(const moe_attention_options *)moe_remembered(node)),
      .grad_out = moe_heads_of(grad),
      .grad_q = moe_heads_of(grads[Q]),
      .grad_k = moe_heads_of(grads[K]),
      .grad_v = moe_heads_of(grads[V]),
      .deltas = moe_data(deltas),
  };
  if (!MOE_LAUNCH_OVER(moe_count(grad) ? grad : grads[K], attention_backward, args)) return;
  for (int i = Q; i <= V; i++) moe_send(node, i, grads[i]);
  if (deltas) moe_send(node, SINKS, sinks_gradient(t[SINKS], t[LOGSUMEXP], deltas));
}

static bool check_heads(moe_tensor *q, moe_tensor *k, moe_tensor *v) {
  if (!moe_check_float(q, "q") || !moe_check_dtype(k, q->dtype, "k") || !moe_check_dtype(v, q->dtype, "v") ||
      !MOE_CHECK(q->shape.ndim == 4 && k->shape.ndim == 4 && v->shape.ndim == 4,
                 "q, k and v must be [batch, heads, positions, head_dim], not %s, %s and %s", moe_shape_text(q->shape),
                 moe_shape_text(k->shape), moe_shape_text(v->shape)))
    return false;
  const int64_t *queries = q->shape.size, *keys = k->shape.size;
  return moe_check_shape_is(k, MOE_SHAPE(queries[0], keys[1], keys[2], queries[3]), "k") &&
         moe_check_shape_is(v, moe_shape_with(k->shape, 3, moe_last_size(v)), "v") &&
         MOE_CHECK(keys[1] > 0 && queries[1] > 0 && queries[1] % keys[1] == 0,
                   "%lld query heads cannot share %lld key heads evenly", (long long)queries[1], (long long)keys[1]);
}

static bool check_head_dim(const moe_tensor *x, const char *what, bool needs_gradient) {
  long long head_dim = moe_last_size(x);
  return MOE_CHECK(head_dim >= 1 && head_dim <= MOE_MAX_HEAD_DIM, "the head_dim of %s is %lld; allowed are 1 to %d",
                   what, head_dim, MOE_MAX_HEAD_DIM) &&
         MOE_CHECK(!needs_gradient || head_dim <= MOE_MAX_BACKWARD_HEAD_DIM,
                   "the head_dim of %s is %lld, and above %d there is no gradient; call under no_grad", what, head_dim,
                   MOE_MAX_BACKWARD_HEAD_DIM);
}

static bool check_options(moe_attention_options options, int64_t heads) {
  return MOE_CHECK(options.sliding_window >= 0, "sliding_window is %lld, which is negative",
                   (long long)options.sliding_window) &&
         MOE_CHECK(options.causal || !options.sliding_window, "sliding_window needs causal") &&
         MOE_CHECK(!options.key_starts == !options.key_ends, "key_starts and key_ends go together") &&
         moe_check_float(options.sinks, "the sinks") &&
         moe_check_shape_is(options.sinks, MOE_SHAPE(heads), "the sinks");
}

static moe_tensor *broadcast_bounds(moe_tensor *bounds, const moe_tensor *q, const char *what) {
  if (!bounds || !moe_check_integer(bounds, what)) return NULL;
  bounds = moe_expand(bounds, MOE_SHAPE(q->shape.size[0], q->shape.size[2]));
  moe_blame(what);
  return moe_plain(bounds, MOE_INT32);
}

static moe_tensor *broadcast_mask(moe_tensor *mask, moe_shape scores) {
  if (!mask ||
      !MOE_CHECK(mask->dtype == MOE_BOOL || moe_dtype_is_float(mask->dtype),
                 "the mask must be bool (true: may attend) or float (added to the scores), not %s",
                 moe_dtype_name(mask->dtype)) ||
      !MOE_CHECK(!mask->requires_grad || !moe_grad_enabled(), "the mask gets no gradient; detach it"))
    return NULL;
  mask = moe_expand(moe_dtype_is_float(mask->dtype) ? moe_to_dtype(mask, MOE_FLOAT32) : mask, scores);
  moe_blame("the mask");
  return mask;
}

moe_tensor *moe_attention(moe_tensor *q, moe_tensor *k, moe_tensor *v, moe_attention_options options) {
  if (!check_heads(q, k, v) || !check_options(options, q->shape.size[1]) ||
      !moe_check_same_device(MOE_LIST(q, k, v, options.mask, options.key_starts, options.key_ends, options.sinks)))
    return NULL;
  moe_tensor *t[SAVED] = {q, k, v, options.sinks};
  bool needs_gradient = false;
  for (int i = 0; i < INPUTS; i++) needs_gradient |= moe_grad_enabled() && t[i] && t[i]->requires_grad;
  if (!check_head_dim(q, "q", needs_gradient) || !check_head_dim(v, "v", needs_gradient)) return NULL;

  if (isnan(options.scale)) options.scale = 1 / sqrtf((float)moe_last_size(q));
  t[MASK] = broadcast_mask(options.mask, moe_shape_with(q->shape, 3, k->shape.size[2]));
  t[KEY_STARTS] = broadcast_bounds(options.key_starts, q, "key_starts");
  t[KEY_ENDS] = broadcast_bounds(options.key_ends, q, "key_ends");
  t[DROPOUT_KEY] = moe_dropout_key(options.dropout, q->device);
  t[OUT] = empty_heads(q, moe_last_size(v));
  t[LOGSUMEXP] = moe_empty(moe_shape_without(q->shape, 3), MOE_FLOAT32, q->device);
  t[LOGSUMEXP_ERROR] = moe_empty_like(t[LOGSUMEXP]);
  moe_attention_args args = attention_args(t, options);
  if (!MOE_LAUNCH_OVER(q, attention, args)) return NULL;
  moe_node *node = moe_record("attention", attention_backward, t[OUT], t, INPUTS);
  moe_save(node, t, SAVED);
  moe_remember(node, &options, sizeof options);
  return t[OUT];
}

static moe_tensor *call_attention(const moe_argument *a) {
  moe_attention_options options = {
      .mask = a[3].tensor,
      .causal = a[4].flag,
      .scale = (float)a[5].number,
      .dropout = a[6].number,
      .sliding_window = a[7].integer,
      .key_starts = a[8].tensor,
      .key_ends = a[9].tensor,
      .sinks = a[10].tensor,
  };
  return moe_attention(a[0].tensor, a[1].tensor, a[2].tensor, options);
}
MOE_REGISTER(attention, MOE_ARG_TENSOR, MOE_ARG_TENSOR, MOE_ARG_TENSOR, MOE_ARG_OPTIONAL_TENSOR, MOE_ARG_FLAG,
             MOE_ARG_OPTIONAL_NUMBER, MOE_ARG_NUMBER, MOE_ARG_OPTIONAL_INTEGER, MOE_ARG_OPTIONAL_TENSOR,
             MOE_ARG_OPTIONAL_TENSOR, MOE_ARG_OPTIONAL_TENSOR)
