// The gated delta rule.
#include <math.h>

#include "moe/recurrent_kernels.h"
#include "ops/internal.h"

// What a node saves. The first INPUTS of them get gradients.
enum { Q, K, V, G, BETA, STATE, STARTS, SAVED, INPUTS = STARTS };

static moe_heads heads_of(const moe_tensor *x) { return moe_heads_of(moe_transpose(moe_detach(x), 1, 2)); }

static moe_delta_rule_args delta_rule_args(moe_tensor *const t[SAVED], moe_delta_rule_options options) {
  if (moe_failed()) return (moe_delta_rule_args){0};
  return (moe_delta_rule_args){
      .batch = t[Q]->shape.size[0],
      .positions = t[Q]->shape.size[1],
      .key_heads = t[Q]->shape.size[2],
      .heads = t[V]->shape.size[2],
      .key_dim = moe_last_size(t[Q]),
      .value_dim = moe_last_size(t[V]),
      .dtype = t[Q]->dtype,
      .beta_dtype = t[BETA]->dtype,
      .q = heads_of(t[Q]),
      .k = heads_of(t[K]),
      .v = heads_of(t[V]),
      .g = moe_data(moe_plain(t[G], MOE_FLOAT32)),
      .beta = moe_data(moe_packed(t[BETA])),
      .starts = moe_data(moe_plain(t[STARTS], MOE_BOOL)),
      .scale = options.scale,
      .normalize = options.normalize,
      .state = moe_data(moe_plain(t[STATE], MOE_FLOAT32)),
  };
}

static void delta_rule_backward(moe_node *node, moe_tensor *grad) {
  moe_tensor *t[SAVED], *grad_final_state = moe_result_grad(node, 1);
  for (int i = 0; i < SAVED; i++) t[i] = moe_saved(node, i);
  if (moe_failed()) return;
  moe_tensor *grads[INPUTS] = {moe_empty_like(t[Q]), moe_empty_like(t[K]), moe_empty_like(t[V])};
  for (int i = G; i <= BETA; i++) grads[i] = moe_empty(t[i]->shape, MOE_FLOAT32, t[i]->device);
  grads[STATE] = moe_empty_like(grad_final_state);
  moe_delta_rule_backward_args args = {
      .forward = delta_rule_args(t, *(const moe_delta_rule_options *)moe_remembered(node)),
      .grad_out = moe_data(moe_packed(grad)),
      .grad_final_state = moe_data(moe_packed(grad_final_state)),
      .grad_q = moe_data(grads[Q]),
      .grad_k = moe_data(grads[K]),
      .grad_v = moe_data(grads[V]),
      .grad_g = moe_data(grads[G]),
      .grad_beta = moe_data(grads[BETA]),
      .grad_state = moe_data(grads[STATE]),
  };
  if (!MOE_LAUNCH_OVER(grads[STATE], delta_rule_backward, args)) return;
  for (int i = 0; i < INPUTS; i++) moe_send(node, i, grads[i]);
}

static bool check_head_dim(const moe_tensor *x, const char *what, int limit) {
  return MOE_CHECK(moe_last_size(x) >= 1 && moe_last_size(x) <= limit, "%s is %lld; allowed are 1 to %d", what,
                   (long long)moe_last_size(x), limit);
}

static bool check_heads(const moe_tensor *q, const moe_tensor *k, const moe_tensor *v) {
  if (!moe_check_float(q, "q") || !moe_check_dtype(k, q->dtype, "k") || !moe_check_dtype(v, q->dtype, "v") ||
      !MOE_CHECK(q->shape.ndim == 4 && v->shape.ndim == 4,
                 "q and v must be [batch, positions, heads, head_dim], not %s and %s", moe_shape_text(q->shape),
                 moe_shape_text(v->shape)))
    return false;
  const int64_t *keys = q->shape.size, *values = v->shape.size;
  return moe_check_shape_is(k, q->shape, "k") &&
         moe_check_shape_is(v, MOE_SHAPE(keys[0], keys[1], values[2], values[3]), "v") &&
         MOE_CHECK(keys[2] > 0 && values[2] > 0 && values[2] % keys[2] == 0,
                   "%lld value heads cannot share %lld key heads evenly", (long long)values[2], (long long)keys[2]) &&
         check_head_dim(q, "key_dim", MOE_MAX_DELTA_KEY_DIM) && check_head_dim(v, "value_dim", MOE_MAX_DELTA_VALUE_DIM);
}

static bool check_gate(const moe_tensor *gate, const moe_tensor *v, const char *what) {
  return moe_check_float(gate, what) && moe_check_shape_is(gate, moe_shape_without(v->shape, 3), what);
}

static bool check_options(const moe_tensor *v, moe_shape state, moe_delta_rule_options o) {
  return moe_check_dtype(o.state, MOE_FLOAT32, "the state") && moe_check_shape_is(o.state, state, "the state") &&
         moe_check_dtype(o.starts, MOE_BOOL, "starts") &&
         moe_check_shape_is(o.starts, MOE_SHAPE(v->shape.size[0], v->shape.size[1]), "starts");
}

moe_output_and_state moe_gated_delta_rule(moe_tensor *q, moe_tensor *k, moe_tensor *v, moe_tensor *g, moe_tensor *beta,
                                          moe_delta_rule_options options) {
  const moe_output_and_state none = {0};
  if (!check_heads(q, k, v) || !check_gate(g, v, "g") || !check_gate(beta, v, "beta")) return none;
  moe_tensor *t[SAVED] = {q, k, v, g, beta, options.state, options.starts};
  const moe_shape state_shape = MOE_SHAPE(v->shape.size[0], v->shape.size[2], moe_last_size(q), moe_last_size(v));
  if (!check_options(v, state_shape, options) || !moe_check_same_device(t, SAVED)) return none;

  if (isnan(options.scale)) options.scale = 1 / sqrtf((float)moe_last_size(q));
  moe_tensor *out = moe_empty_like(v), *state = moe_empty(state_shape, MOE_FLOAT32, v->device);
  moe_delta_rule_args args = delta_rule_args(t, options);
  args.out = moe_data(out);
  args.final_state = moe_data(state);
  if (!MOE_LAUNCH_OVER(state, delta_rule, args)) return none;
  moe_node *node = moe_record_many("gated_delta_rule", delta_rule_backward, MOE_LIST(out, state), t, INPUTS, false);
  moe_save(node, t, SAVED);
  moe_remember(node, &options, sizeof options);
  return (moe_output_and_state){out, state};
}

static moe_output_and_state call_gated_delta_rule(const moe_argument *a) {
  moe_delta_rule_options options = {
      .scale = (float)a[5].number, .state = a[6].tensor, .starts = a[7].tensor, .normalize = a[8].flag};
  return moe_gated_delta_rule(a[0].tensor, a[1].tensor, a[2].tensor, a[3].tensor, a[4].tensor, options);
}
MOE_REGISTER_WITH_STATE(gated_delta_rule, MOE_ARG_TENSOR, MOE_ARG_TENSOR, MOE_ARG_TENSOR, MOE_ARG_TENSOR,
                        MOE_ARG_TENSOR, MOE_ARG_OPTIONAL_NUMBER, MOE_ARG_OPTIONAL_TENSOR, MOE_ARG_OPTIONAL_TENSOR,
                        MOE_ARG_FLAG)
