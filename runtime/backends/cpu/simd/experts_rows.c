// The experts' rows on their way from the tokens and back.
#include "bundle.h"
#include "experts.h"

// The processor cannot guess which row comes next, so it is told the start of the one this many ahead.
enum { ROWS_AHEAD = 6, BYTES_AHEAD = 4 * CACHE_LINE };

cpu_matrix cpu_gather_tokens(const moe_experts_args *args, const expert_block *block, const void *from, float *to,
                             moe_dtype as) {
  const int64_t rows = block->rows, columns = args->d_model, per_float = (int64_t)(sizeof(float) / moe_dtype_size(as));
  const int64_t ld = padded_stride(ceil_div(columns, per_float));
  const moe_dtype dtype = args->dtype;
  const void *tokens[CPU_TILE_ROWS];
  for (int64_t r = 0; r < rows; r++)
    tokens[r] = element_at(from, dtype, token_of_row(&args->routes, block->first_row + r) * columns);
  for (int64_t r = 0; r < rows; r++) {
    prefetch(tokens[min64(r + ROWS_AHEAD, rows - 1)], BYTES_AHEAD);
    if (as == MOE_FLOAT32)
      WITH_FLOAT_TYPE(dtype, pack_row(to + r * ld, tokens[r], FLOAT_TYPE, columns));
    else
      memcpy(to + r * ld, tokens[r], (size_t)columns * moe_dtype_size(as));
  }
  return (cpu_matrix){to, as, ld * per_float, false};
}

void cpu_drop_rows(const moe_routes *routes, const expert_block *block, moe_dropout_mask mask, int64_t width,
                   int64_t first, int64_t count, float *rows, int64_t ld) {
  for (int64_t r = 0; mask.key && r < block->rows; r++) {
    int64_t index = (token_of_row(routes, block->first_row + r) * routes->experts + block->expert) * width + first;
    cpu_drop_run(mask, index, count, MOE_FLOAT32, rows + r * ld, rows + r * ld);
  }
}

void cpu_sum_rows(float *out, bool accumulate, cpu_matrix rows, int64_t count, int64_t columns, const float *weights) {
  if (!accumulate) memset(out, 0, (size_t)columns * sizeof *out);
  for (int64_t c = 0; c < columns; c += BUNDLE) {
    bundle sums = bundle_read(out, MOE_FLOAT32, c, columns - c);
    for (int64_t r = 0; r < count; r++) {
      bundle row = bundle_read(rows.data, MOE_FLOAT32, r * rows.ld + c, columns - c);
      UNROLL for (int v = 0; v < BUNDLE_VECTORS; v++) sums.part[v] += (weights ? weights[r] : 1) * row.part[v];
    }
    bundle_write(out, MOE_FLOAT32, c, columns - c, sums);
  }
}

// ---- Dispatch

CPU_INLINE void dispatch_row(const moe_dispatch_args *args, moe_dtype dtype, int64_t row) {
  const int64_t width = args->width, route = args->routes.route_of_row[row];
  const void *token = element_at(args->tokens, dtype, token_of_row(&args->routes, row) * width);
  const void *other = args->dots ? element_at(args->other_rows, dtype, row * width) : NULL;
  void *out = args->rows ? element_at(args->rows, dtype, row * width) : NULL;
  if (out && !other && !args->weighted) {
    memcpy(out, token, (size_t)width * moe_dtype_size(dtype));
    return;
  }
  const bundle weight = bundle_of(args->weighted ? args->routes.weights[route] : 1);
  vec dot = vec_of(0);
  for (int64_t c = 0; c < width; c += BUNDLE) {
    bundle values = bundle_read(token, dtype, c, width - c);
    if (other) dot += bundle_fold(bundle_times(values, bundle_read(other, dtype, c, width - c)));
    if (out) bundle_write(out, dtype, c, width - c, bundle_times(weight, values));
  }
  if (args->dots) args->dots[route] = vec_sum(dot);
}

static void dispatch_rows(void *context, int64_t first, int64_t last, int thread) {
  const moe_dispatch_args args = *(const moe_dispatch_args *)context;
  for (int64_t row = first; row < last; row++) {
    int64_t ahead = token_of_row(&args.routes, min64(row + ROWS_AHEAD, last - 1));
    prefetch(element_at(args.tokens, args.dtype, ahead * args.width), BYTES_AHEAD);
    WITH_FLOAT_TYPE(args.dtype, dispatch_row(&args, FLOAT_TYPE, row));
  }
}

