// Dense matmuls: blocks of the result are shared among the threads. A small result with a long inner dimension, such
// as a weight's gradient, has too few blocks, so that dimension is cut into parts whose results are then summed.
#include "kernels.h"
#include "matmul.h"

enum {
  BLOCK_ROWS = 288,  // With BLOCK_DEPTH, a block of a that fits the second-level cache.
  BLOCK_DEPTH = 256,
  BLOCK_COLUMNS = 512,
  SHORT_BLOCK = 8 * TILE_ROWS,  // Too few rows to repay cutting further, or staging.
  ENOUGH_TASKS = 8,
  MAX_PARTS = 32,
  TASK_MULTIPLIES = 1 << 18,  // The fewest multiplications worth a task.
  SMALL_RESULT = 1 << 16,
};

typedef struct {
  moe_gemm_args args;
  moe_dtype a_dtype, b_dtype;
  bool in_pairs;
  int64_t block_rows, block_columns, part_depth;
  int64_t row_blocks, column_blocks, parts;
  float *partials;  // [parts, batch, m, n], when parts > 1.
  // Blocks go through a thread's own float32 buffers when they are bfloat16, or when their stride would thrash a cache.
  bool stages_a, stages_out;
  cpu_workspace staged_a, staged_out;
} gemm_job;

static cpu_matrix matrix_in_batch(moe_matrix matrix, moe_dtype dtype, int64_t batch) {
  return (cpu_matrix){element_at(matrix.data, dtype, batch * matrix.batch_stride), dtype, matrix.ld, matrix.transposed};
}

// A float32 copy that is stored the same way round, unless the matmul would transpose it anyway.
static cpu_matrix stage(float *buffer, const cpu_matmul *product, cpu_matrix matrix) {
  const int64_t rows = product->m, columns = product->k;
  bool transposed = matrix.transposed && !turns_left_side(product->n, columns);
  int64_t length = transposed ? rows : columns;
  if (transposed) matrix.transposed = false;
  cpu_pack(buffer, padded_stride(length), matrix, transposed ? columns : rows, length);
  return (cpu_matrix){buffer, MOE_FLOAT32, padded_stride(length), transposed};
}

static void multiply_in_steps(const gemm_job *job, cpu_matmul whole, int thread) {
  if (!job->stages_a) {
    cpu_multiply(&whole);
    return;
  }
  cpu_matmul step = whole;
  for (int64_t depth = 0; depth == 0 || depth < whole.k; depth += BLOCK_DEPTH) {
    step.k = min64(BLOCK_DEPTH, whole.k - depth);
    step.a = stage(cpu_workspace_of(job->staged_a, thread), &step, matrix_from(whole.a, 0, depth));
    step.b = matrix_from(whole.b, depth, 0);
    cpu_multiply(&step);
    step.bias = NULL;
    step.accumulate = true;
  }
}

static void multiply_block(const gemm_job *job, int64_t part, int64_t batch, int64_t row, int64_t column, int thread) {
  const moe_gemm_args *args = &job->args;
  int64_t depth = part * job->part_depth, at = ((part * args->batch + batch) * args->m + row) * args->n + column;
  cpu_matmul product = {
      .m = min64(job->block_rows, args->m - row),
      .n = min64(job->block_columns, args->n - column),
      .k = min64(job->part_depth, args->k - depth),
      .a = matrix_from(matrix_in_batch(args->a, job->a_dtype, batch), row, depth),
      .b = matrix_from(matrix_in_batch(args->b, job->b_dtype, batch), depth, column),
      .bias = args->bias && part == 0 ? element_at(args->bias, args->dtype, column) : NULL,
      .out_ld = args->n,
      .accumulate = args->accumulate && job->parts == 1,
      .in_pairs = job->in_pairs,
  };
  if (!job->stages_out) {
    product.out = (job->parts > 1 ? job->partials : (float *)args->out) + at;
    multiply_in_steps(job, product, thread);
    return;
  }
  void *out = element_at(args->out, args->out_dtype, at);
  product.out = cpu_workspace_of(job->staged_out, thread);
  product.out_ld = padded_stride(product.n);
  if (args->accumulate)
    cpu_pack(product.out, product.out_ld, (cpu_matrix){out, args->out_dtype, args->n, false}, product.m, product.n);
  multiply_in_steps(job, product, thread);
  cpu_unpack(out, args->out_dtype, args->n, matrix_of(product.out, product.out_ld), product.m, product.n);
}

static void multiply_blocks(void *context, int64_t first, int64_t last, int thread) {
  const gemm_job *job = context;
  for (int64_t item = first; item < last; item++) {
    int64_t band = item / job->column_blocks, matrix = band / job->row_blocks;
    multiply_block(job, matrix / job->args.batch, matrix % job->args.batch, band % job->row_blocks * job->block_rows,
                   item % job->column_blocks * job->block_columns, thread);
  }
}

