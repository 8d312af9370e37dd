// The experts' forward pass.
#include "experts.h"

#include "bundle.h"

enum { STEP_SIZE = CPU_TILE_ROWS * CPU_UNIT_STEP };

// One thread's buffers.
typedef struct {
  float projections[MOE_MAX_PROJECTIONS][BLOCK_SIZE];  // [rows, units_at_once]: pre-activations.
  float hidden[BLOCK_SIZE];
  float x[];
} buffers;

typedef struct {
  const moe_experts_args *args;
  cpu_schedule schedule;
  cpu_workspace buffers;
  float *results;  // [result_rows, d_model]
  float *hidden;   // [rows, d_ff], when the two projections run apart.
} forward_job;

// A few rows stream the weights, and gain from long runs of them. Rows that are rounded to integers are rounded again
// for each run. Others are activated while they are in the cache.
static int64_t units_at_once(const moe_experts_args *args, int64_t rows) {
  if (rows <= MAX_STREAMED) return STEP_SIZE / MAX_STREAMED;
  return has_integer_tiles(args->weight_format) ? block_units(rows) : CPU_UNIT_STEP;
}

// Turns a step of pre-activations into hidden units, and saves them if a backward pass will follow.
static void activate_step(const moe_experts_args *args, expert_block step, const buffers *own, int64_t column,
                          float *hidden, int64_t ld) {
  const moe_activation activation = args->activation;
  const moe_clamping clamping = args->clamping;
  const moe_dtype dtype = args->dtype;
  const int projections = args->projections;
  const int64_t at_once = units_at_once(args, step.rows);
  void *saved = args->preactivation ? preactivations_of(args, &step, step.first_unit) : NULL;
  for (int64_t r = 0; r < step.rows; r++)
    for (int64_t j = 0; j < step.units; j += BUNDLE) {
      bundle product = bundle_of(1);
      for (int f = 0; f < projections; f++) {
        bundle p = bundle_read(own->projections[f], MOE_FLOAT32, r * at_once + column + j, step.units - j);
        if (saved) bundle_write(saved, dtype, (r * projections + f) * step.units + j, step.units - j, p);
        if (f == 1 && clamping.limit > 0) p = bundle_clamp(clamping.limit, p).value;
        product = f == 0 ? bundle_gate(activation, clamping, p).value : bundle_times(product, p);
      }
      bundle_write(hidden, MOE_FLOAT32, r * ld + j, step.units - j, product);
    }
}

// Leaves the pre-activations of `count` units from `first` on in own->projections.
static void multiply_up(const moe_experts_args *args, const expert_block *block, int64_t first, int64_t count,
                        cpu_matrix x, buffers *own) {
  for (int f = 0; f < args->projections; f++) {
    cpu_weights weights = weights_of(args->up[f], args->weight_format, block->expert, args->d_model);
    multiply_by_weights(weights_from(weights, first, 0), true,
                        (cpu_matmul){.m = block->rows,
                                     .n = count,
                                     .k = args->d_model,
                                     .a = x,
                                     .bias = bias_of(args->up[f], args->weight_format, block->expert, first),
                                     .out = own->projections[f],
                                     .out_ld = units_at_once(args, block->rows),
                                     .b_goes_on = first + count < args->d_ff});
  }
}

static cpu_matrix project_up(const moe_experts_args *args, const expert_block *block, cpu_matrix x, buffers *own) {
  const int64_t ld = padded_stride(block->units), at_once = units_at_once(args, block->rows);
  for (int64_t done = 0; done < block->units; done += CPU_UNIT_STEP) {
    expert_block step = *block;
    step.first_unit += done;
    step.units = min64(CPU_UNIT_STEP, block->units - done);
    if (done % at_once == 0) multiply_up(args, block, step.first_unit, min64(at_once, block->units - done), x, own);
    activate_step(args, step, own, done % at_once, own->hidden + done, ld);
  }
  cpu_drop_rows(&args->routes, block, args->hidden_dropout, args->d_ff, block->first_unit, block->units, own->hidden,
                ld);
  return matrix_of(own->hidden, ld);
}

static void run_task(void *context, int64_t number, int64_t end, int thread) {
  const forward_job *job = context;
  const moe_experts_args *args = job->args;
  const cpu_expert_task *task = &job->schedule.tasks[number];
  buffers *own = cpu_workspace_of(job->buffers, thread);
  float *results = job->results + task->result_row * args->d_model;

  expert_block block = {task->expert, task->first_row, task->rows, task->first_unit, 0};
  cpu_matrix x = cpu_gather_tokens(args, &block, args->x, own->x, left_type(args->weight_format));
  cpu_weights down = weights_of(args->down, args->weight_format, task->expert, args->d_ff);
  for (int64_t done = 0; done < task->units; done += block.units) {
    block.first_unit = task->first_unit + done;
    block.units = min64(block_units(block.rows), task->units - done);
    multiply_by_weights(
        weights_from(down, 0, block.first_unit), true,
        (cpu_matmul){.m = block.rows,
                     .n = args->d_model,
                     .k = block.units,
                     .a = project_up(args, &block, x, own),
                     .bias = block.first_unit ? NULL : bias_of(args->down, args->weight_format, task->expert, 0),
                     .out = results,
                     .out_ld = args->d_model,
                     .accumulate = done > 0});
  }
  cpu_drop_rows(&args->routes, &block, args->output_dropout, args->d_model, 0, args->d_model, results, args->d_model);
}

