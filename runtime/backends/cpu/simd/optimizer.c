// An optimizer's step. The gradients of all parameters count as one long array, so that small ones share a task.
#include "kernels.h"

enum { SQUARES_GRAIN = 16384, UPDATE_GRAIN = 4096 };

typedef struct {
  const moe_update_item *items;
  int64_t count;
  int64_t *starts;  // [count + 1]: each item's place in the long array.
} item_list;

static item_list list_items(const moe_update_item *items, int64_t count, int64_t *starts) {
  starts[0] = 0;
  for (int64_t i = 0; i < count; i++) starts[i + 1] = starts[i] + items[i].count;
  return (item_list){items, count, starts};
}

// Neighbouring elements of one item's gradient.
typedef struct {
  const moe_update_item *item;
  int64_t first, count;
} stretch;

// The longest stretch that starts at `first` in the long array and ends by `last`.
static stretch stretch_at(const item_list *list, int64_t first, int64_t last) {
  int64_t low = 0, high = list->count;
  while (high - low > 1) {
    int64_t middle = (low + high) / 2;
    *(list->starts[middle] <= first ? &low : &high) = middle;
  }
  return (stretch){&list->items[low], first - list->starts[low], min64(last, list->starts[low + 1]) - first};
}

// ---- The norm

typedef struct {
  item_list list;
  double *sums;  // One for each task.
} squares_job;

static void sum_squares_range(void *context, int64_t first, int64_t last, int thread) {
  const squares_job *job = context;
  vec sums = vec_of(0);
  for (int64_t at = first; at < last;) {
    stretch part = stretch_at(&job->list, at, last);
    for (int64_t i = 0; i < part.count; i += LANES) {
      vec grad = vec_read(part.item->grad, MOE_FLOAT32, part.first + i, part.count - i);
      sums += grad * grad;
    }
    at += part.count;
  }
  job->sums[first / SQUARES_GRAIN] = vec_sum(sums);
}

moe_result cpu_sum_squares(moe_stream *stream, const moe_sum_squares_args *args) {
  int64_t *starts = cpu_scratch(stream, args->item_count + 1, sizeof *starts);
  if (!starts) return CPU_NO_MEMORY;
  squares_job job = {.list = list_items(args->items, args->item_count, starts)};
  int64_t elements = job.list.starts[args->item_count], tasks = ceil_div(elements, SQUARES_GRAIN);
  job.sums = cpu_scratch(stream, tasks, sizeof *job.sums);
  if (!job.sums) return CPU_NO_MEMORY;
  cpu_parallel(elements, SQUARES_GRAIN, sum_squares_range, &job);
  double total = 0;
  for (int64_t task = 0; task < tasks; task++) total += job.sums[task];
  *args->out = (float)total;
  return NULL;
}

moe_result cpu_begin_step(moe_stream *stream, const moe_begin_step_args *args) {
  const cpu_device *device = stream->state;
  float norm = *args->norm = sqrtf(*args->sum_squares);
  if (!isfinite(norm)) cpu_raise(stream, args->fault, 0, 0);
  if (isfinite(norm) && device->fault.kind == MOE_FAULT_NONE) {
    *args->scale = fminf(1, args->max_norm / (norm + 1e-6f));
    ++*args->step;
  } else {
    *args->scale = -1;
    ++*args->skipped;
  }
  return NULL;
}

// ---- The update

// The settings, with all that is the same for every element worked out in double.
typedef struct {
  moe_update_rule rule;
  bool nesterov;
  float scale, lr, decay, eps, beta1, beta2;
  float gain1, gain2;                        // 1 - beta
  float shrink, corrected_lr, v_correction;  // AdamW: 1 - lr * decay, lr / (1 - beta1^t), 1 / (1 - beta2^t)
} coefficients;

typedef struct {
  item_list list;
  coefficients with;
} update_job;

// moment = keep * moment + addition
CPU_INLINE vec advance(float *moment, int64_t at, int64_t left, float keep, vec addition) {
  vec value = keep * vec_read(moment, MOE_FLOAT32, at, left) + addition;
  vec_write(moment, MOE_FLOAT32, at, left, value);
  return value;
}

CPU_INLINE vec updated(const coefficients *with, const moe_update_item *item, int64_t at, int64_t left, vec g) {
  vec w = vec_read(item->master, MOE_FLOAT32, at, left);
  if (with->rule == MOE_ADAMW) {
    vec m = advance(item->exp_avg, at, left, with->beta1, with->gain1 * g);
    vec v = advance(item->exp_avg_sq, at, left, with->beta2, with->gain2 * g * g);
    return w * with->shrink - with->corrected_lr * m / (vec_sqrt(v * with->v_correction) + with->eps);
  }
  g += with->decay * w;
  if (with->rule == MOE_ADAGRAD)
    return w - with->lr * g / (vec_sqrt(advance(item->exp_avg_sq, at, left, 1, g * g)) + with->eps);
  if (!item->exp_avg) return w - with->lr * g;
  vec momentum = advance(item->exp_avg, at, left, with->beta1, g);
  return w - with->lr * (with->nesterov ? g + with->beta1 * momentum : momentum);
}

