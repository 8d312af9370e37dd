// Rotary positions. A task takes whole tokens, whose heads share their angles.
#include "kernels.h"

static int64_t start_of(moe_heads heads, int64_t batch, int64_t position) {
  return batch * heads.batch_stride + position * heads.position_stride;
}

// `from` and `to` are where the token's first head starts, and `angles` where its angles do.
CPU_INLINE void rotate_halves(const moe_rotary_args *args, int64_t from, int64_t to, int64_t angles) {
  for (int64_t j = 0; j < args->pairs; j += LANES) {
    int64_t left = args->pairs - j;
    vec cosine = vec_read(args->cosines, MOE_FLOAT32, angles + j, left);
    vec sine = vec_read(args->sines, MOE_FLOAT32, angles + j, left) * (args->inverse ? -1.0f : 1.0f);
    for (int64_t head = 0; head < args->heads; head++) {
      int64_t in = from + head * args->in.head_stride + j, out = to + head * args->out.head_stride + j;
      vec a = vec_read(args->in.data, args->dtype, in, left);
      vec b = vec_read(args->in.data, args->dtype, in + args->pairs, left);
      vec_write(args->out.data, args->dtype, out, left, a * cosine - b * sine);
      vec_write(args->out.data, args->dtype, out + args->pairs, left, b * cosine + a * sine);
    }
  }
}

CPU_INLINE vec swap_neighbours(vec v) { return (vec)((wide_vec)v << 32 | (wide_vec)v >> 32); }

CPU_INLINE void rotate_neighbours(const moe_rotary_args *args, int64_t from, int64_t to, int64_t angles) {
  for (int64_t j = 0; j < 2 * args->pairs; j += LANES) {
    int64_t left = 2 * args->pairs - j;
    vec cosine = vec_of(0), sine = vec_of(0);
    for (int lane = 0; lane < min64(left, LANES); lane++) {
      int64_t angle = angles + (j + lane) / 2;
      cosine[lane] = args->cosines[angle];
      sine[lane] = lane % 2 == args->inverse ? -args->sines[angle] : args->sines[angle];
    }
    for (int64_t head = 0; head < args->heads; head++) {
      vec x = vec_read(args->in.data, args->dtype, from + head * args->in.head_stride + j, left);
      vec_write(args->out.data, args->dtype, to + head * args->out.head_stride + j, left,
                x * cosine + swap_neighbours(x) * sine);
    }
  }
}

static void rotate_tokens(void *context, int64_t first, int64_t last, int thread) {
  const moe_rotary_args args = *(const moe_rotary_args *)context;
  const int64_t turned = 2 * args.pairs;
  for (int64_t token = first; token < last; token++) {
    int64_t batch = token / args.positions, position = token % args.positions;
    int64_t from = start_of(args.in, batch, position), to = start_of(args.out, batch, position);
    int64_t angles = batch * args.angle_batch_stride + position * args.pairs;
    if (args.interleaved)
      rotate_neighbours(&args, from, to, angles);
    else
      rotate_halves(&args, from, to, angles);
    for (int64_t head = 0; turned < args.head_dim && head < args.heads; head++)
      memcpy(element_at(args.out.data, args.dtype, to + head * args.out.head_stride + turned),
             element_at(args.in.data, args.dtype, from + head * args.in.head_stride + turned),
             (size_t)(args.head_dim - turned) * moe_dtype_size(args.dtype));
  }
}

moe_result cpu_rotary(moe_stream *stream, const moe_rotary_args *args) {
  cpu_parallel(args->batch * args->positions, cpu_grain(args->heads * args->head_dim), rotate_tokens, (void *)args);
  return NULL;
}
