// The experts' backward pass, from the input, the pre-activations and the plan alone.
//
// For a row with routing weight w, hidden units h and output gradient g, each after its dropout, let u = down^T g.
// Then w's gradient is h . u + down's bias . g, down's is g (w h)^T, and h's is w u.
#include "bundle.h"
#include "experts.h"

enum { MAPS = MOE_MAX_PROJECTIONS + 1 };  // The projections: each `up`, and then `down` as number `projections`.

// One thread's buffers.
typedef struct {
  float hidden[BLOCK_SIZE];  // u, and then w h.
  float grad_projections[MOE_MAX_PROJECTIONS][BLOCK_SIZE];
  float weights[CPU_TILE_ROWS];
  float tokens[];  // The tile's g, and then its x.
} buffers;

typedef struct {
  const moe_experts_backward_args *args;
  cpu_schedule schedule;
  cpu_workspace buffers;
  float *grad_rows;         // [result_rows, d_model]: of x, if wanted.
  float *grad_row_weights;  // [result_rows]
  float *spare_copies;      // [copies, projections + 1, spare_size]
  int64_t spare_size;       // A projection's weights, and then its bias.
  bool needs_x;
} backward_job;

// Where one projection of one expert takes its gradients. Either may be NULL.
typedef struct {
  float *weight, *bias;
} gradients;

static moe_projection wanted(const moe_experts_backward_args *args, int64_t map) {
  return map == args->forward.projections ? args->grad_down : args->grad_up[map];
}

static gradients gradients_of(const backward_job *job, int64_t map, int64_t expert, int64_t spare_copy) {
  const moe_experts_args *args = &job->args->forward;
  moe_projection grad = wanted(job->args, map);
  if (spare_copy < 0)
    return (gradients){grad.weight ? (float *)grad.weight + expert * grad.weight_stride : NULL,
                       grad.bias ? (float *)grad.bias + expert * grad.bias_stride : NULL};
  float *copy = job->spare_copies + (spare_copy * (args->projections + 1) + map) * job->spare_size;
  return (gradients){grad.weight ? copy : NULL, grad.bias ? copy + args->d_model * args->d_ff : NULL};
}

// One tile of a task, on its way through the blocks.
typedef struct {
  expert_block block;
  cpu_matrix g, x;
  gradients grads[MAPS];
  bool accumulate;  // Whether `grads` are added to.
  bool only_down;   // See moe_wants_only_down.
  float *grad_rows, *grad_row_weights;
  buffers *own;
} tile;

// Takes u to w h and the projections' gradients, in one step of units, and adds h . u to each row's weight gradient.
static void differentiate_step(const moe_experts_args *args, const tile *at, int64_t done, int64_t ld) {
  const moe_activation activation = args->activation;
  const moe_clamping clamping = args->clamping;
  const moe_dtype dtype = args->dtype;
  const int projections = args->projections;
  const int64_t units = min64(CPU_UNIT_STEP, at->block.units - done);
  const void *saved = preactivations_of(args, &at->block, at->block.first_unit + done);
  buffers *own = at->own;
  for (int64_t r = 0; r < at->block.rows; r++) {
    const bundle weight = bundle_of(own->weights[r]);
    vec dot = vec_of(0);
    for (int64_t j = 0; j < units; j += BUNDLE) {
      const int64_t from = r * projections * units + j, to = r * ld + done + j;
      activated_bundle first = bundle_gate(activation, clamping, bundle_read(saved, dtype, from, units - j));
      bundle second = projections > 1 ? bundle_read(saved, dtype, from + units, units - j) : bundle_of(1);
      bundle third = projections > 2 ? bundle_read(saved, dtype, from + 2 * units, units - j) : bundle_of(1);
      bundle by_second = third;  // The derivative of second * third.
      if (clamping.limit > 0) {
        activated_bundle clamped = bundle_clamp(clamping.limit, second);
        second = clamped.value;
        by_second = clamped.derivative;
      }
      bundle u = bundle_read(own->hidden, MOE_FLOAT32, to, units - j), grad = bundle_times(weight, u);
      bundle gates = bundle_times(second, third), hidden = bundle_times(first.value, gates);
      bundle grad_gates = bundle_times(grad, first.value);
      dot += bundle_fold(bundle_times(hidden, u));
      bundle_write(own->hidden, MOE_FLOAT32, to, units - j, bundle_times(weight, hidden));
      bundle_write(own->grad_projections[0], MOE_FLOAT32, to, units - j,
                   bundle_times(bundle_times(grad, first.derivative), gates));
      if (projections > 1)
        bundle_write(own->grad_projections[1], MOE_FLOAT32, to, units - j, bundle_times(grad_gates, by_second));
      if (projections > 2)
        bundle_write(own->grad_projections[2], MOE_FLOAT32, to, units - j, bundle_times(grad_gates, second));
    }
    at->grad_row_weights[r] += vec_sum(dot);
  }
}

