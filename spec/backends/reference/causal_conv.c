// The short causal convolution, one element at a time.
#include "reference.h"

// Whether position `to` sees the input at `from`, which is in the state if it is negative.
static bool sees(const moe_causal_conv_args *args, int64_t b, int64_t to, int64_t from) {
  for (int64_t t = from + 1; args->starts && t <= to; t++)
    if (t >= 0 && t < args->positions && args->starts[b * args->positions + t]) return false;
  return true;
}

static double input_seen(const moe_causal_conv_args *args, int64_t b, int64_t to, int64_t from, int64_t c) {
  const int64_t kept = args->width - 1;
  if (!sees(args, b, to, from)) return 0;
  if (from < 0) return args->state ? load(args->state, args->dtype, (b * kept + kept + from) * args->channels + c) : 0;
  return load(args->in.data, args->dtype, b * args->in.batch_stride + from * args->in.position_stride + c);
}

static double weight_of(const moe_causal_conv_args *args, int64_t c, int64_t delay) {
  return load(args->weight, args->dtype, c * args->width + args->width - 1 - delay);
}

static double convolved(const moe_causal_conv_args *args, int64_t b, int64_t t, int64_t c) {
  double sum = args->bias ? load(args->bias, args->dtype, c) : 0;
  for (int64_t d = 0; d < args->width; d++) sum += weight_of(args, c, d) * input_seen(args, b, t, t - d, c);
  return sum;
}

static moe_activation activation_of(const moe_causal_conv_args *args) { return args->silu ? MOE_SILU : MOE_IDENTITY; }

moe_result reference_causal_conv(moe_stream *stream, const moe_causal_conv_args *args) {
  const int64_t kept = args->width - 1, end = args->positions;
  for (int64_t b = 0; b < args->batch; b++)
    for (int64_t c = 0; c < args->channels; c++) {
      for (int64_t t = 0; t < end; t++)
        store(args->out, args->dtype, (b * end + t) * args->channels + c,
              activate(activation_of(args), convolved(args, b, t, c)));
      for (int64_t s = 0; s < kept; s++)
        store(args->new_state, args->dtype, (b * kept + s) * args->channels + c,
              input_seen(args, b, end, end - kept + s, c));
    }
  return NULL;
}

static double grad_of_sum(const moe_causal_conv_backward_args *args, int64_t b, int64_t t, int64_t c) {
  const moe_causal_conv_args *conv = &args->forward;
  return load(args->grad_out, conv->dtype, (b * conv->positions + t) * conv->channels + c) *
         activation_derivative(activation_of(conv), convolved(conv, b, t, c));
}

moe_result reference_causal_conv_backward(moe_stream *stream, const moe_causal_conv_backward_args *args) {
  const moe_causal_conv_args *conv = &args->forward;
  for (int64_t c = 0; c < conv->channels; c++) {
    double totals[MOE_MAX_CONV_WIDTH + 1] = {0};
    for (int64_t token = 0; token < conv->batch * conv->positions; token++) {
      int64_t b = token / conv->positions, t = token % conv->positions;
      double grad = grad_of_sum(args, b, t, c), grad_in = 0;
      totals[conv->width] += grad;
      for (int64_t d = 0; d < conv->width; d++) {
        totals[conv->width - 1 - d] += grad * input_seen(conv, b, t, t - d, c);
        if (t + d < conv->positions && sees(conv, b, t + d, t))
          grad_in += weight_of(conv, c, d) * grad_of_sum(args, b, t + d, c);
      }
      store(args->grad_in, conv->dtype, token * conv->channels + c, grad_in);
    }
    for (int64_t i = 0; i <= conv->width; i++) args->grad_parameters[i * conv->channels + c] = (float)totals[i];
  }
  return NULL;
}
