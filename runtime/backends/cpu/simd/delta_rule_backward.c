// The backward pass of the gated delta rule. A task is a key head of a sequence, with its heads. It runs forward to
// find the state before each chunk, and then takes the chunks in reverse. The names are those of delta_chunk.h.
#include "delta_chunk.h"
#include "kernels.h"

typedef struct {
  moe_delta_rule_backward_args args;
  int64_t group, chunks;  // Heads for each key head, and chunks in a sequence.
  bool by_task;           // There are fewer tasks than threads, so the workspace has a part for each task instead.
  cpu_workspace workspace;
} backward_job;

// Those of q, k, qk and kk are summed over the heads. The others are one head's.
typedef struct {
  _Alignas(CACHE_LINE) chunk_square qk, kk, scores, feedback;
  float beta[CHUNK], g[CHUNK];
  float log_from_start[CHUNK], log_to_end[CHUNK];  // Of the logarithms of from_start and of decay[last].
  float *q, *k, *out;
  float *errors;   // Of beta * (V - from_start * K S).
  float *product;  // Room for [CHUNK, key_dim].
} gradients;

static int64_t gradient_floats(const moe_delta_rule_args *args) {
  return (int64_t)(sizeof(gradients) / sizeof(float)) +
         CHUNK * (3 * padded_stride(args->key_dim) + 2 * padded_stride(args->value_dim));
}

static gradients *make_gradients(float *memory, const delta_chunk *c) {
  gradients *grad = (gradients *)memory;
  grad->q = (float *)(grad + 1);
  grad->k = grad->q + CHUNK * c->key_ld;
  grad->product = grad->k + CHUNK * c->key_ld;
  grad->out = grad->product + CHUNK * c->key_ld;
  grad->errors = grad->out + CHUNK * c->value_ld;
  return grad;
}

// out [count, n] = a [count, value_dim] * b [n, value_dim]^T
static void multiply_values(const delta_chunk *c, float *out, int64_t out_ld, const float *a, const float *b,
                            int64_t n) {
  multiply_into(out, out_ld, matrix_of(a, c->value_ld), matrix_transposed(matrix_of(b, c->value_ld)), c->count, n,
                c->args->value_dim, false);
}

// Finds the errors' gradient, and from it that of v.
static void through_updates(const moe_delta_rule_backward_args *args, delta_chunk *c, gradients *grad, int64_t head,
                            const float *grad_state) {
  const moe_delta_rule_args *rule = c->args;
  const int64_t ld = c->value_ld, columns = rule->value_dim, last = c->count - 1;
  const int64_t start = gate_index(rule, c->batch, c->first, head) * columns, stride = rule->heads * columns;
  cpu_pack(grad->out, ld, (cpu_matrix){element_at(args->grad_out, rule->dtype, start), rule->dtype, stride, false},
           c->count, columns);
  multiply_into(grad->errors, ld, matrix_of(c->k, c->key_ld), matrix_of(grad_state, ld), c->count, columns,
                rule->key_dim, false);
  for (int64_t i = 0; i <= last; i++)
    scale_row(grad->errors + i * ld, grad->errors + i * ld, c->decay[last][i], columns);
  cpu_multiply_triangle(grad->errors, matrix_transposed(square_of(c->scores)), grad->out, ld, c->count, columns);
  cpu_chunk_solve(c, grad->errors, true);

  cpu_pack(c->spare, ld, head_rows(rule->v, rule->dtype, c->batch, head, c->first), c->count, columns);
  for (int64_t i = 0; i <= last; i++) {
    grad->beta[i] = dot_rows(grad->errors + i * ld, c->spare + i * ld, columns);
    scale_row(c->spare + i * ld, grad->errors + i * ld, c->beta[i], columns);
  }
  cpu_unpack(element_at(args->grad_v, rule->dtype, start), rule->dtype, stride, matrix_of(c->spare, ld), c->count,
             columns);
}