// Leaves w h in own->hidden and the gradients of the pre-activations in own->grad_projections.
static void back_through_down(const moe_experts_args *args, const tile *at, int64_t ld) {
  const expert_block *block = &at->block;
  float *hidden = at->own->hidden, *grad_down = at->grads[args->projections].weight;
  cpu_weights down =
      weights_from(weights_of(args->down, args->weight_format, block->expert, args->d_ff), 0, block->first_unit);
  if (at->only_down)
    memset(hidden, 0, (size_t)(block->rows * ld) * sizeof *hidden);
  else
    multiply_by_weights(
        down, false,
        (cpu_matmul){.m = block->rows, .n = block->units, .k = args->d_model, .a = at->g, .out = hidden, .out_ld = ld});
  cpu_drop_rows(&args->routes, block, args->hidden_dropout, args->d_ff, block->first_unit, block->units, hidden, ld);
  for (int64_t done = 0; done < block->units; done += CPU_UNIT_STEP) differentiate_step(args, at, done, ld);
  if (!grad_down) return;
  cpu_drop_rows(&args->routes, block, args->hidden_dropout, args->d_ff, block->first_unit, block->units, hidden, ld);
  cpu_multiply(&(cpu_matmul){.m = args->d_model,
                             .n = block->units,
                             .k = block->rows,
                             .a = matrix_transposed(at->g),
                             .b = matrix_of(hidden, ld),
                             .out = grad_down + block->first_unit,
                             .out_ld = args->d_ff,
                             .accumulate = at->accumulate,
                             .in_pairs = multiplies_pairs(args->dtype)});
}

static void back_through_up(const moe_experts_args *args, const tile *at, int64_t ld, bool is_first_block) {
  const expert_block *block = &at->block;
  for (int f = 0; f < args->projections; f++) {
    cpu_matrix grad = matrix_of(at->own->grad_projections[f], ld);
    cpu_weights up =
        weights_from(weights_of(args->up[f], args->weight_format, block->expert, args->d_model), block->first_unit, 0);
    gradients to = at->grads[f];
    if (to.bias) cpu_sum_rows(to.bias + block->first_unit, at->accumulate, grad, block->rows, block->units, NULL);
    if (to.weight)
      cpu_multiply(&(cpu_matmul){.m = block->units,
                                 .n = args->d_model,
                                 .k = block->rows,
                                 .a = matrix_transposed(grad),
                                 .b = at->x,
                                 .out = to.weight + block->first_unit * args->d_model,
                                 .out_ld = args->d_model,
                                 .accumulate = at->accumulate,
                                 .in_pairs = multiplies_pairs(args->dtype)});
    if (at->grad_rows)
      multiply_by_weights(up, false,
                          (cpu_matmul){.m = block->rows,
                                       .n = args->d_model,
                                       .k = block->units,
                                       .a = grad,
                                       .out = at->grad_rows,
                                       .out_ld = args->d_model,
                                       .accumulate = !is_first_block || f > 0});
  }
}

static void back_through_down_bias(const moe_experts_args *args, const tile *at) {
  const void *bias = bias_of(args->down, args->weight_format, at->block.expert, 0);
  float *grad_bias = at->grads[args->projections].bias;
  if (grad_bias) cpu_sum_rows(grad_bias, at->accumulate, at->g, at->block.rows, args->d_model, at->own->weights);
  for (int64_t r = 0; bias && r < at->block.rows; r++) {
    const float *g = matrix_from(at->g, r, 0).data;
    vec dot = vec_of(0);
    for (int64_t c = 0; c < args->d_model; c += LANES)
      dot += vec_load(g + c) * vec_read(bias, args->weight_format.dtype, c, args->d_model - c);
    at->grad_row_weights[r] = vec_sum(dot);
  }
}

static void run_tile(const backward_job *job, const cpu_expert_task *task, tile *at) {
  const moe_experts_args *args = &job->args->forward;
  expert_block *block = &at->block;
  float *tokens = at->own->tokens;
  const moe_dtype packed_type = left_type(args->weight_format);
  const bool g_is_only_multiplied = !args->output_dropout.key && !args->down.bias;
  at->g = cpu_gather_tokens(args, block, job->args->grad_y, tokens, g_is_only_multiplied ? packed_type : MOE_FLOAT32);
  cpu_drop_rows(&args->routes, block, args->output_dropout, args->d_model, 0, args->d_model, tokens, at->g.ld);
  float *after_g = element_at(tokens, at->g.dtype, block->rows * at->g.ld);
  if (job->needs_x) at->x = cpu_gather_tokens(args, block, args->x, after_g, packed_type);
  for (int64_t r = 0; r < block->rows; r++) {
    at->own->weights[r] = args->routes.weights[args->routes.route_of_row[block->first_row + r]];
    at->grad_row_weights[r] = 0;
  }
  if (task->first_unit == 0) back_through_down_bias(args, at);
  for (int64_t done = 0; done < task->units; done += block->units) {
    block->first_unit = task->first_unit + done;
    block->units = min64(block_units(block->rows), task->units - done);
    back_through_down(args, at, padded_stride(block->units));
    back_through_up(args, at, padded_stride(block->units), done == 0);
  }
}

