// An embedding bag. Both directions add up scaled rows in runs: forward, a bag's rows of the table; backward, the
// gradients of the bags that hold an id. The rows lie anywhere, so each is asked for well before it is needed.
#include "kernels.h"

// Adding a row takes only a few cycles, so the one that is asked for lies further ahead than elsewhere.
enum { BLOCK = 8, TERMS_AHEAD = 2 * PREFETCHED_ROWS, RUNS_AHEAD = 8 };

// Writing a run's sum costs about as much as adding this many terms. A task starts with nothing prefetched, so it is
// long.
enum { RUN_COST = 2, TASK_ELEMENTS = 1 << 17 };

// Run r adds up terms bounds[r] to bounds[r + 1] - 1. Only one of the two directions is given.
typedef struct {
  const moe_bag_args *forward;
  const moe_bag_backward_args *backward;
  int64_t runs, width, task_cost;
  const int32_t *bounds;
} sums_job;

static int64_t cost_before(const sums_job *job, int64_t run) {
  return job->bounds[run] - job->bounds[0] + RUN_COST * run;
}

// Tasks are cut by cost, as one id may be held by most of a batch.
static int64_t first_run_of(const sums_job *job, int64_t task) {
  int64_t low = 0, high = job->runs;
  while (low < high) {
    int64_t middle = (low + high) / 2;
    if (cost_before(job, middle) < task * job->task_cost)
      low = middle + 1;
    else
      high = middle;
  }
  return low;
}

static void share_out(sums_job job, cpu_task *task) {
  job.task_cost = max64(1, TASK_ELEMENTS / max64(job.width, LANES));
  cpu_parallel(ceil_div(cost_before(&job, job.runs), job.task_cost), 1, task, &job);
}

// What the loop over terms reads. It is a copy, which no store can change, so it stays in registers.
typedef struct {
  bool is_forward, by_frequency;
  moe_dtype dtype;
  int64_t width;
  const void *matrix;
  void *out;
  const int32_t *bounds, *places;
  const int32_t *list;  // By term: forward its place in `table_rows`, and backward its entry.
  const int64_t *table_rows;
  const int32_t *bag_of_entry;
  const float *shares;
} terms;

// Or -1.
CPU_INLINE int64_t row_of(terms t, int32_t j) {
  int32_t at = t.list[j];
  if (t.is_forward) return at < 0 ? -1 : t.table_rows[at];
  return t.bag_of_entry ? t.bag_of_entry[at] : at;
}

CPU_INLINE float factor_of(terms t, int32_t j) { return t.shares ? t.shares[t.is_forward ? j : t.list[j]] : 1; }

CPU_INLINE int64_t place_of(const int32_t *places, int64_t run) { return places ? places[run] : run; }

// `vectors` stay in registers over the whole run. The task ends before run `last`.
CPU_INLINE void add_columns(terms t, int64_t run, int64_t column, int vectors, int64_t last) {
  const moe_dtype out_dtype = t.is_forward ? t.dtype : MOE_FLOAT32;
  const int64_t left = vectors > 1 ? LANES : t.width - column;
  const int32_t first = t.bounds[run], end = t.bounds[run + 1], last_term = t.bounds[last] - 1;
  vec sums[BLOCK] = {0};
  for (int32_t j = first; j < end; j++) {
    int64_t ahead = row_of(t, (int32_t)min64((int64_t)j + TERMS_AHEAD, last_term)), row = row_of(t, j);
    prefetch_far(element_at(t.matrix, t.dtype, max64(ahead, 0) * t.width + column),
                 vectors * LANES * (int)moe_dtype_size(t.dtype));
    if (row < 0) continue;
    float factor = factor_of(t, j);
    UNROLL for (int v = 0; v < vectors; v++) {
      sums[v] += factor * vec_read(t.matrix, t.dtype, row * t.width + column + (int64_t)v * LANES, left);
    }
  }
  int64_t at = place_of(t.places, run) * t.width + column;
  int64_t ahead = place_of(t.places, min64(run + RUNS_AHEAD, last - 1)) * t.width + column;
  prefetch_far(element_at(t.out, out_dtype, ahead), vectors * LANES * (int)moe_dtype_size(out_dtype));
  UNROLL for (int v = 0; v < vectors; v++) {
    if (t.by_frequency) sums[v] /= (float)max64(end - first, 1);
    vec_write(t.out, out_dtype, at + (int64_t)v * LANES, left, sums[v]);
  }
}

CPU_INLINE void add_runs(terms t, moe_dtype dtype, int64_t first, int64_t last) {
  t.dtype = dtype;
  for (int32_t j = t.bounds[first]; j < min64((int64_t)t.bounds[first] + TERMS_AHEAD, t.bounds[last]); j++)
    prefetch_row(t.matrix, row_of(t, j), t.width * (int64_t)moe_dtype_size(dtype));
  for (int64_t run = first; run < last; run++)
    for (int64_t column = 0, left = t.width; left > 0; left = t.width - column) {
      int vectors = left >= (int64_t)BLOCK * LANES ? BLOCK : left >= (int64_t)BLOCK / 2 * LANES ? BLOCK / 2 : 1;
      if (vectors == BLOCK)
        add_columns(t, run, column, BLOCK, last);
      else if (vectors == BLOCK / 2)
        add_columns(t, run, column, BLOCK / 2, last);
      else
        add_columns(t, run, column, 1, last);
      column += (int64_t)vectors * LANES;
    }
}