// The terms in which q and k meet the state before the chunk, or the gradient of the one after it.
static void through_states(const delta_chunk *c, gradients *grad, const float *state, const float *grad_state) {
  const int64_t ld = c->key_ld, size = c->args->key_dim, last = c->count - 1;
  multiply_values(c, grad->product, ld, grad->out, state, size);
  for (int64_t i = 0, at = 0; i <= last; i++, at += ld) {
    grad->log_from_start[i] = c->from_start[i] * dot_rows(grad->product + at, c->q + at, size);
    add_scaled_row(grad->q + at, grad->product + at, c->from_start[i], size);
  }
  multiply_values(c, grad->product, ld, grad->errors, state, size);
  for (int64_t i = 0, at = 0; i <= last; i++, at += ld) {
    float recalled = c->from_start[i] * dot_rows(grad->product + at, c->k + at, size);
    grad->beta[i] -= recalled;
    grad->log_from_start[i] -= c->beta[i] * recalled;
    add_scaled_row(grad->k + at, grad->product + at, -c->beta[i] * c->from_start[i], size);
  }
  multiply_values(c, grad->product, ld, c->updates, grad_state, size);
  for (int64_t i = 0, at = 0; i <= last; i++, at += ld) {
    grad->log_to_end[i] = c->decay[last][i] * dot_rows(grad->product + at, c->k + at, size);
    add_scaled_row(grad->k + at, grad->product + at, c->decay[last][i], size);
  }
  float carried = 0;
  for (int64_t r = 0; r < size; r++)
    carried += dot_rows(state + r * c->value_ld, grad_state + r * c->value_ld, c->args->value_dim);
  grad->log_from_start[last] += c->from_start[last] * carried;
}

// The terms of pairs of positions. g's gradient is the sum over the decays that span its position, so nothing cancels.
static void through_pairs(const delta_chunk *c, gradients *grad) {
  multiply_values(c, grad->scores[0], CHUNK_LD, grad->out, c->updates, c->count);
  multiply_values(c, grad->feedback[0], CHUNK_LD, grad->errors, c->updates, c->count);
  float to_end = 0;
  for (int64_t i = 0; i < c->count; i++) {
    float spanning = grad->log_from_start[i], beta = 0;
    for (int64_t j = 0; j < i; j++) {
      float by_score = grad->scores[i][j] * c->decay[i][j], by_feedback = -grad->feedback[i][j] * c->decay[i][j];
      grad->qk[i][j] += by_score;
      grad->kk[i][j] += by_feedback * c->beta[i];
      beta += by_feedback * c->kk[i][j];
      grad->g[j] += spanning;
      spanning += by_score * c->qk[i][j] + by_feedback * c->beta[i] * c->kk[i][j];
    }
    grad->qk[i][i] += grad->scores[i][i];
    grad->beta[i] += beta;
    grad->g[i] = spanning + to_end;
    to_end += grad->log_to_end[i];
  }
}

// Turns the gradient of the state after the chunk into that of the one before it.
static void retreat(const delta_chunk *c, gradients *grad, float *grad_state) {
  const int64_t ld = c->value_ld, rows = c->args->key_dim, columns = c->args->value_dim;
  for (int64_t i = 0, at = 0; i < c->count; i++, at += ld) {
    scale_row(grad->out + at, grad->out + at, c->from_start[i], columns);
    scale_row(grad->errors + at, grad->errors + at, -c->beta[i] * c->from_start[i], columns);
  }
  for (int64_t r = 0; r < rows; r++)
    scale_row(grad_state + r * ld, grad_state + r * ld, c->from_start[c->count - 1], columns);
  multiply_into(grad_state, ld, matrix_transposed(matrix_of(c->q, c->key_ld)), matrix_of(grad->out, ld), rows, columns,
                c->count, true);
  multiply_into(grad_state, ld, matrix_of(c->k_transposed, CHUNK_LD), matrix_of(grad->errors, ld), rows, columns,
                c->count, true);
}

static void head_backward(const moe_delta_rule_backward_args *args, delta_chunk *c, gradients *grad, int64_t head,
                          const float *state, float *grad_state) {
  cpu_chunk_gates(c, head, true);
  cpu_chunk_updates(c, head, state);
  through_updates(args, c, grad, head, grad_state);
  through_states(c, grad, state, grad_state);
  through_pairs(c, grad);
  retreat(c, grad, grad_state);
  for (int64_t i = 0; i < c->count; i++) {
    int64_t gate = gate_index(c->args, c->batch, c->first + i, head);
    args->grad_g[gate] = grad->g[i];
    args->grad_beta[gate] = grad->beta[i];
  }
}

// Takes the gradient of the chunk's q or k back through its scale and its norm, and stores it.
static void write_rows(const delta_chunk *c, void *to, int64_t key_head, float *grad, const float *rows,
                       const float *factors, float scale) {
  const moe_delta_rule_args *args = c->args;
  const int64_t size = args->key_dim, first = (c->batch * args->positions + c->first) * args->key_heads + key_head;
  for (int64_t i = 0, at = 0; i < c->count; i++, at += c->key_ld) {
    if (args->normalize && scale != 0)
      add_scaled_row(grad + at, rows + at, -dot_rows(grad + at, rows + at, size) / scale / scale, size);
    scale_row(grad + at, grad + at, factors[i] * scale, size);
  }
  cpu_unpack(element_at(to, args->dtype, first * size), args->dtype, args->key_heads * size, matrix_of(grad, c->key_ld),
             c->count, size);
}