// The stretch's gradients belong to the parameter's elements from `start` on.
CPU_INLINE void update_stretch(const coefficients *with, stretch part, int64_t start) {
  const moe_update_item *item = part.item;
  for (int64_t i = 0; i < part.count; i += LANES) {
    int64_t left = part.count - i;
    vec w = updated(with, item, start + i, left, with->scale * vec_read(item->grad, MOE_FLOAT32, part.first + i, left));
    vec_write(item->master, MOE_FLOAT32, start + i, left, w);
    if (item->rounded) vec_write(item->rounded, MOE_BFLOAT16, start + i, left, w);
  }
}

CPU_INLINE void update_rows(const coefficients *with, stretch part) {
  const moe_update_item *item = part.item;
  int64_t width = item->width, row_bytes = width * (int64_t)sizeof(float), end = part.first + part.count;
  for (int64_t i = part.first / width, at = part.first; at < end; at = ++i * width) {
    if ((i + PREFETCHED_ROWS) * width < item->count) {
      prefetch_row(item->grad, i + PREFETCHED_ROWS, row_bytes);
      prefetch_row(item->master, item->rows[i + PREFETCHED_ROWS], row_bytes);
      prefetch_row(item->exp_avg, item->rows[i + PREFETCHED_ROWS], row_bytes);
      prefetch_row(item->exp_avg_sq, item->rows[i + PREFETCHED_ROWS], row_bytes);
    }
    if (item->rows[i] >= 0)
      update_stretch(with, (stretch){item, at, min64(end, (i + 1) * width) - at}, at + (item->rows[i] - i) * width);
  }
}

// Each rule gets a loop of its own, since a short row cannot repay the choice.
CPU_INLINE void update_by_rule(coefficients with, moe_update_rule rule, moe_update_item item, stretch part) {
  with.rule = rule;
  part.item = &item;  // No store can change a copy, so its fields stay in registers.
  if (item.rows)
    update_rows(&with, part);
  else
    update_stretch(&with, part, part.first);
}

static void update_range(void *context, int64_t first, int64_t last, int thread) {
  const update_job *job = context;
  for (int64_t at = first; at < last;) {
    stretch part = stretch_at(&job->list, at, last);
    switch (job->with.rule) {
      case MOE_SGD: update_by_rule(job->with, MOE_SGD, *part.item, part); break;
      case MOE_ADAGRAD: update_by_rule(job->with, MOE_ADAGRAD, *part.item, part); break;
      case MOE_ADAMW: update_by_rule(job->with, MOE_ADAMW, *part.item, part); break;
    }
    at += part.count;
  }
}

static coefficients coefficients_of(const moe_update_group *args) {
  const moe_update_settings *settings = &args->settings;
  double lr = *args->lr, step = (double)*args->step;
  return (coefficients){
      .rule = settings->rule,
      .nesterov = settings->nesterov,
      .scale = *args->scale,
      .lr = *args->lr,
      .decay = settings->decay,
      .eps = settings->eps,
      .beta1 = (float)settings->beta1,
      .beta2 = (float)settings->beta2,
      .gain1 = (float)(1 - settings->beta1),
      .gain2 = (float)(1 - settings->beta2),
      .shrink = (float)(1 - lr * settings->decay),
      .corrected_lr = (float)(lr / (1 - pow(settings->beta1, step))),
      .v_correction = (float)(1 / (1 - pow(settings->beta2, step))),
  };
}

moe_result cpu_update(moe_stream *stream, const moe_update_args *args) {
  const moe_update_group *end = args->groups + args->group_count;
  int64_t max_items = 0;
  for (const moe_update_group *group = args->groups; group < end; group++)
    max_items = max64(max_items, group->item_count);
  int64_t *starts = cpu_scratch(stream, max_items + 1, sizeof *starts);
  if (!starts) return CPU_NO_MEMORY;
  for (const moe_update_group *group = args->groups; group < end; group++) {
    if (*group->scale < 0) continue;
    update_job job = {.list = list_items(group->items, group->item_count, starts), .with = coefficients_of(group)};
    cpu_parallel(starts[group->item_count], UPDATE_GRAIN, update_range, &job);
  }
  return NULL;
}