static void run_task(void *context, int64_t number, int64_t end, int thread) {
  const backward_job *job = context;
  const moe_experts_args *args = &job->args->forward;
  const cpu_expert_task *task = &job->schedule.tasks[number];
  tile at = {.own = cpu_workspace_of(job->buffers, thread), .only_down = moe_wants_only_down(job->args)};
  for (int map = 0; map <= args->projections; map++)
    at.grads[map] = gradients_of(job, map, task->expert, task->spare_copy);
  for (int64_t done = 0, step = even_piece(task->rows, CPU_TILE_ROWS, 1); done < task->rows; done += step) {
    at.block = (expert_block){task->expert, task->first_row + done, min64(step, task->rows - done), 0, 0};
    at.accumulate = done > 0 || (job->args->accumulate && task->spare_copy < 0);
    at.grad_rows = job->grad_rows ? job->grad_rows + (task->result_row + done) * args->d_model : NULL;
    at.grad_row_weights = job->grad_row_weights + task->result_row + done;
    run_tile(job, task, &at);
  }
}

// ---- Gathering the shares

// Adds a projection's spare copies to its gradients, or clears those of an idle expert.
static void finish_gradients(void *context, int64_t first, int64_t last, int thread) {
  const backward_job *job = context;
  const moe_experts_args *args = &job->args->forward;
  for (int64_t item = first; item < last; item++) {
    int64_t expert = item / (args->projections + 1), map = item % (args->projections + 1);
    int64_t weights = args->d_model * args->d_ff, biases = map == args->projections ? args->d_model : args->d_ff;
    gradients total = gradients_of(job, map, expert, -1);
    if (args->routes.offsets[expert] == args->routes.offsets[expert + 1] && !job->args->accumulate) {
      if (total.weight) memset(total.weight, 0, (size_t)weights * sizeof(float));
      if (total.bias) memset(total.bias, 0, (size_t)biases * sizeof(float));
    }
    for (int64_t copy = job->schedule.spare_copies[expert]; copy < job->schedule.spare_copies[expert + 1]; copy++) {
      gradients share = gradients_of(job, map, expert, copy);
      if (total.weight) add_array(total.weight, share.weight, weights);
      if (total.bias) add_array(total.bias, share.bias, biases);
    }
  }
}

static void finish_route_weights(const backward_job *job) {
  const moe_routes *routes = &job->args->forward.routes;
  for (int64_t route = 0; route < routes->routes; route++) {
    float sum = 0;
    for (int64_t row = routes->row_of_route[route]; row >= 0; row = job->schedule.next_share[row])
      sum += job->grad_row_weights[row];
    job->args->grad_weights[route] = sum;
  }
}

static bool reserve(backward_job *job, moe_stream *stream) {
  const moe_experts_args *args = &job->args->forward;
  const cpu_schedule *schedule = &job->schedule;
  size_t token_bytes = (size_t)(2 * schedule->tile_rows * padded_stride(args->d_model)) * sizeof(float);
  job->spare_size = round_up(args->d_model * args->d_ff + max64(args->d_model, args->d_ff), LANES);
  int64_t spare_floats = schedule->spare_copies[args->routes.experts] * (args->projections + 1) * job->spare_size;
  job->spare_copies = cpu_scratch(stream, spare_floats, sizeof(float));
  job->grad_row_weights = cpu_scratch(stream, schedule->result_rows, sizeof(float));
  if (job->args->grad_x) job->grad_rows = cpu_scratch(stream, schedule->result_rows * args->d_model, sizeof(float));
  return job->spare_copies && job->grad_row_weights && (job->grad_rows || !job->args->grad_x) &&
         cpu_workspace_reserve(&job->buffers, stream, 1, sizeof(buffers) + token_bytes);
}

moe_result cpu_experts_backward(moe_stream *stream, const moe_experts_backward_args *backward) {
  const moe_experts_args *args = &backward->forward;
  backward_job job = {.args = backward};
  for (int f = 0; f < args->projections; f++) job.needs_x |= backward->grad_up[f].weight != NULL;
  // With this many rows in a task, its spare copy of the gradients is smaller than its pre-activations.
  int64_t max_rows = max64(CPU_TILE_ROWS, 4 * args->d_model);
  if (!cpu_schedule_experts(&job.schedule, stream, args, max_rows) || !reserve(&job, stream)) return CPU_NO_MEMORY;
  if (!cpu_run_schedule(&job.schedule, stream, args, run_task, &job)) return CPU_NO_WEIGHTS;
  cpu_parallel(args->routes.experts * (args->projections + 1), cpu_grain(args->d_model * args->d_ff), finish_gradients,
               &job);
  if (backward->grad_weights) finish_route_weights(&job);
  if (backward->grad_x) cpu_combine_rows(args, &job.schedule, job.grad_rows, NULL, backward->grad_x);
  return NULL;
}