static void clear_key_gradients(const delta_chunk *c, gradients *grad) {
  for (int64_t i = 0; i < c->count; i++) {
    memset(grad->qk[i], 0, sizeof grad->qk[i]);
    memset(grad->kk[i], 0, sizeof grad->kk[i]);
  }
  memset(grad->q, 0, (size_t)(c->count * c->key_ld) * sizeof(float));
  memset(grad->k, 0, (size_t)(c->count * c->key_ld) * sizeof(float));
}

static void write_key_gradients(const moe_delta_rule_backward_args *args, const delta_chunk *c, gradients *grad,
                                int64_t key_head) {
  const int64_t ld = c->key_ld, size = c->args->key_dim;
  cpu_multiply_triangle(grad->q, square_of(grad->qk), c->k, ld, c->count, size);
  cpu_multiply_triangle(grad->k, matrix_transposed(square_of(grad->qk)), c->q, ld, c->count, size);
  cpu_multiply_triangle(grad->k, square_of(grad->kk), c->k, ld, c->count, size);
  cpu_multiply_triangle(grad->k, matrix_transposed(square_of(grad->kk)), c->k, ld, c->count, size);
  write_rows(c, args->grad_q, key_head, grad->q, c->q, c->q_factor, c->args->scale);
  write_rows(c, args->grad_k, key_head, grad->k, c->k, c->k_factor, 1);
}

// `states` is [chunks + 1, group] of them: those before each chunk, and then the gradients.
static void key_head_backward(const backward_job *job, delta_chunk *c, gradients *grad, float *states, int64_t task) {
  const moe_delta_rule_args *rule = c->args;
  const int64_t batch = task / rule->key_heads, key_head = task % rule->key_heads;
  const int64_t group = job->group, size = state_floats(rule);
  float *grad_states = states + job->chunks * group * size;
  for (int64_t h = 0; h < group; h++) {
    read_state(c, states + h * size, rule->state, task * group + h);
    read_state(c, grad_states + h * size, job->args.grad_final_state, task * group + h);
  }
  for (int64_t n = 0; n + 1 < job->chunks; n++) {
    cpu_chunk_keys(c, batch, key_head, n * CHUNK, false);
    for (int64_t h = 0; h < group; h++) {
      float *state = states + (n * group + h) * size;
      cpu_chunk_gates(c, key_head * group + h, false);
      cpu_chunk_updates(c, key_head * group + h, state);
      cpu_chunk_advance(c, state, state + group * size);
    }
  }
  for (int64_t n = job->chunks - 1; n >= 0; n--) {
    cpu_chunk_keys(c, batch, key_head, n * CHUNK, true);
    clear_key_gradients(c, grad);
    for (int64_t h = 0; h < group; h++)
      head_backward(&job->args, c, grad, key_head * group + h, states + (n * group + h) * size, grad_states + h * size);
    write_key_gradients(&job->args, c, grad, key_head);
  }
  for (int64_t h = 0; h < group; h++) write_state(c, job->args.grad_state, task * group + h, grad_states + h * size);
}

static void backward_tasks(void *context, int64_t first, int64_t last, int thread) {
  const backward_job *job = context;
  const moe_delta_rule_args *rule = &job->args.forward;
  float *memory = cpu_workspace_of(job->workspace, job->by_task ? (int)first : thread);
  delta_chunk *c = cpu_make_chunk(memory, rule);
  memory += cpu_chunk_floats(rule);
  gradients *grad = make_gradients(memory, c);
  for (int64_t task = first; task < last; task++) key_head_backward(job, c, grad, memory + gradient_floats(rule), task);
}

moe_result cpu_delta_rule_backward(moe_stream *stream, const moe_delta_rule_backward_args *args) {
  const moe_delta_rule_args *rule = &args->forward;
  const int64_t tasks = rule->batch * rule->key_heads;
  backward_job job = {
      *args, rule->heads / rule->key_heads, ceil_div(rule->positions, CHUNK), tasks < cpu_pool_threads(), {0}};
  const int64_t floats =
      cpu_chunk_floats(rule) + gradient_floats(rule) + (job.chunks + 1) * job.group * state_floats(rule);
  job.workspace.stride = floats * (int64_t)sizeof(float);
  job.workspace.memory = cpu_scratch(stream, min64(tasks, cpu_pool_threads()) * floats, sizeof(float));
  if (!job.workspace.memory) return CPU_NO_MEMORY;
  cpu_parallel(tasks, delta_grain(rule, job.group), backward_tasks, &job);
  return NULL;
}
