// The short causal convolution. A task takes a block of one sequence's positions and channels.
#include "kernels.h"
#include "maths.h"
#include "matmul.h"

enum { BLOCK_POSITIONS = 128, BLOCK_CHANNELS = 256 };

typedef struct {
  const moe_causal_conv_args *args;
  int64_t batch, part;  // A part is a run of positions, counted over all the sequences.
  int64_t first, last, channel, channels;
  _Alignas(CACHE_LINE) float taps[MOE_MAX_CONV_WIDTH][BLOCK_CHANNELS];  // The weight, transposed.
} block;

// A sequence of no positions has a part too, for its state.
static int64_t parts_per_sequence(const moe_causal_conv_args *args) {
  return max64(1, ceil_div(args->positions, BLOCK_POSITIONS));
}

static int64_t task_count(const moe_causal_conv_args *args) {
  return args->batch * parts_per_sequence(args) * ceil_div(args->channels, BLOCK_CHANNELS);
}

static int64_t task_grain(const moe_causal_conv_args *args) {
  return cpu_grain(min64(args->positions + 1, BLOCK_POSITIONS) * min64(args->channels, BLOCK_CHANNELS) * args->width);
}

static void open_block(block *b, const moe_causal_conv_args *args, int64_t task) {
  const int64_t across = ceil_div(args->channels, BLOCK_CHANNELS);
  b->args = args;
  b->part = task / across;
  b->batch = b->part / parts_per_sequence(args);
  b->first = b->part % parts_per_sequence(args) * BLOCK_POSITIONS;
  b->last = min64(b->first + BLOCK_POSITIONS, args->positions);
  b->channel = task % across * BLOCK_CHANNELS;
  b->channels = min64(BLOCK_CHANNELS, args->channels - b->channel);
  cpu_matrix weight = {args->weight, args->dtype, args->width, true};
  cpu_pack(b->taps[0], BLOCK_CHANNELS, matrix_from(weight, 0, b->channel), args->width, b->channels);
}

// Lists the block's channels of the inputs that position t sees, latest first, and returns their number. The position
// after the last has no input of its own.
static int list_inputs(const block *b, int64_t t, const void *rows[MOE_MAX_CONV_WIDTH]) {
  const moe_causal_conv_args *args = b->args;
  const int64_t kept = args->width - 1;
  int seen = 0;
  for (; seen <= kept && (t >= 0 || args->state); t--) {
    if (t < 0) {
      rows[seen++] = element_at(args->state, args->dtype, (b->batch * kept + kept + t) * args->channels + b->channel);
    } else if (t == args->positions) {
      rows[seen++] = NULL;
    } else {
      int64_t at = b->batch * args->in.batch_stride + t * args->in.position_stride + b->channel;
      rows[seen++] = element_at(args->in.data, args->dtype, at);
      if (args->starts && args->starts[b->batch * args->positions + t]) break;
    }
  }
  return seen;
}

static int64_t row_start(const block *b, int64_t t) {
  return (b->batch * b->args->positions + t) * b->args->channels + b->channel;
}

CPU_INLINE vec convolve(const block *b, moe_dtype dtype, const void **rows, int seen, int64_t c) {
  const int64_t left = b->channels - c, kept = b->args->width - 1;
  vec sum = b->args->bias ? vec_read(b->args->bias, dtype, b->channel + c, left) : vec_of(0);
  for (int d = 0; d < seen; d++) sum += vec_load(&b->taps[kept - d][c]) * vec_read(rows[d], dtype, c, left);
  return sum;
}

CPU_INLINE void convolve_block(const block *b, moe_dtype dtype) {
  const void *rows[MOE_MAX_CONV_WIDTH] = {0};
  for (int64_t t = b->first; t < b->last; t++) {
    const int seen = list_inputs(b, t, rows);
    void *out = element_at(b->args->out, dtype, row_start(b, t));
    for (int64_t c = 0; c < b->channels; c += LANES) {
      prefetch_far(element_at(rows[0], dtype, c + 2 * b->args->in.position_stride), 1);
      prefetch_far(element_at(out, dtype, c + 2 * b->args->channels), 1);
      vec sum = convolve(b, dtype, rows, seen, c);
      vec_write(out, dtype, c, b->channels - c, b->args->silu ? vec_silu(sum).value : sum);
    }
  }
}

static void write_state(const block *b) {
  const moe_causal_conv_args *args = b->args;
  const void *rows[MOE_MAX_CONV_WIDTH] = {0};
  const int64_t kept = args->width - 1, seen = list_inputs(b, args->positions, rows);
  const size_t bytes = (size_t)b->channels * moe_dtype_size(args->dtype);
  for (int64_t d = 1; d <= kept; d++) {
    void *to = element_at(args->new_state, args->dtype, (b->batch * kept + kept - d) * args->channels + b->channel);
    if (d < seen)
      memcpy(to, rows[d], bytes);
    else
      memset(to, 0, bytes);
  }
}

