// The grouped linear layer, on the experts' matmul. No two tasks share an output, and the cuts depend on the shapes and
// the plan alone.
#include <stdlib.h>

#include "experts.h"

// A call is cut into about this many tasks, unless that would leave them with fewer multiplications than this.
enum { WANTED_TASKS = 32, MIN_TASK_WORK = 1 << 22 };

// Some of an expert's rows, by some columns of the result. For a weight's gradient: all its rows, by some outputs.
typedef struct {
  int64_t expert, first_row, rows, first_column, columns;
} task;

typedef struct {
  moe_grouped_linear_backward_args args;
  bool is_backward;
  task *tasks;
  cpu_workspace left, right;  // A tile of rows as float32, for each of the two matrices that a task reads or writes.
} linear_job;

// Lists the tasks for a result of `columns`, or with NULL only counts them. Each has at most `max_rows` rows.
static int64_t cut(task *tasks, const moe_grouped_linear_args *args, int64_t columns, int64_t max_rows) {
  const int32_t *offsets = args->routes.offsets;
  int64_t row_work = args->inputs * args->outputs, count = 0;
  int64_t task_work = max64(MIN_TASK_WORK, offsets[args->routes.experts] * row_work / WANTED_TASKS);
  for (int64_t expert = 0; expert < args->routes.experts; expert++) {
    int64_t all = offsets[expert + 1] - offsets[expert], height = all ? even_piece(all, max_rows, 1) : 0;
    for (int64_t row = 0; row < all; row += height) {
      int64_t rows = min64(height, all - row);
      int64_t width = round_up(ceil_div(columns, max64(1, rows * row_work / task_work)), CPU_UNIT_STEP);
      for (int64_t column = 0; column < columns; column += width, count++)
        if (tasks) tasks[count] = (task){expert, offsets[expert] + row, rows, column, min64(width, columns - column)};
    }
  }
  return count;
}

static int longest_first(const void *left, const void *right) {
  const task *a = left, *b = right;
  int64_t difference = b->rows * b->columns - a->rows * a->columns;
  return (difference > 0) - (difference < 0);
}

static int64_t expert_of_task(const void *job, int64_t number) {
  return ((const linear_job *)job)->tasks[number].expert;
}

// `read` is the projection whose weights the tasks read, or NULL.
static bool run_tasks(linear_job *job, moe_stream *stream, int64_t columns, int64_t max_rows,
                      const moe_projection *read, cpu_task *run) {
  int64_t count = cut(NULL, &job->args.forward, columns, max_rows);
  job->tasks = cpu_scratch(stream, count, sizeof(task));
  if (!job->tasks) return false;
  cut(job->tasks, &job->args.forward, columns, max_rows);
  qsort(job->tasks, (size_t)count, sizeof(task), longest_first);
  return cpu_run_by_expert(stream, read, read != NULL, (cpu_expert_tasks){count, run, job, expert_of_task, job});
}

// Part of a matrix [rows, width] as float32, with a stride that suits the caches. As bfloat16 it stays where it is.
static cpu_matrix part_as(moe_dtype type, float *to, const void *matrix, moe_dtype dtype, int64_t width, task part) {
  cpu_matrix from = matrix_from((cpu_matrix){matrix, dtype, width, false}, part.first_row, part.first_column);
  if (type == MOE_BFLOAT16) return from;
  cpu_pack(to, padded_stride(part.columns), from, part.rows, part.columns);
  return matrix_of(to, padded_stride(part.columns));
}

// out = in weight^T + bias, or backward grad_in = grad_out weight.
static void multiply_rows(void *context, int64_t number, int64_t end, int thread) {
  const linear_job *job = context;
  const moe_grouped_linear_args *args = &job->args.forward;
  const task *at = &job->tasks[number];
  const bool backward = job->is_backward;
  const int64_t depth = backward ? args->outputs : args->inputs, width = backward ? args->inputs : args->outputs;
  cpu_weights weights = weights_of(args->projection, args->weight_format, at->expert, args->inputs);
  cpu_matrix a = part_as(left_type(args->weight_format), cpu_workspace_of(job->left, thread),
                         backward ? job->args.grad_out : args->in, args->dtype, depth,
                         (task){.first_row = at->first_row, .rows = at->rows, .columns = depth});
  void *out = backward ? job->args.grad_in : args->out;
  float *staged = cpu_workspace_of(job->right, thread);
  for (int64_t done = 0; done < at->columns; done += BLOCK_UNITS) {
    int64_t column = at->first_column + done, columns = min64(BLOCK_UNITS, at->columns - done);
    cpu_weights part = backward ? weights_from(weights, 0, column) : weights_from(weights, column, 0);
    multiply_by_weights(
        part, !backward,
        (cpu_matmul){
            .m = at->rows,
            .n = columns,
            .k = depth,
            .a = a,
            .bias = backward ? NULL : bias_of(args->projection, args->weight_format, at->expert, column),
            .out = staged,
            .out_ld = padded_stride(columns),
            .b_goes_on = column + columns < width,
        });
    cpu_unpack(element_at(out, args->dtype, at->first_row * width + column), args->dtype, width,
               matrix_of(staged, padded_stride(columns)), at->rows, columns);
  }
}

