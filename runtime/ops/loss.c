// Cross-entropy, fused so that no probabilities are stored.
#include "ops/internal.h"

typedef struct {
  float smoothing;
  int64_t ignored;
} loss_settings;

static moe_cross_entropy_args loss_args(moe_tensor *logits, moe_tensor *labels, moe_tensor *logsumexp,
                                        loss_settings s) {
  if (moe_failed()) return (moe_cross_entropy_args){0};
  return (moe_cross_entropy_args){
      .rows = moe_count(labels),
      .classes = moe_last_size(logits),
      .dtype = logits->dtype,
      .logits = moe_data(moe_packed(logits)),
      .labels = moe_data(moe_plain(labels, MOE_INT64)),
      .ignored = s.ignored,
      .smoothing = s.smoothing,
      .logsumexp = moe_data(logsumexp),
  };
}

static void cross_entropy_backward(moe_node *node, moe_tensor *grad) {
  moe_tensor *logits = moe_saved(node, 0), *grad_logits = moe_empty_like(logits);
  moe_cross_entropy_backward_args args = {
      .forward =
          loss_args(logits, moe_saved(node, 1), moe_saved(node, 2), *(const loss_settings *)moe_remembered(node)),
      .grad_losses = moe_data(moe_packed(grad)),
      .grad_logits = moe_data(grad_logits),
  };
  if (MOE_LAUNCH(grad->device, cross_entropy_backward, args)) moe_send(node, 0, grad_logits);
}

moe_tensor *moe_cross_entropy(moe_tensor *logits, moe_tensor *labels, float smoothing, int64_t ignored) {
  if (!moe_check_float(logits, "the logits") || !moe_check_integer(labels, "the labels") ||
      !MOE_CHECK(logits->shape.ndim > 0 && moe_last_size(logits) > 0, "logits of shape %s have no classes",
                 moe_shape_text(logits->shape)) ||
      !moe_check_shape_is(labels, moe_shape_without(logits->shape, logits->shape.ndim - 1), "the labels") ||
      !MOE_CHECK(smoothing >= 0 && smoothing <= 1, "label smoothing must be from 0 to 1, not %g", smoothing) ||
      !moe_check_same_device(MOE_LIST(logits, labels)))
    return NULL;
  loss_settings settings = {smoothing, ignored};
  moe_tensor *losses = moe_empty(labels->shape, MOE_FLOAT32, logits->device),
             *logsumexp = moe_empty(MOE_SHAPE(moe_count(labels), 2), MOE_FLOAT32, logits->device);
  moe_cross_entropy_args args = loss_args(logits, labels, logsumexp, settings);
  args.losses = moe_data(losses);
  if (!MOE_LAUNCH(logits->device, cross_entropy, args)) return NULL;
  moe_node *node = moe_record("cross_entropy", cross_entropy_backward, losses, &logits, 1);
  moe_save(node, MOE_LIST(logits, labels, logsumexp));
  moe_remember(node, &settings, sizeof settings);
  return losses;
}

static moe_tensor *call_cross_entropy(const moe_argument *a) {
  return moe_cross_entropy(a[0].tensor, a[1].tensor, (float)a[2].number, a[3].integer);
}
MOE_REGISTER(cross_entropy, MOE_ARG_TENSOR, MOE_ARG_TENSOR, MOE_ARG_NUMBER, MOE_ARG_INTEGER)