// ---- A few rows for each expert, as in decoding. A share of the hidden units is only a piece of each row of `down`,
// which memory delivers slowly. So all units are made first, and then each task takes a like share of the outputs.

static void make_hidden(void *context, int64_t number, int64_t end, int thread) {
  const forward_job *job = context;
  const moe_experts_args *args = job->args;
  const cpu_expert_task *task = &job->schedule.tasks[number];
  buffers *own = cpu_workspace_of(job->buffers, thread);
  expert_block block = {task->expert, task->first_row, task->rows, task->first_unit, 0};
  cpu_matrix x = cpu_gather_tokens(args, &block, args->x, own->x, left_type(args->weight_format));
  for (int64_t done = 0; done < task->units; done += block.units) {
    block.first_unit = task->first_unit + done;
    block.units = min64(block_units(block.rows), task->units - done);
    cpu_unpack(job->hidden + block.first_row * args->d_ff + block.first_unit, MOE_FLOAT32, args->d_ff,
               project_up(args, &block, x, own), block.rows, block.units);
  }
}

static void make_outputs(void *context, int64_t number, int64_t end, int thread) {
  const forward_job *job = context;
  const moe_experts_args *args = job->args;
  const cpu_expert_task *task = &job->schedule.tasks[number];
  const expert_block block = {task->expert, task->first_row, task->rows, 0, args->d_ff};
  const int64_t first = task->first_unit * args->d_model / args->d_ff;
  const int64_t count = (task->first_unit + task->units) * args->d_model / args->d_ff - first;
  float *results = job->results + task->first_row * args->d_model + first;
  if (count == 0) return;
  multiply_by_weights(weights_from(weights_of(args->down, args->weight_format, task->expert, args->d_ff), first, 0),
                      true,
                      (cpu_matmul){.m = task->rows,
                                   .n = count,
                                   .k = args->d_ff,
                                   .a = matrix_of(job->hidden + task->first_row * args->d_ff, args->d_ff),
                                   .bias = bias_of(args->down, args->weight_format, task->expert, first),
                                   .out = results,
                                   .out_ld = args->d_model});
  cpu_drop_rows(&args->routes, &block, args->output_dropout, args->d_model, first, count, results, args->d_model);
}

static bool has_few_rows_in_shares(const cpu_schedule *schedule, const moe_experts_args *args) {
  for (int64_t number = 0; number < schedule->task_count; number++)
    if (schedule->tasks[number].rows > MAX_STREAMED) return false;
  return schedule->result_rows > args->routes.max_rows;
}

static moe_result run_apart(forward_job *job, moe_stream *stream) {
  const moe_experts_args *args = job->args;
  job->hidden = cpu_scratch(stream, args->routes.offsets[args->routes.experts] * args->d_ff, sizeof(float));
  if (!job->hidden) return CPU_NO_MEMORY;
  job->schedule.next_share = NULL;
  bool ran = cpu_run_by_expert(stream, args->up, args->projections, cpu_tasks_of(&job->schedule, make_hidden, job)) &&
             cpu_run_by_expert(stream, &args->down, 1, cpu_tasks_of(&job->schedule, make_outputs, job));
  return ran ? NULL : CPU_NO_WEIGHTS;
}

// ---- The kernel

static moe_result run_tasks(forward_job *job, moe_stream *stream) {
  if (has_few_rows_in_shares(&job->schedule, job->args)) return run_apart(job, stream);
  return cpu_run_schedule(&job->schedule, stream, job->args, run_task, job) ? NULL : CPU_NO_WEIGHTS;
}

moe_result cpu_experts(moe_stream *stream, const moe_experts_args *args) {
  forward_job job = {.args = args};
  if (!cpu_schedule_experts(&job.schedule, stream, args, CPU_TILE_ROWS)) return CPU_NO_MEMORY;
  size_t x_bytes = (size_t)(job.schedule.tile_rows * padded_stride(args->d_model)) * sizeof(float);
  job.results = cpu_scratch(stream, job.schedule.result_rows * args->d_model, sizeof(float));
  if (!job.results || !cpu_workspace_reserve(&job.buffers, stream, 1, sizeof(buffers) + x_bytes)) return CPU_NO_MEMORY;
  moe_result failure = run_tasks(&job, stream);
  if (!failure) cpu_combine_rows(args, &job.schedule, job.results, args->routes.weights, args->y);
  return failure;
}