// ---- Forward

CPU_INLINE void list_bag(const moe_bag_args *args, terms t, int64_t bag) {
  int32_t first = t.bounds[bag], end = t.bounds[bag + 1], place = (int32_t)place_of(t.places, bag), size = 0;
  for (int32_t p = first; p < end; p++) {
    bool counts = row_of(t, p) >= 0;
    args->bag_of_entry[p] = counts ? place : -1;
    args->shares[p] = args->weights ? args->weights[p] : 1;
    size += counts;
  }
  if (args->mode != MOE_BAG_MEAN) return;
  for (int32_t p = first; p < end; p++) args->shares[p] = 1 / (float)max64(size, 1);
}

static void take_largest(const moe_bag_args *args, terms t, int64_t bag) {
  for (int64_t column = 0; column < args->width; column += LANES) {
    int64_t left = args->width - column, at = place_of(t.places, bag) * args->width + column;
    vec best = {0};
    ivec winners = (ivec){0} - 1;
    for (int32_t p = args->bounds[bag]; p < args->bounds[bag + 1]; p++) {
      int64_t row = row_of(t, p);
      if (row < 0) continue;
      vec value = vec_read(args->table, args->dtype, row * args->width + column, left);
      ivec wins = (winners < 0) | (value > best) | (vec_is_nan(value) & ~vec_is_nan(best));
      best = vec_select(wins, value, best);
      winners = (wins & p) | (~wins & winners);
    }
    vec_write(args->out, args->dtype, at, left, best);
    vec_write(args->winners, MOE_FLOAT32, at, left, (vec)winners);
  }
}

static void reduce_bags(void *context, int64_t task, int64_t next_task, int thread) {
  const sums_job *job = context;
  const moe_bag_args args = *job->forward;
  const int64_t first = first_run_of(job, task), last = first_run_of(job, next_task);
  const terms t = {
      .is_forward = true,
      .width = args.width,
      .matrix = args.table,
      .out = args.out,
      .bounds = args.bounds,
      .places = args.places,
      .list = args.members,
      .table_rows = args.rows,
      .shares = args.shares,
  };
  for (int64_t bag = first; bag < last; bag++) list_bag(&args, t, bag);
  if (args.mode == MOE_BAG_MAX)
    for (int64_t bag = first; bag < last; bag++) take_largest(&args, t, bag);
  else
    WITH_FLOAT_TYPE(args.dtype, add_runs(t, FLOAT_TYPE, first, last));
}

moe_result cpu_bag(moe_stream *stream, const moe_bag_args *args) {
  share_out((sums_job){.forward = args, .runs = args->bags, .width = args->width, .bounds = args->bounds}, reduce_bags);
  return NULL;
}

// ---- Backward

static void add_winnings(const moe_bag_backward_args *args, terms t, int64_t u) {
  int32_t first = args->starts[u], end = args->starts[u + 1];
  for (int64_t column = 0; column < args->width; column += LANES) {
    int64_t left = args->width - column;
    vec sum = {0};
    for (int32_t j = first; j < end; j++) {
      if (row_of(t, j) < 0) continue;
      int64_t at = row_of(t, j) * args->width + column;
      ivec won = (ivec)vec_read(args->winners, MOE_FLOAT32, at, left) == args->order[j];
      sum += vec_select(won, factor_of(t, j) * vec_read(args->grad_out, args->dtype, at, left), vec_of(0));
    }
    if (args->by_frequency) sum /= (float)max64(end - first, 1);
    vec_write(args->grad_rows, MOE_FLOAT32, u * args->width + column, left, sum);
  }
}

static void sum_gradients(void *context, int64_t task, int64_t next_task, int thread) {
  const sums_job *job = context;
  const moe_bag_backward_args args = *job->backward;
  const int64_t first = first_run_of(job, task), last = first_run_of(job, next_task);
  const terms t = {
      .by_frequency = args.by_frequency,
      .width = args.width,
      .matrix = args.grad_out,
      .out = args.grad_rows,
      .bounds = args.starts,
      .list = args.order,
      .bag_of_entry = args.bag_of_entry,
      .shares = args.shares,
  };
  if (args.winners)
    for (int64_t u = first; u < last; u++) add_winnings(&args, t, u);
  else
    WITH_FLOAT_TYPE(args.dtype, add_runs(t, FLOAT_TYPE, first, last));
}

moe_result cpu_bag_backward(moe_stream *stream, const moe_bag_backward_args *args) {
  share_out((sums_job){.backward = args, .runs = args->distinct, .width = args->width, .bounds = args->starts},
            sum_gradients);
  return NULL;
}