moe_result cpu_dispatch(moe_stream *stream, const moe_dispatch_args *args) {
  if (args->dots) memset(args->dots, 0, (size_t)args->routes.routes * sizeof *args->dots);
  cpu_parallel(args->routes.offsets[args->routes.experts], cpu_grain(args->width), dispatch_rows, (void *)args);
  if (args->rows) clear_unused_rows(&args->routes, args->rows, args->dtype, args->width);
  return NULL;
}

// ---- Combine

typedef struct {
  moe_routes routes;
  int64_t width;
  moe_dtype row_dtype, dtype;
  const int64_t *next_share;  // As in cpu_schedule, or NULL if each route has one row.
  const void *rows;
  const float *weights;
  void *out;
} combine_job;

// Routes in the order of their tokens: token t has places first_place(t) to first_place(t + 1) - 1.
CPU_INLINE int64_t first_place(const moe_routes *routes, int64_t token) {
  return routes->token_of_route ? routes->token_offsets[token] : token * routes->top_k;
}

CPU_INLINE int64_t route_at(const moe_routes *routes, int64_t place) {
  return routes->token_of_route ? routes->token_routes[place] : place;
}

// `count` <= PANEL columns of one token.
CPU_INLINE void combine_columns(const combine_job *job, moe_dtype row_dtype, int64_t token, int64_t column,
                                int64_t count) {
  const moe_routes *routes = &job->routes;
  vec sums[TILE_VECTORS] = {0};
  for (int64_t place = first_place(routes, token); place < first_place(routes, token + 1); place++) {
    int64_t route = route_at(routes, place);
    for (int64_t row = routes->row_of_route[route]; row >= 0; row = job->next_share ? job->next_share[row] : -1) {
      const void *from = element_at(job->rows, row_dtype, row * job->width + column);
      const float weight = job->weights ? job->weights[route] : 1;
      UNROLL for (int64_t v = 0; v < TILE_VECTORS; v++) {
        if (v * LANES < count) sums[v] += weight * vec_read(from, row_dtype, v * LANES, count - v * LANES);
      }
    }
  }
  UNROLL for (int64_t v = 0; v < TILE_VECTORS; v++) {
    if (v * LANES < count)
      vec_write(job->out, job->dtype, token * job->width + column + v * LANES, count - v * LANES, sums[v]);
  }
}

CPU_INLINE void combine_token(const combine_job *job, moe_dtype row_dtype, int64_t token) {
  int64_t column = 0;
  for (; column + PANEL <= job->width; column += PANEL) combine_columns(job, row_dtype, token, column, PANEL);
  if (column < job->width) combine_columns(job, row_dtype, token, column, job->width - column);
}

static void combine_tokens(void *context, int64_t first, int64_t last, int thread) {
  const combine_job job = *(const combine_job *)context;
  const moe_routes *routes = &job.routes;
  for (int64_t token = first, ahead = first_place(routes, first); token < last; token++) {
    for (; ahead < min64(first_place(routes, token + 1) + ROWS_AHEAD, first_place(routes, last)); ahead++) {
      int64_t row = routes->row_of_route[route_at(routes, ahead)];
      if (row >= 0) prefetch(element_at(job.rows, job.row_dtype, row * job.width), BYTES_AHEAD);
    }
    WITH_FLOAT_TYPE(job.row_dtype, combine_token(&job, FLOAT_TYPE, token));
  }
}

static void combine(combine_job job, int64_t rows) {
  int64_t rows_per_token = 1 + rows / max64(1, job.routes.tokens);
  cpu_parallel(job.routes.tokens, cpu_grain(rows_per_token * job.width), combine_tokens, &job);
}

void cpu_combine_rows(const moe_experts_args *args, const cpu_schedule *schedule, const float *results,
                      const float *weights, void *out) {
  combine(
      (combine_job){args->routes, args->d_model, MOE_FLOAT32, args->dtype, schedule->next_share, results, weights, out},
      schedule->result_rows);
}

moe_result cpu_combine(moe_stream *stream, const moe_combine_args *args) {
  const float *weights = args->weighted ? args->routes.weights : NULL;
  combine((combine_job){args->routes, args->width, args->dtype, args->dtype, NULL, args->rows, weights, args->tokens},
          args->routes.max_rows);
  return NULL;
}
