// Random numbers and dropout: the draws of moe/philox.h, many blocks at once.
#include "kernels.h"
#include "maths.h"
#include "moe/philox.h"

enum {
  BATCH = 256,
  BLOCKS_PER_VECTOR = LANES / 2,
  WORDS_PER_VECTOR = 4 * BLOCKS_PER_VECTOR,
  UNIFORM_COST = 4,
  NORMAL_COST = 8
};

// Room for a batch that starts and ends inside vectors of blocks.
typedef struct {
  uint32_t words[BATCH + 4 * LANES];
} word_buffer;

// Each lane runs one block, with a word in its low half. What gathers in the high halves is never read.
CPU_INLINE void philox_blocks(uint64_t key, wide_vec counters, uint32_t *words) {
  const wide_vec zero = {0};
  wide_vec a = counters, b = counters >> 32, c = zero, d = zero, key_low = zero + key, key_high = zero + (key >> 32);
  UNROLL for (int round = 0; round < 10; round++) {
    wide_vec first = wide_multiply(a, zero + 0xD2511F53u), second = wide_multiply(c, zero + 0xCD9E8D57u);
    a = second >> 32 ^ b ^ key_low;
    b = second;
    c = first >> 32 ^ d ^ key_high;
    d = first;
    key_low += 0x9E3779B9u;
    key_high += 0xBB67AE85u;
  }
  wide_vec front = (a & UINT32_MAX) | b << 32, back = (c & UINT32_MAX) | d << 32;
  UNROLL for (int64_t lane = 0; lane < BLOCKS_PER_VECTOR; lane++) {
    memcpy(words + 4 * lane, (const uint64_t[]){front[lane], back[lane]}, 4 * sizeof *words);
  }
}

// The words of `count` <= BATCH + 1 draws from `index` on, readable to a whole number of vectors.
static const uint32_t *draw_words(uint64_t key, uint64_t index, int64_t count, word_buffer *buffer) {
  wide_vec counters = {0};
  UNROLL for (int lane = 0; lane < BLOCKS_PER_VECTOR; lane++) counters[lane] = index / 4 + (uint64_t)lane;
  int64_t needed = (int64_t)(index % 4) + round_up(count, LANES);
  for (int64_t at = 0; at < needed; at += WORDS_PER_VECTOR, counters += BLOCKS_PER_VECTOR)
    philox_blocks(key, counters, buffer->words + at);
  return buffer->words + index % 4;
}

CPU_INLINE vec unit_interval(const uint32_t *words) {
  uvec bits;
  memcpy(&bits, words, sizeof bits);
  return __builtin_convertvector((ivec)(bits >> 8), vec) * 0x1p-24f;
}

// cos(pi / 2 * quarters), by the series of whichever function is near 0 in that quadrant.
CPU_INLINE vec cosine_of_quarter_turns(vec quarters) {
  static const float cosine[] = {1, -1.0f / 2, 1.0f / 24, -1.0f / 720, 1.0f / 40320};
  static const float sine[] = {1, -1.0f / 6, 1.0f / 120, -1.0f / 5040, 1.0f / 362880};
  vec whole = vec_round(quarters), x = (quarters - whole) * (float)M_PI_2;
  ivec quadrant = __builtin_convertvector(whole, ivec);
  vec value = vec_select((quadrant & 1) == 0, polynomial(x * x, cosine, 5), x * polynomial(x * x, sine, 5));
  return vec_select(((quadrant + 1) & 2) == 0, value, -value);
}

// Box-Muller on pairs of lanes. An odd lane's sine is the cosine of a quarter turn less.
CPU_INLINE vec normal_pairs(vec uniform) {
  wide_vec even = (wide_vec)uniform & UINT32_MAX, odd = (wide_vec)uniform >> 32;
  vec radius = vec_sqrt(-2 * vec_log(1 - (vec)(even | even << 32)));
  return radius *
         cosine_of_quarter_turns(4 * (vec)(odd | odd << 32) - __builtin_convertvector(lane_numbers() & 1, vec));
}

// out[at...] = `count` <= BATCH draws from `index` on.
static void draw_batch(const moe_random_args *args, uint64_t index, int64_t at, int64_t count) {
  if (args->kind == MOE_RANDOM_INTEGER) {
    for (int64_t i = 0; i < count; i++)
      ((int64_t *)args->out)[at + i] = moe_random_below(*args->key, index + (uint64_t)i, args->limit);
    return;
  }
  int64_t lead = (int64_t)(index % 2);  // Pairs start at even draws.
  bool truncates = args->kind == MOE_RANDOM_UNIFORM && args->dtype == MOE_BFLOAT16;
  word_buffer buffer;
  float values[BATCH + 2 * LANES];
  const uint32_t *words = draw_words(*args->key, index - index % 2, lead + count, &buffer);
  for (int64_t i = 0; i < lead + count; i += LANES) {
    vec uniform = unit_interval(words + i);
    vec value = args->shift + args->scale * (args->kind == MOE_RANDOM_NORMAL ? normal_pairs(uniform) : uniform);
    vec_store(values + i, truncates ? (vec)((uvec)value & 0xffff0000u) : value);
  }
  for (int64_t i = 0; i < count; i += LANES)
    vec_write(args->out, args->dtype, at + i, count - i, vec_read(values, MOE_FLOAT32, lead + i, count - i));
}

static_assert(MOE_FLOAT_DTYPES == 2, "each narrow type must round a uniform draw down, to keep it below 1");

static void draw_range(void *context, int64_t first, int64_t last, int thread) {
  const moe_random_args *args = context;
  for (int64_t at = first, count = 0; at < last; at += count) {
    count = min64(min64(BATCH, last - at), args->run - at % args->run);
    draw_batch(args, (uint64_t)(args->first + at / args->run * args->run_stride + at % args->run), at, count);
  }
}

moe_result cpu_random(moe_stream *stream, const moe_random_args *args) {
  cpu_parallel(args->count, cpu_grain(NORMAL_COST), draw_range, (void *)args);
  return NULL;
}

// ---- Dropout

void cpu_drop_run(moe_dropout_mask mask, int64_t index, int64_t count, moe_dtype dtype, const void *in, void *out) {
  const float boost = 1 / (1 - mask.rate);
  word_buffer buffer;
  for (int64_t start = 0; start < count; start += BATCH) {
    int64_t end = min64(start + BATCH, count);
    const uint32_t *words = draw_words(*mask.key, (uint64_t)(index + start), end - start, &buffer);
    for (int64_t at = start; at < end; at += LANES, words += LANES) {
      vec kept = vec_read(in, dtype, at, end - at) * boost;
      vec_write(out, dtype, at, end - at, vec_select(unit_interval(words) >= mask.rate, kept, vec_of(0)));
    }
  }
}

static void drop_range(void *context, int64_t first, int64_t last, int thread) {
  const moe_dropout_args *args = context;
  const void *in = element_at(args->in, args->dtype, first);
  void *out = element_at(args->out, args->dtype, first);
  if (args->mask.key)
    cpu_drop_run(args->mask, first, last - first, args->dtype, in, out);
  else
    memcpy(out, in, (size_t)(last - first) * moe_dtype_size(args->dtype));
}

moe_result cpu_dropout(moe_stream *stream, const moe_dropout_args *args) {
  cpu_parallel(args->count, cpu_grain(UNIFORM_COST), drop_range, (void *)args);
  return NULL;
}