static void convolve_blocks(void *context, int64_t first, int64_t last, int thread) {
  const moe_causal_conv_args args = *(const moe_causal_conv_args *)context;
  block b;
  for (int64_t task = first; task < last; task++) {
    open_block(&b, &args, task);
    WITH_FLOAT_TYPE(args.dtype, convolve_block(&b, FLOAT_TYPE));
    if (b.last == args.positions) write_state(&b);
  }
}

moe_result cpu_causal_conv(moe_stream *stream, const moe_causal_conv_args *args) {
  cpu_parallel(task_count(args), task_grain(args), convolve_blocks, (void *)args);
  return NULL;
}

// ---- Backward

typedef struct {
  moe_causal_conv_backward_args args;
  float *parts;  // [parts, width + 1, channels]: each one's share of grad_parameters.
} backward_job;

// An input's gradient is complete width - 1 positions later, so the block runs that far past its end.
CPU_INLINE void backward_block(const backward_job *job, const block *b, moe_dtype dtype) {
  const moe_causal_conv_args *conv = b->args;
  const int64_t kept = conv->width - 1;
  _Alignas(CACHE_LINE) float pending[MOE_MAX_CONV_WIDTH][BLOCK_CHANNELS] = {0};  // By position, in a ring.
  _Alignas(CACHE_LINE) float totals[MOE_MAX_CONV_WIDTH + 1][BLOCK_CHANNELS] = {0};
  const void *rows[MOE_MAX_CONV_WIDTH] = {0};
  for (int64_t t = b->first; t < b->last + kept; t++) {
    const int seen = t < conv->positions ? list_inputs(b, t, rows) : 0;
    for (int64_t c = 0; seen > 0 && c < b->channels; c += LANES) {
      const int64_t left = b->channels - c, at = row_start(b, t) + c;
      prefetch_far(element_at(rows[0], dtype, c + 2 * conv->in.position_stride), 1);
      prefetch_far(element_at(job->args.grad_out, dtype, at + 2 * conv->channels), 1);
      vec grad = vec_read(job->args.grad_out, dtype, at, left);
      if (conv->silu) grad *= vec_silu(convolve(b, dtype, rows, seen, c)).derivative;
      for (int d = 0; d < seen; d++)
        vec_add_to(pending[(uint64_t)(t - d) % MOE_MAX_CONV_WIDTH], c, LANES, grad * vec_load(&b->taps[kept - d][c]));
      if (t >= b->last) continue;
      for (int d = 0; d < seen; d++) vec_add_to(totals[kept - d], c, LANES, grad * vec_read(rows[d], dtype, c, left));
      vec_add_to(totals[conv->width], c, LANES, grad);
    }
    float *complete = pending[(uint64_t)(t - kept) % MOE_MAX_CONV_WIDTH];
    if (t - kept >= b->first)
      cpu_unpack(element_at(job->args.grad_in, dtype, row_start(b, t - kept)), dtype, 0, matrix_of(complete, 0), 1,
                 b->channels);
    memset(complete, 0, sizeof pending[0]);
  }
  cpu_unpack(job->parts + b->part * (conv->width + 1) * conv->channels + b->channel, MOE_FLOAT32, conv->channels,
             matrix_of(totals[0], BLOCK_CHANNELS), conv->width + 1, b->channels);
}

static void backward_blocks(void *context, int64_t first, int64_t last, int thread) {
  const backward_job job = *(const backward_job *)context;
  block b;
  for (int64_t task = first; task < last; task++) {
    open_block(&b, &job.args.forward, task);
    WITH_FLOAT_TYPE(job.args.forward.dtype, backward_block(&job, &b, FLOAT_TYPE));
  }
}

moe_result cpu_causal_conv_backward(moe_stream *stream, const moe_causal_conv_backward_args *args) {
  const moe_causal_conv_args *conv = &args->forward;
  const int64_t parts = conv->batch * parts_per_sequence(conv), size = (conv->width + 1) * conv->channels;
  backward_job job = {*args, cpu_scratch(stream, parts * size, sizeof(float))};
  if (!job.parts) return CPU_NO_MEMORY;
  cpu_parallel(task_count(conv), task_grain(conv), backward_blocks, &job);
  return cpu_sum(stream,
                 &(moe_sum_args){{1, parts, size}, MOE_FLOAT32, MOE_FLOAT32, job.parts, args->grad_parameters, 1});
}