static void sum_parts(void *context, int64_t first, int64_t last, int thread) {
  const gemm_job *job = context;
  const moe_gemm_args *args = &job->args;
  int64_t size = args->batch * args->m * args->n;
  for (int64_t at = first; at < last; at += LANES) {
    vec sum = args->accumulate ? vec_read(args->out, args->out_dtype, at, last - at) : vec_of(0);
    for (int64_t part = 0; part < job->parts; part++)
      sum += vec_read(job->partials, MOE_FLOAT32, part * size + at, last - at);
    vec_write(args->out, args->out_dtype, at, last - at, sum);
  }
}

static int64_t count_blocks(gemm_job *job) {
  job->row_blocks = ceil_div(job->args.m, job->block_rows);
  job->column_blocks = ceil_div(job->args.n, job->block_columns);
  return job->parts * job->args.batch * job->row_blocks * job->column_blocks;
}

// The cuts set the order of each sum, so they depend on the shape alone.
static int64_t cut_into_blocks(gemm_job *job) {
  const moe_gemm_args *args = &job->args;
  bool has_parts =
      args->batch * args->m * args->n <= SMALL_RESULT && args->k >= 2 * max64(BLOCK_DEPTH, max64(args->m, args->n));
  job->part_depth = has_parts ? max64(BLOCK_DEPTH, ceil_div(args->k, MAX_PARTS)) : max64(args->k, 1);
  job->parts = max64(1, args->k / job->part_depth);
  job->part_depth = ceil_div(args->k, job->parts);
  job->block_rows = even_piece(args->m, BLOCK_ROWS, TILE_ROWS);
  job->block_columns = even_piece(args->n, BLOCK_COLUMNS, PANEL);
  while (count_blocks(job) < ENOUGH_TASKS &&
         min64(job->block_rows, args->m) * job->block_columns * job->part_depth / 2 >= TASK_MULTIPLIES) {
    if (job->block_columns > PANEL && 2 * job->block_columns >= job->block_rows)
      job->block_columns = round_up(job->block_columns / 2, PANEL);
    else if (job->block_rows > SHORT_BLOCK)
      job->block_rows = round_up(job->block_rows / 2, TILE_ROWS);
    else
      break;
  }
  return count_blocks(job);
}

static bool reserve(gemm_job *job, moe_stream *stream) {
  const moe_gemm_args *args = &job->args;
  int64_t staged = padded_stride(BLOCK_ROWS) * padded_stride(BLOCK_DEPTH);  // Either way round.
  if (job->stages_a && !cpu_workspace_reserve(&job->staged_a, stream, staged, sizeof(float))) return false;
  if (job->parts > 1) {
    job->partials = cpu_scratch(stream, job->parts * args->batch * args->m * args->n, sizeof(float));
    return job->partials != NULL;
  }
  return !job->stages_out || cpu_workspace_reserve(&job->staged_out, stream,
                                                   job->block_rows * padded_stride(job->block_columns), sizeof(float));
}

static void choose_staging(gemm_job *job) {
  const moe_gemm_args *args = &job->args;
  bool is_tall = args->m > SHORT_BLOCK;
  job->stages_a = job->a_dtype != MOE_FLOAT32 || (is_tall && args->a.ld > BLOCK_DEPTH && job->block_columns > PANEL);
  job->stages_a &= !job->in_pairs;  // Such a matmul makes its own copies.
  job->stages_out = job->parts == 1 &&
                    (args->out_dtype != MOE_FLOAT32 || (is_tall && args->n > BLOCK_COLUMNS && args->k > BLOCK_DEPTH));
}

static moe_result multiply(moe_stream *stream, const moe_gemm_args *args, moe_dtype a_dtype, moe_dtype b_dtype) {
  int64_t size = args->batch * args->m * args->n;
  if (size == 0) return NULL;
  gemm_job job = {.args = *args, .a_dtype = a_dtype, .b_dtype = b_dtype};
  job.in_pairs = multiplies_pairs(a_dtype) && multiplies_pairs(b_dtype);
  int64_t blocks = cut_into_blocks(&job);
  choose_staging(&job);
  if (!reserve(&job, stream)) return CPU_NO_MEMORY;
  int64_t block_products = job.block_rows * job.block_columns * (job.part_depth + 8);
  cpu_parallel(blocks, max64(1, TASK_MULTIPLIES / block_products), multiply_blocks, &job);
  if (job.parts > 1) cpu_parallel(size, round_up(cpu_grain(job.parts), LANES), sum_parts, &job);
  return NULL;
}

moe_result cpu_gemm(moe_stream *stream, const moe_gemm_args *args) {
  return multiply(stream, args, args->dtype, args->dtype);
}

moe_result cpu_mixed_gemm(moe_stream *stream, const moe_mixed_gemm_args *args) {
  return multiply(stream, &args->gemm, args->a_dtype, args->b_dtype);
}