// grad_weight (+)= grad_out^T in, and the bias's gradient, a tile of rows at a time.
static void multiply_weights(void *context, int64_t number, int64_t end, int thread) {
  const linear_job *job = context;
  const moe_grouped_linear_args *args = &job->args.forward;
  const moe_projection grad = job->args.grad_projection;
  const moe_dtype type = left_type(args->weight_format);
  const task *at = &job->tasks[number];
  for (int64_t done = 0, step = even_piece(at->rows, CPU_TILE_ROWS, 1); done < at->rows; done += step) {
    task tile = {at->expert, at->first_row + done, min64(step, at->rows - done), at->first_column, at->columns};
    bool accumulate = job->args.accumulate || done > 0;
    cpu_matrix g = part_as(grad.bias ? MOE_FLOAT32 : type, cpu_workspace_of(job->left, thread), job->args.grad_out,
                           args->dtype, args->outputs, tile);
    if (grad.bias)
      cpu_sum_rows((float *)grad.bias + at->expert * grad.bias_stride + at->first_column, accumulate, g, tile.rows,
                   at->columns, NULL);
    if (!grad.weight) continue;
    tile.first_column = 0;
    tile.columns = args->inputs;
    cpu_multiply(&(cpu_matmul){
        .m = at->columns,
        .n = args->inputs,
        .k = tile.rows,
        .a = matrix_transposed(g),
        .b = part_as(type, cpu_workspace_of(job->right, thread), args->in, args->dtype, args->inputs, tile),
        .out = (float *)grad.weight + at->expert * grad.weight_stride + at->first_column * args->inputs,
        .out_ld = args->inputs,
        .accumulate = accumulate,
        .in_pairs = multiplies_pairs(args->dtype),
    });
  }
}

static void clear_idle_experts(void *context, int64_t first, int64_t last, int thread) {
  const moe_grouped_linear_backward_args *backward = context;
  const moe_grouped_linear_args *args = &backward->forward;
  const moe_projection grad = backward->grad_projection;
  for (int64_t expert = first; expert < last; expert++) {
    if (args->routes.offsets[expert] < args->routes.offsets[expert + 1]) continue;
    size_t bias_bytes = (size_t)args->outputs * sizeof(float);
    if (grad.weight) memset((float *)grad.weight + expert * grad.weight_stride, 0, bias_bytes * (size_t)args->inputs);
    if (grad.bias) memset((float *)grad.bias + expert * grad.bias_stride, 0, bias_bytes);
  }
}

static bool reserve(linear_job *job, moe_stream *stream, int64_t left_width, int64_t right_width) {
  int64_t rows = min64(CPU_TILE_ROWS, job->args.forward.routes.max_rows);
  return cpu_workspace_reserve(&job->left, stream, rows * padded_stride(left_width), sizeof(float)) &&
         cpu_workspace_reserve(&job->right, stream, rows * padded_stride(right_width), sizeof(float));
}

moe_result cpu_grouped_linear(moe_stream *stream, const moe_grouped_linear_args *args) {
  linear_job job = {.args.forward = *args};
  clear_unused_rows(&args->routes, args->out, args->dtype, args->outputs);
  bool ran = reserve(&job, stream, args->inputs, BLOCK_UNITS) &&
             run_tasks(&job, stream, args->outputs, CPU_TILE_ROWS, &args->projection, multiply_rows);
  return ran ? NULL : CPU_NO_MEMORY;
}

moe_result cpu_grouped_linear_backward(moe_stream *stream, const moe_grouped_linear_backward_args *backward) {
  const moe_grouped_linear_args *args = &backward->forward;
  linear_job job = {.args = *backward, .is_backward = true};
  if (!reserve(&job, stream, args->outputs, max64(args->inputs, BLOCK_UNITS))) return CPU_NO_MEMORY;
  if (backward->grad_in) {
    clear_unused_rows(&args->routes, backward->grad_in, args->dtype, args->inputs);
    if (!run_tasks(&job, stream, args->inputs, CPU_TILE_ROWS, &args->projection, multiply_rows)) return CPU_NO_MEMORY;
  }
  if (!backward->grad_projection.weight && !backward->grad_projection.bias) return NULL;
  if (!backward->accumulate)
    cpu_parallel(args->routes.experts, cpu_grain(args->inputs * args->outputs), clear_idle_experts, (void *)backward);
  return run_tasks(&job, stream, args->outputs, INT32_MAX, NULL, multiply_weights) ? NULL : CPU_NO_MEMORY;
}
