// The gated delta rule, one position at a time.
#include "reference.h"

// One head's inputs at one position.
typedef struct {
  int64_t token, gate;  // Its places in [batch, positions] and in [batch, positions, heads].
  double q[MOE_MAX_DELTA_KEY_DIM], k[MOE_MAX_DELTA_KEY_DIM], v[MOE_MAX_DELTA_VALUE_DIM], decay, beta;
} inputs;

// Returns the factor by which the row has been normalized.
static double read_row(double *to, moe_heads from, moe_dtype dtype, const int64_t place[3], int64_t size,
                       bool normalize) {
  int64_t first = place[0] * from.batch_stride + place[1] * from.position_stride + place[2] * from.head_stride;
  double squares = MOE_DELTA_NORM_EPS;
  for (int64_t i = 0; i < size; i++) squares += pow(load(from.data, dtype, first + i), 2);
  double factor = normalize ? 1 / sqrt(squares) : 1;
  for (int64_t i = 0; i < size; i++) to[i] = factor * load(from.data, dtype, first + i);
  return factor;
}

static void read_inputs(inputs *in, const moe_delta_rule_args *args, int64_t b, int64_t t, int64_t head) {
  const int64_t key_place[] = {b, t, head / (args->heads / args->key_heads)};
  read_row(in->q, args->q, args->dtype, key_place, args->key_dim, args->normalize);
  read_row(in->k, args->k, args->dtype, key_place, args->key_dim, args->normalize);
  read_row(in->v, args->v, args->dtype, (int64_t[]){b, t, head}, args->value_dim, false);
  in->token = b * args->positions + t;
  in->gate = in->token * args->heads + head;
  in->decay = args->starts && args->starts[in->token] ? 0 : exp((double)args->g[in->gate]);
  in->beta = load(args->beta, args->beta_dtype, in->gate);
}

// Column j of row S.
static double times_state(const moe_delta_rule_args *args, const double *row, const double *state, int64_t j) {
  double sum = 0;
  for (int64_t i = 0; i < args->key_dim; i++) sum += row[i] * state[i * args->value_dim + j];
  return sum;
}

// `after` may be `before`.
static void advance(const moe_delta_rule_args *args, const inputs *in, const double *before, double *after) {
  for (int64_t j = 0; j < args->value_dim; j++) {
    double update = in->beta * (in->v[j] - in->decay * times_state(args, in->k, before, j));
    for (int64_t i = 0, at = j; i < args->key_dim; i++, at += args->value_dim)
      after[at] = in->decay * before[at] + in->k[i] * update;
  }
}

moe_result reference_delta_rule(moe_stream *stream, const moe_delta_rule_args *args) {
  const int64_t size = args->key_dim * args->value_dim;
  double *state = zeroed_scratch(stream, size);
  if (!state) return "out of memory";
  inputs in = {0};
  for (int64_t n = 0; n < args->batch * args->heads; n++) {
    for (int64_t i = 0; i < size; i++) state[i] = args->state ? args->state[n * size + i] : 0;
    for (int64_t t = 0; t < args->positions; t++) {
      read_inputs(&in, args, n / args->heads, t, n % args->heads);
      advance(args, &in, state, state);
      for (int64_t j = 0; j < args->value_dim; j++)
        store(args->out, args->dtype, in.gate * args->value_dim + j, args->scale * times_state(args, in.q, state, j));
    }
    for (int64_t i = 0; i < size; i++) args->final_state[n * size + i] = (float)state[i];
  }
  return NULL;
}

