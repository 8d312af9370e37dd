// The three parts of an optimizer's step.
#include "reference.h"

moe_result reference_sum_squares(moe_stream *stream, const moe_sum_squares_args *args) {
  double sum = 0;
  for (const moe_update_item *item = args->items; item < args->items + args->item_count; item++)
    for (int64_t i = 0; i < item->count; i++) sum += (double)item->grad[i] * item->grad[i];
  *args->out = (float)sum;
  return NULL;
}

moe_result reference_begin_step(moe_stream *stream, const moe_begin_step_args *args) {
  *args->norm = sqrtf(*args->sum_squares);
  bool skip = has_fault(stream) || !isfinite(*args->norm);
  if (!isfinite(*args->norm)) raise_fault(stream, args->fault, 0, 0);
  *args->scale = skip ? -1 : fminf(1, args->max_norm / (*args->norm + 1e-6f));
  ++*(skip ? args->skipped : args->step);
  return NULL;
}

// Updates the moments of one element and returns its new value.
static double updated(const moe_update_group *args, const moe_update_item *item, int64_t at, double g) {
  moe_update_settings s = args->settings;
  double w = item->master[at], lr = *args->lr, t = (double)*args->step;
  if (s.rule == MOE_ADAMW) {
    item->exp_avg[at] = (float)(s.beta1 * item->exp_avg[at] + (1 - s.beta1) * g);
    item->exp_avg_sq[at] = (float)(s.beta2 * item->exp_avg_sq[at] + (1 - s.beta2) * g * g);
    double m = item->exp_avg[at] / (1 - pow(s.beta1, t)), v = item->exp_avg_sq[at] / (1 - pow(s.beta2, t));
    return w * (1 - lr * s.decay) - lr * m / (sqrt(v) + s.eps);
  }
  g += s.decay * w;
  if (s.rule == MOE_ADAGRAD) {
    item->exp_avg_sq[at] += (float)(g * g);
    return w - lr * g / (sqrt((double)item->exp_avg_sq[at]) + s.eps);
  }
  if (!item->exp_avg) return w - lr * g;
  item->exp_avg[at] = (float)(s.beta1 * item->exp_avg[at] + g);
  return w - lr * (s.nesterov ? g + s.beta1 * item->exp_avg[at] : item->exp_avg[at]);
}

static void update_group(const moe_update_group *args) {
  if (*args->scale < 0) return;
  for (const moe_update_item *item = args->items; item < args->items + args->item_count; item++)
    for (int64_t i = 0; i < item->count; i++) {
      if (item->rows && item->rows[i / item->width] < 0) continue;
      int64_t at = item->rows ? item->rows[i / item->width] * item->width + i % item->width : i;
      item->master[at] = (float)updated(args, item, at, (double)*args->scale * item->grad[i]);
      if (item->rounded) store(item->rounded, MOE_BFLOAT16, at, item->master[at]);
    }
}

moe_result reference_update(moe_stream *stream, const moe_update_args *args) {
  for (int g = 0; g < args->group_count; g++) update_group(&args->groups[g]);
  return NULL;
}
