// Dense layers with quantized weights. A task is a block of the result, summed over the whole depth in one order.
#include "kernels.h"
#include "weights.h"

enum {
  BLOCK_ROWS = 288,
  BLOCK_COLUMNS = 512,
  STAGED_FLOATS = 1 << 16,  // Of the left side at a time, which then fits the second-level cache.
  COLUMN_STEP = 64,
  ENOUGH_TASKS = 8,
  TASK_MULTIPLIES = 1 << 17,  // The fewest multiplications worth a task.
};

typedef struct {
  moe_quantized_linear_args args;
  int64_t depth, width;  // Of `in` and of `out`.
  int64_t block_rows, block_columns, block_depth, column_blocks;
  cpu_workspace left, sums;
} linear_job;

static void multiply_blocks(void *context, int64_t first, int64_t last, int thread) {
  const linear_job *job = context;
  const moe_quantized_linear_args *args = &job->args;
  const moe_dtype dtype = args->format.dtype;
  const cpu_weights weights = {args->weight, args->format, args->inputs, 0};
  float *left = cpu_workspace_of(job->left, thread);
  for (int64_t item = first; item < last; item++) {
    const int64_t row = item / job->column_blocks * job->block_rows,
                  column = item % job->column_blocks * job->block_columns;
    cpu_matmul step = {
        .m = min64(job->block_rows, args->rows - row),
        .n = min64(job->block_columns, job->width - column),
        .a = matrix_of(left, padded_stride(job->block_depth)),
        .out = cpu_workspace_of(job->sums, thread),
        .out_ld = padded_stride(job->block_columns),
    };
    for (int64_t done = 0; done < job->depth; done += job->block_depth) {
      step.k = min64(job->block_depth, job->depth - done);
      step.bias = args->bias && done == 0 ? element_at(args->bias, dtype, column) : NULL;
      step.accumulate = done > 0;
      cpu_pack(left, step.a.ld, matrix_from((cpu_matrix){args->in, dtype, job->depth, false}, row, done), step.m,
               step.k);
      multiply_by_weights(args->backward ? weights_from(weights, done, column) : weights_from(weights, column, done),
                          !args->backward, step);
    }
    cpu_unpack(element_at(args->out, dtype, row * job->width + column), dtype, job->width,
               matrix_of(step.out, step.out_ld), step.m, step.n);
  }
}

moe_result cpu_quantized_linear(moe_stream *stream, const moe_quantized_linear_args *args) {
  if (args->rows == 0) return NULL;
  linear_job job = {.args = *args};
  job.depth = args->backward ? args->outputs : args->inputs;
  job.width = args->backward ? args->inputs : args->outputs;
  job.block_rows = even_piece(args->rows, BLOCK_ROWS, 1);
  job.block_depth = even_piece(job.depth, max64(256, STAGED_FLOATS / job.block_rows), 256);
  job.block_columns = even_piece(job.width, BLOCK_COLUMNS, COLUMN_STEP);
  const int64_t row_blocks = ceil_div(args->rows, job.block_rows);
  while (job.block_columns > COLUMN_STEP && row_blocks * ceil_div(job.width, job.block_columns) < ENOUGH_TASKS &&
         job.block_rows * job.block_columns * job.depth / 2 >= TASK_MULTIPLIES)
    job.block_columns = round_up(job.block_columns / 2, COLUMN_STEP);
  job.column_blocks = ceil_div(job.width, job.block_columns);
  if (!cpu_workspace_reserve(&job.left, stream, job.block_rows * padded_stride(job.block_depth), sizeof(float)) ||
      !cpu_workspace_reserve(&job.sums, stream, job.block_rows * padded_stride(job.block_columns), sizeof(float)))
    return CPU_NO_MEMORY;
  cpu_parallel(row_blocks * job.column_blocks, 1, multiply_blocks, &job);
  return NULL;
}

static void dequantize_rows(void *context, int64_t first, int64_t last, int thread) {
  enum { PIECE = 1024 };
  const moe_dequantize_args *args = context;
  const cpu_weights weights = {args->weight, args->format, args->inputs, 0};
  float values[PIECE];
  for (int64_t row = first; row < last; row++)
    for (int64_t column = 0; column < args->inputs; column += PIECE) {
      const int64_t count = min64(PIECE, args->inputs - column);
      cpu_widen_weights(values, 0, weights_from(weights, row, column), 1, count);
      cpu_unpack(element_at(args->values, args->format.dtype, row * args->inputs + column), args->format.dtype, 0,
                 matrix_of(values, 0), 1, count);
    }
}

moe_result cpu_dequantize(moe_stream *stream, const moe_dequantize_args *args) {
  cpu_parallel(args->rows, cpu_grain(args->inputs), dequantize_rows, (void *)args);
  return NULL;
}