// Turns `grad` from the gradient of the state after a position into that of the one before it. The two states are
// neighbours in memory. grad_q and grad_k are those of the normalized rows, and are added to.
static void step_back(const moe_delta_rule_backward_args *args, const inputs *in, const double *before, double *grad,
                      double *grad_q, double *grad_k) {
  const moe_delta_rule_args *rule = &args->forward;
  const double *after = before + rule->key_dim * rule->value_dim;
  double grad_g = 0, grad_beta = 0;
  for (int64_t j = 0; j < rule->value_dim; j++) {
    double grad_out = rule->scale * load(args->grad_out, rule->dtype, in->gate * rule->value_dim + j);
    for (int64_t i = 0, at = j; i < rule->key_dim; i++, at += rule->value_dim) {
      grad_q[i] += grad_out * after[at];
      grad[at] += grad_out * in->q[i];
    }
    double error = in->v[j] - in->decay * times_state(rule, in->k, before, j);
    double grad_update = times_state(rule, in->k, grad, j), grad_error = in->beta * grad_update;
    grad_beta += grad_update * error;
    store(args->grad_v, rule->dtype, in->gate * rule->value_dim + j, grad_error);
    for (int64_t i = 0, at = j; i < rule->key_dim; i++, at += rule->value_dim) {
      grad_k[i] += grad[at] * in->beta * error - grad_error * in->decay * before[at];
      grad[at] = in->decay * (grad[at] - grad_error * in->k[i]);
      grad_g += grad[at] * before[at];
    }
  }
  args->grad_g[in->gate] = (float)grad_g;
  args->grad_beta[in->gate] = (float)grad_beta;
}

// Takes the gradients of all the normalized rows of q or k back through the norm.
static void store_row_gradients(const moe_delta_rule_args *args, moe_heads rows, const double *grad, void *to) {
  double unit[MOE_MAX_DELTA_KEY_DIM];
  for (int64_t n = 0; n < args->batch * args->positions * args->key_heads; n++, grad += args->key_dim) {
    const int64_t token = n / args->key_heads;
    const int64_t place[] = {token / args->positions, token % args->positions, n % args->key_heads};
    double factor = read_row(unit, rows, args->dtype, place, args->key_dim, args->normalize), along = 0;
    for (int64_t i = 0; args->normalize && i < args->key_dim; i++) along += unit[i] * grad[i];
    for (int64_t i = 0; i < args->key_dim; i++)
      store(to, args->dtype, n * args->key_dim + i, factor * (grad[i] - along * unit[i]));
  }
}

moe_result reference_delta_rule_backward(moe_stream *stream, const moe_delta_rule_backward_args *args) {
  const moe_delta_rule_args *rule = &args->forward;
  const int64_t size = rule->key_dim * rule->value_dim, group = rule->heads / rule->key_heads;
  const int64_t key_count = rule->batch * rule->positions * rule->key_heads * rule->key_dim;
  double *states = zeroed_scratch(stream, (rule->positions + 1) * size), *grad = zeroed_scratch(stream, size);
  double *grad_q = zeroed_scratch(stream, key_count), *grad_k = zeroed_scratch(stream, key_count);
  if (!states || !grad || !grad_q || !grad_k) return "out of memory";
  inputs in = {0};
  for (int64_t n = 0; n < rule->batch * rule->heads; n++) {
    for (int64_t i = 0; i < size; i++) {
      states[i] = rule->state ? rule->state[n * size + i] : 0;
      grad[i] = args->grad_final_state[n * size + i];
    }
    for (int64_t t = 0; t < rule->positions; t++) {
      read_inputs(&in, rule, n / rule->heads, t, n % rule->heads);
      advance(rule, &in, states + t * size, states + (t + 1) * size);
    }
    for (int64_t t = rule->positions - 1; t >= 0; t--) {
      read_inputs(&in, rule, n / rule->heads, t, n % rule->heads);
      int64_t row = in.gate / group * rule->key_dim;
      step_back(args, &in, states + t * size, grad, grad_q + row, grad_k + row);
    }
    for (int64_t i = 0; i < size; i++) args->grad_state[n * size + i] = (float)grad[i];
  }
  store_row_gradients(rule, rule->q, grad_q, args->grad_q);
  store_row_gradients(rule, rule->k, grad_k, args->grad_k);
  return NULL;
}
